"""Long recurrences on a small state, where nearly all of the plain loop's time is overhead."""

import functools

import pytest
import torch

import revstep
from bench.ordinary_steps import Case, Problem
from bench.test_ordinary import SYSTEMS, plain_scan

STEPS = 10_000


def pendulum():
    """A damped, driven pendulum: two numbers of state."""
    damping = torch.tensor(0.5, requires_grad=True)

    def step(state, torque):
        angle, speed = state
        speed = speed + 0.01 * (torque - angle.sin() - damping * speed)
        angle = angle + 0.01 * speed
        return (angle, speed), angle

    first = (torch.tensor(1.0), torch.tensor(0.0))
    return Problem(step, lambda: first, STEPS, [damping], torch.randn(STEPS))


def reservoirs(basins=16):
    """Rain fills the soil of each basin, which spills into a store that drains to a river."""
    capacity = (50 + 100 * torch.rand(basins)).requires_grad_()
    drainage = (0.05 + 0.1 * torch.rand(basins)).requires_grad_()

    def step(state, rain):
        soil, store = state
        spilled = rain * (soil / capacity).clamp(max=1) ** 2
        soil = soil + rain - spilled - 2 * torch.tanh(soil / capacity)
        flow = drainage * store
        return (soil, store + spilled - flow), flow

    first = (torch.full((basins,), 30.0), torch.zeros(basins))
    return Problem(step, lambda: first, STEPS, [capacity, drainage], 4 * torch.rand(STEPS, basins))


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("build", [pendulum, reservoirs])
def test_recurrence(compare, build, system):
    case = Case(build)
    with case.problem() as problem:
        run = functools.partial(problem.gradients, SYSTEMS[system])
        if system == "revstep":
            assert problem.extent(revstep.explain) == case.extent
            case.check(run(), problem.gradients(plain_scan))
        compare(f"{build.__name__}, {STEPS} steps", system, run, 9 if system == "revstep" else 3)
