"""The dtype in which PyTorch computes a call, and whether kernels can do the same."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from revstep.compiler.ir.arrays import COMPUTE_DTYPES
from revstep.compiler.ir.rows import NUMBERS
from revstep.core.errors import Unsupported
from revstep.core.specs import Spec

# Up to this size every integer is a float32, so it compares alike in either float dtype.
_EXACT_IN_FLOAT32 = 2**23


class Operands(NamedTuple):
    """What decides a call's dtype.

    Attributes:
        tensors: Its tensors.
        floats: Its Python floats. None stands for one that is read at run time, or is complex.
        has_complex: Whether any of its tensors or numbers is complex.
    """

    tensors: Sequence[Spec]
    floats: Sequence[float | None]
    has_complex: bool


def compute_dtype(
    result: Spec, operands: Operands, working: torch.dtype, *, in_place: bool
) -> torch.dtype:
    """The dtype to convert a call's operands to. Raises Unsupported if kernels lack it.

    For complex values it is the dtype of their parts, which promote as real values do.
    """
    result = _of_parts(result)
    operands = operands._replace(tensors=list(map(_of_parts, operands.tensors)))
    hint = f"convert its operands to {working}"
    for spec in operands.tensors:
        if spec.dtype != torch.bool and spec.dtype not in NUMBERS:
            raise Unsupported(f"an operand is {spec.dtype}", hint)
    dtype = _compared_in(operands, working) if result.dtype == torch.bool else result.dtype
    if dtype not in COMPUTE_DTYPES:
        raise Unsupported(f"it computes in {dtype}", hint)
    for spec in operands.tensors:
        if spec.dtype == torch.uint64 and dtype != working:
            raise Unsupported("an operand is torch.uint64", hint)
        same_kind = spec.dtype.is_floating_point == dtype.is_floating_point
        if in_place and spec.shape and same_kind and spec.dtype.itemsize > dtype.itemsize:
            raise Unsupported(f"it computes in {spec.dtype}, and then narrows the result", hint)
    return dtype


def _of_parts(spec: Spec) -> Spec:
    return spec._replace(dtype=spec.dtype.to_real()) if spec.dtype.is_complex else spec


def _compared_in(operands: Operands, working: torch.dtype) -> torch.dtype:
    """PyTorch's promotion, for a call whose result does not show it. Booleans go as any number.

    Floats outrank integers. Within the highest rank, tensors with axes decide if there are any.
    """
    numbers = [spec for spec in operands.tensors if spec.dtype != torch.bool]
    if not numbers:
        return working
    highest = [spec for spec in numbers if spec.dtype.is_floating_point] or numbers
    deciding = [spec for spec in highest if spec.shape] or highest
    dtypes = {spec.dtype for spec in deciding}
    if not dtypes.issubset(COMPUTE_DTYPES):
        return dtypes.difference(COMPUTE_DTYPES).pop()
    dtype = functools.reduce(torch.promote_types, dtypes)
    if dtype.is_floating_point or not operands.floats:
        return dtype
    # Integers meet a Python float in the default dtype, which a trace does not record.
    if not all(map(_compares_alike, operands.floats)):
        raise Unsupported(
            "it compares integers with a float, in the default dtype",
            "compare them with an integer, or convert them first",
        )
    return working


def _compares_alike(value: float | None) -> bool:
    """Whether any integer compares with it in float32 as it does in float64."""
    if value is None or not abs(value) < _EXACT_IN_FLOAT32:
        return False
    return value == float(torch.tensor(value, dtype=torch.float32, device="cpu"))
