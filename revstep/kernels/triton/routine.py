"""Runs a step table with Triton kernels.

The host works out every array's address at every step, and sends the result to the device in one
copy that it does not wait for. A kernel's only run-time argument is its step's row of addresses.
So a launch costs little, and a block of launches captured in a CUDA graph serves any later block
with the same codes, whatever its tensors: replaying it takes only a copy of that block's rows.
"""

import hashlib
import itertools
import linecache
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from revstep.core import cache
from revstep.core.tensors import ALIGNMENT
from revstep.kernels import step_table
from revstep.kernels.accumulators import Flushes
from revstep.kernels.routine import Job, Routine
from revstep.kernels.step_table import CODE, TIME, Binding, Rows
from revstep.kernels.transfer import upload
from revstep.kernels.triton import cuda_graphs, launch
from revstep.runtime.compile_error import generating_code

# All that decides the launches. For each row: its code, and 1 if it joins the row before's launch.
Steps: TypeAlias = NDArray[np.int32]

# About how many launches a CUDA graph holds. They share the cost of one replay and one copy.
_BLOCK_LAUNCHES = 256


class Kernel(NamedTuple):
    """A `jit_for_any_size` function of a row of addresses and then of `constants`."""

    function: Any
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
        self.kernels, self.direction, self.recurrent = kernels, direction, direction != 0
        self._binaries: dict[int, list[launch.Binary]] = {}  # by device

    @staticmethod
    def run_table(
        jobs: Mapping[int, Job], rows: Rows, flushes: Flushes, device: torch.device
    ) -> None:
        """Enqueue the table's launches, and the flushes between them."""
        routines = {code: cast(TritonRoutine, job.routine) for code, job in jobs.items()}
        bindings = {code: job.bindings for code, job in jobs.items()}
        flushes.around(Launcher(routines, bindings, device), rows)

    def binaries(self, device: torch.device) -> list[launch.Binary]:
        """They are compiled when first needed on `device`, which must be the current one."""
        index = triton.runtime.driver.active.get_current_device()
        if index not in self._binaries:
            examples = (torch.int64, 0, 0) if self.recurrent else (torch.int64,)
            specs = [(k.function, examples + k.constants, k.warps) for k in self.kernels]
            with generating_code("compiling Triton kernels"):
                self._binaries[index] = launch.compile_all(specs, device)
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
    """Routines and their arrays, each by its code in the step table. Call it with rows."""

    def __init__(
        self,
        routines: dict[int, TritonRoutine],
        bindings: Mapping[int, Sequence[Binding]],
        device: torch.device,
    ) -> None:
        for bound in bindings.values():
            if any(binding.misaligned() for binding in bound):
                raise RuntimeError(
                    f"kernels were given memory that is not aligned to {ALIGNMENT} bytes. This is "
                    "a fault in revstep: please report it, and pass backend='torch' meanwhile."
                )
        self._routines, self._bindings, self._device = routines, bindings, device
        self._width = max(map(len, bindings.values()))

    def __call__(self, rows: Rows) -> None:
        steps, table = self._steps(rows), upload(self._addresses(rows), self._device)
        if launch.interpreted(next(iter(self._routines.values())).kernels[0].function):
            self._interpret(steps, table)
            return
        with launch.on_device(self._device):
            one_launch = [routine.recurrent for routine in self._routines.values()] == [True]
            if one_launch or not cuda_graphs.usable(self._device):
                self._launch(steps, table)
                return
            most = max(len(routine.kernels) for routine in self._routines.values())
            block, routines = max(1, _BLOCK_LAUNCHES // most), tuple(self._routines.items())
            for first in range(0, len(rows), block):
                some = steps[first : first + block]
                cuda_graphs.run(
                    (routines, some.tobytes()),
                    lambda addresses, some=some: self._launch(some, addresses),  # type: ignore[misc]
                    table[first : first + block],
                )

    def _addresses(self, rows: Rows) -> Tensor:
        table = np.zeros((len(rows), self._width), np.int64)
        for code, bound in self._bindings.items():
            chosen = rows[:, CODE] == code if len(self._bindings) > 1 else slice(None)
            table[chosen, : len(bound)] = step_table.addresses(rows[chosen], bound)
        return torch.from_numpy(table)

    def _steps(self, rows: Rows) -> Steps:
        steps = np.zeros((len(rows), 2), np.int32)
        steps[:, 0] = codes = rows[:, CODE]
        for code, routine in self._routines.items():
            if routine.recurrent:
                # Where reverse steps have been left out, recomputation jumps back in time.
                follows = np.diff(rows[:, TIME]) == routine.direction
                steps[1:, 1] |= follows & (codes[1:] == code) & (codes[:-1] == code)
        return steps

    def _calls(self, steps: Steps) -> Iterator[tuple[int, int, tuple[int, ...]]]:
        """Each call of a routine: its code, its first row, and its further run-time arguments."""
        codes, starts = steps[:, 0].tolist(), np.flatnonzero(steps[1:, 1] == 0) + 1
        for row, end in itertools.pairwise([0, *starts.tolist(), len(steps)]):
            recurrent = self._routines[codes[row]].recurrent
            yield codes[row], row, (end - row, self._width) if recurrent else ()

    def _launch(self, steps: Steps, table: Tensor) -> None:
        launches = {}
        for code, routine in self._routines.items():
            pairs = zip(routine.binaries(self._device), routine.kernels, strict=True)
            launches[code] = [(b.launch, kernel.programs, kernel.constants) for b, kernel in pairs]
        stream, first, row_bytes = launch.current_stream(), table.data_ptr(), 8 * self._width
        for code, row, arguments in self._calls(steps):
            for start, programs, constants in launches[code]:
                start(programs, stream, first + row * row_bytes, *arguments, *constants)

    def _interpret(self, steps: Steps, table: Tensor) -> None:
        for code, row, arguments in self._calls(steps):
            rows = table[row : row + (arguments[0] if arguments else 1)]
            for kernel in self._routines[code].kernels:
                kernel.function[kernel.programs,](rows, *arguments, *kernel.constants)
