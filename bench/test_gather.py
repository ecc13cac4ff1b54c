"""The CSR gather on the CPU, beside its peers."""

import pytest

from bench import gather_cases as cases


@pytest.mark.parametrize("system", ["revstep", *cases.PEERS])
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("case", cases.CASES, ids=str)
def test_gather(compare, case, backward, system):
    cases.measure(compare, case, backward, system, "cpu")
