"""Finds the first step at which a pass has a value that is not finite, by taking the pass again.

Each run looks at up to `_LOOKS` evenly spaced times, and the next at the gap before the first bad
one. So a million steps take three runs, and no state is stored.
"""

import contextlib
import functools
from collections.abc import Callable

from revstep.core.specs import Cotangents
from revstep.monitor.finite import are_finite
from revstep.runtime.watch import Probe, Progress, ReversePass

_LOOKS = 256


class NotFinite(Exception):
    """Ends a pass that has a NaN or an infinity at time `t`."""

    def __init__(self, t: int) -> None:
        super().__init__(t)
        self.t = t


class _Seen(Exception):
    """Ends a pass once all that was wanted of it has been seen."""


def first_bad_step(replay: Callable[[Probe], object], bad: int) -> int:
    """The first step whose result is not finite. That after `bad` steps is known not to be."""

    def run(times: range) -> None:
        replay(Probe(times, functools.partial(_look, times[-1])))

    return _first_bad_time(run, 0, bad) - 1


def last_bad_step(reverse: ReversePass) -> int:
    """The first step to be reversed that leaves a cotangent or a sum that is not finite."""

    def run(times: range) -> None:
        def make_probe(progress: Progress) -> Probe:
            def see(t: int, cotangent: Cotangents) -> None:
                _look(times[-1], t, cotangent + progress.gradients())

            return Probe(times[::-1], see)

        reverse.run(make_probe)

    return _first_bad_time(run, reverse.steps.stop, reverse.steps.start)


def copies_at(run: Callable[[Probe], object], times: range) -> list[Cotangents]:
    """What a probe sees at these times of a pass, which is then cut short."""
    seen: list[Cotangents] = []

    def see(t: int, leaves: Cotangents) -> None:
        seen.append(tuple(None if leaf is None else leaf.detach().clone() for leaf in leaves))
        if len(seen) == len(times):
            raise _Seen

    with contextlib.suppress(_Seen):
        run(Probe(times, see))
    return seen


def _look(last: int, t: int, leaves: Cotangents) -> None:
    if not are_finite(leaves):
        raise NotFinite(t)
    if t == last:
        raise _Seen


def _first_bad_time(run: Callable[[range], object], good: int, bad: int) -> int:
    """The bad time nearest to `good`. `run` looks at some in order, and raises at a bad one."""
    direction = 1 if bad > good else -1
    while abs(bad - good) > 1:
        stride = direction * -(-abs(bad - good) // _LOOKS)
        times = range(good + stride, bad, stride)
        try:
            with contextlib.suppress(_Seen):
                run(times)
        except NotFinite as found:
            good, bad = found.t - stride, found.t
        else:
            good = times[-1]
    return bad
