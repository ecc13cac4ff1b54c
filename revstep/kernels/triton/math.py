"""Elementary functions for generated Triton, at full precision and with PyTorch's NaNs.

Triton's own are approximate in float32, so these come from the device's library. The interpreter
lacks that library, and there PyTorch stands in for it.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor
from triton.language.extra import libdevice


class _InterpretedLibrary:
    """Has each function that PyTorch has under the same name, and `rint`."""

    def __getattr__(self, name: str) -> Callable[..., tensor]:
        from triton.runtime.interpreter import TensorHandle

        in_pytorch = getattr(torch, "round" if name == "rint" else name)

        def function(*args: tensor) -> tensor:
            data = in_pytorch(*(torch.tensor(arg.handle.data) for arg in args)).numpy()
            return tl.tensor(TensorHandle(data, args[0].handle.dtype), args[0].type)

        return function


# The module itself, when compiling, since Triton swaps it for each target's own.
library = _InterpretedLibrary() if triton.knobs.runtime.interpret else libdevice


@triton.jit
def divide(a: tensor, b: tensor) -> tensor:
    """a / b, correctly rounded."""
    return a / b if a.dtype == tl.float64 else tl.div_rn(a, b)


@triton.jit
def reciprocal(a: tensor) -> tensor:
    """1 / a, correctly rounded."""
    return divide(tl.zeros_like(a) + 1, a)


@triton.jit
def sqrt(a: tensor) -> tensor:
    """The square root, correctly rounded."""
    return tl.sqrt(a) if a.dtype == tl.float64 else tl.sqrt_rn(a)


@triton.jit
def disjoint_add(a: tensor, b: tensor) -> tensor:
    """The sum of values of which one is +0. As a bitwise or, it keeps the other's −0."""
    BITS: constexpr = tl.int64 if a.dtype.primitive_bitwidth == 64 else tl.int32
    return (a.to(BITS, bitcast=True) | b.to(BITS, bitcast=True)).to(a.dtype, bitcast=True)


@triton.jit
def integer_floor_div(a: tensor, b: tensor) -> tensor:
    """a // b, rounded down as in Python. A divisor below 1 counts as 1."""
    divisor = tl.where(b < 1, 1, b)
    quotient = a // divisor
    return tl.where(quotient * divisor > a, quotient - 1, quotient)


@triton.jit
def relu(a: tensor) -> tensor:
    """max(a, 0), or NaN for NaN."""
    return tl.where(a < 0, 0, a)


@triton.jit
def maximum(a: tensor, b: tensor) -> tensor:
    """The larger, or NaN if either is."""
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def minimum(a: tensor, b: tensor) -> tensor:
    """The smaller, or NaN if either is."""
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def clamp(a: tensor, low: tensor, high: tensor) -> tensor:
    """As torch.clamp, so `high` where the bounds cross."""
    return minimum(maximum(a, low), high)


@triton.jit
def sigmoid(a: tensor) -> tensor:
    """The logistic function."""
    return reciprocal(1 + library.exp(-a))


@triton.jit
def remainder(a: tensor, b: tensor) -> tensor:
    """Python's a % b, which has the sign of b."""
    rest = library.fmod(a, b)
    return tl.where((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)
