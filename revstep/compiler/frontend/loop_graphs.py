"""Builds the nodes of a loop inside a step, from the traces of its bodies."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from revstep.compiler.frontend import inner_calls
from revstep.compiler.frontend.function_graphs import Build
from revstep.compiler.frontend.inner_calls import LoopOptions, Replay
from revstep.compiler.frontend.instructions import Instruction, Trace
from revstep.compiler.frontend.rules.rule import Field
from revstep.compiler.ir import index_map, leaves
from revstep.compiler.ir.arrays import COMPUTE_DTYPES, Array, Kind
from revstep.compiler.ir.index_map import Segment, squeezed
from revstep.compiler.ir.inner_loops import FLAG_DTYPE, Carried, Collected, LoopParts
from revstep.compiler.ir.movement import reindex
from revstep.compiler.ir.node import Node, topological
from revstep.compiler.ir.pointwise import cast, equal
from revstep.compiler.passes.nest_loops import checkpointed_loop
from revstep.core.errors import Unsupported
from revstep.core.specs import Spec
from revstep.runtime.kept import Every, Kept, Listed

# The `max_steps` of a `while_loop` that has none, or more. Past it, the step runs in PyTorch.
_MOST_STEPS = 2**18


def build_loop(
    step: Trace, instruction: Instruction, fields: Mapping[int, Field], build: Build
) -> list[Field]:
    """The results of a `call_inner`, from the `fields` of the step's instructions."""
    call = inner_calls.call_of(instruction)
    assert call is not None
    options = call.options
    if not isinstance(options, LoopOptions):
        raise Unsupported(inner_calls.RUNS_APART)
    if not options.may_fuse:
        raise Unsupported("it is given backend='torch'", "leave that out")
    boundary = _Boundary(step, fields, build)
    for spec in call.results:
        boundary.check(spec)
    linked = instruction.linked or inner_calls.linked_bodies(step, instruction)
    bodies = [
        _Body(*pair, own)
        for pair, own in zip(inner_calls.bodies_of(instruction), linked, strict=True)
    ]
    operands = [fields[number] for number in inner_calls.operands_of(instruction)]
    count = bodies[-1].linked.leaves
    if options.stops:
        nodes = _while_loop(boundary, bodies, operands, options)
    else:
        nodes = _scan(boundary, bodies[0], operands, options)
    remaining = iter(nodes)
    outputs = []
    for place, spec in enumerate(call.results):
        parts = list(itertools.islice(remaining, 2 if spec.dtype.is_complex else 1))
        if place >= count and not options.stops:
            parts = [_kept(stack, options.kept, options.steps) for stack in parts]
        outputs.append(_field(parts, spec))
    return outputs


class _Body(NamedTuple):
    """A body, the numbers of what it closes over, and its trace in the step's numbering."""

    replay: Replay
    captured: tuple[int, ...]
    linked: Trace

    def argument_specs(self) -> list[Spec]:
        """Those of its state, and then of its x."""
        code = self.replay.trace.instructions
        own = (i for i in code if i.input is not None and i.input.kind in ("state", "x"))
        return [instruction.spec for instruction in own if instruction.spec is not None]


def _scan(
    boundary: "_Boundary", body: _Body, operands: Sequence[Field], options: LoopOptions
) -> list[Node]:
    """The parts of the last state, and of the stacks of every step's y."""
    count = body.linked.leaves
    kinds = ["state"] * count + ["x"] * (len(operands) - count)
    arguments = list(map(boundary.enter, kinds, operands, body.argument_specs()))
    results = boundary.call(body, arguments, is_inside=True)
    next_state = [node for field in results[:count] for node in boundary.parts(field)]
    ys = [
        Collected(node, squeezed(field.shape))
        for field in results[count:]
        for node in boundary.parts(field)
    ]
    parts = boundary.loop(next_state, ys)
    read = {node.attrs for node in topological(y.value for y in ys)}
    if not parts.state and read.isdisjoint([*parts.xs, *parts.params]):
        raise Unsupported("it has no state, and its y reads no tensor", "make that y directly")
    return checkpointed_loop(parts, options.steps, options.memory)


def _while_loop(
    boundary: "_Boundary", bodies: Sequence[_Body], state: Sequence[Field], options: LoopOptions
) -> list[Node]:
    """The parts of the last state, and then whether the condition has failed there."""
    cond, step = bodies

    def flag(leaves: Sequence[Field], *, is_inside: bool) -> Node:
        (holds,) = boundary.call(cond, leaves, is_inside=is_inside)
        return cast(holds.node, FLAG_DTYPE)

    first = Field(flag(state, is_inside=False), ())
    boundary.enter("state", first, Spec((), FLAG_DTYPE, step.linked.device))
    arguments = list(map(boundary.enter, itertools.repeat("state"), state, step.argument_specs()))
    results = boundary.call(step, arguments, is_inside=True)
    following = [flag(results, is_inside=True), *(n for f in results for n in boundary.parts(f))]
    if not options.is_checked or options.steps < 2:
        raise Unsupported(inner_calls.RUNS_APART)
    parts = boundary.loop(following, ())._replace(stops=True)
    goes_on, *last = checkpointed_loop(parts, min(options.steps, _MOST_STEPS), options.memory)
    return [*last, equal(goes_on, 0)]


class _Boundary:
    """The arrays through which values enter a loop's body.

    A complex value takes two. Booleans take the working dtype, as in all other scratch.
    """

    def __init__(self, step: Trace, fields: Mapping[int, Field], build: Build) -> None:
        self._step = step
        self._fields = fields
        self._build = build
        self._operands: dict[str, dict[Array, Node]] = {"state": {}, "x": {}, "param": {}}

    def enter(self, kind: str, outer: Field, spec: Spec) -> Field:
        """The body's field, of this spec, for a value of the step."""
        if kind != "state" and all(node.shape is None for node in outer.nodes()):
            return replace(outer, shape=tuple(spec.shape))
        is_number = kind == "param" and not spec.shape  # kernels get a copy, wherever it is
        self.check(spec._replace(device=self._step.device) if is_number else spec)
        nodes = []
        for part in self.parts(outer):
            number = sum(map(len, self._operands.values()))
            array = Array(Kind.X, number, squeezed(spec.shape), part.dtype)
            self._operands[kind][array] = part
            nodes.append(leaves.array(array))
        return _field(nodes, spec)

    def call(self, body: _Body, arguments: Sequence[Field], *, is_inside: bool) -> list[Field]:
        """A body's results for its state and x, inside the loop or else in the step itself."""
        given = body.replay.by_kind(arguments, body.captured)
        fields = {}
        for number, instruction in enumerate(body.replay.trace.instructions):
            source, spec = instruction.input, instruction.spec
            if source is None or spec is None:
                continue
            value = given[source.kind][source.number]
            if source.kind == "param":
                value = self._fields[value]
                value = self.enter("param", value, spec) if is_inside else value
            fields[number] = value
        fields = self._build(body.linked, fields, body.linked.results)
        return [fields[number] for number in body.linked.results]

    def check(self, spec: Spec) -> None:
        """Raise Unsupported unless kernels can keep such a tensor in memory."""
        if 0 in spec.shape:
            raise Unsupported("it takes or gives an empty tensor")
        if spec.dtype.to_real() not in (*COMPUTE_DTYPES, torch.bool):
            raise Unsupported(f"it takes or gives a tensor of {spec.dtype}", "convert that first")
        if spec.device != self._step.device:
            raise Unsupported(f"one of its tensors is on {spec.device}", "move it to the state's")

    def parts(self, field: Field) -> list[Node]:
        """A value's nodes, as they lie in memory."""
        return [cast(n, self._step.dtype) if n.dtype == torch.bool else n for n in field.nodes()]

    def loop(self, next_state: Sequence[Node], ys: Sequence[Collected]) -> LoopParts:
        """The loop with these results. A custom Function in it reads its constants directly."""
        pairs = zip(self._operands["state"].items(), next_state, strict=True)
        state = [Carried(array, first, following) for (array, first), following in pairs]
        params = self._operands["param"].copy()
        for node in topological([*next_state, *(y.value for y in ys)]):
            if node.op == "array" and (array := node.attribute(Array)).kind is Kind.PARAM:
                params[array] = node
        return LoopParts(state, self._operands["x"], params, ys)


def _field(nodes: Sequence[Node], spec: Spec) -> Field:
    real, *imag = (cast(node, spec.dtype.to_real()) for node in nodes)
    return Field(real, tuple(spec.shape), spec.dtype, imag=imag[0] if imag else None)


def _kept(stack: Node, kept: Kept, steps: int) -> Node:
    """The entries of the steps that are kept, of which there are some."""
    if kept.is_all or stack.shape is None:
        return stack
    count = kept.before(steps)
    if isinstance(kept, Every):
        segments = [Segment(0, count, kept.period - 1, kept.period)]
    else:
        assert isinstance(kept, Listed)
        segments = [Segment(i, i + 1, number - 1, 1) for i, number in enumerate(kept.numbers)]
    return reindex(stack, index_map.along_axes(stack.shape, {0: (count, segments)}))
