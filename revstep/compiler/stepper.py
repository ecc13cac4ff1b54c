"""Runs a compiled step's passes over runs of steps."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from revstep._stepper import Cotangents, Leaves, Outcome, Program
from revstep._tensors import dense
from revstep.compiler.binding import Binding, Pass
from revstep.compiler.passes import Compiled, Names

# Operations on cells in about a fifth of a second, forward; the reverse step does four times more.
_WORK_PER_RUN = 2**30

# x's cotangents are whole fields until a run ends, when they are summed to x's shape.
_X_BAR_BYTES = 4 * 2**20


@dataclass
class CompiledProgram(Program):
    """Its parameters are the leaves of xs, then the trace's own."""

    code: Compiled
    scalars: Tensor
    inputs: int  # leaves of xs
    every: int
    active: Names
    ys: Leaves

    def taped_leaves(self) -> list[bool]:
        return self.code.taped_leaves(self.active)

    def forward_pass(self, params: Leaves, lossy: bool) -> "CompiledStepper":
        return CompiledStepper(self, params, self.ys, ())

    def outcome(self, state: Leaves) -> Outcome:
        outputs, self.ys = state + self.ys, ()  # the graph keeps this program
        pairs = zip(outputs, self.code.results, strict=True)
        return Outcome(outputs, tuple(leaf for leaf, name in pairs if name not in self.active))

    def reverse_pass(
        self, params: Leaves, saved: Leaves, outputs_bar: Cotangents
    ) -> "CompiledStepper":
        return CompiledStepper(self, params, (), outputs_bar)


class CompiledStepper:
    def __init__(
        self, program: CompiledProgram, params: Leaves, ys: Leaves, ys_bar: Cotangents
    ) -> None:
        params = tuple(map(dense, params))
        self._program, self._code, self._params = program, program.code, params
        self._ys, self._ys_bar = ys, ys_bar
        self._grid, self._like = program.code.trace.grid, program.scalars
        self._fixed = {
            ("param", i): Binding(param[None]) for i, param in enumerate(params[program.inputs :])
        }
        self._scratch = self._like.new_empty(1)
        self._totals: dict[tuple[str, int], Tensor] = {}
        cells = math.prod(self._grid)
        self.run_length = max(1, _WORK_PER_RUN // (max(cells, 64) * self._code.nodes))
        if program.inputs:
            self.run_length = min(self.run_length, max(1, _X_BAR_BYTES // (8 * cells)))

    def advance(self, state: Leaves, start: int, steps: int, record: Leaves | None) -> Leaves:
        for first, count, kept in self._segments(start, steps, bool(self._ys)):
            stacks = []
            for i, leaf in enumerate(state):
                taped = record is not None and record[i].numel() > 0
                stack = record[i][first - start :] if record and taped else self._fields(2)
                stack[0] = leaf
                stacks.append((stack, -1 if taped else 1))
            results = [self._like.new_empty(self._grid) for _ in state]
            # The last step writes new tensors, since the record has no place for its result.
            for done, run in ((0, count - 1), (count - 1, 1)):
                arrays = self._inputs(first + done, 1)
                for i, (stack, mask) in enumerate(stacks):
                    arrays["state", i] = Binding(stack, done & mask, 1, mask)
                    following = Binding(stack, 1, -mask, mask)
                    arrays["next", i] = (
                        following if done + run < count else Binding(results[i][None])
                    )
                for i, stack in enumerate(self._ys if kept else ()):
                    arrays["y", i] = Binding(stack, (first + done) // self._program.every, 1)
                self._run(self._code.forward(kept), arrays, run)
            state = tuple(results)
        return state

    def reverse(self, cotangent: Cotangents, start: int, record: Leaves) -> Cotangents:
        wanted = any(bar is not None for bar in self._ys_bar)
        for first, count, kept in reversed(list(self._segments(start, len(record[0]), wanted))):
            states = tuple(stack[first - start :][:count] for stack in record)
            cotangent = self._reverse(cotangent, self._ys_bar if kept else (), first, states)
        return cotangent

    def gradients(self) -> Cotangents:
        inputs = self._program.inputs
        names = [
            ("x", i) if i < inputs else ("param", i - inputs) for i in range(len(self._params))
        ]
        return tuple(
            self._totals[name].sum_to_size(param.shape) if name in self._totals else None
            for name, param in zip(names, self._params, strict=True)
        )

    def _reverse(
        self, cotangent: Cotangents, ys_bar: Cotangents, first: int, states: Leaves
    ) -> Cotangents:
        count, every = len(states[0]), self._program.every
        given = {("state", i): bar for i, bar in enumerate(cotangent) if bar is not None}
        given |= {("y", i): bar for i, bar in enumerate(ys_bar) if bar is not None}
        reverse = self._code.reverse(self._program.active, self._program.active.intersection(given))
        if reverse is None:
            return (None,) * len(cotangent)
        arrays = self._inputs(first + count - 1, -1)
        arrays |= {("state", i): Binding(stack, count - 1, -1) for i, stack in enumerate(states)}
        for i, bar in enumerate(ys_bar):
            if bar is not None:
                arrays["y_seed", i] = Binding(dense(bar[first // every :][:count]), count - 1, -1)
        for kind, i in reverse.gives:
            if kind == "state":
                pair = self._fields(2)
                pair[0] = given.get((kind, i), 0)
                arrays["state_seed", i] = Binding(pair, 0, 1, 1)
                arrays["state_bar", i] = Binding(pair, 1, -1, 1)
            elif kind == "x":
                arrays["x_bar", i] = Binding(self._fields(count), count - 1, -1)
            else:
                if (kind, i) not in self._totals:
                    self._totals[kind, i] = self._like.new_zeros(self._code.accumulators[kind, i])
                arrays["param_bar", i] = Binding(self._totals[kind, i][None])
        self._run(reverse.code, arrays, count)
        for i in range(self._program.inputs):
            if ("x", i) in reverse.gives:
                self._keep_x_bar(i, first, arrays["x_bar", i].stack)
        return tuple(
            arrays["state_bar", i].stack[count % 2] if ("state", i) in reverse.gives else None
            for i in range(len(cotangent))
        )

    def _keep_x_bar(self, i: int, first: int, fields: Tensor) -> None:
        if ("x", i) not in self._totals:
            self._totals["x", i] = self._like.new_zeros(self._params[i].shape)
        rows, shape = self._totals["x", i][first:][: len(fields)], self._code.x_shapes[i]
        # One step at a time along the first axis, so the order of a sum is the same on any tape.
        for row, field in zip(rows, fields, strict=True):
            row.copy_(field.sum_to_size(shape).view(row.shape))

    def _segments(self, start: int, steps: int, with_y: bool) -> Iterator[tuple[int, int, bool]]:
        """The first step and length of each stretch in which every y is kept, or none is."""
        every, stop = self._program.every, start + steps
        if not with_y or every == 1:
            yield start, steps, with_y
            return
        while start < stop:
            kept = (start + 1) % every == 0
            count = 1 if kept else min(stop - start, every - 1 - start % every)
            yield start, count, kept
            start += count

    def _inputs(self, step: int, delta: int) -> dict[tuple[str, int], Binding]:
        xs = self._params[: self._program.inputs]
        return self._fixed | {("x", i): Binding(x, step, delta) for i, x in enumerate(xs)}

    def _fields(self, count: int) -> Tensor:
        return self._like.new_empty((count, *self._grid))

    def _run(self, code: Pass, arrays: dict[tuple[str, int], Binding], steps: int) -> None:
        if len(self._scratch) < code.scratch_size:
            self._scratch = self._like.new_empty(code.scratch_size)
        if steps:
            code.run(lambda *name: arrays[name], self._program.scalars, self._scratch, steps)
