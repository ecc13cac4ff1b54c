"""A map's graph as part of another graph, which may hold a second map too."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from revstep.compiler.ir import index_map, leaves, movement
from revstep.compiler.ir.arrays import Array, Kind
from revstep.compiler.ir.graph import Graph, rebuilt
from revstep.compiler.ir.index_map import IndexMap, Shape, squeezed
from revstep.compiler.ir.inner_loops import LoopResult
from revstep.compiler.ir.movement import CsrGather, Gather, Scatter
from revstep.compiler.ir.node import Node, apply, make
from revstep.compiler.passes.drop_custom_gradients import drop_custom_gradients
from revstep.compiler.pipeline import CompiledStep

_MULTIPLY_ADDS = {"add": "fma", "strict_add": "fma", "sub": "fnma"}


class Embedded(NamedTuple):
    """A map's code, if it has any, with the numbers that its first inputs have in the graph."""

    code: CompiledStep | None
    first_param: int = 0
    first_scalar: int = 0
    first_object: int = 0


def inlined(embedded: Embedded, x: Sequence[Node], shapes: Sequence[Shape]) -> list[Node]:
    """The leaves of a map's result, as nodes that are computed from those of x."""
    assert embedded.code is not None

    def substitute(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "array":
            array = node.attribute(Array)
            if array.kind is Kind.STATE:
                return x[array.number]
            if array.kind is Kind.PARAM:
                return leaves.array(array._replace(number=array.number + embedded.first_param))
        if node.op in ("reindex", "reshape") and args != node.args:
            return movement.with_operand(node, 0, args[0])
        return rebuilt(node, args)

    graph = _contracted(drop_custom_gradients(embedded.code.graph), embedded.code.dtype)
    outputs = _with_later_constants(graph, embedded).rewrite(substitute).outputs
    results = []
    for number, shape in enumerate(shapes):
        pieces = (_placed(v, target.map) for target, v in outputs if target.array.number == number)
        results.append(movement.materialize(movement.disjoint_sum_of(pieces), squeezed(shape)))
    return results


def _with_later_constants(graph: Graph, embedded: Embedded) -> Graph:
    """The graph with its run-time numbers and objects renumbered, also inside its loops."""

    def renumber(node: Node, args: tuple[Node, ...]) -> Node:
        attrs = node.attrs
        if isinstance(attrs, leaves.Scalar):
            return leaves.scalar(attrs.number + embedded.first_scalar, attrs.dtype)
        if isinstance(attrs, Gather | Scatter | CsrGather):
            return make(node.op, args, attrs._replace(number=attrs.number + embedded.first_object))
        if isinstance(attrs, LoopResult):
            body = _with_later_constants(attrs.loop.body, embedded)
            loop = replace(attrs.loop, outputs=body.outputs)
            return make(node.op, args, attrs._replace(loop=loop))
        return rebuilt(node, args)

    return graph.rewrite(renumber) if embedded.first_scalar or embedded.first_object else graph


def _contracted(graph: Graph, dtype: torch.dtype) -> Graph:
    """The graph with multiply-adds, since an iteration need not round as PyTorch does."""
    uses = Counter(arg for node in graph.nodes() for arg in node.args)
    uses.update(output.value for output in graph.outputs)

    def contract(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op in _MULTIPLY_ADDS and node.dtype == dtype:
            for place in (1,) if node.op == "sub" else (1, 0):
                if node.args[place].op == "mul" and uses[node.args[place]] == 1:
                    return apply(_MULTIPLY_ADDS[node.op], *args[place].args, args[1 - place])
        return rebuilt(node, args)

    return graph.rewrite(contract)


def _placed(value: Node, target: IndexMap) -> Node:
    """A field that has an output's value in the cells that it writes, and is masked elsewhere."""
    (inverse,) = index_map.inverses(target)
    return movement.reindex(value, inverse)
