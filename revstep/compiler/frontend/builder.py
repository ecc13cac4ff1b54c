"""Builds a graph from a trace's instructions, by applying each call's rule."""

import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import torch

from revstep.compiler.frontend import complex_calls, inner_calls, primitives
from revstep.compiler.frontend.expansion import expand
from revstep.compiler.frontend.function_graphs import build_function
from revstep.compiler.frontend.instructions import (
    Body,
    Constant,
    Instruction,
    Trace,
    ancestors,
)
from revstep.compiler.frontend.loop_graphs import build_loop
from revstep.compiler.frontend.promotion import Operands, compute_dtype
from revstep.compiler.frontend.rules import complex_values, decomposed
from revstep.compiler.frontend.rules.complex_numbers import Complex, one_part
from revstep.compiler.frontend.rules.registry import complex_rules, has_rule, integer_rules, rules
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

    An expanded call or a body is a trace of its own, of which some `fields` are known. The `scope`
    of a loop's body has the numbers of that loop's instruction, and of those around it.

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
        fields: Mapping[int, Field] | None = None,
        scope: tuple[int, ...] = (),
    ) -> None:
        self.unfused: dict[int, Unsupported] = {}
        self._trace = trace
        self._strong_zero = strong_zero
        self._scope = scope
        self._origins = Origins()
        self._fields = dict(fields or {})
        self._tuples: dict[int, list[Field]] = {}  # the results of bodies that have several
        for number in numbers:
            self._add(number, given.get(number))

    def graph(self, results: Mapping[Name, int]) -> Graph:
        """The graph that writes the values of some instructions to arrays with these names."""
        outputs = []
        for (kind, number), instruction in results.items():
            field = self._fields[instruction]
            if field.imag is not None:
                field = complex_values.as_real(field)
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
        if spec is None:  # it is several tensors, which only unfused calls read
            return
        if spec.dtype.is_complex:
            self._fields[number] = complex_calls.read(name, spec)
        else:
            node = leaves.array(Array(*name, squeezed(spec.shape), spec.dtype))
            self._fields[number] = Field(node, tuple(spec.shape), spec.dtype)

    def _add_call(self, number: int, instruction: Instruction) -> None:
        try:
            if instruction.func is inner_calls.call_inner:
                build = functools.partial(self._build_inner, scope=(*self._scope, number))
                self._tuples[number] = build_loop(self._trace, instruction, self._fields, build)
                return
            if instruction.body is not None and instruction.spec is None:
                self._tuples[number] = self._build_body(number, instruction)
                return
            field = self._fields[number] = self._build(number, instruction)
        except Unsupported as refusal:
            self.unfused[number] = refusal.copy()
            self._add_array(number, (Kind.UNFUSED, number))
            return
        for node in field.nodes():
            self._origins.assign(node, Origin(number))
            self._origins.results.setdefault(node, Origin(number))

    def _build(self, number: int, instruction: Instruction) -> Field:
        if instruction.body is not None:
            return self._build_body(number, instruction)[0]
        if instruction.func is primitives.item and instruction.args[0] in self._tuples:
            field: Field = instruction.run(self._tuples.__getitem__)
            return field
        if instruction.func is primitives.item:
            call = next(instruction.operands())
            if (
                call in self.unfused
                and self._trace.instructions[call].func is inner_calls.call_inner
            ):
                raise self.unfused[call].copy()
        if decomposed.is_listed(instruction):
            return self._build_expanded(instruction)
        spec = instruction.spec
        if not has_rule(instruction.func):
            raise Unsupported("there is no rule for it")
        if spec is None:
            raise Unsupported("it has several results")
        operands = self._operands(instruction)
        self._check_circumstances(instruction, spec, operands.tensors)
        dtype = compute_dtype(spec, operands, self._trace.dtype, in_place=instruction.in_place)
        is_complex = operands.has_complex or spec.dtype.is_complex
        rule = _find_rule(instruction, spec, dtype, is_complex=is_complex)

        result = Result(tuple(spec.shape), dtype)
        if 0 in result.shape:  # nothing reads its value
            return _as_field(constant(0, spec.dtype.to_real()), spec)
        if not rule.takes_empty and any(0 in tensor.shape for tensor in operands.tensors):
            raise Unsupported("one of its operands is empty")
        lookup = functools.partial(self._operand, dtype=dtype)
        args, kwargs = instruction.arguments(lookup, complex_calls.number)
        kwargs = rule.with_own_keywords(kwargs)
        if is_complex:
            value = complex_calls.build(instruction, rule, result, args, kwargs)
        elif rule.pointwise:
            value = _apply_pointwise(rule, result, args, kwargs, len(operands.tensors))
        else:
            rule.check_arguments([result, *args], kwargs)
            value = rule.build(result, *args, **kwargs)
        field = _as_field(value, spec)
        if dtype != self._trace.dtype:
            for made in topological(field.nodes(), self._origins.calls):
                require_legal(made, self._trace.dtype)
        return field

    def _build_expanded(self, call: Instruction) -> Field:
        operands = list(dict.fromkeys(call.operands()))
        trace = expand(self._trace, call, operands)
        fields = {i: self._fields[number] for i, number in enumerate(operands)}
        return self._build_inner(trace, fields, trace.results)[trace.results[0]]

    def _build_body(self, number: int, call: Instruction) -> list[Field]:
        body = call.body
        if not isinstance(body, Body):
            raise Unsupported(str(body))
        numbers = list(call.operands())
        operands = [self._fields[numbers[place]] for place in body.operands]
        if call.func is primitives.call_script:
            fields = self._build_inner(body.trace, dict(enumerate(operands)), body.trace.results)
            return [fields[result] for result in body.trace.results]
        if self._strong_zero:
            raise Unsupported("strong_zero cannot guard a Function's own backward")
        return build_function(body, (*self._scope, number), operands, self._build_inner)

    def _build_inner(
        self,
        trace: Trace,
        fields: Mapping[int, Field],
        wanted: Iterable[int],
        scope: tuple[int, ...] = (),
    ) -> dict[int, Field]:
        """The `fields` of another trace, with those of the instructions `wanted`."""
        needed = ancestors(trace, wanted, through=range(len(trace.instructions)) - fields.keys())
        numbers = (number for number in needed if number not in fields)
        inner = GraphBuilder(
            trace, numbers, {}, strong_zero=self._strong_zero, fields=fields, scope=scope
        )
        for number, refusal in inner.unfused.items():
            if refusal.reason != inner_calls.RUNS_APART:
                name = inner_calls.name_of(trace.instructions[number])
                raise Unsupported(f"it needs `{name}`, and {refusal}")
        if inner.unfused:
            raise Unsupported(inner_calls.RUNS_APART)
        return inner._fields

    def _operands(self, instruction: Instruction) -> Operands:
        sources = [self._trace.instructions[number] for number in instruction.operands()]
        given = (*instruction.args, *(argument for _, argument in instruction.kwargs))
        floats = [a.value for a in given if isinstance(a, Constant) and a.type is float]
        floats += [None for source in sources if source.scalar_type is float]
        tensors = [source.spec for source in sources if source.spec is not None]
        if instruction.has_complex_number():
            return Operands(tensors, [None], has_complex=True)
        return Operands(tensors, floats, any(spec.dtype.is_complex for spec in tensors))

    def _operand(self, number: int, dtype: torch.dtype) -> Field | int:
        """An instruction's value, in its reader's dtype, or else an object's number."""
        instruction = self._trace.instructions[number]
        if number in self._fields:
            field = self._fields[number]
            imag = None if field.imag is None else cast(field.imag, dtype)
            return Field(cast(field.node, dtype), field.shape, field.dtype, field.node, imag)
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


def _find_rule(call: Instruction, result: Spec, dtype: torch.dtype, *, is_complex: bool) -> Rule:
    """The rule of a call that computes in this dtype, or in pairs of it."""
    if not is_complex:
        rule = (rules() if dtype.is_floating_point else integer_rules()).get(call.func)
        if rule is None:
            raise Unsupported(f"there is no rule for it in {dtype}")
        return rule
    rule = complex_rules().get(call.func)
    if rule is None:
        raise Unsupported(
            "there is no rule for it on complex values", "apply it to .real and .imag"
        )
    if not rule.pointwise and not result.dtype.to_real().is_floating_point:
        raise Unsupported(f"it turns complex values into {result.dtype}", "take .real first")
    return rule


def _as_field(value: Complex | Node, spec: Spec) -> Field:
    """What a rule has built, in the dtype of its call's result."""
    dtype = spec.dtype.to_real()
    imag = None
    if isinstance(value, Node):
        node = value
        imag = constant(0, dtype) if spec.dtype.is_complex else None
    elif spec.dtype.is_complex:
        node, imag = value.real, cast(value.imag, dtype)
    else:
        node = one_part(value.real, value.imag)
    return Field(cast(node, dtype), tuple(spec.shape), spec.dtype, imag=imag)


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
    node: Node = rule.build(*operands, **named, **extra)
    return node
