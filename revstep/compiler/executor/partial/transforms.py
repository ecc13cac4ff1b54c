"""The programs of a step's tangent and of a batch of steps.

A fused part stays fused, as the compiler transforms its graph. Any other is put under `torch.func`.
"""

import itertools
from collections.abc import Iterable
from dataclasses import replace

import torch

from revstep.compiler.executor.partial.program import CompiledPart, Part, Program, TorchPart
from revstep.compiler.executor.workspace import Constants
from revstep.compiler.frontend import primitives
from revstep.compiler.ir.arrays import Kind, Name
from revstep.compiler.passes.jvp import tangent_offsets
from revstep.core import cache
from revstep.core.specs import Leaves, Spec
from revstep.eager import flat_step
from revstep.runtime.loop import Inputs


@cache.memoized(32)
def jvp(program: Program, has_tangent: Inputs[bool]) -> Program:
    """The program of `Loop.jvp`."""
    return _Tangents(program, has_tangent).program()


class _Tangents:
    """Gives each value that depends on an input's tangent a value for its own."""

    def __init__(self, program: Program, has_tangent: Inputs[bool]) -> None:
        self._program = program
        self._specs = dict(program.specs)
        self._tangents: dict[int, int] = {}
        self._state = self._add(program.state)
        self._x = self._add(itertools.compress(program.x, has_tangent.xs))
        count = len(has_tangent.params)
        with_tangent = itertools.compress(range(count), has_tangent.params)
        self._param_numbers = {number: count + i for i, number in enumerate(with_tangent)}
        self._params = dict(program.params)
        for number, tangent_number in self._param_numbers.items():
            if number in program.params:
                (self._params[tangent_number],) = self._add([program.params[number]])

    def program(self) -> Program:
        program = self._program
        parts = [
            self._compiled(part) if isinstance(part, CompiledPart) else self._torch(part)
            for part in program.parts
        ]
        parts += [self._zeros(n) for n in dict.fromkeys(program.results) if n not in self._tangents]
        state, y = program.results[: len(program.state)], program.results[len(program.state) :]
        results = (*state, *map(self._tangents.__getitem__, state))
        results += (*y, *map(self._tangents.__getitem__, y))
        return replace(
            program,
            parts=tuple(parts),
            specs=self._specs,
            state=program.state + self._state,
            x=program.x + self._x,
            params=self._params,
            results=results,
        )

    def _add(self, values: Iterable[int]) -> tuple[int, ...]:
        """New values, which are the tangents of these."""
        first = max(self._specs) + 1
        added = {value: first + i for i, value in enumerate(values)}
        self._specs |= {tangent: self._specs[value] for value, tangent in added.items()}
        self._tangents |= added
        return tuple(added.values())

    def _varied(self, values: Iterable[int]) -> list[int]:
        return [n for n in values if n in self._tangents and self._specs[n].is_differentiable]

    def _compiled(self, part: CompiledPart) -> Part:
        inputs = {n: self._tangents[n] for n in self._varied(part.inputs)}
        names: dict[Name, Name] = {(Kind.X, n): (Kind.X, tangent) for n, tangent in inputs.items()}
        for number, tangent_number in self._param_numbers.items():
            if (Kind.PARAM, number) in part.code.input_dtypes:
                names[Kind.PARAM, number] = (Kind.PARAM, tangent_number)
        if not names:
            return part
        offset = tangent_offsets(part.code.graph)[Kind.Y]
        return CompiledPart(
            code=part.code.jvp(names),
            inputs=(*part.inputs, *inputs.values()),
            outputs=part.outputs + self._add(part.outputs),
            arrays=part.arrays + tuple(offset + number for number in part.arrays),
        )

    def _torch(self, part: TorchPart) -> Part:
        varied = self._varied(part.inputs)
        has_tangent = [self._specs[n].is_differentiable for n in part.outputs]
        if not (varied and part.is_differentiable and any(has_tangent)):
            return part
        places = [place for place, number in enumerate(part.inputs) if number in varied]

        def function(constants: Constants, inputs: Leaves) -> Leaves:
            primals = inputs[: len(part.inputs)]
            tangents = dict(zip(places, inputs[len(part.inputs) :], strict=True))
            outputs, found = flat_step.push_forward(
                lambda given: part.function(constants, given), primals, tangents
            )
            return (*outputs, *itertools.compress(found, has_tangent))

        return replace(
            part,
            function=function,
            inputs=(*part.inputs, *map(self._tangents.__getitem__, varied)),
            outputs=part.outputs + self._add(itertools.compress(part.outputs, has_tangent)),
            own_derivative=None,
        )

    def _zeros(self, value: int) -> Part:
        spec = self._specs[value]
        return TorchPart(lambda *_: (primitives.full(spec, 0),), (), self._add([value]), "zeros")


@cache.memoized(32)
def vmap(program: Program, is_batched: Inputs[bool], size: int) -> Program:
    """The program of `Loop.vmap`. A part that reads no batched value serves the whole batch."""
    params = {number for number, flag in enumerate(is_batched.params) if flag}
    batched = {*program.state, *itertools.compress(program.x, is_batched.xs)}
    batched |= {value for number, value in program.params.items() if number in params}
    parts: list[Part] = []
    for part in program.parts:
        mapped = _batched_part(part, batched, params, size)
        parts.append(mapped or part)
        if mapped is not None:
            batched.update(part.outputs)

    specs = {n: _batched(spec, size) if n in batched else spec for n, spec in program.specs.items()}
    expanded: dict[int, int] = {}
    for number in dict.fromkeys(program.results):
        if number not in batched:
            expanded[number] = max(specs) + 1
            specs[expanded[number]] = _batched(specs[number], size)
            parts.append(_expansion(number, expanded[number], size))
    results = tuple(expanded.get(number, number) for number in program.results)
    return replace(program, parts=tuple(parts), specs=specs, results=results)


def _batched(spec: Spec, size: int) -> Spec:
    return spec._replace(shape=(size, *spec.shape))


def _batched_part(part: Part, batched: set[int], params: set[int], size: int) -> Part | None:
    """The part over a batch, or None if it reads neither `batched` values nor `params`."""
    if isinstance(part, CompiledPart):
        names = {(Kind.X, n) for n in batched.intersection(part.inputs)}
        names |= {(Kind.PARAM, number) for number in params}.intersection(part.code.input_dtypes)
        return replace(part, code=part.code.vmap(frozenset(names), size)) if names else None
    if batched.isdisjoint(part.inputs):
        return None
    is_batched = tuple(number in batched for number in part.inputs)

    def function(constants: Constants, inputs: Leaves) -> Leaves:
        return flat_step.vmap(lambda given: part.function(constants, given), is_batched)(inputs)

    return replace(part, function=function, own_derivative=None)


def _expansion(source: int, target: int, size: int) -> Part:
    def function(constants: Constants, inputs: Leaves) -> Leaves:
        return (torch.broadcast_to(inputs[0], (size, *inputs[0].shape)),)

    return TorchPart(function, (source,), (target,), "expand")
