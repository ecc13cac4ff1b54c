"""The barrier of threads.h, with more threads than cores and with several teams at once."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from revstep.kernels.c import build

SOURCE = """#include "threads.h"
typedef struct { Barrier barrier; int rounds, late_ns, marks[128], faults[128]; } Test;

static void work(const void *argument, int thread, int team) {
    Test *test = (Test *)argument;
    for (int round = 1; round <= test->rounds; round++) {
        if (test->late_ns && thread == round % team)
            nanosleep(&(struct timespec){.tv_nsec = test->late_ns}, 0);
        test->marks[thread] = round;
        barrier(&test->barrier, team);
        for (int other = 0; other < team; other++)
            test->faults[thread] += test->marks[other] != round;
        barrier(&test->barrier, team);
    }
}

int count_faults(int team, int rounds, int late_ns) {
    /* The count of rounds wraps on the way. */
    Test test = {.barrier.round = UINT32_MAX - 2, .rounds = rounds, .late_ns = late_ns};
    on_threads(team, work, &test);
    int faults = 0;
    for (int thread = 0; thread < team; thread++) faults += test.faults[thread];
    return faults;
}
"""


@pytest.fixture(scope="module")
def count_faults():
    return build.load(SOURCE, {}).functions.count_faults


@pytest.mark.parametrize(("team", "rounds"), [(1, 5), (2, 500), (17, 50), (128, 10)])
def test_no_thread_passes_before_all_have_come(count_faults, team, rounds):
    assert count_faults(team, rounds, 0) == 0


def test_sleeping_threads_go_on(count_faults):
    assert count_faults(3, 4, 5_000_000) == 0


def test_teams_of_several_callers_do_not_mix(count_faults):
    with ThreadPoolExecutor(3) as callers:
        assert not any(callers.map(lambda team: count_faults(team, 100, 0), (2, 3, 5)))
