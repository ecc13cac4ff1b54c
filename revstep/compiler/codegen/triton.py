"""Emits a schedule as Triton: a module with a kernel for each launch of a step.

A kernel finds its arrays in its step's row of addresses: see kernels/triton/routine.py.
"""

import functools
import math
import os
from collections.abc import Iterator
from typing import NamedTuple

from revstep.compiler.codegen import tiling
from revstep.compiler.codegen.code import Code, indented, plus
from revstep.compiler.codegen.tiling import Preference
from revstep.compiler.codegen.triton_kernels import (
    KernelText,
    counters_kernel,
    joined_kernel,
    parameters,
    phase_kernel,
)
from revstep.compiler.codegen.triton_loops import ADDRESS_BYTES, addresses_kernel
from revstep.compiler.ir.index_map import IndexMap, Shape
from revstep.compiler.ir.indexed import BAD_INDEX
from revstep.compiler.ir.labels import Labels
from revstep.compiler.ir.namer import Namer
from revstep.compiler.ir.schedule import LoweredLoop, Schedule
from revstep.kernels.routine import Routine
from revstep.kernels.triton.modules import MOST_STEPS, Grid, Module, Overlap, TimeLoop

_HEADER = """import triton.language as tl

from revstep.kernels.triton import math as m
from revstep.kernels.triton.launch import jit_for_any_size
from revstep.kernels.triton.math import library
from revstep.kernels.triton.reductions import partial_reduce, reduce_all, store_blocks
from revstep.kernels.triton.segments import segment_sum
from revstep.kernels.triton.tiles import aligned_array, array, load_apart, store_apart, valid_lanes
"""

_LINE_BYTES = 128

TUNE_VARIABLE = "REVSTEP_TUNE"


def accumulator_shape(read: IndexMap) -> Shape:
    """The shape in which the cotangents of one read of a parameter are summed.

    A uniform parameter's are summed for each tile. That saves a field's traffic, but a small grid
    would wait longer for the reduction than for a field.
    """
    if read.reads_one_cell() and tiling.is_large(read.shape):
        return (*(1,) * (len(read.shape) - 1), tiling.most_tiles(read.shape))
    return read.shape


def padded_bytes(size: int) -> int:
    """Each array of scratch starts on a cache line."""
    return math.ceil(size / _LINE_BYTES) * _LINE_BYTES


def emit(schedule: Schedule, labels: Labels | None = None) -> Code:
    """The Python module of one step."""
    file = _File(schedule, Namer(labels), Preference())
    module = file.module()

    @functools.cache
    def candidates() -> tuple[Module, ...]:
        if module.across_steps or not any(map(tiling.is_tunable, schedule.bodies())):
            return (module,)
        files = (_File(schedule, Namer(), preference) for preference in tiling.PREFERENCES)
        return tuple(dict.fromkeys(file.module() for file in files))

    @functools.cache
    def repeating() -> Routine:
        from revstep.kernels.triton import inner_loops

        return inner_loops.from_launches(module, tuple(file.launches))

    def load() -> Routine:
        # They import Triton, which may be absent.
        from revstep.kernels.triton import routine, tuning

        if schedule.loops():
            return repeating()
        if os.environ.get(TUNE_VARIABLE) == "1" and len(candidates()) > 1:
            return tuning.from_sources(candidates(), _written(schedule))
        return routine.from_source(module)

    return Code(module.source, len(file.launches), check=load, start=lambda: False, load=load)


class _Launch(NamedTuple):
    """A kernel's number, and its arguments after the outer step's row."""

    kernel: int
    arguments: tuple[int, ...]


class _Frame(NamedTuple):
    """Where the rows and the scratch of a schedule start in the outer step's workspace, in bytes.

    The outer step's own rows are not there.
    """

    rows: int | None = None
    workspace: int = 0


class _File:
    """One step's kernels, with those of its inner loops.

    Attributes:
        launches: Those of one step, if it has inner loops. Otherwise, one for each kernel.
    """

    def __init__(self, schedule: Schedule, namer: Namer, preference: Preference) -> None:
        self._schedule = schedule
        self._preference = preference
        self._texts = [_HEADER]
        self._grids: list[Grid] = []
        self.launches = self._add_kernels(schedule, namer, _Frame(), steps=1)

    def module(self) -> Module:
        return Module("\n\n".join(self._texts), tuple(self._grids), _across_steps(self._schedule))

    def _add_kernels(
        self, schedule: Schedule, namer: Namer, frame: _Frame, steps: int
    ) -> list[_Launch]:
        """Returns the launches that take so many steps of a schedule."""
        order: list[int | list[_Launch]] = []  # its own kernels, and its loops' launches
        for found in _kernels(schedule, namer, self._preference):
            if isinstance(found, KernelText):
                order.append(self._add_kernel(found, schedule, frame))
                continue
            order.append(self._add_kernel(addresses_kernel(found, schedule), schedule, frame))
            assert found.addresses is not None
            arrays = (found.addresses, found.places[found.schedule.workspace].array)
            inner = _Frame(*(frame.workspace + schedule.buffers.offsets[a] for a in arrays))
            order.append(self._add_kernels(found.schedule, Namer(), inner, found.steps))

        launches = []
        width = len(schedule.arguments)
        for first in range(0, steps, MOST_STEPS if schedule.has_time_loop else 1):
            arguments: tuple[int, ...] = () if frame.rows is None else (first,)
            if schedule.has_time_loop:
                arguments += (min(MOST_STEPS, steps - first), width)
            for item in order:
                launches += [_Launch(item, arguments)] if isinstance(item, int) else item
        return launches

    def _add_kernel(self, kernel: KernelText, schedule: Schedule, frame: _Frame) -> int:
        """Returns its number. That of an inner loop is told which step it is to take first."""
        name = f"launch{len(self._grids)}"
        heading = ["@jit_for_any_size", f"def {name}({parameters(schedule)}):"]
        if frame.rows is not None:
            row, *others = parameters(schedule).split(", ")
            workspace = self._schedule.arguments.index(self._schedule.workspace)
            rows = plus(f"array(outer_row, {workspace}, tl.int64)", frame.rows // ADDRESS_BYTES)
            heading[1:] = [
                f"def {name}({', '.join(['outer_row', 'step', *others])}):",
                f"    {row} = {rows} + step * {len(schedule.arguments)}",
            ]
        self._texts.append("\n".join([*heading, *indented(kernel.lines), ""]))
        self._grids.append(Grid(name, kernel.programs, kernel.warps, kernel.early))
        return len(self._grids) - 1


def _kernels(
    schedule: Schedule, namer: Namer, preference: Preference
) -> Iterator[KernelText | LoweredLoop]:
    if schedule.counters:
        yield counters_kernel(schedule, namer)
    early = iter(schedule.phases[: schedule.early_phases])
    by_phase = {number: joined for joined in schedule.joined for number in joined.phases}
    for number in schedule.main_phases[schedule.early_phases :]:
        bodies = schedule.phases[number]
        if bodies[0].loop is not None:
            yield bodies[0].loop
        elif number not in by_phase:
            yield phase_kernel(bodies, schedule, namer, preference, next(early, ()))
        elif number == by_phase[number].phases.start:
            yield joined_kernel(by_phase[number], schedule, namer)


def _across_steps(schedule: Schedule) -> TimeLoop | Overlap | None:
    if schedule.has_time_loop:
        return TimeLoop(-1 if schedule.is_reverse else 1)
    if schedule.early_phases:
        return Overlap(schedule.arguments.index(schedule.workspace), schedule.buffers.size // 2)
    return None


def _written(schedule: Schedule) -> tuple[tuple[int, int], ...]:
    """The position and the size in bytes of each argument that a step writes."""
    sizes = {use.array: use.array.nbytes for body in schedule.bodies() for use in body.writes()}
    sizes |= {schedule.workspace: schedule.buffers.size, BAD_INDEX: BAD_INDEX.nbytes}
    return tuple((i, sizes[array]) for i, array in enumerate(schedule.arguments) if array in sizes)
