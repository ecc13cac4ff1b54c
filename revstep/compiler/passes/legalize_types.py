"""Brings a graph down to the types that kernels have: one float dtype, and booleans in registers.

    Memory holds only that dtype. An input of another is converted once, when it is bound.
    A boolean that is stored or moved goes as 0 or 1.

Arithmetic in any other dtype cannot be fused.
"""

import torch

from revstep.compiler.ir import leaves, movement
from revstep.compiler.ir.arrays import Access, Array
from revstep.compiler.ir.graph import Graph, Output, rebuilt
from revstep.compiler.ir.node import Movement, Node
from revstep.compiler.ir.pointwise import cast
from revstep.core.errors import Unsupported


def legalize_types(graph: Graph, dtype: torch.dtype) -> Graph:
    """The graph with every array in `dtype`, and no cast."""

    def converted_input(node: Node) -> Node:
        return leaves.array(node.attribute(Array)._replace(dtype=dtype))

    def require_legal(node: Node) -> None:
        if node.dtype not in (dtype, torch.bool):
            raise Unsupported(
                f"it computes in {node.dtype}, and kernels only in the state's {dtype}",
                "convert its operands to the state's dtype",
            )

    def legalize(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "array":
            return cast(converted_input(node), torch.bool) if node.dtype == torch.bool else node
        require_legal(node)
        if node.op == "cast" and args[0].op == "array":
            return converted_input(args[0])
        for arg in args:
            require_legal(arg)
        if isinstance(node.operation, Movement) and node.dtype == torch.bool:
            return cast(movement.with_operand(node, 0, cast(args[0], dtype)), torch.bool)
        return rebuilt(node, args)

    graph = graph.rewrite(legalize)
    outputs = []
    for (array, mapping), value in graph.outputs:
        require_legal(value)
        stored = cast(value, dtype)
        graph.origins.replace(value, stored)
        outputs.append(Output(Access(array._replace(dtype=dtype), mapping), stored))
    return Graph(tuple(outputs), graph.origins)
