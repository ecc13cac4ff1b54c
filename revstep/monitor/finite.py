"""Finding the values that are NaN or infinite."""

import cmath
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from revstep.core.tensors import is_differentiable


def is_finite(tensor: Tensor | None) -> bool:
    """Whether all its values are. A sum shows that in one pass, unless it overflows."""
    if tensor is None or not is_differentiable(tensor) or tensor.layout != torch.strided:
        return True
    values = tensor.detach()
    return cmath.isfinite(values.sum().item()) or bool(values.isfinite().all())


def are_finite(tensors: Iterable[Tensor | None]) -> bool:
    """Whether all their values are."""
    return all(map(is_finite, tensors))


class BadCell(NamedTuple):
    """The first value of a tensor that is not finite, and how many such it has."""

    name: str
    cell: tuple[int, ...]
    value: complex
    total: int

    def __str__(self) -> str:
        """As in "nan in state['u'] at cell (3, 5), and in 2 more"."""
        text = f"{self.value} in {self.name}"
        if self.cell:
            text += f" at cell {self.cell}"
        return f"{text}, and in {self.total - 1} more" if self.total > 1 else text


def first_bad(names: Iterable[str], tensors: Iterable[Tensor | None]) -> tuple[int, BadCell] | None:
    """The first of some tensors that is not finite: its place among them, and its first cell."""
    for place, (name, tensor) in enumerate(zip(names, tensors, strict=False)):
        if tensor is not None and not is_finite(tensor):
            cells = (~tensor.detach().isfinite()).nonzero()
            cell = tuple(cells[0].tolist())
            return place, BadCell(name, cell, tensor.detach()[cell].item(), len(cells))
    return None
