"""Emits a schedule as Triton: a module with a kernel for each launch of a step.

A kernel finds its arrays in its step's row of addresses: see kernels/triton/routine.py.
"""

import functools
import math
import os
from collections.abc import Iterator

from revstep.compiler.codegen import tiling
from revstep.compiler.codegen.code import Code, indented
from revstep.compiler.codegen.tiling import Preference
from revstep.compiler.codegen.triton_kernels import (
    KernelText,
    counters_kernel,
    joined_kernel,
    parameters,
    phase_kernel,
)
from revstep.compiler.ir.index_map import IndexMap, Shape
from revstep.compiler.ir.indexed import BAD_INDEX
from revstep.compiler.ir.labels import Labels
from revstep.compiler.ir.namer import Namer
from revstep.compiler.ir.schedule import Schedule
from revstep.kernels.routine import Routine
from revstep.kernels.triton.modules import Grid, Module, Overlap, TimeLoop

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
    module = _module(schedule, Namer(labels), Preference())

    @functools.cache
    def candidates() -> tuple[Module, ...]:
        if module.across_steps or not any(map(tiling.is_tunable, schedule.bodies())):
            return (module,)
        return tuple(dict.fromkeys(_module(schedule, Namer(), p) for p in tiling.PREFERENCES))

    def load() -> Routine:
        # They import Triton, which may be absent.
        from revstep.kernels.triton import routine, tuning

        if os.environ.get(TUNE_VARIABLE) == "1" and len(candidates()) > 1:
            return tuning.from_sources(candidates(), _written(schedule))
        return routine.from_source(module)

    return Code(module.source, len(module.grids), check=load, start=lambda: False, load=load)


def _module(schedule: Schedule, namer: Namer, preference: Preference) -> Module:
    texts = [_HEADER]
    grids = []
    for number, kernel in enumerate(_kernels(schedule, namer, preference)):
        name = f"launch{number}"
        heading = ["@jit_for_any_size", f"def {name}({parameters(schedule)}):"]
        texts.append("\n".join([*heading, *indented(kernel.lines), ""]))
        grids.append(Grid(name, kernel.programs, kernel.warps, kernel.early))
    return Module("\n\n".join(texts), tuple(grids), _across_steps(schedule))


def _kernels(schedule: Schedule, namer: Namer, preference: Preference) -> Iterator[KernelText]:
    if schedule.counters:
        yield counters_kernel(schedule, namer)
    early = iter(schedule.phases[: schedule.early_phases])
    by_phase = {number: joined for joined in schedule.joined for number in joined.phases}
    for number in schedule.main_phases[schedule.early_phases :]:
        if number not in by_phase:
            bodies = schedule.phases[number]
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
