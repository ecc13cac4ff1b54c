"""Schedules are valid, optimal and lazy."""

import functools
import itertools

import pytest

from revstep.tape import schedule
from revstep.tape.schedule import Advance, Checkpoint, Load, Reverse, Revolve, Store, Unwind


def as_actions(runs, first_step=0, first_slot=0):
    """Runs, as the plain actions that they stand for."""
    for kind, start, count, slot in runs:
        start, slot = start + first_step, slot + first_slot
        if kind == schedule.REVERSE:
            yield Reverse(start, start + count, slot)
        elif kind == schedule.SKIP:
            yield from (Load(slot), Advance(start, start + count), Store(slot + 1))
        else:
            yield from (Load(slot), Advance(start, start + count, slot), Store(slot + count))


def plain(actions, longest):
    """Segments of up to `longest` steps go by their runs, and longer ones are expanded."""
    for action in actions:
        if isinstance(action, Checkpoint | Unwind):
            for runs in action.runs(longest):
                yield from as_actions(runs)
        elif not isinstance(action, Revolve):
            yield action
        elif action.stop - action.start <= longest:
            runs = schedule.runs(action.stop - action.start, action.slots)
            yield from as_actions(runs, action.start, action.slot)
        else:
            yield from plain(schedule.expand(action, longest), longest)


def execute(steps, slots, longest=0, stretch=0):
    """Follow a schedule on step numbers. Returns how many steps the backward pass advanced."""
    held, state, cotangent, advanced = [None] * (slots + 1), 0, steps, 0
    passes = schedule.forward(steps, slots, stretch), schedule.backward(steps, slots, stretch)
    actions = itertools.chain(*passes)
    for action in plain(actions, longest):
        match action:
            case Advance(start, stop, slot):
                assert state == start < stop
                for t in range(start, stop) if slot is not None else ():
                    held[slot + t - start] = t
                state, advanced = stop, advanced + stop - start
            case Reverse(start, stop, slot):
                assert cotangent == stop > start
                assert held[slot : slot + stop - start] == list(range(start, stop))
                state, cotangent = None, start
            case Store(slot):
                held[slot] = state
            case Load(slot):
                state = held[slot]
    assert cotangent == held[0] == 0
    return advanced - steps


@functools.cache
def fewest_advances(steps, slots):
    """By trying every split."""
    if steps == 1 or slots == 1:
        return steps * (steps - 1) // 2
    return min(
        m + fewest_advances(m, slots) + fewest_advances(steps - m, slots - 1)
        for m in range(1, steps)
    )


@pytest.mark.parametrize("slots", [1, 2, 3, 4, 7, 12])
def test_no_schedule_recomputes_less(slots):
    for steps in range(1, 100):
        least = fewest_advances(steps, slots) - (steps - 1)
        assert execute(steps, slots) == schedule.recomputed(steps, slots) == least
        assert execute(steps, slots, longest=11) == execute(steps, slots, longest=steps) == least


@pytest.mark.parametrize("slots", [1, 2, 3, 6, 7, 19])
def test_even_stretches_are_optimal_too(slots):
    for steps, preferred in itertools.product(range(1, 130), (1, 4, 50)):
        stretch = schedule.even_stretch(steps, slots, preferred)
        assert stretch or not slots + 1 < steps <= (slots + 2) ** 2 // 4
        if stretch:
            assert execute(steps, slots, 11, stretch) == schedule.recomputed(steps, slots)


@pytest.mark.filterwarnings("ignore:Numba")
@pytest.mark.parametrize(("steps", "slots"), [(10, 3), (229, 5), (1009, 2), (5003, 41)])
def test_against_the_checkpoint_schedules_package(steps, slots):
    package, advanced = pytest.importorskip("checkpoint_schedules"), 0
    for action in package.MultistageCheckpointSchedule(steps, slots, 0):
        if isinstance(action, package.Forward) and not action.write_adj_deps:
            advanced += action.n1 - action.n0
        if isinstance(action, package.EndReverse):
            break
    assert execute(steps, slots) == advanced - (steps - 1)


def test_long_schedules_are_lazy_and_made_of_long_runs():
    assert len(list(itertools.islice(plain(schedule.backward(10**12, 20), 4096), 99))) == 99
    assert len(list(schedule.forward(10**6, 10**6))) == 1
    assert len(list(plain(schedule.backward(20_000, 511), 0))) < 200
