"""The public call of the hand-written advection–diffusion stepper."""

import functools

import torch
from torch import Tensor

from revstep import _arguments, _backends, _function, _progress
from revstep._backends import Backend, untraced
from revstep.kernels.advection import load_stepper
from revstep.kernels.advection.stepper import AdvectionProgram, Problem, Wanted
from revstep.tape import options
from revstep.tape.options import Tape


def advection_diffusion(
    c: Tensor,
    u: Tensor | float,
    kappa: Tensor | float,
    dt: Tensor | float,
    steps: int,
    coupling: float = 0.1,
    *,
    tape: Tape | None = None,
    backend: Backend = "auto",
    progress: bool = False,
) -> Tensor:
    """Advance `c` by `steps` steps of upwind advection and diffusion on a doubly periodic grid.

    With [x+] and [x-] the next and previous entries along axis -2, and [y+], [y-] along axis -1::

        v  = u * (1 + coupling * c)
        fx = v * where(v > 0, c, c[x+])
        fy = v * where(v > 0, c, c[y+])
        c' = (c - dt * ((fx - fx[x-]) + (fy - fy[y-]))
                + dt * kappa * (c[x+] + c[x-] + c[y+] + c[y-] - 4 * c))

    The result is differentiable, once, in `c`, `u`, `kappa` and `dt`. If none of them requires a
    gradient, there is no tape.

    Args:
        c: The initial state, float32 or float64, of shape (..., nx, ny).
        u: The velocity. It, `kappa` and `dt` are numbers or tensors that broadcast against `c`.
        kappa: The diffusivity.
        dt: The time step.
        steps: How many steps to take; zero gives a copy of `c`.
        coupling: How strongly the state feeds back on the velocity.
        tape: How much to store, where, and how precisely. By default, what fits.
        backend: "triton", "c" or "torch" runs that back end or raises. "auto" takes Triton on a
            GPU and C on a CPU, and warns once if it must use PyTorch instead.
        progress: Show a bar for each pass.

    Returns:
        The final state, with the batch dimensions of all the arguments broadcast together.
    """
    return untraced(_advance)(c, u, kappa, dt, steps, coupling, tape, backend, progress)


def _advance(
    c: Tensor,
    u: Tensor | float,
    kappa: Tensor | float,
    dt: Tensor | float,
    steps: int,
    coupling: float,
    tape: Tape | None,
    backend: Backend,
    progress: bool,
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
    tape, progress = options.checked(tape), _arguments.flag("progress", progress)
    _function.refuse_transforms((c, *params.values()))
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
    state, tensors = (c if c.shape == shape else c.expand(shape),), tuple(params.values())
    if not steps or not shape.numel():
        # A sum of nothing gives each parameter its gradient of zero.
        return state[0] + sum(tensor[None][:0].sum() for tensor in tensors)
    program = AdvectionProgram(stepper, problem)
    with _progress.bar(progress, "forward", steps) as tick:
        if not any(map(_function.wants_gradient, state + tensors)):
            return _function.run_untaped(program, state, tensors, steps, tick)[0]
        return _function.run(program, state, tensors, range(steps), tape, progress, tick)[0]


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
