"""The one autograd Function: it drives any stepper over any tape.

For s[t+1] = F(s[t], p), the tape holds s[0] ... s[n-1], or enough of them to recompute the rest.
From g[n], the cotangent of s[n], the reverse pass computes g[t] = g[t+1]·∂F/∂s(s[t], p) and sums
g[t+1]·∂F/∂p(s[t], p) over t.

The forward pass runs before the Function is applied, because only then are all of p known: a step
may first touch a tensor at any step.
"""

import itertools
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from revstep import _progress
from revstep._driver import Driver
from revstep._stepper import Leaves, Outcome, Program
from revstep._tensors import refuse_batched
from revstep.tape import plan as planning
from revstep.tape import schedule
from revstep.tape.memory import MemoryStore
from revstep.tape.options import Tape
from revstep.tape.spill import SpillFile
from revstep.tape.store import Spec

NO_FORWARD_MODE = (
    "revstep has no forward-mode derivatives. Use backward() or torch.autograd.grad on tensors "
    "that carry no tangent, or a plain PyTorch loop."
)


def wants_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def refuse_transforms(tensors: Iterable[Tensor]) -> None:
    """Steppers see plain values, and would silently drop what these wrap around them."""
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(
            "revstep's loops do not work inside functorch transforms (torch.func, vmap). Use "
            "torch.autograd.grad, and leading batch dimensions."
        )
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError(NO_FORWARD_MODE)


def run_untaped(
    program: Program, state: Leaves, params: Leaves, steps: int, tick: _progress.Tick
) -> Leaves:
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
) -> Leaves:
    """Take `state` through one or more `steps`, differentiably. Returns the outcome's outputs."""
    plan = planning.make(tape, tuple(map(Spec.of, state)), len(steps), program.taped_leaves())
    stacks, file = plan.allocate()
    with torch.no_grad():
        stepper = program.forward_pass(params, plan.lossy)
        driver = Driver(stepper, plan.open(stacks, file), plan.chunk, steps.start, tick, state)
        driver.run(schedule.forward(plan.steps, plan.places - 1))
        outcome = program.outcome(driver.state)
    history = _History(program, plan, file, steps.start, progress, len(params), len(stacks))
    outputs: Leaves = _TimeLoop.apply(
        (history, stacks, outcome), *state, *params, *outcome.captured
    )
    return outputs


@dataclass
class _History:
    """All that the reverse pass needs but the saved tensors."""

    program: Program
    plan: planning.Plan
    file: SpillFile | None
    first: int
    progress: bool
    params: int
    stacks: int
    overwritten: bool = False  # a reverse pass has reused the checkpoints' slots
    lock: threading.Lock = field(default_factory=threading.Lock)


class _TimeLoop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, done: tuple[_History, Leaves, Outcome], *inputs: Tensor) -> Leaves:
        history, stacks, outcome = done
        ctx.history = history
        params = inputs[len(history.plan.specs) :][: history.params]
        # Saved, the tape is freed with the graph, and a changed parameter is an error.
        ctx.save_for_backward(*stacks, *params, *outcome.saved)
        ctx.mark_non_differentiable(*outcome.constant)
        ctx.set_materialize_grads(False)
        return outcome.outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "revstep's loops have first derivatives only, and cannot honour create_graph=True. "
                "Leave that argument out, or use a plain PyTorch loop for higher derivatives."
            )
        given = [cotangent for cotangent in cotangents if cotangent is not None]
        refuse_batched(*given)
        refuse_transforms(given)
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        history: _History = ctx.history
        plan, saved = history.plan, iter(ctx.saved_tensors)
        # A saved-tensor hook may hand the tape back in another layout. Through .data, reusing a
        # slot does not count as changing a saved tensor.
        stacks = tuple(leaf.contiguous().data for leaf in itertools.islice(saved, history.stacks))
        params, leaves = tuple(itertools.islice(saved, history.params)), len(plan.specs)
        size = (plan.steps, plan.places - 1)
        with history.lock:
            stepper = history.program.reverse_pass(params, tuple(saved), cotangents[leaves:])
            actions, total = schedule.backward(*size), plan.steps + schedule.recomputed(*size)
            if history.overwritten:
                actions = itertools.chain([schedule.Load(0)], schedule.forward(*size), actions)
                total += plan.steps
            history.overwritten = plan.places < plan.steps
            with _progress.bar(history.progress, "backward", total) as tick:
                store = plan.open(stacks, history.file)
                driver = Driver(stepper, store, plan.chunk, history.first, tick)
                driver.cotangent = cotangents[:leaves]
                driver.run(actions)
        if history.file and not torch._C._autograd._get_current_graph_task_keep_graph():
            history.file.close()
        gradients = (None, *driver.cotangent, *stepper.gradients())
        return tuple(g if w else None for g, w in zip(gradients, ctx.needs_input_grad, strict=True))
