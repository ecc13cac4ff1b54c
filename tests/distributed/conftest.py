import pytest

from tests.distributed.ranks import Ranks


@pytest.fixture(scope="package")
def ranks():
    started = Ranks()
    yield started
    started.close()
