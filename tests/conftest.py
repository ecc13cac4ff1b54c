"""Runs each test that asks for `target` on every back end and device that this machine has."""

import contextlib
import importlib.util
import os
from typing import NamedTuple

import pytest
import torch

from revstep import _backends

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None

# Triton reads this when a kernel is defined, so one process either interprets or compiles.
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


class Target(NamedTuple):
    backend: str
    device: str

    @property
    def interpreted(self):
        """About 10 ms per program and step: keep the problem small."""
        return self == ("triton", "cpu")


TARGETS = [
    pytest.param(Target("c", "cpu"), id="c"),
    pytest.param(Target("torch", "cpu"), id="torch"),
    pytest.param(Target("triton", "cpu"), id="interpreter", marks=pytest.mark.interpreter),
    pytest.param(Target("triton", "cuda"), id="triton", marks=pytest.mark.gpu),
    pytest.param(Target("torch", "cuda"), id="torch-cuda", marks=pytest.mark.gpu),
]


def pytest_runtest_setup(item):
    marks = {mark.name for mark in item.iter_markers()}
    if "gpu" in marks and (not HAS_GPU or INTERPRETING):
        pytest.skip("needs a CUDA device, and TRITON_INTERPRET unset")
    if marks & {"interpreter", "compiles"} and not HAS_TRITON:
        pytest.skip("needs Triton")
    if "interpreter" in marks and not INTERPRETING:
        pytest.skip("needs TRITON_INTERPRET=1")


@pytest.fixture(params=TARGETS)
def target(request):
    """A back end and a device. Interpreted launches all go through the harness."""
    checks = contextlib.nullcontext()
    if request.param.interpreted:
        from tests.harness.interpreted import watch

        checks = watch()
    with checks:
        yield request.param


@pytest.fixture(autouse=True, scope="session")
def _private_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REVSTEP_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(autouse=True)
def _fresh_state():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    _backends.warn_once.cache_clear()
    yield
    torch.set_num_threads(threads)
