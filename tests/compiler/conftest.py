import pytest


@pytest.fixture
def fused(target):
    """The targets that fuse."""
    if target.backend == "torch":
        pytest.skip("PyTorch fuses nothing")
    return target
