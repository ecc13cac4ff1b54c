"""Builds a graph from a trace's instructions, by applying each call's rule."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from revstep.compiler.frontend.instructions import Instruction, Trace
from revstep.compiler.frontend.rules.registry import rules
from revstep.compiler.frontend.rules.rule import Field, Result, Rule
from revstep.compiler.ir import leaves
from revstep.compiler.ir.arrays import Access, Array, Kind, Name
from revstep.compiler.ir.graph import Graph, Output
from revstep.compiler.ir.index_map import squeezed
from revstep.compiler.ir.node import Node
from revstep.compiler.ir.origins import Origin, Origins
from revstep.compiler.ir.pointwise import NUMBERS, cast
from revstep.core.errors import Unsupported
from revstep.core.specs import Spec
from revstep.kernels.csr import function as csr_function


class GraphBuilder:
    """The nodes of the instructions `numbers`, of which those in `given` are arrays instead.

    Attributes:
        unfused: The calls that cannot be fused, with the reasons. Their results are arrays too.
    """

    def __init__(
        self, trace: Trace, numbers: Iterable[int], given: Mapping[int, Name], *, strong_zero: bool
    ) -> None:
        self.unfused: dict[int, Unsupported] = {}
        self._trace = trace
        self._strong_zero = strong_zero
        self._origins = Origins()
        self._fields: dict[int, Field] = {}
        for number in numbers:
            self._add(number, given.get(number))

    def graph(self, results: Mapping[Name, int]) -> Graph:
        """The graph that writes the values of some instructions to arrays with these names."""
        outputs = []
        for (kind, number), instruction in results.items():
            field = self._fields[instruction]
            array = Array(kind, number, squeezed(field.shape), field.node.dtype)
            outputs.append(Output(Access.whole(array), field.node))
        return Graph(tuple(outputs), self._origins)

    def _add(self, number: int, name: Name | None) -> None:
        instruction = self._trace.instructions[number]
        source = instruction.input
        if name is not None:
            self._add_array(number, name)
        elif source is None:
            self._add_call(number, instruction)
        elif source.kind == "scalar":
            self._fields[number] = Field(leaves.scalar(source.number, self._trace.dtype), ())
        elif source.kind != "object":
            self._add_array(number, (Kind(source.kind), source.number))

    def _add_array(self, number: int, name: Name) -> None:
        spec = self._trace.instructions[number].spec
        if spec is not None:  # or else it is several tensors, which only unfused calls read
            node = leaves.array(Array(*name, squeezed(spec.shape), spec.dtype))
            self._fields[number] = Field(node, tuple(spec.shape), spec.dtype)

    def _add_call(self, number: int, instruction: Instruction) -> None:
        try:
            field = self._fields[number] = self._build(instruction)
        except Unsupported as refusal:
            self.unfused[number] = refusal.copy()
            self._add_array(number, (Kind.UNFUSED, number))
            return
        self._origins.assign(field.node, Origin(number))
        self._origins.results.setdefault(field.node, Origin(number))

    def _build(self, instruction: Instruction) -> Field:
        rule = rules().get(instruction.func)
        if rule is None:
            raise Unsupported("there is no rule for it")
        if instruction.spec is None:
            raise Unsupported("it has several results")
        operands = (self._trace.instructions[number].spec for number in instruction.operands())
        tensors = [spec for spec in operands if spec is not None]
        self._check_types(instruction, instruction.spec, tensors)

        result = Result(tuple(instruction.spec.shape), self._trace.dtype)
        args, kwargs = instruction.arguments(self._operand)
        if rule.pointwise:
            node = _apply_pointwise(rule, result, args, kwargs, len(tensors))
        else:
            rule.check_arguments([result, *args], kwargs)
            node = rule.build(result, *args, **kwargs)
        return Field(cast(node, instruction.spec.dtype), result.shape, instruction.spec.dtype)

    def _operand(self, number: int) -> Field | int:
        """An instruction's value in the dtype that kernels compute in, or an object's number."""
        source = self._trace.instructions[number].input
        if source is not None and source.kind == "object":
            return source.number
        field = self._fields[number]
        if field.node.dtype == self._trace.dtype:
            return field
        return replace(field, node=cast(field.node, self._trace.dtype))

    def _check_types(self, instruction: Instruction, result: Spec, operands: list[Spec]) -> None:
        """Refuse a call unless computing it in the state's dtype gives what PyTorch does."""
        dtype = self._trace.dtype
        convert = f"convert its operands to {dtype}"
        if result.dtype not in (dtype, torch.bool):
            raise Unsupported(f"its result is {result.dtype}, and the state {dtype}", convert)
        if result.device != self._trace.device:
            raise Unsupported(f"its result is on {result.device}", "keep it on the state's device")
        if any(0 in spec.shape for spec in (result, *operands)):
            raise Unsupported("one of its tensors is empty")
        others = [spec for spec in operands if spec.dtype not in (dtype, torch.bool)]
        for spec in others:
            if spec.dtype not in NUMBERS:
                raise Unsupported(f"an operand is {spec.dtype}", convert)
            if instruction.in_place and spec.shape and spec.dtype == torch.float64:
                raise Unsupported("it computes in float64, and then rounds", convert)
        if others and result.dtype == torch.bool and not _compares_in(dtype, operands, others):
            raise Unsupported(f"it compares in {others[0].dtype}", convert)
        if instruction.func is csr_function.csr and self._strong_zero and len(operands) > 1:
            raise Unsupported("strong_zero cannot guard a product with weights")


def _compares_in(dtype: torch.dtype, operands: list[Spec], others: list[Spec]) -> bool:
    """Whether PyTorch converts the `others` to `dtype`, as it does 0-d tensors beside a field."""
    has_field = any(spec.dtype == dtype and spec.shape for spec in operands)
    return has_field and not any(spec.shape for spec in others)


def _apply_pointwise(
    rule: Rule, result: Result, args: list[Any], kwargs: dict[str, Any], tensor_count: int
) -> Node:
    """Apply a rule to the call's arguments, each broadcast to the result's shape."""
    given = {key: value for key, value in kwargs.items() if value is not None}
    extra = {}
    if "tensor_operands" in rule.signature.parameters:
        extra["tensor_operands"] = tensor_count
    rule.check_arguments(args, given | extra)
    operands = [None if value is None else result.broadcast(value) for value in args]
    named = {key: result.broadcast(value) for key, value in given.items()}
    return rule.build(*operands, **named, **extra)
