"""Timing under pytest-xdist. Workers compile and check side by side, and are timed one at a time.

Compiling takes most of a run, and a GPU's host has many cores. While one worker is timed the others
are paused, so it has the card and the host to itself.
"""

import contextlib
import fcntl
import os
import signal
import time

import pytest

from bench import table

# A system is timed for at least two rounds, and for no more once this many seconds have passed.
ENOUGH_SECONDS = 0.3
MOST_ROUNDS = 100

# The time for what the other workers have queued on the card to finish.
DRAIN_SECONDS = 0.03

_figures = []


@pytest.fixture(scope="session")
def workers(tmp_path_factory):
    """A folder that has a file for each worker of this run, named by its process id."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "workers"
    folder.mkdir(exist_ok=True)
    own = folder / str(os.getpid())
    own.touch()
    yield folder
    with _locked(folder):
        own.unlink()


@contextlib.contextmanager
def _locked(folder):
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _send(processes, number):
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, number)


@contextlib.contextmanager
def alone(workers):
    """A context in which the other workers are paused."""
    with _locked(workers):
        others = {int(file.name) for file in workers.iterdir()} - {os.getpid()}
        try:
            _send(others, signal.SIGSTOP)
            time.sleep(DRAIN_SECONDS if others else 0)
            yield
        finally:
            _send(others, signal.SIGCONT)


def best_time(run, rounds):
    times = []
    while len(times) < rounds and (len(times) < 2 or sum(times) < ENOUGH_SECONDS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


@pytest.fixture
def compare(request, workers):
    """As for the benchmarks on a CPU. `run` must return only when the card has finished."""

    def timed(group, system, run, rounds=None, **figures):
        with alone(workers):
            seconds = best_time(run, rounds or MOST_ROUNDS)
        figure = {"group": group, "system": system, "seconds": seconds, **figures}
        table.save(figure)
        position = request.session.items.index(request.node)
        request.node.user_properties.append(("figure", (position, figure)))

    return timed


def pytest_runtest_logreport(report):
    """A worker's figures reach the main process in its reports."""
    if report.when == "call":
        _figures.extend(value for name, value in report.user_properties if name == "figure")


def pytest_terminal_summary(terminalreporter):
    in_order = sorted(_figures, key=lambda entry: entry[0])
    table.show([figure for _, figure in in_order], terminalreporter)
