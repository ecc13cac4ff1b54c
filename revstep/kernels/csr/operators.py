"""The gathers as `torch.library` operators, for `torch.compile` and other tracers.

They take a pattern's arrays. Those of a `CSR` lead back to its prepared pattern, and any others are
checked afresh. The derivatives are those of `function`.

Both operators take two operands, then `offsets` and `indices`, then the fields of `_Options`.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from revstep.core import functorch
from revstep.core.backends import Backend
from revstep.kernels.csr import function
from revstep.kernels.csr.checks import checked_pattern, checked_weights
from revstep.kernels.csr.pattern import Pattern
from revstep.runtime import library

# The pattern of each living CSR. It is no cache: a missing entry would change a call's meaning.
_registered: weakref.WeakValueDictionary[Hashable, Pattern] = weakref.WeakValueDictionary()

# The gradients of `offsets`, `indices` and the options.
_NO_GRADIENTS = (None,) * 6


class _Options(NamedTuple):
    size: int
    signed: bool
    transposed: bool
    backend: str

    def transpose(self) -> "_Options":
        return self._replace(transposed=not self.transposed)


def register(pattern: Pattern) -> Pattern:
    """Let the operators find `pattern` from its arrays for as long as it lives, and return it."""
    _registered[_identity(pattern.offsets, pattern.indices, pattern.size)] = pattern
    return pattern


def _identity(offsets: Tensor, indices: Tensor, size: int) -> Hashable:
    def memory(array: Tensor) -> Hashable:
        return array.device, array.data_ptr(), array.dtype, array.shape, array.stride()

    return memory(offsets), memory(indices), size


def _matrix(
    offsets: Tensor, indices: Tensor, options: _Options, device: torch.device
) -> tuple[function.Matrix, Tensor | None]:
    """The matrix of these arrays, and the signs that the caller's weights still need."""
    pattern = _registered.get(_identity(offsets, indices, options.size))
    signs = None
    if pattern is None:
        pattern = checked_pattern(
            offsets, indices, options.size, signed=options.signed, reused=False
        ).to(device)
        signs = pattern.values
    return function.Matrix(pattern, cast(Backend, options.backend), options.transposed), signs


def _gather(
    x: Tensor, weights: Tensor | None, offsets: Tensor, indices: Tensor, *options: Any
) -> Tensor:
    matrix, signs = _matrix(offsets, indices, _Options(*options), x.device)
    weights = checked_weights(x, weights, matrix.applied_pattern())
    if weights is not None and signs is not None:
        weights = weights * signs
    return function.Gather.forward(x, weights, matrix).contiguous()


def _products(g: Tensor, x: Tensor, offsets: Tensor, indices: Tensor, *options: Any) -> Tensor:
    matrix, signs = _matrix(offsets, indices, _Options(*options), x.device)
    sums = function.Products.forward(g, x, matrix)
    return sums if signs is None else sums * signs


def _fake_gather(
    x: Tensor, weights: Tensor | None, offsets: Tensor, indices: Tensor, *options: Any
) -> Tensor:
    size, _, transposed, _ = options
    rows = size if transposed else offsets.shape[0] - 1
    return x.new_empty((*x.shape[:-1], rows))


def _fake_products(g: Tensor, x: Tensor, offsets: Tensor, indices: Tensor, *options: Any) -> Tensor:
    return x.new_empty(indices.shape)


def _forward(ctx: Any, redispatch: Callable[..., Tensor], *args: Any) -> Tensor:
    ctx.save_for_backward(*args[:4])
    ctx.save_for_forward(*args[:4])
    ctx.set_materialize_grads(False)
    ctx.options = _Options(*args[4:])
    return redispatch(*args)


def _jvp(operator: Any, ctx: Any, tangents: Sequence[Tensor | None]) -> Tensor:
    with functorch.jvp_rule(ctx.saved_tensors) as (first, second, offsets, indices):
        return function.product_rule(
            lambda a, b: operator(a, b, offsets, indices, *ctx.options), (first, second), tangents
        )


class _Gather(library.LevelFunction):
    forward = staticmethod(_forward)

    @staticmethod
    def backward(ctx: Any, g: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weights, offsets, indices = ctx.saved_tensors
        x_grad = weights_grad = None
        if g is not None and ctx.needs_input_grad[1]:
            x_grad = gather(g, weights, offsets, indices, *ctx.options.transpose())
        if g is not None and ctx.needs_input_grad[2]:
            weights_grad = products(g, x, offsets, indices, *ctx.options)
        return None, x_grad, weights_grad, *_NO_GRADIENTS

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        return _jvp(gather, ctx, tangents[1:3])


class _Products(library.LevelFunction):
    forward = staticmethod(_forward)

    @staticmethod
    def backward(ctx: Any, weights: Tensor | None) -> tuple[Tensor | None, ...]:
        g, x, offsets, indices = ctx.saved_tensors
        g_grad = x_grad = None
        if weights is not None and ctx.needs_input_grad[1]:
            g_grad = gather(x, weights, offsets, indices, *ctx.options)
        if weights is not None and ctx.needs_input_grad[2]:
            x_grad = gather(g, weights, offsets, indices, *ctx.options.transpose())
        return None, g_grad, x_grad, *_NO_GRADIENTS

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        return _jvp(products, ctx, tangents[1:3])


def _one_by_one(operator: Any, size: int, axes: Any, args: tuple[Any, ...]) -> tuple[Tensor, int]:
    """A batching rule that calls `operator` on each of a batch's `size` entries."""
    if axes[2] is not None or axes[3] is not None:
        raise NotImplementedError("vmap cannot map over offsets or indices; map over x and weights")
    pairs = list(zip(args, axes, strict=True))
    results = []
    for i in range(size):
        entry = [arg if axis is None else arg.select(axis, i) for arg, axis in pairs]
        results.append(operator(*entry))
    return torch.stack(results), 0


def _batched_gather(info: Any, axes: Any, *args: Any) -> tuple[Tensor, int]:
    if all(axis is None for axis in axes[1:]):
        return gather(args[0].movedim(axes[0], 0), *args[1:]), 0
    return _one_by_one(gather, info.batch_size, axes, args)


def _batched_products(info: Any, axes: Any, *args: Any) -> tuple[Tensor, int]:
    return _one_by_one(products, info.batch_size, axes, args)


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
    vmap=_batched_products,
)
