"""The cheapest set of nodes through which every path from a graph's leaves to some roots passes.

It is found as a maximum flow (Edmonds and Karp, 1972). Flow enters at the roots and runs from each
node to its operands, and a node carries no more than its cost. So each node is two vertices, joined
by an edge of that capacity: its top, which its users reach, and its bottom, which reaches its
operands.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from revstep.compiler.ir.node import Node


class _Vertex(NamedTuple):
    node: Node
    is_bottom: bool


def min_cut(costs: Mapping[Node, float], roots: Iterable[Node], limit: float) -> list[Node] | None:
    """Of the cheapest cuts, that nearest to the roots. None if it would cost more than `limit`.

    The graph is the keys of `costs`, in whose order the cut is given. A leaf's cost must be finite.
    """
    network = _Network(costs)
    total = 0.0
    for root in roots:
        while flow := network.augment(_Vertex(root, False)):
            total += flow
            if total > limit:
                return None
    closed = network.closed
    return [n for n in costs if _Vertex(n, False) in closed and _Vertex(n, True) not in closed]


class _Network:
    """The capacity that is left on each edge.

    Attributes:
        closed: Vertices that a root reaches, and from which no more can flow to a leaf. No later
            path changes that, so searches skip them.
    """

    def __init__(self, costs: Mapping[Node, float]) -> None:
        self.closed: set[_Vertex] = set()
        self._left: dict[_Vertex, dict[_Vertex, float]] = defaultdict(dict)
        for node, cost in costs.items():
            bottom = _Vertex(node, True)
            self._left[_Vertex(node, False)][bottom] = cost
            self._left[bottom] = {_Vertex(a, False): math.inf for a in node.args if a in costs}

    def augment(self, start: _Vertex) -> float:
        """Send all that a shortest path to a leaf can carry, and return how much that is."""
        path = self._shortest_path(start)
        flow = min((self._left[tail][head] for tail, head in path), default=0)
        for tail, head in path:
            self._left[tail][head] -= flow
            self._left[head][tail] = self._left[head].get(tail, 0) + flow
        return flow

    def _shortest_path(self, start: _Vertex) -> list[tuple[_Vertex, _Vertex]]:
        """Its edges. If there is none, all that the search has reached is closed."""
        parents = {start: start}
        queue = deque([start])
        while queue:
            vertex = queue.popleft()
            if vertex.is_bottom and not vertex.node.args:
                path = []
                while vertex != start:
                    path.append((parents[vertex], vertex))
                    vertex = parents[vertex]
                return path
            for head, left in self._left[vertex].items():
                if left and head not in parents and head not in self.closed:
                    parents[head] = vertex
                    queue.append(head)
        self.closed.update(parents)
        return []
