"""What budgets, files and rounding cost advection_diffusion at 256 × 256."""

import functools
import tempfile

import pytest
import torch

import revstep
from bench import measure
from revstep import _workload

NARROW = (torch.float32, torch.float16, torch.bfloat16)
TAPES = {
    "full, 500 steps": (500, {}),
    "256 MiB, 20,000 steps": (20_000, {"memory": "256MiB"}),
    "on disk, 500 steps": (500, {"offload": tempfile.gettempdir()}),
    **{f"{dtype}, 500 steps": (500, {"dtype": dtype}) for dtype in NARROW},
}


def prepare(steps, options):
    solve = functools.partial(revstep.advection_diffusion, tape=revstep.Tape(**options))
    inputs = _workload.inputs(256, torch.float64, "cpu")
    return lambda: _workload.value_and_gradient(solve, *inputs, steps)


@pytest.mark.parametrize("name", TAPES)
def test_tape(compare, name):
    steps, options = TAPES[name]
    added = measure.cold(prepare, steps, options)["added MiB"]
    run = prepare(steps, options)
    ours, exact = run(), prepare(steps, {"slots": 97})()
    assert ours.value == exact.value
    pairs = zip(ours[1:], exact[1:], strict=True)
    error = max(float((a - b).norm() / b.norm()) for a, b in pairs)
    assert error <= (torch.finfo(options["dtype"]).eps if "dtype" in options else 0)
    # Rounds of equal length, since the best of many short ones would catch the quietest moment.
    calls = 20_000 // steps if "dtype" not in options and "offload" not in options else 4
    figures = {"added MiB": added, "gradient error": error, "per": steps * calls / 1000}
    compare(
        "tapes, per 1,000 steps", name, lambda: [run().value for _ in range(calls)], 5, **figures
    )
