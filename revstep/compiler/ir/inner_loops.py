"""The row of `inner_loop`: a loop inside a step, as a region of the step's graph.

Its body is itself the graph of a step, `next, y = F(state, x, params)`, whose arrays stand for the
loop's operands: a first state, a stack of x for each step, and values that all steps share. So the
passes for a step serve it too, and its adjoint is another such loop, which runs the other way.

A node is one result: a leaf of the last state, a stack of ys, or the *history* of a leaf, which is
the stack of its values before each step. All the results of a loop have the same operands, and
share one stage. That computes only those which are used.

A `while_loop` is a loop that *stops*, at a flag in its state. It counts its steps in one more
leaf, and its adjoint is *limited* to that count. The later entries of its histories are undefined.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from revstep.compiler.ir import index_map, leaves
from revstep.compiler.ir.arrays import Access, Array, Kind
from revstep.compiler.ir.custom_autograd import evaluate_with_custom_gradients
from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.graph import Graph, Output, rebuilt
from revstep.compiler.ir.index_map import IndexMap, Segment, Shape, squeezed
from revstep.compiler.ir.movement import materialize, reindex
from revstep.compiler.ir.node import (
    Movement,
    Node,
    Type,
    constant,
    define,
    make,
    require,
    topological,
)

# That of the flag of a loop that stops, and of its count.
FLAG_DTYPE = torch.int64


@dataclass(frozen=True)
class InnerLoop:
    """A loop without its operands.

    Attributes:
        outputs: Those of its body, each of a whole array: the next state, and then y.
        inputs: For each operand, the array as which the body reads it. The state's come first.
        steps: Two or more.
        reverse: Whether it takes the entries of its stacks from the last to the first.
        stops: Whether it ends before any step at which the first leaf of its state is zero. The
            last leaf then counts its steps, and it has no x or y.
        is_limited: Whether it takes only the first entries of its stacks, as many as its last
            operand says. It then runs in reverse, and has no y.
    """

    outputs: tuple[Output, ...]
    inputs: tuple[Array, ...]
    steps: int
    reverse: bool
    stops: bool = False
    is_limited: bool = False

    def __hash__(self) -> int:
        """It is worked out once, as each node of the loop needs it."""
        return self._hash

    @functools.cached_property
    def body(self) -> Graph:
        """The graph of one step."""
        return Graph(self.outputs)

    def type_of(self, array: Array) -> Type:
        """That of the operand or result for one of the body's arrays."""
        is_stack = array.kind in (Kind.X, Kind.Y)
        return Type(array.dtype, (self.steps, *array.shape) if is_stack else array.shape)

    def result(self, operands: Sequence[Node], array: Array) -> Node:
        """The result for an array that the body writes, or the history of a leaf that it reads."""
        return make("inner_loop", tuple(operands), LoopResult(self, array))

    def count(self, operands: Sequence[Node]) -> Node:
        """How many steps a loop that stops has taken."""
        return self.result(operands, self.body.results()[-1])

    def needed(self, results: Collection[Array]) -> Graph:
        """The part of the body that some results depend on, over any number of steps."""
        wanted = {_written_as(array) for array in results}
        if self.stops:
            wanted.add(_written_as(self.inputs[0]))
        while True:
            graph = self.body.only(wanted.__contains__)
            carried = {_written_as(array) for array in graph.inputs() if array.kind is Kind.STATE}
            if carried <= wanted:
                return graph
            wanted |= carried

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.outputs, self.inputs, self.steps, self.reverse))


class LoopResult(NamedTuple):
    """The attributes of `inner_loop`. The `array` is a NEXT, a Y or, for a history, a STATE."""

    loop: InnerLoop
    array: Array


class Carried(NamedTuple):
    """A leaf of a loop's state: the array as which the body reads it, and two of its values."""

    array: Array
    first: Node
    next: Node


class Collected(NamedTuple):
    """A value of a loop's body that is stacked. It has this shape, unless it is uniform."""

    value: Node
    shape: Shape


class LoopParts(NamedTuple):
    """What a loop is made from. The body's nodes may read arrays of any kinds and numbers.

    Attributes:
        state: Its leaves.
        xs: By an array of the body, the stack that it is an entry of.
        params: By any other, the value that it has at each step.
        ys: The values to stack.
        stops: Whether the first leaf of the state is a flag, at whose first zero it ends.
        limit: For the adjoint of such a loop, how many steps that has taken.
    """

    state: Sequence[Carried]
    xs: Mapping[Array, Node]
    params: Mapping[Array, Node]
    ys: Sequence[Collected]
    stops: bool = False
    limit: Node | None = None


def inner_loop(parts: LoopParts, steps: int, *, reverse: bool = False) -> list[Node]:
    """A loop's last state, and then its stacks of ys.

    If it is given a stack that is flipped, it runs the other way, which saves copying that.
    """
    count = len(parts.state)
    if parts.stops:
        counter = Array(Kind.SCRATCH, 0, (), FLAG_DTYPE)
        counting = Carried(counter, constant(0, FLAG_DTYPE), leaves.array(counter) + 1)
        parts = parts._replace(state=[*parts.state, counting])
    results = [*(leaf.next for leaf in parts.state), *(y.value for y in parts.ys)]
    read = {node.attrs for node in topological(results) if node.op == "array"}
    xs = {array: stack for array, stack in parts.xs.items() if array in read}
    is_limited = parts.limit is not None
    flips = not is_limited and any(map(_is_flipped, xs.values()))
    by_kind = {
        Kind.STATE: {leaf.array: leaf.first for leaf in parts.state},
        Kind.X: {array: _flipped(stack) if flips else stack for array, stack in xs.items()},
        Kind.PARAM: {array: value for array, value in parts.params.items() if array in read},
    }
    if parts.limit is not None:
        by_kind[Kind.PARAM][Array(Kind.SCRATCH, 0, (), FLAG_DTYPE)] = parts.limit
    renamed = {
        array: Array(kind, number, array.shape, array.dtype)
        for kind, arrays in by_kind.items()
        for number, array in enumerate(arrays)
    }
    targets = [_written_as(renamed[leaf.array]) for leaf in parts.state]
    targets += [Array(Kind.Y, i, y.shape, y.value.dtype) for i, y in enumerate(parts.ys)]
    body = Graph(tuple(map(Output, map(Access.whole, targets), results)))
    outputs = with_arrays(body, renamed).outputs
    loop = InnerLoop(
        outputs, tuple(renamed.values()), steps, reverse != flips, parts.stops, is_limited
    )
    operands = [
        materialize(value, loop.type_of(renamed[array]).shape or ())
        for arrays in by_kind.values()
        for array, value in arrays.items()
    ]
    found = [loop.result(operands, array) for array in targets]
    stacks = found[len(parts.state) :]
    return found[:count] + [_flipped(stack) if flips else stack for stack in stacks]


def parts_of(body: Graph, operands: Mapping[Array, Node]) -> LoopParts:
    """Those of the loop with a body that writes whole arrays, and these values for its inputs."""
    state, ys = [], []
    for (array, _), value in body.outputs:
        if array.kind is Kind.NEXT:
            leaf = array._replace(kind=Kind.STATE)
            state.append(Carried(leaf, operands[leaf], value))
        else:
            ys.append(Collected(value, array.shape))
    xs = {array: value for array, value in operands.items() if array.kind is Kind.X}
    params = {array: value for array, value in operands.items() if array.kind is Kind.PARAM}
    return LoopParts(state, xs, params, ys)


def with_arrays(graph: Graph, renamed: Mapping[Array, Array]) -> Graph:
    """The graph that reads other arrays in the place of some."""

    def rename(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "array" and node.attrs in renamed:
            return leaves.array(renamed[node.attribute(Array)])
        return rebuilt(node, args)

    return graph.rewrite(rename)


def is_loop(node: Node) -> bool:
    """Whether it is a result of an inner loop."""
    return node.op == "inner_loop"


def is_history(node: Node) -> bool:
    """Whether it is a history, which only the loop's adjoint may read."""
    return is_loop(node) and node.attribute(LoopResult).array.kind is Kind.STATE


def run_of(node: Node) -> tuple[InnerLoop, tuple[Node, ...]]:
    """A result's loop and operands, which it shares with the other results of the same run."""
    return node.attribute(LoopResult).loop, node.args


def nodes_within(graph: Graph) -> list[Node]:
    """A graph's nodes, and then those of its loops' bodies, at any depth."""
    nodes = graph.nodes()
    loops = dict.fromkeys(run_of(node)[0] for node in nodes if is_loop(node))
    return nodes + [node for loop in loops for node in nodes_within(loop.body)]


def history_bytes(adjoint: Graph) -> int:
    """The room that the histories which an adjoint reads take, with those inside its loops."""
    histories = filter(is_history, adjoint.nodes())
    own = sum(math.prod(node.field_shape) * node.dtype.itemsize for node in histories)
    loops = {run_of(node)[0] for node in adjoint.nodes() if is_loop(node)}
    return own + sum(history_bytes(loop.body) for loop in loops)


def _written_as(array: Array) -> Array:
    return array._replace(kind=Kind.NEXT) if array.kind is Kind.STATE else array


def _is_flipped(stack: Node) -> bool:
    if stack.op != "reindex":
        return False
    return all(segment.step < 0 for segment in stack.attribute(IndexMap).axes[0].segments)


def _flipped(stack: Node) -> Node:
    if stack.shape is None:
        return stack
    steps = stack.shape[0]
    flip = index_map.along_axes(stack.shape, {0: (steps, [Segment(0, steps, steps - 1, -1)])})
    return reindex(stack, flip)


def _infer(attrs: LoopResult, *operands: Type) -> Type:
    loop, array = attrs
    require(loop.steps > 1, "a loop takes two steps or more")
    require(operands == tuple(map(loop.type_of, loop.inputs)), "the operands must fit the body")
    if array.kind is Kind.STATE:
        return Type(array.dtype, squeezed((loop.steps, *array.shape)))
    return loop.type_of(array)


def _evaluate(attrs: LoopResult, environment: Environment, *operands: Tensor) -> Tensor:
    loop, wanted = attrs
    body = loop.needed([wanted])
    given = dict(zip(loop.inputs, operands, strict=True))
    stacks = {array: stack for array, stack in given.items() if array.kind is Kind.X}
    times = range(int(operands[-1]) if loop.is_limited else loop.steps)
    entries = [operands[0].new_zeros(wanted.shape, dtype=wanted.dtype)] * loop.steps
    for t in reversed(times) if loop.reverse else times:
        if loop.stops and not given[loop.inputs[0]]:
            break
        arrays = given | {array: stack[t] for array, stack in stacks.items()}
        roots = [value for _, value in body.outputs]
        values = evaluate_with_custom_gradients(roots, replace(environment, written=arrays))
        arrays |= {array: values[value].expand(array.shape) for (array, _), value in body.outputs}
        entries[t] = arrays[wanted]
        given |= {a._replace(kind=Kind.STATE): arrays[a] for a in arrays if a.kind is Kind.NEXT}
    if wanted.kind is Kind.NEXT:
        return given[wanted._replace(kind=Kind.STATE)]
    return torch.stack(entries)


# Its derivatives and its batching need the passes themselves: see passes/loop_rules.py.
define(
    Movement(
        name="inner_loop", attributes=LoopResult, infer=_infer, evaluate=_evaluate, any_dtype=True
    )
)
