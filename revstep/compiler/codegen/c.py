"""Emits a schedule as C: a function for each stage, and the list of one step's calls.

Stages that differ only in their arrays, or in the fixed indices at which they use them, share a
function. kernels/c/stages.c makes the calls, as c_tasks.py divides them among the threads. If
the functions would be too many, the stages start as bytecode, and kernels/c/tiered.py builds them.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping

from revstep.compiler.codegen import c_tasks
from revstep.compiler.codegen.c_bytecode import Assembler
from revstep.compiler.codegen.c_stage import CStage, Options, Pointer, pointers
from revstep.compiler.codegen.c_types import c_type
from revstep.compiler.codegen.code import Code, indented, plus
from revstep.compiler.ir import schedule as schedules
from revstep.compiler.ir.arrays import Array, Kind
from revstep.compiler.ir.index_map import IndexMap, Shape
from revstep.compiler.ir.indexed import BAD_INDEX
from revstep.compiler.ir.inner_loops import FLAG_DTYPE
from revstep.compiler.ir.labels import Labels
from revstep.compiler.ir.leaves import Scalar
from revstep.compiler.ir.namer import Namer
from revstep.compiler.ir.node import Node, Pointwise
from revstep.compiler.ir.origins import Origins
from revstep.compiler.ir.schedule import Body, LoweredLoop, Schedule
from revstep.compiler.ir.signatures import signature
from revstep.core import collector, progress
from revstep.kernels.c import generated, tiered
from revstep.kernels.c.tasks import Argument, Call, Loop, Place
from revstep.kernels.c.units import Source
from revstep.kernels.routine import Routine

_LINE_BYTES = 64

# The number of that function, counted from the end of the file.
_INTERPRETER = -1

# A parameter that is uniform along rows sums its gradient in this many reals per row, the widest
# vector's lanes, and not in a whole field. It needs rows enough to share among the threads.
_SUMS_PER_ROW = 16
_FEWEST_ROWS = 32

# Short rows share those sums in blocks of up to this many cells, while that leaves so many blocks.
# A network's 82 weights on 16 x 32 x 32 cells then have 0.3 MB of sums, and not 2.7 MB.
_MOST_BLOCK_CELLS = 512
_FEWEST_BLOCKS = 64

# A step whose distinct stages have no more values than this can afford the time to build further
# copies of their code, for the ends of rows and for the rim. Heavier steps gain nothing by them.
_MOST_PEELED_VALUES = 800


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
    """The C file of one step. With `labels` it ends in a comment that lists the calls."""
    signatures = _signatures(schedule)
    is_tiered = labels is None and len(set(signatures.values())) > tiered.most_functions()
    assembler = Assembler(schedule.dtype) if is_tiered else None
    file = _File(schedule, signatures, None if labels is None else Namer(labels), assembler)
    program = file.program()
    load: Callable[[], Routine] = functools.partial(generated.GeneratedRoutine, program)
    if is_tiered:
        whole = functools.cache(lambda: _whole_program(schedule))
        load = functools.partial(tiered.TieredRoutine, program, whole, file.costs())
    source = program.text() if labels is None else f"{program.text()}\n{file.listing()}\n"
    return Code(
        source,
        sum(count for _, count in schedule.counted_bodies()),
        check=functools.cache(generated.runtime),
        start=functools.partial(generated.start, program),
        load=functools.cache(load),
    )


@collector.paused()
@progress.compiling("generating a step's kernels")
def _whole_program(schedule: Schedule) -> generated.Program:
    """A step's code, none of which is interpreted."""
    return _File(schedule, _signatures(schedule), None, None).program()


def _signatures(schedule: Schedule) -> dict[Body, Hashable]:
    return {body: signature(body) for body, _ in schedule.counted_bodies()}


def _barriers(schedule: Schedule) -> int:
    """How many a step has, with those of its inner loops."""
    waiting = (loop for loop in schedule.loops() if not loop.schedule.threads_keep_apart)
    return len(schedule.phases) + sum(
        loop.likely_steps * _barriers(loop.schedule) for loop in waiting
    )


def _distinct_values(schedule: Schedule) -> int:
    """About how many values its functions have. Stages that share one have the same operations."""
    outlines = {tuple(value.op for value in body.values) for body, _ in schedule.counted_bodies()}
    return sum(map(len, outlines))


def _taped(schedule: Schedule) -> set[Array]:
    """The arrays that are worth prefetching. A forward step's state was written a moment ago."""
    is_forward = any(array.kind is Kind.NEXT for array in schedule.arguments)
    kinds = (Kind.SAVED,) if is_forward else (Kind.SAVED, Kind.STATE)
    return {array for array in schedule.arguments if array.kind in kinds}


class _PositionalNamer(Namer):
    """Names arrays and scalars by their first use, so that stages that do the same read alike."""

    def __init__(self) -> None:
        super().__init__()
        self._positions: dict[Array | Scalar, str] = {}

    def array(self, array: Array) -> str:
        return self._positions.setdefault(array, f"argument{len(self._positions)}")

    def scalar(self, scalar: Scalar) -> str:
        return self._positions.setdefault(scalar, f"argument{len(self._positions)}")

    def value_prefix(self, node: Node, origins: Origins) -> str:
        return "v"


class _File:
    """One step's functions and calls. With no `namer`, arrays are named by their positions.

    With an `assembler`, all the stages that it can take are interpreted, by the last function.
    """

    def __init__(
        self,
        schedule: Schedule,
        signatures: Mapping[Body, Hashable],
        namer: Namer | None,
        assembler: Assembler | None,
    ) -> None:
        self._assembler = assembler
        self._schedule = schedule
        self._signatures = signatures
        self._namer = namer
        self._peeled = _distinct_values(schedule) <= _MOST_PEELED_VALUES
        self._functions: list[Source] = []
        self._function_numbers: dict[str, int] = {}  # by their text with positional names
        self._by_signature: dict[Hashable, Call] = {}  # the first of each kind
        self._calls: dict[Body, Call] = {}
        self._step = self._add_calls(schedule)
        if assembler is not None:
            self._functions.append(assembler.interpreter(f"stage{len(self._functions)}"))

    def program(self) -> generated.Program:
        return generated.Program(
            dtype=self._schedule.dtype,
            functions=tuple(self._functions),
            calls=tuple(self._calls.values()),
            barriers=_barriers(self._schedule),
            step=self._step,
            bytecode=self._assembler.words if self._assembler else (),
        )

    def costs(self) -> tiered.Costs:
        """Those of the stages that are interpreted."""
        calls = {body: call for body, call in self._calls.items() if call.function == _INTERPRETER}
        distinct = {call.start: len(body.values) for body, call in calls.items()}
        counted = ((body, n) for body, n in self._schedule.counted_bodies() if body in calls)
        cells = sum(count * math.prod(body.shape) * len(body.values) for body, count in counted)
        return tiered.Costs.of(cells, len(distinct), sum(distinct.values()))

    def listing(self) -> str:
        """The calls, as comments."""
        lines = self._listed(self._schedule, self._namer or Namer())
        return "\n".join(f"// {line}" for line in lines)

    def _listed(self, schedule: Schedule, namer: Namer) -> Iterator[str]:
        for phase in schedule.phases:
            for body in phase:
                if body.loop is None:
                    arguments = (plus(namer.array(array), cell) for array, cell in pointers(body))
                    yield f"stage{self._calls[body].function}({', '.join(arguments)})"
                else:
                    operands = ", ".join(map(namer.array, body.arrays()))
                    most = "" if body.loop.end is None else "at most "
                    yield f"{most}{body.loop.steps} times, on {operands}:"
                    yield from indented(self._listed(body.loop.schedule, Namer()))
            if not schedule.threads_keep_apart:
                yield "barrier"

    def _add_calls(self, schedule: Schedule) -> Loop:
        """Add the calls of a step or of an inner loop's body, after those of any loops in it."""
        is_inner = schedule is not self._schedule
        options = Options(schedule.dtype, self._peeled, () if is_inner else _taped(schedule))
        namer = Namer() if is_inner and self._namer is not None else self._namer
        bindings = {array: number for number, array in enumerate(schedule.arguments)}

        def argument(pointer: Pointer) -> Argument:
            array, cell = pointer
            offset = cell * array.dtype.itemsize
            if array.kind is not Kind.SCRATCH:
                return Argument(bindings[array], offset)
            return Argument(bindings[schedule.workspace], schedule.buffers.offsets[array] + offset)

        calls = {}
        for body in schedule.bodies():
            if body.loop is None:
                own = pointers(body)
                call = self._call(body, own, options, namer)
            else:
                own = [Pointer(array, 0) for array in body.arrays()]
                call = Call(0, (), loop=self._inner_loop(body.loop, body.arrays()))
            calls[body] = call._replace(arguments=tuple(map(argument, own)))
        first = len(self._calls)
        self._calls |= calls
        return Loop(range(first, len(self._calls)), functools.partial(c_tasks.plan, schedule))

    def _inner_loop(self, loop: LoweredLoop, operands: list[Array]) -> Loop:
        def number(array: Array | None) -> int:
            return -1 if array is None else operands.index(array)

        places: list[Place] = []

        def add(place: schedules.Place | None, size: int) -> int:
            """The number of a new place, for an array of so many bytes."""
            if place is None:
                return -1
            array, first, last = map(number, (place.array, place.first, place.last))
            mask = 1 if place.alternates else -1
            places.append(Place(array, place.start * size, place.step * size, mask, first, last))
            return len(places) - 1

        for array, place in loop.places.items():
            add(place, array.nbytes)
        flag, count, copies = loop.end or (None, None, ())
        return self._add_calls(loop.schedule)._replace(
            steps=loop.steps,
            flag_place=add(flag, FLAG_DTYPE.itemsize),
            count_place=add(count, FLAG_DTYPE.itemsize),
            copies=tuple((add(p, own.nbytes), number(own), own.nbytes) for p, own in copies),
            places=tuple(places),
        )

    def _declarations(self, body: Body) -> tuple[str, ...]:
        values = body.values
        dtypes = {c_type(value.dtype, self._schedule.dtype).definition for value in values} - {""}
        rows = (value.operation for value in values)
        functions = {row.c_declaration for row in rows if isinstance(row, Pointwise)} - {""}
        includes = ['#include "grid.h"']
        if dtypes:
            includes.append('#include "dtypes.h"')
        if any(array.kind is Kind.TABLE for array in body.arrays()):
            includes.append('#include "indirect.h"')
        if BAD_INDEX in body.arrays():
            includes.append('#include "indexed.h"')
        if body.cumsums:
            includes.append('#include "cumsum.h"')
        return (*includes, *sorted(dtypes), *sorted(functions))

    def _call(self, body: Body, own: list[Pointer], options: Options, namer: Namer | None) -> Call:
        """The call that runs a stage, as yet without its arguments."""
        key = self._signatures[body]
        if key not in self._by_signature:
            start = self._assembler.add(body, own) if self._assembler else None
            if start is None:
                self._by_signature[key] = Call(self._function(body, options, namer), ())
            else:
                self._by_signature[key] = Call(_INTERPRETER, (), start)
        return self._by_signature[key]

    def _function(self, body: Body, options: Options, namer: Namer | None) -> int:
        """The number of a stage's function, which is added to the file if it is new."""
        stage = CStage(body, options, _PositionalNamer())
        key = stage.function("stage")
        if key not in self._function_numbers:
            number = self._function_numbers[key] = len(self._functions)
            if namer is not None:
                stage = CStage(body, options, namer)
            function = stage.function(f"stage{number}")
            self._functions.append(Source(self._declarations(body), function))
        return self._function_numbers[key]
