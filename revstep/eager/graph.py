"""Reading one step's autograd graph: which nodes the step made, and where it reaches outside.

The graph is the whole truth: unlike an observer of calls, it also shows what custom Functions,
TorchScript and compiled code touched.

A node is taken to be the step's own if its sequence number was given out during the step. But each
thread numbers its nodes for itself, so another thread's can pass for one. `Survivors` finds those.
"""

import weakref
from collections.abc import Container, Iterable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from revstep.core import autograd_nodes, torch_private
from revstep.core.specs import Leaves
from revstep.core.torch_private import Node

# A node, and which of its outputs.
Edge: TypeAlias = tuple[Node, int]

_TAGS = "revstep tags"


def edge_of(tensor: Tensor) -> Edge:
    """Where the gradient of a tensor that requires one is sent."""
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    if tensor.layout == torch.strided:
        return get_gradient_edge(tensor).node, tensor.output_nr
    with torch.enable_grad():  # get_gradient_edge takes a view, which a sparse tensor cannot give
        clone_node, _ = edge_of(tensor.clone())
    return clone_node.next_functions[0][0], 0


def by_edge(objects: Iterable[Any]) -> dict[Edge, Tensor]:
    """Those of `objects` that are tensors with a `grad_fn`."""
    found = {}
    for item in objects:
        # Not `isinstance`, which can run a proxy object's own code.
        if issubclass(type(item), Tensor) and item.grad_fn is not None:
            found[edge_of(item)] = item
    return found


def ends_at_leaf(edge: Edge) -> bool:
    """Whether `edge` leads to a leaf of autograd, which is then its node's `variable`."""
    return hasattr(edge[0], "variable")


class StepGraph(NamedTuple):
    """The nodes that a step made, and the edges from them to nodes that it did not."""

    nodes: set[Node]
    exits: set[Edge]


def step_graph(outputs: Leaves, first_number: int, outside: Container[Edge]) -> StepGraph:
    """The graph behind `outputs` that has been made since the sequence number `first_number`.

    The edges in `outside` are known to be exits, whatever their nodes' numbers.
    """
    pending = [edge_of(output) for output in outputs if output.requires_grad]
    numbers = range(first_number, torch_private.next_sequence_nr())
    nodes: set[Node] = set()
    exits: set[Edge] = set()
    while pending:
        edge = pending.pop()
        node = edge[0]
        if node is None or node in nodes:
            continue
        if torch_private.sequence_nr(node) in numbers and edge not in outside:
            nodes.add(node)
            pending += node.next_functions
        else:
            exits.add(edge)
    if len(nodes) > autograd_nodes.SHALLOW:
        for node in nodes:
            autograd_nodes.free_iteratively(node)
    return StepGraph(nodes, exits)


class Survivors:
    """Shows which nodes of a step's graph are still alive once the graph has been dropped.

    Only nodes that do not depend on the step's inputs can be another thread's, and one that is will
    outlive the graph. So those nodes get a tag, which shows that without keeping any of them alive.

    As a container, it has the edges that a second call of the step must take for exits: the tagged
    nodes', and the `exits` that it was given.
    """

    def __init__(self, nodes: set[Node], exits: set[Edge], input_nodes: set[Node]) -> None:
        self._exits = exits
        tag = _Tag()
        self._tag = weakref.ref(tag)
        dependent = input_nodes - {None}
        for node in sorted(nodes, key=torch_private.sequence_nr):
            for source, _ in node.next_functions:
                if source in dependent:
                    dependent.add(node)
                    break
            else:
                node.metadata.setdefault(_TAGS, []).append(tag)

    def exist(self) -> bool:
        """Whether any tagged node is alive."""
        return self._tag() is not None

    def is_tagged(self, node: Node) -> bool:
        """Whether `node` is one of them."""
        return self._tag() in node.metadata.get(_TAGS, ())

    def __contains__(self, edge: Edge) -> bool:
        return edge in self._exits or self.is_tagged(edge[0])


class _Tag:
    """Lives as long as any node that holds it."""
