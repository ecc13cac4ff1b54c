"""Defines the row of a pointwise operation: types, meaning, derivative, spellings and cost.

In a derivative, `g` is the result's cotangent, `r` the result, and `a`, `b` and `c` the operands.
Each follows PyTorch's own formula, so that ties, kinks and NaNs come out the same.

The C spellings use kernels/include/vector_math.h. In the Triton ones, `m` is the module
kernels/triton/math.py and `library` is the device's mathematical library.
"""

from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.node import (
    Node,
    Pointwise,
    Type,
    define,
    require,
)

_Derivative: TypeAlias = Callable[..., Sequence[Node | None]]

_DTYPES = [dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)]
FLOATS = frozenset(dtype for dtype in _DTYPES if dtype.is_floating_point)
INTEGERS = frozenset(
    dtype for dtype in _DTYPES if str(dtype).startswith(("torch.int", "torch.uint"))
)
NUMBERS = FLOATS | INTEGERS


class Signature(NamedTuple):
    """Operands that are `conditions` booleans, then `values` of one dtype from among `dtypes`.

    The result has that dtype too, unless it is `boolean`.
    """

    conditions: int
    values: int
    dtypes: frozenset[torch.dtype] = FLOATS
    boolean: bool = False

    def infer(self, target: torch.dtype | None, *operands: Type) -> Type:
        """The result's type. A cast's attribute is its `target`."""
        require(len(operands) == self.conditions + self.values, "wrong count of operands")
        conditions, values = operands[: self.conditions], operands[self.conditions :]
        require(all(c.dtype == torch.bool for c in conditions), "a condition must be boolean")
        dtypes = {value.dtype for value in values}
        require(len(dtypes) <= 1, "the operands must have one dtype")
        require(dtypes <= self.dtypes, "it is not defined for this dtype")
        shapes = {operand.shape for operand in operands} - {None}
        require(len(shapes) <= 1, "the operands must have one shape, or be uniform")
        dtype = torch.bool if self.boolean else target or values[0].dtype
        return Type(dtype, shapes.pop() if shapes else None)


UNARY = Signature(0, 1)
BINARY = Signature(0, 2)
TERNARY = Signature(0, 3)
UNARY_ON_NUMBERS = Signature(0, 1, NUMBERS)
BINARY_ON_NUMBERS = Signature(0, 2, NUMBERS)
CHOICE = Signature(1, 2, NUMBERS)


def define_row(
    name: str,
    signature: Signature,
    meaning: Callable[..., Tensor],
    derivative: _Derivative | None = None,
    **fields: Any,
) -> None:
    """Define an operation whose `meaning` is a PyTorch function. `Pointwise` lists the fields."""

    def evaluate(target: torch.dtype | None, _: Environment, *operands: Tensor) -> Tensor:
        result = meaning(*operands)
        return result if target is None else result.to(target)

    operation = Pointwise(
        name=name,
        attributes=fields.pop("attributes", NoneType),
        infer=signature.infer,
        evaluate=evaluate,
        conditions=signature.conditions,
        arity=signature.conditions + signature.values,
        dtypes=signature.dtypes,
        derivative=derivative,
        **fields,
    )
    define(operation)


def infix(symbol: str) -> dict[str, Any]:
    """The spellings of an operator that C's vectors and Triton both have."""
    return {"c": f"{{}} {symbol} {{}}", "triton": f"{{}} {symbol} {{}}", "any_dtype": True}


def helper(name: str, arity: int, any_dtype: bool = False) -> dict[str, Any]:
    """The spellings of a function that vector_math.h and triton/math.py both define.

    For `any_dtype`, dtypes.h defines it too.
    """
    operands = ", ".join(["{}"] * arity)
    c = f"vec_{name}{{t}}({operands})"
    return {"c": c, "triton": f"m.{name}({operands})", "any_dtype": any_dtype}


def library_function(name: str, arity: int = 1, lanewise: bool = False) -> dict[str, Any]:
    """The spellings and cost of a function of <math.h>, which the device's library has too.

    It must be `lanewise` unless glibc's libmvec has a vector form of it.
    """
    operands = ", ".join(["{}"] * arity)
    macro = "UNARY" if arity == 1 else "BINARY"
    return {
        "c": f"vec_{name}({operands})",
        "c_declaration": f"LANEWISE_{macro}({name})" if lanewise else f"{macro}({name})",
        "triton": f"library.{name}({operands})",
        "cost": 30,
    }
