"""No sample of PyTorch's operator database is wrong as a step, and the manual's list is current."""

import pytest

from tests.compiler import opinfo

pytestmark = pytest.mark.long

PARTS = 16


@pytest.mark.parametrize("part", range(PARTS))
def test_no_sample_is_wrong(part):
    faults = [fault for op in opinfo.operators()[part::PARTS] for fault in opinfo.faults_of(op)]
    assert not faults, "\n".join(faults)


def test_the_manuals_list_is_current():
    written = opinfo.PAGE.read_text()
    if f"PyTorch {opinfo.release()} " not in written or opinfo.all_samples():
        pytest.skip("the list was made from other samples")
    assert written == opinfo.page(), "run python -m tests.compiler.opinfo"
