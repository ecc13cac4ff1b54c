"""Emits a pass as C: one function per distinct loop, called in a native time loop."""

import math

import torch

from revstep.compiler.codegen.binding import SCALARS, SCRATCH
from revstep.compiler.codegen.c_loop import CLoop
from revstep.compiler.codegen.work import Work
from revstep.compiler.ir import linear
from revstep.compiler.ir.graph import Array, Name, Node
from revstep.compiler.ir.views import Shape, View
from revstep.compiler.passes import stages
from revstep.compiler.passes.lowering import CARRIED, TABLE, Body, Memory, arrays_of, lower
from revstep.compiler.passes.stages import Place
from revstep.kernels.c import routine
from revstep.kernels.routine import Routine

# A parameter that is uniform along rows sums its gradient in this many reals per row, the widest
# vector's lanes, and not in a whole field. It needs rows enough to share among the threads.
_ROW_SUMS, _FEWEST_ROWS = 16, 32

# A pass of no more values than this can afford a copy of its code for each end of a row.
_LIGHT = 400


class CPass:
    @staticmethod
    def accumulator(view: View) -> Shape:
        """The shape in which a parameter's gradient is summed, where `view` reads it."""
        *rows, width = view.shape or (1,)
        if math.prod(rows) < _FEWEST_ROWS or width <= _ROW_SUMS:
            return view.shape
        uniform = view.axes[-1].source is None and view.axes[-1].covered() == width
        return (*rows, _ROW_SUMS) if uniform else view.shape

    @staticmethod
    def prepare(value: Node, args: tuple[Node, ...]) -> Node:
        """The rule for `rewrite` that readies a graph to be cut into loops."""
        return linear.folded(value, args)

    def __init__(self, loops: list[stages.Loop], dtype: torch.dtype) -> None:
        loops, line = stages.depth_first(loops), 64 // dtype.itemsize
        # An odd count of cache lines apart, so that fields do not compete for the same sets.
        self.memory = Memory([[loop] for loop in loops], lambda n: (math.ceil(n / line) | 1) * line)
        bodies = [lower(loop, self.memory) for loop in loops]
        self._dtype, self.launches, self._barriers = dtype, len(loops), 1
        self.work = Work.of(bodies)
        every = (array[:2] for body in bodies for array in body.arrays())
        external = dict.fromkeys(name for name in every if name[0] != "scratch")
        kept = [] if bodies[1:] else _kept(bodies[0], dtype)
        self.keeps = {array.number for array in kept}
        self.arrays = [SCALARS, SCRATCH, *external, *(("tape", n) for n in sorted(self.keeps))]
        self._shape, self._halo = bodies[0].shape, None if bodies[1:] else _halo(bodies[0])
        self.source = self._source(bodies, kept)

    def load(self) -> Routine:
        stencil = None if self._halo is None else routine.Stencil(self._shape, self._halo)
        return routine.from_source(
            self.source, self._dtype, barriers=self._barriers, stencil=stencil
        )

    def _source(self, bodies: list[Body], kept: list[Array]) -> str:
        light = sum(len(body.values) for body in bodies) <= _LIGHT
        functions: dict[str, str] = {}
        calls: list[str] = []
        # A thread takes the same cells in loops of one shape, so only other cells need waiting for.
        touched: dict[Array, set[tuple[bool, object]]] = {}
        for body in bodies:
            loop = CLoop(body, kept, light)
            name = functions.setdefault(loop.text, f"loop{len(functions)}")
            part = f"thread_part({loop.rows}, {loop.width}, {int(loop.by_rows)}, thread, team)"
            accesses = [(False, read) for read in body.reads()] + [
                (True, t) for t, _ in body.stores
            ]
            uses = [
                (array, writes, (part, access.view) if isinstance(access, Place) else object())
                for writes, access in accesses
                for array in arrays_of(access)
            ]
            if any(
                (writes or wrote) and how != then and not (writes and wrote and a.kind != "scratch")
                for a, writes, how in uses
                for wrote, then in touched.get(a, ())
            ):
                calls.append("barrier(team);")
                self._barriers += 1
                touched.clear()
            for array, writes, how in uses:
                touched.setdefault(array, set()).add((writes, how))
            offsets = self.memory.offsets
            pointers = [
                f"scratch0 + {offsets[a]}" if a in offsets else a.name for a in body.arrays()
            ]
            part = part if self._halo is None else f"only ? *only : {part}"
            copies = (f"tape{array.number}" for array in kept)
            calls.append(f"{name}({', '.join([part, *pointers, *loop.scalars, *copies])});")
        arrays = [
            f"{'const int32_t' if kind.startswith(TABLE) else 'real'} *const {kind}{number} = "
            f"array_at(&job->arrays[{i}], at);"
            for i, (kind, number) in enumerate(self.arrays)
        ]
        return "\n".join(
            [
                '#include "grid.h"\n',
                *(text.replace("NAME", name) for text, name in functions.items()),
                "static void step(const Job *job, const Step at, int thread, int team,",
                "                 const Part *only) {",
                *(f"    {line}" for line in (*arrays, *calls)),
                "}\n",
            ]
        )


def _kept(body: Body, dtype: torch.dtype) -> list[Array]:
    """The leaves of the state that a step's only loop can copy to the tape in whole lines."""
    arrays, aligned = body.arrays(), (body.shape or (1,))[-1] * dtype.itemsize % 64 == 0
    forward = aligned and any(array.kind == "next" for array in arrays)
    return [a for a in arrays if forward and a.kind == "state" and a.shape == body.shape]


def _halo(body: Body) -> int | None:
    """How far along its first axis a loop reads the step before. None if that is not simple."""
    places = [a for a in (*body.reads(), *(t for t, _ in body.stores)) if isinstance(a, Place)]
    simple = len(places) == len(body.reads()) + len(body.stores) and len(body.shape) > 1
    if not simple or any(v.op == "fold" for v in body.values):
        return None
    n, reach = body.shape[0], 0
    written: dict[Name, set[int | None]] = {}
    for array, view in places[len(body.reads()) :]:
        written.setdefault(array[:2], set()).add(view.axes[0].source)
    for array, view in places[: len(body.reads())]:
        for axis in written.get((CARRIED.get(array.kind, ""), array.number), ()):
            source, pieces = view.axes[0]
            if source != axis and axis not in view.selected():
                return None
            for p in pieces:
                for i in (p.start, p.stop - 1):
                    gap = abs(i - (p.at(i) if source == axis else view.fixed[axis or 0]))
                    reach = max(reach, min(gap, n - gap) if source == axis and p.step == 1 else gap)
    return reach
