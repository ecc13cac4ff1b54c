"""The fused compressible model."""

import pytest

from bench.gpu.timing import DEVICE, added_mib
from bench.test_compiler import COMPRESSIBLE, model

pytestmark = pytest.mark.gpu


def test_compressible(compare):
    """Target: 0.2 s."""
    run = model("revstep", device=DEVICE)
    assert run() == pytest.approx(COMPRESSIBLE, rel=2e-12, abs=1e-11)
    compare("compressible on the GPU, N = 64", "revstep", run, **{"added MiB": added_mib(run)})
