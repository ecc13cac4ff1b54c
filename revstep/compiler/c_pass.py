"""Emits and runs a pass as C: one function per distinct loop, called in a native time loop."""

import ctypes
import functools
import math

import torch
from torch import Tensor

from revstep.compiler import stages
from revstep.compiler.binding import Bindings
from revstep.compiler.graph import BOOLEAN, Array
from revstep.compiler.lowering import ACCUMULATED, Body, lower, strides
from revstep.compiler.operations import OPERATIONS
from revstep.kernels import build, native

# Operations on cells that make a further thread worth its barriers.
_WORK_PER_THREAD = 2**15

# A parameter that is uniform along rows sums its gradient in this many reals per row, the widest
# vector's lanes, and not in a whole field. It needs rows enough that no two threads share one.
_ROW_SUMS, _FEWEST_ROWS = 16, 64

_SPELLINGS = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}


class CPass:
    @staticmethod
    def accumulator(param: tuple[int, ...], grid: tuple[int, ...]) -> tuple[int, ...]:
        by_row = param[-1] == 1 and grid[-1] > _ROW_SUMS and math.prod(grid[:-1]) >= _FEWEST_ROWS
        return (*grid[:-1], _ROW_SUMS) if by_row else grid

    def __init__(self, loops: list[stages.Loop], grid: tuple[int, ...], dtype: torch.dtype) -> None:
        loops = stages.depth_first(loops)
        fields, count = stages.assign_scratch([[loop] for loop in loops])
        bodies = [lower(loop, fields, grid) for loop in loops]
        # An odd count of cache lines apart, so that fields do not compete for the same sets.
        lines = 64 // dtype.itemsize
        self._pitch = (math.ceil(math.prod(grid) / lines) | 1) * lines
        self._grid, self._dtype = grid, dtype
        self.launches, self.scratch_size = len(loops), count * self._pitch
        self.work = math.prod(grid) * sum(len(body.values) for body in bodies)
        every = (array[:2] for body in bodies for array in body.arrays())
        self._external = list(dict.fromkeys(a for a in every if a[0] != "scratch"))
        self.source = self._source(bodies)

    def load(self) -> None:
        self._library()

    def run(self, bindings: Bindings, scalars: Tensor, scratch: Tensor, steps: int) -> None:
        library, bound = self._library(), [bindings(*name) for name in self._external]
        useful, rows = self.work // self.launches // _WORK_PER_THREAD, math.prod(self._grid[:-1])
        threads = native.thread_count(
            library, min(useful, rows // 4) if rows >= _FEWEST_ROWS else useful
        )
        words = [threads, steps, scalars.data_ptr(), scratch.data_ptr()]
        for binding in bound:
            words += [binding.stack.data_ptr(), *binding.in_reals()]
        job = (ctypes.c_int64 * len(words))(*words)
        job.keep_alive = (bound, scalars, scratch)  # type: ignore[attr-defined]
        native.call(functools.partial(library.functions.run, job), threads)

    def _library(self) -> build.Library:
        return build.load(self.source, {"REAL_BYTES": self._dtype.itemsize}, "-fno-math-errno")

    def _source(self, bodies: list[Body]) -> str:
        functions: dict[str, str] = {}
        calls: list[str] = []
        read: set[Array] = set()
        written: set[Array] = set()
        for body in bodies:
            text, scalars = self._function(body)
            name = functions.setdefault(text, f"loop{len(functions)}")
            loads = [value.detail for value in body.values if value.op == "load"]
            # A thread takes the same cells in every loop, so only neighbours need waiting for.
            reads, writes = {a for a, offset in loads if any(offset)}, {a for a, _ in body.stores}
            if reads & written or writes & read:
                calls.append("meet(team);")
                read, written = set(), set()
            read, written = read | reads, written | writes
            pointers = [
                f"job->scratch + {a.number * self._pitch}" if a.kind == "scratch" else a.name
                for a in body.arrays()
            ]
            calls.append(f"{name}({', '.join(['part', *pointers, *scalars])});")
        arrays = [
            f"real *const {kind}{number} = slice(job->arrays[{i}], t);"
            for i, (kind, number) in enumerate(self._external)
        ]
        return "\n".join(
            [
                f"#define ROWS {math.prod(self._grid[:-1])}LL\n#define NY {self._grid[-1]}LL",
                '#include "grid.h"\n',
                *(text.replace("NAME", name) for text, name in functions.items()),
                "static void step(const Job *job, int64_t t, Part part, int team) {",
                *(f"    {line}" for line in (*arrays, *calls)),
                "}\n",
            ]
        )

    def _function(self, body: Body) -> tuple[str, list[str]]:
        """Its text, which names nothing outside it, and the numbers to pass after its arrays."""
        arrays = {array: f"a{i}" for i, array in enumerate(body.arrays())}
        names = {value: f"v{i}" for i, value in enumerate(body.values)}
        rows: dict[str, str] = {}
        scalars: dict[str, str] = {}

        def row(array: Array, offset: tuple[int, ...]) -> str:
            terms, below = [arrays[array]], math.prod(self._grid[:-1])
            for n, stride, by in zip(self._grid[:-1], strides(array.shape), offset, strict=False):
                below //= n
                terms += [f"(row / {below} % {n} + {by % n}) % {n} * {stride}"] if stride else []
            return rows.setdefault(" + ".join(terms), f"r{len(rows)}")

        origin = (0,) * len(self._grid)
        offsets = [origin, *(value.detail[1] for value in body.values if value.op == "load")]
        planar = not any(any(offset[:-2]) for offset in offsets)
        taped = (array for array in arrays if planar and array.kind in ("state", "next"))
        cells = [f"ask_ahead({row(array, origin)} + y);" for array in taped]
        for value in body.values:
            if value.op == "load":
                array, offset = value.detail
                where = row(array, offset)
                wide = array.shape[-1] > 1
                text = f"get(EDGE, {where}, y, {offset[-1]})" if wide else f"splat(*{where})"
            elif value.op == "constant":
                text = f"splat({_SPELLINGS.get(value.detail, value.detail)})"
            elif value.op == "scalar":
                number = scalars.setdefault(f"job->scalars[{value.detail}]", f"s{len(scalars)}")
                text = f"splat({number})"
            else:
                text = OPERATIONS[value.op].c.format(*(names[arg] for arg in value.args))
            cells.append(
                f"const {'mask' if value.op in BOOLEAN else 'vec'} {names[value]} = {text};"
            )
        before, after = [], []
        for target, value in body.stores:
            where = row(target, origin)
            if target.kind != ACCUMULATED:
                cells.append(f"put(EDGE, {where}, y, {names[value]});")
            elif target.shape == self._grid:
                cells.append(f"put(EDGE, {where}, y, get(EDGE, {where}, y, 0) + {names[value]});")
            else:
                before.append(f"vec {where}_sum = load({where});")
                cells.append(f"{where}_sum += cells_only(EDGE, y, {names[value]});")
                after.append(f"store({where}, {where}_sum);")
        across = [offset[-1] for offset in offsets]
        parameters = [f"real *{a}" for a in arrays.values()] + [
            f"real {s}" for s in scalars.values()
        ]
        lines = [
            f"LOOP void NAME({', '.join(['Part part', *parameters])}) {{",
            "    for (int64_t row = part.first_row; row < part.end_row; row++) {",
            *(f"        real *const {name} = {text};" for text, name in rows.items()),
            *(f"        {line}" for line in before),
            f"        EACH_VECTOR({min(across)}, {max(across)},",
            *(f"            {line}" for line in cells),
            *(f"        {line}" for line in (")", *after)),
            "    }\n}\n",
        ]
        return "\n".join(lines), list(scalars)
