"""Emits a schedule as Triton: a kernel for each phase, whose programs divide among its stages.

A kernel's only argument is its step's row of addresses, as kernels/triton/routine.py lays them out.
"""

import functools
import math
from collections.abc import Sequence

from revstep.compiler.codegen import tiling
from revstep.compiler.codegen.code import Code, indented, plus
from revstep.compiler.codegen.triton_recurrence import TritonRecurrence
from revstep.compiler.codegen.triton_stage import TritonStage
from revstep.compiler.ir.arrays import Kind
from revstep.compiler.ir.index_map import IndexMap, Shape
from revstep.compiler.ir.labels import Labels
from revstep.compiler.ir.namer import Namer
from revstep.compiler.ir.schedule import Body, Schedule
from revstep.kernels.routine import Routine

_HEADER = """import triton.language as tl

from revstep.kernels.triton import math as m
from revstep.kernels.triton.launch import jit_for_any_size
from revstep.kernels.triton.math import library
from revstep.kernels.triton.segments import segment_sum
from revstep.kernels.triton.tiles import aligned_array, array, valid_lanes
from revstep.kernels.triton.tiles import partial_max, partial_sum
"""

_LINE_BYTES = 128


def accumulator_shape(read: IndexMap) -> Shape:
    """The shape in which the cotangents of one read of a parameter are summed."""
    if read.reads_one_cell() and tiling.sums_by_tile(read.shape):
        return (*(1,) * (len(read.shape) - 1), tiling.most_programs(read.shape))
    return read.shape


def padded_bytes(size: int) -> int:
    """Each array of scratch starts on a cache line."""
    return math.ceil(size / _LINE_BYTES) * _LINE_BYTES


def emit(schedule: Schedule, labels: Labels | None = None) -> Code:
    """The Python module of one step."""
    namer = Namer(labels)
    kernels = []
    grids = []
    for number, phase in enumerate(schedule.phases):
        text, programs = _kernel(f"phase{number}", phase, schedule, namer)
        kernels.append(text)
        grids.append((f"phase{number}", programs))
    source = "\n\n".join([_HEADER, *kernels])
    load = functools.partial(_load, source, tuple(grids), _direction(schedule))
    return Code(source, len(kernels), check=load, start=lambda: False, load=load)


def _load(source: str, grids: tuple[tuple[str, int], ...], direction: int) -> Routine:
    from revstep.kernels.triton import routine  # it imports Triton, which may be absent

    return routine.from_source(source, grids, warps=tiling.WARPS, direction=direction)


def _direction(schedule: Schedule) -> int:
    """Which way in time a recurrence carries its values. It is 0 for any other schedule."""
    if not schedule.carried:
        return 0
    return 1 if any(read.array.kind is Kind.STATE for read in schedule.carried) else -1


def _kernel(name: str, phase: Sequence[Body], schedule: Schedule, namer: Namer) -> tuple[str, int]:
    """The text of one phase's kernel, and its count of programs."""
    stage_class = TritonRecurrence if schedule.carried else TritonStage
    lines = []
    programs = 0
    for number, body in enumerate(phase):
        tiles = tiling.choose(body, schedule.dtype.itemsize)
        lines.append(f"tile = {plus('tl.program_id(0)', -programs)}")
        if len(phase) == 1:
            lines += stage_class(body, tiles, schedule, namer).statements()
        else:
            # Triton gives a name one type in a whole kernel, so each stage has names of its own.
            statements = stage_class(body, tiles, schedule, namer, f"_{number}").statements()
            lines += [f"if (tile >= 0) & (tile < {tiles.programs}):", *indented(statements)]
        programs += tiles.programs
    parameters = "first, steps, width" if schedule.carried else "row"
    heading = ["@jit_for_any_size", f"def {name}({parameters}):"]
    return "\n".join([*heading, *indented(lines), ""]), programs
