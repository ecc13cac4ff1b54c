"""The public decorator that makes a function with loops in it one operator."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from revstep.core import tracing
from revstep.core.backends import untraced
from revstep.core.specs import Leaves
from revstep.runtime import operators, shape_inference, signature

_F = TypeVar("_F", bound=Callable[..., Any])


def custom_op(name: str) -> Callable[[_F], _F]:
    """Make a function that calls `loop` or `scan` one operator for `torch.compile`.

    It then compiles with `fullgraph=True`. Outside the compiler it is the function itself.

    The function takes its arguments by position: tensors, integers, floats, booleans, strings,
    dtypes and None, or tuples, lists and dicts of those. Any other kind breaks the graph. It
    returns a tensor or a tuple of several. Every tensor that needs a gradient must be an argument,
    and it may change no argument and draw no random numbers. To learn its results' shapes, the
    compiler calls it on zeros, with loops of one step.

    Args:
        name: The operator's name, as in "my_project::simulate".
    """
    parts = name.split("::") if isinstance(name, str) else []
    if len(parts) != 2 or not all(part.isidentifier() and part.isascii() for part in parts):
        raise ValueError(f"name must look like 'my_project::simulate', got {name!r:.60}")

    def decorate(function: _F) -> _F:
        implementation = functools.partial(_call_unpacked, name, function)
        fake = shape_inference.by_running(implementation)
        operator = operators.define(name, implementation, fake=fake, root=function)

        @functools.wraps(function)
        def wrapper(*args: Any) -> Any:
            if tracing.wants_loop_operator():
                tensors: list[Tensor] = []
                integers: list[int] = []
                reals: list[float] = []
                text = signature.pack((args, _enabled_autocast()), tensors, integers, reals)
                if text is not None and tensors:
                    results = operators.call(operator, tensors, integers, reals, text)
                    return results[0] if len(results) == 1 else tuple(results)
            return _checked_result(name, untraced(function)(*args))

        return cast(_F, wrapper)

    return decorate


def _call_unpacked(
    name: str,
    function: Callable[..., Any],
    tensors: Leaves,
    integers: list[int],
    reals: list[float],
    text: str,
) -> Leaves:
    args, autocast = signature.unpack(text, tensors, integers, reals)
    with contextlib.ExitStack() as stack:
        for device_type, dtype in autocast:
            stack.enter_context(torch.autocast(device_type, dtype))
        result = _checked_result(name, function(*args))
    return tuple(result) if isinstance(result, tuple) else (result,)


def _enabled_autocast() -> list[tuple[str, torch.dtype]]:
    """A compiled graph runs with autocast off, so the operator must bring its own."""
    enabled = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    return [(kind, torch.get_autocast_dtype(kind)) for kind in enabled]


def _checked_result(name: str, result: Any) -> Any:
    is_several = isinstance(result, tuple) and len(result) > 1
    leaves = result if is_several else [result]
    if not all(isinstance(leaf, Tensor) for leaf in leaves):
        raise TypeError(f"{name} must return a tensor, or a tuple of two or more")
    return result
