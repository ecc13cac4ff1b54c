"""The derivatives of a CSR gather. With row(j) the row of entry j, three bilinear maps

    gather(x, w)[b, i]   = Σ w[j]·x[b, indices[j]]           over j with row(j) = i
    gatherᵀ(g, w)[b, k]  = Σ w[j]·g[b, row(j)]               over j with indices[j] = k
    products(g, x)[j]    = Σ g[b, row(j)]·x[b, indices[j]]   over b

are the gradients of one trilinear form. So each one's derivatives are the other two, to any order.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from revstep import _backends
from revstep._backends import Backend
from revstep._tensors import dense, readable, refuse_batched
from revstep.kernels.csr import Kernels, load_kernels
from revstep.kernels.csr.pattern import Pattern


class _Operator(NamedTuple):
    pattern: Pattern
    kernels: Kernels
    transposed: bool

    def transpose(self) -> "_Operator":
        return self._replace(transposed=not self.transposed)


def csr(x: Tensor, weights: Tensor | None, pattern: Pattern, backend: Backend) -> Tensor:
    if has_torch_function_unary(x):  # a loop that is tracing its step sees this as one call
        if weights is None and pattern.values is not None:
            weights = pattern.values.to(x.dtype)
        whole: Tensor = handle_torch_function(csr, (x,), x, weights, pattern, backend)
        return whole
    load = functools.partial(load_kernels, pattern, x.dtype, weights is not None)
    operator = _Operator(pattern, _backends.select(backend, x.device, load), transposed=False)
    y: Tensor = _Gather.apply(x, weights, operator)
    return y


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


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor | None, operator: _Operator) -> Tensor:
        ctx.operator = operator
        wants_x, wants_weights, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if wants_weights else None, weights if wants_x else None)
        pattern = operator.pattern.transpose() if operator.transposed else operator.pattern
        y = _empty_result(x, pattern.rows)
        if not (y.numel() and pattern.entries):
            return y.zero_()
        weights = None if weights is None else dense(weights)
        operator.kernels.gather(pattern, _three_axes(x), weights, _three_axes(y))
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        refuse_batched(g)
        x, weights = ctx.saved_tensors
        wants_x, wants_weights, _ = ctx.needs_input_grad
        return (
            _Gather.apply(g, weights, ctx.operator.transpose()) if wants_x else None,
            _Products.apply(g, x, ctx.operator) if wants_weights else None,
            None,
        )


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, g: Tensor, x: Tensor, operator: _Operator) -> Tensor:
        ctx.operator = operator
        ctx.save_for_backward(g, x)
        products = x.new_empty(operator.pattern.entries)
        if not (g.numel() and products.numel()):
            return products.zero_()
        by_row, by_index = map(_three_axes, (x, g) if operator.transposed else (g, x))
        operator.kernels.products(operator.pattern, by_row, by_index, products)
        return products

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        refuse_batched(weights)
        g, x = ctx.saved_tensors
        wants_g, wants_x, _ = ctx.needs_input_grad
        return (
            _Gather.apply(x, weights, ctx.operator) if wants_g else None,
            _Gather.apply(g, weights, ctx.operator.transpose()) if wants_x else None,
            None,
        )
