"""Records indexing by constants: as a write into a view, or as listed points.

PyTorch itself finds the points, by doing the same indexing on a field of cell numbers. So they are
checked, and follow all its rules.
"""

import numbers
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from revstep.compiler.frontend import instructions
from revstep.compiler.frontend.ledger import Ledger
from revstep.compiler.frontend.values import tensors_in
from revstep.compiler.ir.tables import MOST_CELLS, Points
from revstep.core import torch_private
from revstep.core.errors import Unsupported
from revstep.core.specs import Spec

# An index, how to apply it, what to write (None to read), and whether to add that.
_Access: TypeAlias = tuple[Any, Callable[[Tensor], Tensor], Any, bool]


def _item(input: Tensor, index: Any, value: Any = None) -> _Access:
    return index, lambda cells: cells[index], value, False


def _index_put(input: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> _Access:
    return indices, lambda cells: cells[tuple(indices)], values, accumulate


def _index_add(input: Tensor, dim: int, index: Tensor, source: Tensor | None = None) -> _Access:
    return index, lambda cells: cells.index_select(dim, index), source, True


def _scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor | None = None) -> _Access:
    if src is not None and src.shape != index.shape:
        raise TypeError
    return index, lambda cells: cells.gather(dim, index), src, True


_READERS: dict[str, Callable[..., _Access]] = {
    "getitem": _item,
    "setitem": _item,
    "index_put": _index_put,
    "index_select": _index_add,
    "index_add": _index_add,
    "gather": _scatter_add,
    "scatter_add": _scatter_add,
}


def record(
    ledger: Ledger, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
) -> bool:
    """Returns False for a call that is not such indexing."""
    try:
        index, pick, values, accumulate = _READERS[name.strip("_")](*args, **kwargs)
    except (KeyError, TypeError):
        return False
    field, indices = args[0] if args else kwargs["input"], tensors_in((index,))
    masks = [t for t in indices if t.dtype in (torch.bool, torch.uint8)]
    if values is None and any(map(ledger.values.__contains__, masks)):
        raise Unsupported(" by a mask that depends on the state")
    by_mask = name == "__setitem__" and isinstance(index, Tensor) and index.dtype == torch.bool
    if by_mask and not getattr(values, "ndim", 0):
        parts = (ledger.freeze(field), ledger.freeze(index), ledger.freeze(values, integers=True))
        ledger.give(field, ledger.call(instructions.fill_where, Spec.of(field), *parts), True)
        return True
    if any(map(ledger.values.__contains__, indices)) or field.numel() > MOST_CELLS:
        return False
    if name == "__setitem__" and _is_basic(index):
        ledger.assign(field, index, values)
        return True
    if values is None and torch_private.is_alias(result, field):
        return False

    cells = torch.arange(field.numel(), dtype=torch.int32, device=field.device).view(field.shape)
    points = pick(cells).long()
    whole, table = ledger.freeze(field), ledger.keep(Points(points, field.shape), index)
    spec = Spec(points.shape, field.dtype, field.device)
    if values is None:
        ledger.give(result, ledger.call(instructions.take, spec, whole, table), in_place=False)
        return True
    values = ledger.call(instructions.converted, spec, ledger.freeze(values, True), (Spec, spec))
    frozen = (whole, values, table, (bool, bool(accumulate)))
    number, in_place = ledger.call(instructions.put, Spec.of(field), *frozen), name.endswith("_")
    ledger.give(field if in_place else result, number, in_place)
    return True


def _is_basic(index: Any) -> bool:
    return all(
        part is None
        or part is ...
        or isinstance(part, slice)
        or (isinstance(part, numbers.Integral) and not isinstance(part, bool))
        for part in (index if isinstance(index, tuple) else (index,))
    )
