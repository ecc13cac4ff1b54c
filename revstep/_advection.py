"""The public call of the hand-written advection–diffusion stepper."""

import functools

import torch
from torch import Tensor

from revstep import _arguments, _backends, _function
from revstep._backends import Backend, untraced
from revstep.kernels.advection import load_stepper
from revstep.kernels.advection.stepper import Problem, Wanted


def advection_diffusion(
    c: Tensor,
    u: Tensor | float,
    kappa: Tensor | float,
    dt: Tensor | float,
    steps: int,
    coupling: float = 0.1,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """Advance `c` by `steps` steps of upwind advection and diffusion on a doubly periodic grid.

    With [x+] and [x-] the next and previous entries along axis -2, and [y+], [y-] along axis -1::

        v  = u * (1 + coupling * c)
        fx = v * where(v > 0, c, c[x+])
        fy = v * where(v > 0, c, c[y+])
        c' = (c - dt * ((fx - fx[x-]) + (fy - fy[y-]))
                + dt * kappa * (c[x+] + c[x-] + c[y+] + c[y-] - 4 * c))

    The result is differentiable, once, in `c`, `u`, `kappa` and `dt`. If any of them requires a
    gradient, one state per step is kept on `c`'s device until the backward pass.

    Args:
        c: The initial state, float32 or float64, of shape (..., nx, ny).
        u: The velocity. It, `kappa` and `dt` are numbers or tensors that broadcast against `c`.
        kappa: The diffusivity.
        dt: The time step.
        steps: How many steps to take; zero gives a copy of `c`.
        coupling: How strongly the state feeds back on the velocity.
        backend: "triton", "c" or "torch" runs that back end or raises. "auto" takes Triton on a
            GPU and C on a CPU, and warns once if it must use PyTorch instead.

    Returns:
        The final state, with the batch dimensions of all the arguments broadcast together.
    """
    return untraced(_advance)(c, u, kappa, dt, steps, coupling, backend)


def _advance(
    c: Tensor,
    u: Tensor | float,
    kappa: Tensor | float,
    dt: Tensor | float,
    steps: int,
    coupling: float,
    backend: Backend,
) -> Tensor:
    c = _arguments.float_tensor("c", c)
    if c.ndim < 2 or 0 in c.shape[-2:]:
        raise ValueError(
            f"c must have shape (..., nx, ny) with nx and ny at least 1, got {tuple(c.shape)}; "
            "for one row of cells use c[None]"
        )
    params = {
        name: _arguments.operand(name, value, "c", c)
        for name, value in (("u", u), ("kappa", kappa), ("dt", dt))
    }
    steps = _arguments.step_count(steps)
    shape = c.shape
    for name, param in params.items():
        shape = _broadcast(name, param.shape, shape)

    problem = Problem(
        shape=shape,
        dtype=c.dtype,
        coupling=_arguments.real_number("coupling", coupling),
        fields=any(n != 1 for name in ("kappa", "dt") for n in params[name].shape[-2:]),
        wanted=Wanted(*map(_function.wants_gradient, params.values())),
    )
    stepper = _backends.select(backend, c.device, functools.partial(load_stepper, problem))
    state = (c if c.shape == shape else c.expand(shape),)
    # An empty batch has no cell to step, and kernels need not know about it.
    steps = steps if shape.numel() else 0
    return _function.run(functools.partial(stepper, problem), state, (*params.values(),), steps)[0]


def _broadcast(name: str, shape: torch.Size, state: torch.Size) -> torch.Size:
    """The state's shape once `shape` has joined it: the batch may grow, the grid may not."""
    rank = max(len(shape), len(state))
    theirs, ours = ((1,) * (rank - len(s)) + tuple(s) for s in (shape, state))
    joined = torch.Size(a if b == 1 else b for a, b in zip(theirs, ours, strict=True))
    if joined[-2:] != state[-2:] or any(
        a not in (1, n) for a, n in zip(theirs, joined, strict=True)
    ):
        raise ValueError(
            f"{name} has shape {tuple(shape)}, which does not broadcast to the state's "
            f"{tuple(state)}; each of its last two sizes must be the grid's or 1, and one value "
            f"per batch entry is {name}[..., None, None]"
        )
    return joined
