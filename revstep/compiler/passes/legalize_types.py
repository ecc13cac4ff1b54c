"""Brings a graph down to the types that kernels have.

Every operation exists in the working dtype, which is the state's. In the other `COMPUTE_DTYPES`
only those do whose rows say `any_dtype`: arithmetic, comparisons, choices, index maps and sums.

    A function of float32 values, in float64 kernels, is computed in float64 and rounded.
    An x or a parameter that is only ever cast to the working dtype is converted when it is bound.
    Booleans exist only in registers. In the state and y they are bytes; elsewhere, 0.0 or 1.0.
"""

from dataclasses import replace

import torch

from revstep.compiler.ir import leaves, movement
from revstep.compiler.ir.arrays import COMPUTE_DTYPES, Access, Array, Kind
from revstep.compiler.ir.graph import Graph, Output, rebuilt
from revstep.compiler.ir.inner_loops import InnerLoop, LoopResult, is_loop
from revstep.compiler.ir.node import Movement, Node, Pointwise, apply
from revstep.compiler.ir.pointwise import cast
from revstep.core import cache
from revstep.core.errors import Unsupported


def legalize_types(graph: Graph, dtype: torch.dtype) -> Graph:
    """The graph as kernels of this working dtype can run it. Raises Unsupported if they cannot."""
    bound_dtypes = _bound_dtypes(graph, dtype)

    def legalize(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "array":
            bound = leaves.array(node.attribute(Array)._replace(dtype=bound_dtypes[node]))
            return cast(bound, torch.bool) if node.dtype == torch.bool else bound
        if node.op == "cast":
            return cast(args[0], node.dtype)
        if is_loop(node):
            loop, array = node.attribute(LoopResult)
            legal = _legal_loop(loop, dtype)
            return legal.result([*map(cast, args, (own.dtype for own in legal.inputs))], array)
        require_legal(node, dtype)
        if isinstance(node.operation, Movement) and node.dtype == torch.bool:
            return cast(movement.with_operand(node, 0, cast(args[0], dtype)), torch.bool)
        if _needs_widening(node, dtype):
            wide = (arg if arg.dtype == torch.bool else cast(arg, dtype) for arg in args)
            return cast(apply(node.op, *wide, attrs=node.attrs), node.dtype)
        return rebuilt(node, args)

    graph = graph.rewrite(legalize)
    outputs = []
    for (array, mapping), value in graph.outputs:
        stored = cast(value, torch.uint8) if value.dtype == torch.bool else value
        graph.origins.replace(value, stored)
        outputs.append(Output(Access(array._replace(dtype=stored.dtype), mapping), stored))
    return graph.with_outputs(tuple(outputs), graph.origins)


@cache.memoized(64)
def _legal_loop(loop: InnerLoop, dtype: torch.dtype) -> InnerLoop:
    """Its operands are converted as a step's inputs are when they are bound."""
    body = legalize_types(loop.body, dtype)
    bound = {array.name: array for array in body.inputs()}
    inputs = tuple(bound.get(array.name, array) for array in loop.inputs)
    return replace(loop, outputs=body.outputs, inputs=inputs)


def require_legal(node: Node, dtype: torch.dtype) -> None:
    """Raise Unsupported unless kernels of this working dtype can compute a node's operation."""
    if node.op in ("array", "cast", "inner_loop") or _needs_widening(node, dtype):
        return
    for other in _other_dtypes(node, dtype):
        if not node.operation.any_dtype or other not in (*COMPUTE_DTYPES, torch.uint8):
            raise Unsupported(
                f"kernels have `{node.op}` in the state's {dtype}, and not in {other}",
                "convert its operands to the state's dtype",
            )


def _other_dtypes(node: Node, dtype: torch.dtype) -> set[torch.dtype]:
    return {value.dtype for value in (node, *node.args)} - {dtype, torch.bool}


def _needs_widening(node: Node, dtype: torch.dtype) -> bool:
    operation = node.operation
    if operation.any_dtype or not isinstance(operation, Pointwise):
        return False
    return _other_dtypes(node, dtype) == {torch.float32}


def _bound_dtypes(graph: Graph, dtype: torch.dtype) -> dict[Node, torch.dtype]:
    """The dtype in which a tensor is bound to each array that the graph reads."""
    nodes = graph.nodes()
    used_as_is = {output.value for output in graph.outputs}
    for node in nodes:
        if node.op != "cast" or node.dtype != dtype:
            used_as_is.update(node.args)
    arrays = (node for node in nodes if node.op == "array")
    return {node: _bound_dtype(node.attribute(Array), node in used_as_is, dtype) for node in arrays}


def _bound_dtype(array: Array, used_as_is: bool, dtype: torch.dtype) -> torch.dtype:
    if array.kind is Kind.STATE:  # it is a slice of the tape
        return torch.uint8 if array.dtype == torch.bool else array.dtype
    if array.dtype == torch.bool or not used_as_is:
        return dtype
    if array.dtype in COMPUTE_DTYPES:
        return array.dtype
    return torch.float32 if array.dtype.is_floating_point else torch.int64  # it is only cast
