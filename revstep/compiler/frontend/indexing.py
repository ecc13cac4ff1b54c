"""Records indexing by constants: as a write into a view, or as a read or write of listed points.

PyTorch itself finds the points, by doing the same indexing on a field of cell numbers. So they are
checked, and follow all its rules.
"""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revstep.compiler.frontend import primitives
from revstep.compiler.frontend.calls import TorchCall
from revstep.compiler.frontend.instructions import Constant
from revstep.compiler.frontend.trace_builder import TraceBuilder
from revstep.compiler.ir.index_map import strides
from revstep.compiler.ir.tables import MOST_CELLS, Points
from revstep.core import functorch, stand_ins, torch_private
from revstep.core.nested import map_call, tensors_in
from revstep.core.specs import Spec

# By the name of a call, without underscores: its parameters, as PyTorch names them.
_PARAMETERS = {
    "getitem": ("input", "index"),
    "setitem": ("input", "index", "value"),
    "index_put": ("input", "indices", "values", "accumulate"),
    "index_select": ("input", "dim", "index"),
    "index_add": ("input", "dim", "index", "source"),
    "index_copy": ("input", "dim", "index", "source"),
    "index_fill": ("input", "dim", "index", "value"),
    "scatter": ("input", "dim", "index", "src", "value"),
    "gather": ("input", "dim", "index"),
    "scatter_add": ("input", "dim", "index", "src"),
}

# How the names of the other calls that take indices begin.
_OTHER_INDEXING = ("index_", "scatter", "take", "put", "embedding")


class _Access(NamedTuple):
    """Any of those calls, in one form."""

    field: Tensor
    key: object  # the index, or indices
    select: Callable[[Tensor], Tensor]  # reads the same cells of a tensor of the field's shape
    values: Tensor | float | None  # to write there. None for a read
    accumulate: bool


def record(builder: TraceBuilder, call: TorchCall) -> bool:
    """Record a call that has run, if it is such indexing. Returns whether it was."""
    if call.name == "fill_diagonal_" and len(call.args) == 2 and not call.kwargs:
        return _record_diagonal(builder, *call.args)
    access = _access(call)
    if access is None:
        return False
    varying = [tensor for tensor in tensors_in(access.key) if tensor in builder.aliases]
    reads = access.values is None
    if reads and any(tensor.dtype in (torch.bool, torch.uint8) for tensor in varying):
        raise builder.unsupported(
            "by a mask that depends on the state", hint="select with torch.where instead"
        )
    assigns = call.name == "__setitem__"
    if assigns and _fills_by_mask(access):
        _record_fill(builder, access)
        return True
    if varying or (access.field.numel() > MOST_CELLS and not stand_ins.is_stand_in(access.field)):
        return False
    if assigns and is_basic(access.key):
        _record_assignment(builder, access)
        return True
    if reads and torch_private.is_alias(call.result, access.field):
        return False  # a view, which is known by its strides
    _record_points(builder, call, access)
    return True


def assigns_by_mask(call: TorchCall) -> bool:
    """Whether a call is like `u[mask] = 0`, whose mask kernels read as they do any parameter."""
    access = _access(call) if call.name == "__setitem__" else None
    return access is not None and _fills_by_mask(access)


def lists_points(call: TorchCall) -> bool:
    """Whether `find_points` can do a recorded call's indexing without reading a tensor.

    PyTorch reads a mask, to count its cells, and an index or a bound that has no axes.
    """
    access = _access(call)
    if access is None:
        return False
    indices = tensors_in(access.key)
    others = [t for t in call.tensors if t is not access.field and t is not access.values]
    are_lists = all(t.ndim and t.dtype in (torch.int32, torch.int64) for t in others)
    return bool(indices) and are_lists


def find_points(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Points:
    """The points that a call indexes. Of its field, only the shape and the device are used."""

    def plain(value: Any) -> Any:
        return functorch.example_value(value) if isinstance(value, Tensor) else value

    args, kwargs = map_call(plain, tuple(args), kwargs)
    with functorch.outside_transforms():
        access = _access(TorchCall(func, args, kwargs))
        assert access is not None
        return _points(access)


def zero_indices(builder: TraceBuilder, call: TorchCall) -> None:
    """Have a call on placeholders run at index 0, as their unwritten values may be out of range."""
    name = call.name.strip("_")
    if call.callee is not call.func:  # it may make indices of any operand
        for tensor in filter(builder.aliases.__contains__, call.tensors):
            call.stand_ins[id(tensor)] = torch.zeros_like(tensor)
    if name not in _PARAMETERS and not name.startswith(_OTHER_INDEXING):
        return
    for tensor in call.tensors if name.startswith("embedding") else call.tensors[1:]:
        if tensor.dtype in (torch.int32, torch.int64) and tensor in builder.aliases:
            call.stand_ins[id(tensor)] = torch.zeros_like(tensor)


def is_slicing(call: TorchCall) -> bool:
    """Whether a call is like `u[1:, 0]`, which gives a view and involves no other tensor."""
    return call.name == "__getitem__" and len(call.tensors) == 1 and is_basic(call.args[1])


def _access(call: TorchCall) -> _Access | None:
    """None for another call, or for one with an option that points cannot express."""
    name = call.name.strip("_")
    parameters = _PARAMETERS.get(name)
    if parameters is None or len(call.args) > len(parameters):
        return None
    if not all(keyword in parameters for keyword in call.kwargs):
        return None
    given = dict(zip(parameters, call.args, strict=False)) | call.kwargs
    field = given["input"]
    if name == "index_put":
        indices = given["indices"]
        accumulate = bool(given.get("accumulate"))
        return _Access(field, indices, lambda t: t[tuple(indices)], given["values"], accumulate)
    index = given["index"]
    if name in ("getitem", "setitem"):
        return _Access(field, index, lambda t: t[index], given.get("value"), accumulate=False)
    dim = given["dim"]
    adds = name.endswith("_add")
    if isinstance(given.get("value"), Tensor):
        return None  # its gradient counts a repeated index once
    if name == "index_fill":
        return _Access(field, index, lambda t: _filled(t, dim, index), given["value"], adds)
    if name.startswith("index_"):
        source = given.get("source")
        return _Access(field, index, lambda t: t.index_select(dim, index), source, adds)
    source = given.get("src", given.get("value"))
    if isinstance(source, Tensor) and source.shape != index.shape:
        return None  # only a corner of it is used
    return _Access(field, index, lambda t: t.gather(dim, index), source, adds)


def _filled(field: Tensor, dim: int, index: Tensor) -> Tensor:
    """The cells that `index_fill` writes. Unlike `index_select`, it takes negative indices."""
    length = field.shape[dim] if field.ndim else 1
    return field.index_select(dim, index.where(index >= 0, index + length))


def _fills_by_mask(access: _Access) -> bool:
    """Whether one value goes wherever a mask is true. Such a mask may vary."""
    by_mask = isinstance(access.key, Tensor) and access.key.dtype == torch.bool
    return by_mask and getattr(access.values, "ndim", 0) == 0


def is_basic(index: object) -> bool:
    """Whether an index gives a view: it has only integers, slices, None and `...`."""
    for part in index if isinstance(index, tuple) else (index,):
        if type(part) is slice or part is None or part is ...:
            continue
        if isinstance(part, bool) or not isinstance(part, (int, numbers.Integral)):
            return False
    return True


def _record_fill(builder: TraceBuilder, access: _Access) -> None:
    field = builder.tensor(access.field)
    mask = builder.argument(access.key)
    value = builder.argument(access.values, arithmetic=True)
    filled = builder.emit(primitives.fill_where, Spec.of(access.field), field, mask, value)
    builder.write(access.field, filled)


def _record_assignment(builder: TraceBuilder, access: _Access) -> None:
    part = access.select(access.field)
    builder.aliases.note_views("__getitem__", [access.field], [part])
    # `field[index] += ...` changes the view, and then assigns it to itself.
    if not builder.aliases.is_same_view(part, access.values):
        builder.write(part, _converted(builder, access.values, Spec.of(part)))


def _record_diagonal(builder: TraceBuilder, field: Tensor, value: Any) -> bool:
    if field.ndim != 2 or isinstance(value, Tensor):
        return False
    _record_assignment(builder, _Access(field, (), Tensor.diagonal, value, accumulate=False))
    return True


def _points(access: _Access) -> Points:
    field = access.field
    if stand_ins.is_stand_in(field):
        return _points_by_axis(access)
    cells = torch.arange(field.numel(), dtype=torch.int32, device=field.device).view(field.shape)
    return Points(access.select(cells).long(), field.shape)


def _points_by_axis(access: _Access) -> Points:
    """`_points`, with no tensor of the field's size. It indexes once for each axis."""
    shape, device = access.field.shape, access.field.device
    cells = access.select(torch.zeros((), dtype=torch.int64, device=device).expand(shape))
    for axis, stride in enumerate(strides(shape)):
        offsets = torch.arange(shape[axis], device=device) * stride
        column = offsets.view(-1, *[1] * (len(shape) - 1 - axis))
        cells = cells + access.select(column.expand(shape))
    return Points(cells, shape)


def _record_points(builder: TraceBuilder, call: TorchCall, access: _Access) -> None:
    field = access.field
    selected = _points(access)
    spec = Spec(selected.index.shape, field.dtype, field.device)
    before = builder.tensor(field)
    points = builder.add_object(selected, made_from=access.key)
    if access.values is None:
        builder.aliases.bind(call.result, builder.emit(primitives.take, spec, before, points))
        return
    values = _converted(builder, access.values, spec)
    accumulate = Constant(bool, access.accumulate)
    after = builder.emit(primitives.put, Spec.of(field), before, values, points, accumulate)
    if call.in_place:
        builder.write(field, after)
    else:
        builder.aliases.bind(call.result, after)


def _converted(builder: TraceBuilder, values: Any, spec: Spec) -> int:
    argument = builder.argument(values, arithmetic=True)
    return builder.emit(primitives.converted, spec, argument, Constant(Spec, spec))
