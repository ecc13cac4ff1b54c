"""Has a CPU's threads keep the same columns in every stage, where rows are components of particles.

Stages over (n,), (3, n) and (27, n) would each be divided in another way, so that their values
crossed between cores, with a barrier each time. A grid of many rows is a sixth faster by rows.
"""

from collections import Counter
from dataclasses import replace

from revstep.compiler.ir.schedule import Body, Schedule

# A body may be divided so if its rows have this many cells, and this many for each row that it has.
_LEAST_WIDTH = 512
_CELLS_PER_ROW = 8

# Those of one width are, if bodies of at most so many rows do this share of their work.
_FEW_ROWS = 3
_LEAST_SHARE = 1 / 8


def divide_by_columns(schedule: Schedule) -> Schedule:
    """Sets `by_columns` in those bodies."""
    work: Counter[int] = Counter()  # by width
    in_few_rows: Counter[int] = Counter()
    for body, count in schedule.counted_bodies():
        division = body.division()
        work[division.width] += count * division.rows * len(body.values)
        if division.rows <= _FEW_ROWS:
            in_few_rows[division.width] += count * division.rows * len(body.values)

    def divided(body: Body) -> Body:
        rows, width, block, serial, _ = body.division()
        if block or serial or width < max(_LEAST_WIDTH, _CELLS_PER_ROW * rows):
            return body
        return replace(body, by_columns=in_few_rows[width] >= _LEAST_SHARE * work[width])

    return replace(schedule, phases=tuple(tuple(map(divided, phase)) for phase in schedule.phases))
