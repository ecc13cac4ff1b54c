"""The rows of pointwise maxima, minima and clamps, whose derivatives differ at ties."""

from collections.abc import Sequence

import torch
from torch import Tensor

from revstep.compiler.ir.node import (
    Node,
)
from revstep.compiler.ir.pointwise import equal, where
from revstep.compiler.ir.rows import (
    BINARY,
    BINARY_ON_NUMBERS,
    TERNARY,
    UNARY_ON_NUMBERS,
    define_row,
    helper,
)


def _share(g: Node, loses: Node, tied: Node) -> Node:
    """An operand's share of the cotangent of a maximum or a minimum."""
    return where(loses, 0, where(tied, g * 0.5, g))


def _maximum_derivative(g: Node, r: Node, a: Node, b: Node) -> Sequence[Node]:
    return _share(g, a < b, equal(a, b)), _share(g, a > b, equal(a, b))


def _clamp_derivative(g: Node, r: Node, a: Node, low: Node, high: Node) -> Sequence[Node]:
    inside = (a >= low) & (a <= high)
    below = (a < low) & (low < high)
    above = (a > high) | (high < low)
    return where(inside, g, 0), where(below, g, 0), where(above, g, 0)


def _split_clamp_derivative(g: Node, r: Node, a: Node, low: Node, high: Node) -> Sequence[Node]:
    at_low = equal(a, low) & (low < high)
    at_high = equal(a, high) & (low < high)
    below = (a < low) & (low <= high)
    above = ((a > high) & (low <= high)) | (high < low)
    return (
        _share(g, (a < low) | (a > high), at_low | at_high),
        where(below, g, where(at_low, g * 0.5, 0)),
        where(above, g, where(at_high, g * 0.5, 0)),
    )


def _clamp_min(a: Tensor, low: Tensor) -> Tensor:
    return torch.where((a >= low) | a.isnan(), a, low)


def _clamp_max(a: Tensor, high: Tensor) -> Tensor:
    return torch.where((a <= high) | a.isnan(), a, high)


_MAXIMUM = helper("maximum", 2, any_dtype=True) | {"cost": 3}
_MINIMUM = helper("minimum", 2, any_dtype=True) | {"cost": 3}
_CLAMP = helper("clamp", 3) | {"cost": 6}

define_row(
    "relu",
    UNARY_ON_NUMBERS,
    torch.relu,
    lambda g, r, a: [where(r <= 0, 0, g)],
    **helper("relu", 1, any_dtype=True),
    cost=2,
    routes_cotangent=True,
)
define_row(
    "maximum",
    BINARY_ON_NUMBERS,
    torch.maximum,
    _maximum_derivative,
    **_MAXIMUM,
    calls=("maximum",),
    routes_cotangent=True,
)
define_row(
    "minimum",
    BINARY_ON_NUMBERS,
    torch.minimum,
    lambda g, r, a, b: _maximum_derivative(g, r, b, a),
    **_MINIMUM,
    calls=("minimum",),
    routes_cotangent=True,
)

# Releases of PyTorch differ in what a clamped value gets where it equals a bound. These give it
# all of the cotangent,
define_row(
    "clamp_min",
    BINARY,
    _clamp_min,
    lambda g, r, a, low: (where(a >= low, g, 0), where(a < low, g, 0)),
    **_MAXIMUM,
)
define_row(
    "clamp_max",
    BINARY,
    _clamp_max,
    lambda g, r, a, high: (where(a <= high, g, 0), where(a > high, g, 0)),
    **_MINIMUM,
)
define_row(
    "clamp",
    TERNARY,
    lambda a, low, high: _clamp_max(_clamp_min(a, low), high),
    _clamp_derivative,
    **_CLAMP,
    routes_cotangent=True,
)
# these, whose bounds are numbers, give it none,
define_row(
    "clamp_min_exclusive",
    BINARY,
    lambda a, low: torch.where((a > low) | a.isnan(), a, low.detach()),
    lambda g, r, a, low: (where(a > low, g, 0), None),
    **_MAXIMUM,
)
define_row(
    "clamp_max_exclusive",
    BINARY,
    lambda a, high: torch.where((a < high) | a.isnan(), a, high.detach()),
    lambda g, r, a, high: (where(a < high, g, 0), None),
    **_MINIMUM,
)
# and this gives it half, as `maximum` and `minimum` do.
define_row(
    "clamp_split_ties",
    TERNARY,
    lambda a, low, high: a.maximum(low).minimum(high),
    _split_clamp_derivative,
    **_CLAMP,
)
