"""The derivatives of a CSR gather. With row(j) the row of entry j, three bilinear maps

    gather(x, w)[b, i]   = Σ w[j]·x[b, indices[j]]           over j with row(j) = i
    gatherᵀ(g, w)[b, k]  = Σ w[j]·g[b, row(j)]               over j with indices[j] = k
    products(g, x)[j]    = Σ g[b, row(j)]·x[b, indices[j]]   over b

are the gradients of one trilinear form. So each one's derivatives are the other two, to any order.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from revstep.core import backends, checks, functorch, tracing
from revstep.core.backends import Backend, untraced
from revstep.core.host_memory import with_huge_pages
from revstep.core.tensors import dense, readable, refuse_batched
from revstep.kernels.csr import Kernels, load_kernels
from revstep.kernels.csr.pattern import Pattern


@dataclass(frozen=True)
class Operator:
    pattern: Pattern
    backend: Backend
    transposed: bool = False

    def transpose(self) -> "Operator":
        return Operator(self.pattern, self.backend, not self.transposed)

    def turned(self) -> Pattern:
        return self.pattern.transpose() if self.transposed else self.pattern

    def kernels(self, x: Tensor, weighted: bool) -> Kernels:
        load = functools.partial(load_kernels, self.pattern, x.dtype, weighted)
        return backends.select(self.backend, x.device, load)

    def gather(self, x: Tensor, weights: Tensor | None) -> Tensor:
        """For a backward pass, which may be traced although the forward pass was not."""
        if tracing.is_tracing():
            return self.traced_gather(x, weights)
        y: Tensor = untraced(Gather.apply)(x, weights, self)
        return y

    def products(self, g: Tensor, x: Tensor) -> Tensor:
        sums: Tensor
        if tracing.is_tracing():
            sums = torch.ops.revstep.csr_products.default(g, x, *self._arguments())
        else:
            sums = untraced(Products.apply)(g, x, self)
        return sums

    def traced_gather(self, x: Tensor, weights: Tensor | None) -> Tensor:
        """Through the `torch.library` operator."""
        if weights is None and self.pattern.values is not None:
            weights = tracing.lift_constant(self.pattern.values).to(x.dtype)
        y: Tensor = torch.ops.revstep.csr_gather.default(x, weights, *self._arguments())
        return y

    def _arguments(self) -> tuple[object, ...]:
        offsets, indices = map(tracing.lift_constant, (self.pattern.offsets, self.pattern.indices))
        return offsets, indices, self.pattern.size, False, self.transposed, self.backend


def csr(x: Tensor, weights: Tensor | None, pattern: Pattern, backend: Backend) -> Tensor:
    if has_torch_function_unary(x):  # a loop that is tracing its step sees this as one call
        if weights is None and pattern.values is not None:
            weights = pattern.values.to(x.dtype)
        whole: Tensor = handle_torch_function(csr, (x,), x, weights, pattern, backend)
        return whole
    y: Tensor = Gather.apply(x, weights, Operator(pattern, backend))
    return y


def checked_weights(x: Tensor, weights: Tensor | None, pattern: Pattern) -> Tensor | None:
    """Also checks x."""
    if source(x).shape[-1] != pattern.size:
        raise ValueError(
            f"x has shape {tuple(x.shape)} but the CSR was made for size {pattern.size}; "
            "it gathers along the last axis, so move that axis there with x.movedim(axis, -1)"
        )
    if x.device != pattern.device:
        raise ValueError(
            f"x is on {x.device} but the CSR is on {pattern.device}; move it with .to(x.device)"
        )
    if weights is not None:
        if checks.dense_tensor("weights", weights).shape != (pattern.entries,):
            raise ValueError(
                f"weights must have shape ({pattern.entries},), one for each index, "
                f"got {tuple(weights.shape)}"
            )
        weights = checks.operand("weights", weights, "x", x)
    return weights


def source(x: Tensor) -> Tensor:
    if checks.float_tensor("x", x).ndim == 0:
        raise ValueError("x must have shape (..., size), got a scalar; use x[None]")
    return x


def _three_axes(tensor: Tensor) -> Tensor:
    """[outer, inner, last], as kernels take it. A view, unless the outer axes cannot merge."""
    inner = tensor.shape[-2] if tensor.ndim > 1 else 1
    return readable(tensor).reshape(tensor.shape[:-2].numel(), inner, tensor.shape[-1])


def _empty_result(x: Tensor, rows: int) -> Tensor:
    """If x keeps its last batch axis innermost (MFEM's byVDIM), so does the result."""
    shape = (*x.shape[:-1], rows)
    if x.ndim == 1 or x.shape[-2] == 1 or not 0 < x.stride(-2) < x.stride(-1):
        return x.new_empty(shape)
    order = (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


def _product_rule(apply: Callable[..., Tensor], ctx: Any, slopes: tuple[Any, ...]) -> Tensor:
    with functorch.jvp_rule(ctx.saved_tensors) as (a, b):
        pairs = []
        if slopes[0] is not None:
            pairs.append((slopes[0], b))
        if slopes[1] is not None:
            pairs.append((a, slopes[1]))
        return functools.reduce(torch.add, (apply(*pair, ctx.operator) for pair in pairs))


def _side_by_side(tensor: Tensor, axis: int | None, size: int) -> Tensor:
    """A vmap's batch, end to end along the last axis."""
    if axis is None:
        return tensor.tile(size)
    return tensor.movedim(axis, -2).flatten(-2)


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, weights: Tensor | None, operator: Operator) -> Tensor:
        kernels, pattern = operator.kernels(x, weights is not None), operator.turned()
        y = with_huge_pages(_empty_result(x, pattern.rows))
        if not (y.numel() and pattern.entries):
            return y.zero_()
        weights = None if weights is None else dense(weights)
        kernels.gather(pattern, _three_axes(x), weights, _three_axes(y))
        return y

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weights, ctx.operator = inputs
        wants_x, wants_weights, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if wants_weights else None, weights if wants_x else None)
        if functorch.in_transform_or_dual_level():
            ctx.save_for_backward(x, weights)
            ctx.save_for_forward(x, weights)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        refuse_batched(g)
        x, weights = ctx.saved_tensors
        wants_x, wants_weights, _ = ctx.needs_input_grad
        return (
            ctx.operator.transpose().gather(g, weights) if wants_x else None,
            ctx.operator.products(g, x) if wants_weights else None,
            None,
        )

    @staticmethod
    def jvp(ctx: Any, *slopes: Tensor | None) -> Tensor:
        return _product_rule(Gather.apply, ctx, slopes)

    @staticmethod
    def vmap(
        info: Any, axes: Any, x: Tensor, weights: Any, operator: Operator
    ) -> tuple[Tensor, int]:
        if axes[1] is None:
            return Gather.apply(x.movedim(axes[0], 0), weights, operator), 0
        size, rows = info.batch_size, operator.turned().rows
        x, weights = _side_by_side(x, axes[0], size), _side_by_side(weights, axes[1], size)
        y = Gather.apply(x, weights, replace(operator, pattern=operator.pattern.repeated(size)))
        return y.unflatten(-1, (size, rows)), y.ndim - 1


class Products(torch.autograd.Function):
    @staticmethod
    def forward(g: Tensor, x: Tensor, operator: Operator) -> Tensor:
        products = x.new_empty(operator.pattern.entries)
        if not (g.numel() and products.numel()):
            return products.zero_()
        by_row, by_index = map(_three_axes, (x, g) if operator.transposed else (g, x))
        operator.kernels(x, True).products(operator.pattern, by_row, by_index, products)
        return products

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.operator = inputs[2]
        ctx.save_for_backward(*inputs[:2])
        ctx.save_for_forward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        refuse_batched(weights)
        g, x = ctx.saved_tensors
        wants_g, wants_x, _ = ctx.needs_input_grad
        return (
            ctx.operator.gather(x, weights) if wants_g else None,
            ctx.operator.transpose().gather(g, weights) if wants_x else None,
            None,
        )

    @staticmethod
    def jvp(ctx: Any, *slopes: Tensor | None) -> Tensor:
        return _product_rule(Products.apply, ctx, slopes)

    @staticmethod
    def vmap(info: Any, axes: Any, g: Tensor, x: Tensor, operator: Operator) -> tuple[Tensor, int]:
        size, pattern = info.batch_size, operator.pattern
        g, x = _side_by_side(g, axes[0], size), _side_by_side(x, axes[1], size)
        products = Products.apply(g, x, replace(operator, pattern=pattern.repeated(size)))
        return products.view(size, pattern.entries), 0
