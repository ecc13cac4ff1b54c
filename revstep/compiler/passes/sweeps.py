"""Groups a step's phases into sweeps, whose stages a CPU may interleave row by row.

In a sweep, a row of one stage depends only on single rows of the others. So a stage can follow a
few rows behind its producers, while those are in cache, and needs no barrier to do so. A stage that
is not shared by rows, such as a source's, may ride along if it depends on nothing in the sweep.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from revstep.compiler.ir import row_maps
from revstep.compiler.ir.row_maps import Storage, storage_of, written_as
from revstep.compiler.ir.schedule import Body, Schedule, Sweep


def find_sweeps(schedule: Schedule) -> Schedule:
    """Sets `sweeps`, each of which is as long as it can be."""
    spans: list[range] = []
    uses = _Uses()
    for number, phase in enumerate(schedule.phases):
        if any(body.loop for body in phase):
            continue
        if spans and spans[-1].stop == number and uses.add(phase):
            spans[-1] = range(spans[-1].start, number + 1)
            continue
        uses = _Uses()
        if any(body.has_rows() for body in phase) and uses.add(phase):
            spans.append(range(number, number + 1))

    is_whole = spans == [range(len(schedule.phases))]
    spans_steps = is_whole and _Uses(written_as, repeats=True).add(schedule.bodies())
    sweeps = []
    for span in spans:
        bodies = [body for number in span for body in schedule.phases[number] if body.has_rows()]
        sweeps.append(Sweep(span, _reach(bodies), spans_steps))
    return replace(schedule, sweeps=tuple(sweeps))


@dataclass
class _Summary:
    """The uses of one storage. A count of rows is None for a use that may be of any row."""

    row_counts: set[int | None] = field(default_factory=set)
    bodies: set[Body] = field(default_factory=set)
    is_written: bool = False


class _Uses:
    """All that the bodies of a sweep read and write.

    Args:
        alias: Gives the same result for storages that may be the same memory.
        repeats: Whether each body runs more than once, and so may depend on itself.
    """

    def __init__(
        self, alias: Callable[[Storage], Storage] = lambda storage: storage, repeats: bool = False
    ) -> None:
        self._alias = alias
        self._repeats = repeats
        self._summaries: dict[Storage, _Summary] = defaultdict(_Summary)

    def add(self, bodies: Iterable[Body]) -> bool:
        """Add some bodies' uses, and say whether all dependences are still from row to row."""
        changed = []
        for body in bodies:
            has_rows = body.has_rows()
            for uses, writes in ((body.reads(), False), (body.writes(), True)):
                for array, mapping in uses:
                    summary = self._summaries[self._alias(storage_of(array))]
                    summary.row_counts.add(row_maps.source_row_count(mapping) if has_rows else None)
                    summary.bodies.add(body)
                    summary.is_written |= writes
                    changed.append(summary)
        return all(map(self._is_by_rows, changed))

    def _is_by_rows(self, summary: _Summary) -> bool:
        if not summary.is_written or (len(summary.bodies) == 1 and not self._repeats):
            return True
        return len(summary.row_counts) == 1 and None not in summary.row_counts


def _reach(bodies: list[Body]) -> tuple[int, ...]:
    """Along the axes but the last that all these bodies have, how far the last one lags."""
    rank = min(len(body.shape) for body in bodies) - 1
    written = {written_as(storage_of(use.array)) for body in bodies for use in body.writes()}
    lags: dict[Storage, list[int]] = defaultdict(lambda: [0] * rank)
    for body in bodies:
        lag = [0] * rank
        for array, mapping in body.reads():
            if mapping is not None and written_as(storage_of(array)) in written:
                shifts = row_maps.row_shifts(mapping)[-rank:]
                behind = zip(lag, lags[storage_of(array)], shifts, strict=True)
                lag = [max(own, producer + abs(shift)) for own, producer, shift in behind]
        for use in body.writes():
            lags[storage_of(use.array)] = lag
    return tuple(map(max, zip(*lags.values(), strict=True)))
