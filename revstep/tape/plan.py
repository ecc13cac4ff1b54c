"""Turns a Tape and a state into numbers: how many slots, how large a buffer, how many bytes."""

import errno
import shutil
from dataclasses import dataclass

import torch

from revstep.core.specs import Leaves, Specs, total_bytes
from revstep.tape import cuda_memory, host, memory, narrow, options
from revstep.tape.limits import available_bytes
from revstep.tape.offload import HostBacking, OffloadStore
from revstep.tape.options import Tape
from revstep.tape.sizes import format_bytes
from revstep.tape.spill import SpillFile
from revstep.tape.staging import Staging
from revstep.tape.store import Store

# A tape below this is taken to fit, which saves a short loop the time of asking.
_SURELY_FITS = 16 * 2**20

# A buffer holds enough states to make a transfer or a native call worth starting, and no more
# than the given part of the tape.
_BUFFER_BYTES, _BUFFER_SHARE = 4 * 2**20, 32

_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Plan:
    tape: Tape
    specs: Specs
    stored: Specs
    offloaded: bool
    steps: int
    places: int  # slots, and one more for the state being worked on
    chunk: int  # the most states in one record
    nbytes: int

    @property
    def lossy(self) -> bool:
        return self.stored != self.specs

    def allocate(self) -> tuple[Leaves, SpillFile | None]:
        """The slots, in memory or in a file. Raises before the run if they cannot fit."""
        if self.offloaded and self._on_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "an offloaded tape cannot be captured in a CUDA graph, as the host moves its "
                "states; use Tape(memory=...) or Tape(slots=...) to keep fewer on the device"
            )
        if (folder := options.directory(self.tape)) is not None:
            if self.places * total_bytes(self.stored) > shutil.disk_usage(folder).free:
                raise OSError(errno.ENOSPC, self._too_large(f"in {folder!r}"))
            return (), SpillFile(folder, self.stored, self.places)
        device = _home(self.tape, self.specs)
        try:
            if self.offloaded and self.nbytes > (free_bytes(device) or self.nbytes):
                raise MemoryError
            specs = self.stored
            if self.offloaded:
                specs = tuple(spec._replace(device=torch.device("cpu")) for spec in specs)
            return memory.allocate(specs, self.places), None
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise torch.OutOfMemoryError(self._too_large(f"on {device}")) from error

    def open(self, stacks: Leaves, file: SpillFile | None) -> Store:
        """The store for one pass."""
        if file is not None:
            file.begin_pass()
        store: Store = memory.MemoryStore(stacks)
        if self.offloaded:
            store = OffloadStore(file or self._host_backing(stacks), self.stored, self.chunk)
        if self.lossy:
            store = narrow.NarrowStore(store, self.specs, self.tape.dtype, self.chunk)
        return store

    @property
    def _on_cuda(self) -> bool:
        return any(spec.device.type == "cuda" for spec in self.specs)

    def _host_backing(self, stacks: Leaves) -> HostBacking:
        staging = Staging(self.chunk * total_bytes(self.stored)) if self._on_cuda else None
        return HostBacking(stacks, staging)

    def _too_large(self, where: str) -> str:
        free = _room(self.tape, self.specs)
        return (
            f"the tape needs {format_bytes(self.nbytes)} ({self.places} states of "
            f"{format_bytes(total_bytes(self.stored))}), which does not fit {where}"
            f"{'' if free is None else f' with {format_bytes(free)} free'}. Pass a Tape with less "
            "memory or fewer slots, shrink the state, or call under torch.no_grad()."
        )


def make(tape: Tape, specs: Specs, steps: int, read: list[bool] | None = None) -> Plan:
    """Leaves that are not `read` in reverse are stored only if steps must be recomputed."""
    if read is not None and not all(read):
        pairs = zip(specs, read, strict=True)
        fewer = make(tape, tuple(s if kept else s._replace(shape=(0,)) for s, kept in pairs), steps)
        if fewer.places == steps:
            return fewer
    stored = narrow.encoded(specs, tape.dtype)
    to_file = options.directory(tape) is not None
    offloaded = to_file or (tape.offload is not None and any(s.device != _HOST for s in specs))
    place = max(1, total_bytes(stored))
    # For each state of a chunk: two buffers and a copy on its way, then one and a temporary.
    buffers = 3 * place * offloaded + 2 * total_bytes(specs) * (stored != specs)
    places = steps if tape.slots is None else min(steps, tape.slots + 1)
    least = min(steps, 2) * place + buffers

    limit = options.budget(tape)
    if limit is not None and limit < least:
        raise ValueError(
            f"memory={tape.memory!r} is too small for a state of {format_bytes(place)}: the least "
            f"that works is memory={least} ({format_bytes(least)})"
        )

    def within(limit: int | None) -> Plan:
        count, chunk = places, places
        if buffers:
            size = places * place if limit is None else min(limit, places * place)
            chunk = max(1, min(_BUFFER_BYTES // place, size // _BUFFER_SHARE // buffers))
        if limit is not None:
            limit = max(limit, least)
            count = min(places, (limit - chunk * buffers) // place)
        nbytes = count * total_bytes(stored) + chunk * buffers
        return Plan(tape, specs, stored, offloaded, steps, count, chunk, nbytes)

    if limit is not None or tape.slots is not None or steps * place <= _SURELY_FITS:
        return within(limit)
    home = _home(tape, specs)
    if home.type == "cuda":
        room = cuda_memory.room(home, wanted=steps * place)
        plan = within(room.total // 2)
        if plan.nbytes <= room.fresh or _fits_on(home, plan):
            return plan
        # In failing, the allocator has freed all that it can, so the rest of its cache is no use.
        return within(cuda_memory.room(home).fresh // 2)
    if home == _HOST and not to_file and steps * place <= host.kept_bytes():
        return within(None)
    free = _room(tape, specs)
    return within(None if free is None else free // 2)


def free_bytes(device: torch.device) -> int | None:
    if device.type == "cuda":
        return cuda_memory.room(device).total
    available = available_bytes()
    return None if available is None else available + host.kept_bytes()


def _fits_on(device: torch.device, plan: Plan) -> bool:
    sizes = [plan.places * spec.nbytes for spec in plan.stored if spec.device == device]
    return cuda_memory.can_allocate(device, sizes)


def _home(tape: Tape, specs: Specs) -> torch.device:
    return _HOST if tape.offload is not None else max(specs, key=lambda spec: spec.nbytes).device


def _room(tape: Tape, specs: Specs) -> int | None:
    folder = options.directory(tape)
    return free_bytes(_home(tape, specs)) if folder is None else shutil.disk_usage(folder).free
