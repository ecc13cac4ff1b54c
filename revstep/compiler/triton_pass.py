"""Emits and runs a pass as Triton: one kernel per level, whose programs divide among its loops."""

import itertools
import linecache
import math
from typing import Any

import torch
from torch import Tensor

from revstep.compiler import stages
from revstep.compiler.binding import Bindings
from revstep.compiler.graph import Name
from revstep.compiler.lowering import Body, Memory, lower
from revstep.compiler.triton_loop import CELLS, TritonLoop, tiles
from revstep.compiler.views import Shape, View
from revstep.kernels import cache

_HEADER = """import triton.language as tl

from revstep.kernels import triton_math as m
from revstep.kernels.launch import jit_for_any_size
from revstep.kernels.tiles import accumulate, add_tile, fold, get, sum_rows
from revstep.kernels.triton_math import library
"""


class TritonPass:
    @staticmethod
    def accumulator(view: View) -> Shape:
        """The shape in which a parameter's gradient is summed, where `view` reads it."""
        uniform = all(axis.source is None for axis in view.axes) and not view.has_voids()
        by_tile = uniform and math.prod(view.shape) > 1
        return (*(1,) * (len(view.shape) - 1), tiles(view.shape)) if by_tile else view.shape

    def __init__(self, loops: list[stages.Loop], dtype: torch.dtype) -> None:
        levels = [list(group) for _, group in itertools.groupby(loops, lambda loop: loop.level)]
        self.memory = Memory(levels, lambda cells: cells)
        self._real, self.launches, self.work = f"tl.float{8 * dtype.itemsize}", len(levels), 0
        self.keeps: set[int] = set()
        self._levels: list[tuple[int, list[Name]]] = []
        kernels = [self._kernel([lower(loop, self.memory) for loop in level]) for level in levels]
        self.source = "\n\n".join([_HEADER, *kernels])
        self._kernels: list[Any] = []

    def load(self) -> None:
        if not self._kernels:
            # Triton reads a kernel's text through linecache.
            file = f"<revstep {cache.digest(self.source.encode())}>"
            linecache.cache[file] = (len(self.source), None, self.source.splitlines(True), file)
            module: dict[str, Any] = {"__name__": "revstep.generated"}
            exec(compile(self.source, file, "exec"), module)
            self._kernels = [module[f"level{i}"] for i in range(self.launches)]

    def run(self, bindings: Bindings, scalars: Tensor, scratch: Tensor, steps: int) -> None:
        from revstep.kernels.launch import Launch, launch_in_turn

        self.load()
        launches = []
        for kernel, (programs, external) in zip(self._kernels, self._levels, strict=True):
            bound = filter(None, (bindings(*name) for name in external))
            arrays = (part for binding in bound for part in (binding.stack, *binding.in_reals()))
            launches.append(Launch(kernel, programs, (scalars, scratch, *arrays), CELLS // 32))
        launch_in_turn(launches, ((t,) for t in range(steps)), scratch.device)

    def _kernel(self, bodies: list[Body]) -> str:
        every = (array[:2] for body in bodies for array in body.arrays())
        external = list(dict.fromkeys(name for name in every if name[0] != "scratch"))
        names = [f"{kind}{number}" for kind, number in external]
        parameters = "".join(
            f"\n    {a}, {a}_first: tl.int64, {a}_delta: tl.int64, {a}_mask," for a in names
        )
        lines = [f"{a} += {a}_first + (t & {a}_mask).to(tl.int64) * {a}_delta" for a in names]
        programs = 0
        for number, body in enumerate(bodies):
            lines.append(f"tile = tl.program_id(0) - {programs}")
            lines.append(f"if (tile >= 0) & (tile < {tiles(body.shape)}):")
            loop = TritonLoop(body, self.memory, self._real, f"_{number}")
            lines += [f"    {line}" for line in loop.lines]
            programs += tiles(body.shape)
            self.work += math.prod(body.shape) * len(body.values)
        head = f"def level{len(self._levels)}(t, scalars, scratch,{parameters}\n):"
        self._levels.append((programs, external))
        return "@jit_for_any_size\n" + "\n    ".join([head, *lines]) + "\n"
