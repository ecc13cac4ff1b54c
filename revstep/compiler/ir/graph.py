"""A graph: values, and the arrays that they are written to.

A step is a graph from arrays of the kinds STATE, X and PARAM to NEXT and Y. Its tangent, its batch
and its adjoint are graphs too, so the same passes serve them all.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from revstep.compiler.ir.arrays import Access, Array
from revstep.compiler.ir.node import Node, make, topological
from revstep.compiler.ir.origins import Origins

# From a node and its operands, which have been rewritten, to the node that takes its place.
Rewrite: TypeAlias = Callable[[Node, tuple[Node, ...]], Node]


class Output(NamedTuple):
    """A value and where it goes. An accumulator is added to, and any other array overwritten."""

    target: Access
    value: Node


@dataclass(frozen=True, eq=False)
class Graph:
    """Its outputs write each cell of their arrays once, and it reads none of those arrays."""

    outputs: tuple[Output, ...]
    origins: Origins = field(default_factory=Origins)

    def nodes(self) -> list[Node]:
        """All its nodes, operands before their users."""
        return self._nodes.copy()

    @functools.cached_property
    def _nodes(self) -> list[Node]:
        return topological(output.value for output in self.outputs)

    def inputs(self) -> list[Array]:
        """The arrays that it reads."""
        return [node.attribute(Array) for node in self.nodes() if node.op == "array"]

    def results(self) -> list[Array]:
        """The arrays that it writes."""
        return list(dict.fromkeys(output.target.array for output in self.outputs))

    def only(self, keep: Callable[[Array], bool]) -> "Graph":
        """The graph that writes only some of the results."""
        outputs = (output for output in self.outputs if keep(output.target.array))
        return self.with_outputs(tuple(outputs), self.origins)

    def with_outputs(self, outputs: tuple[Output, ...], origins: Origins) -> "Graph":
        """Another graph, which need not be walked again if its outputs are the same."""
        graph = Graph(outputs, origins)
        if outputs == self.outputs:
            vars(graph)["_nodes"] = self._nodes
        return graph

    def rewrite(self, rule: Rewrite) -> "Graph":
        """The graph that a rule makes of this one, applied to each node from the leaves up."""
        origins = self.origins.copy()
        replaced: dict[Node, Node] = {}
        for node in self._nodes:
            args = tuple(map(replaced.get, node.args, node.args)) if replaced else node.args
            new = rule(node, args)
            if new is not node:
                replaced[node] = new
                origins.replace(node, new)
        outputs = (Output(target, replaced.get(value, value)) for target, value in self.outputs)
        return self.with_outputs(tuple(outputs), origins)


def rebuilt(node: Node, args: tuple[Node, ...]) -> Node:
    """The same operation on other operands: the rewrite that changes nothing itself."""
    return node if args == node.args else make(node.op, args, node.attrs)
