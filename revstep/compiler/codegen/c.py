"""Emits a schedule as C: a function for each stage, and `step`, which calls them in turn.

kernels/include/grid.h has the time loop that calls `step`, on each thread.
"""

import functools
import math

from revstep.compiler.codegen.c_stage import CStage
from revstep.compiler.codegen.c_types import c_type, pointer_type
from revstep.compiler.codegen.code import Code, indented, plus
from revstep.compiler.ir.arrays import Array, Kind
from revstep.compiler.ir.index_map import IndexMap, Shape
from revstep.compiler.ir.indexed import BAD_INDEX
from revstep.compiler.ir.labels import Labels
from revstep.compiler.ir.leaves import Scalar
from revstep.compiler.ir.namer import Namer
from revstep.compiler.ir.node import Pointwise
from revstep.compiler.ir.schedule import Body, Schedule
from revstep.kernels.c import routine

_LINE_BYTES = 64

# A parameter that is uniform along rows sums its gradient in this many reals per row, the widest
# vector's lanes, and not in a whole field. It needs rows enough to share among the threads.
_SUMS_PER_ROW = 16
_FEWEST_ROWS = 32

# Short rows share those sums in blocks of up to this many cells, while that leaves so many blocks.
# A network's 82 weights on 16 x 32 x 32 cells then have 0.3 MB of sums, and not 2.7 MB.
_MOST_BLOCK_CELLS = 512
_FEWEST_BLOCKS = 64

# A step of no more values than this can afford a copy of its code for each end of a row.
_MOST_PEELED_VALUES = 400


def accumulator_shape(read: IndexMap) -> Shape:
    """The shape in which the cotangents of one read of a parameter are summed."""
    *outer, width = read.shape or (1,)
    if math.prod(outer) < _FEWEST_ROWS or width <= _SUMS_PER_ROW:
        return read.shape
    if not _is_uniform_along(read, -1):
        return read.shape
    # A block must lie within one index of the first axis, along which a wavefront divides the rows.
    if len(outer) > 1 and _is_uniform_along(read, -2):
        most = min(_MOST_BLOCK_CELLS // width, math.prod(outer) // _FEWEST_BLOCKS)
        outer[-1] //= max((n for n in range(2, most + 1) if outer[-1] % n == 0), default=1)
    return (*outer, _SUMS_PER_ROW)


def _is_uniform_along(read: IndexMap, axis: int) -> bool:
    return read.axes[axis].source_axis is None and read.axes[axis].covered() == read.shape[axis]


def padded_bytes(size: int) -> int:
    """Arrays of scratch lie an odd count of lines apart, so as not to compete for cache sets."""
    lines = math.ceil(size / _LINE_BYTES)
    return (lines if lines % 2 else lines + 1) * _LINE_BYTES


def emit(schedule: Schedule, labels: Labels | None = None) -> Code:
    """The C file of one step."""
    source = _File(schedule, Namer(labels)).text()
    bodies = schedule.bodies()
    stencil = None if schedule.halo is None else routine.Stencil(bodies[0].shape, schedule.halo)
    load = functools.partial(
        routine.from_source, source, schedule.dtype, barriers=len(schedule.phases), stencil=stencil
    )
    return Code(source, len(bodies), load)


class _PositionalNamer(Namer):
    """Names arrays and scalars by their first use, so that stages that do the same read alike."""

    def __init__(self) -> None:
        super().__init__()
        self._positions: dict[Array | Scalar, str] = {}

    def array(self, array: Array) -> str:
        return self._positions.setdefault(array, f"argument{len(self._positions)}")

    def scalar(self, scalar: Scalar) -> str:
        return self._positions.setdefault(scalar, f"argument{len(self._positions)}")


class _File:
    """The text of one file. Stages that differ only in their arrays share a function."""

    def __init__(self, schedule: Schedule, namer: Namer) -> None:
        self._schedule = schedule
        self._namer = namer
        self._peeled = sum(len(body.values) for body in schedule.bodies()) <= _MOST_PEELED_VALUES
        self._functions: list[str] = []
        self._function_names: dict[str, str] = {}  # by their text with positional names

    def text(self) -> str:
        statements = [
            f"{pointer_type(array, self._schedule.dtype)}const {self._pointer(array)} = "
            f"array_at(&job->arrays[{i}], at);"
            for i, array in enumerate(self._schedule.arguments)
        ]
        for number, phase in enumerate(self._schedule.phases):
            if number > 0:  # the time loop has the barrier that ends the last phase
                statements.append("barrier(job->barrier, team);")
            statements += [self._call(body) for body in phase]
        step = [
            "static void step(const Job *job, const Step at, int thread, int team,",
            "                 const Part *only) {",
            *indented(statements),
            "}\n",
        ]
        header = "\n".join(['#include "grid.h"', *self._declarations()])
        return "\n\n".join([header, *self._functions, "\n".join(step)])

    def _declarations(self) -> list[str]:
        values = [value for body in self._schedule.bodies() for value in body.values]
        dtypes = {c_type(value.dtype, self._schedule.dtype).definition for value in values} - {""}
        rows = (value.operation for value in values)
        functions = {row.c_declaration for row in rows if isinstance(row, Pointwise)} - {""}
        includes = ['#include "dtypes.h"'] if dtypes else []
        if BAD_INDEX in self._schedule.arguments:
            includes.append('#include "indexed.h"')
        if any(body.cumsums for body in self._schedule.bodies()):
            includes.append('#include "cumsum.h"')
        return [*includes, *sorted(dtypes), *sorted(functions)]

    def _call(self, body: Body) -> str:
        """The statement that runs a stage. Its function is added to the file, if it is new."""
        positional = CStage(body, self._schedule, self._peeled, _PositionalNamer())
        key = positional.function("stage")
        if key not in self._function_names:
            name = self._function_names[key] = f"stage{len(self._functions)}"
            self._functions.append(
                CStage(body, self._schedule, self._peeled, self._namer).function(name)
            )

        rows, width, block, serial, by_columns = body.division()
        part = f"thread_part({rows}, {width}, {block}, thread, team)"
        if by_columns:
            part = f"thread_columns({rows}, {width}, thread, team)"
        if serial:
            part = f"(Part){{0, thread == 0 ? {rows} : 0, 0, {width}}}"
        if self._schedule.halo is not None:  # a wavefront chooses the cells itself
            part = f"only ? *only : {part}"
        arguments = [
            part,
            *map(self._pointer, positional.arrays),
            *(
                f"{self._pointer(Array.of_scalars(s.dtype))}[{s.number}]"
                for s in positional.scalars
            ),
        ]
        return f"{self._function_names[key]}({', '.join(arguments)});"

    def _pointer(self, array: Array) -> str:
        if array.kind is not Kind.SCRATCH:
            return f"{self._namer.array(array)}_ptr"
        real = self._schedule.dtype
        offset = self._schedule.buffers.offsets[array] // real.itemsize
        pointer = plus(self._pointer(self._schedule.workspace), offset)
        return pointer if array.dtype == real else f"({pointer_type(array, real)})({pointer})"
