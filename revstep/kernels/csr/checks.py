"""Turns a caller's offsets and indices into a Pattern, or says where they are wrong."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from revstep.core import checks, functorch, torch_private
from revstep.kernels.csr.pattern import Pattern

# Beyond this, with room for a tile's overhang, positions take 64 bits.
NARROW_LIMIT = 2**31 - 2**16


def checked_pattern(
    offsets: Tensor | ArrayLike, indices: Tensor | ArrayLike, size: int, signed: bool, reused: bool
) -> Pattern:
    """Copies come first, so nothing that happens to the caller's arrays can undo a check."""
    size, signed = checks.integer("size", size), checks.flag("signed", signed)
    offsets, indices = _unwrapped("offsets", offsets), _unwrapped("indices", indices)
    with (
        functorch.outside_transforms(),
        torch.inference_mode(False),
    ):  # a compiled graph saves the arrays
        return _checked(offsets, indices, size, signed, reused)


def _unwrapped(name: str, value: Tensor | ArrayLike) -> Tensor | ArrayLike:
    if not isinstance(value, Tensor) or not torch_private.is_wrapped(value):
        return value
    if functorch.is_batched(value):
        raise NotImplementedError(f"vmap cannot map over {name}; map over x and weights alone")
    return functorch.example_value(value)


def _checked(
    offsets: Tensor | ArrayLike, indices: Tensor | ArrayLike, size: int, signed: bool, reused: bool
) -> Pattern:
    indices = _copy("indices", indices)
    offsets = _copy("offsets", offsets).to(indices.device)
    _check_offsets(offsets, len(indices))
    negative = _check_indices(indices, size, signed)
    signs = None
    if negative:
        signs = 1 - 2 * (indices < 0).to(torch.int8)
        indices = torch.maximum(indices, ~indices)
    wide = max(size, len(offsets) + len(indices)) > NARROW_LIMIT
    dtype = torch.int64 if wide else torch.int32
    return Pattern(offsets.to(dtype), indices.to(dtype), size, reused, signs)


def _copy(name: str, value: Tensor | ArrayLike) -> Tensor:
    if isinstance(value, Tensor):
        tensor = checks.dense_tensor(name, value).clone(memory_format=torch.contiguous_format)
    else:
        try:
            array = np.array(value)
            tensor = torch.from_numpy(array if array.size else array.astype(np.int64))
        except (TypeError, ValueError):
            raise TypeError(
                f"{name} must be a tensor, array or list of integers, got {value!r:.60}"
            ) from None
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(
            f"{name} must be int32 or int64, got {tensor.dtype}; "
            f"convert it with torch.as_tensor({name}).long()"
        )
    if tensor.ndim != 1:
        raise ValueError(f"{name} must have one axis, got shape {tuple(tensor.shape)}; flatten it")
    return tensor


def _first(wrong: Tensor) -> int | None:
    return int(wrong.nonzero()[0]) if wrong.any() else None


def _check_offsets(offsets: Tensor, entries: int) -> None:
    rule = f"offsets must rise from 0 to len(indices) = {entries}"
    if not len(offsets):
        raise ValueError(f"offsets is empty; {rule}, so for no rows pass [0]")
    wrong = offsets > min(entries, torch.iinfo(offsets.dtype).max)
    wrong[1:] |= offsets[1:] < offsets[:-1]
    wrong[0] = offsets[0] != 0
    wrong[-1] |= int(offsets[-1]) != entries
    if (at := _first(wrong)) is not None:
        after = f", after {int(offsets[at - 1])}" if at else ""
        raise ValueError(f"offsets[{at}] is {int(offsets[at])}{after}; {rule}")


def _check_indices(indices: Tensor, size: int, signed: bool) -> bool:
    """Returns whether any is negative."""
    if not len(indices):
        return False
    least, (low, high) = -size if signed else 0, map(int, indices.aminmax())
    if low < least or high >= size:
        at = _first((indices.long() < least) | (indices.long() >= size))
        value = int(indices[at])
        hint = "; with signed=True, s < 0 means −x[−1 − s]" if value < 0 and not signed else ""
        raise ValueError(
            f"indices[{at}] is {value}; for x of size {size}, indices must be from {least} "
            f"to {size - 1}{hint}"
        )
    return low < 0
