"""The public call of the hand-written advection–diffusion stepper."""

from typing import cast

import torch
from torch import Tensor

from revstep.compiler.executor.advection import AdvectionLoop
from revstep.core import backends, checks, tracing
from revstep.core.backends import Backend, untraced
from revstep.core.specs import Leaves, Spec
from revstep.kernels.advection.torch_stepper import step
from revstep.runtime import operators, shape_inference, transforms
from revstep.runtime.kept import ALL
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
        return untraced(_run)(c, u, kappa, dt, steps, coupling, tape, backend, progress)
    params = [
        value if isinstance(value, Tensor) else c.new_full((), value) for value in (u, kappa, dt)
    ]
    text = f"{backend} {progress} {options.as_text(tape)}"
    return operators.call(_operator, [c, *params], [steps], [float(coupling)], text)[0]


def _run_operator(tensors: Leaves, integers: list[int], reals: list[float], text: str) -> Leaves:
    """The call again, from the arguments that `advection_diffusion` gave its operator."""
    c, u, kappa, dt = tensors
    backend, progress, tape = text.split(" ", 2)
    last = _run(
        c,
        u,
        kappa,
        dt,
        steps=integers[0],
        coupling=reals[0],
        tape=options.from_text(tape),
        backend=cast(Backend, backend),
        progress=progress == "True",
    )
    return (last,)


def _fake_operator(tensors: Leaves, *settings: object) -> Leaves:
    return (tensors[0].new_empty(torch.broadcast_shapes(*(tensor.shape for tensor in tensors))),)


_operator = operators.define("revstep::advection_diffusion", _run_operator, fake=_fake_operator)


def _run(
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
    c = _checked_state(c)
    params = {
        name: checks.operand(name, value, "c", c)
        for name, value in (("u", u), ("kappa", kappa), ("dt", dt))
    }
    steps = checks.step_count(steps)
    tape = options.checked(tape)
    progress = checks.flag("progress", progress)
    shape = c.shape
    for name, param in params.items():
        shape = _broadcast(name, param.shape, shape)
    coupling = checks.real_number("coupling", coupling)
    if c.shape != shape:
        c = c.expand(shape)
    u, kappa, dt = params.values()

    if not steps or not shape.numel() or shape_inference.is_running():
        backends.select(backend, c.device, lambda name: None)  # only to check that it can run
        # A sum of nothing gives each parameter its gradient of zero.
        return c + sum(param[None][:0].sum() for param in (u, kappa, dt))
    if tracing.is_recording():
        backends.unroll(backend, c.device)
        for _ in range(steps):
            c = step(c, u, kappa, dt, coupling)
        return c

    inputs = (c, u, kappa, dt)
    loop = AdvectionLoop(
        state_count=1,
        xs_count=0,
        steps=steps,
        kept=ALL,
        tape=tape,
        progress=progress,
        name="advection_diffusion",
        specs=tuple(map(Spec.of, inputs)),
        coupling=coupling,
        backend=backend,
    )
    with tracing.outside_selective_checkpoints():
        return transforms.run(loop, inputs)[0]


def _checked_state(c: object) -> Tensor:
    state = checks.float_tensor("c", c)
    if state.ndim < 2 or 0 in state.shape[-2:]:
        raise ValueError(
            f"c must have shape (..., nx, ny) with nx and ny at least 1, got {tuple(state.shape)}; "
            "for one row of cells use c[None]"
        )
    return state


def _broadcast(name: str, shape: torch.Size, state: torch.Size) -> torch.Size:
    """The state's shape once a parameter's has joined it: the batch may grow, the grid may not."""
    rank = max(len(shape), len(state))
    param_sizes = (1,) * (rank - len(shape)) + tuple(shape)
    state_sizes = (1,) * (rank - len(state)) + tuple(state)
    pairs = list(zip(param_sizes, state_sizes, strict=True))
    joined = torch.Size(theirs if ours == 1 else ours for theirs, ours in pairs)
    conflicts = any(theirs != ours and 1 not in (theirs, ours) for theirs, ours in pairs)
    if conflicts or joined[-2:] != state[-2:]:
        raise ValueError(
            f"{name} has shape {tuple(shape)}, which does not broadcast to the state's "
            f"{tuple(state)}; each of its last two sizes must be the grid's or 1, and one value "
            f"per batch entry is {name}[..., None, None]"
        )
    return joined
