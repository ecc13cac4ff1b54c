"""Routines in Triton, and the launcher that runs a step table with them.

The host works out every array's address at every step, and sends the result to the device in one
copy that it does not wait for. A kernel's only run-time argument is its step's row of addresses.
So a launch costs little, and a block of launches captured in a CUDA graph serves any later block
with the same codes, whatever its tensors: replaying it takes only a copy of that block's rows.
"""

import functools
import hashlib
import itertools
import linecache
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from revstep.core import cache
from revstep.core.tensors import ALIGNMENT
from revstep.kernels import step_table
from revstep.kernels.accumulators import Flushes
from revstep.kernels.routine import Job, Routine
from revstep.kernels.step_table import CODE, TIME, Rows
from revstep.kernels.transfer import upload
from revstep.kernels.triton import cuda_graphs, launch
from revstep.runtime.compile_error import generating_code

# All that decides a table's launches, in two columns: each row's code, and 1 if the launch of the
# row before takes this step too.
_Launches: TypeAlias = NDArray[np.int32]
_CODE = 0
_CONTINUES = 1

# About how many launches a CUDA graph holds. They share the cost of one replay and one copy.
_BLOCK_LAUNCHES = 256

_ADDRESS_BYTES = 8


class Kernel(NamedTuple):
    """A `jit_for_any_size` function of a row of addresses and then of `constants`."""

    function: launch.JitFunction
    programs: int
    warps: int
    constants: tuple[object, ...] = ()


class TritonRoutine(Routine):
    """The kernels that one step launches, in order.

    With a `direction` in time, 1 or −1, it is a recurrence: a single kernel that takes many steps,
    each from where the last one ended. After its first row it is given their count, and the
    distance from one row to the next.
    """

    def __init__(self, kernels: Sequence[Kernel], direction: int = 0) -> None:
        self.kernels = kernels
        self.direction = direction
        self.recurrent = direction != 0
        self._binaries: dict[int, list[launch.Binary]] = {}  # by device

    @staticmethod
    def run_table(
        jobs: Mapping[int, Job], rows: Rows, flushes: Flushes, device: torch.device
    ) -> None:
        """Enqueue the table's launches, and the flushes between them."""
        flushes.around(Launcher(jobs, device), rows)

    def binaries(self, device: torch.device) -> list[launch.Binary]:
        """The kernels, compiled when first needed on `device`, which must be the current one."""
        index = launch.current_device()
        if index not in self._binaries:
            examples = (torch.int64, 0, 0) if self.recurrent else (torch.int64,)
            variants = [
                launch.Variant(kernel.function, examples + kernel.constants, kernel.warps)
                for kernel in self.kernels
            ]
            with generating_code("compiling Triton kernels"):
                self._binaries[index] = launch.compile_all(variants, device)
        return self._binaries[index]


@cache.memoized(1024)
def from_source(
    source: str, grids: tuple[tuple[str, int], ...], *, warps: int, direction: int
) -> TritonRoutine:
    """Load generated Triton, the text of a module. Equal arguments give the same routine.

    `grids` has the name and the count of programs of each kernel that a step launches, in order.
    `direction` is TritonRoutine's.
    """
    # Triton reads a kernel's text through linecache.
    file = f"<revstep {hashlib.sha256(source.encode()).hexdigest()[:32]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    module: dict[str, Any] = {"__name__": "revstep.generated"}
    exec(compile(source, file, "exec"), module)
    kernels = [Kernel(module[name], programs, warps) for name, programs in grids]
    return TritonRoutine(kernels, direction)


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
            is_one_launch = len(self._routines) == 1 and first.recurrent
            if is_one_launch or not cuda_graphs.usable(self._device):
                self._enqueue(launches, addresses)
            else:
                self._enqueue_in_blocks(launches, addresses)

    def _addresses(self, rows: Rows) -> Tensor:
        table = np.zeros((len(rows), self._width), np.int64)
        for code, job in self._jobs.items():
            chosen = rows[:, CODE] == code if len(self._jobs) > 1 else slice(None)
            table[chosen, : len(job.bindings)] = step_table.addresses(rows[chosen], job.bindings)
        return torch.from_numpy(table)

    def _launches(self, rows: Rows) -> _Launches:
        codes = rows[:, CODE]
        launches = np.zeros((len(rows), 2), np.int32)
        launches[:, _CODE] = codes
        for code, routine in self._routines.items():
            if routine.recurrent:
                # Where reverse steps have been left out, recomputation jumps back in time.
                follows = np.diff(rows[:, TIME]) == routine.direction
                launches[1:, _CONTINUES] |= follows & (codes[1:] == code) & (codes[:-1] == code)
        return launches

    def _calls(self, launches: _Launches) -> Iterator[tuple[int, int, tuple[int, ...]]]:
        """Each call of a routine: its code, its first row, and its further run-time arguments."""
        codes = launches[:, _CODE].tolist()
        later_starts = np.flatnonzero(launches[1:, _CONTINUES] == 0) + 1
        for row, end in itertools.pairwise([0, *later_starts.tolist(), len(launches)]):
            recurrent = self._routines[codes[row]].recurrent
            yield codes[row], row, (end - row, self._width) if recurrent else ()

    def _enqueue_in_blocks(self, launches: _Launches, addresses: Tensor) -> None:
        """Each block is a CUDA graph, once it has come up often enough."""
        most_kernels = max(len(routine.kernels) for routine in self._routines.values())
        block_rows = max(1, _BLOCK_LAUNCHES // most_kernels)
        routines = tuple(self._routines.items())
        for first in range(0, len(launches), block_rows):
            block = launches[first : first + block_rows]
            key = (routines, self._width, block.tobytes())
            enqueue = functools.partial(self._enqueue, block)
            cuda_graphs.run(key, enqueue, addresses[first : first + block_rows])

    def _enqueue(self, launches: _Launches, addresses: Tensor) -> None:
        by_code = {}
        for code, routine in self._routines.items():
            pairs = zip(routine.binaries(self._device), routine.kernels, strict=True)
            by_code[code] = [
                (binary.launch, kernel.programs, kernel.constants) for binary, kernel in pairs
            ]
        stream = launch.current_stream()
        first_row = addresses.data_ptr()
        row_bytes = _ADDRESS_BYTES * self._width
        for code, row, arguments in self._calls(launches):
            for start, programs, constants in by_code[code]:
                start(programs, stream, first_row + row * row_bytes, *arguments, *constants)

    def _interpret(self, launches: _Launches, addresses: Tensor) -> None:
        for code, row, arguments in self._calls(launches):
            steps = arguments[0] if arguments else 1
            rows = addresses[row : row + steps]
            for kernel in self._routines[code].kernels:
                kernel.function[kernel.programs,](rows, *arguments, *kernel.constants)
