"""Online checkpoints, followed by a symbolic executor whose states are their own times."""

import numpy as np
import pytest

from revstep.tape import online, schedule


def follow(actions, slots, stop):
    """Check that every step is reversed in order. Returns how often each one was advanced."""
    advanced = np.zeros(stop, int)
    state = None
    for action in actions:
        match action:
            case schedule.Load(slot):
                state = slots[slot]
            case schedule.Store(slot):
                slots[slot] = state
            case schedule.Advance(start, end, slot):
                assert state == start
                advanced[start:end] += 1
                if slot is not None:
                    slots[slot : slot + end - start] = range(start, end)
                state = end
            case schedule.Reverse(start, end, slot):
                assert end == stop
                assert list(slots[slot : slot + end - start]) == list(range(start, end))
                stop = start
    assert stop == 0
    return advanced


def plain_actions(actions):
    for action in actions:
        if isinstance(action, schedule.Gaps):
            for segment in action.segments:
                yield from schedule.expand(segment, 0)
        else:
            yield action


@pytest.mark.parametrize("count", [1, 2, 3, 5, 12])
@pytest.mark.parametrize("is_thinned", [False, True], ids=["exact", "thinned and overshot"])
def test_any_end_is_reversed_with_few_repetitions(count, is_thinned):
    for steps in [*range(1, 70), 331, 1009]:
        checkpoints = online.Checkpoints(count + 1)
        slots = np.full(count + 1, -1)
        slots[0] = 0
        for start in range(1, steps, 7):
            places = checkpoints.plan(start, 7)
            places = online.last_writes(places) if is_thinned else places[: steps - start]
            checkpoints.note(start, places)
            for t, place in enumerate(places, start):
                if place != online.NOWHERE:
                    slots[place] = t
        times, moves = checkpoints.sorted(steps)
        advanced = follow(
            [*moves, *plain_actions(online.backward(times, steps, count))], slots, steps
        )
        assert advanced.sum() == online.recomputed(times, steps, count)
        # An offline schedule must take the forward pass twice, if it is to learn the count first.
        assert advanced.sum() <= schedule.recomputed(steps, count) + steps
        assert advanced.max() <= schedule._repetitions(steps, count) + is_thinned


def test_advances_join_consecutive_places():
    places = np.array([3, 4, -1, -1, 0, 2, 3, -1], np.int32)
    expected = [(10, 12, 3), (12, 14, None), (14, 15, 0), (15, 17, 2), (17, 18, None)]
    assert list(online.advances(10, places)) == expected
    assert online.last_writes(places).tolist() == [-1, 4, -1, -1, 0, 2, 3, -1]
