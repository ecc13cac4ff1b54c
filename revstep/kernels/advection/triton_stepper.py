"""Drives the Triton kernels: one launch per step, and nothing else inside the loop."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from revstep._stepper import Leaves
from revstep.kernels.advection.stepper import FusedStepper, Problem
from revstep.kernels.advection.triton_kernels import forward_step, reverse_step
from revstep.kernels.launch import launch_each
from revstep.kernels.tiles import tiling

# 16 bytes for each of 128 threads: the widest load, with registers left for many resident warps.
_TILE_BYTES = 2048


class TritonStepper(FusedStepper):
    name = "triton"
    cells_per_run = 2**33

    def __init__(self, problem: Problem, params: Leaves) -> None:
        super().__init__(problem, params)
        nx, ny = problem.shape[-2:]
        self._tiling = tiling(nx, ny, _TILE_BYTES // problem.dtype.itemsize)
        coupling = self.blocks[0].new_full((), problem.coupling)
        self._arguments = (
            *(*self.blocks, coupling, *self.strides),
            *(problem.shape.numel(), nx, ny),
            *(problem.fields, self._tiling.rows, self._tiling.columns),
        )

    def forward_run(self, c: Tensor, steps: int, tape: Tensor | None) -> Tensor:
        stack = self._pair() if tape is None else tape
        height = len(stack)
        counters = ((t % height, (t + 1) % height) for t in range(steps))
        return self._march(forward_step, c, stack, counters, steps)

    def reverse_run(self, g: Tensor, tape: Tensor) -> Tensor:
        steps = len(tape)
        counters = ((t % 2, (t + 1) % 2, steps - 1 - t) for t in range(steps))
        return self._march(reverse_step, g, self._pair(), counters, steps, tape, *self.sums())

    def partial_count(self) -> int:
        return self._tiling.per_grid

    def _pair(self) -> Tensor:
        return self.blocks[0].new_empty((2, *self.problem.shape))

    def _march(
        self,
        kernel: Any,
        first: Tensor,
        stack: Tensor,
        counters: Iterator[tuple[int, ...]],
        steps: int,
        *buffers: Tensor | None,
    ) -> Tensor:
        """Put `first` in slice 0 of `stack`, and step from slice to slice as `counters` say.

        The last step writes a tensor of its own instead, which does not keep the stack alive.
        """
        stack[0] = first
        result = stack.new_empty(self.problem.shape)
        programs = self.batch_shape.numel() * self._tiling.per_grid
        all_but_last = itertools.islice(counters, steps - 1)
        last = ((source, 0, *rest) for source, _, *rest in counters)
        for target, launches in ((stack, all_but_last), (result, last)):
            arguments = (stack, target, *buffers, *self._arguments)
            launch_each(
                kernel, programs, launches, arguments, stack.device, num_warps=self._tiling.warps
            )
        return result
