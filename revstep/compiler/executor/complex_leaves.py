"""Lets a step that fuses whole run on real tensors only, by viewing its complex ones as real.

It is done in PyTorch, outside the loop, so autograd and `torch.func` follow by themselves.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from revstep.compiler.frontend.instructions import Trace
from revstep.core.specs import Leaves, Spec, Specs
from revstep.core.tensors import as_real


class ComplexLeaves(NamedTuple):
    """Which of a loop's inputs and outputs are complex for the user."""

    inputs: Sequence[bool]
    outputs: Sequence[bool]

    @classmethod
    def of(cls, trace: Trace, inputs: Leaves) -> "ComplexLeaves | None":
        """Those of a loop that takes this step on these inputs. None if there are none."""
        results = (trace.instructions[number].spec for number in trace.results)
        outputs = [spec is not None and spec.dtype.is_complex for spec in results]
        found = cls([leaf.is_complex() for leaf in inputs], outputs)
        return found if any(found.inputs) or any(found.outputs) else None

    def restored(self, outputs: Leaves) -> Leaves:
        """The user's state and ys, as views of the loop's."""
        pairs = zip(outputs, self.outputs, strict=True)
        return tuple(torch.view_as_complex(t.contiguous()) if flag else t for t, flag in pairs)

    def step(self, step: Callable[[Leaves], Leaves], inputs: Leaves) -> Leaves:
        """Take the user's step on the loop's inputs."""
        pairs = zip(inputs, self.inputs, strict=True)
        return tuple(map(as_real, step(tuple(_joined(t) if flag else t for t, flag in pairs))))


def real_specs(specs: Specs) -> Specs:
    """The specs of what `as_real` makes of such tensors."""
    return tuple(
        Spec((*spec.shape, 2), spec.dtype.to_real(), spec.device) if spec.dtype.is_complex else spec
        for spec in specs
    )


def _joined(parts: Tensor) -> Tensor:
    """A copy, since a slot of the tape or a tangent need not have the strides for a view."""
    return torch.complex(parts[..., 0], parts[..., 1])
