"""A forward pass that is held apart from the caller's autograd graph, to be reversed by hand."""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from revstep.core import devices
from revstep.core.specs import Cotangents, Leaves
from revstep.runtime.loop import Mask

_T = TypeVar("_T")


class Pullback(NamedTuple):
    """A finished forward pass, which keeps its tape for as long as it lives.

    Attributes:
        inputs: What it ran on.
        needs_grad: Which of them it can give gradients.
        reverse: From the outputs' cotangents to the inputs' gradients. It may be called many times.
    """

    inputs: Leaves
    needs_grad: Mask
    reverse: Callable[[Cotangents], Cotangents]

    def serves(self, inputs: Leaves, needs_grad: Mask) -> bool:
        """Whether it ran on the values of `inputs`, and can give the gradients that they need."""
        for has, needs in zip(self.needs_grad, needs_grad, strict=True):
            if needs and not has:
                return False
        pairs = zip(self.inputs, inputs, strict=True)
        return all(_are_known_equal(ours, theirs) for ours, theirs in pairs)


def _are_known_equal(ours: Tensor, theirs: Tensor) -> bool:
    """Values cannot be compared while a CUDA graph is captured."""
    if ours.is_set_to(theirs):
        return True
    return not devices.is_capturing(ours.device) and torch.equal(ours, theirs)


def vjp(
    function: Callable[[Leaves], Leaves], inputs: Leaves, needs_grad: Mask
) -> tuple[Leaves, Pullback]:
    """Run `function` on a graph of its own. Returns its outputs, detached, and its pullback."""
    pairs = zip(inputs, needs_grad, strict=True)
    leaves = tuple(tensor.detach().requires_grad_(flag) for tensor, flag in pairs)
    with torch.set_grad_enabled(any(needs_grad)):
        outputs = function(leaves)
    # Edges keep the graph without keeping the outputs' memory.
    output_edges = [get_gradient_edge(t) if t.requires_grad else None for t in outputs]

    def reverse(cotangents: Cotangents) -> Cotangents:
        edges = []
        seeds = []
        for edge, cotangent in zip(output_edges, cotangents, strict=True):
            if edge is not None and cotangent is not None:
                edges.append(edge)
                seeds.append(cotangent)
        if not edges:
            return (None,) * len(leaves)
        sources = list(itertools.compress(leaves, needs_grad))
        gradients = torch.autograd.grad(edges, sources, seeds, retain_graph=True, allow_unused=True)
        return uncompress(gradients, needs_grad)

    return tuple(output.detach() for output in outputs), Pullback(leaves, needs_grad, reverse)


def uncompress(items: Iterable[_T], flags: Iterable[bool]) -> tuple[_T | None, ...]:
    """The inverse of `itertools.compress`: the next item for each true flag, and else None."""
    remaining = iter(items)
    return tuple(next(remaining) if flag else None for flag in flags)


def masked(items: Iterable[_T], flags: Iterable[bool]) -> tuple[_T | None, ...]:
    """`items`, with None wherever the flag is false."""
    return tuple(item if flag else None for item, flag in zip(items, flags, strict=True))
