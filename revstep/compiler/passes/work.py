"""Estimates one step's arithmetic, which sizes runs of steps and teams of threads."""

import math
from collections.abc import Callable
from typing import NamedTuple

from revstep.compiler.ir.arrays import Array
from revstep.compiler.ir.indexed import INDEXED_LOAD_COST
from revstep.compiler.ir.loads import SegmentSumLoad
from revstep.compiler.ir.schedule import Schedule


class Work(NamedTuple):
    """A step's work, in additions. That of its sums over tables depends on run-time data.

    Attributes:
        fixed: All the rest.
        table_reads: Each such sum's table of indices, and how many times it reads all of that.
    """

    fixed: int
    table_reads: tuple[tuple[Array, int], ...]

    def total(self, entries: Callable[[Array], int]) -> int:
        """All of it, given each table's count of entries."""
        indexed = sum(times * entries(table) for table, times in self.table_reads)
        return self.fixed + INDEXED_LOAD_COST * indexed


def estimate_work(schedule: Schedule) -> Work:
    """The work of all a schedule's bodies, over their whole grids."""
    fixed = 0
    table_reads = []
    for body, count in schedule.counted_bodies():
        fixed += count * math.prod(body.shape) * body.cell_cost()
        fixed += count * sum(math.prod(cumsum.sums.shape) for cumsum in body.cumsums)
        for value in body.values:
            if isinstance(value.attrs, SegmentSumLoad):
                batch = math.prod(body.shape[: value.attrs.batch_axes])
                table_reads.append((value.attrs.indices, count * batch))
    return Work(fixed, tuple(table_reads))
