"""Leaves only the values of a graph's custom Functions, once it needs no more differentiating."""

from revstep.compiler.ir.custom_gradient import recomposed
from revstep.compiler.ir.graph import Graph
from revstep.compiler.ir.node import Node


def drop_custom_gradients(graph: Graph) -> Graph:
    """The graph with each `custom_result` replaced by its value."""

    def drop(node: Node, args: tuple[Node, ...]) -> Node:
        return args[0] if node.op == "custom_result" else recomposed(node, args)

    return graph.rewrite(drop)
