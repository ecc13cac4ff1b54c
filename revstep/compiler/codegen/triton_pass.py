"""Emits a pass as Triton: one kernel per level, whose programs divide among its loops."""

import itertools
import math

import torch

from revstep.compiler.codegen import tiling
from revstep.compiler.codegen.binding import SCALARS, SCRATCH
from revstep.compiler.codegen.triton_loop import Layout, TritonLoop, TritonRecurrence
from revstep.compiler.codegen.work import Work
from revstep.compiler.ir import linear
from revstep.compiler.ir.graph import Node, node
from revstep.compiler.ir.views import Shape, View
from revstep.compiler.passes import stages
from revstep.compiler.passes.lowering import CARRIED, Body, Memory, arrays_of, lower
from revstep.compiler.passes.stages import Place
from revstep.kernels.routine import Routine

_HEADER = """import triton.language as tl

from revstep.kernels.triton import math as m
from revstep.kernels.triton.launch import jit_for_any_size
from revstep.kernels.triton.tiles import aligned_array, array, partial_sum, segment_sum
from revstep.kernels.triton.math import library
"""

# Each field of scratch starts on a cache line.
_LINE_BYTES = 128

# On a larger grid, every tile's search for its points costs more than the launch that it saves.
_MOST_INLINE_CELLS = 2**21


class TritonPass:
    @staticmethod
    def accumulator(view: View) -> Shape:
        """The shape in which a parameter's gradient is summed, where `view` reads it."""
        uniform = all(axis.source is None for axis in view.axes) and not view.has_voids()
        if uniform and tiling.sums_by_tile(view.shape):
            return (*(1,) * (len(view.shape) - 1), tiling.most_programs(view.shape))
        return view.shape

    @staticmethod
    def prepare(value: Node, args: tuple[Node, ...]) -> Node:
        """The rule for `rewrite` that readies a graph to be cut into loops.

        Sources and receivers ride in their neighbours' kernels, and need no launch of their own.
        """
        cells = math.prod(value.shape or ())
        if value.op == "spread" and cells <= _MOST_INLINE_CELLS:
            return node("inline spread", args[0].args, args[0].detail[0], value.shape)
        if value.op == "take" and 4 * cells <= math.prod(args[0].shape or ()):
            return node("inline take", args, value.detail, value.shape)
        return linear.folded(value, args)

    def __init__(self, loops: list[stages.Loop], dtype: torch.dtype) -> None:
        levels, line = stages.by_depth(loops), _LINE_BYTES // dtype.itemsize
        self.memory = Memory(levels, lambda cells: math.ceil(cells / line) * line)
        lowered = [[lower(loop, self.memory) for loop in level] for level in levels]
        bodies = list(itertools.chain(*lowered))
        every = (array[:2] for body in bodies for array in body.arrays())
        external = dict.fromkeys(name for name in every if name[0] != "scratch")
        self.arrays = [SCALARS, SCRATCH, *external]
        self._layout = Layout(self.memory, self.arrays, dtype.itemsize)
        self.launches, self.work = len(levels), Work.of(bodies)
        self._carried = None if self.memory.offsets or len(levels) > 1 else _carried(bodies)
        self.keeps: set[int] = set()
        kernels, self._programs = zip(
            *itertools.starmap(self._kernel, enumerate(lowered)), strict=True
        )
        self.source = "\n\n".join([_HEADER, *kernels])

    def load(self) -> Routine:
        from revstep.kernels.triton import routine

        grids = tuple((f"level{level}", count) for level, count in enumerate(self._programs))
        return routine.from_source(
            self.source, grids, warps=tiling.WARPS, direction=self._direction()
        )

    def _direction(self) -> int:
        """Which way in time a recurrence carries its values. It is 0 for any other pass."""
        if self._carried is None:
            return 0
        return 1 if any(read.array.kind == "state" for read in self._carried) else -1

    def _kernel(self, level: int, bodies: list[Body]) -> tuple[str, int]:
        """The text of one level's kernel, and its count of programs."""
        lines, programs = [], 0
        for number, body in enumerate(bodies):
            tiles = tiling.choose(body, self._layout.itemsize)
            arguments = (body, tiles, self._layout, f"_{number}" if len(bodies) > 1 else "")
            if self._carried is None:
                statements = TritonLoop(*arguments).statements()
            else:
                statements = TritonRecurrence(*arguments, self._carried).statements()
            lines.append(f"tile = tl.program_id(0) - {programs}")
            if len(bodies) > 1:
                lines.append(f"if (tile >= 0) & (tile < {tiles.programs}):")
                statements = [f"    {statement}" for statement in statements]
            lines += statements
            programs += tiles.programs
        parameters = "row" if self._carried is None else "first, steps, width"
        text = "\n    ".join([f"@jit_for_any_size\ndef level{level}({parameters}):", *lines])
        return text + "\n", programs


def _carried(bodies: list[Body]) -> dict[Place, Place] | None:
    """Where each value that a step reads from the step before was stored.

    None unless there are some, and each lane reads only what it stored itself.
    """
    targets = (target for body in bodies for target, _ in body.stores)
    written = {array.kind for target in targets for array in arrays_of(target)}
    kinds = {kind for kind, source in CARRIED.items() if source in written}
    carried = {}
    for body in bodies:
        if any(value.op in linear.INLINE or value.op == "fold" for value in body.values):
            return None
        own = [target for target, _ in body.stores]
        for read in body.reads():
            if kinds.isdisjoint(array.kind for array in arrays_of(read)):
                continue
            if not isinstance(read, Place):
                return None
            carried[read] = Place(read.array._replace(kind=CARRIED[read.array.kind]), read.view)
            if carried[read] not in own:
                return None
    return carried or None
