"""The CSR gather against torch.sparse, and the Poisson solves that use it."""

import functools

import pytest

from bench import gather_cases as cases
from bench import test_poisson as solves
from bench.gpu.timing import DEVICE, finished

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("system", ["revstep", "torch.sparse"])
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("case", cases.CASES, ids=str)
def test_gather(compare, case, backward, system):
    """Target: ahead of torch.sparse."""
    cases.measure(compare, case, backward, system, DEVICE, finished)


@pytest.mark.parametrize("name", solves.SOLVES)
def test_poisson(compare, name):
    """Targets: 0.64 s for the star and 1.08 s for the Fichera corner."""
    solve, figures = solves.checked(name, functools.partial(solves.ours, device=DEVICE))
    compare(f"Poisson solve, {name}", "revstep", solve, 3, **figures)
