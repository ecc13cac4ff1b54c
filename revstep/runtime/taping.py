"""Takes the forward and the reverse pass of a loop: a stepper, a tape and a driver for each."""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from revstep.core import profiling, progress, torch_private
from revstep.core.specs import Cotangents, Leaves, Spec
from revstep.core.tensors import aligned
from revstep.runtime.blocks import BlockStepper
from revstep.runtime.driver import Driver, left_to_driver
from revstep.runtime.loop import Loop, Mask
from revstep.runtime.open_ended import OpenPass
from revstep.runtime.segments import Segment, Taped
from revstep.runtime.stepper import Outcome, Stepper
from revstep.runtime.watch import Probe, ProbeMaker, ReversePass
from revstep.tape import plan as planning
from revstep.tape import schedule
from revstep.tape.memory import MemoryStore
from revstep.tape.store import Store


class RepeatPass(Exception):
    """The reverse pass must be taken again, with a new stepper.

    Rather than wait for a GPU, this one took it that each chain of replayed steps had matched the
    forward pass, and one had not. The next takes single steps.
    """


@dataclass
class Recording:
    """All that a reverse pass needs but tensors, which autograd saves."""

    loop: Loop
    needs_grad: Mask
    segments: list[Segment]
    overwritten: bool = False  # a reverse pass has reused the checkpoints' slots
    lock: threading.Lock = field(default_factory=threading.Lock)


class Saved(NamedTuple):
    """The tensors that a reverse pass reads, with the parameters as they were at first."""

    stacks: Leaves
    params: Leaves
    residuals: Leaves


@contextlib.contextmanager
def forward_pass(loop: Loop) -> Iterator[progress.Tick]:
    """The context of a forward pass: its range in a profile, and its bar."""
    total = None if loop.ending else loop.steps
    with (
        profiling.span("forward", loop.name),
        progress.bar(loop.progress, "forward", total) as tick,
    ):
        yield tick


def run_untaped(loop: Loop, stepper: Stepper, state: Leaves, tick: progress.Tick) -> Leaves:
    """The last state of a forward pass that records nothing. Gradients must be off."""
    if loop.ending is not None:
        open_pass = OpenPass(loop, stepper, state, 0, tick)
        open_pass.run()
        return open_pass.state
    driver = Driver(stepper, MemoryStore(()), tick, state=state)
    driver.state_probe = left_to_driver(stepper, loop.probe)
    driver.run([schedule.Advance(0, loop.steps)])
    return driver.state


def plan_tape(loop: Loop, stepper: Stepper, state: Leaves, first_step: int = 0) -> planning.Plan:
    """The tape for the steps of a forward pass from `first_step` on."""
    specs = tuple(map(Spec.of, state))
    steps = loop.steps - first_step
    read = stepper.taped_leaves()
    intermediates = stepper.intermediates()
    tape = planning.left_for_states(loop.tape, specs, steps, stepper.inner_tape_bytes)
    plan = planning.make(tape, specs, steps, read, intermediates, stepper.work())
    return plan.with_stretches(stepper.run_length) if stepper.can_revolve else plan


def record_pass(
    loop: Loop, stepper: Stepper, state: Leaves, first_step: int, tick: progress.Tick
) -> tuple[Taped, Outcome]:
    """Take a loop's steps from `first_step` on, onto a new tape. Gradients must be off."""
    if loop.ending is not None:
        open_pass = OpenPass(loop, stepper, state, first_step, tick)
        taped = open_pass.record()
        return taped, stepper.finish(open_pass.state)
    plan = plan_tape(loop, stepper, state, first_step)
    stacks, file = plan.allocate()
    store = plan.open(stacks, file, stepper.codec)
    outcome = record(stepper, plan, store, first_step, state, tick, loop.probe)
    return Taped([Segment(plan, file, first_step)], stacks), outcome


def record(
    stepper: Stepper,
    plan: planning.Plan,
    store: Store,
    first_step: int,
    inputs: Leaves,
    tick: progress.Tick = lambda steps: None,
    probe: Probe | None = None,
) -> Outcome:
    """Take a forward pass that fills `store`. Gradients must be off."""
    driver = _driver(stepper, plan, store, first_step, tick)
    driver.state = inputs[: plan.leaves]
    driver.state_probe = left_to_driver(stepper, probe)
    driver.run(plan.forward())
    return stepper.finish(driver.state)


def _driver(
    stepper: Stepper, plan: planning.Plan, store: Store, first_step: int, tick: progress.Tick
) -> Driver:
    """One for the plan's schedule, which counts blocks."""
    if not plan.window:
        return Driver(stepper, store, tick, plan.chunk, first_step)
    return Driver(BlockStepper(stepper, plan, first_step, tick), store, lambda _: None, plan.chunk)


def reverse(recording: Recording, saved: Saved, cotangents: Cotangents) -> Cotangents:
    """One reverse pass: from the outputs' cotangents to the inputs' gradients."""
    loop = recording.loop
    run = functools.partial(_reverse_until_done, recording, saved, cotangents)
    if loop.watch is None or loop.watch.reverse is None:
        gradients = run(None)
    else:
        steps = range(recording.segments[0].first_step, loop.steps)
        gradients = loop.watch.reverse(ReversePass(run, steps, cotangents, recording.needs_grad))
    if not torch_private.backward_retains_graph():
        for segment in recording.segments:
            segment.close()
    return gradients


def _reverse_until_done(
    recording: Recording, saved: Saved, cotangents: Cotangents, make_probe: ProbeMaker | None
) -> Cotangents:
    with profiling.span("backward", recording.loop.name):
        # A second pass starts once the traceback has let go of the first.
        with contextlib.suppress(RepeatPass):
            return _reverse(recording, saved, cotangents, make_probe)
        return _reverse(recording, saved, cotangents, make_probe)


def _reverse(
    recording: Recording, saved: Saved, cotangents: Cotangents, make_probe: ProbeMaker | None
) -> Cotangents:
    loop = recording.loop
    # A saved-tensor hook may hand the tape back in another layout. Through .data, reusing a
    # slot does not count as changing a saved tensor.
    stacks = tuple(aligned(stack.contiguous()).data for stack in saved.stacks)
    y_cotangents = cotangents[loop.state_count :]
    with recording.lock:
        stepper = loop.reverse(saved.params, recording.needs_grad, saved.residuals, y_cotangents)
        probe = None
        if make_probe is not None:
            # The stepper may hold the probe, and a cycle would keep its buffers.
            probe = left_to_driver(stepper, make_probe(weakref.proxy(stepper)))
        refills = recording.overwritten  # only a tape of one segment can be
        segments = recording.segments
        if refills:  # the count is known by now
            segments = [segments[0]._replace(plan=replace(segments[0].plan, checkpoints=()))]
        recording.overwritten = recording.segments[0].plan.reuses_slots
        total_steps = None
        if loop.progress:
            total_steps = sum((1 + refills) * s.plan.steps + s.plan.recomputed for s in segments)
        cotangent = cotangents[: loop.state_count]
        with progress.bar(loop.progress, "backward", total_steps) as tick:
            for (plan, file, first_step), own_stacks in Taped(segments, stacks).from_last():
                actions = plan.backward()
                if refills:  # from slot 0, which keeps the first state for good
                    actions = itertools.chain([schedule.Load(0)], plan.forward(), actions)
                store = plan.open(own_stacks, file, stepper.codec)
                driver = _driver(stepper, plan, store, first_step, tick)
                driver.cotangent = cotangent
                driver.cotangent_probe = probe
                driver.run(actions)
                cotangent = driver.cotangent
    return (*cotangent, *stepper.gradients())
