"""How generated C spells each dtype.

The schedule's own dtype is `real`, with the vector type `vec`. Any other has the types and helpers
of kernels/include/dtypes.h, whose names end in a suffix.
"""

from typing import NamedTuple

import torch

from revstep.compiler.ir.arrays import Array, Kind


class CType(NamedTuple):
    """A dtype's element type, the suffix of its helpers, and the macro call that defines those."""

    element: str
    suffix: str
    definition: str


_REAL = CType("real", "", "")
_OTHERS = {
    torch.float32: CType("float", "_f32", "DEFINE_FLOAT(_f32, float, int32_t)"),
    torch.float64: CType("double", "_f64", "DEFINE_FLOAT(_f64, double, int64_t)"),
    torch.int32: CType("int32_t", "_i32", "DEFINE_INTEGER(_i32, int32_t, uint32_t, int32_t)"),
    torch.int64: CType("int64_t", "_i64", "DEFINE_INTEGER(_i64, int64_t, uint64_t, int64_t)"),
    torch.uint8: CType("uint8_t", "_u8", "DEFINE_INTEGER(_u8, uint8_t, uint8_t, int8_t)"),
}


def c_type(dtype: torch.dtype, real: torch.dtype) -> CType:
    """The spelling of a dtype in a schedule of the dtype `real`. Masks need no suffix."""
    return _REAL if dtype in (real, torch.bool) else _OTHERS[dtype]


def pointer_type(array: Array, real: torch.dtype) -> str:
    """The type of a pointer to an array."""
    if array.kind is Kind.TABLE:
        return "const int32_t *"
    return f"{c_type(array.dtype, real).element} *"
