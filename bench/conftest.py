"""Adds a side-by-side table to pytest-benchmark: ratios, memory and whatever else was recorded."""

import json
import os
from collections import defaultdict

import pytest
import torch

_groups = defaultdict(dict)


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
    _groups[group][system] = (seconds, figures)
    _save({"group": group, "system": system, "seconds": seconds, **figures})


def _save(figure):
    """At once, so that a run that is cut short keeps what it has measured."""
    if file := os.environ.get("REVSTEP_FIGURES"):
        with open(file, "a") as figures:
            print(json.dumps(figure), file=figures)


def pytest_terminal_summary(terminalreporter):
    for group, systems in _groups.items():
        terminalreporter.section(group)
        ours = None
        for system, (best, figures) in systems.items():
            best /= figures.pop("per", 1)
            ours = ours or best
            if "bytes" in figures:
                figures["GB/s"] = figures.pop("bytes") / best / 1e9
            details = "".join(f"  {value:8.4g} {name}" for name, value in figures.items())
            terminalreporter.line(f"{system:<46}{best * 1e3:11.3f} ms {best / ours:8.2f}x{details}")
