"""The pieces of Triton stencils: a step's arrays, a program's tile, its neighbours and its sums."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from revstep.kernels.triton.math import maximum


@triton.jit
def locate(NX: constexpr, NY: constexpr, ROWS: constexpr, COLUMNS: constexpr) -> tuple[tensor, ...]:
    """This program's tile of a batch of periodic NX × NY grids.

    Returns its batch entry, which of its cells exist, and the offsets within the entry of those
    cells and of their neighbours [x+], [y+], [x-] and [y-].

    Index arithmetic is most of a light stencil's instructions. With the grid's size a constant,
    the divisions become multiplications, offsets take 32 bits where they can, and whole tiles need
    no mask. All programs lie along axis 0 of the launch, because the other axes end at 65,535.
    """
    ACROSS: constexpr = (NY + COLUMNS - 1) // COLUMNS
    DOWN: constexpr = (NX + ROWS - 1) // ROWS
    program = tl.program_id(0)
    if DOWN * ROWS * ACROSS * COLUMNS >= 2**31:
        program = program.to(tl.int64)
    # A flat tile: given two axes, Triton 3.6 spreads a warp's shifted loads down the columns.
    lane = tl.arange(0, ROWS * COLUMNS)
    x = program // ACROSS % DOWN * ROWS + lane // COLUMNS
    y = program % ACROSS * COLUMNS + lane % COLUMNS
    inside = tl.full(lane.shape, True, tl.int1)
    if NX % ROWS:
        inside &= x < NX
    if NY % COLUMNS:
        inside &= y < NY
    row = x * NY
    return (
        (program // (ACROSS * DOWN)).to(tl.int64),
        inside,
        row + y,
        tl.where(x < NX - 1, x + 1, 0) * NY + y,
        row + tl.where(y < NY - 1, y + 1, 0),
        tl.where(x > 0, x - 1, NX - 1) * NY + y,
        row + tl.where(y > 0, y - 1, NY - 1),
    )


@triton.jit
def array(row: tensor, NUMBER: constexpr, ELEMENT: constexpr) -> tensor:
    """A pointer from a step's row of addresses."""
    return tl.load(row + NUMBER).to(tl.pointer_type(ELEMENT))


@triton.jit
def aligned_array(row: tensor, NUMBER: constexpr, ELEMENT: constexpr) -> tensor:
    """`array`, for a pointer that is a multiple of 16 bytes and so allows wide accesses."""
    return tl.multiple_of(tl.load(row + NUMBER).to(tl.pointer_type(ELEMENT)), 16)


@triton.jit
def get(ptr: tensor, offsets: tensor, inside: tensor) -> tensor:
    """A masked load, with zero in the other lanes."""
    return tl.load(ptr + offsets, mask=inside, other=0)


@triton.jit
def accumulate(ptr: tensor, offsets: tensor, inside: tensor, term: tensor) -> None:
    """Add `term` to cells that no other program touches."""
    tl.store(ptr + offsets, get(ptr, offsets, inside) + term, mask=inside)


@triton.jit
def accumulate_partial(partials_ptr: tensor, term: tensor) -> None:
    """Add a scalar to this program's own float64 sum: no atomics, so no varying order."""
    ptr = partials_ptr + tl.program_id(0)
    tl.store(ptr, tl.load(ptr) + term.to(tl.float64))


@triton.jit
def partial_sum(first: tensor, inside: tensor, STRIDE: constexpr, COUNT: constexpr) -> tensor:
    """For each pointer, the sum of COUNT values that are STRIDE apart.

    A small tile takes several terms of each sum at once, and leaves the rest to Triton's reduction.
    """
    TERMS: constexpr = 64 if first.numel <= 16 and COUNT >= 32 else 1
    if TERMS == 1:
        total = tl.load(first, inside, other=0)
        for _ in range(1, COUNT):
            first += STRIDE
            total += tl.load(first, inside, other=0)
    else:
        term = tl.arange(0, TERMS)[:, None]
        pointers = first[None, :] + term.to(tl.int64) * STRIDE
        totals = tl.load(pointers, inside[None, :] & (term < COUNT), other=0)
        for done in tl.static_range(TERMS, COUNT, TERMS):
            pointers += TERMS * STRIDE
            totals += tl.load(pointers, inside[None, :] & (term < COUNT - done), other=0)
        total = tl.sum(totals, 0)
    return total


@triton.jit
def partial_max(first: tensor, inside: tensor, STRIDE: constexpr, COUNT: constexpr) -> tensor:
    """As `partial_sum`, for the maximum. It is NaN if any value is, which `tl.max` would drop."""
    TERMS: constexpr = 64 if first.numel <= 16 and COUNT >= 32 else 1
    if TERMS == 1:
        largest = tl.load(first, inside, other=0)
        for _ in range(1, COUNT):
            first += STRIDE
            largest = maximum(largest, tl.load(first, inside, other=0))
    else:
        term = tl.arange(0, TERMS)[:, None].to(tl.int64)
        # Terms past the end repeat the last one.
        pointers = first[None, :] + tl.minimum(term, COUNT - 1) * STRIDE
        values = tl.load(pointers, inside[None, :], other=0)
        for done in tl.static_range(TERMS, COUNT, TERMS):
            pointers = first[None, :] + tl.minimum(term + done, COUNT - 1) * STRIDE
            values = maximum(values, tl.load(pointers, inside[None, :], other=0))
        nan_or_zero = tl.sum(tl.where(values != values, values, 0), 0)
        largest = tl.where(nan_or_zero == 0, tl.max(values, 0), nan_or_zero)
    return largest


@triton.jit
def valid_lanes(index: tensor, inside: tensor, SIZE: constexpr, bad: tensor) -> tensor:
    """The lanes whose computed index is in range. If any other exists, it sets the flag `bad`."""
    valid = (index >= 0) & (index < SIZE)
    tl.atomic_max(bad + tl.zeros_like(index), 1, mask=inside & ~valid, sem="relaxed")
    return inside & valid
