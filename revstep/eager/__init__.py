"""The general stepper: any differentiable PyTorch step, reversed one tape slice at a time."""

import contextlib
import functools

import numpy as np
import torch

from revstep.core.progress import Tick
from revstep.core.specs import Leaves, Spec, Specs
from revstep.eager.forward import FirstPass
from revstep.eager.log import Log
from revstep.eager.observer import CallObserver, under
from revstep.eager.program import GeneralProgram
from revstep.eager.system import PlainSystem, flattened
from revstep.runtime import function
from revstep.runtime.call import Call
from revstep.runtime.rng import Generators
from revstep.tape.options import Tape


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
    state, ys = run_from(len(taken), call, state, xs, args, tape, progress, tick)
    for t, (_, y) in enumerate(taken):
        for stack, leaf in zip(ys, y, strict=True) if (t + 1) % call.every == 0 else ():
            stack[t // call.every] = leaf
    return state, ys


def run_from(
    start: int,
    call: Call,
    state: Leaves,
    xs: Leaves,
    args: Leaves,
    tape: Tape,
    progress: bool,
    tick: Tick,
) -> tuple[Leaves, Leaves]:
    if not torch.is_grad_enabled() or torch.is_inference_mode_enabled() or start == call.steps:
        return _plain(call, start, state, xs, tick)
    first = FirstPass(call, start, state, xs, args)
    start, state = first.until_gradient(state, tick)
    if start == call.steps:
        return state, first.ys
    program, steps = GeneralProgram(first), range(start, call.steps)
    system = functools.partial(_system, first.log, len(state), tape, progress)
    outputs = function.run(program, state, xs + args, steps, tape, progress, tick, system)
    return outputs[: len(call.state.specs)], outputs[len(state) :]


def _system(log: Log, leaves: int, tape: Tape, progress: bool) -> PlainSystem:
    call = log.call
    return PlainSystem(
        leaves=leaves,
        inputs=len(call.xs.specs),
        steps=call.steps,
        every=call.every,
        tape=tape,
        progress=progress,
        step=flattened(call, leaves, tuple(log.captured), log.bindings),
        autocast=log.autocast,
        first=log.start,
        draws=(log.randomness, log.random_at_start),
    )


def survey(call: Call, state: Leaves, xs: Leaves, args: Leaves) -> tuple[int, Specs]:
    """Take one step. Returns its count of PyTorch calls, and the leaves it would tape."""
    if not call.steps:
        return 0, call.state.specs
    randomness = Generators(leaf.device for leaf in state + xs + args)
    state = tuple(
        leaf.detach().clone().requires_grad_(leaf.requires_grad).clone() for leaf in state
    )
    x, observer = tuple(leaf[0].clone() for leaf in xs), CallObserver(())
    before = randomness.get_states()
    try:
        with under(observer):
            call(0, state, x, call.arguments(args))
        before = randomness.adopt(observer.generators, before)
        drew = not all(map(torch.equal, before, randomness.get_states()))
    finally:
        randomness.set_states(before)
    return observer.calls, call.state.specs + tuple(map(Spec.of, before if drew else ()))


def outline(call: Call, state: Leaves, xs: Leaves) -> tuple[Leaves, Leaves]:
    """Results of the right shapes, from one step."""
    if call.steps:
        state, _ = call(0, state, tuple(leaf[0] for leaf in xs), call.args, keep=True)
    return state, tuple(stack.zero_() for stack in call.empty_outputs())


@functools.cache
def keep_heap_between_steps() -> None:
    """glibc hands a step's freed graph back to the system, and the next step faults it in again:
    256 × 256 then takes half as long again. Once it has seen a block this large freed, it keeps
    twice as much. The block is never touched."""
    with contextlib.suppress(MemoryError):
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
