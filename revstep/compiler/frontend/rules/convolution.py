"""The rule of small convolutions, which are written out as stencils."""

import functools
import itertools
import math

from revstep.compiler.frontend.rules.movement import concatenate
from revstep.compiler.frontend.rules.rule import Field, Result, Rule, integer, integers
from revstep.compiler.ir.index_map import resized
from revstep.compiler.ir.movement import sum_of
from revstep.compiler.ir.node import Node
from revstep.core.errors import Unsupported

# Beyond these, PyTorch's own convolution is the faster.
_MOST_CHANNELS = 8
_MOST_WEIGHTS = 160


def _convolution(
    rank: int,
    result: Result,
    input: Field,
    weight: Field,
    bias: Field | None = None,
    stride: object = 1,
    padding: object = 0,
    dilation: object = 1,
    groups: object = 1,
) -> Node:
    channel_axis = len(result.shape) - rank - 1
    outputs, inputs_per_group, *kernel = weight.shape
    outputs_per_group = outputs // integer(groups)
    channels = max(outputs, input.shape[channel_axis])
    if channels > _MOST_CHANNELS or math.prod(weight.shape) > _MOST_WEIGHTS:
        raise Unsupported(f"it has more than {_MOST_CHANNELS} channels or {_MOST_WEIGHTS} weights")
    if set(integers(stride)) != {1}:
        raise Unsupported("its stride is not 1", "leave that out, and slice the result with a step")
    gaps = integers(dilation, rank)
    before = _padding_before(padding, kernel, gaps)
    one_channel = Result(resized(result.shape, [channel_axis], 1), result.dtype)

    def element(field: Field, *index: int) -> Node:
        single = field.window({axis: (i, 1) for axis, i in enumerate(index)})
        return one_channel.broadcast(Field(single, ()))

    def term(output: int, source: int, *tap: int) -> Node:
        ranges = {channel_axis: (output // outputs_per_group * inputs_per_group + source, 1)}
        for spatial, position in enumerate(tap):
            axis = channel_axis + 1 + spatial
            ranges[axis] = (position * gaps[spatial] - before[spatial], result.shape[axis])
        return element(weight, output, source, *tap) * input.window(ranges)

    planes = []
    for output in range(outputs):
        taps = itertools.product(*map(range, weight.shape[1:]))
        total = sum_of(term(output, *tap) for tap in taps)
        if bias is not None:
            total += element(bias, output)
        planes.append(Field(total, one_channel.shape))
    return concatenate(planes, channel_axis)


def _padding_before(padding: object, kernel: list[int], gaps: list[int]) -> list[int]:
    """How many zeros come before the input, along each spatial axis."""
    if padding == "same":
        return [gap * (size - 1) // 2 for gap, size in zip(gaps, kernel, strict=True)]
    return integers(0 if padding == "valid" else padding, len(kernel))


RULES = [
    Rule(functools.partial(_convolution, rank), (f"conv{rank}d",), may_alias=False)
    for rank in (1, 2, 3)
]
