"""Lets a step update its state in place.

A loop starts from copies of the caller's leaves, and a tape or a kernel keeps each leaf apart. In
the plain loop a write to one leaf would also show in any other that shares its cells. That is the
one thing which copies cannot follow, so it is an error.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from revstep.core import functorch, torch_private
from revstep.core.overlap import overlap
from revstep.core.specs import Leaves
from revstep.core.tensors import version


def writable_copy(leaf: Tensor) -> Tensor:
    """A copy that counts its writes, and that is contiguous only if `leaf` is."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            return writable_copy(leaf)
    copy = leaf.clone()
    if leaf.is_contiguous() or not copy.is_contiguous():
        return copy
    has_rows = max(copy.shape) < copy.numel()
    spaced = [1 if stride == 1 and has_rows else 2 * stride for stride in copy.stride()]
    return copy.new_empty_strided(copy.shape, spaced).copy_(copy)


def write_count(tensor: Tensor) -> int:
    """A number that grows with each write in place, also through a transform's wrapper."""
    with torch_private.disable_torch_function():
        return sum(map(version, functorch.wrapper_chain(tensor)))


class WritableState:
    """Copies of a state, for one call of the step.

    Attributes:
        leaves: The copies.
    """

    def __init__(self, names: Sequence[str], state: Leaves) -> None:
        self._names = names
        self._originals = state
        self.leaves = tuple(map(writable_copy, state))
        self._counts = list(map(write_count, self.leaves))

    def check(self) -> list[bool]:
        """Which copies have been written. It is an error if the original of one shares cells."""
        pairs = zip(self.leaves, self._counts, strict=True)
        written = [write_count(leaf) != count for leaf, count in pairs]
        refuse_shared(self._names, self._originals, written)
        return written


def refuse_shared(names: Sequence[str], state: Leaves, written: Sequence[bool]) -> None:
    """Raise if a leaf that the step writes has cells in common with another."""
    for i in itertools.compress(range(len(state)), written):
        for j, other in enumerate(state):
            if i != j and overlap(state[i], other):
                raise RuntimeError(
                    f"step changes {names[i]} in place, and {names[j]} shares its memory; give "
                    "each a tensor of its own, as clone() does"
                )
