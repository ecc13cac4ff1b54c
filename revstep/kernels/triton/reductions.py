"""Sums and maxima over the lanes of a program, for generated Triton.

`tl.sum` adds in an order that depends on the layout that Triton picks, and so on the rest of the
kernel. A recomputed step must give the same bits in any kernel, so here it only ever adds pairs.
A maximum is NaN if any value is, which `tl.max` would drop.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from revstep.kernels.triton.math import maximum


@triton.jit
def reduce_rows(rows: tensor, KIND: constexpr) -> tensor:
    """The "sum" or the "max" of each row of a matrix."""
    if KIND == "max":
        nan_or_zero = tl.sum(tl.where(rows != rows, rows, 0), 1)
        result = tl.where(nan_or_zero == 0, tl.max(rows, 1), nan_or_zero)
    else:
        result = sum_groups(tl.reshape(rows, (rows.numel,)), rows.shape[1])
    return result


@triton.jit
def sum_groups(terms: tensor, SIZE: constexpr) -> tensor:
    """The sum of each group of SIZE consecutive terms, added in pairs. SIZE is a power of two."""
    for level in tl.static_range(1, 16):
        if SIZE >> level > 0:
            terms = tl.sum(tl.reshape(terms, (terms.numel // 2, 2)), 1)
    return terms


@triton.jit
def _neutral(like: tensor, KIND: constexpr) -> tensor:
    return tl.full(like.shape, float("-inf") if KIND == "max" else 0, like.dtype)


@triton.jit
def store_blocks(
    results: tensor,
    tile: tensor,
    values: tensor,
    inside: tensor,
    KIND: constexpr,
    SIZE: constexpr,
    BLOCKS: constexpr,
) -> None:
    """Reduce each block of SIZE lanes in a tile of consecutive cells. There are BLOCKS in all."""
    COUNT: constexpr = values.numel // SIZE
    rows = tl.reshape(tl.where(inside, values, _neutral(values, KIND)), (COUNT, SIZE))
    block = tile * COUNT + tl.arange(0, COUNT)
    tl.store(results + block, reduce_rows(rows, KIND), block < BLOCKS)


@triton.jit
def reduce_all(array: tensor, KIND: constexpr, CELLS: constexpr, LANES: constexpr) -> tensor:
    """A whole array, reduced to a tensor of one lane. LANES is a power of two that covers it."""
    lane = tl.arange(0, LANES)
    values = tl.load(array + lane, lane < CELLS, other=0)
    values = tl.where(lane < CELLS, values, _neutral(values, KIND))
    return reduce_rows(values[None, :], KIND)


@triton.jit
def partial_reduce(
    first: tensor,
    inside: tensor,
    KIND: constexpr,
    STRIDE: constexpr,
    COUNT: constexpr,
    TERMS: constexpr,
) -> tensor:
    """For each pointer, the "sum" or the "max" of COUNT values that are STRIDE apart.

    It takes TERMS of them at once, so that a small tile has work for all its threads.
    """
    if TERMS == 1:
        result = tl.load(first, inside, other=0)
        for _ in range(1, COUNT):
            first += STRIDE
            result = _combine(result, tl.load(first, inside, other=0), KIND)
    else:
        term = tl.arange(0, TERMS)[None, :]
        pointers = first[:, None] + term.to(tl.int64) * STRIDE
        partials = _neutral(tl.zeros(pointers.shape, first.dtype.element_ty), KIND)
        for done in tl.static_range(0, COUNT, TERMS):
            exists = inside[:, None] & (term < COUNT - done)
            combined = _combine(partials, tl.load(pointers, exists, other=0), KIND)
            partials = tl.where(term < COUNT - done, combined, partials)
            pointers += TERMS * STRIDE
        result = reduce_rows(partials, KIND)
    return result


@triton.jit
def _combine(a: tensor, b: tensor, KIND: constexpr) -> tensor:
    return maximum(a, b) if KIND == "max" else a + b
