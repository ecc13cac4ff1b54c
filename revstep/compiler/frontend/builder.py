"""Builds a graph from a trace's instructions, by applying each call's rule."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from revstep.compiler.frontend.expansion import expand
from revstep.compiler.frontend.instructions import Constant, Instruction, Trace
from revstep.compiler.frontend.promotion import Operands, compute_dtype
from revstep.compiler.frontend.rules import decomposed
from revstep.compiler.frontend.rules.registry import integer_rules, rules
from revstep.compiler.frontend.rules.rule import Field, Result, Rule
from revstep.compiler.ir import leaves
from revstep.compiler.ir.arrays import Access, Array, Kind, Name
from revstep.compiler.ir.graph import Graph, Output
from revstep.compiler.ir.index_map import squeezed
from revstep.compiler.ir.node import Node, constant, topological
from revstep.compiler.ir.origins import Origin, Origins
from revstep.compiler.ir.pointwise import cast
from revstep.compiler.passes.legalize_types import require_legal
from revstep.core.errors import Unsupported
from revstep.core.specs import Spec
from revstep.kernels.csr import function as csr_function


class GraphBuilder:
    """The nodes of the instructions `numbers`, of which those in `given` are arrays instead.

    The inputs of an expanded call's trace are the `fields` of the step that makes the call.

    Attributes:
        unfused: The calls that cannot be fused, with the reasons. Their results are arrays too.
    """

    def __init__(
        self,
        trace: Trace,
        numbers: Iterable[int],
        given: Mapping[int, Name],
        *,
        strong_zero: bool,
        fields: Sequence[Field] = (),
    ) -> None:
        self.unfused: dict[int, Unsupported] = {}
        self._trace = trace
        self._strong_zero = strong_zero
        self._origins = Origins()
        self._fields = dict(enumerate(fields))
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

    def count_nodes(self, numbers: Container[int]) -> int:
        """How many nodes were made for some instructions."""
        return sum(origin.instruction in numbers for origin in self._origins.calls.values())

    def _add(self, number: int, name: Name | None) -> None:
        instruction = self._trace.instructions[number]
        source = instruction.input
        if name is not None:
            self._add_array(number, name)
        elif source is None:
            self._add_call(number, instruction)
        elif source.kind not in ("scalar", "object"):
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
        if decomposed.is_listed(instruction):
            return self._build_expanded(instruction)
        spec = instruction.spec
        if instruction.func not in rules() and instruction.func not in integer_rules():
            raise Unsupported("there is no rule for it")
        if spec is None:
            raise Unsupported("it has several results")
        operands = self._operands(instruction)
        self._check_circumstances(instruction, spec, operands.tensors)
        dtype = compute_dtype(spec, operands, self._trace.dtype, in_place=instruction.in_place)
        rule = (rules() if dtype.is_floating_point else integer_rules()).get(instruction.func)
        if rule is None:
            raise Unsupported(f"there is no rule for it in {dtype}")

        result = Result(tuple(spec.shape), dtype)
        if 0 in result.shape:  # nothing reads its value
            return Field(constant(0, spec.dtype), result.shape, spec.dtype)
        if not rule.takes_empty and any(0 in tensor.shape for tensor in operands.tensors):
            raise Unsupported("one of its operands is empty")
        args, kwargs = instruction.arguments(lambda number: self._operand(number, dtype))
        if rule.pointwise:
            node = _apply_pointwise(rule, result, args, kwargs, len(operands.tensors))
        else:
            rule.check_arguments([result, *args], kwargs)
            node = rule.build(result, *args, **kwargs)
        if dtype != self._trace.dtype:
            for made in topological([node], self._origins.calls):
                require_legal(made, self._trace.dtype)
        return Field(cast(node, spec.dtype), result.shape, spec.dtype)

    def _build_expanded(self, call: Instruction) -> Field:
        operands = list(dict.fromkeys(call.operands()))
        trace = expand(self._trace, call, operands)
        numbers = range(len(operands), len(trace.instructions))
        fields = [self._fields[number] for number in operands]
        inner = GraphBuilder(trace, numbers, {}, strong_zero=self._strong_zero, fields=fields)
        for number, refusal in inner.unfused.items():
            raise Unsupported(f"it needs `{trace.instructions[number].name}`, and {refusal}")
        return inner._fields[trace.results[0]]

    def _operands(self, instruction: Instruction) -> Operands:
        sources = [self._trace.instructions[number] for number in instruction.operands()]
        given = (*instruction.args, *(argument for _, argument in instruction.kwargs))
        floats = [a.value for a in given if isinstance(a, Constant) and a.type is float]
        floats += [None for source in sources if source.scalar_type is float]
        return Operands([source.spec for source in sources if source.spec is not None], floats)

    def _operand(self, number: int, dtype: torch.dtype) -> Field | int:
        """An instruction's value, in its reader's dtype, or else an object's number."""
        instruction = self._trace.instructions[number]
        if number in self._fields:
            field = self._fields[number]
            return replace(field, node=cast(field.node, dtype), source=field.node)
        assert instruction.input is not None
        if instruction.input.kind == "object":
            return instruction.input.number
        if not dtype.is_floating_point and (instruction.scalar_type, dtype) != (int, torch.int64):
            raise Unsupported(
                f"a number that is read at run time may not fit {dtype}", "pass it as a tensor"
            )
        return Field(leaves.scalar(instruction.input.number, dtype), ())

    def _check_circumstances(
        self, instruction: Instruction, result: Spec, operands: Sequence[Spec]
    ) -> None:
        """Refuse a call that kernels cannot make, whatever its rule."""
        if result.device != self._trace.device:
            raise Unsupported(f"its result is on {result.device}", "keep it on the state's device")
        is_logic = instruction.name.startswith("logical_")
        if is_logic and instruction.in_place and result.dtype.is_floating_point:
            raise Unsupported(
                "it overwrites floats, and autograd does not see that", "use the result it returns"
            )
        if instruction.func is csr_function.csr and self._strong_zero and len(operands) > 1:
            raise Unsupported("strong_zero cannot guard a product with weights")


def _apply_pointwise(
    rule: Rule, result: Result, args: list[Any], kwargs: dict[str, Any], tensor_count: int
) -> Node:
    """Apply a rule to the call's arguments, each but a string broadcast to the result's shape."""
    given = {key: value for key, value in kwargs.items() if value is not None}
    extra = {}
    if "tensor_operands" in rule.signature.parameters:
        extra["tensor_operands"] = tensor_count
    rule.check_arguments(args, given | extra)
    operands = [None if value is None else result.broadcast(value) for value in args]
    named = {k: v if isinstance(v, str) else result.broadcast(v) for k, v in given.items()}
    return rule.build(*operands, **named, **extra)
