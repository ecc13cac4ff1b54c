"""Builds the nodes of a `loop` or `scan` inside a step, from its body's trace."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from revstep.compiler.frontend import inner_calls
from revstep.compiler.frontend.function_graphs import Build
from revstep.compiler.frontend.inner_calls import LoopOptions
from revstep.compiler.frontend.instructions import Body, Instruction, Trace
from revstep.compiler.frontend.rules.rule import Field
from revstep.compiler.ir import index_map, leaves
from revstep.compiler.ir.arrays import COMPUTE_DTYPES, Array, Kind
from revstep.compiler.ir.index_map import Segment, squeezed
from revstep.compiler.ir.inner_loops import Carried, Collected, LoopParts
from revstep.compiler.ir.movement import reindex
from revstep.compiler.ir.node import Node, topological
from revstep.compiler.ir.pointwise import cast
from revstep.compiler.passes.nest_loops import checkpointed_loop
from revstep.core.errors import Unsupported
from revstep.core.specs import Spec
from revstep.runtime.kept import Every, Kept, Listed


def build_loop(
    step: Trace, instruction: Instruction, fields: Mapping[int, Field], build: Build
) -> list[Field]:
    """The last state and the stacks of kept ys, from the `fields` of the step's instructions."""
    call = inner_calls.call_of(instruction)
    assert call is not None
    options = call.options
    assert isinstance(options, LoopOptions)
    if not options.may_fuse:
        raise Unsupported("it is given backend='torch'", "leave that out")
    if isinstance(instruction.body, Body):
        body = instruction.body.trace
    else:
        body = inner_calls.linked_body(step, instruction)
    operands = inner_calls.operands_of(instruction)
    ((replay, captured),) = inner_calls.bodies_of(instruction)
    sources = replay.by_kind(operands, captured)

    boundary = _Boundary(step)
    inner: dict[int, Field] = {}
    for number, own in enumerate(replay.trace.instructions):
        if own.input is not None and own.spec is not None:
            kind, place = own.input
            inner[number] = boundary.enter(kind, fields[sources[kind][place]], own.spec)
    inner = build(body, inner, body.results)

    results = [inner[number] for number in body.results]
    for spec in call.results:
        boundary.check(spec)
    next_state = [node for field in results[: body.leaves] for node in boundary.parts(field)]
    ys = [
        Collected(node, squeezed(field.shape))
        for field in results[body.leaves :]
        for node in boundary.parts(field)
    ]
    found = iter(checkpointed_loop(boundary.loop(next_state, ys), options.steps, options.memory))
    outputs = []
    for place, spec in enumerate(call.results):
        nodes = list(itertools.islice(found, 2 if spec.dtype.is_complex else 1))
        if place >= body.leaves:
            nodes = [_kept(stack, options.kept, options.steps) for stack in nodes]
        outputs.append(_field(nodes, spec))
    return outputs


class _Boundary:
    """The arrays through which values enter a loop's body.

    A complex value takes two. Booleans take the working dtype, as in all other scratch.
    """

    def __init__(self, step: Trace) -> None:
        self._step = step
        self._operands: dict[str, dict[Array, Node]] = {"state": {}, "x": {}, "param": {}}

    def enter(self, kind: str, outer: Field, spec: Spec) -> Field:
        """The body's field, of this spec, for a value of the step."""
        if kind != "state" and all(node.shape is None for node in outer.nodes()):
            return replace(outer, shape=tuple(spec.shape))
        self.check(spec)
        nodes = []
        for part in self.parts(outer):
            number = sum(map(len, self._operands.values()))
            array = Array(Kind.X, number, squeezed(spec.shape), part.dtype)
            self._operands[kind][array] = part
            nodes.append(leaves.array(array))
        return _field(nodes, spec)

    def check(self, spec: Spec) -> None:
        """Raise Unsupported unless kernels can keep such a tensor in memory."""
        if 0 in spec.shape:
            raise Unsupported("it takes or gives an empty tensor")
        if spec.dtype.to_real() not in (*COMPUTE_DTYPES, torch.bool):
            raise Unsupported(f"it takes or gives a tensor of {spec.dtype}", "convert that first")
        if spec.device != self._step.device and spec.shape:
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
