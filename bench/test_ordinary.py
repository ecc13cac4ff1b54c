"""Steps as people write them, through `scan` and through the loop that it replaces."""

import functools

import pytest
import torch

import revstep
from bench import measure
from bench.ordinary_steps import CASES

pytestmark = pytest.mark.filterwarnings("ignore:revstep. (running in plain|part of this step)")


def plain_scan(step, state, xs, steps):
    """It unbinds `xs` once and nests nothing, so it is as fast as a user's own."""
    ys = []
    for x in [None] * steps if xs is None else xs.unbind():
        state, y = step(state, x)
        ys.append(y)
    return state, None if ys[0] is None else torch.stack(ys)


SYSTEMS = {"revstep": revstep.scan, "plain loop": plain_scan}


def prepare(name):
    """For a process of its own, whose default dtype need not be put back."""
    torch.set_default_dtype(CASES[name].dtype)
    return functools.partial(CASES[name].build().gradients, revstep.scan)


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("name", CASES)
def test_ordinary(compare, name, system):
    case, figures = CASES[name], {}
    with case.problem() as problem:
        run = functools.partial(problem.gradients, SYSTEMS[system])
        if system == "revstep":
            assert problem.extent(revstep.explain) == case.extent
            figures["gradient error"] = case.check(run(), problem.gradients(plain_scan))
            figures["first s"] = measure.cold(prepare, name)["first s"]
        compare(f"{name}, {problem.steps} steps, fused: {case.extent}", system, run, 5, **figures)
