"""The CSR gather and its weights' gradient on a GPU.

Sizes and trip counts are read at run time and nothing is specialised on them, so a new matrix
compiles nothing. Per entry, device memory sees one index, one real of x and any weight.
Strides are named by tensor and axis, for batches of shape [outer, inner, last].
"""

import triton.language as tl
from triton.language import constexpr, tensor

from revstep.kernels.triton.launch import jit_for_any_size


@jit_for_any_size
def gather_rows(
    x_ptr: tensor,
    weights_ptr: tensor,
    y_ptr: tensor,
    partials_ptr: tensor,
    offsets_ptr: tensor,
    targets_ptr: tensor,
    indices_ptr: tensor,
    order_ptr: tensor,
    pieces: tensor,
    partials: tensor,
    inner: tensor,
    x_outer: tensor,
    x_inner: tensor,
    x_last: tensor,
    y_outer: tensor,
    y_inner: tensor,
    y_last: tensor,
    weighted: tensor,
    indirect: tensor,
    PIECES: constexpr,
    BATCH: constexpr,
    BATCH_INNERMOST: constexpr,
) -> None:
    """One level of levels.py, for a tile of pieces and of batch entries."""
    program = tl.program_id(0)  # divided in 32 bits: 64 take a subroutine, which spills
    POSITION: constexpr = offsets_ptr.dtype.element_ty
    piece_tiles = tl.cdiv(pieces, PIECES)
    batch_tiles = tl.cdiv(inner, BATCH)
    # A flat tile, so that neighbouring lanes touch neighbouring memory in either layout.
    lane = tl.arange(0, PIECES * BATCH)
    if BATCH_INNERMOST:
        piece = (program // batch_tiles % piece_tiles).to(POSITION) * PIECES + lane // BATCH
        b = (program % batch_tiles).to(tl.int64) * BATCH + lane % BATCH
    else:
        piece = (program % piece_tiles).to(POSITION) * PIECES + lane % PIECES
        b = (program // piece_tiles % batch_tiles).to(tl.int64) * BATCH + lane // PIECES
    outer = (program // (piece_tiles * batch_tiles)).to(tl.int64)
    inside = (piece < pieces) & (b < inner)

    entry = tl.load(offsets_ptr + piece, mask=inside, other=0)
    end = tl.load(offsets_ptr + piece + 1, mask=inside, other=0)
    x_ptr += outer * x_outer + b * x_inner
    total = tl.zeros(lane.shape, y_ptr.dtype.element_ty)
    trips = tl.max(end - entry)
    while trips > 0:
        live = entry < end
        index = tl.load(indices_ptr + entry, mask=live, other=0)
        term = tl.load(x_ptr + index.to(tl.int64) * x_last, mask=live, other=0)
        if weighted:
            at = entry
            if order_ptr is not None:
                at = tl.load(order_ptr + entry, mask=live, other=0)
            term *= tl.load(weights_ptr + at, mask=live, other=0)
        total += term
        entry += 1
        trips -= 1

    target = piece
    if indirect:
        target = tl.load(targets_ptr + piece, mask=inside, other=0)
        partial = (outer * inner + b) * partials - 1 - target
        tl.store(partials_ptr + partial, total, mask=target < 0)
    y_ptr += outer * y_outer + b * y_inner + target.to(tl.int64) * y_last
    tl.store(y_ptr, total, mask=inside & (target >= 0))


@jit_for_any_size
def entry_products(
    g_ptr: tensor,
    x_ptr: tensor,
    out_ptr: tensor,
    rows_ptr: tensor,
    indices_ptr: tensor,
    entries: tensor,
    outer: tensor,
    inner: tensor,
    g_outer: tensor,
    g_inner: tensor,
    g_last: tensor,
    x_outer: tensor,
    x_inner: tensor,
    x_last: tensor,
    ENTRIES: constexpr,
    BATCH: constexpr,
) -> None:
    """A tile of entries sums over the whole batch, BATCH neighbours at a time."""
    entry = tl.program_id(0).to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)
    inside = entry < entries
    g_ptr += tl.load(rows_ptr + entry, mask=inside, other=0).to(tl.int64)[None, :] * g_last
    x_ptr += tl.load(indices_ptr + entry, mask=inside, other=0).to(tl.int64)[None, :] * x_last
    total = tl.zeros((BATCH, ENTRIES), out_ptr.dtype.element_ty)
    while outer > 0:
        first = tl.zeros_like(inner)
        while first < inner:
            b = first + tl.arange(0, BATCH).to(tl.int64)[:, None]
            live = inside[None, :] & (b < inner)
            g = tl.load(g_ptr + b * g_inner, mask=live, other=0)
            total += g * tl.load(x_ptr + b * x_inner, mask=live, other=0)
            first += BATCH
        g_ptr += g_outer
        x_ptr += x_outer
        outer -= 1
    tl.store(out_ptr + entry, tl.sum(total, 0), mask=inside)
