"""Watches what PyTorch operations allocate."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Allocations(TorchDispatchMode):
    """Lists the bytes of each storage that comes into use in the block, and their peak total.

    Memory from NumPy counts too, from the first operation that is handed it.
    """

    def __init__(self, *existing):
        super().__init__()
        self.sizes, self.operations = [], []
        self.live = self.peak = 0
        self._seen = weakref.WeakSet(tensor.untyped_storage() for tensor in existing)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.operations.append(operation)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.untyped_storage() not in self._seen:
                storage = tensor.untyped_storage()
                self._seen.add(storage)
                self.sizes.append(storage.nbytes())
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, change):
        self.live += change
        self.peak = max(self.peak, self.live)
