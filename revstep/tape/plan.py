"""Turns a Tape and a state into numbers: how many slots, how large a buffer, how many bytes."""

import errno
import math
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from revstep.core import host_memory
from revstep.core.memory_limits import available_bytes
from revstep.core.specs import Leaves, Specs, total_bytes
from revstep.tape import compressed, cuda_memory, memory, online, options, schedule
from revstep.tape.offload import HostBacking, OffloadStore
from revstep.tape.options import Tape
from revstep.tape.sizes import format_bytes
from revstep.tape.spill import SpillFile
from revstep.tape.staging import Staging
from revstep.tape.store import Store

# A tape below this is taken to fit, which saves a short loop the time of asking.
SURELY_FITS = 16 * 2**20

# A buffer holds enough states to make a transfer or a native call worth starting.
_BUFFER_BYTES = 4 * 2**20

# The buffers are no more than one in this many of the tape's bytes.
_BUFFER_SHARE = 32

# A ring's buffers may be one in this many of the tape's bytes.
_RING_SHARE = 6

# Without a ring, every step returns to Python. So unless the user sets a budget, the least ring may
# take one in this many of the tape's bytes.
_LEAST_RING_SHARE = 2
_LEAST_RING_STATES = 2

# A block's states add up to at least this, so that its steps outweigh its calls from Python.
_LEAST_BLOCK_BYTES = 8 * 2**20

# The share of a forward step that a reverse step is taken to repeat, if it reads states.
_RECOMPUTED_BEFORE_CUT = 0.5

# A stretch's record should stay in cache, and be long enough for a wavefront.
_STRETCH_BYTES = 4 * 2**20
_LEAST_STRETCH = 8

# A tape too large to be reused has fresh pages, which the system must zero. On two Zen 3 cores,
# taping a value there costs about as much as this many additions in a step.
_LIGHT_WORK = 40

_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Plan:
    """The sizes of one call's tape."""

    tape: Tape
    specs: Specs  # of the state's leaves; those that are not taped are empty
    stored: Specs  # of what a slot holds
    offloaded: bool
    steps: int
    capacity: int  # in states: the schedule's slots, and one more for the state being worked on
    chunk: int  # the most states in one record
    nbytes: int  # of the slots, the buffers and the window
    intermediates: int = 0  # how many more specs there are, after the state's
    block: int = 1  # how many steps the schedule takes as one
    window: Specs = ()  # if it takes blocks: what is recorded of each step of one, to reverse it
    stretch: int = 0  # if the schedule's checkpoints are evenly spaced, how far apart
    checkpoints: tuple[int, ...] = ()  # if they were chosen online, the time of each slot

    @property
    def blocks(self) -> int:
        """How many steps the schedule has."""
        return math.ceil(self.steps / self.block)

    @property
    def recomputed(self) -> int:
        """How many steps a reverse pass advances."""
        if self.checkpoints:
            return online.recomputed(self.checkpoints, self.steps, self.capacity - 1)
        skipped = self.block * schedule.recomputed(self.blocks, self.capacity - 1)
        return skipped + self.steps if self.window else skipped

    def forward(self) -> Iterator[schedule.Action]:
        """The actions of the forward pass."""
        return schedule.forward(self.blocks, self.capacity - 1, self.stretch)

    def backward(self) -> Iterator[schedule.Action]:
        """The actions of a reverse pass."""
        if self.checkpoints:
            return online.backward(self.checkpoints, self.steps, self.capacity - 1)
        return schedule.backward(self.blocks, self.capacity - 1, self.stretch)

    @property
    def reuses_slots(self) -> bool:
        """Whether a reverse pass writes over states, as it recomputes others."""
        return self.capacity < self.blocks or bool(self.checkpoints)

    def with_stretches(self, longest: int) -> "Plan":
        """The plan for a stepper that can follow a schedule, in runs of up to `longest` steps."""
        if self.capacity == self.steps or self.window or self.offloaded or self.lossy:
            return self
        preferred = max(_LEAST_STRETCH, _STRETCH_BYTES // total_bytes(self.specs))
        stretch = schedule.even_stretch(self.steps, self.capacity - 1, min(preferred, longest))
        return replace(self, stretch=stretch) if stretch <= longest else self

    def span(self, block: int) -> tuple[int, int]:
        """The start and the stop of the block with this number."""
        return block * self.block, min((block + 1) * self.block, self.steps)

    @property
    def leaves(self) -> int:
        """How many of `specs` are the state's."""
        return len(self.specs) - self.intermediates

    @property
    def lossy(self) -> bool:
        """Whether states come back rounded."""
        return self.stored != self.specs

    def allocate(self) -> tuple[Leaves, SpillFile | None]:
        """The slots, in memory or in a file. Raises before the run if they cannot fit."""
        if self.offloaded and self._on_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "an offloaded tape cannot be captured in a CUDA graph, as the host moves its "
                "states; use Tape(memory=...) or Tape(slots=...) to keep fewer on the device"
            )
        folder = options.directory(self.tape)
        if folder is not None:
            if self.capacity * total_bytes(self.stored) > _free_on_disk(folder):
                raise OSError(errno.ENOSPC, self._too_large(f"in {folder!r}"))
            return (), SpillFile(folder, self.stored, self.capacity)
        try:
            return self._allocate_memory(), None
        except (MemoryError, torch.OutOfMemoryError) as error:
            device = _main_device(self.tape, self.specs)
            raise torch.OutOfMemoryError(self._too_large(f"on {device}")) from error

    def open(
        self,
        stacks: Leaves,
        file: SpillFile | None,
        find_codec: Callable[[Specs, torch.dtype], compressed.Codec],
    ) -> Store:
        """The store for one pass, over what `allocate` returned."""
        store: Store
        if file is not None:
            file.begin_pass()
            store = OffloadStore(file, self.stored, self.chunk)
        elif self.offloaded:
            store = OffloadStore(self._host_backing(stacks), self.stored, self.chunk)
        else:
            store = memory.MemoryStore(stacks)
        if self.tape.dtype is not None and self.lossy:
            codec = find_codec(self.specs, self.tape.dtype)
            store = compressed.CompressedStore(
                store, self.specs, self.tape.dtype, self.chunk, codec
            )
        return store

    @property
    def _on_cuda(self) -> bool:
        return any(spec.device.type == "cuda" for spec in self.specs)

    def _allocate_memory(self) -> Leaves:
        if not self.offloaded:
            return memory.allocate(self.stored, self.capacity)
        free = free_bytes(_HOST)
        if free and self.nbytes > free:
            raise MemoryError
        on_host = tuple(spec._replace(device=_HOST) for spec in self.stored)
        return memory.allocate(on_host, self.capacity)

    def _host_backing(self, stacks: Leaves) -> HostBacking:
        staging = Staging(self.chunk * total_bytes(self.stored)) if self._on_cuda else None
        return HostBacking(stacks, staging)

    def _too_large(self, where: str) -> str:
        free = free_for(self.tape, self.specs)
        if free is not None:
            where += f" with {format_bytes(free)} free"
        return (
            f"the tape needs {format_bytes(self.nbytes)} ({self.capacity} states of "
            f"{format_bytes(total_bytes(self.stored))}), which does not fit {where}. Pass a Tape "
            "with less memory or fewer slots, shrink the state, or call under torch.no_grad()."
        )


class Intermediates(NamedTuple):
    """Values of each step that the reverse pass can read, and so need not compute again.

    Attributes:
        specs: Theirs.
        read: For each leaf of the state, whether the reverse pass still reads it.
        is_cut: They are taped to save memory. Otherwise it is to save time, at a cost in memory.
        needs_range: They must not be rounded to float16, in which a row's least values vanish.
    """

    specs: Specs
    read: list[bool]
    is_cut: bool = False
    needs_range: bool = False


def make(
    tape: Tape,
    specs: Specs,
    steps: int,
    read: list[bool] | None = None,
    intermediates: Intermediates | None = None,
    work: int | None = None,
) -> Plan:
    """Plan the tape of `steps` steps of a state with these leaves.

    Leaves that are not `read` in reverse are stored only if steps must be recomputed. Unless they
    are a cut, `intermediates` are stored only on an exact tape in memory that holds every step.
    `work` is that of one forward step, in additions, if native code can recompute it.
    """
    if intermediates is not None and not _can_hold(tape, intermediates):
        intermediates = None
    is_plain = tape.dtype is None and tape.offload is None
    if intermediates is not None and (intermediates.is_cut or is_plain):
        held = _only_read(specs, intermediates.read) + intermediates.specs
        if whole := _Planner(tape, held, steps).whole():
            return replace(whole, intermediates=len(intermediates.specs))
        if intermediates.is_cut and tape.offload is None:
            return _with_blocks(_Planner(tape, specs, steps).plan(), held)
    plan = None
    if read is not None and not all(read):
        plan = _Planner(tape, _only_read(specs, read), steps).whole()
    plan = plan or _Planner(tape, specs, steps).plan()
    return plan if work is None else _thinned(plan, specs, work)


def left_for_states(tape: Tape, specs: Specs, steps: int, inner_bytes: Callable[[], int]) -> Tape:
    """`tape`, with the bytes that loops inside the step keep taken off its budget.

    Those stay beside the kernels, so they take nothing from a tape that is offloaded.
    """
    budget = options.budget(tape)
    if budget is None:
        return tape
    planner = _Planner(tape, specs, steps)
    if planner.offloaded or not (inner := inner_bytes()):
        return tape
    least = planner.least_bytes + inner
    if budget < least:
        raise ValueError(
            f"memory={tape.memory!r} is too small, as the states of the step's inner loops take "
            f"{format_bytes(inner)}: the least that works is memory={least} "
            f"({format_bytes(least)}), unless those loops get a smaller tape= of their own"
        )
    return replace(tape, memory=budget - inner)


def within(tape: Tape, specs: Specs, steps: int, room: int | None = None) -> Plan:
    """The plan with the most slots that the tape's budget allows, and `room` bytes if given."""
    return _Planner(tape, specs, steps).within(room)


def smallest_record(
    tape: Tape, specs: Specs, read: list[bool] | None, intermediates: Intermediates | None
) -> Specs:
    """The least that a tape can hold of each step, if no step is to be recomputed."""
    is_cut = intermediates is not None and intermediates.is_cut
    if intermediates is not None and is_cut and _can_hold(tape, intermediates):
        return _only_read(specs, intermediates.read) + intermediates.specs
    return specs if read is None else _only_read(specs, read)


def _can_hold(tape: Tape, intermediates: Intermediates) -> bool:
    return not (intermediates.needs_range and tape.dtype == torch.float16)


def _thinned(plan: Plan, specs: Specs, work: int) -> Plan:
    """The default tape with far fewer slots, if recomputing a state is quicker than taping it."""
    if plan.nbytes <= host_memory.KEEP_BYTES or plan.tape != Tape():
        return plan
    values = sum(math.prod(spec.shape) for spec in plan.specs)
    if work > _LIGHT_WORK * values or any(spec.device != _HOST for spec in specs):
        return plan
    reused = host_memory.KEEP_BYTES // 2 // total_bytes(specs)
    slots = max(
        2 * math.isqrt(plan.steps), min(plan.steps // _LEAST_STRETCH + _LEAST_STRETCH, reused)
    )
    thinned = _Planner(Tape(slots=slots), specs, plan.steps).plan()
    return replace(thinned, tape=plan.tape) if 2 * thinned.nbytes <= plan.nbytes else plan


def _with_blocks(plan: Plan, window: Specs) -> Plan:
    """Trade some of a plan's slots for a window, if a reverse pass then has less to do."""
    slot_bytes, window_bytes = total_bytes(plan.stored), total_bytes(window)
    best, least = plan, plan.recomputed + _RECOMPUTED_BEFORE_CUT * plan.steps
    block = math.ceil(_LEAST_BLOCK_BYTES / total_bytes(plan.specs))
    while block < plan.steps:
        room = plan.capacity - math.ceil(block * window_bytes / slot_bytes)
        if room < 2:
            break
        capacity = min(room, math.ceil(plan.steps / block))
        nbytes = plan.nbytes - (plan.capacity - capacity) * slot_bytes + block * window_bytes
        trial = replace(plan, capacity=capacity, nbytes=nbytes, block=block, window=window)
        if trial.recomputed < least:
            best, least = trial, trial.recomputed
        block += math.ceil(block / 8)
    return best


def _only_read(specs: Specs, read: list[bool]) -> Specs:
    pairs = zip(specs, read, strict=True)
    return tuple(spec if is_read else spec._replace(shape=(0,)) for spec, is_read in pairs)


def free_bytes(device: torch.device) -> int | None:
    """How much of a device's memory a tape could get. None if unknown."""
    if device.type == "cuda":
        return cuda_memory.headroom(device).total
    available = available_bytes()
    if available is None:
        return None
    return available + host_memory.kept_bytes()


class _Planner:
    """What a tape's states and buffers cost, and the plan that a budget allows."""

    def __init__(self, tape: Tape, specs: Specs, steps: int) -> None:
        self._tape = tape
        self._specs = specs
        self._steps = steps
        self._stored = compressed.encoded(specs, tape.dtype)
        self._to_file = options.directory(tape) is not None
        to_host = tape.offload is not None and any(spec.device != _HOST for spec in specs)
        self.offloaded = self._to_file or to_host
        self._slot_bytes = max(1, total_bytes(self._stored))
        self._buffer_bytes = 0  # for each state of a chunk
        if self.offloaded:  # two buffers, and a copy on its way
            self._buffer_bytes += 3 * self._slot_bytes
        if self._stored != specs:  # a buffer and a temporary, both uncompressed
            self._buffer_bytes += 2 * total_bytes(specs)
        self.least_bytes = min(steps, 2) * self._slot_bytes + self._buffer_bytes

    def whole(self) -> Plan | None:
        """The plan, if it holds every step."""
        budget = options.budget(self._tape)
        if budget is not None and budget < self.least_bytes:
            return None
        plan = self.plan()
        return plan if plan.capacity == self._steps else None

    def within(self, room: int | None) -> Plan:
        """Within the caller's budget or count of slots, and within `room`."""
        limits = [limit for limit in (self._checked_budget(), room) if limit is not None]
        return self._limited_to(min(limits, default=None))

    def _checked_budget(self) -> int | None:
        budget = options.budget(self._tape)
        if budget is not None and budget < self.least_bytes:
            raise ValueError(
                f"memory={self._tape.memory!r} is too small for a state of "
                f"{format_bytes(self._slot_bytes)}: the least that works is "
                f"memory={self.least_bytes} ({format_bytes(self.least_bytes)})"
            )
        return budget

    def plan(self) -> Plan:
        """Within the caller's budget or count of slots, or else within half of what is free."""
        budget = self._checked_budget()
        full_bytes = self._steps * self._slot_bytes
        if budget is not None or self._tape.slots is not None or full_bytes <= SURELY_FITS:
            return self._limited_to(budget)
        device = _main_device(self._tape, self._specs)
        if device.type == "cuda":
            return self._default_on_gpu(device, full_bytes)
        if device == _HOST and not self._to_file and full_bytes <= host_memory.kept_bytes():
            return self._limited_to(None)
        free = free_for(self._tape, self._specs)
        return self._limited_to(None if free is None else free // 2)

    def _default_on_gpu(self, device: torch.device, full_bytes: int) -> Plan:
        headroom = cuda_memory.headroom(device, needed=full_bytes)
        plan = self._limited_to(headroom.total // 2)
        sizes = [plan.capacity * spec.nbytes for spec in plan.stored if spec.device == device]
        if plan.nbytes <= headroom.fresh or cuda_memory.can_allocate(device, sizes):
            return plan
        # In failing, the allocator has freed all that it can, so the rest of its cache is no use.
        return self._limited_to(cuda_memory.headroom(device).fresh // 2)

    def _limited_to(self, budget: int | None) -> Plan:
        """The plan with the most slots in `budget` bytes, or the smallest one that works."""
        capacity = self._steps
        if self._tape.slots is not None:
            capacity = min(capacity, self._tape.slots + 1)
        chunk = self._chunk(capacity, budget)
        buffers = chunk * self._buffer_bytes
        if budget is not None:
            for_slots = max(budget, self.least_bytes) - buffers
            capacity = min(capacity, for_slots // self._slot_bytes)
        nbytes = capacity * total_bytes(self._stored) + buffers
        return Plan(
            tape=self._tape,
            specs=self._specs,
            stored=self._stored,
            offloaded=self.offloaded,
            steps=self._steps,
            capacity=capacity,
            chunk=chunk,
            nbytes=nbytes,
        )

    def _chunk(self, capacity: int, budget: int | None) -> int:
        """The most states in one record. A store without buffers sets no limit of its own."""
        if not self._buffer_bytes:
            return capacity
        tape_bytes = capacity * self._slot_bytes
        if budget is not None:
            tape_bytes = min(tape_bytes, budget)
        worthwhile = _BUFFER_BYTES // self._slot_bytes
        affordable = tape_bytes // _BUFFER_SHARE // self._buffer_bytes
        ring = 0
        if not self.offloaded:
            ring = min(compressed.RING_STATES, tape_bytes // _RING_SHARE // self._buffer_bytes)
            if options.budget(self._tape) is None:
                room = tape_bytes // _LEAST_RING_SHARE // self._buffer_bytes
                ring = max(ring, min(_LEAST_RING_STATES, room))
        return max(1, ring, min(worthwhile, affordable))


def _main_device(tape: Tape, specs: Specs) -> torch.device:
    """The device whose memory limits the tape."""
    if tape.offload is not None:
        return _HOST
    return max(specs, key=lambda spec: spec.nbytes).device


def free_for(tape: Tape, specs: Specs) -> int | None:
    """How much room there is where this tape goes, in memory or on a disk. None if unknown."""
    folder = options.directory(tape)
    if folder is None:
        return free_bytes(_main_device(tape, specs))
    return _free_on_disk(folder)


def _free_on_disk(folder: str) -> int:
    try:
        return shutil.disk_usage(folder).free
    except FileNotFoundError:
        raise FileNotFoundError(
            errno.ENOENT, f"the tape's offload directory {folder!r} does not exist; create it first"
        ) from None
