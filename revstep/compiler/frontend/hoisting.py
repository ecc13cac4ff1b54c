"""Checks that a step's work on constants can be done once, and differentiated once.

Doing it once needs it to leave outside tensors alone, also where no version counter would tell.
Differentiating it once applies its backward to the sum of the steps' cotangents, which needs that
backward to be linear. PyTorch's own are. A hook's or a custom Function's may not be.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from revstep.core import autograd_nodes, functorch, torch_private
from revstep.core.checksum import checksum
from revstep.core.errors import Unsupported
from revstep.core.tensors import version

# The calls that add a hook, or give a node that one could be added to.
HOOKS = frozenset({"register_hook", "register_post_accumulate_grad_hook", "grad_fn"})

# These hand out a tensor's memory, to be written with no version at all.
EXPORTS = frozenset({"numpy", "__array__", "__dlpack__", "data_ptr", "storage", "untyped_storage"})

# Also `.data` and `.grad`, which have versions of their own, and setting any such property.
UNVERSIONED_ACCESS = EXPORTS | {"data", "grad", "__set__"}


class UnversionedWrites:
    """Watches memory that the step could write without the tensor's version changing."""

    def __init__(self) -> None:
        self._aliases: list[tuple[Tensor, int]] = []  # each with its version
        self._exported: dict[int, tuple[Tensor, Tensor]] = {}  # by id, each with its checksum

    def watch_alias(self, alias: Tensor) -> None:
        """Watch the version of a tensor such as `other.data`, and keep it alive for that."""
        self._aliases.append((alias, version(alias)))

    def watch_memory(self, tensor: Tensor) -> None:
        """Watch a tensor's bytes. On a CPU only, as comparing would wait for any other device."""
        if id(tensor) not in self._exported and _in_host_memory(tensor):
            with torch_private.disable_torch_function(), functorch.outside_transforms():
                self._exported[id(tensor)] = (tensor, checksum(tensor))

    def watch_if_shared(self, tensor: Tensor) -> None:
        """Watch the bytes if NumPy shares them."""
        if _shares_with_numpy(tensor):
            self.watch_memory(tensor)

    def happened(self) -> bool:
        """Whether anything that is watched has been written."""
        if any(version(alias) != before for alias, before in self._aliases):
            return True
        if not self._exported:
            return False
        with torch_private.disable_torch_function(), functorch.outside_transforms():
            watched = self._exported.values()
            return not all(torch.equal(checksum(tensor), before) for tensor, before in watched)


def nonlinear_backward(what: str) -> Unsupported:
    """The refusal of a step that applies `what`, a hook or a Function, in its hoisted work."""
    return Unsupported(
        f"it applies {what} to parameters alone, and a fused loop would give it the sum of the "
        "steps' gradients",
        "do that work before the loop, or pass backend='torch'",
    )


def custom_function_behind(params: Iterable[Tensor], made: range) -> str | None:
    """The name of a custom Function that leads to `params`, among the nodes numbered in `made`."""
    with torch_private.disable_torch_function():
        pending: list[torch_private.Node] = [param.grad_fn for param in params]
    seen = {None}
    while pending:
        node = pending.pop()
        if node in seen or torch_private.sequence_nr(node) not in made:
            continue
        seen.add(node)
        if len(seen) > autograd_nodes.SHALLOW:
            autograd_nodes.free_iteratively(node)
        function = torch_private.function_of(node)
        if function is not None and is_custom(function):
            return function.__name__
        if "CppNode" in node.name():  # a Function that is written in C++
            return str(node.name())
        pending += [following for following, _ in node.next_functions]
    return None


def is_custom(function: type) -> bool:
    """Whether an autograd Function is anyone's but ours."""
    return not function.__module__.startswith("revstep.")


def is_from_numpy(tensor: Tensor) -> bool:
    """Whether a tensor is as `torch.from_numpy` makes it, by a call that no mode sees."""
    *_, plain = functorch.wrapper_chain(tensor)
    with torch_private.disable_torch_function():
        return _shares_with_numpy(plain) and not version(plain) and not tensor.requires_grad


def _shares_with_numpy(tensor: Tensor) -> bool:
    """In either direction. Such memory cannot be resized."""
    with torch_private.disable_torch_function():
        return _in_host_memory(tensor) and not tensor.untyped_storage().resizable()


def _in_host_memory(tensor: Tensor) -> bool:
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    return tensor.is_cpu and not torch_private.is_wrapped(tensor)
