"""The rows of rounding and of remainders."""

import torch

from revstep.compiler.ir.node import (
    Node,
    apply,
    constant,
)
from revstep.compiler.ir.pointwise import equal, where
from revstep.compiler.ir.rows import BINARY, UNARY, define_row, helper


def floor_quotient(a: Node, b: Node) -> Node:
    """Python's a // b, which is exact where floor(a / b) is not. It has no derivative."""
    a, b = apply("detach", a), apply("detach", b)
    rest = apply("fmod", a, b)
    quotient = (a - rest) / b
    quotient = where(apply("ne", rest, 0) & apply("xor", rest < 0, b < 0), quotient - 1, quotient)
    whole = apply("floor", quotient)
    nearest = where(quotient - whole > 0.5, whole + 1, whole)
    return where(equal(b, 0), a / b, where(equal(quotient, 0), a / b * 0, nearest))


for _name, _in_c, _aliases in [
    ("floor", "floor", ()),
    ("ceil", "ceil", ()),
    ("trunc", "trunc", ("fix",)),
    ("round", "rint", ()),
]:
    define_row(
        _name,
        UNARY,
        getattr(torch, _name),
        lambda g, r, a: [constant(0, a.dtype)],
        c=f"vec_{_in_c}({{}})",
        triton=f"library.{_in_c}({{}})",
        calls=(_name, *_aliases),
        routes_cotangent=True,
        keeps_zero=True,
    )
define_row(
    "fmod",
    BINARY,
    torch.fmod,
    lambda g, r, a, b: (g, -(g * apply("trunc", apply("detach", a / b)))),
    c="vec_fmod({}, {})",
    triton="library.fmod({}, {})",
    cost=16,
    calls=("fmod",),
)
define_row(
    "remainder",
    BINARY,
    torch.remainder,
    lambda g, r, a, b: (g, -(g * floor_quotient(a, b))),
    **helper("remainder", 2),
    cost=20,
    calls=("remainder", "mod"),
)
