"""The advection–diffusion step and its adjoint on a GPU; problem.py has the mathematics.

A program takes one tile of one batch entry. It reads neighbours by shifted loads, which the caches
serve, and recomputes their fluxes. So per cell, device memory sees 3 reals forward (c and u in, c'
out) and 6 in reverse (c, u, g and u_bar in; c_bar and u_bar out).

A kernel finds its arrays in `row`, a row of addresses, in the order that fused_stepper.py gives. A
stride is the distance from one batch entry's parameter to the next's. Suffixes name neighbours: xp
is [x+] and ym is [y-].
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from revstep.kernels.triton.launch import jit_for_any_size
from revstep.kernels.triton.tiles import (
    accumulate,
    accumulate_partial,
    aligned_array,
    array,
    get,
    locate,
)


@triton.jit
def _advective_divergence(
    v: tensor,
    v_xm: tensor,
    v_ym: tensor,
    c: tensor,
    c_xp: tensor,
    c_yp: tensor,
    c_xm: tensor,
    c_ym: tensor,
) -> tensor:
    along_x = v * tl.where(v > 0, c, c_xp) - v_xm * tl.where(v_xm > 0, c_xm, c)
    along_y = v * tl.where(v > 0, c, c_yp) - v_ym * tl.where(v_ym > 0, c_ym, c)
    return along_x + along_y


@triton.jit
def _laplacian(f: tensor, f_xp: tensor, f_yp: tensor, f_xm: tensor, f_ym: tensor) -> tensor:
    return ((f_xp - f) + (f_xm - f)) + ((f_yp - f) + (f_ym - f))


@triton.jit
def _grid(
    row: tensor, NUMBER: constexpr, entry: tensor, CELLS: constexpr, REAL: constexpr
) -> tensor:
    """One batch entry of an array that has the state's shape."""
    if CELLS * REAL.primitive_bitwidth % 128 == 0:
        start = aligned_array(row, NUMBER, REAL)
    else:
        start = array(row, NUMBER, REAL)
    return start + entry * CELLS


@jit_for_any_size
def forward_step(
    row: tensor,
    BITS: constexpr,
    NX: constexpr,
    NY: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    FIELDS: constexpr,
    U_STRIDE: constexpr,
    KAPPA_STRIDE: constexpr,
    DT_STRIDE: constexpr,
) -> None:
    """One forward step of one tile, from c to c'."""
    REAL: constexpr = tl.float64 if BITS == 64 else tl.float32
    entry, inside, here, xp, yp, xm, ym = locate(NX, NY, ROWS, COLUMNS)
    u_ptr = aligned_array(row, 0, REAL) + entry * U_STRIDE
    kappa_ptr = aligned_array(row, 1, REAL) + entry * KAPPA_STRIDE
    dt_ptr = aligned_array(row, 2, REAL) + entry * DT_STRIDE
    coupling = tl.load(array(row, 3, REAL))
    c_ptr = _grid(row, 4, entry, NX * NY, REAL)
    target_ptr = _grid(row, 5, entry, NX * NY, REAL)

    kappa = get(kappa_ptr, here, inside) if FIELDS else tl.load(kappa_ptr)
    dt = get(dt_ptr, here, inside) if FIELDS else tl.load(dt_ptr)
    c = get(c_ptr, here, inside)
    c_xp, c_yp = get(c_ptr, xp, inside), get(c_ptr, yp, inside)
    c_xm, c_ym = get(c_ptr, xm, inside), get(c_ptr, ym, inside)
    v = get(u_ptr, here, inside) * (1 + coupling * c)
    v_xm = get(u_ptr, xm, inside) * (1 + coupling * c_xm)
    v_ym = get(u_ptr, ym, inside) * (1 + coupling * c_ym)

    advected = _advective_divergence(v, v_xm, v_ym, c, c_xp, c_yp, c_xm, c_ym)
    rate = kappa * _laplacian(c, c_xp, c_yp, c_xm, c_ym) - advected
    tl.store(target_ptr + here, c + dt * rate, mask=inside)


@jit_for_any_size
def reverse_step(
    row: tensor,
    BITS: constexpr,
    NX: constexpr,
    NY: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    FIELDS: constexpr,
    U_STRIDE: constexpr,
    KAPPA_STRIDE: constexpr,
    DT_STRIDE: constexpr,
    GRAD_U: constexpr,
    GRAD_KAPPA: constexpr,
    GRAD_DT: constexpr,
) -> None:
    """One reverse step of one tile, from g to c_bar. It adds to the sums for u, kappa and dt."""
    REAL: constexpr = tl.float64 if BITS == 64 else tl.float32
    entry, inside, here, xp, yp, xm, ym = locate(NX, NY, ROWS, COLUMNS)
    u_ptr = aligned_array(row, 0, REAL) + entry * U_STRIDE
    kappa_ptr = aligned_array(row, 1, REAL) + entry * KAPPA_STRIDE
    dt_ptr = aligned_array(row, 2, REAL) + entry * DT_STRIDE
    coupling = tl.load(array(row, 3, REAL))
    c_ptr = _grid(row, 4, entry, NX * NY, REAL)
    target_ptr = _grid(row, 5, entry, NX * NY, REAL)
    g_ptr = _grid(row, 6, entry, NX * NY, REAL)

    c, u = get(c_ptr, here, inside), get(u_ptr, here, inside)
    c_xp, c_yp = get(c_ptr, xp, inside), get(c_ptr, yp, inside)
    c_xm, c_ym = get(c_ptr, xm, inside), get(c_ptr, ym, inside)
    w = 1 + coupling * c
    v = u * w
    v_xm = get(u_ptr, xm, inside) * (1 + coupling * c_xm)
    v_ym = get(u_ptr, ym, inside) * (1 + coupling * c_ym)

    # With uniform coefficients, h leaves out its factor dt until the store.
    g = get(g_ptr, here, inside)
    h = g
    h_xp, h_yp = get(g_ptr, xp, inside), get(g_ptr, yp, inside)
    h_xm, h_ym = get(g_ptr, xm, inside), get(g_ptr, ym, inside)
    if FIELDS:
        kappa = get(kappa_ptr, here, inside)
        h *= get(dt_ptr, here, inside)
        h_xp *= get(dt_ptr, xp, inside)
        h_yp *= get(dt_ptr, yp, inside)
        h_xm *= get(dt_ptr, xm, inside)
        h_ym *= get(dt_ptr, ym, inside)
        diffusion = _laplacian(
            kappa * h,
            get(kappa_ptr, xp, inside) * h_xp,
            get(kappa_ptr, yp, inside) * h_yp,
            get(kappa_ptr, xm, inside) * h_xm,
            get(kappa_ptr, ym, inside) * h_ym,
        )
    else:
        kappa, dt = tl.load(kappa_ptr), tl.load(dt_ptr)
        diffusion = kappa * _laplacian(h, h_xp, h_yp, h_xm, h_ym)

    ax, ay = h_xp - h, h_yp - h
    v_bar = ax * tl.where(v > 0, c, c_xp) + ay * tl.where(v > 0, c, c_yp)
    own = (v - tl.where(v > 0, 0, v)) * (ax + ay) + coupling * u * v_bar
    from_previous = tl.where(v_xm > 0, 0, v_xm) * (h - h_xm) + tl.where(v_ym > 0, 0, v_ym) * (
        h - h_ym
    )
    change = diffusion + own + from_previous
    if GRAD_U:
        accumulate(_grid(row, 7, entry, NX * NY, REAL), here, inside, w * v_bar)
    tl.store(target_ptr + here, g + (change if FIELDS else dt * change), mask=inside)

    if FIELDS:
        lap = _laplacian(c, c_xp, c_yp, c_xm, c_ym)
        if GRAD_KAPPA:
            accumulate(_grid(row, 8, entry, NX * NY, REAL), here, inside, h * lap)
        if GRAD_DT:
            rate = kappa * lap - _advective_divergence(v, v_xm, v_ym, c, c_xp, c_yp, c_xm, c_ym)
            accumulate(_grid(row, 9, entry, NX * NY, REAL), here, inside, g * rate)
    else:
        diffused = ax * (c_xp - c) + ay * (c_yp - c)
        if GRAD_KAPPA:
            accumulate_partial(array(row, 8, tl.float64), -dt * tl.sum(diffused))
        if GRAD_DT:
            accumulate_partial(array(row, 9, tl.float64), tl.sum(v * v_bar - kappa * diffused))
