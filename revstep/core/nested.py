"""Walking the nested arguments and results of a PyTorch call, such as `torch.cat([a, b])`'s.

These run for every call that a function mode sees, so they know only the containers that PyTorch's
own signatures use. A loop's state, which may nest in any way, is flattened by pytree instead.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def map_args(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to each leaf of its nested tuples and lists.

    Anything else is a leaf: a dict, and a subclass such as `torch.Size` or a named tuple, which
    could not be rebuilt from its items alone.
    """
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([map_args(function, item) for item in value])
    return function(value)


def map_call(
    function: Callable[[Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any] | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """`map_args` over the positional arguments of a call, and then over its keyword arguments."""
    args = map_args(function, args)
    if not kwargs:
        return args, {}
    return args, {name: map_args(function, value) for name, value in kwargs.items()}


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in nested tuples, lists and slices, in order. Subclasses are looked into."""
    if isinstance(value, (tuple, list)):
        found = []
        for item in value:
            if isinstance(item, Tensor):
                found.append(item)
            elif isinstance(item, (tuple, list, slice)):
                found += tensors_in(item)
        return found
    if isinstance(value, slice):
        return tensors_in((value.start, value.stop, value.step))
    return [value] if isinstance(value, Tensor) else []
