"""Finds how far a step reads into the step before, which says how steps may overlap in time."""

from dataclasses import replace

from revstep.compiler.ir.arrays import CARRIED, Access, Array, Kind
from revstep.compiler.ir.index_map import IndexMap
from revstep.compiler.ir.schedule import Body, Schedule

# Stores that bypass the cache are worth making only in whole lines.
_LINE_BYTES = 64

# A recurrence hoists what is the same at every step, and cannot do so out of these.
_OPAQUE_LOADS = ("load_partial_reduce", "computed_gather", "computed_scatter", "load_at")


def find_halo(schedule: Schedule) -> Schedule:
    """Sets `halo` if the step is one body, of rank two or more, that reads only through maps."""
    bodies = schedule.bodies()
    if len(bodies) != 1 or len(bodies[0].shape) < 2:
        return schedule
    reads, writes = bodies[0].reads(), bodies[0].writes()
    if any(use.map is None for use in reads + writes):
        return schedule
    if any(use.map and len(use.map.axes[0].segments) > 1 for use in writes):
        return schedule  # a rolled store leaves its slab
    halo = 0
    for read in reads:
        for write in writes:
            if write.array != _written_as(read.array):
                continue
            assert read.map is not None
            assert write.map is not None
            reach = _reach(read.map, write.map)
            if reach is None:
                return schedule
            halo = max(halo, reach)
    return replace(schedule, halo=halo)


def _written_as(array: Array) -> Array | None:
    """The array as which the step before wrote this one, if it is carried through time."""
    return array._replace(kind=CARRIED[array.kind]) if array.kind in CARRIED else None


def _reach(read: IndexMap, write: IndexMap) -> int | None:
    """The furthest that a cell is, along the body's first axis, from the writer of what it reads.

    None if a cell's position along another axis decides which slab wrote that.
    """
    if read.source != write.source:  # it is read under another shape
        return None
    axis = write.axes[0].source_axis  # of the array
    assert axis is not None
    length = read.shape[0]
    follows = read.axes[0].source_axis == axis
    if not follows and axis not in read.fixed_axes():
        return None
    reach = 0
    for segment in read.axes[0].segments:
        for index in (segment.start, segment.stop - 1):
            distance = abs(index - (segment.at(index) if follows else read.fixed[axis]))
            if follows and segment.step == segment.period:  # a wavefront wraps, as a roll does
                distance = min(distance, length - distance)
            reach = max(reach, distance)
    return reach


def find_streamed(schedule: Schedule) -> Schedule:
    """Sets `streamed` if the step is a forward one of one body, whose rows are whole lines."""
    bodies = schedule.bodies()
    if len(bodies) != 1:
        return schedule
    (body,) = bodies
    is_forward = any(use.array.kind is Kind.NEXT for use in body.writes())
    if not is_forward or body.division().width * schedule.dtype.itemsize % _LINE_BYTES:
        return schedule
    whole = (Kind.STATE, body.shape, schedule.dtype)
    leaves = [a for a in body.arrays() if (a.kind, a.shape, a.dtype) == whole]
    return replace(schedule, streamed=tuple(leaves))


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
