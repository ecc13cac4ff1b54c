"""Reading one step's autograd graph, to learn which outside tensors it depends on.

The graph is the whole truth: unlike a watch on calls, it also shows what custom Functions,
TorchScript and compiled code touched.
"""

import gc
import weakref
from collections.abc import Container, Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from revstep.core import autograd_nodes, torch_private
from revstep.core.specs import Leaves

# A node, and which of its outputs.
Edge: TypeAlias = tuple[Any, int]

_TAGS = "revstep tags"

_ESCAPED = (
    "a tensor made inside a revstep step was kept outside it (in a list or an attribute, say) and "
    "is now being differentiated. Return it as part of the state, or as scan's y. (Or the step "
    "differentiates through earlier steps, which it cannot: detach the state for that.)"
)


def edge_of(tensor: Tensor) -> Edge:
    if tensor.grad_fn is None and tensor.layout != torch.strided:  # it cannot be viewed
        with torch.enable_grad():
            return edge_of(tensor.clone())[0].next_functions[0][0], 0
    return tensor.grad_fn or get_gradient_edge(tensor).node, tensor.output_nr


def boundary(outputs: Leaves, first: int, known: Container[Edge]) -> tuple[set[Any], set[Edge]]:
    """The nodes behind `outputs` that were made since number `first`, and the edges out of them.

    Another thread's node can have a number in that range too. It is told apart only if `known`.
    """
    stack = [edge_of(output) for output in outputs if output.requires_grad]
    made = range(first, torch_private.next_sequence_nr())
    inside: set[Any] = set()
    edges: set[Edge] = set()
    while stack:
        edge = stack.pop()
        node = edge[0]
        if node is None or node in inside:
            continue
        if torch_private.sequence_nr(node) in made and edge not in known:
            inside.add(node)
            stack += node.next_functions
        else:
            edges.add(edge)
    if len(inside) > autograd_nodes.SHALLOW:
        for node in inside:
            autograd_nodes.free_iteratively(node)
    return inside, edges


class Survivors:
    """Tags the nodes of a step's graph that do not depend on its inputs.

    Only those can be another thread's. One that is will outlive the graph, and the tags show that
    without keeping any node alive. It contains the tagged nodes' edges, and the given `edges`.
    """

    def __init__(self, inside: set[Any], edges: set[Edge], inputs: set[Any]) -> None:
        self._edges = edges
        tag, dependent = _Tag(), inputs - {None}
        self._tag = weakref.ref(tag)
        for node in sorted(inside, key=torch_private.sequence_nr):
            if any(source in dependent for source, _ in node.next_functions):
                dependent.add(node)
            else:
                node.metadata.setdefault(_TAGS, []).append(tag)

    def exist(self) -> bool:
        return self._tag() is not None

    def tagged(self, node: Any) -> bool:
        return self._tag() in node.metadata.get(_TAGS, ())

    def __contains__(self, edge: Any) -> bool:
        return edge in self._edges or self.tagged(edge[0])


class _Tag:
    """Lives as long as any node that holds it."""


def guarded(tensors: Iterable[Tensor]) -> Leaves:
    """Aliases that require a gradient if one of `tensors` does, and raise if it ever arrives."""
    return torch_private.delayed_error(_ESCAPED, tuple(tensors))


def by_edge(objects: Iterable[object]) -> dict[Edge, Tensor]:
    tensors: Iterable[Any] = (o for o in objects if issubclass(type(o), Tensor))
    return {edge_of(tensor): tensor for tensor in tensors if tensor.grad_fn is not None}


def search() -> dict[Edge, Tensor]:
    """Every tensor in the process that is no leaf. It takes about 0.1 s."""
    with torch_private.disable_torch_function():
        return by_edge(gc.get_objects())


def entangled(captured: Leaves) -> set[int]:
    """Which of these autograd cannot be asked about step by step without a second effect.

    A hook would run at each step as well as on the total. And a tensor that another was computed
    from would get that one's share twice.
    """
    found = {
        i for i, t in enumerate(captured) if torch_private.has_backward_hooks(t) or t.retains_grad
    }
    index = {edge_of(tensor): i for i, tensor in enumerate(captured)}
    if len(index) == 1:
        return found
    for edge, descendant in index.items():
        sources = (
            source for node in autograd_nodes.upstream([edge[0]]) for source in node.next_functions
        )
        if any(source in index for source in sources):
            found.add(descendant)
    return found
