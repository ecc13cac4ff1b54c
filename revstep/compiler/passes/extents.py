"""Finds how a step reads the state: what it can copy to the tape, or keep in registers."""

from dataclasses import replace

from revstep.compiler.ir.arrays import CARRIED, Access, Array, Kind
from revstep.compiler.ir.schedule import Body, Schedule

# Stores that bypass the cache are worth making only in whole lines.
_LINE_BYTES = 64

# A recurrence hoists what is the same at every step, and cannot do so out of these.
_OPAQUE_LOADS = ("load_partial_reduce", "computed_gather", "computed_scatter", "load_at")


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


def find_recurrence(schedule: Schedule) -> Schedule:
    """Sets `carried` if each cell reads, of the step before, only what it stored itself."""
    if len(schedule.phases) > 1 or schedule.buffers.offsets:
        return schedule
    written = {use.array.kind for body in schedule.bodies() for use in body.writes()}
    kinds = {kind for kind, source in CARRIED.items() if source in written}
    carried: dict[Access, Access] = {}
    for body in schedule.bodies():
        own = _carried_by(body, kinds)
        if own is None:
            return schedule
        carried |= own
    return replace(schedule, carried=carried)


def _carried_by(body: Body, kinds: set[Kind]) -> dict[Access, Access] | None:
    """By each read of an array of these kinds, the body's own store of it. None if one has none."""
    if any(value.op in _OPAQUE_LOADS for value in body.values):
        return None
    carried = {}
    targets = [store.target for store in body.stores]
    for array, mapping in body.reads():
        if array.kind not in kinds:
            continue
        if mapping is None:
            return None
        store = Access(array._replace(kind=CARRIED[array.kind]), mapping)
        if store not in targets:
            return None
        carried[Access(array, mapping)] = store
    return carried
