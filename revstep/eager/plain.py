"""The plain Python loop, which has no tape, and what one step can tell of a whole run."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from revstep.core import progress
from revstep.core.specs import Leaves, Spec, Specs
from revstep.eager.observer import CallObserver, under
from revstep.runtime import rng
from revstep.runtime.call import Call, CallInputs
from revstep.runtime.state_writes import WritableState
from revstep.runtime.watch import Probe


class OutputStacks:
    """The stacks of a call's kept ys, allocated whole and then filled in place."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.stacks = call.empty_outputs()

    def put(self, t: int, y: Leaves) -> None:
        """Store what `Call` gave as step t's y, which is empty unless it is kept."""
        entry = self._call.kept.before(t)
        if entry == 0:  # the form of y is settled only by the first one that is kept
            self.stacks = self._call.empty_outputs()
        for i, leaf in enumerate(y):
            self.stacks[i][entry] = leaf


def run(
    call: Call, state: Leaves, xs: Leaves, first_step: int, tick: progress.Tick, probe: Probe | None
) -> Leaves:
    """The loop's outputs where no graph is built. The ys before `first_step` are left unwritten."""
    ys = OutputStacks(call)
    state = take_steps(call, state, xs, first_step, ys.put, tick, probe)
    return state + ys.stacks


def unrolled(call: Call, inputs: CallInputs, *, show_progress: bool) -> Leaves:
    """The loop's outputs, for a tracer or transform that has to see every operation of every step.

    It writes nothing in place. If a gradient is needed, autograd keeps each step's graph.
    """
    kept: list[Leaves] = []

    def keep(t: int, y: Leaves) -> None:
        if y:
            kept.append(tuple(leaf.clone() for leaf in y))  # a later step may write its state

    call = call.stepwise(inputs)
    with progress.bar(show_progress, "forward", None if call.ending else call.steps) as tick:
        state = take_steps(call, inputs.state, inputs.xs, 0, keep, tick)
    if not kept:
        return state + call.empty_outputs()
    return state + tuple(map(torch.stack, zip(*kept, strict=True)))


def take_steps(
    call: Call,
    state: Leaves,
    xs: Leaves,
    first_step: int,
    keep: Callable[[int, Leaves], None],
    tick: progress.Tick,
    probe: Probe | None = None,
) -> Leaves:
    """The last state. `keep` is given each step's number and y."""
    for t in range(first_step, call.steps):
        x = tuple(leaf[t] for leaf in xs)
        if t == first_step:
            copies = WritableState(call.state.names, state)
            state, y = call(t, copies.leaves, x, call.args)
            copies.check()
        else:
            state, y = call(t, state, x, call.args)
        keep(t, y)
        tick(1)
        if probe is not None:
            probe.show(t + 1, state)
        if call.stops_after(t, state):
            break
    return state


def example_outputs(call: Call, state: Leaves, xs: Leaves) -> Leaves:
    """Tensors with the shapes and dtypes of the loop's outputs, from one step."""
    if call.steps:
        copies = tuple(leaf.clone() for leaf in state)
        state, _ = call(0, copies, tuple(leaf[0] for leaf in xs), call.args, keep=True)
    return state + tuple(stack.zero_() for stack in call.empty_outputs())


class Survey(NamedTuple):
    """What the eager executor would do with a step.

    Attributes:
        calls: How many PyTorch calls the step makes.
        taped: What the tape would hold: the state, then the generators' states if it draws.
    """

    calls: int
    taped: Specs


def survey(call: Call, inputs: CallInputs) -> Survey:
    """Take one step, on copies of the state and x, and put the generators back."""
    if not call.steps:
        return Survey(0, call.state.specs)
    generators = rng.Generators(inputs.devices())
    # The second clone is no leaf of autograd, so the step may change it in place.
    state = tuple(
        leaf.detach().clone().requires_grad_(leaf.requires_grad).clone() for leaf in inputs.state
    )
    x = tuple(leaf[0].clone() for leaf in inputs.xs)
    observer = CallObserver(())
    rng_states = generators.get_states()
    taped = call.state.specs
    try:
        with under(observer):
            call(0, state, x, call.arguments(inputs.args))
        rng_states = generators.adopt(observer.generators, rng_states)
        if generators.drew_since(rng_states):
            taped += tuple(map(Spec.of, rng_states))
    finally:
        generators.set_states(rng_states)
    return Survey(observer.calls, taped)
