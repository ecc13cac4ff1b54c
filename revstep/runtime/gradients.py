"""The bookkeeping of a reverse pass whose time loop is in Python."""

import torch
from torch import Tensor

from revstep.core.specs import Cotangents, Leaves
from revstep.runtime.kept import Kept


def y_cotangents_at(t: int, y_cotangents: Cotangents, kept: Kept) -> Cotangents:
    """Step t's entry of the cotangent of each stack of ys, or None if its y was not kept."""
    if t not in kept:
        return (None,) * len(y_cotangents)
    return tuple(None if stack is None else stack[kept.before(t)] for stack in y_cotangents)


class GradientSums:
    """The gradients of `count` parameters, of which the first are the leaves of `xs`.

    Each is None until it gets a term. The sum of sparse terms stays sparse.
    """

    def __init__(self, xs: Leaves, count: int) -> None:
        self._xs = xs
        self._totals: list[Tensor | None] = [None] * count

    def add(self, index: int, term: Tensor) -> None:
        """Add a term to the gradient of a parameter that every step reads."""
        total = self._totals[index]
        if total is None:
            total = term.clone()
        elif total.layout == torch.strided:
            total += term
        else:
            total = term + total  # the dense one must come first, if there is one
            if total.is_sparse:
                total = total.coalesce()
        self._totals[index] = total

    def add_from_step(self, index: int, t: int | slice, term: Tensor) -> None:
        """Add the term of step t, or of a slice of steps, to any gradient, those of xs included."""
        if index < len(self._xs):
            self._set_entry(index, t, term)
        else:
            self.add(index, term)

    def take_dense(self, index: int) -> Tensor | None:
        """Remove the sum so far of a parameter that every step reads, if it is dense."""
        total = self._totals[index]
        if total is None or total.layout != torch.strided:
            return None
        self._totals[index] = None
        return total

    def totals(self) -> Cotangents:
        """The gradients so far."""
        return tuple(self._totals)

    def _set_entry(self, index: int, t: int | slice, term: Tensor) -> None:
        """Set entry t of the gradient of a leaf of xs, which only step t reads."""
        total = self._totals[index]
        if total is None:
            total = self._totals[index] = torch.zeros_like(self._xs[index])
        total[t] = term.to_dense()
