"""The gathers as `torch.library` operators, for `torch.compile`.

They take a pattern's arrays. Those of a `CSR` lead back to its prepared pattern, and any others are
checked afresh.
"""

import weakref
from typing import Any, cast

import torch
from torch import Tensor

from revstep import _gather_function
from revstep._backends import Backend
from revstep.kernels.csr.checks import checked_pattern
from revstep.kernels.csr.pattern import Pattern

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
) -> tuple[_gather_function.Operator, Tensor | None]:
    """Also the signs that its entries still need."""
    pattern = _prepared.get(_key(offsets, indices, size))
    signs = None
    if pattern is None:
        pattern = checked_pattern(offsets, indices, size, signed, reused=False).to(like.device)
        signs = pattern.values
    return _gather_function.Operator(pattern, cast(Backend, backend), transposed), signs


@torch.library.custom_op("revstep::csr_gather", mutates_args=())
def gather(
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
    weights = _gather_function.checked_weights(x, weights, operator.turned())
    weights = weights if weights is None or signs is None else weights * signs
    return _gather_function.Gather.forward(x, weights, operator).contiguous()


@torch.library.custom_op("revstep::csr_products", mutates_args=())
def products(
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
    sums = _gather_function.Products.forward(g, x, operator)
    return sums if signs is None else sums * signs


@gather.register_fake
def _(x: Tensor, weights: Any, offsets: Tensor, indices: Tensor, size: int, *flags: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], size if flags[1] else offsets.shape[0] - 1))


@products.register_fake
def _(g: Tensor, x: Tensor, offsets: Tensor, indices: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(indices.shape)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    size, signed, transposed, backend = inputs[4:]
    ctx.same, ctx.turned = inputs[4:], (size, signed, not transposed, backend)


def _gather_backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
    x, weights, *arrays = ctx.saved_tensors
    return (
        gather(g, weights, *arrays, *ctx.turned) if ctx.needs_input_grad[0] else None,
        products(g, x, *arrays, *ctx.same) if ctx.needs_input_grad[1] else None,
        *[None] * 6,
    )


def _products_backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
    g, x, *arrays = ctx.saved_tensors
    by_g, by_x = gather(x, weights, *arrays, *ctx.same), gather(g, weights, *arrays, *ctx.turned)
    return by_g, by_x, *[None] * 6


gather.register_autograd(_gather_backward, setup_context=_setup)
products.register_autograd(_products_backward, setup_context=_setup)
