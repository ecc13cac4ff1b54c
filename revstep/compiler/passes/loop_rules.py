"""The adjoint, the tangent and the batch of an inner loop. Each is a loop of the transformed body.

The pass that calls one of these rules hands it itself, to apply to the body.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import TypeAlias

from revstep.compiler.ir import index_map, leaves, movement
from revstep.compiler.ir.arrays import Array, Kind, Name, Names
from revstep.compiler.ir.graph import Graph
from revstep.compiler.ir.index_map import IndexMap
from revstep.compiler.ir.inner_loops import (
    Carried,
    Collected,
    InnerLoop,
    LoopParts,
    inner_loop,
    parts_of,
)
from revstep.compiler.ir.node import Movement, Node, constant, make
from revstep.compiler.passes.accumulators import Accumulator, plan_accumulators
from revstep.compiler.passes.activity import active_arrays, result_name
from revstep.compiler.passes.drop_custom_gradients import drop_custom_gradients
from revstep.compiler.passes.slabs import forward_writes
from revstep.compiler.passes.split_fields import split_fields
from revstep.compiler.passes.stencil_weights import weigh_after_shifts
from revstep.core.errors import Unsupported

# The results of one run of a loop, or their derivatives, by the body's arrays.
Results: TypeAlias = Mapping[Array, Node]

_Differentiate: TypeAlias = Callable[[Graph, Names, Names, Mapping[Node, Accumulator]], Graph]


def pull_back(
    loop: InnerLoop,
    operands: Sequence[Node],
    cotangents: Results,
    active: Container[Node],
    differentiate: _Differentiate,
) -> list[tuple[Node, Node]]:
    """Each `active` operand that the cotangents reach, with a term of its own cotangent.

    The adjoint loop runs the other way, over the histories of the leaves that it reads. It carries
    the state's cotangents, and the sums of the parameters'.
    """
    given = dict(zip(loop.inputs, operands, strict=True))
    body = split_fields(forward_writes(loop.body))
    sources = frozenset(array.name for array, value in given.items() if value in active)
    seeds = {result_name(array): cotangent for array, cotangent in cotangents.items()}
    accumulators = plan_accumulators(body, lambda read: read.shape, None)
    adjoint = differentiate(body, active_arrays(body, sources), frozenset(seeds), accumulators)
    adjoint = weigh_after_shifts(drop_custom_gradients(adjoint))

    xs: dict[Array, Node] = {}
    for array in adjoint.inputs():
        if array.kind is Kind.STATE:
            xs[array] = loop.result(operands, array)
        elif array.kind is Kind.X:
            xs[array] = given[array]
        elif array.kind is Kind.Y_GRAD:
            xs[array] = seeds[Kind.Y, array.number]
    state, ys, carried, stacked = [], [], [], []
    for (array, _), value in adjoint.outputs:
        zero = constant(0, array.dtype)
        if array.kind is Kind.STATE_GRAD:
            first = seeds.get((Kind.STATE, array.number), zero)
            state.append(Carried(array._replace(kind=Kind.NEXT_GRAD), first, value))
            carried.append(array._replace(kind=Kind.STATE))
        elif array.kind is Kind.PARAM_GRAD:
            state.append(Carried(array, zero, leaves.array(array) + value))
            carried.append(array)
        else:
            ys.append(Collected(value, array.shape))
            stacked.append(array._replace(kind=Kind.X))
    params = {array: value for array, value in given.items() if array.kind is Kind.PARAM}
    parts = LoopParts(state, xs, params, ys, limit=loop.count(operands) if loop.stops else None)
    found = inner_loop(parts, loop.steps, reverse=not loop.reverse)

    reads = {accumulator.array: accumulator.map for accumulator in accumulators.values()}
    terms = []
    for array, total in zip(carried + stacked, found, strict=True):
        if array.kind is Kind.PARAM_GRAD:
            param = Array(Kind.PARAM, array.number, reads[array].source, array.dtype)
            terms.append((given[param], _transposed(given[param], reads[array], total)))
        elif given[array] in active:
            terms.append((given[array], total))
    return terms


def push_forward(
    loop: InnerLoop,
    operands: Sequence[Node],
    tangents: Mapping[Node, Node],
    jvp: Callable[[Graph, Mapping[Name, Name]], Graph],
) -> tuple[Results, Results]:
    """A loop's results and the tangents of those that have one, all from one new loop."""
    given = dict(zip(loop.inputs, operands, strict=True))
    sources = frozenset(array.name for array, value in given.items() if value in tangents)
    varied = active_arrays(loop.body, sources)
    names: dict[Name, Name] = {}
    for array in loop.inputs:
        if array.name in varied:
            count = sum(other.kind is array.kind for other in loop.inputs)
            tangent = array._replace(number=count + array.number)
            names[array.name] = tangent.name
            given[tangent] = tangents.get(given[array], constant(0, array.dtype))

    # In each kind, the body's results are followed by the tangents of them all.
    primals = loop.body.results()
    of_primal = {
        array: array._replace(number=array.number + sum(a.kind is array.kind for a in primals))
        for array in primals
        if result_name(array) in varied
    }
    body = jvp(loop.body, names).only({*primals, *of_primal.values()}.__contains__)
    parts = parts_of(body, given)._replace(stops=loop.stops)
    nodes = inner_loop(parts, loop.steps, reverse=loop.reverse)
    found = dict(zip(body.results(), nodes, strict=True))
    return found, {array: found[tangent] for array, tangent in of_primal.items()}


def batch(
    loop: InnerLoop,
    operands: Sequence[Node],
    batched: Sequence[Node],
    size: int,
    vmap: Callable[[Graph, Container[Name], int], Graph],
) -> Results:
    """A loop's results over a batch. Each of `batched` has the batch axis, or is its operand."""
    if loop.stops:
        raise Unsupported("the members of a batch may leave an inner while_loop at different steps")
    given = {}
    mapped = set()
    for array, operand, value in zip(loop.inputs, operands, batched, strict=True):
        if value is not operand or array.kind is Kind.STATE:
            mapped.add(array.name)
            value = movement.with_batch_axis(value, operand.field_shape, size)
            if array.kind is Kind.X:
                value = _swapped(value)
            array = array._replace(shape=(size, *array.shape))
        given[array] = value
    body = vmap(loop.body, mapped, size)
    nodes = inner_loop(parts_of(body, given), loop.steps, reverse=loop.reverse)
    pairs = zip(loop.body.results(), nodes, strict=True)
    return {array: _swapped(node) if array.kind is Kind.Y else node for array, node in pairs}


def _transposed(param: Node, read: IndexMap, total: Node) -> Node:
    """A parameter's cotangent, from the sum of those of one read of it."""
    if read.is_identity():
        return total
    node = make("reindex", (param,), read)
    assert isinstance(node.operation, Movement)
    assert node.operation.transpose is not None
    return node.operation.transpose(node, total, 0)


def _swapped(value: Node) -> Node:
    """A batch of stacks as a stack of batches, or the other way round."""
    if value.shape is None:
        return value
    order = (1, 0, *range(2, len(value.shape)))
    return movement.reindex(value, index_map.permutation(value.shape, order))
