"""Runs the gather's kernels, without autograd.

Choosing a back end and working out a kernel's arguments take the host longer than a small kernel
takes a GPU. They depend only on the pattern and on the operands' form: their shapes, strides,
dtypes and devices. So they are kept as a plan, and a warm call allocates its result and fills in
addresses.
"""

import functools
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor

from revstep.core import backends, cache
from revstep.core.backends import Backend
from revstep.core.host_memory import with_huge_pages
from revstep.core.tensors import dense
from revstep.kernels.csr import torch_gather
from revstep.kernels.csr.backends import GatherKernel, Kernels, load
from revstep.kernels.csr.batches import as_batch, empty_result, three_axes
from revstep.kernels.csr.pattern import Pattern

# Of one pattern. A caller whose batch changes at every call must not fill the memory.
_MOST_PLANS = 64

# By pattern, and then by form.
_plans: "weakref.WeakKeyDictionary[Pattern, dict[Hashable, Any]]" = cache.weak_table()


class _GatherPlan(NamedTuple):
    kernel: GatherKernel
    shape: tuple[int, ...]  # of the result
    strides: tuple[int, ...]


def gather(
    pattern: Pattern, x: Tensor, weights: Tensor | None, backend: Backend, transposed: bool
) -> Tensor:
    """The product of `pattern`, or of its transpose, with `x`."""
    batch = as_batch(x)
    form: tuple[Hashable, ...] = (backend, transposed, x.dtype, x.device, x.shape, x.stride())
    if weights is not None:
        weights = dense(weights)
        form += (weights.dtype, weights.device)
    if batch is not x:  # it may be a copy, with other strides
        form += (batch.stride(),)
    plan = _find(pattern, form)
    if plan is not None:
        y = with_huge_pages(x.new_empty_strided(plan.shape, plan.strides))
        plan.kernel(batch, weights, y)
        return y

    kernels = _select(backend, pattern, x, has_weights=weights is not None)
    applied = pattern.transpose() if transposed else pattern
    y = with_huge_pages(empty_result(x, applied.rows))
    if y.numel() == 0 or applied.entries == 0:
        return y.zero_()
    kernel = kernels.Gather(applied, three_axes(batch), weights, three_axes(y))
    if not _is_fallback(kernels, backend):
        _keep(pattern, form, _GatherPlan(kernel, tuple(y.shape), y.stride()))
    kernel(batch, weights, y)
    return y


def products(pattern: Pattern, g: Tensor, x: Tensor, backend: Backend) -> Tensor:
    """For each entry j, the sum over the batch of g[..., row(j)]·x[..., indices[j]]."""
    entries = pattern.entries
    out = with_huge_pages(x.new_empty(entries))
    if g.numel() == 0 or entries == 0:
        return out.zero_()
    g = as_batch(g)
    x = as_batch(x)
    form = (backend, g.dtype, x.dtype, g.device, x.device, g.shape, g.stride(), x.stride())
    kernel = _find(pattern, form)
    if kernel is None:
        kernels = _select(backend, pattern, x, has_weights=True)
        kernel = kernels.Products(pattern, three_axes(g), three_axes(x), out)
        if not _is_fallback(kernels, backend):
            _keep(pattern, form, kernel)
    kernel(g, x, out)
    return out


def _select(backend: Backend, pattern: Pattern, x: Tensor, *, has_weights: bool) -> Kernels:
    loader = functools.partial(load, pattern=pattern, dtype=x.dtype, has_weights=has_weights)
    return backends.select(backend, x.device, loader)


def _is_fallback(kernels: Kernels, backend: Backend) -> bool:
    """Whether PyTorch stands in for kernels that could not be built. The next call tries again."""
    return kernels is torch_gather and backend != "torch"


def _find(pattern: Pattern, form: Hashable) -> Any:
    plans = _plans.get(pattern)
    return None if plans is None else plans.get(form)


def _keep(pattern: Pattern, form: Hashable, plan: object) -> None:
    plans = _plans.setdefault(pattern, {})
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans[form] = plan
