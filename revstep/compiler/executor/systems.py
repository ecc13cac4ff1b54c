"""Traced steps as Systems. A wholly fused one stays fused under any transform."""

import functools
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any

from revstep.compiler.executor import mixed
from revstep.compiler.executor.parts import CompiledPart
from revstep.compiler.executor.stepper import CompiledProgram
from revstep.compiler.executor.workspace import Constants
from revstep.compiler.frontend.instructions import Trace
from revstep.compiler.frontend.partition import EagerPart
from revstep.compiler.ir.graph import Name
from revstep.compiler.passes import derived
from revstep.compiler.pipeline import CompiledStep, Names
from revstep.core import functorch
from revstep.core.specs import Leaves, Spec, Specs
from revstep.eager.system import PlainSystem
from revstep.runtime import context, function
from revstep.runtime.loop import Mask, System


@dataclass(frozen=True, kw_only=True)
class TracedSystem(System):
    constants: Constants
    y: Specs

    @abstractmethod
    def program(
        self, state: Specs, wanted: Names, ys: Leaves
    ) -> CompiledProgram | mixed.MixedProgram:
        """`ys` are to be filled."""

    def names(self, count: int) -> list[Name]:
        kinds = zip(("state", "x", "param"), self.kinds(range(count)), strict=True)
        return [(kind, i) for kind, members in kinds for i in range(len(members))]

    def wanted(self, inputs: Leaves) -> Names:
        pairs = zip(self.names(len(inputs)), inputs, strict=True)
        return frozenset(name for name, leaf in pairs if functorch.needs_grad(leaf))

    def run(self, inputs: Leaves) -> Leaves:
        state = tuple(map(Spec.of, inputs[: self.leaves]))
        ys = tuple(spec.stack(self.steps // self.every) for spec in self.y)
        return function.run_system(self, self.program(state, self.wanted(inputs), ys), inputs)


@dataclass(frozen=True, kw_only=True)
class FusedSystem(TracedSystem):
    code: CompiledStep

    def program(self, state: Specs, wanted: Names, ys: Leaves) -> CompiledProgram:
        active = self.code.active(wanted)
        return CompiledProgram(
            self.code, self.constants, state, self.inputs, self.every, active, ys
        )

    def tangent(self, moving: Mask) -> System:
        pairs: list[tuple[Name, Name]] = []
        for names, flags in zip(*map(self.kinds, (self.names(len(moving)), moving)), strict=True):
            chosen = [name for name, flag in zip(names, flags, strict=True) if flag]
            pairs += [(name, (name[0], len(names) + i)) for i, name in enumerate(chosen)]
        leaves, inputs = self.tangent_counts(moving)
        code = _tangent(self.code, tuple(pairs))
        return replace(self, code=code, leaves=leaves, inputs=inputs, y=2 * self.y)

    def batched(self, mapped: Mask, size: int) -> System:
        names = frozenset(
            n for n, flag in zip(self.names(len(mapped)), mapped, strict=True) if flag
        )
        y = tuple(spec._replace(shape=(size, *spec.shape)) for spec in self.y)
        return replace(self, code=_batched(self.code, names, size), y=y)


@functools.lru_cache(64)
def _tangent(code: CompiledStep, pairs: tuple[tuple[Name, Name], ...]) -> CompiledStep:
    step = derived.tangent(code.step, dict(pairs), code.strong_zero)
    return CompiledStep(step, code.dtype, code.backend, code.strong_zero)


@functools.lru_cache(64)
def _batched(code: CompiledStep, mapped: Names, size: int) -> CompiledStep:
    step = derived.batched(code.step, mapped, size)
    return CompiledStep(step, code.dtype, code.backend, code.strong_zero)


@dataclass(frozen=True, kw_only=True)
class MixedSystem(TracedSystem):
    """Its tangent and batched loops run all of the trace in PyTorch."""

    trace: Trace
    parts: list[CompiledPart | EagerPart]
    autocast: context.Autocast

    always_batches = False

    def program(self, state: Specs, wanted: Names, ys: Leaves) -> mixed.MixedProgram:
        active = mixed.active_values(self.trace, wanted)
        settings = (self.constants, self.inputs, self.every, active, self.autocast)
        return mixed.MixedProgram(self.trace, self.parts, *settings, ys)

    def tangent(self, moving: Mask) -> System:
        return self._plain().tangent(moving)

    def batched(self, mapped: Mask, size: int) -> System:
        return self._plain().batched(mapped, size)

    def _plain(self) -> PlainSystem:
        return PlainSystem(**self.settings(), step=self._step, autocast=self.autocast)

    def _step(self, inputs: Leaves) -> Leaves:
        sources: dict[str, Any] = dict(
            zip(("state", "x", "param"), self.kinds(inputs), strict=True)
        )
        sources |= {"scalar": self.constants.scalars, "object": self.constants.objects}
        values: list[Any] = []
        for call in self.trace.instructions:
            values.append(
                sources[call.func][call.args[0]] if call.is_input else call.run(values.__getitem__)
            )
        return tuple(values[n] for n in self.trace.results)
