"""Schedules are valid, optimal and lazy."""

import functools
import itertools

import pytest

from revstep.tape import schedule
from revstep.tape.schedule import Advance, Load, Reverse, Store


def execute(steps, slots):
    """Follow a schedule on step numbers. Returns how many steps the backward pass advanced."""
    held, state, cotangent, advanced = [None] * (slots + 1), 0, steps, 0
    for action in itertools.chain(schedule.forward(steps, slots), schedule.backward(steps, slots)):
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
    assert len(list(itertools.islice(schedule.backward(10**12, 20), 5))) == 5
    assert len(list(schedule.forward(10**6, 10**6))) == 1
    assert len(list(schedule.backward(20_000, 511))) < 200
