"""Routines in Triton, and the launcher that runs a step table with them.

The host works out every array's address at every step, and sends the result to the device in one
copy that it does not wait for. A kernel's only run-time argument is its step's row of addresses.
So a launch costs little, and a block of launches captured in a CUDA graph serves any later block
with the same codes, whatever its tensors: replaying it takes only a copy of that block's rows.
"""

import functools
import hashlib
import linecache
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from revstep.core import cache, devices
from revstep.core.tensors import ALIGNMENT
from revstep.kernels import step_table
from revstep.kernels.accumulators import Flushes
from revstep.kernels.routine import Job, Routine
from revstep.kernels.step_table import CODE, TIME, Binding, Rows
from revstep.kernels.transfer import upload
from revstep.kernels.triton import cuda_graphs, launch
from revstep.kernels.triton.modules import MOST_STEPS, Module, Overlap, TimeLoop
from revstep.runtime.compile_error import generating_code

# All that decides a table's launches, in two columns: each row's code, and 1 if its routine takes
# this step together with that of the row before.
_Launches: TypeAlias = NDArray[np.int32]
_CODE = 0
_CONTINUES = 1

# About how many launches a CUDA graph holds. They share the cost of one replay and one copy.
_BLOCK_LAUNCHES = 256

_ADDRESS_BYTES = 8


class Kernel(NamedTuple):
    """A `jit_for_any_size` function of a row of addresses and then of `constants`.

    Where steps overlap, its first `early` programs work on the next step.
    """

    function: launch.JitFunction
    programs: int
    warps: int
    constants: tuple[object, ...] = ()
    early: int = 0


class Launch(NamedTuple):
    """One launch of a routine's kernel, by its number. The arguments follow the first row."""

    kernel: int
    programs: int
    arguments: tuple[object, ...]


class TritonRoutine(Routine):
    """The kernels that one step launches, in order.

    Attributes:
        direction: 1 or −1 if it takes steps that follow one another in that direction in time
            together, and otherwise 0.
    """

    direction = 0

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self.kernels = kernels
        self._binaries: dict[int, list[launch.Binary]] = {}  # by device

    @staticmethod
    def run_table(
        jobs: Mapping[int, Job], rows: Rows, flushes: Flushes, device: torch.device
    ) -> None:
        """Enqueue the table's launches, and the flushes between them."""
        resolved = {}
        for code, job in jobs.items():
            own_rows = rows if len(jobs) == 1 else rows[rows[:, CODE] == code]
            routine = cast(TritonRoutine, job.routine).resolve(job, own_rows, device)
            resolved[code] = Job(routine, job.bindings, job.work)
        flushes.around(Launcher(resolved, device), rows)

    def resolve(self, job: Job, rows: Rows, device: torch.device) -> "TritonRoutine":
        """The routine that is to take these rows of a job."""
        return self

    def addresses(self, rows: Rows, bindings: Sequence[Binding]) -> NDArray[np.int64]:
        """Its arrays' addresses at each row."""
        return step_table.addresses(rows, bindings)

    def launches(self, steps: int, width: int) -> list[Launch]:
        """The launches that take some steps, whose rows of addresses are `width` apart."""
        return [Launch(i, k.programs, k.constants) for i, k in enumerate(self.kernels)]

    def launches_per_step(self) -> int:
        """How many a step takes, at most, in a long run."""
        return len(self.kernels)

    def binaries(self, device: torch.device) -> list[launch.Binary]:
        """The kernels, compiled when first needed on `device`, which must be the current one."""
        index = launch.current_device()
        if index not in self._binaries:
            if devices.is_capturing(device):
                devices.refuse_capture(
                    "its kernels are not loaded", "make the same call once before the capture"
                )
            examples = {number: arguments for number, _, arguments in self.launches(1, 1)}
            variants = [
                launch.Variant(kernel.function, (torch.int64, *examples[number]), kernel.warps)
                for number, kernel in enumerate(self.kernels)
            ]
            with generating_code("compiling Triton kernels"):
                self._binaries[index] = launch.compile_all(variants, device)
        return self._binaries[index]


class LoopingRoutine(TritonRoutine):
    """Kernels that hold the time loop. Each is told the count of steps, and the rows' width."""

    def __init__(self, kernels: Sequence[Kernel], time_loop: TimeLoop) -> None:
        super().__init__(kernels)
        self.direction = time_loop.direction

    def launches(self, steps: int, width: int) -> list[Launch]:
        """One launch of each kernel."""
        return [Launch(i, k.programs, (steps, width)) for i, k in enumerate(self.kernels)]


class OverlappingRoutine(TritonRoutine):
    """Reverse kernels that also do the early part of the next step.

    Each is told where the rows of its step and of the next one start, and its first program.
    """

    direction = -1

    def __init__(self, kernels: Sequence[Kernel], overlap: Overlap) -> None:
        super().__init__(kernels)
        self._overlap = overlap

    def addresses(self, rows: Rows, bindings: Sequence[Binding]) -> NDArray[np.int64]:
        """Odd steps take the second half of the workspace."""
        found = super().addresses(rows, bindings)
        is_odd = rows[:, TIME].astype(np.int64) & 1
        found[:, self._overlap.workspace] += is_odd * self._overlap.distance
        return found

    def launches(self, steps: int, width: int) -> list[Launch]:
        """The first step's early part has launches of its own, and the last step has no next."""
        kernels = list(enumerate(self.kernels))
        found = [Launch(i, k.early, (0, 0, 0)) for i, k in kernels if k.early]
        last = (steps - 1) * width
        for row in range(0, last, width):
            found += [Launch(i, k.programs, (row, row + width, 0)) for i, k in kernels]
        return found + [Launch(i, k.programs - k.early, (last, last, k.early)) for i, k in kernels]


@cache.memoized(1024)
def from_source(module: Module) -> TritonRoutine:
    """Load generated Triton. Equal modules give the same routine."""
    source = module.source
    # Triton reads a kernel's text through linecache.
    file = f"<revstep {hashlib.sha256(source.encode()).hexdigest()[:32]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    names: dict[str, Any] = {"__name__": "revstep.generated"}
    exec(compile(source, file, "exec"), names)
    kernels = [Kernel(names[g.name], g.programs, g.warps, early=g.early) for g in module.grids]
    if isinstance(module.across_steps, TimeLoop):
        return LoopingRoutine(kernels, module.across_steps)
    if isinstance(module.across_steps, Overlap):
        return OverlappingRoutine(kernels, module.across_steps)
    return TritonRoutine(kernels)


class Launcher:
    """Jobs, by their codes in a step table, checked once for all the parts of that table."""

    def __init__(self, jobs: Mapping[int, Job], device: torch.device) -> None:
        for job in jobs.values():
            if any(binding.misaligned() for binding in job.bindings):
                raise RuntimeError(
                    f"kernels were given memory that is not aligned to {ALIGNMENT} bytes. This is "
                    "a fault in revstep: please report it, and pass backend='torch' meanwhile."
                )
        self._jobs = jobs
        self._routines = {code: cast(TritonRoutine, job.routine) for code, job in jobs.items()}
        self._device = device
        self._width = max(len(job.bindings) for job in jobs.values())  # of a row of addresses

    def __call__(self, rows: Rows) -> None:
        """Enqueue the steps in `rows`."""
        launches = self._launches(rows)
        addresses = upload(self._addresses(rows), self._device)
        first = next(iter(self._routines.values()))
        if launch.is_interpreted(first.kernels[0].function):
            self._interpret(launches, addresses)
            return
        with launch.on_device(self._device):
            is_one_launch = len(self._routines) == 1 and isinstance(first, LoopingRoutine)
            if is_one_launch or not cuda_graphs.usable(self._device):
                self._enqueue(launches, addresses)
            else:
                self._enqueue_in_blocks(launches, addresses)

    def _addresses(self, rows: Rows) -> Tensor:
        table = np.zeros((len(rows), self._width), np.int64)
        for code, job in self._jobs.items():
            chosen = rows[:, CODE] == code if len(self._jobs) > 1 else slice(None)
            addresses = self._routines[code].addresses(rows[chosen], job.bindings)
            table[chosen, : len(job.bindings)] = addresses
        return torch.from_numpy(table)

    def _launches(self, rows: Rows) -> _Launches:
        codes = rows[:, CODE]
        launches = np.zeros((len(rows), 2), np.int32)
        launches[:, _CODE] = codes
        for code, routine in self._routines.items():
            if routine.direction:
                # Where reverse steps have been left out, recomputation jumps back in time.
                follows = np.diff(rows[:, TIME]) == routine.direction
                launches[1:, _CONTINUES] |= follows & (codes[1:] == code) & (codes[:-1] == code)
        launches[::MOST_STEPS, _CONTINUES] = 0
        return launches

    def _calls(self, launches: _Launches) -> tuple[NDArray[np.int64], ...]:
        """The calls of routines: their codes, their first rows, and their counts of steps."""
        is_first = launches[:, _CONTINUES] == 0
        is_first[0] = True
        rows = np.flatnonzero(is_first)
        return launches[rows, _CODE].astype(np.int64), rows, np.diff(rows, append=len(launches))

    def _enqueue_in_blocks(self, launches: _Launches, addresses: Tensor) -> None:
        """Each block is a CUDA graph, once it has come up often enough."""
        longest = max(routine.launches_per_step() for routine in self._routines.values())
        block_rows = max(1, _BLOCK_LAUNCHES // longest)
        routines = tuple(self._routines.items())
        for first in range(0, len(launches), block_rows):
            block = launches[first : first + block_rows]
            key = (routines, self._width, block.tobytes())
            enqueue = functools.partial(self._enqueue, block)
            cuda_graphs.run(key, enqueue, addresses[first : first + block_rows])

    def _enqueue(self, launches: _Launches, addresses: Tensor) -> None:
        """All that can be is worked out before the loop, which runs for every launch."""
        codes, rows, counts = self._calls(launches)
        kinds = (codes * (MOST_STEPS + 1) + counts).tolist()  # calls of a kind launch the same
        by_kind = {}
        for kind in set(kinds):
            code, steps = divmod(kind, MOST_STEPS + 1)
            routine = self._routines[code]
            binaries = routine.binaries(self._device)
            by_kind[kind] = [
                (binaries[kernel].launch, programs, arguments)
                for kernel, programs, arguments in routine.launches(steps, self._width)
            ]
        stream = launch.current_stream()
        row_addresses = addresses.data_ptr() + rows * (_ADDRESS_BYTES * self._width)
        for kind, row in zip(kinds, row_addresses.tolist(), strict=True):
            for start, programs, arguments in by_kind[kind]:
                start(programs, stream, row, *arguments)

    def _interpret(self, launches: _Launches, addresses: Tensor) -> None:
        for code, row, steps in np.stack(self._calls(launches), 1).tolist():
            routine = self._routines[code]
            for kernel, programs, arguments in routine.launches(steps, self._width):
                function = routine.kernels[kernel].function
                function[programs,](addresses[row : row + steps], *arguments)
