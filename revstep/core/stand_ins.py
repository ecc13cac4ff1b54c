"""Tensors with no memory, on which a step over sharded fields is traced."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from revstep.core import torch_private
from revstep.core.specs import Spec


@functools.cache
def _fake_mode() -> AbstractContextManager[object]:
    return torch_private.new_fake_mode()


def empty(spec: Spec, strides: Sequence[int] | None = None) -> Tensor:
    """A stand-in, which is contiguous by default. Calls on it give other stand-ins."""
    shape, dtype, device = spec
    with torch_private.disable_torch_function(), _fake_mode():
        if strides is None:
            return torch.empty(shape, dtype=dtype, device=device)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def like(tensor: Tensor) -> Tensor:
    """A contiguous stand-in, which needs a gradient if `tensor` does."""
    with torch_private.disable_torch_function():
        return empty(Spec.of(tensor)).requires_grad_(tensor.requires_grad)


def is_stand_in(tensor: Tensor) -> bool:
    """Whether it is one of these, and not a real tensor or another's fake one."""
    mode = None if type(tensor) is Tensor else vars(tensor).get("fake_mode")
    return mode is not None and mode is _fake_mode()
