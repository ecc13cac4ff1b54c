"""Checks that a step's work on constants can be done once, and differentiated once.

Doing it once needs it to leave outside tensors alone, also where no version counter would tell.
Differentiating it once applies its backward to the sum of the steps' cotangents, which needs that
backward to be linear. PyTorch's own are. A hook's or a custom Function's may not be.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from revstep.core import autograd_nodes, functorch, torch_private
from revstep.core.checksum import checksum
from revstep.core.tensors import version

HOOKS = frozenset({"register_hook", "register_post_accumulate_grad_hook", "grad_fn"})

# Their results share a tensor's memory or belong to it, and have no version or another one.
ALIASES = frozenset({"data", "grad"})
EXPORTS = frozenset({"numpy", "__array__", "__dlpack__", "data_ptr", "storage", "untyped_storage"})

CURE = "do that work before the loop, or pass backend='torch'"


class UnversionedWrites:
    """Watches memory that the step could write without the tensor's version changing."""

    def __init__(self) -> None:
        self._aliases: list[tuple[Tensor, int]] = []
        self._exported: dict[int, tuple[Tensor, Tensor]] = {}

    def watch_alias(self, alias: Tensor) -> None:
        self._aliases.append((alias, version(alias)))

    def watch_memory(self, tensor: Tensor) -> None:
        """On a CPU only, since comparing would make the host wait for a device."""
        if id(tensor) not in self._exported and _in_host_memory(tensor):
            with torch_private.disable_torch_function(), functorch.outside_transforms():
                self._exported[id(tensor)] = (tensor, checksum(tensor))

    def watch_if_shared(self, tensor: Tensor) -> None:
        """Memory that is shared with NumPy, in either direction, cannot be resized."""
        with torch_private.disable_torch_function():
            if _in_host_memory(tensor) and not tensor.untyped_storage().resizable():
                self.watch_memory(tensor)

    def happened(self) -> bool:
        if any(version(alias) != then for alias, then in self._aliases):
            return True
        if not self._exported:
            return False
        with torch_private.disable_torch_function(), functorch.outside_transforms():
            return not all(torch.equal(checksum(t), then) for t, then in self._exported.values())


def _in_host_memory(tensor: Tensor) -> bool:
    plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return plain and dense and tensor.is_cpu and not torch_private.is_wrapped(tensor)


def custom_function_behind(params: Iterable[Tensor], made: range) -> str | None:
    """The name of one, among the autograd nodes numbered in `made` that lead to `params`."""
    with torch_private.disable_torch_function():
        stack: list[Any] = [param.grad_fn for param in params]
    seen = {None}
    while stack:
        node = stack.pop()
        if node in seen or torch_private.sequence_nr(node) not in made:
            continue
        seen.add(node)
        function = torch_private.function_of(node)
        if len(seen) > autograd_nodes.SHALLOW:
            autograd_nodes.free_iteratively(node)
        if function is not None and is_custom(function):
            return str(function.__name__)
        if "CppNode" in node.name():
            return str(node.name())
        stack += [following for following, _ in node.next_functions]
    return None


def is_custom(function: type) -> bool:
    """Of an autograd Function."""
    return not function.__module__.startswith("revstep.")
