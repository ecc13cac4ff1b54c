"""The compiled executor's loop, for a wholly fused step. It stays fused under any transform."""

import itertools
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from revstep.compiler.executor.forward_stepper import ForwardStepper
from revstep.compiler.executor.generated import GeneratedLoop
from revstep.compiler.executor.open_steppers import OpenStepper
from revstep.compiler.executor.reverse_stepper import ReverseStepper
from revstep.compiler.ir.arrays import Kind, Name
from revstep.compiler.ir.tables import Points
from revstep.compiler.passes.saved import NotSavedError
from revstep.core.specs import Cotangents, Leaves, Specs
from revstep.kernels.csr.pattern import Pattern
from revstep.runtime.compile_error import CompileError, generating_code
from revstep.runtime.loop import Loop, Mask


@dataclass(frozen=True, kw_only=True, eq=False)
class CompiledLoop(GeneratedLoop):
    """The steppers of a loop of generated code, and the loops that are derived from it."""

    def forward(self, inputs: Leaves, needs_grad: Mask) -> ForwardStepper:
        """Its stepper owns the stacks of ys."""
        params = inputs[self.state_count :]
        if self.ending is not None:
            return OpenStepper(self, params, self.active(needs_grad))
        return ForwardStepper(self, params, self.active(needs_grad), self.empty_ys())

    def reverse(
        self, params: Leaves, needs_grad: Mask, residuals: Leaves, y_cotangents: Cotangents
    ) -> ReverseStepper:
        """Its stepper builds each reverse kernel when it first needs it."""
        return ReverseStepper(self, params, self.active(needs_grad), residuals, y_cotangents)

    def jvp(self, has_tangent: Mask) -> Loop:
        """The loop of the tangent step, which the compiler derives from the step's graph."""
        # In each kind of input, the tangents are numbered on from the primals.
        tangent_names: list[tuple[Name, Name]] = []
        for kind, flags in zip(
            (Kind.STATE, Kind.X, Kind.PARAM), self.by_kind(has_tangent), strict=True
        ):
            for i, number in enumerate(itertools.compress(range(len(flags)), flags)):
                tangent_names.append(((kind, number), (kind, len(flags) + i)))
        fallback = self.fallback.jvp(has_tangent)
        try:
            with generating_code("deriving the tangent step"):
                code = self.code.jvp(dict(tangent_names))
        except CompileError as error:
            return fallback.after(error)
        return replace(
            self,
            code=code,
            state_count=2 * self.state_count,
            xs_count=self.jvp_xs_count(has_tangent),
            state_specs=self.state_specs + self.state_specs,
            y_specs=self.y_specs + self.y_specs,
            fallback=fallback,
        )

    def vmap(self, is_batched: Mask, size: int) -> Loop:
        """The loop of the batched step, which the compiler derives from the step's graph."""
        fallback = self.fallback.vmap(is_batched, size)
        if not size:  # graphs have no empty fields
            return fallback.build()
        try:
            with generating_code("deriving the batched step"):
                code = self.code.vmap(self.names_in(is_batched), size)
        except CompileError as error:
            return fallback.after(error)
        return replace(
            self,
            code=code,
            state_specs=_with_batch_axis(self.state_specs, size),
            y_specs=_with_batch_axis(self.y_specs, size),
            fallback=fallback,
        )

    def fall_back(self, error: CompileError) -> Loop:
        """If the reverse step only found too little on the tape, the same loop tapes its states."""
        if isinstance(error.cause, NotSavedError):
            return replace(self, may_cut=False)
        return super().fall_back(error)

    def replay_key(self) -> Hashable | None:
        """Integers and index tables are worked on in Python, so they are part of it."""
        if self.noise is not None or self.code.backend != "c":
            return None
        scalars, objects = self.constants
        integers = [scalar if type(scalar) is int else None for scalar in scalars]
        tables = [weakref.ref(found) for found in objects if isinstance(found, Points | Pattern)]
        return self.code, self.may_cut, *integers, *tables

    def numbers(self) -> Sequence[float]:
        """The trace's scalars."""
        return self.constants.scalars


def _with_batch_axis(specs: Specs, size: int) -> Specs:
    return tuple(spec._replace(shape=(size, *spec.shape)) for spec in specs)
