"""The derivatives of a CSR gather.

With row(j) the row of entry j, three bilinear maps

    gather(x, w)[b, i]   = Σ w[j]·x[b, indices[j]]           over j with row(j) = i
    gatherᵀ(g, w)[b, k]  = Σ w[j]·g[b, row(j)]               over j with indices[j] = k
    products(g, x)[j]    = Σ g[b, row(j)]·x[b, indices[j]]   over b

are the gradients of one trilinear form. So each one's derivatives are the other two, to any order.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from revstep.core import backends, functorch, tracing
from revstep.core.backends import Backend, untraced
from revstep.core.host_memory import with_huge_pages
from revstep.core.tensors import dense, readable, refuse_batched
from revstep.kernels.csr.backends import Kernels, load
from revstep.kernels.csr.pattern import Pattern


def csr(x: Tensor, weights: Tensor | None, pattern: Pattern, backend: Backend) -> Tensor:
    """The differentiable gather of checked arguments. A function mode sees it as one call."""
    y: Tensor
    if has_torch_function_unary(x):
        if weights is None and pattern.values is not None:
            weights = pattern.values.to(x.dtype)
        y = handle_torch_function(csr, (x,), x, weights, pattern, backend)
    else:
        y = Gather.apply(x, weights, Matrix(pattern, backend))
    return y


@dataclass(frozen=True)
class Matrix:
    """A pattern or its transpose, with the back end that applies it.

    Its products are for backward passes, which may be traced although the forward pass was not.
    """

    pattern: Pattern
    backend: Backend
    transposed: bool = False

    def transpose(self) -> "Matrix":
        """The transposed matrix, whose pattern is not yet computed."""
        return Matrix(self.pattern, self.backend, not self.transposed)

    def applied_pattern(self) -> Pattern:
        """The pattern whose rows are this matrix's."""
        return self.pattern.transpose() if self.transposed else self.pattern

    def kernels(self, x: Tensor, *, has_weights: bool) -> Kernels:
        """The back end for operands like `x`."""
        loader = functools.partial(
            load, pattern=self.pattern, dtype=x.dtype, has_weights=has_weights
        )
        return backends.select(self.backend, x.device, loader)

    def gather(self, x: Tensor, weights: Tensor | None) -> Tensor:
        """The product with `x`."""
        if tracing.is_tracing():
            return self.traced_gather(x, weights)
        y: Tensor = untraced(Gather.apply)(x, weights, self)
        return y

    def products(self, g: Tensor, x: Tensor) -> Tensor:
        """The weights' gradient, for the cotangent `g` of the product with `x`."""
        sums: Tensor
        if tracing.is_tracing():
            sums = torch.ops.revstep.csr_products.default(g, x, *self._operator_arguments())
        else:
            sums = untraced(Products.apply)(g, x, self)
        return sums

    def traced_gather(self, x: Tensor, weights: Tensor | None) -> Tensor:
        """The product with `x`, through the `torch.library` operator."""
        if weights is None and self.pattern.values is not None:
            weights = tracing.lift_constant(self.pattern.values).to(x.dtype)
        y: Tensor = torch.ops.revstep.csr_gather.default(x, weights, *self._operator_arguments())
        return y

    def _operator_arguments(self) -> tuple[object, ...]:
        offsets = tracing.lift_constant(self.pattern.offsets)
        indices = tracing.lift_constant(self.pattern.indices)
        signed = False  # a pattern's signs are among its values
        return offsets, indices, self.pattern.size, signed, self.transposed, self.backend


class Gather(torch.autograd.Function):
    """gather(x, weights), or gatherᵀ if the matrix is transposed."""

    @staticmethod
    def forward(x: Tensor, weights: Tensor | None, matrix: Matrix) -> Tensor:
        """Run the kernels."""
        kernels = matrix.kernels(x, has_weights=weights is not None)
        pattern = matrix.applied_pattern()
        y = with_huge_pages(_empty_result(x, pattern.rows))
        if y.numel() == 0 or pattern.entries == 0:
            return y.zero_()
        if weights is not None:
            weights = dense(weights)
        kernels.gather(pattern, _three_axes(x), weights, _three_axes(y))
        return y

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        """Save each operand only if the other one's derivative may be asked for."""
        x, weights, ctx.matrix = inputs
        if functorch.in_transform_or_dual_level():
            ctx.save_for_backward(x, weights)
            ctx.save_for_forward(x, weights)
            return
        x_needs_grad, weights_need_grad, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if weights_need_grad else None, weights if x_needs_grad else None)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        """The transposed gather, and the products."""
        refuse_batched(g)
        x, weights = ctx.saved_tensors
        x_needs_grad, weights_need_grad, _ = ctx.needs_input_grad
        x_grad = ctx.matrix.transpose().gather(g, weights) if x_needs_grad else None
        weights_grad = ctx.matrix.products(g, x) if weights_need_grad else None
        return x_grad, weights_grad, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        """The product rule."""
        return _jvp(Gather, ctx, tangents)

    @staticmethod
    def vmap(info: Any, axes: Any, x: Tensor, weights: Any, matrix: Matrix) -> tuple[Tensor, int]:
        """A batch of x is the kernels' own. A batch of weights is a block-diagonal matrix."""
        x_axis, weights_axis, _ = axes
        if weights_axis is None:
            return Gather.apply(x.movedim(x_axis, 0), weights, matrix), 0
        size = info.batch_size
        y = Gather.apply(
            _end_to_end(x, x_axis, size),
            _end_to_end(weights, weights_axis, size),
            replace(matrix, pattern=matrix.pattern.repeated(size)),
        )
        return y.unflatten(-1, (size, matrix.applied_pattern().rows)), y.ndim - 1


class Products(torch.autograd.Function):
    """products(g, x), with g and x exchanged if the matrix is transposed."""

    @staticmethod
    def forward(g: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        """Run the kernel."""
        products = with_huge_pages(x.new_empty(matrix.pattern.entries))
        if g.numel() == 0 or products.numel() == 0:
            return products.zero_()
        by_row, by_index = (x, g) if matrix.transposed else (g, x)
        kernels = matrix.kernels(x, has_weights=True)
        kernels.products(matrix.pattern, _three_axes(by_row), _three_axes(by_index), products)
        return products

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        """Save both operands."""
        g, x, ctx.matrix = inputs
        ctx.save_for_backward(g, x)
        ctx.save_for_forward(g, x)

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        """The gather and its transpose, with the cotangent as their weights."""
        refuse_batched(weights)
        g, x = ctx.saved_tensors
        g_needs_grad, x_needs_grad, _ = ctx.needs_input_grad
        g_grad = ctx.matrix.gather(x, weights) if g_needs_grad else None
        x_grad = ctx.matrix.transpose().gather(g, weights) if x_needs_grad else None
        return g_grad, x_grad, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        """The product rule."""
        return _jvp(Products, ctx, tangents)

    @staticmethod
    def vmap(info: Any, axes: Any, g: Tensor, x: Tensor, matrix: Matrix) -> tuple[Tensor, int]:
        """The products of a block-diagonal matrix."""
        g_axis, x_axis, _ = axes
        size = info.batch_size
        products = Products.apply(
            _end_to_end(g, g_axis, size),
            _end_to_end(x, x_axis, size),
            replace(matrix, pattern=matrix.pattern.repeated(size)),
        )
        return products.view(size, matrix.pattern.entries), 0


def product_rule(
    bilinear: Callable[[Any, Any], Tensor],
    operands: Sequence[Tensor | None],
    tangents: Sequence[Tensor | None],
) -> Tensor:
    """The tangent of `bilinear(*operands)`. At least one of their two tangents is not None."""
    terms = []
    if tangents[0] is not None:
        terms.append(bilinear(tangents[0], operands[1]))
    if tangents[1] is not None:
        terms.append(bilinear(operands[0], tangents[1]))
    return functools.reduce(torch.add, terms)


def _jvp(
    function: type[torch.autograd.Function], ctx: Any, tangents: Sequence[Tensor | None]
) -> Tensor:
    with functorch.jvp_rule(ctx.saved_tensors) as operands:
        return product_rule(lambda a, b: function.apply(a, b, ctx.matrix), operands, tangents)


def _three_axes(tensor: Tensor) -> Tensor:
    """[outer, inner, last], as kernels take it. A view, unless the outer axes cannot merge."""
    inner = tensor.shape[-2] if tensor.ndim > 1 else 1
    return readable(tensor).reshape(tensor.shape[:-2].numel(), inner, tensor.shape[-1])


def _empty_result(x: Tensor, rows: int) -> Tensor:
    """If x keeps its last batch axis innermost (MFEM's byVDIM), so does the result."""
    shape = (*x.shape[:-1], rows)
    batch_innermost = x.ndim > 1 and x.shape[-2] != 1 and 0 < x.stride(-2) < x.stride(-1)
    if not batch_innermost:
        return x.new_empty(shape)
    order = (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


def _end_to_end(tensor: Tensor, axis: int | None, size: int) -> Tensor:
    """A vmap's batch of `size` entries along `axis`, laid end to end along the last axis."""
    if axis is None:
        return tensor.tile(size)
    return tensor.movedim(axis, -2).flatten(-2)
