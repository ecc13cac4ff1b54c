"""Lets a step that fuses whole run on real tensors only, by viewing its complex ones as real."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from revstep.compiler.executor.adapters import Adapter, Side, Step
from revstep.compiler.frontend.instructions import Trace
from revstep.core.specs import Cotangents, Leaves, Spec, Specs
from revstep.core.tensors import as_real
from revstep.runtime.loop import Loop


@dataclass(frozen=True)
class ComplexLeaves(Adapter):
    """Says which of a loop's inputs and outputs are complex for the user."""

    complex_inputs: Sequence[bool]
    complex_outputs: Sequence[bool]

    @classmethod
    def of(cls, trace: Trace, inputs: Leaves) -> "ComplexLeaves | None":
        """That of a loop that takes this step on these inputs. None if it has no such leaves."""
        results = (trace.instructions[number].spec for number in trace.results)
        outputs = [spec is not None and spec.dtype.is_complex for spec in results]
        given = [leaf.is_complex() for leaf in inputs]
        return cls(given, outputs) if any(given) or any(outputs) else None

    def inputs(self, inputs: Leaves) -> Leaves:
        """Real views."""
        return tuple(map(as_real, inputs))

    def inner(self, outer: Side) -> Side:
        """Each complex leaf has a last axis of two."""
        step = functools.partial(self._step, outer.step)
        return Side(real_specs(outer.state), real_specs(outer.y), outer.constants, step)

    def outputs(self, outputs: Leaves, loop: Loop) -> Leaves:
        """Complex views."""
        pairs = zip(outputs, self.complex_outputs, strict=True)
        return tuple(torch.view_as_complex(t.contiguous()) if flag else t for t, flag in pairs)

    def shown(self, leaves: Cotangents) -> Cotangents:
        """Complex copies."""
        pairs = zip(leaves, self.complex_outputs, strict=False)
        return tuple(_joined(t) if flag and t is not None else t for t, flag in pairs)

    def _step(self, step: Step, inputs: Leaves) -> Leaves:
        pairs = zip(inputs, self.complex_inputs, strict=True)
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
