"""Emits and runs a pass as Triton: one kernel per level, whose programs divide among its loops."""

import itertools
import linecache
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from revstep.compiler import stages, tiling
from revstep.compiler.binding import SCALARS, SCRATCH
from revstep.compiler.lowering import Body, Memory, lower
from revstep.compiler.triton_loop import TritonLoop
from revstep.compiler.views import Shape, View
from revstep.compiler.work import Work
from revstep.kernels import cache
from revstep.kernels.step_table import Binding, Rows

if TYPE_CHECKING:
    from revstep.kernels.step_launcher import Routine

_HEADER = """import triton.language as tl

from revstep.kernels import triton_math as m
from revstep.kernels.launch import jit_for_any_size
from revstep.kernels.tiles import aligned_array, array, fold, sum_rows
from revstep.kernels.triton_math import library
"""

# Each field of scratch starts on a cache line.
_LINE_BYTES = 128


class TritonPass:
    @staticmethod
    def accumulator(view: View) -> Shape:
        """The shape in which a parameter's gradient is summed, where `view` reads it."""
        uniform = all(axis.source is None for axis in view.axes) and not view.has_voids()
        if uniform and tiling.sums_by_tile(view.shape):
            return (*(1,) * (len(view.shape) - 1), tiling.most_programs(view.shape))
        return view.shape

    def __init__(self, loops: list[stages.Loop], dtype: torch.dtype) -> None:
        levels = [list(group) for _, group in itertools.groupby(loops, lambda loop: loop.level)]
        line = _LINE_BYTES // dtype.itemsize
        self.memory = Memory(levels, lambda cells: math.ceil(cells / line) * line)
        lowered = [[lower(loop, self.memory) for loop in level] for level in levels]
        bodies = list(itertools.chain(*lowered))
        every = (array[:2] for body in bodies for array in body.arrays())
        external = dict.fromkeys(name for name in every if name[0] != "scratch")
        self.arrays = [SCALARS, SCRATCH, *external]
        self._itemsize, self.launches, self.work = dtype.itemsize, len(levels), Work.of(bodies)
        self.keeps: set[int] = set()
        kernels, self._programs = zip(
            *itertools.starmap(self._kernel, enumerate(lowered)), strict=True
        )
        self.source = "\n\n".join([_HEADER, *kernels])
        self._routine: Routine | None = None

    def load(self) -> None:
        self._loaded()

    @staticmethod
    def bind(
        passes: dict[int, "TritonPass"], bindings: dict[int, list[Binding]], device: torch.device
    ) -> Callable[[Rows], None]:
        from revstep.kernels.step_launcher import Launcher

        return Launcher({i: code._loaded() for i, code in passes.items()}, bindings, device)

    def _loaded(self) -> "Routine":
        if self._routine is None:
            from revstep.kernels.step_launcher import Kernel, Routine

            # Triton reads a kernel's text through linecache.
            file = f"<revstep {cache.digest(self.source.encode())}>"
            linecache.cache[file] = (len(self.source), None, self.source.splitlines(True), file)
            module: dict[str, Any] = {"__name__": "revstep.generated"}
            exec(compile(self.source, file, "exec"), module)
            levels = enumerate(self._programs)
            self._routine = Routine(
                [Kernel(module[f"level{i}"], n, tiling.WARPS) for i, n in levels]
            )
        return self._routine

    def _kernel(self, level: int, bodies: list[Body]) -> tuple[str, int]:
        """The text of one level's kernel, and its count of programs."""
        lines, programs = [], 0
        for number, body in enumerate(bodies):
            tiles = tiling.choose(body, self._itemsize)
            suffix = f"_{number}" if len(bodies) > 1 else ""
            loop = TritonLoop(body, tiles, self.memory, self.arrays, self._itemsize, suffix)
            lines.append(f"tile = tl.program_id(0) - {programs}")
            if len(bodies) > 1:
                lines.append(f"if (tile >= 0) & (tile < {tiles.programs}):")
                lines += [f"    {line}" for line in loop.lines]
            else:
                lines += loop.lines
            programs += tiles.programs
        text = "\n    ".join([f"@jit_for_any_size\ndef level{level}(row):", *lines])
        return text + "\n", programs
