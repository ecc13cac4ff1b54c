"""Adds a side-by-side table to pytest-benchmark: ratios, memory and whatever else was recorded."""

import pytest
import torch

from bench import table

_figures = []


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def compare(benchmark):
    """Times `run` as `system` within `group`. Ratios are to the group's first system.

    Among the figures, `per` divides the time, and `bytes` is shown as a bandwidth.
    """

    def timed(group, system, run, rounds=None, **figures):
        benchmark.group = group
        if rounds is None:
            benchmark(run)
        else:
            benchmark.pedantic(run, rounds=rounds)
        if benchmark.stats:
            _record(group, system, benchmark.stats["min"], **figures)
        benchmark.extra_info.update(figures)

    return timed


@pytest.fixture
def record():
    """Adds a time that was taken elsewhere, as in other processes, to the table."""
    return _record


def _record(group, system, seconds, **figures):
    _figures.append({"group": group, "system": system, "seconds": seconds, **figures})
    table.save(_figures[-1])


def pytest_terminal_summary(terminalreporter):
    table.show(_figures, terminalreporter)
