"""The general stepper: any differentiable PyTorch step, reversed one tape slice at a time."""

import functools

import numpy as np
import torch
from torch.autograd import forward_ad

from revstep import _function
from revstep._call import Call
from revstep._progress import Tick
from revstep._stepper import Leaves
from revstep.general.ambient import Randomness
from revstep.general.forward import FirstPass
from revstep.general.program import GeneralProgram
from revstep.general.spy import Spy, under
from revstep.tape.options import Tape
from revstep.tape.store import Spec, Specs


def run(
    call: Call,
    state: Leaves,
    xs: Leaves,
    args: Leaves,
    tape: Tape,
    progress: bool,
    tick: Tick,
    taken: list[tuple[Leaves, Leaves]],
) -> tuple[Leaves, Leaves]:
    """The last state and the kept outputs. `taken` has both for any steps that are already done."""
    tick(len(taken))
    state = taken[-1][0] if taken else state
    if not torch.is_grad_enabled() or torch.is_inference_mode_enabled() or call.steps == len(taken):
        state, ys = _plain(call, len(taken), state, xs, tick)
    else:
        state, ys = _taped(call, len(taken), state, xs, args, tape, progress, tick)
    for t, (_, y) in enumerate(taken):
        for stack, leaf in zip(ys, y, strict=True) if (t + 1) % call.every == 0 else ():
            stack[t // call.every] = leaf
    return state, ys


def _taped(
    call: Call,
    start: int,
    state: Leaves,
    xs: Leaves,
    args: Leaves,
    tape: Tape,
    progress: bool,
    tick: Tick,
) -> tuple[Leaves, Leaves]:
    _function.refuse_transforms(())
    if forward_ad._current_level >= 0:  # any captured tensor may carry a tangent
        raise NotImplementedError(_function.NO_FORWARD_MODE)
    first = FirstPass(call, start, state, xs, args)
    start, state = first.until_gradient(state, tick)
    if start == call.steps:
        return state, first.ys
    program, steps = GeneralProgram(first), range(start, call.steps)
    outputs = _function.run(program, state, xs + args, steps, tape, progress, tick)
    return outputs[: len(call.state.specs)], outputs[len(state) :]


def survey(call: Call, state: Leaves, xs: Leaves, args: Leaves) -> tuple[int, Specs]:
    """Take one step. Returns its count of PyTorch calls, and the leaves it would tape."""
    if not call.steps:
        return 0, call.state.specs
    randomness = Randomness(leaf.device for leaf in state + xs + args)
    state = tuple(
        leaf.detach().clone().requires_grad_(leaf.requires_grad).clone() for leaf in state
    )
    x, spy = tuple(leaf[0].clone() for leaf in xs), Spy(())
    before = randomness.get()
    try:
        with under(spy):
            call(0, state, x, call.arguments(args))
        before = randomness.adopt(spy.generators, before)
        drew = not all(map(torch.equal, before, randomness.get()))
    finally:
        randomness.set(before)
    return spy.calls, call.state.specs + tuple(map(Spec.of, before if drew else ()))


@functools.cache
def keep_heap_between_steps() -> None:
    """glibc hands a step's freed graph back to the system, and the next step faults it in again:
    256 × 256 then takes half as long again. Once it has seen a block this large freed, it keeps
    twice as much. The block is never touched."""
    np.empty(31 * 2**20, np.uint8)


def _plain(call: Call, start: int, state: Leaves, xs: Leaves, tick: Tick) -> tuple[Leaves, Leaves]:
    ys = call.empty_outputs()
    for t in range(start, call.steps):
        state, y = call(t, state, tuple(leaf[t] for leaf in xs), call.args)
        if t < call.every:
            ys = call.empty_outputs()
        for stack, leaf in zip(ys, y, strict=False):
            stack[t // call.every] = leaf
        tick(1)
    return state, ys
