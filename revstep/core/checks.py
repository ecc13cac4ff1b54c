"""Checks of the public calls' arguments. Each error names the argument and the cure."""

import numbers
import operator
from typing import SupportsIndex

import torch
from torch import Tensor

from revstep.core import stand_ins, tracing

# The dtypes that kernels compute in.
FLOATS = (torch.float32, torch.float64)
FLOATS_AND_COMPLEX = (*FLOATS, torch.complex64, torch.complex128)

# Triton kernels take the step as a 32-bit argument.
MAX_STEPS = 2**31 - 1


def dense_tensor(name: str, value: object) -> Tensor:
    """`value`, if it is a strided tensor whose memory kernels can read, or a tracer's fake one."""
    if not isinstance(value, Tensor):
        refuse_proxy(name, value)
        raise TypeError(
            f"{name} must be a torch.Tensor, got {type(value).__name__}; "
            f"convert it with torch.as_tensor({name})"
        )
    tracing.refuse_transformed_jit_trace(name, value)
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor; convert it, as with {name}.to_dense()")
    if value.is_meta:
        raise ValueError(f"{name} is on the meta device and holds no values; use a CPU or GPU")
    overrides_dispatch = type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if overrides_dispatch and not (tracing.is_fake(value) or stand_ins.is_stand_in(value)):
        raise TypeError(
            f"{name} is a {type(value).__name__}, whose memory the kernels cannot read; "
            "pass a plain tensor"
        )
    return value


def refuse_proxy(name: str, value: object) -> None:
    """Raise if `value` is a symbol of `torch.fx.symbolic_trace`."""
    if isinstance(value, torch.fx.Proxy):
        raise TypeError(
            f"{name} is a Proxy of torch.fx.symbolic_trace, which has no shape for revstep to "
            "read; register the calling function with torch.fx.wrap, or use torch.export"
        )


def float_tensor(name: str, value: object) -> Tensor:
    """`value`, if it is a `dense_tensor` of float32 or float64."""
    tensor = dense_tensor(name, value)
    if tensor.dtype not in FLOATS:
        raise TypeError(
            f"{name} must be float32 or float64, got {tensor.dtype}; "
            f"convert it with {name}.float() or {name}.double()"
        )
    return tensor


def real_number(name: str, value: object) -> float:
    """`value` as a float, if it is a number. A tensor is refused, as it would get no gradient."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(
            f"{name} must be a Python number, got {type(value).__name__}; pass float({name}), "
            "which gets no gradient"
        )
    return float(value)


def operand(name: str, value: object, like_name: str, like: Tensor) -> Tensor:
    """Return a number or tensor in `like`'s dtype and device.

    As in PyTorch's own arithmetic, numbers and 0-d tensors adapt. Other tensors must match.
    """
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return torch.full((), float(value), dtype=like.dtype, device=like.device)
    tensor = dense_tensor(name, value)
    is_scalar = tensor.ndim == 0 and not tensor.is_complex() and tensor.dtype != torch.bool
    if tensor.dtype != like.dtype and not is_scalar:
        raise TypeError(
            f"{name} is {tensor.dtype} but {like_name} is {like.dtype}; "
            f"convert it with {name}.to({like_name}.dtype)"
        )
    if tensor.device != like.device and not (is_scalar and tensor.is_cpu):
        raise ValueError(
            f"{name} is on {tensor.device} but {like_name} is on {like.device}; "
            f"move it with {name}.to({like_name}.device)"
        )
    return tensor.to(like.device, like.dtype)


def integer(name: str, value: SupportsIndex, *, least: int = 0, most: int = 2**63 - 1) -> int:
    """`value` as an int from `least` to `most`, inclusive. A bool or a float is refused."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}; pass round({name})") from None
    if not least <= number <= most:
        raise ValueError(f"{name} must be from {least} to {most}, got {number}")
    return number


def step_count(value: SupportsIndex) -> int:
    """The argument `steps` as an int that kernels can count to."""
    return integer("steps", value, most=MAX_STEPS)


def flag(name: str, value: object) -> bool:
    """`value`, if it is True or False and not merely truthy."""
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value
