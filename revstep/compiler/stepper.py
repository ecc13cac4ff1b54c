"""The stepper of a wholly fused step: a run of steps is one call of a compiled pass."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from revstep._stepper import Cotangents, Leaves, Outcome, Program
from revstep.compiler.binding import Binding
from revstep.compiler.graph import Name
from revstep.compiler.passes import Compiled, Names
from revstep.compiler.runner import Constants, Runner
from revstep.tape.store import Specs

# Operations on cells in about a fifth of a second, forward; the reverse step does four times more.
_WORK_PER_RUN, _MOST_STEPS = 2**31, 2**16

# A record this large will not stay in cache, and is written past it.
_STREAMED_BYTES = 8 * 2**20


@dataclass
class CompiledProgram(Program):
    """Its parameters are the leaves of xs, then the trace's own."""

    code: Compiled
    constants: Constants
    state: Specs
    inputs: int  # leaves of xs
    every: int
    active: Names
    ys: Leaves

    def taped_leaves(self) -> list[bool]:
        read = self.code.read_in_reverse(self.active)
        return [("state", i) in read for i in range(len(self.state))]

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
        self._program, self._code, self._params = program, program.code, params
        self._ys, self._ys_bar = ys, ys_bar
        own, device = params[program.inputs :], program.state[0].device
        self._runner = Runner(self._code, own, program.constants, device)
        self._xs = tuple(map(self._runner.native, params[: program.inputs]))
        self._xs_bar: dict[int, Tensor] = {}
        work = self._code.forward(
            program.every == 1 and len(self._code.results) > len(program.state)
        )
        self.run_length = min(_MOST_STEPS, math.ceil(_WORK_PER_RUN / work.work))

    def advance(self, state: Leaves, start: int, steps: int, record: Leaves | None) -> Leaves:
        for first, count, kept in self._segments(start, steps, bool(self._ys)):
            code, stacks, streamed = self._code.forward(kept), [], {}
            for i, leaf in enumerate(state):
                stack = record[i][first - start :] if record and record[i].numel() else None
                if stack is not None and i in code.keeps and _worth_streaming(stack):
                    streamed[i], stack = stack, None
                stacks.append((self._pair(i), 1) if stack is None else (stack, -1))
                stacks[i][0][0] = leaf
            results = [self._runner.empty(*leaf.shape) for leaf in state]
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
                arrays |= {("tape", i): Binding(stack, done, 1) for i, stack in streamed.items()}
                self._runner.run(code, arrays, run)
            state = tuple(results)
        return state

    def reverse(self, cotangent: Cotangents, start: int, record: Leaves) -> Cotangents:
        wanted = any(bar is not None for bar in self._ys_bar)
        for first, count, kept in reversed(list(self._segments(start, len(record[0]), wanted))):
            states = tuple(stack[first - start :][:count] for stack in record)
            cotangent = self._reverse(cotangent, self._ys_bar if kept else (), first, states)
        return cotangent

    def gradients(self) -> Cotangents:
        found = {i: bar.to(self._params[i]) for i, bar in self._xs_bar.items()}
        found |= {len(self._xs) + i: bar for i, bar in self._runner.gradients().items()}
        return tuple(map(found.get, range(len(self._params))))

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
                seeds = self._runner.native(bar[first // every :][:count])
                arrays["y_seed", i] = Binding(seeds, count - 1, -1)
        for kind, i in reverse.gives:
            if kind == "state":
                pair = self._pair(i)
                pair[0] = given.get((kind, i), 0)
                arrays["state_seed", i] = Binding(pair, 0, 1, 1)
                arrays["state_bar", i] = Binding(pair, 1, -1, 1)
            elif kind == "x":
                if i not in self._xs_bar:
                    self._xs_bar[i] = torch.zeros_like(self._xs[i])
                arrays["x_bar", i] = Binding(self._xs_bar[i], first + count - 1, -1)
        self._runner.run(reverse.code, arrays, count)
        return tuple(
            arrays["state_bar", i].stack[count % 2] if ("state", i) in reverse.gives else None
            for i in range(len(cotangent))
        )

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

    def _inputs(self, step: int, delta: int) -> dict[Name, Binding]:
        return {("x", i): Binding(x, step, delta) for i, x in enumerate(self._xs)}

    def _pair(self, leaf: int) -> Tensor:
        return self._runner.empty(2, *self._program.state[leaf].shape)


def _worth_streaming(stack: Tensor) -> bool:
    return stack.nbytes >= _STREAMED_BYTES and stack.data_ptr() % 64 == 0
