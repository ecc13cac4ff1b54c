"""Reading one step's autograd graph, to learn which outside tensors it depends on.

The graph is the whole truth: unlike a watch on calls, it also shows what custom Functions,
TorchScript and compiled code touched.
"""

import gc
from collections.abc import Container, Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from revstep._stepper import Leaves

# A node, and which of its outputs.
Edge: TypeAlias = tuple[Any, int]

# Nodes are numbered as they are made, by each thread.
next_number = torch._C._autograd._get_sequence_nr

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


def boundary(outputs: Leaves, first: int, known: Container[Edge]) -> tuple[int, set[Edge]]:
    """Count the nodes behind `outputs` made since number `first`, and find the edges out."""
    stack = [edge_of(output) for output in outputs if output.requires_grad]
    made, inside, edges = range(first, next_number()), {None}, set()
    while stack:
        edge = stack.pop()
        node = edge[0]
        if node in inside:
            continue
        if node._sequence_nr() in made and edge not in known:  # other threads reuse numbers
            inside.add(node)
            stack += node.next_functions
        else:
            edges.add(edge)
    return len(inside), edges


def guarded(tensors: Iterable[Tensor]) -> Leaves:
    """Aliases that require a gradient if one of `tensors` does, and raise if it ever arrives."""
    tensors = tuple(tensors)
    aliases = torch._C._functions.DelayedError(_ESCAPED, len(tensors))(*tensors)
    return (aliases,) if isinstance(aliases, Tensor) else tuple(aliases)


def by_edge(objects: Iterable[object]) -> dict[Edge, Tensor]:
    tensors: Iterable[Any] = (o for o in objects if issubclass(type(o), Tensor))
    return {edge_of(tensor): tensor for tensor in tensors if tensor.grad_fn is not None}


def search() -> dict[Edge, Tensor]:
    """Every tensor in the process that is no leaf. It takes about 0.1 s."""
    with torch._C.DisableTorchFunction():
        return by_edge(gc.get_objects())


def entangled(captured: Leaves) -> set[int]:
    """Which of these autograd cannot be asked about step by step without a second effect.

    A hook would run at each step as well as on the total. And a tensor that another was computed
    from would get that one's share twice.
    """
    found = {i for i, t in enumerate(captured) if t._backward_hooks or t.retains_grad}
    index = {edge_of(tensor): i for i, tensor in enumerate(captured)}
    for edge, descendant in index.items() if len(index) > 1 else ():
        stack, seen = [edge[0]], set()
        while stack and descendant not in found:
            for upstream in stack.pop().next_functions:
                if upstream in index:
                    found.add(descendant)
                elif upstream[0] is not None and upstream[0] not in seen:
                    seen.add(upstream[0])
                    stack.append(upstream[0])
    return found
