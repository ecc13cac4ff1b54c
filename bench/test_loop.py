"""The eager stepper beside the plain loop and per-step torch.utils.checkpoint."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import revstep
from bench import measure
from revstep.check import workload


def eager(c, u, kappa, dt, steps):
    return revstep.loop(workload.plain_step, c, u, kappa, dt, steps=steps, backend="torch")


def checkpointed(reentrant):
    step = functools.partial(checkpoint, workload.plain_step, use_reentrant=reentrant)
    return functools.partial(workload.plain_loop, step=step)


SYSTEMS = {
    "revstep, eager stepper": eager,
    "plain loop": workload.plain_loop,
    "checkpoint": checkpointed(False),
    "checkpoint, reentrant": checkpointed(True),
}


def prepare(system, n, steps):
    def run():
        # Through .backward(), since reentrant checkpoints refuse autograd.grad.
        c0, speed, kappa = workload.inputs(n, torch.float64, "cpu")
        u = speed * (0.5 + 0.5 * c0.tanh())
        value = SYSTEMS[system](c0, u, kappa, workload.DT, steps).square().sum()
        value.backward()
        return workload.Result(value.detach(), c0.grad, speed.grad, kappa.grad).summary()

    return run


def warmed(system, n, steps):
    """So that what the first step imports is not counted as the loop's memory."""
    prepare(system, 8, 2)()
    return prepare(system, n, steps)


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize(("n", "steps"), [(64, 229), (256, 500)])
def test_eager_stepper(compare, n, steps, system):
    added = measure.cold(warmed, system, n, steps)["added MiB"]
    run = prepare(system, n, steps)
    assert run() == pytest.approx(workload.EXPECTED[n, steps, 0.5], rel=1e-11)
    figures = {"added MiB": added, "tape MiB": steps * n * n * 8 / 2**20}
    compare(
        f"a plain PyTorch step, {n} x {n}, {steps} steps",
        system,
        run,
        7 if n == 64 else 3,
        **figures,
    )
