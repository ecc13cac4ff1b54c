"""Routines in C, which run a whole step table in one call of the time loop in time_loop.h."""

import ctypes
import functools
from abc import abstractmethod
from array import array
from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from revstep.core import profiling
from revstep.kernels import step_table
from revstep.kernels.accumulators import NO_FLUSHES, Flushes
from revstep.kernels.c import build, threads
from revstep.kernels.routine import Job, Launcher, Routine, RunPart, name_of
from revstep.kernels.step_table import Binding, Rows
from revstep.runtime.replay import NativeCall

# The fields of a job before its bindings, and those of each binding, which starts with its address.
_JOB_WORDS = 4
_BINDING_WORDS = 5

# Which of a binding's fields point to its stack, and to its pair.
_ADDRESS_WORDS = (0, 3, 4)

# The size and alignment of a Barrier of threads.h.
_BARRIER_BYTES = 256


class Memory:
    """The structures and scratch of one native call, which live as long as this object.

    Every field of the structures is 64 bits wide.
    """

    def __init__(self) -> None:
        self._blocks: list[object] = []

    def pack(self, words: Sequence[int]) -> int:
        """The address of a structure or array that holds these integers and addresses."""
        block = array("q", words)
        self._blocks.append(block)
        return block.buffer_info()[0]

    def zeros(self, size: int, alignment: int) -> int:
        """The address of `size` bytes of zeros."""
        block = array("b", [0]) * (size + alignment)
        self._blocks.append(block)
        start = block.buffer_info()[0]
        return start + -start % alignment


class CRoutine(Routine):
    """A function of a loaded library, named `symbol`, that can be a job's `take_steps`.

    `barriers` counts those in one step, with the one that ends it.
    """

    def __init__(self, library: build.Library, symbol: str, barriers: int) -> None:
        self._library = library
        self._take_steps = ctypes.c_int64.from_buffer(getattr(library.functions, symbol)).value
        self._barriers = barriers

    @abstractmethod
    def plan(self, team: int, bindings: Sequence[Binding], memory: Memory) -> Sequence[int]:
        """The fields of the structure that tells `take_steps` how `team` threads share the work.

        It must not point into the bindings, which a replay moves.
        """

    def before_steps(self, count: int) -> None:
        """Is told that it is about to take at most so many steps."""

    @staticmethod
    def run_table(
        jobs: Mapping[int, Job], rows: Rows, flushes: Flushes, device: torch.device
    ) -> None:
        """Run the table in one native call."""
        _Table(jobs, rows, flushes).run((jobs, flushes), 0, len(rows))

    def in_parts(self, jobs: Mapping[int, Job], rows: Rows, device: torch.device) -> RunPart:
        """The structures are packed once."""
        return functools.partial(_Table(jobs, rows, NO_FLUSHES).run, jobs)

    @staticmethod
    def native_call(jobs: Mapping[int, Job], rows: Rows) -> NativeCall:
        """It holds the structures and the routines, and none of the jobs' tensors."""
        table, name = _Table(jobs, rows, NO_FLUSHES), name_of(jobs)

        def run(owner: object) -> None:
            with profiling.span(name):
                table.run(owner, 0, len(rows))

        pointers = []
        for code, job in jobs.items():
            for place, binding in enumerate(job.bindings):
                start = _JOB_WORDS + _BINDING_WORDS * place
                tensors = (binding.stack, *binding.pair)
                for offset, tensor in zip(_ADDRESS_WORDS, tensors, strict=False):
                    if tensor is not None and tensor.numel():
                        pointers.append((table.words[code], start + offset, tensor))
        return NativeCall(run, pointers)

    def launcher(self, job: Job, places: Sequence[int], device: torch.device) -> Launcher:
        """The structures are packed once, and a launch only writes addresses into them."""
        step_table.check_device(job.bindings, device)
        team = threads.team_size(self._library, job.work // self._barriers)
        memory = Memory()
        words = array("q", self._words(job, team, memory))
        rows = step_table.forward(0, 1, recorded=False)
        fields = _table_words(rows, [words.buffer_info()[0]], NO_FLUSHES, memory)
        table = ctypes.c_void_p(memory.pack(fields))
        offsets = [_JOB_WORDS + _BINDING_WORDS * place for place in places]
        run_table = self._library.functions.run_table
        owners = (memory, words, job, rows)

        def launch(tensors: Sequence[Tensor]) -> None:
            self.before_steps(1)
            for offset, tensor in zip(offsets, tensors, strict=True):
                words[offset] = tensor.data_ptr()
            threads.call(run_table, team, table, keep_alive=(owners, tensors))

        return launch

    def _words(self, job: Job, team: int, memory: Memory) -> list[int]:
        """The fields of a job."""
        words = [self._take_steps, memory.pack(self.plan(team, job.bindings, memory))]
        words.append(memory.zeros(_BARRIER_BYTES, _BARRIER_BYTES))
        words.append(0 if job.condition is None else memory.pack(job.condition.words()))
        for binding in job.bindings:
            words += binding.words()
        return words


class _Table:
    """A step table's native structures. It holds none of the jobs' tensors.

    Attributes:
        words: By code, the fields of each job.
    """

    def __init__(self, jobs: Mapping[int, Job], rows: Rows, flushes: Flushes) -> None:
        routines = {code: cast(CRoutine, job.routine) for code, job in jobs.items()}
        library = next(iter(routines.values()))._library  # each one has the time loop
        work = max(job.work // routines[code]._barriers for code, job in jobs.items())
        self._team = threads.team_size(library, work)
        self._routines = list(routines.values())
        self._rows = rows
        self._memory = Memory()
        self.words: dict[int, array[int]] = {}
        job_addresses = [0] * (max(jobs) + 1)
        for code, job in jobs.items():
            self.words[code] = array("q", routines[code]._words(job, self._team, self._memory))
            job_addresses[code] = self.words[code].buffer_info()[0]
        self._fields = array("q", _table_words(rows, job_addresses, flushes, self._memory))
        self._address = ctypes.c_void_p(self._fields.buffer_info()[0])
        self._run_table = library.functions.run_table

    def run(self, owner: object, start: int, stop: int) -> None:
        """Take the rows from `start` to before `stop`, given the owner of their arrays."""
        for routine in self._routines:
            routine.before_steps(stop - start)
        self._fields[0], self._fields[1] = start, stop
        threads.call(self._run_table, self._team, self._address, keep_alive=(self, owner))


def _table_words(
    rows: Rows, job_addresses: Sequence[int], flushes: Flushes, memory: Memory
) -> list[int]:
    """The fields of a StepTable, for all of its rows."""
    accumulators = []
    for recent, total in flushes.sums:
        accumulators += [recent.data_ptr(), total.data_ptr(), recent.numel()]
    return [
        0,
        len(rows),
        rows.ctypes.data,
        memory.pack(job_addresses),
        memory.pack([*flushes.rows, len(rows)]),
        memory.pack(accumulators),
        len(flushes.sums),
    ]
