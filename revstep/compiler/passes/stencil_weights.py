"""Applies the weights of a transposed stencil after its shifts, and not before them.

The adjoint of Σ wₖ·shiftₖ(u) is Σ shiftₖᵀ(wₖ·g). Fusion would store a field for each weight, or
else compute g once for each. As Σ wₖ·shiftₖᵀ(g) it stores g alone, and each term is a multiply-add.
`differentiate` does as much for the constants that it can see, but most weights are run-time
numbers, such as a quotient by the grid's spacing.

The forward values that an adjoint computes again are left alone. They must round as they did in the
step, or a tie would fall the other way.
"""

from collections import defaultdict

from revstep.compiler.ir.arrays import Kind
from revstep.compiler.ir.graph import Graph, rebuilt
from revstep.compiler.ir.index_map import IndexMap
from revstep.compiler.ir.movement import materialize, reindex
from revstep.compiler.ir.node import Node, apply, make
from revstep.compiler.passes.activity import dependents


def weigh_after_shifts(adjoint: Graph) -> Graph:
    """The adjoint in which no cotangent is shifted under several weights."""
    cotangents = dependents(adjoint.nodes(), (Kind.NEXT_GRAD, Kind.Y_GRAD))
    products: dict[Node, set[Node]] = defaultdict(set)  # by their field
    for node in filter(_is_shift_of_product, cotangents):
        products[node.args[0].args[0]].add(node.args[0])
    chosen = {product for found in products.values() if len(found) > 1 for product in found}
    if not chosen:
        return adjoint
    terms: set[Node] = set()

    def weigh(node: Node, args: tuple[Node, ...]) -> Node:
        if _is_shift_of_product(node) and node.args[0] in chosen:
            # A masked cell has zero for its weight too, in case that is not finite.
            term = make("mul", tuple(reindex(a, node.attribute(IndexMap)) for a in args[0].args))
            terms.add(term)
            return materialize(term, node.field_shape)
        if node.op in ("add", "sub") and args[1] in terms:
            return apply("fma" if node.op == "add" else "fnma", *args[1].args, args[0])
        return rebuilt(node, args)

    return adjoint.rewrite(weigh)


def _is_shift_of_product(node: Node) -> bool:
    """Whether it rolls, slices or pads a field that has been multiplied by a single number."""
    if node.op != "reindex" or node.args[0].op != "mul":
        return False
    mapping = node.attribute(IndexMap)
    if len(mapping.shape) != len(mapping.source) or mapping.fixed_axes():
        return False
    return mapping.is_consecutive() and _is_number(node.args[0].args[1])


def _is_number(value: Node) -> bool:
    is_broadcast = value.op == "reindex" and value.attribute(IndexMap).reads_one_cell()
    return value.shape is None or is_broadcast
