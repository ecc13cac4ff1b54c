"""The fused wave step."""

import pytest

from bench.gpu.timing import DEVICE, added_mib
from bench.test_waves import CASES, check, prepare

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("system", ["revstep", "eager", "Deepwave"])
@pytest.mark.parametrize("case", CASES)
def test_waves(compare, case, system):
    solve = prepare(system, case, DEVICE)
    check(solve, case)
    run = lambda: solve()[1].sum().item()  # noqa: E731
    compare(f"waves on the GPU, {case}", system, run, 5, **{"added MiB": added_mib(run)})
