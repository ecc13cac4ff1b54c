"""From a trace's instructions to graph nodes, for those that can be fused."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from revstep.compiler.frontend import torch_calls
from revstep.compiler.frontend.instructions import Instruction, Trace
from revstep.compiler.frontend.structures import Field, stretched
from revstep.compiler.ir import graph
from revstep.compiler.ir.graph import Name, Node
from revstep.compiler.ir.views import Shape, squeezed
from revstep.core.specs import Spec


class Step(NamedTuple):
    """By "state" for the next state, and by "y"."""

    results: dict[Name, Node]
    shapes: dict[Name, Shape]


class Builder:
    """Builds the instructions `numbers`. Those in `given` are arrays instead.

    So is any that cannot be fused, which is then listed in `foreign`.
    """

    def __init__(
        self, trace: Trace, numbers: Iterable[int], given: Mapping[int, Name], strong_zero: bool
    ) -> None:
        self.foreign: set[int] = set()
        self._trace, self._strong_zero = trace, strong_zero
        self._values: dict[int, Any] = {}
        for number in numbers:
            instruction = trace.instructions[number]
            name = given.get(number)
            if name is None and instruction.input is not None:
                name = (instruction.input.kind, instruction.input.number)
            if name is None:
                try:
                    self._values[number] = self._build(instruction)
                    continue
                except (TypeError, ValueError):
                    self.foreign.add(number)
            self._values[number] = self._input(name or ("foreign", number), instruction.spec)

    def step(self, results: Mapping[Name, int]) -> Step:
        fields: dict[Name, Field] = {name: self._values[n] for name, n in results.items()}
        return Step(
            {name: graph.real(field.node) for name, field in fields.items()},
            {name: squeezed(field.shape) for name, field in fields.items()},
        )

    def _input(self, name: Name, spec: Spec | None) -> Field | int:
        if name[0] == "scalar":
            return Field(graph.node("scalar", detail=name[1]), ())
        if spec is None:
            return name[1]
        array = graph.array(*name, squeezed(spec.shape))
        return Field(graph.boolean(array) if spec.dtype == torch.bool else array, tuple(spec.shape))

    def _build(self, instruction: Instruction) -> Field:
        name, spec = torch_calls.names().get(instruction.func), instruction.spec
        if name is None or spec is None or not self._suits(name, instruction, spec):
            raise TypeError
        shape, (args, kwargs) = tuple(spec.shape), instruction.arguments(self._values.__getitem__)
        if name in torch_calls.STRUCTURAL:
            value = torch_calls.STRUCTURAL[name](shape, *args, **kwargs)
        else:
            operands = (None if arg is None else stretched(arg, shape) for arg in args)
            named = {key: stretched(arg, shape) for key, arg in kwargs.items() if arg is not None}
            bounds = {"fields": len(self._specs(instruction)) > 1} if "clamp" in name else {}
            value = torch_calls.BUILDERS[name](*operands, **named, **bounds)
        return Field(graph.boolean(value) if spec.dtype == torch.bool else graph.real(value), shape)

    def _specs(self, instruction: Instruction) -> list[Spec]:
        """Of its tensor operands."""
        return [spec for n in instruction.operands() if (spec := self._trace.instructions[n].spec)]

    def _suits(self, name: str, instruction: Instruction, result: Spec) -> bool:
        """Whether computing in the state's dtype gives what PyTorch does."""
        trace, specs = self._trace, self._specs(instruction)
        if result.dtype not in (trace.dtype, torch.bool) or result.device != trace.device:
            return False
        if any(0 in spec.shape or spec.dtype.is_complex for spec in (result, *specs)):
            return False
        if name == "csr" and self._strong_zero and len(specs) > 1:
            return False
        others = [spec for spec in specs if spec.dtype not in (trace.dtype, torch.bool)]
        if instruction.in_place and any(s.shape and s.dtype == torch.float64 for s in others):
            return False  # it is done in the wider dtype, and then rounded
        if result.dtype == torch.bool:
            promoted = any(spec.dtype == trace.dtype and spec.shape for spec in specs)
            return not others or (promoted and not any(spec.shape for spec in others))
        return True
