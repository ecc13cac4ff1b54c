"""The pieces of Triton stencils: a step's arrays, a program's tile, its neighbours and its sums."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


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
def load_apart(pointers: tensor, mask: tensor | None = None) -> tensor:
    """`tl.load`, with zero in masked lanes, in a form that a large kernel compiles faster.

    For each access, Triton's coalescing pass walks all that is connected to its pointers, so its
    time is cubic in a kernel's size. It does not walk from a loop's variable. LLVM then removes
    this loop of one trip. The access no longer shares a layout with the others, so it is only for
    those that are not vectorised.
    """
    values = tl.zeros(pointers.shape, pointers.dtype.element_ty)
    is_pending = True
    while is_pending:
        values = tl.load(pointers) if mask is None else tl.load(pointers, mask, other=0)
        pointers += 1
        is_pending = False
    return values


@triton.jit
def store_apart(pointers: tensor, values: tensor, mask: tensor | None = None) -> None:
    """`tl.store`, as `load_apart` is `tl.load`."""
    is_pending = True
    while is_pending:
        tl.store(pointers, values, mask)
        pointers += 1
        is_pending = False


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
def valid_lanes(index: tensor, inside: tensor, SIZE: constexpr, bad: tensor) -> tensor:
    """The lanes whose computed index is in range. If any other exists, it sets the flag `bad`."""
    valid = (index >= 0) & (index < SIZE)
    tl.atomic_max(bad + tl.zeros_like(index), 1, mask=inside & ~valid, sem="relaxed")
    return inside & valid
