"""The advection–diffusion step and its adjoint on a GPU; stepper.py has the mathematics.

A program takes one tile of one batch entry. It reads neighbours by shifted loads, which the caches
serve, and recomputes their fluxes. So per cell, device memory sees 3 reals forward (c and u in, c'
out) and 6 in reverse (c, u, g and u_bar in; c_bar and u_bar out).

States are slices of stacks, `size` reals apart, and a launch names its slices by number. Real
scalars arrive in tensors, because Triton rounds Python floats to float32. Suffixes name
neighbours: xp is [x+] and ym is [y-].
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from revstep.kernels.tiles import accumulate, accumulate_partial, get, locate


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


@triton.jit(do_not_specialize=["source", "target"])
def forward_step(
    source: tensor,
    target: tensor,
    source_ptr: tensor,
    target_ptr: tensor,
    u_ptr: tensor,
    kappa_ptr: tensor,
    dt_ptr: tensor,
    coupling_ptr: tensor,
    u_stride: tensor,
    kappa_stride: tensor,
    dt_stride: tensor,
    size: tensor,
    NX: constexpr,
    NY: constexpr,
    FIELDS: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
) -> None:
    entry, inside, here, xp, yp, xm, ym = locate(NX, NY, ROWS, COLUMNS)
    c_ptr = source_ptr + source.to(tl.int64) * size + entry * NX * NY
    u_ptr += entry * u_stride
    kappa_ptr += entry * kappa_stride
    dt_ptr += entry * dt_stride

    coupling = tl.load(coupling_ptr)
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
    target_ptr += target.to(tl.int64) * size + entry * NX * NY
    tl.store(target_ptr + here, c + dt * rate, mask=inside)


@triton.jit(do_not_specialize=["source", "target", "step"])
def reverse_step(
    source: tensor,
    target: tensor,
    step: tensor,
    source_ptr: tensor,
    target_ptr: tensor,
    tape_ptr: tensor,
    u_bar_ptr: tensor,
    kappa_bar_ptr: tensor,
    dt_bar_ptr: tensor,
    u_ptr: tensor,
    kappa_ptr: tensor,
    dt_ptr: tensor,
    coupling_ptr: tensor,
    u_stride: tensor,
    kappa_stride: tensor,
    dt_stride: tensor,
    size: tensor,
    NX: constexpr,
    NY: constexpr,
    FIELDS: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
) -> None:
    """A `*_bar_ptr` of None leaves that gradient's arithmetic out of the binary."""
    entry, inside, here, xp, yp, xm, ym = locate(NX, NY, ROWS, COLUMNS)
    start = entry * NX * NY
    g_ptr = source_ptr + source.to(tl.int64) * size + start
    c_ptr = tape_ptr + step.to(tl.int64) * size + start
    u_ptr += entry * u_stride
    kappa_ptr += entry * kappa_stride
    dt_ptr += entry * dt_stride

    coupling = tl.load(coupling_ptr)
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
    kept = (v - tl.where(v > 0, 0, v)) * (ax + ay) + coupling * u * v_bar
    handed = tl.where(v_xm > 0, 0, v_xm) * (h - h_xm) + tl.where(v_ym > 0, 0, v_ym) * (h - h_ym)
    change = diffusion + kept + handed
    target_ptr += target.to(tl.int64) * size + start
    tl.store(target_ptr + here, g + (change if FIELDS else dt * change), mask=inside)

    if u_bar_ptr is not None:
        accumulate(u_bar_ptr + start, here, inside, w * v_bar)
    if FIELDS:
        lap = _laplacian(c, c_xp, c_yp, c_xm, c_ym)
        if kappa_bar_ptr is not None:
            accumulate(kappa_bar_ptr + start, here, inside, h * lap)
        if dt_bar_ptr is not None:
            advected = _advective_divergence(v, v_xm, v_ym, c, c_xp, c_yp, c_xm, c_ym)
            accumulate(dt_bar_ptr + start, here, inside, g * (kappa * lap - advected))
    else:
        diffused = ax * (c_xp - c) + ay * (c_yp - c)
        if kappa_bar_ptr is not None:
            accumulate_partial(kappa_bar_ptr, -dt * tl.sum(diffused))
        if dt_bar_ptr is not None:
            accumulate_partial(dt_bar_ptr, tl.sum(v * v_bar - kappa * diffused))
