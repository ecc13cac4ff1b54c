"""The rules of the common losses, and of variances."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F

from revstep.compiler.frontend.rules.rule import Field, Result, Rule
from revstep.compiler.ir import movement
from revstep.compiler.ir.index_map import resized
from revstep.compiler.ir.node import Node, apply
from revstep.compiler.ir.pointwise import where
from revstep.core.errors import Unsupported


def _loss(
    penalty: Callable[[Node, Node], Node],
    result: Result,
    input: Field,
    target: Field,
    *,
    reduction: str = "mean",
    beta: object = None,
    delta: object = 1.0,
    **options: object,
) -> Node:
    """`penalty` takes the differences, and the size past which a robust loss is linear."""
    if given := [name for name, value in options.items() if value is not None]:
        raise Unsupported(f"it has the options {', '.join(given)}", "write out the loss")
    if input.shape != target.shape:
        raise Unsupported("its input and target differ in shape", "expand one to the other's")
    knee = Result(input.shape, result.dtype).broadcast(delta if beta is None else beta)
    penalties = penalty(input.node - target.node, apply("detach", knee))
    if reduction == "none":
        return penalties
    total = movement.reduce_sum(penalties, input.shape, range(len(input.shape)))
    return total if reduction == "sum" else total / math.prod(input.shape)


def _smooth_l1(difference: Node, knee: Node) -> Node:
    size = apply("abs", difference)
    is_linear = size >= knee
    parabola = apply("square", where(is_linear, 0, difference)) * 0.5 / knee
    return where(is_linear, size - knee * 0.5, parabola)


def _var(
    result: Result,
    input: Field,
    dim: object = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: object = None,
) -> Node:
    """From the deviations, so that a large mean costs no digits."""
    if isinstance(dim, bool):  # as in `u.var(False)`
        return _var(result, input, None, dim, correction=correction)
    if correction is None:
        correction = int(unbiased)
    count = math.prod(input.shape) // math.prod(result.shape)
    if not isinstance(correction, int | float) or correction >= count:
        raise Unsupported("its correction is not a fixed number below the count of its values")
    axes = input.reduced_axes(dim)
    mean = movement.reduce_sum(input.node, input.shape, axes) / count
    whole = Result(input.shape, result.dtype)
    deviations = input.node - whole.broadcast(Field(mean, resized(input.shape, axes, 1)))
    squares = apply("square", deviations)
    return movement.reduce_sum(squares, input.shape, axes) / (count - correction)


@functools.wraps(_var, assigned=())  # for its signature
def _std(*args: Any, **kwargs: Any) -> Node:
    """As in PyTorch, its derivative is zero where it is."""
    return apply("norm_sqrt", _var(*args, **kwargs))


_PENALTIES: dict[Callable[..., object], Callable[[Node, Node], Node]] = {
    F.mse_loss: lambda difference, knee: apply("square", difference),
    F.l1_loss: lambda difference, knee: apply("abs", difference),
    F.smooth_l1_loss: _smooth_l1,
    F.huber_loss: lambda difference, knee: _smooth_l1(difference, knee) * knee,
}

RULES = [
    *(
        Rule(functools.partial(_loss, penalty), functions=(function,), may_alias=False)
        for function, penalty in _PENALTIES.items()
    ),
    Rule(_var, ("var",), may_alias=False),
    Rule(_std, ("std",), may_alias=False),
]
