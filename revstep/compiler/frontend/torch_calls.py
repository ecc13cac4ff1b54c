"""Which PyTorch calls are fused, and the nodes that the pointwise ones stand for.

Builders take nodes under PyTorch's own argument names. A call that does not fit its builder's
signature is not fused.
"""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from revstep.compiler.frontend import algebra, primitives, structures
from revstep.compiler.ir.graph import Node, apply, where
from revstep.compiler.ir.operations import OPERATIONS, sign
from revstep.core import functorch, torch_private
from revstep.kernels.csr import function as _gather_function

Builder: TypeAlias = Callable[..., Node]


def _unary(op: str) -> Builder:
    return lambda input: apply(op, input)


def _binary(op: str) -> Builder:
    return lambda input, other: apply(op, input, other)


def _scaled(op: str) -> Builder:
    return lambda input, other, *, alpha=None: apply(
        op, input, other * apply("detach", alpha) if alpha else other
    )


def _pow(input: Node, exponent: Node) -> Node:
    """PyTorch's own short cuts, which round differently from the general function."""
    match float(exponent.detail) if exponent.op == "constant" else None:
        case 1:
            return input
        case 2:
            return apply("square", input)
        case 3:
            return apply("square", input) * input
        case 4:
            return apply("square", apply("square", input))
        case 0.5:
            return apply("sqrt", input)
        case -0.5:
            return apply("inverse root", input)
        case -1:
            return 1 / input
        case -2:
            return apply("inverse square", input)
    return apply("pow", input, exponent)


@functools.cache
def _share_of_a_tie(fields: bool) -> float:
    """What this release of PyTorch passes to the input of `clamp` where it meets a bound."""
    with functorch.outside_transforms(), torch.inference_mode(False), torch.enable_grad():
        tie = torch.zeros((), device="cpu", requires_grad=True)
        return float(torch.autograd.grad(tie.clamp_min(tie.detach() if fields else 0), tie)[0])


def _clamp(input: Node, min: Node | None = None, max: Node | None = None, *, fields: bool) -> Node:
    """`fields` says whether the bounds are tensors."""
    share = _share_of_a_tie(fields)
    if share and min and max:
        return apply("clamp" if share == 1 else "shared clamp", input, min, max)
    names = {1: ("at least", "at most"), 0.5: ("maximum", "minimum"), 0: ("above", "below")}[share]
    for name, bound in zip(names, (min, max), strict=True):
        input = apply(name, input, bound) if bound else input
    return input


def _lerp(input: Node, end: Node, weight: Node) -> Node:
    """From the nearer end, as in PyTorch, so that both are met exactly."""
    gap = end - input
    return where(apply("abs", weight) < 0.5, input + weight * gap, end - gap * (1 - weight))


_PLAIN = "neg square detach abs sqrt exp exp2 expm1 log log2 log10 log1p erf sigmoid not"
_PAIRED = "mul div gt ge lt le eq ne and or xor maximum minimum atan2 hypot"

BUILDERS: dict[str, Builder] = {
    **{op: _unary(op) for op in _PLAIN.split()},
    **{op: _unary(op) for op in OPERATIONS if op.strip("ah") in ("sin", "cos", "tan")},
    **{op: _binary(op) for op in _PAIRED.split()},
    "add": _scaled("strict add"),
    "sub": _scaled("sub"),
    "rsub": lambda input, other: other - input,
    "rdiv": lambda input, other: 1 / input * other,
    "rpow": lambda input, other: _pow(other, input),
    "pow": _pow,
    "reciprocal": lambda input: 1 / input,
    "rsqrt": lambda input: 1 / apply("sqrt", input),
    "sign": lambda input: apply("flat", input, sign(input)),
    "relu": lambda input, inplace=None: apply("relu", input),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda input, max, fields: _clamp(input, None, max, fields=fields),
    "where": lambda condition, input, other: where(condition, input, other),
    "where method": lambda input, condition, other: where(condition, input, other),
    "masked_fill": lambda input, mask, value: where(mask, value, input),
    "isnan": lambda input: apply("ne", input, input),
    "isfinite": lambda input: apply("abs", input) < math.inf,
    "lerp": _lerp,
    "addcmul": lambda input, a, b, *, value=1.0: input + a * value * b,
    "addcdiv": lambda input, a, b, *, value=1.0: input + a * value / b,
}

STRUCTURAL = structures.BUILDERS | algebra.BUILDERS

_ALIASES = {
    "mul": "multiply",
    "div": "divide true_divide truediv",
    "rdiv": "rtruediv",
    "sub": "subtract",
    "neg": "negative",
    "abs": "absolute",
    "sign": "sgn",
    "clamp": "clip",
    "maximum": "max",
    "minimum": "min",
    "gt": "greater",
    "ge": "greater_equal",
    "lt": "less",
    "le": "less_equal",
    "ne": "not_equal",
    "not": "logical_not bitwise_not invert",
    **{op: f"logical_{op} bitwise_{op}" for op in ("and", "or", "xor")},
    **{op: f"arc{op[1:]}" for op in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")},
}
_ONLY = {
    "where method": "",
    **dict.fromkeys(("view", "assign", "take", "put", "csr", "linalg norm", "cross"), ""),
    "cat": "cat concat concatenate",
    "convert": "to type_as float double bool clone contiguous positive pos",
    "zeros": "zeros_like new_zeros empty_like new_empty zero",
    "ones": "ones_like new_ones",
    "full": "full_like new_full new_tensor",
}

_METHODS = "size dim numel __len__ is_floating_point is_complex"
_PROPERTIES = "shape ndim dtype device is_cuda is_cpu layout is_nested is_meta"
METADATA = frozenset(
    [getattr(Tensor, name) for name in _METHODS.split()]
    + [getattr(Tensor, name).__get__ for name in _PROPERTIES.split()]
)


@functools.cache
def names() -> dict[object, str]:
    """By the function that a mode is handed."""
    table: dict[object, str] = {}
    for name in (*BUILDERS, *STRUCTURAL):
        for stem in _ONLY.get(name, f"{name} {_ALIASES.get(name, '')}").split():
            forms = [stem, f"__{stem}__", f"{stem}_", f"__i{stem}__"]
            forms += [f"__r{stem}__"] if stem in ("add", "mul", "and", "or", "xor") else []
            for owner in (torch, Tensor, torch_private.TensorBase, torch.nn.functional):
                found = (vars(owner).get(form) for form in forms)
                table |= {function: name for function in found if callable(function)}
    table |= {
        getattr(primitives, name): name for name in ("view", "assign", "take", "put", "fill_where")
    }
    return table | {
        Tensor.where: "where method",
        torch.linalg.vector_norm: "norm",
        torch.linalg.norm: "linalg norm",
        torch.linalg.cross: "cross",
        primitives.full: "full",
        primitives.converted: "convert",
        _gather_function.csr: "csr",
    }
