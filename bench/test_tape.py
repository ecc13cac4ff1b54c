"""What budgets, files and rounding cost advection–diffusion at 256 × 256."""

import functools
import tempfile

import pytest
import torch

import revstep
from bench import measure
from revstep.check import workload
from tests.loop.support import plain_scan

COMPRESSED = (torch.float32, torch.float16, torch.bfloat16)
TAPES = {
    "full, 500 steps": (500, {}),
    "an eighth, 500 steps": (500, {"memory": 500 * 256**2 * 8 // 8}),
    "256 MiB, 20,000 steps": (20_000, {"memory": "256MiB"}),
    "on disk, 500 steps": (500, {"offload": tempfile.gettempdir()}),
    **{f"{dtype}, 500 steps": (500, {"dtype": dtype}) for dtype in COMPRESSED},
}


def generated(c, u, kappa, dt, steps, tape):
    return revstep.loop(workload.plain_step, c, u, kappa, dt, steps=steps, tape=tape)


SOLVERS = {"hand-written": revstep.advection_diffusion, "generated": generated}


def prepare(solver, steps, options):
    solve = functools.partial(SOLVERS[solver], tape=revstep.Tape(**options))
    inputs = workload.inputs(256, torch.float64, "cpu")
    return lambda: workload.value_and_gradient(solve, *inputs, steps)


@pytest.mark.parametrize("name", TAPES)
@pytest.mark.parametrize("solver", SOLVERS)
def test_tape(compare, solver, name):
    steps, options = TAPES[name]
    added = measure.cold(prepare, solver, steps, options)["added MiB"]
    run = prepare(solver, steps, options)
    ours, exact = run(), prepare(solver, steps, {"slots": 97})()
    assert ours.value == exact.value
    pairs = zip(ours[1:], exact[1:], strict=True)
    error = max(float((a - b).norm() / b.norm()) for a, b in pairs)
    assert error <= (torch.finfo(options["dtype"]).eps if "dtype" in options else 0)
    # Rounds of equal length, since the best of many short ones would catch the quietest moment.
    calls = 20_000 // steps if "offload" not in options else 4
    figures = {"added MiB": added, "gradient error": error, "per": steps * calls / 1000}
    group = f"tapes, {solver}, per 1,000 steps"
    compare(group, name, lambda: [run().value for _ in range(calls)], 3, **figures)


def test_no_tape(compare):
    inputs = workload.inputs(256, torch.float64, "cpu")
    run = functools.partial(workload.value_and_gradient, workload.plain_loop, *inputs, 500)
    assert run().summary() == pytest.approx(workload.EXPECTED[256, 500, 0.5], rel=1e-11)
    compare("tapes, generated, per 1,000 steps", "plain loop, 500 steps", run, 3, per=0.5)


def drift(u, x, k):
    return u + k * (u.roll(1) - u) + 0.01 * x * (1 - u), u


SHORT_RUNS = {
    "every=1": (revstep.scan, {}),
    "every=2": (revstep.scan, {"every": 2}),
    "slots=8": (revstep.scan, {"tape": revstep.Tape(slots=8)}),
    "slots=8, every=2": (revstep.scan, {"tape": revstep.Tape(slots=8), "every": 2}),
    "plain loop": (plain_scan, {}),
}


@pytest.mark.parametrize("name", SHORT_RUNS)
def test_short_runs(compare, name):
    """A step so light that any return to Python would be all of its time."""
    u, xs = torch.rand(256, dtype=torch.float64), torch.rand(2000, dtype=torch.float64)
    k, (scan, options) = u.new_tensor(0.1, requires_grad=True), SHORT_RUNS[name]

    def run(scan, **options):
        return torch.autograd.grad(scan(drift, u, xs, k, **options)[1].square().sum(), k)

    expected = run(plain_scan, every=options.get("every", 1))
    torch.testing.assert_close(run(scan, **options), expected)
    compare("256 cells, 2,000 steps", name, lambda: run(scan, **options), 9)
