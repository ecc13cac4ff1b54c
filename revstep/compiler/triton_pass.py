"""Emits and runs a pass as Triton: one kernel per level, whose programs divide among its loops."""

import itertools
import linecache
import math
from typing import Any

import torch
from torch import Tensor

from revstep.compiler import stages
from revstep.compiler.binding import Bindings
from revstep.compiler.graph import Array
from revstep.compiler.lowering import ACCUMULATED, Body, lower, strides
from revstep.compiler.operations import OPERATIONS
from revstep.kernels import cache

_HEADER = """import triton.language as tl

from revstep.kernels import triton_math as m
from revstep.kernels.launch import jit_for_any_size
from revstep.kernels.tiles import accumulate, get
from revstep.kernels.triton_math import library
"""

# One cell for each thread, which leaves a heavy loop all of a thread's registers.
_CELLS, _WARPS = 128, 4


class TritonPass:
    @staticmethod
    def accumulator(param: tuple[int, ...], grid: tuple[int, ...]) -> tuple[int, ...]:
        return grid

    def __init__(self, loops: list[stages.Loop], grid: tuple[int, ...], dtype: torch.dtype) -> None:
        levels = [list(group) for _, group in itertools.groupby(loops, lambda loop: loop.level)]
        fields, count = stages.assign_scratch(levels)
        self._grid, self._size = grid, math.prod(grid)
        self._real = f"tl.float{8 * dtype.itemsize}"
        self._tiles = math.ceil(self._size / _CELLS)
        self.launches, self.scratch_size = len(levels), count * self._size
        self._levels: list[tuple[int, list[tuple[str, int]]]] = []
        kernels = [self._kernel([lower(loop, fields, grid) for loop in level]) for level in levels]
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
        for kernel, (loops, external) in zip(self._kernels, self._levels, strict=True):
            bound = (bindings(*name) for name in external)
            arrays = (part for binding in bound for part in (binding.stack, *binding.in_reals()))
            launches.append(
                Launch(kernel, loops * self._tiles, (scalars, scratch, *arrays), _WARPS)
            )
        launch_in_turn(launches, ((t,) for t in range(steps)), scratch.device)

    def _kernel(self, bodies: list[Body]) -> str:
        every = (array[:2] for body in bodies for array in body.arrays())
        external = list(dict.fromkeys(name for name in every if name[0] != "scratch"))
        names = [f"{kind}{number}" for kind, number in external]
        parameters = "".join(
            f"\n    {a}, {a}_first: tl.int64, {a}_delta: tl.int64, {a}_mask," for a in names
        )
        wide = ".to(tl.int64)" if 2 * self._size + _CELLS >= 2**31 else ""
        lines = [
            f"cell = (tl.program_id(0) % {self._tiles}){wide} * {_CELLS} + tl.arange(0, {_CELLS})",
            f"inside = cell < {self._size}",
            *(
                f"i{axis} = cell // {math.prod(self._grid[axis + 1 :])} % {n}"
                for axis, n in enumerate(self._grid)
            ),
            *(f"{a} += {a}_first + (t & {a}_mask).to(tl.int64) * {a}_delta" for a in names),
        ]
        for number, body in enumerate(bodies):
            lines.append(f"if tl.program_id(0) // {self._tiles} == {number}:")
            lines += [f"    {line}" for line in self._cell(body, f"v{number}_")]
        head = (
            f"@jit_for_any_size\ndef level{len(self._levels)}(t, scalars, scratch,{parameters}\n):"
        )
        self._levels.append((len(bodies), external))
        return "\n    ".join([head, *lines]) + "\n"

    def _cell(self, body: Body, prefix: str) -> list[str]:
        names = {value: f"{prefix}{i}" for i, value in enumerate(body.values)}
        lines = []
        for value in body.values:
            if value.op == "load":
                text = "get({}, {}, inside)".format(*self._address(*value.detail))
            elif value.op == "constant":
                finite = math.isfinite(float(value.detail))
                number = value.detail if finite else f"float({value.detail!r})"
                text = f"tl.full([{_CELLS}], {number}, {self._real})"
            elif value.op == "scalar":
                text = f"tl.broadcast_to(tl.load(scalars + {value.detail}), [{_CELLS}])"
            else:
                text = OPERATIONS[value.op].triton.format(*(names[arg] for arg in value.args))
            lines.append(f"{names[value]} = {text}")
        for target, value in body.stores:
            base, offsets = self._address(target, (0,) * len(self._grid))
            if target.kind == ACCUMULATED:
                lines.append(f"accumulate({base}, {offsets}, inside, {names[value]})")
            else:
                lines.append(f"tl.store({base} + {offsets}, {names[value]}, mask=inside)")
        return lines

    def _address(self, array: Array, offset: tuple[int, ...]) -> tuple[str, str]:
        base = f"scratch + {array.number * self._size}" if array.kind == "scratch" else array.name
        if array.shape == self._grid and not any(offset):
            return base, "cell"
        axes = enumerate(zip(self._grid, strides(array.shape), offset, strict=True))
        terms = [
            f"(i{axis} + {by % n}) % {n} * {stride}" if by else f"i{axis} * {stride}"
            for axis, (n, stride, by) in axes
            if stride
        ]
        return base, " + ".join(terms) or "cell * 0"
