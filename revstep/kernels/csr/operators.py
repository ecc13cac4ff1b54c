"""The gathers as `torch.library` operators, for `torch.compile` and other tracers.

They take a pattern's arrays. Those of a `CSR` lead back to its prepared pattern, and any others are
checked afresh. The derivatives are those of `_gather_function`.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from revstep.core import functorch
from revstep.core.backends import Backend
from revstep.kernels.csr import function
from revstep.kernels.csr.checks import checked_pattern
from revstep.kernels.csr.pattern import Pattern
from revstep.runtime import library

_prepared: weakref.WeakValueDictionary[object, Pattern] = weakref.WeakValueDictionary()


def _key(offsets: Tensor, indices: Tensor, size: int) -> object:
    return size, *(
        (t.device, t.data_ptr(), t.dtype, t.shape, t.stride()) for t in (offsets, indices)
    )


def remember(pattern: Pattern) -> Pattern:
    _prepared[_key(pattern.offsets, pattern.indices, pattern.size)] = pattern
    return pattern


def _operator(
    offsets: Tensor,
    indices: Tensor,
    size: int,
    signed: bool,
    transposed: bool,
    backend: str,
    like: Tensor,
) -> tuple[function.Operator, Tensor | None]:
    """Also the signs that its entries still need."""
    pattern = _prepared.get(_key(offsets, indices, size))
    signs = None
    if pattern is None:
        pattern = checked_pattern(offsets, indices, size, signed, reused=False).to(like.device)
        signs = pattern.values
    return function.Operator(pattern, cast(Backend, backend), transposed), signs


def _gather(
    x: Tensor,
    weights: Tensor | None,
    offsets: Tensor,
    indices: Tensor,
    size: int,
    signed: bool,
    transposed: bool,
    backend: str,
) -> Tensor:
    operator, signs = _operator(offsets, indices, size, signed, transposed, backend, x)
    weights = function.checked_weights(x, weights, operator.turned())
    weights = weights if weights is None or signs is None else weights * signs
    return function.Gather.forward(x, weights, operator).contiguous()


def _products(
    g: Tensor,
    x: Tensor,
    offsets: Tensor,
    indices: Tensor,
    size: int,
    signed: bool,
    transposed: bool,
    backend: str,
) -> Tensor:
    operator, signs = _operator(offsets, indices, size, signed, transposed, backend, x)
    sums = function.Products.forward(g, x, operator)
    return sums if signs is None else sums * signs


def _fake_gather(
    x: Tensor, weights: Any, offsets: Tensor, indices: Tensor, size: int, *flags: Any
) -> Tensor:
    transposed = flags[1]
    return x.new_empty((*x.shape[:-1], size if transposed else offsets.shape[0] - 1))


def _fake_products(g: Tensor, x: Tensor, offsets: Tensor, indices: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(indices.shape)


def _forward(ctx: Any, beneath: Callable[..., Tensor], *args: Any) -> Tensor:
    ctx.save_for_backward(*args[:4])
    ctx.save_for_forward(*args[:4])
    ctx.set_materialize_grads(False)
    size, signed, transposed, backend = args[4:]
    ctx.same, ctx.turned = args[4:], (size, signed, not transposed, backend)
    return beneath(*args)


def _product_rule(operator: Any, ctx: Any, a_slope: Any, b_slope: Any) -> Tensor:
    with functorch.jvp_rule(ctx.saved_tensors) as (a, b, *arrays):
        terms = []
        if a_slope is not None:
            terms.append(operator(a_slope, b, *arrays, *ctx.same))
        if b_slope is not None:
            terms.append(operator(a, b_slope, *arrays, *ctx.same))
        total: Tensor = functools.reduce(torch.add, terms)
        return total


class _Gather(library.LevelFunction):
    forward = staticmethod(_forward)

    @staticmethod
    def backward(ctx: Any, g: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weights, *arrays = ctx.saved_tensors
        by_x = by_weights = None
        if g is not None and ctx.needs_input_grad[1]:
            by_x = gather(g, weights, *arrays, *ctx.turned)
        if g is not None and ctx.needs_input_grad[2]:
            by_weights = products(g, x, *arrays, *ctx.same)
        return None, by_x, by_weights, *[None] * 6

    @staticmethod
    def jvp(ctx: Any, *slopes: Tensor | None) -> Tensor:
        return _product_rule(gather, ctx, *slopes[1:3])


class _Products(library.LevelFunction):
    forward = staticmethod(_forward)

    @staticmethod
    def backward(ctx: Any, weights: Tensor | None) -> tuple[Tensor | None, ...]:
        g, x, *arrays = ctx.saved_tensors
        by_g = by_x = None
        if weights is not None and ctx.needs_input_grad[1]:
            by_g = gather(x, weights, *arrays, *ctx.same)
        if weights is not None and ctx.needs_input_grad[2]:
            by_x = gather(g, weights, *arrays, *ctx.turned)
        return None, by_g, by_x, *[None] * 6

    @staticmethod
    def jvp(ctx: Any, *slopes: Tensor | None) -> Tensor:
        return _product_rule(products, ctx, *slopes[1:3])


def _one_by_one(operator: Any, size: int, axes: Any, args: tuple[Any, ...]) -> tuple[Tensor, int]:
    if axes[2] is not None or axes[3] is not None:
        raise NotImplementedError("vmap cannot map over offsets or indices; map over x and weights")
    pairs = list(zip(args, axes, strict=True))
    rows = [
        operator(*(arg if axis is None else arg.select(axis, i) for arg, axis in pairs))
        for i in range(size)
    ]
    return torch.stack(rows), 0


def _batched_gather(info: Any, axes: Any, *args: Any) -> tuple[Tensor, int]:
    if all(axis is None for axis in axes[1:]):
        return gather(args[0].movedim(axes[0], 0), *args[1:]), 0
    return _one_by_one(gather, info.batch_size, axes, args)


_ROWS = "Tensor offsets, Tensor indices, SymInt size, bool signed, bool transposed, str backend"

gather: Any = library.define(
    "revstep::csr_gather",
    f"(Tensor x, Tensor? weights, {_ROWS}) -> Tensor",
    kernel=_gather,
    fake=_fake_gather,
    autograd=_Gather.apply,
    vmap=_batched_gather,
)
products: Any = library.define(
    "revstep::csr_products",
    f"(Tensor g, Tensor x, {_ROWS}) -> Tensor",
    kernel=_products,
    fake=_fake_products,
    autograd=_Products.apply,
    vmap=lambda info, axes, *args: _one_by_one(products, info.batch_size, axes, args),
)
