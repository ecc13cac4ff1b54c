"""Finds which stage of a forward step can copy each leaf of the state to the tape."""

from dataclasses import replace

from revstep.compiler.ir.arrays import Array, Kind
from revstep.compiler.ir.schedule import Body, Schedule

# Stores that bypass the cache are worth making only in whole lines.
_LINE_BYTES = 64


def find_streamed(schedule: Schedule) -> Schedule:
    """Has a forward step copy each leaf to the tape in the first body that reads it.

    That body must have the leaf's shape, and rows that are whole lines.
    """
    if not any(use.array.kind is Kind.NEXT for body in schedule.bodies() for use in body.writes()):
        return schedule
    copied: set[Array] = set()

    def copying(body: Body) -> Body:
        if body.division().width * schedule.dtype.itemsize % _LINE_BYTES:
            return body
        whole = (Kind.STATE, body.shape, schedule.dtype)
        leaves = [a for a in body.arrays() if (a.kind, a.shape, a.dtype) == whole]
        streamed = tuple(leaf for leaf in leaves if leaf not in copied)
        copied.update(streamed)
        return replace(body, streamed=streamed) if streamed else body

    return replace(schedule, phases=tuple(tuple(map(copying, phase)) for phase in schedule.phases))
