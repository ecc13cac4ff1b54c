"""The stepper of a wholly fused step. It turns each run of steps into one step table."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from revstep.compiler.codegen.binding import Pass
from revstep.compiler.executor.workspace import Constants, Workspace
from revstep.compiler.ir.graph import Name
from revstep.compiler.pipeline import CompiledStep, Names, Reverse
from revstep.core.specs import Cotangents, Leaves, Specs
from revstep.kernels import step_table
from revstep.kernels.step_table import (
    AFTER,
    BEFORE,
    CODE,
    FORWARD,
    OUTPUT,
    REVERSE,
    SOURCE,
    TARGET,
    TIME,
    Binding,
    Rows,
)
from revstep.runtime.stepper import NativeStepper, Outcome, Program
from revstep.tape import schedule

# The most work in a run, meant to take a fifth of a second forward and four times that in reverse,
# and the most steps, which bounds its step table. The GPU's work is an estimate.
_CPU_RUN, _GPU_RUN = (2**31, 2**14), (2**39, 2**12)

# Further codes for the step table. REVERSE serves until the reverse pass meets a kept y.
_FORWARD_WITH_Y, _REVERSE_WITH_Y, _REVERSE_AFTER_Y = 2, 3, 4

# A record this large will not stay in cache, and is written past it.
_STREAMED_BYTES = 8 * 2**20


@dataclass
class CompiledProgram(Program):
    """Its parameters are the leaves of xs, then the trace's own."""

    code: CompiledStep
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


class CompiledStepper(NativeStepper):
    def __init__(
        self, program: CompiledProgram, params: Leaves, ys: Leaves, ys_bar: Cotangents
    ) -> None:
        self._program, self._code, self._params = program, program.code, params
        own, device = params[program.inputs :], program.state[0].device
        self._runner = runner = Workspace(self._code, own, program.constants, device)
        self._xs = tuple(map(runner.native, params[: program.inputs]))
        self._xs_bar: dict[int, Tensor] = {}
        self._pairs: dict[Name, tuple[Tensor, ...]] = {}
        self._keeps_y = bool(ys)
        seeds = {("y", i): bar for i, bar in enumerate(ys_bar) if bar is not None}
        self._y_seeds = program.active.intersection(seeds)

        self._arrays = {("x", i): Binding(x, TIME) for i, x in enumerate(self._xs)}
        self._arrays |= {("y", i): Binding(stack, OUTPUT) for i, stack in enumerate(ys)}
        for name in self._y_seeds:
            self._arrays["y_seed", name[1]] = Binding(runner.native(seeds[name]), OUTPUT)

        has_y = len(self._code.results) > len(program.state)
        work = runner.work(self._code.forward(has_y and program.every == 1))
        most_work, most_steps = _GPU_RUN if device.type == "cuda" else _CPU_RUN
        self.run_length = min(most_steps, math.ceil(most_work / work))

    def advance(self, state: Leaves, start: int, steps: int, record: Leaves | None) -> Leaves:
        rows = step_table.forward(start, steps, recorded=record is not None)
        passes = self._forward_passes(rows)
        arrays = dict(self._arrays)
        for i, leaf in enumerate(state):
            pair = self._pair("state", i)
            stack = record[i] if record and record[i].numel() else None
            if stack is not None and _streams(stack, i, passes):
                arrays["tape", i], stack = Binding(stack, SOURCE), None
            if stack is None:
                arrays["state", i] = Binding(None, BEFORE, pair)
                arrays["next", i] = Binding(None, AFTER, pair)
                _fill(pair[start % 2], leaf)
            else:
                arrays["state", i] = Binding(stack, SOURCE, pair)
                arrays["next", i] = Binding(stack, TARGET, pair)
                stack[0] = leaf
        self._runner.execute(passes, arrays, rows, np.zeros(steps, bool))
        return tuple(self._pair("state", i)[(start + steps) % 2] for i in range(len(state)))

    def reverse(self, cotangent: Cotangents, start: int, record: Leaves) -> Cotangents:
        taped = (i for i, stack in enumerate(record) if stack.numel())
        arrays = {("state", i): Binding(record[i], SOURCE) for i in taped}
        return self._backward(cotangent, step_table.reverse(start, len(record[0])), arrays)

    def revolve(
        self, cotangent: Cotangents, start: int, runs: schedule.Runs, slots: Leaves
    ) -> Cotangents:
        arrays = {}
        for i, stack in enumerate(slots):
            arrays["state", i] = Binding(stack, SOURCE, self._pair("state", i))
            arrays["next", i] = Binding(stack, TARGET, self._pair("state", i))
        return self._backward(cotangent, step_table.from_runs(start, runs), arrays)

    def gradients(self) -> Cotangents:
        found = {i: bar.to(self._params[i]) for i, bar in self._xs_bar.items()}
        found |= {len(self._xs) + i: bar for i, bar in self._runner.gradients().items()}
        return tuple(map(found.get, range(len(self._params))))

    def _forward_passes(self, rows: Rows) -> dict[int, Pass]:
        """Give the steps whose y is kept their own code. Returns the passes, by code."""
        if not self._keeps_y:
            return {FORWARD: self._code.forward(False)}
        rows[:, CODE] = np.where(self._kept(rows), _FORWARD_WITH_Y, FORWARD)
        return {code: self._code.forward(code == _FORWARD_WITH_Y) for code in _codes(rows)}

    def _kept(self, rows: Rows) -> NDArray[np.bool_]:
        """Which steps' y is kept. It also says where, in the rows."""
        every, times = self._program.every, rows[:, TIME].astype(np.int64)
        rows[:, OUTPUT] = outputs = times // every
        kept: NDArray[np.bool_] = times - outputs * every == every - 1
        return kept

    def _backward(self, cotangent: Cotangents, rows: Rows, tape: dict[Name, Binding]) -> Cotangents:
        """Run rows of the backward pass. Any forward steps among them are recomputations."""
        reverses = rows[:, CODE] == REVERSE
        if not reverses.any():
            self._runner.execute(
                {FORWARD: self._code.forward(False)}, self._arrays | tape, rows, reverses
            )
            return cotangent
        times = rows[:, TIME][reverses]
        latest, earliest = times[0], times[-1]
        given = {("state", i): bar for i, bar in enumerate(cotangent) if bar is not None}
        seeds = self._seeds(rows, reverses, self._program.active.intersection(given))
        found: dict[int, Reverse] = {}
        for code, seeded in seeds.items():
            if (reverse := self._code.reverse(self._program.active, seeded)) is not None:
                found[code] = reverse
            else:  # no cotangent has come this far
                wanted = rows[:, CODE] != code
                rows, reverses = rows[wanted], reverses[wanted]
        passes = {code: reverse.code for code, reverse in found.items()}
        if not reverses.all():
            passes[FORWARD] = self._code.forward(False)

        arrays = self._arrays | tape
        result: list[Tensor | None] = [None] * len(cotangent)
        for kind, i in {name for reverse in found.values() for name in reverse.gives}:
            if kind == "state":
                pair = self._pair("state_bar", i)
                if (kind, i) in given:
                    _fill(pair[(latest + 1) % 2], given[kind, i])
                else:
                    for buffer in pair:  # the first steps may leave both unwritten
                        buffer.zero_()
                arrays["state_seed", i] = Binding(None, AFTER, pair)
                arrays["state_bar", i] = Binding(None, BEFORE, pair)
                result[i] = pair[earliest % 2]
            elif kind == "x":
                if i not in self._xs_bar:
                    self._xs_bar[i] = torch.zeros_like(self._xs[i])
                arrays["x_bar", i] = Binding(self._xs_bar[i], TIME)
        if passes:
            self._runner.execute(passes, arrays, rows, reverses)
        return tuple(result)

    def _seeds(self, rows: Rows, reverses: NDArray[np.bool_], given: Names) -> dict[int, Names]:
        """Give reverse steps codes by the cotangents that they take. Returns those, by code.

        The leaves that have a cotangent grow once, at the first kept y that the reverse pass meets.
        """
        if not self._y_seeds or not (kept := reverses & self._kept(rows)).any():
            return {REVERSE: given}
        seeds = {REVERSE: given, _REVERSE_WITH_Y: given | self._y_seeds, _REVERSE_AFTER_Y: given}
        if with_y := self._code.reverse(self._program.active, seeds[_REVERSE_WITH_Y]):
            seeds[_REVERSE_AFTER_Y] = frozenset(name for name in with_y.gives if name[0] == "state")
        after_y = reverses & (np.arange(len(rows)) > kept.argmax())
        np.copyto(rows[:, CODE], _REVERSE_AFTER_Y, where=after_y)
        np.copyto(rows[:, CODE], _REVERSE_WITH_Y, where=kept)
        return {code: seeds[code] for code in _codes(rows) if code != FORWARD}

    def _pair(self, kind: str, leaf: int) -> tuple[Tensor, ...]:
        """Two buffers for a leaf or its cotangent, which stay in use from one run to the next."""
        if (kind, leaf) not in self._pairs:
            shape = self._program.state[leaf].shape
            self._pairs[kind, leaf] = (self._runner.empty(*shape), self._runner.empty(*shape))
        return self._pairs[kind, leaf]


def _codes(rows: Rows) -> list[int]:
    codes: list[int] = np.flatnonzero(np.bincount(rows[:, CODE])).tolist()
    return codes


def _fill(buffer: Tensor, value: Tensor) -> None:
    if value is not buffer:  # as it is when one run follows another
        buffer.copy_(value)


def _streams(stack: Tensor, leaf: int, passes: dict[int, Pass]) -> bool:
    """Whether a leaf's record is written past the caches, while the steps run through its pair."""
    suits = stack.nbytes >= _STREAMED_BYTES and stack.data_ptr() % 64 == 0
    return suits and all(leaf in code.keeps for code in passes.values())
