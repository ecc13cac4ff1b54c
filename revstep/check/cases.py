"""One small problem for each kind of kernel, written against the public calls.

Compiling is most of the cost, so the cases that vary the tape or the run share the stencil's
kernels. Each returns its largest error in words, or raises.
"""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import revstep
from revstep.check.compare import (
    Comparison,
    Named,
    assert_close,
    values_and_gradients,
    with_gradients,
)
from revstep.check.target import SkippedError, Target
from revstep.check.worker import Job
from revstep.check.workload import plain_step

_STEPS = 11
_LONG_RUN = 229


def advection(target: Target, dtype: torch.dtype, *, fields: bool) -> str:
    """The hand-written kernels. With `fields`, kappa and dt vary from cell to cell."""
    inputs = _advection_inputs(target, dtype, target.grid if fields else ())
    c, u, kappa, dt = inputs.values()
    actual = revstep.advection_diffusion(c, u, kappa, dt, _STEPS, backend=target.backend)
    expected = _plain_loop(plain_step, c, u, kappa, dt, steps=_STEPS)
    return assert_close(values_and_gradients({"c": actual}, {"c": expected}, inputs))


def gather(target: Target, dtype: torch.dtype, *, weighted: bool) -> str:
    """A CSR gather, with weights and the kernel for their gradient, or else with signed indices."""
    lengths = torch.randint(0, 9, (307,))
    lengths[5] = 1500  # cut into pieces
    offsets, rows, columns = _random_pattern(lengths, 211, target)
    inputs = {"x": target.uniform(-1, 1, 3, 211, dtype=dtype)}
    if weighted:
        weights = target.uniform(-1, 1, len(columns), dtype=dtype)
        inputs["weights"] = weights
        csr = revstep.CSR(offsets, columns, 211)
        actual = csr(inputs["x"], weights, backend=target.backend)
    else:
        weights = torch.where(columns % 2 == 0, 1, -1).to(dtype)
        signed = torch.where(weights < 0, -1 - columns, columns)
        actual = revstep.csr_gather(
            inputs["x"], offsets, signed, signed=True, backend=target.backend
        )
    expected = actual.new_zeros(3, 307).index_add(1, rows, weights * inputs["x"][:, columns])
    return assert_close(values_and_gradients({"y": actual}, {"y": expected}, inputs))


def stencil(
    target: Target,
    dtype: torch.dtype = torch.float64,
    tape: revstep.Tape | None = None,
    tolerance: float | None = None,
) -> str:
    """The generated kernels of the demonstration's step, on `tape`."""
    inputs = _advection_inputs(target, dtype)
    return assert_close(_compare_loop(target, plain_step, inputs, tape=tape), tolerance=tolerance)


def stencil_on_disk(target: Target) -> str:
    """The same, with most of the tape in a file."""
    with tempfile.TemporaryDirectory(prefix="revstep-") as folder:
        return stencil(target, tape=revstep.Tape(slots=4, offload=folder))


def long_runs(target: Target) -> str:
    """Runs that are long enough for CUDA graphs, whose replays must pick up new tensors."""
    if target.interpreted:
        raise SkippedError("too slow in Triton's interpreter")
    comparisons = []
    for _ in range(3):
        inputs = _advection_inputs(target, torch.float64)
        generated = _compare_loop(target, plain_step, inputs, steps=_LONG_RUN)
        c, u, kappa, dt = inputs.values()
        actual = revstep.advection_diffusion(c, u, kappa, dt, _LONG_RUN, backend=target.backend)
        hand_written = Comparison(with_gradients({"result": actual}, inputs), generated.expected)
        comparisons += [generated, hand_written]
    return assert_close(*comparisons)


def boundary_conditions(target: Target) -> str:
    """Padding, and writes to the edges of the grid."""

    def step(u: Tensor, kappa: Tensor) -> Tensor:
        p = F.pad(u[None], (1, 1, 1, 1), mode="replicate")[0]
        new = u + kappa * (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * u)
        new[0] = 0
        new[1:-1, -1] = new[1:-1, -2] * 0.5
        return new

    inputs = {
        "u": target.uniform(-1, 1, *target.grid),
        "kappa": target.uniform(0.1, 0.2, *target.grid),
    }
    return assert_close(_compare_loop(target, step, inputs))


def reductions(target: Target) -> str:
    """A mean of the whole grid, and one of each row."""

    def step(u: Tensor, rate: Tensor) -> Tensor:
        return u + rate * (u.roll(1, 0) * u.square().mean() - u.mean(1, keepdim=True))

    inputs = {"u": target.uniform(0, 1, *target.grid), "rate": target.uniform(0.1, 0.2)}
    return assert_close(_compare_loop(target, step, inputs))


def stages(target: Target, shape: tuple[int, int], *, coupled: bool) -> str:
    """Several stages and a clock. Rows that are not `coupled` are the members of an ensemble.

    The shape decides how a GPU runs them: in one program, in a program for some members, in
    launches that overlap with the next reverse step's, or in wide tiles.
    """
    if not target.device.startswith("cuda"):
        shape = (11, 19)
    axes = (0, 1) if coupled else (1,)

    def step(state: tuple[Tensor, Tensor], rate: Tensor) -> tuple[Tensor, Tensor]:
        u, time = state
        for _ in range(2):
            flux = (u * u.roll((1,) * len(axes), axes)).tanh()
            u = u + 0.2 * rate * time * (flux.roll(-1, 1) - flux)
            u = u / (0.5 + u.square().mean(axes, keepdim=True))
        return u, time + 0.125

    inputs = {"u": target.uniform(-1, 1, *shape), "rate": target.uniform(0.1, 0.2, *shape)}
    u, rate = inputs.values()
    state = (u, u.new_ones(()))
    target.require_fused(step, state, rate, steps=_STEPS)
    actual, _ = revstep.loop(step, state, rate, steps=_STEPS, backend=target.backend)
    expected, _ = _plain_loop(step, state, rate, steps=_STEPS)
    return assert_close(values_and_gradients({"u": actual}, {"u": expected}, inputs))


def points(target: Target) -> str:
    """Sources and receivers at a few cells, one of which is listed twice."""
    nx, ny = target.grid
    rows, columns = torch.tensor([[3, 7, 3, nx - 1], [5, 0, 5, ny - 1]], device=target.device)

    def step(u: Tensor, pulse: Tensor) -> tuple[Tensor, Tensor]:
        new = (0.5 * (u + u.roll(1, 1))).index_put((rows, columns), pulse, accumulate=True)
        return new, u[rows, columns]

    inputs = {"u": target.uniform(-1, 1, *target.grid), "xs": target.uniform(-1, 1, _STEPS, 4)}
    return assert_close(_compare_scan(target, step, inputs, every=1))


def scan_every(target: Target) -> str:
    """A scan with an input at every step, and an output at every third."""

    def step(u: Tensor, force: Tensor) -> tuple[Tensor, Tensor]:
        new = u + 0.1 * (u.roll(-1, 0) - u * u) + force
        return new, new * u

    inputs = {
        "u": target.uniform(0, 1, *target.grid),
        "xs": target.uniform(0, 0.1, _STEPS, *target.grid),
    }
    return assert_close(_compare_scan(target, step, inputs, every=3))


def mesh(target: Target) -> str:
    """A gather on a random sparse pattern, inside a fused step."""
    offsets, rows, columns = _random_pattern(torch.randint(0, 7, (1009,)), 1009, target)
    csr = revstep.CSR(offsets, columns, 1009)

    def step(u: Tensor, weights: Tensor) -> Tensor:
        result: Tensor = u + 0.1 * (csr(u, weights) - u * u)
        return result

    def plain(u: Tensor, weights: Tensor) -> Tensor:
        return u + 0.1 * (torch.zeros_like(u).index_add(0, rows, weights * u[columns]) - u * u)

    inputs = {"u": target.uniform(0, 1, 1009), "weights": target.uniform(0, 0.3, len(columns))}
    return assert_close(_compare_loop(target, step, inputs, plain=plain))


def particles(target: Target) -> str:
    """Particles that add to a grid at computed indices and read it, with a count and a latch."""

    def step(state: tuple[Tensor, ...], charge: Tensor) -> tuple[Tensor, ...]:
        x, count, latched = state
        cell = (count + (x * 16).long()) % 13
        field = x.new_zeros(13).index_add(0, cell, charge * x)
        x = torch.where(latched, x, 0.9 * x + 0.01 * field[cell])
        return x, count + (x > 0.5), latched | (count > 6)

    inputs = {"x": target.uniform(0, 1, 211), "charge": target.uniform(-1, 1, 211)}
    count = torch.zeros(211, dtype=torch.int64, device=target.device)
    state: tuple[Tensor, ...] = (inputs["x"], count, count.bool())
    target.require_fused(step, state, inputs["charge"], steps=_STEPS)
    actual = revstep.loop(step, state, inputs["charge"], steps=_STEPS, backend=target.backend)
    expected = _plain_loop(step, state, inputs["charge"], steps=_STEPS)
    return assert_close(values_and_gradients({"x": actual[0]}, {"x": expected[0]}, inputs))


_UNARY = (
    "sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p erf sigmoid sin cos tan asin acos "
    "atan sinh cosh tanh asinh atanh"
)

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(torch, name) for name in _UNARY.split()},
    "acosh": lambda x: torch.acosh(x + 1),
    "pow": lambda x: (x + 2) ** x,
    "atan2": lambda x: torch.atan2(x, 2 - x),
    "hypot": lambda x: torch.hypot(x, x + 1),
    "sqrt of denormals": torch.sqrt,
}


def functions(target: Target, dtype: torch.dtype) -> str:
    """The mathematical functions, each on a leaf of its own that is compared cell by cell.

    Near 1, a derivative such as asin's magnifies a difference in rounding tenfold.
    """

    def step(state: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: _FUNCTIONS[name](x) for name, x in state.items()}

    state = {name: target.uniform(0.05, 0.95, 67, dtype=dtype) for name in _FUNCTIONS}
    denormals = torch.finfo(dtype).tiny * torch.logspace(-6, 1, 67, dtype=dtype)
    state["sqrt of denormals"] = denormals.to(target.device).requires_grad_()
    target.require_fused(step, state, steps=1)
    actual = revstep.loop(step, state, steps=1, backend=target.backend)
    comparison = values_and_gradients(actual, step(state), state)
    return assert_close(comparison, tolerance=100 * torch.finfo(dtype).eps, cellwise=True)


def partly_fused(target: Target) -> str:
    """Generated kernels on both sides of an FFT, which stays in PyTorch."""

    def step(u: Tensor, rate: Tensor) -> Tensor:
        v = u + rate * (u.roll(1, 0) - u).tanh()
        smooth: Tensor = torch.fft.irfft(torch.fft.rfft(v)[:, :9], target.grid[1])
        return v + rate * (smooth - v.roll(-1, 1) * v)

    inputs = {"u": target.uniform(0, 1, *target.grid), "rate": target.uniform(0.1, 0.2)}
    return assert_close(_compare_loop(target, step, inputs, wholly=False))


def eager_stepper(target: Target) -> str:
    """A step that stays in PyTorch and draws random numbers, which a recomputation must repeat."""

    def step(u: Tensor, rate: Tensor) -> Tensor:
        return u + rate * torch.rand_like(u) * u.roll(1, 0).sin()

    single = functools.partial(target.uniform, dtype=torch.float32)
    inputs = {"u": single(0, 1, *target.grid), "rate": single(0.1, 0.2)}
    u, rate = inputs.values()
    torch.manual_seed(2)
    actual = revstep.loop(step, u, rate, steps=_STEPS, backend="torch", tape=revstep.Tape(slots=3))
    torch.manual_seed(2)
    expected = _plain_loop(step, u, rate, steps=_STEPS)
    return assert_close(values_and_gradients({"u": actual}, {"u": expected}, inputs))


def tangents(target: Target) -> str:
    """Forward mode, by `torch.func.jvp`."""
    primals = tuple(leaf.detach() for leaf in _advection_inputs(target, torch.float64).values())
    directions = tuple(torch.rand_like(leaf) for leaf in primals)

    def derivative(loop: Callable[..., Tensor]) -> Named:
        solve = functools.partial(loop, plain_step, steps=_STEPS)
        value, tangent = torch.func.jvp(solve, primals, directions)[:2]
        return {"result": value, "tangent": tangent}

    target.require_fused(plain_step, *primals, steps=_STEPS)
    actual = derivative(functools.partial(revstep.loop, backend=target.backend))
    return assert_close(Comparison(actual, derivative(_plain_loop)))


def batches(target: Target) -> str:
    """A batch of gradients, by `torch.vmap`."""
    c, u, _, dt = (leaf.detach() for leaf in _advection_inputs(target, torch.float64).values())
    kappas = target.uniform(0.1, 0.5, 3).detach()

    def ensemble(loop: Callable[..., Tensor]) -> Named:
        def loss(kappa: Tensor) -> Tensor:
            return loop(plain_step, c, u, kappa, dt, steps=_STEPS).square().sum()

        gradients, losses = torch.func.vmap(torch.func.grad_and_value(loss))(kappas)
        return {"losses": losses, "gradient of kappa": gradients}

    target.require_fused(plain_step, c, u, kappas[0], dt, steps=_STEPS)
    actual = ensemble(functools.partial(revstep.loop, backend=target.backend))
    return assert_close(Comparison(actual, ensemble(_plain_loop)))


def _advection_inputs(target: Target, dtype: torch.dtype, shape: tuple[int, ...] = ()) -> Named:
    """`shape` is kappa's and dt's. u has both signs, and c is too small to change either."""
    return {
        "c": target.uniform(-1, 1, *target.grid, dtype=dtype),
        "u": target.uniform(-1, 1, *target.grid, dtype=dtype),
        "kappa": target.uniform(0.3, 0.5, *shape, dtype=dtype),
        "dt": target.uniform(0.02, 0.05, *shape, dtype=dtype),
    }


def _random_pattern(lengths: Tensor, size: int, target: Target) -> tuple[Tensor, ...]:
    """Offsets for rows of these lengths, then each entry's row and its random column."""
    rows = torch.repeat_interleave(lengths)
    arrays = (F.pad(lengths.cumsum(0), (1, 0)), rows, torch.randint(size, rows.shape))
    return tuple(array.to(target.device) for array in arrays)


def _plain_loop(step: Callable[..., Any], state: Any, *args: Any, steps: int) -> Any:
    for _ in range(steps):
        state = step(state, *args)
    return state


def unknown_length(target: Target) -> str:
    """A `while_loop` whose time step comes from a maximum."""

    def step(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        u, time = state
        dt = 0.4 / u.abs().amax()
        return u - dt * u * (u - u.roll(1, -1)), time + dt

    def before_end(state: tuple[Tensor, Tensor]) -> Tensor:
        return state[1] < 4

    inputs = {"u": target.uniform(0.5, 1, *target.grid)}
    state = (inputs["u"], inputs["u"].new_zeros(()))
    target.require_fused(step, state, steps=_STEPS)
    actual, _ = revstep.while_loop(before_end, step, state, backend=target.backend)
    while before_end(state):
        state = step(state)
    return assert_close(values_and_gradients({"u": actual}, {"u": state[0]}, inputs))


def inner_loop(target: Target) -> str:
    """A loop inside the step."""

    def step(u: Tensor, kappa: Tensor, loop: Callable[..., Tensor] = revstep.loop) -> Tensor:
        return loop(lambda v: v + kappa * (v.roll(1, -1) - v) * u, u.sin(), steps=5)

    inputs = {"u": target.uniform(0, 1, *target.grid), "kappa": target.uniform(0.1, 0.2)}
    plain = functools.partial(step, loop=_plain_loop)
    return assert_close(_compare_loop(target, step, inputs, steps=3, plain=plain))


def linear_solve(target: Target) -> str:
    """Conjugate gradients, beside a dense solve."""

    def operator(x: Tensor, k: Tensor) -> Tensor:
        flux = k * (x.roll(-1, -1) - x)
        return x - flux + flux.roll(1, -1)

    inputs = {"b": target.uniform(-1, 1, 211), "k": target.uniform(0.1, 0.3, 211)}
    b, k = inputs.values()
    actual = revstep.solve(operator, b, k, rtol=1e-12, backend=target.backend)
    expected = torch.linalg.solve(operator(torch.diag(torch.ones_like(b)), k), b)
    return assert_close(
        values_and_gradients({"x": actual}, {"x": expected}, inputs), tolerance=1e-9
    )


def _compare_loop(
    target: Target,
    step: Callable[..., Tensor],
    inputs: Named,
    *,
    steps: int = _STEPS,
    plain: Callable[..., Tensor] | None = None,
    wholly: bool = True,
    tape: revstep.Tape | None = None,
) -> Comparison:
    """`loop` beside the plain loop. `inputs` are the state and then the step's other arguments."""
    state, *args = inputs.values()
    target.require_fused(step, state, *args, steps=steps, wholly=wholly)
    actual = revstep.loop(step, state, *args, steps=steps, tape=tape, backend=target.backend)
    expected = _plain_loop(plain or step, state, *args, steps=steps)
    return values_and_gradients({"result": actual}, {"result": expected}, inputs)


def _compare_scan(
    target: Target, step: Callable[..., Any], inputs: Named, every: int
) -> Comparison:
    """`scan` beside the plain loop. `inputs` are the state and xs."""
    state, xs = inputs.values()
    target.require_fused(step, state, xs=xs, every=every)
    last, kept = revstep.scan(step, state, xs, every=every, backend=target.backend)
    ys = []
    for x in xs:
        state, y = step(state, x)
        ys.append(y)
    expected = {"result": state, "ys": torch.stack(ys[every - 1 :: every])}
    return values_and_gradients({"result": last, "ys": kept}, expected, inputs)


# By the names that the report gives them.
CASES: dict[str, Job] = {
    "advection, float64": functools.partial(advection, dtype=torch.float64, fields=False),
    "advection, float32 fields": functools.partial(advection, dtype=torch.float32, fields=True),
    "gather and products, float64": functools.partial(gather, dtype=torch.float64, weighted=True),
    "signed gather, float32": functools.partial(gather, dtype=torch.float32, weighted=False),
    "stencil, float64": stencil,
    "stencil, float32": functools.partial(stencil, dtype=torch.float32),
    "boundary conditions": boundary_conditions,
    "reductions": reductions,
    "stages, small grid": functools.partial(stages, shape=(23, 29), coupled=True),
    "stages, middling grid": functools.partial(stages, shape=(131, 127), coupled=True),
    "stages, large grid": functools.partial(stages, shape=(523, 512), coupled=True),
    "stages, ensemble": functools.partial(stages, shape=(1009, 37), coupled=False),
    "points": points,
    "mesh": mesh,
    "particles": particles,
    "functions, float64": functools.partial(functions, dtype=torch.float64),
    "functions, float32": functools.partial(functions, dtype=torch.float32),
    "partly fused step": partly_fused,
    "eager stepper": eager_stepper,
    "scan with every": scan_every,
    "while_loop": unknown_length,
    "loop inside a step": inner_loop,
    "solve": linear_solve,
    "tape of few slots": functools.partial(stencil, tape=revstep.Tape(slots=2)),
    "tape on the host": functools.partial(stencil, tape=revstep.Tape(offload="cpu")),
    "tape on disk": stencil_on_disk,
    "rounded tape": functools.partial(
        stencil, tape=revstep.Tape(dtype=torch.float32), tolerance=1e-5
    ),
    "tangents": tangents,
    "batches": batches,
    "long runs, repeated": long_runs,
}
