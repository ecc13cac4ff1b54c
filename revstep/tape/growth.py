"""The sizes of a tape for a loop of unknown length, which grows a segment at a time.

Each segment is a whole tape of its own, so nothing is ever copied. A new one is half as long as all
before it. Growth ends at the tape's budget, or at half of the memory that was free, and the loop
must then go on with checkpoints.
"""

from collections.abc import Iterator
from dataclasses import replace

from revstep.core import cache, host_memory
from revstep.core.specs import Specs, total_bytes
from revstep.tape import plan as planning
from revstep.tape.options import Tape
from revstep.tape.plan import Plan

# A segment is at least about this large, within these counts of steps.
_FIRST_BYTES = 4 * 2**20
_FEWEST_FIRST_STEPS = 4
_MOST_FIRST_STEPS = 256

# Each slot of an online schedule has some bookkeeping, which a short loop should not pay for.
_MOST_SLOTS_AT_ONCE = 2**16

# By a state's specs, how many steps its latest loop took. The next is likely to take about as many,
# and one segment for them all can reuse the last tape's memory, whose pages are already there.
_latest_counts: cache.Table[int] = cache.Table(64)


def expected_steps(specs: Specs) -> int:
    """The count of the latest loop over such a state, or 0."""
    return _latest_counts.get(specs) or 0


def note_steps(specs: Specs, count: int) -> None:
    """Remember a loop's count."""
    _latest_counts.put(specs, count)


def checkpointed_from_start(tape: Tape, specs: Specs, limit: int) -> Plan | None:
    """The plan of all the slots at once, if the budget is small enough to be taken whole."""
    if tape.memory is None and tape.slots is None:
        return None
    plan = planning.within(tape, specs, limit)
    if plan.capacity == limit or plan.capacity > _MOST_SLOTS_AT_ONCE:
        return None
    if plan.nbytes <= host_memory.KEEP_BYTES:
        return plan
    # A count of slots says little of memory. If they fit, they are what the user expects to pay.
    if tape.memory is None and checkpointed(tape, specs, limit).capacity == plan.capacity:
        return plan
    return None


def checkpointed(tape: Tape, specs: Specs, limit: int) -> Plan:
    """The plan of as many slots as the budget allows, within half of what is free."""
    free = planning.free_for(tape, specs)
    return planning.within(tape, specs, limit, None if free is None else free // 2)


def segments(tape: Tape, record: Specs, limit: int, expected: int) -> Iterator[Plan]:
    """The plan of each next segment, for steps that leave this `record`, while there is room."""
    whole = planning.within(tape, record, limit)
    slot_bytes = max(1, total_bytes(whole.stored))
    size = max(_rounded_up(expected), _first_size(slot_bytes))
    sure_bytes = max(planning.SURELY_FITS, host_memory.kept_bytes() if _is_on_host(whole) else 0)
    most, has_asked = whole.capacity, False
    taped = 0
    while True:
        if not has_asked and (taped + size) * slot_bytes > sure_bytes:
            has_asked = True
            if (free := planning.free_for(tape, record)) is not None:
                most = min(most, (free // slot_bytes + taped) // 2)
        size = min(size, most - taped)
        if size <= 0:
            return
        chunk = min(size, whole.chunk)
        yield replace(whole, steps=size, capacity=size, chunk=chunk, nbytes=size * slot_bytes)
        taped += size
        size = max(_first_size(slot_bytes), taped // 2)


def _first_size(slot_bytes: int) -> int:
    return min(max(_FIRST_BYTES // slot_bytes, _FEWEST_FIRST_STEPS), _MOST_FIRST_STEPS)


def _rounded_up(count: int) -> int:
    """Up to an eighth more, so that similar counts ask for blocks of one size."""
    unit = 1 << max(0, count.bit_length() - 4)
    return count + unit - count % unit


def _is_on_host(plan: Plan) -> bool:
    return not plan.offloaded and all(spec.device.type == "cpu" for spec in plan.specs)
