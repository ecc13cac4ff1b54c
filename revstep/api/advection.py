"""The public call of the hand-written advection–diffusion stepper."""

from typing import cast

import torch
from torch import Tensor

from revstep.api import operators
from revstep.compiler.executor.advection import AdvectionLoop
from revstep.core import backends, checks, functorch, tracing
from revstep.core.backends import Backend, untraced
from revstep.core.specs import Leaves, Spec
from revstep.kernels.advection.torch_stepper import step
from revstep.runtime import transforms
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

    The result is differentiable in `c`, `u`, `kappa` and `dt`. If none of them requires a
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
    if not tracing.wants_loop_operator():
        return untraced(_advance)(c, u, kappa, dt, steps, coupling, tape, backend, progress)
    params = [
        value if isinstance(value, Tensor) else c.new_full((), value) for value in (u, kappa, dt)
    ]
    settings = f"{backend} {progress} {options.as_text(tape)}"
    return operators.call(_operator, [c, *params], [steps], [float(coupling)], settings)[0]


def _from_operator(tensors: Leaves, integers: list[int], reals: list[float], text: str) -> Leaves:
    backend, progress, tape = text.split(" ", 2)
    settings = (options.from_text(tape), cast(Backend, backend), progress == "True")
    c, u, kappa, dt = tensors
    return (_advance(c, u, kappa, dt, integers[0], reals[0], *settings),)


def _shape(tensors: Leaves, *settings: object) -> Leaves:
    return (tensors[0].new_empty(torch.broadcast_shapes(*(tensor.shape for tensor in tensors))),)


_operator = operators.define("revstep::advection_diffusion", _from_operator, _shape, None)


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
    c = checks.float_tensor("c", c)
    if c.ndim < 2 or 0 in c.shape[-2:]:
        raise ValueError(
            f"c must have shape (..., nx, ny) with nx and ny at least 1, got {tuple(c.shape)}; "
            "for one row of cells use c[None]"
        )
    params = {
        name: checks.operand(name, value, "c", c)
        for name, value in (("u", u), ("kappa", kappa), ("dt", dt))
    }
    steps = checks.step_count(steps)
    tape, progress = options.checked(tape), checks.flag("progress", progress)
    shape = c.shape
    for name, param in params.items():
        shape = _broadcast(name, param.shape, shape)

    tensors = (c if c.shape == shape else c.expand(shape), *params.values())
    system = AdvectionLoop(
        state_count=1,
        xs_count=0,
        steps=steps,
        every=1,
        tape=tape,
        progress=progress,
        specs=tuple(map(Spec.of, tensors)),
        coupling=checks.real_number("coupling", coupling),
        backend=backend,
    )
    if not steps or not shape.numel() or operators.wants_shapes_only():
        backends.select(backend, c.device, lambda name: None)
        # A sum of nothing gives each parameter its gradient of zero.
        return tensors[0] + sum(tensor[None][:0].sum() for tensor in tensors[1:])
    if tracing.is_recording():
        backends.unroll(backend, c.device)
        c, u, kappa, dt = tensors
        for _ in range(steps):
            c = step(c, u, kappa, dt, system.coupling)
        return c
    with tracing.outside_selective_checkpoints():
        return (
            transforms.run(system, tensors)
            if functorch.in_transform_or_forward_ad()
            else system.run(tensors)
        )[0]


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
