"""A function's arguments as an operator's: tensors, integers, reals, and a text for the rest.

The text is a Python expression, such as `(t,[i,f,],True,'rk4',)`. Each t, i and f in it stands for
the next tensor, integer and real.
"""

import ast
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from revstep.core import cache


def pack(value: Any, tensors: list[Tensor], integers: list[Any], reals: list[Any]) -> str | None:
    """Append to the lists and return the text, or None for a value that would not come back.

    Dynamo can trace this.
    """
    kind = type(value)
    if isinstance(value, Tensor):
        tensors.append(value)
        return "t"
    if kind is int or kind is torch.SymInt:
        integers.append(value)
        return "i"
    if kind is float:
        reals.append(value)
        return "f"
    if value is None or kind is bool or kind is str or kind is torch.dtype:
        return repr(value)
    if kind is not tuple and kind is not list and kind is not dict:
        return None
    items = value.items() if kind is dict else value
    text = ""
    for item in items:
        part = pack(item, tensors, integers, reals)
        if part is None:
            return None
        text += part + ","
    if kind is tuple:
        return f"({text})"
    if kind is list:
        return f"[{text}]"
    return f"dict({text})"


def unpack(
    text: str, tensors: Sequence[Tensor], integers: Sequence[int], reals: Sequence[float]
) -> Any:
    """The value that `pack` was given."""
    return _value(_parsed(text), {"t": iter(tensors), "i": iter(integers), "f": iter(reals)})


@cache.memoized(256)
def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _value(node: ast.expr, sources: dict[str, Iterator[Any]]) -> Any:
    match node:
        case ast.Name(name):
            return next(sources[name])
        case ast.Attribute(attr=dtype):
            return getattr(torch, dtype)
        case ast.Tuple(items):
            return tuple(_value(item, sources) for item in items)
        case ast.List(items):
            return [_value(item, sources) for item in items]
        case ast.Call(args=pairs):
            return dict(_value(pair, sources) for pair in pairs)
    return ast.literal_eval(node)
