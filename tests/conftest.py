"""Runs each test that asks for `target` on every back end and device that this machine has.

Without a GPU, Triton's interpreter runs the kernels. With --emulate-gpu they are compiled and go
through Triton's own launcher instead, to a stub driver that runs their PTX on the CPU.
"""

import contextlib
import gc
import importlib.util
import inspect
import os
from typing import NamedTuple

import pytest
import torch

from revstep.core import backends, cache, errors, progress
from revstep.kernels.c import background
from tests.harness import emulated, launch_plans, quick_builds
from tests.support import ROOT, STUB_DRIVER

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None

# The tests in these places are about what C is generated or how it is run, and get quick builds.
# All others build with the real flags, as do long ones. The examples run too many steps to gain.
QUICKLY_BUILT = (
    "api",
    "compiler/frontend",
    "compiler/test_composites.py",
    "compiler/test_debug.py",
    "compiler/test_products.py",
    "compiler/test_programs.py",
    "compiler/test_structures.py",
    "core",
    "eager",
    "loop",
    "runtime",
    "tape",
    "transforms",
    "test_docs.py",
)


class Target(NamedTuple):
    backend: str
    device: str

    @property
    def interpreted(self):
        """Triton on a CPU, at about 10 ms per program and step: keep the problem small."""
        return self == ("triton", "cpu")


TARGETS = [
    pytest.param(Target("c", "cpu"), id="c"),
    pytest.param(Target("torch", "cpu"), id="torch"),
    pytest.param(Target("triton", "cpu"), id="interpreter", marks=pytest.mark.interpreter),
    pytest.param(Target("triton", "cpu"), id="emulator", marks=pytest.mark.emulator),
    pytest.param(Target("triton", "cuda"), id="triton", marks=pytest.mark.gpu),
    pytest.param(Target("torch", "cuda"), id="torch-cuda", marks=pytest.mark.gpu),
]


def pytest_addoption(parser):
    parser.addoption("--emulate-gpu", action="store_true", help="run compiled Triton on the CPU")
    parser.addoption(
        "--launch-plan",
        choices=launch_plans.PLANS,
        default="tiny",
        help="plan Triton's launches as for grids of this size",
    )


def pytest_configure(config):
    os.environ[errors.STRICT_VARIABLE] = "1"  # a bug of ours fails the test, in subprocesses too
    os.environ[progress.QUIET_VARIABLE] = "1"  # on a busy machine, any build may be long
    for name in ("script", "trace"):
        if not hasattr(torch.jit, name):
            setattr(
                torch.jit, name, lambda *_, **__: pytest.skip("this PyTorch has no TorchScript")
            )
    # Triton reads this when a kernel is defined, so one process either interprets or compiles.
    if config.getoption("--emulate-gpu"):
        os.environ.pop("TRITON_INTERPRET", None)
        if STUB_DRIVER.exists():
            emulated.install()
    elif not HAS_GPU:
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(config, items):
    """Deselects what cannot run in this process, so that a skip always means something."""
    interpreting = os.environ.get("TRITON_INTERPRET") == "1"
    runnable = {
        "gpu": HAS_GPU and not interpreting,
        "interpreter": HAS_TRITON and interpreting,
        "emulator": config.getoption("--emulate-gpu"),
        "compiles": HAS_TRITON,
        "atomics": not config.getoption("--emulate-gpu"),  # the stub driver has none
    }
    kept, dropped = [], []
    for item in items:
        can_run = all(runnable.get(mark.name, True) for mark in item.iter_markers())
        if can_run and not _is_omitted(item):
            kept.append(item)
        else:
            dropped.append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


def _is_omitted(item):
    """Whether the test asks not to get this combination of its parameters."""
    parameters = dict(item.callspec.params) if hasattr(item, "callspec") else {}
    if "fused" in item.fixturenames:
        parameters["fused"] = parameters["target"]
        if parameters["target"].backend == "torch":
            return True
    for mark in item.iter_markers("omit"):
        condition = mark.kwargs["when"]
        if condition(*(parameters[name] for name in inspect.signature(condition).parameters)):
            return True
    return False


def pytest_collection_finish():
    """What is imported by now lasts the whole run, so no collection of garbage need walk it."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its own objects as leaked


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """A back end and a device. Interpreted launches all go through the harness."""
    checks = contextlib.nullcontext()
    if request.node.get_closest_marker("interpreter"):
        from tests.harness.interpreted import watch

        checks = watch(atomics=request.node.get_closest_marker("atomics") is not None)
    if request.node.get_closest_marker("emulator"):
        if not STUB_DRIVER.exists():
            pytest.skip("needs the stub driver named by $REVSTEP_STUB_DRIVER")
        from tests.harness.interpreted import poisoned

        checks = poisoned()
        monkeypatch.setattr(backends, "_check_device", lambda name, device: None)
    with checks, launch_plans.planned_as(request.config.getoption("--launch-plan")):
        yield request.param


@pytest.fixture
def fused(target):
    """The targets that fuse."""
    return target


@pytest.fixture(autouse=True, scope="session")
def _private_kernel_cache(tmp_path_factory):
    """One for the whole run, which its workers share. $REVSTEP_TEST_CACHE names one that lasts."""
    base = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base = base.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "REVSTEP_CACHE_DIR", os.environ.get("REVSTEP_TEST_CACHE", str(base / "kernels"))
        )
        yield
        background.cancel()  # or what they have built would go to the user's cache at exit


_last_test_built_quickly = False


@pytest.fixture(autouse=True)
def _build_flags(request):
    """Quick builds where they are allowed. Their kernels never reach a test of the real flags."""
    global _last_test_built_quickly
    allowed = any(request.path.is_relative_to(ROOT / "tests" / place) for place in QUICKLY_BUILT)
    quick = allowed and not request.node.get_closest_marker("long")
    if _last_test_built_quickly and not quick:
        cache.clear()
    _last_test_built_quickly = quick
    with quick_builds.enabled() if quick else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def _fresh_state():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    errors.warn_once.cache_clear()
    yield
    torch.set_num_threads(threads)
