"""A pattern as the plain values that a pickled `CSR` holds, and back."""

from typing import TypedDict

import torch
from torch import Tensor

from revstep.core import checks, functorch, torch_private
from revstep.kernels.csr.checks import checked_pattern
from revstep.kernels.csr.pattern import Pattern


class SavedPattern(TypedDict):
    """The fields of a `Pattern` that a pickle holds."""

    offsets: Tensor
    indices: Tensor
    size: int
    values: Tensor | None


def save(pattern: Pattern) -> SavedPattern:
    """Copies of the arrays, since whoever gets them could change them or move their memory."""
    with functorch.outside_transforms(), torch.inference_mode(False):
        return SavedPattern(
            offsets=pattern.offsets.clone(),
            indices=pattern.indices.clone(),
            size=pattern.size,
            values=None if pattern.values is None else pattern.values.clone(),
        )


def load(offsets: Tensor, indices: Tensor, size: int, values: Tensor | None) -> Pattern:
    """A pattern of saved arrays, copied and checked as a new `CSR`'s are."""
    if not _have_values(indices):
        return Pattern(offsets, indices, size, reused=True, values=values)
    try:
        pattern = checked_pattern(offsets, indices, size, signed=False, reused=True)
        if values is not None:
            pattern.values = _checked_values(values, pattern)
    except (TypeError, ValueError) as error:
        raise ValueError(f"this saved CSR is damaged: {error}") from None
    return pattern


def _have_values(indices: object) -> bool:
    """Whether arrays can be read yet. Meta and fake tensors never can be, by a kernel either.

    A file from before torch.save's zip format has its tensors filled in after the unpickling.
    """
    if isinstance(indices, Tensor) and (indices.is_meta or torch_private.is_tracer_tensor(indices)):
        return False
    return not torch_private.in_legacy_load()


def _checked_values(values: Tensor, pattern: Pattern) -> Tensor:
    checks.dense_tensor("values", values)
    if values.is_complex() or values.shape != (pattern.entries,):
        raise ValueError(
            f"there must be one real value for each of its {pattern.entries} indices, got "
            f"{tuple(values.shape)} values of {values.dtype}"
        )
    with functorch.outside_transforms(), torch.inference_mode(False):
        return values.detach().to(pattern.device, copy=True).contiguous()
