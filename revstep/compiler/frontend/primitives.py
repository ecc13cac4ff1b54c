"""The functions that a trace calls in the place of PyTorch's views, writes and indexing.

None changes its arguments. Each is the plain twin of a rule that builds the same in a graph, and
it runs when its instruction falls in an eager part.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revstep.compiler.ir.tables import Points
from revstep.core import functorch, torch_private
from revstep.core.specs import Spec


class Window(NamedTuple):
    """Where a view lies in its base: the arguments of `as_strided`, and the base's own strides."""

    layout: tuple[int, ...]  # the base's strides
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # from the base's first element


def view(base: Tensor, window: Window) -> Tensor:
    """The cells of `base` that lie in `window`."""
    if base.stride() != window.layout or not base.is_contiguous():
        base = _copy_with_layout(base, window.layout)
    part = base.as_strided(window.shape, window.strides, base.storage_offset() + window.offset)
    if part.numel() == base.numel() and part.is_contiguous() and base.is_contiguous():
        return base.view(window.shape)  # its derivative is far cheaper
    return part


def assign(base: Tensor, part: Tensor, window: Window) -> Tensor:
    """A copy of `base` that has `part` in `window`."""
    if torch_private.in_transform():
        base = writable_copy(base, [part])
    base = _copy_with_layout(base, window.layout)
    base.as_strided(window.shape, window.strides, window.offset).copy_(part)
    return base


def full(spec: Spec, value: float) -> Tensor:
    """A tensor that has `value` in every cell."""
    return torch.full(spec.shape, value, dtype=spec.dtype, device=spec.device)


def converted(value: Tensor | float, spec: Spec) -> Tensor:
    """What assigning `value` to a tensor like `spec` leaves there."""
    if not isinstance(value, Tensor):
        return full(spec, value)
    extra_axes = max(0, value.ndim - len(spec.shape))  # they lead, and have length 1
    value = value.reshape(value.shape[extra_axes:])
    return value.to(spec.device, spec.dtype).expand(spec.shape)


def fill_where(field: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    """What `field[mask] = value` leaves in `field`, for a single value."""
    mask = mask.reshape(*mask.shape, *[1] * (field.ndim - mask.ndim))
    return torch.where(mask, converted(value, Spec.of(field)), field)


def take(field: Tensor, points: Points) -> Tensor:
    """The values of `field` at `points`."""
    return field.flatten()[points.index]


def put(field: Tensor, values: Tensor, points: Points, accumulate: bool) -> Tensor:
    """A copy of `field` with `values` written at `points`, or added there if `accumulate`."""
    return field.flatten().index_put((points.index,), values, accumulate).view(field.shape)


def item(results: tuple[Tensor, ...], index: int) -> Tensor:
    """One result of a call that has several."""
    return results[index]


def one_result(func: Callable[..., Any], index: int, /, *args: object, **kwargs: object) -> Any:
    """The same, from the call itself. Unlike `item`, it can be decomposed."""
    return func(*args, **kwargs)[index]


def apply_function(function: type[torch.autograd.Function], /, *args: Any, **kwargs: Any) -> Any:
    """A custom Function's results. Any `apply` of its own has already prepared the arguments."""
    return vars(torch.autograd.Function)["apply"].__get__(None, function)(*args, **kwargs)


def call_script(script: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """A TorchScript function's results."""
    return script(*args, **kwargs)


def draw(
    func: Callable[..., Tensor],
    source: torch.Generator,
    state: Tensor,
    /,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """What a random call gives from this state of its generator, and the state after it.

    The generator is left as it was. Under vmap every entry of the batch has the same state.
    """
    args = tuple([arg.contiguous() if isinstance(arg, Tensor) else arg for arg in args])
    own = _exchange_state(source, state)
    try:
        result = func(*args, **kwargs)
    finally:
        after = _exchange_state(source, own)
    return result, after


def _exchange_state(generator: torch.Generator, state: Tensor) -> Tensor:
    """Give a generator a state, and return the one that it had."""
    if torch_private.in_transform():
        state = functorch.example_value(state)
        with functorch.outside_transforms():
            return _exchange_state(generator, state)
    before = generator.get_state()
    generator.set_state(state.clone() if state.storage_offset() else state)  # it misreads an offset
    return before


def max_values(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The values of `max(dim)`, without the indices."""
    values: Tensor = input.max(*args, **kwargs).values
    return values


def min_values(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The values of `min(dim)`, without the indices."""
    values: Tensor = input.min(*args, **kwargs).values
    return values


def writable_copy(tensor: Tensor, values: Iterable[object]) -> Tensor:
    """A copy that `values` can be written into: it has each batch axis that vmap has given them."""
    copy = tensor.clone()
    for value in values:
        if isinstance(value, Tensor) and functorch.is_batched(value):
            copy = copy + value.new_zeros((), dtype=tensor.dtype)
    return copy


def _copy_with_layout(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
