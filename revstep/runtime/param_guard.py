"""Keeps the reverse pass from reading parameters or xs that have changed since the forward pass.

Autograd's version counters miss writes through NumPy, `.data` or a raw pointer. A plain loop often
survives those, since it saves intermediates, but the reverse pass here computes them again. So a
small tensor is copied, which gives the right gradient. A large one gets a checksum, which costs no
memory to speak of and gives an error.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from revstep.core import devices, functorch, torch_private
from revstep.core.checksum import checksum, words
from revstep.core.specs import Leaves
from revstep.core.tensors import dense

# Up to this size, one copy is quicker than two checksums and about as small.
_COPIED_BYTES = 2**16

_CHANGED = (
    "a tensor that a loop or a solve read (a captured one, an argument or xs) has been modified "
    "since the forward pass, through NumPy or .data; change it after backward, or pass a clone"
)


class _Entry(NamedTuple):
    is_copy: bool  # or else the snapshot is a checksum
    param_address: int
    snapshot_address: int


class ParamGuard:
    """Takes a snapshot of each parameter after the forward pass, and checks it before the reverse.

    It holds no tensor. The caller saves the snapshots with the tape, so that they go with it.
    """

    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def snapshot(self, params: Leaves) -> Leaves:
        """A copy or a checksum of each."""
        snapshots = []
        for param in params:
            is_copy = param.nbytes <= _COPIED_BYTES
            snapshot = param.clone() if is_copy else checksum(param)
            self._entries.append(_Entry(is_copy, param.data_ptr(), snapshot.data_ptr()))
            snapshots.append(snapshot)
        return tuple(snapshots)

    def restore(self, params: Leaves, snapshots: Leaves, *, strict: bool) -> Leaves:
        """The parameters with the values that they had, or an error.

        With `strict`, a change is an error even where there is a copy.
        """
        restored = []
        for entry, param, snapshot in zip(self._entries, params, snapshots, strict=True):
            if (strict or not entry.is_copy) and not _was_hooked(entry, param, snapshot):
                with torch.no_grad(), functorch.outside_transforms():
                    if entry.is_copy:
                        require_unchanged(param, snapshot)
                    else:
                        _require_equal(checksum(param), snapshot)
            restored.append(snapshot if entry.is_copy else param)
        return tuple(restored)


def require_unchanged(param: Tensor, copy: Tensor) -> None:
    """Raise unless a parameter has the bits of an earlier copy."""
    _require_equal(words(dense(param)), words(copy.contiguous()))


def _was_hooked(entry: _Entry, param: Tensor, snapshot: Tensor) -> bool:
    """Whether a saved-tensor hook has stored both elsewhere, and perhaps rounded them."""
    return param.data_ptr() != entry.param_address and snapshot.data_ptr() != entry.snapshot_address


def _require_equal(now: Tensor, then: Tensor) -> None:
    if devices.is_asynchronous(now.device) and now.shape == then.shape:
        # As for an index out of range, so that the host does not wait.
        torch_private.assert_async((now == then).all(), _CHANGED)
    elif not now.is_meta and not torch.equal(now, then):
        raise RuntimeError(_CHANGED)
