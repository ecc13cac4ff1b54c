"""A traced step: a closed program of PyTorch calls with no views or changes in place left implicit.

It is the compiler's cache key, and any instruction can be run again in PyTorch.
"""

import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from revstep.compiler.ir.tables import Points
from revstep.compiler.ir.views import Shape
from revstep.core import functorch, torch_private
from revstep.core.specs import Spec

# An earlier instruction's number, or a type and what a constant of that type is made from.
Frozen: TypeAlias = Any

# The name that the user called, and where.
Line: TypeAlias = tuple[str, types.CodeType, int]


class Instruction(NamedTuple):
    """An input has a kind for `func` ("state", "x", "param", "scalar" or "object") and a number."""

    func: Any
    args: tuple[Frozen, ...]
    kwargs: tuple[tuple[str, Frozen], ...] = ()
    spec: Spec | None = None  # None unless it gives one tensor
    in_place: bool = False  # it changes its first argument, which is then its result

    @property
    def is_input(self) -> bool:
        return isinstance(self.func, str)

    def operands(self) -> Iterator[int]:
        pending = [] if self.is_input else [*self.args, *(value for _, value in self.kwargs)]
        for value in pending:  # it grows
            if isinstance(value, int):
                yield value
            elif value[0] in (tuple, list, slice):
                pending += value[1]

    def arguments(self, find: Callable[[int], Any]) -> tuple[list[Any], dict[str, Any]]:
        return [thaw(v, find) for v in self.args], {k: thaw(v, find) for k, v in self.kwargs}

    def run(self, find: Callable[[int], Any]) -> Any:
        args, kwargs = self.arguments(find)
        if not self.in_place:
            return self.func(*args, **kwargs)
        args[0] = _writable(args[0], [*args, *kwargs.values()])
        self.func(*args, **kwargs)
        return args[0]


class Trace(NamedTuple):
    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]  # the next state, then y
    leaves: int
    dtype: torch.dtype
    device: torch.device


def thaw(value: Frozen, find: Callable[[int], Any]) -> Any:
    if isinstance(value, int):
        return find(value)
    kind, content = value
    if kind in (tuple, list, slice):
        items = [thaw(item, find) for item in content]
        return slice(*items) if kind is slice else kind(items)
    return float(content) if kind is float else content


def describe(line: Line, how: str = "") -> str:
    name, code, number = line
    return f"`{name.strip('_')}`{how}, at {code.co_filename}:{number}"


class Window(NamedTuple):
    """Where a view lies in a tensor whose strides are `layout`."""

    layout: Shape
    shape: Shape
    strides: Shape
    offset: int


def view(whole: Tensor, window: Window) -> Tensor:
    if whole.stride() != window.layout or not whole.is_contiguous():
        whole = _laid_out(whole, window)
    part = whole.as_strided(*window[1:3], whole.storage_offset() + window.offset)
    same = part.numel() == whole.numel() and part.is_contiguous() and whole.is_contiguous()
    return whole.view(window.shape) if same else part  # its derivative is far cheaper


def assign(whole: Tensor, part: Tensor, window: Window) -> Tensor:
    whole = _laid_out(_writable(whole, [part]) if torch_private.in_transform() else whole, window)
    whole.as_strided(*window[1:]).copy_(part)
    return whole


def _writable(tensor: Tensor, values: list[Any]) -> Tensor:
    """A copy that has every batch axis that vmap has given to `values`."""
    batched = [v for v in values if isinstance(v, Tensor) and functorch.is_batched(v)]
    return sum((value.new_zeros((), dtype=tensor.dtype) for value in batched), tensor.clone())


def _laid_out(whole: Tensor, window: Window) -> Tensor:
    return whole.new_empty_strided(whole.shape, window.layout).copy_(whole)


def full(spec: Spec, value: float) -> Tensor:
    return torch.full(spec.shape, value, dtype=spec.dtype, device=spec.device)


def converted(value: Tensor | float, spec: Spec) -> Tensor:
    """What assigning `value` to a tensor like `spec` leaves there."""
    if not isinstance(value, Tensor):
        return full(spec, value)
    value = value.reshape(value.shape[max(0, value.ndim - len(spec.shape)) :])
    return value.to(spec.device, spec.dtype).expand(spec.shape)


def fill_where(field: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    """field[mask] = value"""
    mask = mask.reshape(*mask.shape, *[1] * (field.ndim - mask.ndim))
    return torch.where(mask, converted(value, Spec.of(field)), field)


def take(field: Tensor, points: Points) -> Tensor:
    return field.flatten()[points.index]


def put(field: Tensor, values: Tensor, points: Points, accumulate: bool) -> Tensor:
    return field.flatten().index_put((points.index,), values, accumulate).view(field.shape)


def item(results: tuple[Tensor, ...], index: int) -> Tensor:
    return results[index]
