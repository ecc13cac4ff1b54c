"""The one autograd Function: it drives any stepper over any tape.

For s[t+1] = F(s[t], p), the tape holds s[0] ... s[n-1], or enough of them to recompute the rest.
From g[n], the cotangent of s[n], the reverse pass computes g[t] = g[t+1]·∂F/∂s(s[t], p) and sums
g[t+1]·∂F/∂p(s[t], p) over t.

The forward pass runs before the Function is applied, because only then are all of p known: a step
may first touch a tensor at any step.
"""

import functools
import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from revstep.core import functorch, torch_private, tracing
from revstep.core import progress as _progress
from revstep.core.specs import Cotangents, Leaves, Spec
from revstep.core.tensors import aligned, refuse_batched, version
from revstep.runtime import transforms
from revstep.runtime.driver import Driver
from revstep.runtime.loop import System
from revstep.runtime.preserved import Preserved
from revstep.runtime.stepper import Outcome, Program
from revstep.tape import plan as planning
from revstep.tape import schedule
from revstep.tape.memory import MemoryStore
from revstep.tape.options import Tape
from revstep.tape.spill import SpillFile


def run_system(system: System, program: Program, inputs: Leaves) -> Leaves:
    """All of a system's steps. With no gradient wanted there is no tape."""
    state, params, steps = inputs[: system.leaves], inputs[system.leaves :], system.steps
    with _progress.bar(system.progress, "forward", steps) as tick:
        if any(map(functorch.needs_grad, inputs)):
            options = (system.tape, system.progress, tick)
            return run(
                program, state, params, range(steps), *options, lambda: system, preserve=True
            )
        with torch.no_grad():
            driver = Driver(program.forward_pass(params, False), MemoryStore(()), 1, 0, tick, state)
            driver.run([schedule.Advance(0, steps)])
            return program.outcome(driver.state).outputs


def run(
    program: Program,
    state: Leaves,
    params: Leaves,
    steps: range,
    tape: Tape,
    progress: bool,
    tick: _progress.Tick,
    system: Callable[[], System],
    preserve: bool = False,
) -> Leaves:
    """Take `state` through one or more `steps`, differentiably. Returns the outcome's outputs.

    `system` gives the same loop, should its backward pass be transformed or differentiated.
    `preserve` is for a program that would not itself notice if its parameters' memory changed.
    """
    plan = planning.make(tape, tuple(map(Spec.of, state)), len(steps), program.taped_leaves())
    stacks, file = plan.allocate()
    with torch.no_grad():
        stepper = program.forward_pass(params, plan.lossy)
        driver = Driver(stepper, plan.open(stacks, file), plan.chunk, steps.start, tick, state)
        driver.run(schedule.forward(plan.steps, plan.capacity - 1))
        outcome = program.outcome(driver.state)
    history = _History(program, system, plan, file, steps.start, progress, len(params), len(stacks))
    history.preserve = preserve
    outputs: Leaves = _TimeLoop.apply(
        (history, stacks, outcome), *state, *params, *outcome.captured
    )
    return outputs


@dataclass
class _History:
    """All that the reverse pass needs but the saved tensors."""

    program: Program
    system: Callable[[], System]
    plan: planning.Plan
    file: SpillFile | None
    first: int
    progress: bool
    params: int
    stacks: int
    preserve: bool = False
    overwritten: bool = False  # a reverse pass has reused the checkpoints' slots
    lock: threading.Lock = field(default_factory=threading.Lock)


class _TimeLoop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, done: tuple[_History, Leaves, Outcome], *inputs: Tensor) -> Leaves:
        history, stacks, outcome = done
        ctx.history = history
        # Only higher derivatives read these, so changing the first state is no error before then.
        ctx.inputs = [(leaf, version(leaf)) for leaf in inputs]
        params = inputs[len(history.plan.specs) :][: history.params]
        ctx.preserved = Preserved()
        evidence = ctx.preserved.keep(params) if history.preserve else ()
        # Saved, the tape is freed with the graph, and a changed parameter is an error.
        ctx.save_for_backward(*stacks, *params, *outcome.saved, *evidence)
        ctx.mark_non_differentiable(*outcome.constant)
        ctx.set_materialize_grads(False)
        return outcome.outputs

    @staticmethod
    @tracing.untraceable_backward
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [cotangent for cotangent in cotangents if cotangent is not None]
        refuse_batched(*given)
        wanted = ctx.needs_input_grad[1:]
        if not given:
            return (None,) * (1 + len(wanted))
        again = (
            torch.is_grad_enabled() or functorch.in_transform_or_forward_ad()
        )  # the loop may run from its inputs
        saved = ctx.preserved.restore(ctx.saved_tensors, ctx.history.stacks, strict=again)
        reverse = functools.partial(_reverse, ctx.history, saved)
        inputs, ctx.inputs = (
            ctx.inputs,
            ctx.inputs if torch_private.backward_retains_graph() else (),
        )
        if again:
            if any(version(leaf) != then for leaf, then in inputs):
                raise RuntimeError(
                    "an input of the loop that higher derivatives need has been modified by an "
                    "inplace operation; change it after them, or give the loop a clone"
                )
            done = transforms.Run((), tuple(leaf for leaf, _ in inputs), wanted, reverse)
            return None, *transforms.reverse(ctx.history.system(), done, cotangents)
        return None, *(g if w else None for g, w in zip(reverse(cotangents), wanted, strict=True))


def _reverse(history: _History, tensors: Leaves, cotangents: Cotangents) -> Cotangents:
    plan, saved = history.plan, iter(tensors)
    # A saved-tensor hook may hand the tape back in another layout. Through .data, reusing a
    # slot does not count as changing a saved tensor.
    stacks = tuple(aligned(t.contiguous()).data for t in itertools.islice(saved, history.stacks))
    params, leaves = tuple(itertools.islice(saved, history.params)), len(plan.specs)
    size = (plan.steps, plan.capacity - 1)
    with history.lock:
        stepper = history.program.reverse_pass(params, tuple(saved), cotangents[leaves:])
        actions, total = schedule.backward(*size), plan.steps + schedule.recomputed(*size)
        if history.overwritten:
            actions = itertools.chain([schedule.Load(0)], schedule.forward(*size), actions)
            total += plan.steps
        history.overwritten = plan.capacity < plan.steps
        with _progress.bar(history.progress, "backward", total) as tick:
            store = plan.open(stacks, history.file)
            driver = Driver(stepper, store, plan.chunk, history.first, tick)
            driver.cotangent = cotangents[:leaves]
            driver.run(actions)
    if history.file and not torch_private.backward_retains_graph():
        history.file.close()
    return (*driver.cotangent, *stepper.gradients())
