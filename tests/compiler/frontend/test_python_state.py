"""A step that changes Python state is never fused. One that only holds or reads it is."""

import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import inspect
import io
import logging
import math
import os
import pathlib
import random
import sys
import threading
import time
import warnings

import numpy as np
import pytest
import torch
from tqdm import tqdm

import revstep
from revstep.compiler.frontend import recording
from revstep.eager.python_state.snapshot import Snapshot
from tests.compiler.frontend.counters import COUNTERS
from tests.loop.support import assert_drop_in, leaf, plain_loop, plain_scan
from tests.support import slow_are_long


@pytest.fixture(autouse=True)
def _no_counter_is_left_behind():
    yield
    os.environ.pop("REVSTEP_TEST_TICKS", None)
    vars(math).pop("revstep_test_ticks", None)


def switched(tick):
    """The counter makes no difference to the calls that are traced."""
    return lambda u: u * (2.0 if tick() < 5 else 3.0)


@pytest.mark.parametrize("place", slow_are_long(COUNTERS, {"global_by_a_computed_name"}))
def test_a_counter_is_found_wherever_it_is_kept(place):
    u = torch.ones(3, dtype=torch.float64)
    for _ in range(2):  # the second call finds what the first has cached
        revstep.core.errors.warn_once.cache_clear()
        with pytest.warns(RuntimeWarning, match="plain PyTorch.*(carry|pass)"):
            result = revstep.loop(switched(COUNTERS[place]()), u, steps=7)
        assert result.tolist() == [2**4 * 3**3] * 3


@pytest.mark.parametrize(
    "place", ["cell", "end of a long array", "generator", "position_in_a_file"]
)
def test_a_counter_on_the_other_entry_points(place):
    u, make = torch.ones(3, dtype=torch.float64), lambda: switched(COUNTERS[place]())
    assert revstep.explain(make(), u, steps=7).backend == "torch"
    with pytest.raises(RuntimeError, match="backend='c' cannot run"):
        revstep.loop(make(), u, steps=7, backend="c")

    def scanned(solve):
        return solve(lambda u, x, step: (step(u) + x, u), u, torch.arange(7.0), make())

    with pytest.warns(RuntimeWarning, match="plain PyTorch"):
        torch.testing.assert_close(scanned(revstep.scan), scanned(plain_scan))

    def solver(solve):
        step = make()
        return lambda u: solve(step, u, steps=7)

    with warnings.catch_warnings(action="ignore"):
        with pytest.raises(NotImplementedError, match="Python state"):
            torch.func.vjp(solver(revstep.loop), u)
        if place in ("generator", "position_in_a_file"):  # the trace stops before it uses them
            ours, plain = (
                torch.func.jvp(solver(s), (u,), (u,)) for s in (revstep.loop, plain_loop)
            )
            torch.testing.assert_close(ours, plain)
        else:
            with pytest.raises(NotImplementedError, match="Python state"):
                torch.func.jvp(solver(revstep.loop), (u,), (u,))


def test_a_counter_in_a_step_that_a_transform_cannot_trace():
    tick, u = COUNTERS["cell"](), torch.ones(3)
    step = lambda u: u * tick() if u.sum() > 0 else u  # noqa: E731
    counted_first = lambda u: step(u * tick())  # noqa: E731
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(NotImplementedError, match="state"),
    ):
        torch.func.jvp(lambda u: revstep.loop(counted_first, u, steps=3), (u,), (u,))


@pytest.mark.parametrize(
    ("read", "name"),
    [
        (lambda: time.time(), "`time`"),
        (lambda: datetime.datetime.now().year, "the date and time"),
        (lambda: os.urandom(1)[0], "`urandom`"),
        (lambda: np.random.default_rng().random(), "`default_rng` with no seed"),
        (lambda: len(pathlib.Path(__file__).read_text()), "`open`"),
        (lambda: eval("1"), "`eval`"),
    ],
)
def test_what_cannot_be_inspected_is_named(read, name):
    unfused = revstep.explain(lambda u: u * (2.0 if read() >= 0 else 3.0), leaf(3), steps=2).unfused
    assert f"it uses {name}, whose state cannot be inspected" in unfused


def test_the_warning_names_the_object_and_the_cure():
    source = np.zeros(999)

    def step(u):
        source[-1] += 1
        return u * 2.0

    with pytest.warns(RuntimeWarning, match=r"`source` changes.*test_python_state.*carry what"):
        revstep.loop(step, torch.ones(3), steps=3)


class Scheme(enum.Enum):
    EXPLICIT = 1


@dataclasses.dataclass
class Model:
    held: object
    rate: float = 0.5
    verbose: bool = False

    def step(self, u):
        if self.verbose:
            print(time.time(), next(self.held))
        return u * self.rate

    def __len__(self):
        return len(self.held)


class Net(torch.nn.Module):
    def __init__(self, held):
        super().__init__()
        self.held, self.rate, self.layers = held, 0.5, torch.nn.Sequential(torch.nn.Identity())

    def forward(self, u):
        return self.layers(u) * self.rate


HELD = {
    "logger": lambda file: logging.getLogger("model"),
    "open file": lambda file: file,
    "lock": lambda file: threading.Lock(),
    "thread": lambda file: threading.current_thread(),
    "Path": lambda file: pathlib.Path(file.name),
    "DataLoader": lambda file: torch.utils.data.DataLoader(range(9)),
    "generator": lambda file: (n for n in range(9)),
    "huge list": lambda file: [[float(n)] for n in range(6000)],
    "huge array": lambda file: np.zeros(10**6),
}


def holding(held):
    config = {"rate": 0.5, "held": held}
    return {
        "method": Model(held).step,
        "module": Net(held),
        "dict": lambda u: u * config["rate"],
        "partial": functools.partial(lambda c, u: u * c.rate, argparse.Namespace(**config)),
    }


def assert_fuses(step, *args):
    u = leaf(3)
    for _ in range(3):
        assert_drop_in(lambda solve: solve(step, u, *args, steps=3), (u,), backend="c")


@pytest.mark.parametrize("held", HELD)
def test_what_a_step_only_holds_is_not_even_read(held):
    with open(__file__) as file:
        held = HELD[held](file)
        for step in holding(held).values():
            assert_fuses(step)
            snapshot = Snapshot.of((step,))
            with snapshot.watching():
                step(torch.ones(3))
            assert len(snapshot.reached) < 200
            assert id(held) not in snapshot.reached or not isinstance(held, list | np.ndarray)


@pytest.mark.parametrize("held", [name for name in HELD if name != "generator"])
def test_an_argument_that_is_left_alone_fuses(held):
    with open(__file__) as file:
        assert_fuses(lambda u, held: u * 0.5 ** (held is not None), HELD[held](file))


def test_one_item_of_a_huge_container_is_all_that_is_read():
    rows, at = [[0.5] for _ in range(30_000)], 7

    def step(u):
        return u * rows[at][0]

    assert_fuses(step)
    snapshot = Snapshot.of((step,))
    assert len(snapshot.reached) < 10
    rows[at][0] = 0.25
    assert snapshot.change() == "rows[7]"


def test_reading_without_changing_fuses(tmp_path, monkeypatch):
    monkeypatch.setenv("REVSTEP_TEST_RATE", "0.5")
    table, rows, lock, at = np.full(10**6, 0.5), [0.5] * 10**5, threading.Lock(), 7
    model, log, cached = Model(None), logging.getLogger("model"), functools.cache(lambda: 0.5)
    scheme, name = Scheme.EXPLICIT, "rate"

    def locked():
        with lock:
            return 0.5

    def imported():
        from math import sqrt

        return sqrt(0.25)

    with open(tmp_path / "log", "w") as file:
        for rate in (
            lambda: float(table[at]),
            lambda: rows[at],
            lambda: len(rows) / len(table) * 5,
            lambda: getattr(model, name),
            lambda: dataclasses.replace(model, held=1).rate,
            lambda: float(os.environ["REVSTEP_TEST_RATE"]),
            lambda: log.debug("stepping") or 0.5,
            lambda: print("stepping", file=file) or 0.5,
            lambda: 0.5 * scheme.value if scheme is Scheme.EXPLICIT else 0,
            lambda: 0.5 * (tmp_path.name != ""),
            lambda: float(np.sqrt(np.float64(0.25))),
            lambda: 0.5 + 0 * torch.finfo(torch.float32).eps * sys.float_info.epsilon,
            lambda: 0.5 + 0 * np.random.default_rng(1).random() * random.Random(1).random(),
            lambda: tqdm.write("stepping", file=file) or 0.5,
            lambda: 0.5 + len(inspect.signature(locked).parameters),
            cached,
            locked,
            imported,
        ):
            assert_fuses(lambda u, rate=rate: u * rate())


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("transform", ["grad", "jvp"])
def test_filling_a_cache_is_no_side_effect_under_a_transform(transform, backend):
    u = torch.ones(3, dtype=torch.float64)

    def derivative(rate):
        step = lambda u: u * rate() * (1 if u.sum() > 0 else 2)  # noqa: E731
        f = lambda u: revstep.loop(step, u, steps=3, backend=backend).sum()  # noqa: E731
        return (
            torch.func.grad(f)(u).sum() if transform == "grad" else torch.func.jvp(f, (u,), (u,))[1]
        )

    with warnings.catch_warnings(action="ignore"):
        assert derivative(functools.cache(lambda: 2.0)) == 3 * 8
        if (transform, backend) == ("jvp", "torch"):  # it is the plain loop
            assert derivative(COUNTERS["behind_a_cache"]()) == 3 * 6
        else:
            with pytest.raises(NotImplementedError, match="Python state"):
                derivative(COUNTERS["behind_a_cache"]())


def test_an_attribute_is_not_a_function_of_the_same_name():
    beam = argparse.Namespace(load=0.5, system=1.0)  # as in np.load, torch.load and os.system
    assert_fuses(lambda u: torch.mul(u, np.sqrt(beam.load * beam.system * len(os.sep))))


def test_a_computed_name_beside_a_progress_bar():
    with tqdm(total=9, file=io.StringIO()) as bar:
        model, rate, update = Model(bar), "rate", "update"
        assert_fuses(lambda u: u * getattr(model, rate))
        counting = lambda u: u * (getattr(bar, update)() or 1.0)  # noqa: E731
        assert revstep.explain(counting, leaf(3), steps=3).backend == "torch"


def looked_up_once(first=0.5):
    """As einops finds its back end: the first call uses what cannot be inspected."""
    found = {}

    def step(u):
        if not found:
            found["classes"] = Model.__subclasses__()
            return u * first
        return u * 0.5

    return step


def test_a_first_call_may_fill_a_cache_by_any_means():
    u = torch.ones(3, dtype=torch.float64)
    assert torch.equal(revstep.loop(looked_up_once(), u, steps=3, backend="c"), u / 8)
    with pytest.warns(RuntimeWarning, match="plain PyTorch"):
        assert torch.equal(revstep.loop(looked_up_once(first=2.0), u, steps=3), u / 2)

    def gradient(step):
        return torch.func.grad(lambda u: revstep.loop(step, u, steps=3, backend="torch").sum())(u)

    assert torch.equal(gradient(looked_up_once()), u / 8)
    with pytest.raises(NotImplementedError, match="Python state"):
        gradient(looked_up_once(first=2.0))


def test_a_static_snapshot_stops_at_what_it_cannot_read():
    rows = [[[n]] for n in range(99)]

    def step(u, held):
        return u * time.time() * len(held[0])

    snapshot = Snapshot((step, rows))
    assert snapshot.opaque
    assert id(rows) not in snapshot.reached


def test_a_single_step_may_fill_a_cache():
    rate, u = functools.cache(lambda: 0.5), leaf(3)
    assert torch.equal(revstep.loop(lambda u: u * rate(), u, steps=1, backend="c"), u / 2)


@pytest.mark.parametrize("held", [None, iter(())], ids=["static", "lazy"])
def test_a_known_step_is_called_once_on_placeholders(held, monkeypatch):
    model, u = Model(held), leaf(3)
    assert_fuses(model.step)
    cached, tracer = [], recording.Tracer

    def counted(*args, **options):
        cached.append(options["cached"])
        return tracer(*args, **options)

    monkeypatch.setattr(recording.Recorder, "tracer_class", staticmethod(counted))
    revstep.release_memory()
    calls = []
    for _ in range(4):
        cached.clear()
        revstep.loop(model.step, u, steps=3, backend="c")
        calls.append([trace is not None for trace in cached])
    assert calls[-2:] == [[True], []]  # at last it only follows a log


@pytest.mark.parametrize("switch", [False, torch.tensor(False)], ids=["bool", "tensor"])
def test_a_known_step_that_starts_to_count(switch):
    holder, tick = [switch], COUNTERS["cell"]()
    step = lambda u: u * (3.0 if holder[0] and tick() >= 5 else 2.0)  # noqa: E731
    assert_fuses(step)
    holder[0] = True if switch is False else switch.fill_(True)
    with pytest.warns(RuntimeWarning, match="`n` changes"):
        result = revstep.loop(step, torch.ones(3, dtype=torch.float64), steps=7)
    assert result.tolist() == [2**4 * 3**3] * 3


@pytest.mark.parametrize("modes", [(object(), object()), enum.Enum("Mode", "QUIET COUNTING")])
def test_a_known_step_that_is_switched_by_identity(modes):
    quiet, counting = modes
    holder, tick = [quiet], COUNTERS["cell"]()
    step = lambda u: u * (3.0 if holder[0] is counting and tick() >= 5 else 2.0)  # noqa: E731
    assert_fuses(step)
    holder[0] = counting
    with pytest.warns(RuntimeWarning, match="`n` changes"):
        result = revstep.loop(step, torch.ones(3, dtype=torch.float64), steps=7)
    assert result.tolist() == [2**4 * 3**3] * 3


def in_grad_mode(w, enabled):
    with torch.set_grad_enabled(enabled):
        return 2 * w


@pytest.mark.parametrize(
    ("rate", "first", "later"),
    [
        (lambda w, a: w * a, np.float32(1), np.float32(2)),
        (lambda w, a: w[a], np.int64(0), np.int64(1)),
        (lambda w, a: w * torch.tensor(a), np.ones(3), np.zeros(3) + 2),
        (lambda w, a: w[a], range(3), range(2, -1, -1)),
        (in_grad_mode, True, False),
    ],
    ids=["NumPy float", "NumPy index", "array", "range", "grad mode"],
)
def test_a_first_step_that_differs_only_in_its_work_on_parameters(rate, first, later):
    u, w, holder = leaf(3), leaf(3), [first]

    def step(u):
        value, holder[0] = holder[0], later
        return u * rate(w, value)

    def run(solve):
        holder[0] = first
        return solve(step, u, steps=3)

    assert "changes from one call to the next" in revstep.explain(step, u, steps=3).unfused
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.testing.assert_close(run(revstep.loop), run(plain_loop))


def test_a_watched_call_inside_another_is_seen_by_both():
    tick = COUNTERS["cell"]()
    snapshots = [Snapshot((tick,), lazy=True) for _ in range(2)]
    with snapshots[0].watching(), snapshots[1].watching():
        tick()
    assert [snapshot.change() for snapshot in snapshots] == ["n", "n"]


def test_another_tracer_is_put_back():
    def tracer(frame, event, arg):
        events[event] += 1
        return tracer

    step, before, events = Model(iter(())).step, sys.gettrace(), collections.Counter()
    assert_fuses(step)
    sys.settrace(tracer)
    try:
        assert_fuses(step)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    assert events["call"] == events["return"]  # coverage keeps a stack of them
