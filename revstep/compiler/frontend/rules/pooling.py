"""The rules of pooling over small windows, which is written out with a slice for each tap."""

import functools
import itertools
import math

from revstep.compiler.frontend.rules.rule import Field, Result, Rule, integer, integers
from revstep.compiler.ir import index_map
from revstep.compiler.ir.index_map import IndexMap
from revstep.compiler.ir.leaves import in_bounds
from revstep.compiler.ir.movement import reindex, sum_of
from revstep.compiler.ir.node import TRUE, Node, apply
from revstep.compiler.ir.pointwise import cast, where
from revstep.core.errors import Unsupported

_MOST_TAPS = 64


def _taps(
    rank: int,
    result: Result,
    input: Field,
    kernel_size: object,
    stride: object,
    padding: object,
    dilation: object = 1,
) -> list[IndexMap | None]:
    """For each position in the window, in row-major order, the map that reads it."""
    kernel = integers(kernel_size, rank)
    if math.prod(kernel) > _MOST_TAPS:
        raise Unsupported(
            f"its window has more than {_MOST_TAPS} cells", "reshape, and reduce along the new axes"
        )
    axes = range(len(input.shape) - rank, len(input.shape))
    steps = dict(zip(axes, integers(stride, rank) if stride else kernel, strict=True))
    before, gaps = integers(padding, rank), integers(dilation, rank)
    maps = []
    for tap in itertools.product(*map(range, kernel)):
        ranges = {
            axis: (tap[i] * gaps[i] - before[i], result.shape[axis]) for i, axis in enumerate(axes)
        }
        maps.append(index_map.window(input.shape, ranges, steps))
    return maps


def _average_pool(
    rank: int,
    result: Result,
    input: Field,
    kernel_size: object,
    stride: object = None,
    padding: object = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: object = None,
) -> Node:
    if ceil_mode:
        raise Unsupported("it has ceil_mode", "pad its input to a whole number of windows")
    taps = _taps(rank, result, input, kernel_size, stride, padding)
    total = sum_of(reindex(input.node, tap) for tap in taps)
    if divisor_override is not None:
        return total / integer(divisor_override)
    if count_include_pad or not any(integers(padding)):
        return total / len(taps)
    return total / sum_of(cast(in_bounds(tap), result.dtype) for tap in taps)


def _max_pool(
    rank: int,
    result: Result,
    input: Field,
    kernel_size: object,
    stride: object = None,
    padding: object = 0,
    dilation: object = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Node:
    """As in PyTorch, the first of tied cells takes the cotangent, but the last of several NaNs."""
    first, *others = _taps(rank, result, input, kernel_size, stride, padding, dilation)
    has_value = in_bounds(first)
    largest = where(has_value, reindex(input.node, first), -math.inf)
    for tap in others:
        value = reindex(input.node, tap)
        wins = (value > largest) | apply("ne", value, value)
        if has_value is not TRUE:
            wins |= apply("not", has_value)
            has_value |= in_bounds(tap)
        if in_bounds(tap) is not TRUE:
            wins &= in_bounds(tap)
        largest = where(wins, value, largest)
    return largest


RULES = [
    Rule(functools.partial(build, rank), (f"{kind}_pool{rank}d",))
    for kind, build in (("avg", _average_pool), ("max", _max_pool))
    for rank in (1, 2, 3)
]
