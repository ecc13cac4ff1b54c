"""Tapes what the adjoint reads in the place of the state, where that is smaller.

The adjoint needs some values that depend on the state and on no cotangent. Any set of values that
cuts each path from the state to those will do for a tape, since xs and the parameters are at hand
anyway. An elastic wave's state has 27 fields in 3-D, and its smallest cut has 9.

The forward step then also writes each value of the cut to an array of the kind SAVED, and the
adjoint reads it there. Both compute what they did before, bit for bit.
"""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass

import torch

from revstep.compiler.ir import leaves
from revstep.compiler.ir.arrays import COMPUTE_DTYPES, Access, Array, Kind
from revstep.compiler.ir.graph import Graph, Output, rebuilt
from revstep.compiler.ir.inner_loops import is_history
from revstep.compiler.ir.node import Node, Pointwise, is_zero, topological
from revstep.compiler.ir.origins import Origins
from revstep.compiler.ir.pointwise import cast
from revstep.compiler.passes.activity import dependents
from revstep.compiler.passes.min_cut import min_cut

# A cut must be no more than this share of the leaves that the adjoint reads. One that only drops a
# grid's border would add a stage, and save next to nothing.
_LARGEST_SHARE = 7 / 8

# Each value is one more array for every run of steps to bind.
_MOST_VALUES = 64

# The operations that can be infinite at zero, each with the position of that operand.
_POLES = {"div": 1} | dict.fromkeys(
    ("inverse_square", "inverse_sqrt", "pow", "pow_decremented", "log", "log2", "log10"), 0
)

# The operations whose results span about as many orders of magnitude as their operands.
_MILD = frozenset(
    [
        "add",
        "strict_add",
        "disjoint_add",
        "sub",
        "neg",
        "mul",
        "fma",
        "fnma",
        "abs",
        "relu",
        "maximum",
        "minimum",
        "square",
        "sqrt",
        "sin",
        "cos",
        "tanh",
        "cast",
        "detach",
        "zero_grad",
    ]
)


class NotSavedError(Exception):
    """An adjoint reads a leaf of the state by a path that the cut does not cross."""


@dataclass(frozen=True, eq=False)
class Cut:
    """What a tape holds of one step.

    Attributes:
        leaves: The numbers of the state's leaves that it holds as they are.
        arrays: For each other value, the array in which it is saved. A mask takes a byte a cell.
        origins: Those of the adjoint that it was chosen for.
        needs_range: Whether a row's least values may matter, and so must not be rounded to zero.
            The guard in `q / (h + 1e-12)` would be lost with the sum, and the wet cells of
            `1 / (h + 1e-12)` beside the dry ones.
    """

    leaves: frozenset[int]
    arrays: Mapping[Node, Array]
    origins: Origins
    needs_range: bool


def choose_cut(step: Graph, adjoint: Graph) -> Cut | None:
    """The smallest cut for an adjoint, or None if the leaves that it reads are about as small."""
    nodes = adjoint.nodes()
    from_cotangent = dependents(nodes, (Kind.NEXT_GRAD, Kind.Y_GRAD))
    from_state = dependents(nodes, (Kind.STATE,))
    in_step = set(step.nodes())
    costs = {n: _cost(n, in_step) for n in nodes if n in from_state and n not in from_cotangent}
    read = [arg for node in nodes if node in from_cotangent for arg in node.args]
    read += [output.value for output in adjoint.outputs]
    roots = dict.fromkeys(node for node in read if node in costs)

    state_bytes = sum(cost for node, cost in costs.items() if node.op == "array")
    values = min_cut(costs, roots, _LARGEST_SHARE * state_bytes)
    if not values or len(values) > _MOST_VALUES:
        return None
    whole = frozenset(value.attribute(Array).number for value in values if value.op == "array")
    computed = (value for value in values if value.op != "array")
    arrays = {value: _array(value, number) for number, value in enumerate(computed)}
    behind = from_state.intersection(topological(arrays))
    is_wide = any(_may_widen_range(node, from_state) for node in behind)
    return Cut(whole, arrays, adjoint.origins, is_wide or _reach_a_pole(arrays, nodes))


def write_saved(step: Graph, cut: Cut) -> Graph:
    """The forward step that also saves the cut's values."""
    origins = cut.origins.copy()
    outputs = []
    for value, array in cut.arrays.items():
        stored = cast(value, array.dtype)
        origins.replace(value, stored)
        outputs.append(Output(Access.whole(array), stored))
    origins.calls.update(step.origins.calls)
    origins.results.update(step.origins.results)
    return Graph((*step.outputs, *outputs), origins)


def read_saved(graph: Graph, cut: Cut) -> Graph:
    """The graph that loads the cut's values, and does not compute them."""

    def load(node: Node, args: tuple[Node, ...]) -> Node:
        if node in cut.arrays:
            return cast(leaves.array(cut.arrays[node]), node.dtype)
        return rebuilt(node, args)

    return graph.rewrite(load)


def require_saved(adjoint: Graph, cut: Cut) -> None:
    """Raise NotSavedError if the result of `read_saved` reads a leaf that the tape lacks.

    The cut is chosen for a loss that uses every result. With fewer, the adjoint's index maps may
    merge in another way, and so pick fields from a stack where the cut has the stack.
    """
    for array in adjoint.inputs():
        if array.kind is Kind.STATE and array.number not in cut.leaves:
            raise NotSavedError(f"the tape lacks {array}")


def _may_widen_range(node: Node, from_state: Container[Node]) -> bool:
    """Whether a few of its cells may dwarf the rest, as a reciprocal's or a sentinel's do."""
    if not isinstance(node.operation, Pointwise) or not node.dtype.is_floating_point:
        return False
    if node.op in ("where", "update_slice"):
        return not all(is_zero(arg) or arg in from_state for arg in node.args[1:])
    if node.op == "div":
        return node.args[1].shape is not None
    return node.op not in _MILD


def _reach_a_pole(values: Container[Node], nodes: list[Node]) -> bool:
    """Whether any of `nodes`, which are in order, has a pole in a float made of these values."""
    reached: set[Node] = set()
    for node in nodes:
        if node.op in _POLES and node.args[_POLES[node.op]] in reached:
            return True
        if node.dtype.is_floating_point and (node in values or not reached.isdisjoint(node.args)):
            reached.add(node)
    return False


def _cost(value: Node, in_step: set[Node]) -> float:
    """Its bytes. A tie goes to a value that the forward step has at hand."""
    if value.op == "array":
        return value.attribute(Array).nbytes
    if value.dtype not in (*COMPUTE_DTYPES, torch.bool) or is_history(value):
        return math.inf
    is_at_hand = value in in_step and isinstance(value.operation, Pointwise)
    return math.prod(value.field_shape) * value.dtype.itemsize + (0 if is_at_hand else 0.125)


def _array(value: Node, number: int) -> Array:
    dtype = torch.uint8 if value.dtype == torch.bool else value.dtype
    return Array(Kind.SAVED, number, value.field_shape, dtype)
