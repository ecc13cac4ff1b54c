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

from revstep.core import functorch, torch_private, tracing
from revstep.core.backends import Backend, check_name, untraced
from revstep.core.stand_ins import is_stand_in
from revstep.core.tensors import refuse_batched
from revstep.kernels.csr import plans
from revstep.kernels.csr.pattern import Pattern


def csr(x: Tensor, weights: Tensor | None, pattern: Pattern, backend: Backend) -> Tensor:
    """The differentiable gather of checked arguments. A function mode sees it as one call."""
    if not has_torch_function_unary(x):
        check_name(backend)
        if is_stand_in(x) or (weights is not None and is_stand_in(weights)):
            return Matrix(pattern, backend).traced_gather(x, weights)
        return _gather(x, weights, Matrix(pattern, backend))
    if weights is None and pattern.values is not None:
        weights = pattern.values.to(x.dtype)
    y: Tensor = handle_torch_function(csr, (x,), x, weights, pattern, backend)
    return y


@dataclass(slots=True, eq=False)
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

    def gather(self, x: Tensor, weights: Tensor | None) -> Tensor:
        """The product with `x`."""
        if tracing.is_tracing():
            return self.traced_gather(x, weights)
        return untraced(_gather)(x, weights, self)

    def products(self, g: Tensor, x: Tensor) -> Tensor:
        """The weights' gradient, for the cotangent `g` of the product with `x`."""
        if not tracing.is_tracing():
            return untraced(_products)(g, x, self)
        sums: Tensor = torch.ops.revstep.csr_products.default(g, x, *self._operator_arguments())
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
        return plans.gather(matrix.pattern, x, weights, matrix.backend, matrix.transposed)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        """Save each operand only if the other one's derivative may be asked for."""
        x, weights, ctx.matrix = inputs
        if functorch.in_transform_or_dual_level():
            ctx.save_for_backward(x, weights)
            ctx.save_for_forward(x, weights)
        else:
            _save_for_gradients(ctx, x, weights)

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
        by_row, by_index = (x, g) if matrix.transposed else (g, x)
        return plans.products(matrix.pattern, by_row, by_index, matrix.backend)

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


class _PlainGather(torch.autograd.Function):
    """`Gather` outside transforms and forward mode, in a fraction of the host's time.

    PyTorch inspects a signature at each call of a Function with a `setup_context`, which
    `torch.func` needs. This one has none.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor | None, matrix: Matrix) -> Tensor:
        ctx.matrix = matrix
        _save_for_gradients(ctx, x, weights)
        return plans.gather(matrix.pattern, x, weights, matrix.backend, matrix.transposed)

    backward = staticmethod(Gather.backward)


# What `Function.apply` calls once it has dealt with transforms and their wrappers.
_apply_plain_gather = super(torch.autograd.Function, _PlainGather).apply


def _gather(x: Tensor, weights: Tensor | None, matrix: Matrix) -> Tensor:
    """`Gather.apply`, by the cheapest way that records all that may be asked for."""
    y: Tensor
    if _involves_transforms(x, weights):
        y = Gather.apply(x, weights, matrix)
    elif _is_recorded(x, weights):
        y = _apply_plain_gather(x, weights, matrix)
    else:
        y = plans.gather(matrix.pattern, x, weights, matrix.backend, matrix.transposed)
    return y


def _products(g: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
    """`Products.apply`, which a backward pass that is not differentiated can skip."""
    if not _involves_transforms(g, x) and not _is_recorded(g, x):
        return Products.forward(g, x, matrix)
    sums: Tensor = Products.apply(g, x, matrix)
    return sums


def _involves_transforms(first: Tensor, second: Tensor | None) -> bool:
    """Whether a transform or forward mode is open, or an operand has a past transform's wrapper."""
    return (
        functorch.in_transform_or_dual_level()
        or torch_private.is_wrapped(first)
        or (second is not None and torch_private.is_wrapped(second))
    )


def _is_recorded(first: Tensor, second: Tensor | None) -> bool:
    """Whether autograd records an operation on these operands."""
    requires_grad = first.requires_grad or (second is not None and second.requires_grad)
    return requires_grad and torch.is_grad_enabled()


def _save_for_gradients(ctx: Any, x: Tensor, weights: Tensor | None) -> None:
    """Save each operand of a gather only if the other one needs a gradient."""
    x_needs_grad, weights_need_grad, _ = ctx.needs_input_grad
    ctx.save_for_backward(x if weights_need_grad else None, weights if x_needs_grad else None)


def product_rule(
    bilinear: Callable[[Any, Any], Tensor],
    operands: Sequence[Any],
    tangents: Sequence[Tensor | None],
) -> Tensor:
    """The tangent of `bilinear(*operands)`. At least one of their two tangents is not None.

    `make_dual` accepts a tangent of another dtype than its primal's, and kernels do not.
    """
    terms = []
    if tangents[0] is not None:
        terms.append(bilinear(tangents[0].to(operands[0].dtype), operands[1]))
    if tangents[1] is not None:
        terms.append(bilinear(operands[0], tangents[1].to(operands[1].dtype)))
    return functools.reduce(torch.add, terms)


def _jvp(
    function: type[torch.autograd.Function], ctx: Any, tangents: Sequence[Tensor | None]
) -> Tensor:
    with functorch.jvp_rule(ctx.saved_tensors) as operands:
        return product_rule(lambda a, b: function.apply(a, b, ctx.matrix), operands, tangents)


def _end_to_end(tensor: Tensor, axis: int | None, size: int) -> Tensor:
    """A vmap's batch of `size` entries along `axis`, laid end to end along the last axis."""
    if axis is None:
        return tensor.tile(size)
    return tensor.movedim(axis, -2).flatten(-2)
