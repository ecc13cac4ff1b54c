"""Runs a TorchScript function's graph in Python, so that a function mode sees each of its calls.

An operator becomes the function or method of its name, which PyTorch generates from the same
schema. It raises Unsupported for a node that it does not know.
"""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from revstep.core import cache, torch_private
from revstep.core.errors import Unsupported


class _Node(NamedTuple):
    """One node of a graph. A value is known by its unique number."""

    kind: str
    inputs: list[int]
    outputs: list[int]
    blocks: list["_Block"]
    detail: Any  # a constant's value, or an operator's schema


class _Block(NamedTuple):
    inputs: list[int]
    nodes: list[_Node]
    outputs: list[int]


def _slice(field: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    return field[(*[slice(None)] * (dim % field.ndim), slice(start, end, step))]


def _key(indices: Sequence[Tensor | None]) -> Any:
    parts = tuple(slice(None) if index is None else index for index in indices)
    return parts[0] if len(parts) == 1 else parts


def _copy(target: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    target[...] = source
    return target


def _index_put(target: Tensor, indices: Any, values: Tensor, accumulate: bool) -> Tensor:
    if accumulate:
        return target.index_put_(tuple(indices), values, accumulate=True)
    target[_key(indices)] = values
    return target


def _append(items: list[object], item: object) -> list[object]:
    items.append(item)
    return items


# Nodes that Python spells otherwise. Each takes the node's inputs.
_SPELLINGS: dict[str, Callable[..., object]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::TupleIndex": operator.getitem,
    "prim::unchecked_cast": lambda value: value,
    "prim::Uninitialized": lambda: None,
    "prim::NumToTensor": lambda number: torch.tensor(number, device="cpu"),
    "prim::dtype": lambda tensor: tensor.dtype,
    "prim::device": lambda tensor: tensor.device,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__getitem__": operator.getitem,
    "aten::append": _append,
    "aten::len": len,
    "aten::size": lambda tensor, *dim: tensor.size(*dim) if dim else list(tensor.shape),
    "aten::dim": lambda tensor: tensor.dim(),
    "aten::numel": lambda tensor: tensor.numel(),
}

# The same, if their result is a tensor.
_TENSOR_SPELLINGS: dict[str, Callable[..., object]] = {
    "aten::slice": _slice,
    "aten::index": lambda field, indices: field[_key(indices)],
    "aten::copy_": _copy,
    "aten::index_put_": _index_put,
}

# These are written in Python, and yet have their operators' parameters.
_WRAPPERS: dict[str, Callable[..., object]] = {
    "einsum": torch.einsum,
    "split": torch.split,
    "pad": F.pad,
    "elu": F.elu,
    "hardtanh": F.hardtanh,
    "leaky_relu": F.leaky_relu,
    "silu": F.silu,
}

_NAMESPACES = {"linalg": torch.linalg, "special": torch.special, "fft": torch.fft}


def interpret(script: Any, /, *args: object, **kwargs: object) -> Any:
    """What `script(*args, **kwargs)` gives."""
    rest = script.schema.arguments[len(args) :]
    named = [kwargs.get(parameter.name, parameter.default_value) for parameter in rest]
    (result,) = _run_block(_graph(script), [*args, *named], {})
    return result


@cache.memoized(64)
def _graph(script: Any) -> _Block:
    with torch_private.disable_torch_function():
        graph = script.inlined_graph  # which must outlive the reading of its nodes
        return _read_block(graph)


def _read_block(block: Any) -> _Block:
    nodes = []
    for node in block.nodes():
        kind = node.kind()
        detail = None
        if kind == "prim::Constant":
            is_function = node.output().type().kind() == "FunctionType"  # it has been inlined
            detail = None if is_function else node.output().toIValue()
        elif kind.startswith("aten::") and kind not in _SPELLINGS:
            detail = torch_private.parse_schema(node.schema())
        inner = list(map(_read_block, node.blocks()))
        nodes.append(_Node(kind, _numbers(node.inputs()), _numbers(node.outputs()), inner, detail))
    return _Block(_numbers(block.inputs()), nodes, _numbers(block.outputs()))


def _numbers(values: Any) -> list[int]:
    return [value.unique() for value in values]


def _run_block(block: _Block, args: Sequence[object], values: dict[int, Any]) -> list[Any]:
    values.update(zip(block.inputs, args, strict=True))
    for node in block.nodes:
        results = _run_node(node, [values[number] for number in node.inputs], values)
        values.update(zip(node.outputs, results, strict=True))
    return [values[number] for number in block.outputs]


def _run_node(node: _Node, args: list[Any], values: dict[int, Any]) -> Sequence[object]:
    if node.kind == "prim::Constant":
        return [list(node.detail) if type(node.detail) is list else node.detail]
    if node.kind in ("prim::ListUnpack", "prim::TupleUnpack"):
        return list(args[0])
    if node.kind == "prim::If":
        return _run_block(node.blocks[0 if args[0] else 1], [], values)
    if node.kind == "prim::Loop":
        most_rounds, goes_on, *carried = args
        for i in range(most_rounds):
            if not goes_on:
                break
            goes_on, *carried = _run_block(node.blocks[0], [i, *carried], values)
        return carried
    if node.kind in _SPELLINGS:
        return [_SPELLINGS[node.kind](*args)]
    if node.detail is None:
        raise Unsupported(f"it needs `{node.kind}`")
    result = _call(node.detail, args)
    if not node.outputs:
        raise Unsupported(f"it needs `{node.kind}`, which is there for its effect")
    return [result] if len(node.outputs) == 1 else list(result)


def _call(schema: Any, args: list[Any]) -> Any:
    name = schema.name.removeprefix("aten::")
    if not any("Tensor" in str(result.type) for result in schema.returns):
        if schema.is_mutable:  # PyTorch would change a copy of the list
            raise Unsupported(f"it needs `{schema.name}`")
        return getattr(getattr(torch.ops.aten, name), schema.overload_name or "default")(*args)
    if schema.name in _TENSOR_SPELLINGS:
        return _TENSOR_SPELLINGS[schema.name](*args)
    positional = []
    named = {}
    for parameter, given in zip(schema.arguments, args, strict=True):
        value = _as_python(parameter.name, given)
        if not parameter.has_default_value() and not parameter.kwarg_only:
            positional.append(value)
        elif not _is_default(parameter, given):
            named[parameter.name] = value
    result = _function(name)(*positional, **named)
    return list(result) if isinstance(result, tuple) else result


def _as_python(name: str, value: object) -> object:
    """A graph has numbers for dtypes and layouts."""
    if name == "dtype" and type(value) is int:
        with torch_private.disable_torch_function():
            return torch.ops.aten.empty([0], dtype=value, device="cpu").dtype
    return torch.strided if name == "layout" and value == 0 else value


def _is_default(parameter: Any, value: object) -> bool:
    if isinstance(value, Tensor) or not parameter.has_default_value():
        return False
    return bool(value == parameter.default_value)


def _function(name: str) -> Callable[..., Any]:
    if name in _WRAPPERS:
        return _WRAPPERS[name]
    prefix, _, rest = name.partition("_")
    candidates = [vars(owner).get(name) for owner in (torch, torch_private.TensorBase, F)]
    if prefix in _NAMESPACES:
        candidates.append(getattr(_NAMESPACES[prefix], rest, None))
    for candidate in candidates:
        if inspect.isbuiltin(candidate) or inspect.ismethoddescriptor(candidate):
            return candidate
    raise Unsupported(f"it needs `aten::{name}`")
