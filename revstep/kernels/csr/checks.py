"""Checks a gather's arguments, and turns a caller's offsets and indices into a Pattern."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from revstep.core import checks, functorch, torch_private
from revstep.kernels.csr.pattern import Pattern

# Beyond this, with room for a tile's overhang, positions take 64 bits.
INT32_LIMIT = 2**31 - 2**16


def checked_pattern(
    offsets: Tensor | ArrayLike,
    indices: Tensor | ArrayLike,
    size: int,
    *,
    signed: bool,
    reused: bool,
) -> Pattern:
    """The pattern of a caller's arrays, on the device of `indices`.

    Copies come first, so nothing that happens to the caller's arrays can undo a check.
    """
    size = checks.integer("size", size)
    signed = checks.flag("signed", signed)
    offsets = _unwrapped("offsets", offsets)
    indices = _unwrapped("indices", indices)
    # A compiled graph saves the arrays, so they cannot be wrappers or inference tensors.
    with functorch.outside_transforms(), torch.inference_mode(False):
        indices = _copy("indices", indices)
        offsets = _copy("offsets", offsets).to(indices.device)
        _check_offsets(offsets, len(indices))
        any_negative = _check_indices(indices, size, signed=signed)
        signs = None
        if any_negative:
            signs = 1 - 2 * (indices < 0).to(torch.int8)
            indices = torch.maximum(indices, -1 - indices)
        needs_int64 = max(size, len(offsets) + len(indices)) > INT32_LIMIT
        dtype = torch.int64 if needs_int64 else torch.int32
        return Pattern(offsets.to(dtype), indices.to(dtype), size, reused, signs)


def checked_x(x: Tensor) -> Tensor:
    """`x`, if it is something that can be gathered from."""
    if checks.float_tensor("x", x).ndim == 0:
        raise ValueError("x must have shape (..., size), got a scalar; use x[None]")
    return x


def checked_weights(x: Tensor, weights: Tensor | None, pattern: Pattern) -> Tensor | None:
    """`weights`, if they and `x` suit `pattern`."""
    if checked_x(x).shape[-1] != pattern.size:
        raise ValueError(
            f"x has shape {tuple(x.shape)} but the CSR was made for size {pattern.size}; "
            "it gathers along the last axis, so move that axis there with x.movedim(axis, -1)"
        )
    if x.device != pattern.device:
        raise ValueError(
            f"x is on {x.device} but the CSR is on {pattern.device}; move it with .to(x.device)"
        )
    if weights is None:
        return None
    if checks.dense_tensor("weights", weights).shape != (pattern.entries,):
        raise ValueError(
            f"weights must have shape ({pattern.entries},), one for each index, "
            f"got {tuple(weights.shape)}"
        )
    if weights.dtype == x.dtype and weights.device == x.device:
        return weights
    return checks.operand("weights", weights, "x", x)


def _unwrapped(name: str, value: Tensor | ArrayLike) -> Tensor | ArrayLike:
    if not isinstance(value, Tensor) or not torch_private.is_wrapped(value):
        return value
    if functorch.is_batched(value):
        raise NotImplementedError(f"vmap cannot map over {name}; map over x and weights alone")
    return functorch.example_value(value)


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


def _check_indices(indices: Tensor, size: int, *, signed: bool) -> bool:
    """Raise if an index is out of range. Returns whether any is negative."""
    if not len(indices):
        return False
    least = -size if signed else 0
    low, high = map(int, indices.aminmax())
    if low < least or high >= size:
        at = _first((indices.long() < least) | (indices.long() >= size))
        value = int(indices[at])
        hint = "; with signed=True, s < 0 means −x[−1 − s]" if value < 0 and not signed else ""
        raise ValueError(
            f"indices[{at}] is {value}; for x of size {size}, indices must be from {least} "
            f"to {size - 1}{hint}"
        )
    return low < 0
