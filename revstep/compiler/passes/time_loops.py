"""Finds whether a step's time loop can go inside its kernel, so that a run is one launch.

It can if no program reads what another one writes. Each cell may read only its own part of the step
before, which it then keeps in a register. Or else all the phases may be joined, as join.py has it.

A *counter* is a leaf of one cell, such as the time, that all programs read and none could own. If
the counters depend on no field, a first launch takes them through all the steps by themselves.
"""

from dataclasses import replace

from revstep.compiler.ir.arrays import CARRIED, Access, Array, Kind
from revstep.compiler.ir.schedule import Body, Schedule
from revstep.compiler.passes.join import carried_kinds, join_whole_step
from revstep.kernels.triton.modules import MOST_STEPS

# A recurrence hoists what is the same at every step, and cannot do so out of these.
_OPAQUE_LOADS = ("load_partial_reduce", "computed_gather", "computed_scatter", "load_at")

# The room for a counter's values, in any dtype. They are numbered from 1.
_COUNTER_BYTES = 8 * (MOST_STEPS + 1)


def find_time_loop(schedule: Schedule) -> Schedule:
    """Sets `carried` or `joined`, and perhaps `counters`, if the time loop can go inside."""
    found = _in_registers(schedule) or join_whole_step(schedule)
    if found is None and (ahead := _with_counters_ahead(schedule)):
        found = _in_registers(ahead) or join_whole_step(ahead)
    return found or schedule


def _in_registers(schedule: Schedule) -> Schedule | None:
    """Sets `carried` if each cell reads, of the step before, only what it stored itself."""
    if len(schedule.main_phases) != 1 or schedule.buffers.offsets:
        return None
    kinds = carried_kinds(schedule)
    carried: dict[Access, Access] = {}
    for body in schedule.phases[-1]:
        own = _carried_by(body, kinds, schedule)
        if own is None:
            return None
        carried |= own
    return replace(schedule, carried=carried) if carried else None


def _carried_by(body: Body, kinds: set[Kind], schedule: Schedule) -> dict[Access, Access] | None:
    """By each read of an array of these kinds, the body's own store of it. None if one has none."""
    if any(value.op in _OPAQUE_LOADS for value in body.values):
        return None
    carried = {}
    targets = [store.target for store in body.stores]
    for array, mapping in body.reads():
        if array.kind not in kinds or array in schedule.counters:
            continue
        if mapping is None:
            return None
        store = Access(_written_as(array), mapping)
        if store not in targets:
            return None
        carried[Access(array, mapping)] = store
    return carried


def _with_counters_ahead(schedule: Schedule) -> Schedule | None:
    """Moves the bodies of one cell to a first phase, if they and the others share only counters."""
    leading = tuple(body for body in schedule.bodies() if not body.shape)
    phases = (tuple(body for body in phase if body.shape) for phase in schedule.phases)
    rest = tuple(filter(None, phases))
    written = {use.array for body in leading for use in body.writes()}
    if not rest or any(array.shape or array.kind is Kind.SCRATCH for array in written):
        return None
    if any(use.array in written for body in schedule.bodies() for use in body.reads()):
        return None

    kinds = carried_kinds(schedule)
    written_by_rest = {use.array for phase in rest for body in phase for use in body.writes()}
    carried = [array for array in schedule.arguments if array.kind in kinds]
    counters = [array for array in carried if _written_as(array) in written]
    for array in (use.array for body in leading for use in body.reads()):
        if array in written_by_rest or (array in carried and array not in counters):
            return None
    # A leaf that is not stored may lie in a counter's memory, which will then be steps ahead.
    if not counters or any(not array.shape and array not in counters for array in carried):
        return None
    start = schedule.buffers.size
    offsets = {array: start + i * _COUNTER_BYTES for i, array in enumerate(counters)}
    buffers = replace(schedule.buffers, size=start + len(counters) * _COUNTER_BYTES)
    return replace(schedule, phases=(leading, *rest), buffers=buffers, counters=offsets)


def _written_as(array: Array) -> Array:
    return array._replace(kind=CARRIED[array.kind])
