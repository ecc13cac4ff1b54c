"""Differentiates a loop on plain tensors: the autograd Function that takes any stepper over a tape.

For s[t+1] = F(s[t], p), the tape holds s[0] ... s[n-1], or enough of them to recompute the rest.
From g[n], the cotangent of s[n], the reverse pass computes g[t] = g[t+1]·∂F/∂s(s[t], p) and sums
g[t+1]·∂F/∂p(s[t], p) over t.

The forward pass runs before the Function is applied, because only then are all of p known: a step
may first touch a tensor at any step. `torch.func` cannot work in that order, so it has Functions of
its own in `transforms`.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revstep.core import functorch, profiling, progress, torch_private, tracing
from revstep.core.checksum import words
from revstep.core.specs import Cotangents, Leaves, Spec
from revstep.core.tensors import aligned, dense, refuse_batched, version
from revstep.runtime import transforms
from revstep.runtime.blocks import BlockStepper
from revstep.runtime.compile_error import CompileError
from revstep.runtime.driver import Driver, left_to_driver
from revstep.runtime.loop import Loop, Mask
from revstep.runtime.open_ended import OpenPass
from revstep.runtime.param_guard import ParamGuard
from revstep.runtime.segments import Segment, Taped
from revstep.runtime.stepper import Outcome, Stepper
from revstep.runtime.vjp import Pullback, masked, vjp
from revstep.runtime.watch import Probe, ProbeMaker, Progress, ReversePass
from revstep.tape import plan as planning
from revstep.tape import schedule
from revstep.tape.memory import MemoryStore
from revstep.tape.store import Store


class RepeatPass(Exception):
    """The reverse pass must be taken again, with a new stepper.

    Rather than wait for a GPU, this one took it that each chain of replayed steps had matched the
    forward pass, and one had not. The next takes single steps.
    """


def run(loop: Loop, inputs: Leaves) -> Leaves:
    """Take all of a loop's steps, and return its outputs. There is a tape only if one is needed."""
    try:
        return _run(loop, inputs)
    except CompileError as error:
        fallback = loop.fall_back(error)
    return fallback.run(inputs)


def _run(loop: Loop, inputs: Leaves) -> Leaves:
    needs_grad = tuple(map(functorch.needs_grad, inputs))
    state = inputs[: loop.state_count]
    with forward_pass(loop) as tick:
        with torch.no_grad():
            stepper = loop.forward(inputs, needs_grad)
            if not any(needs_grad):
                return stepper.finish(_run_untaped(loop, stepper, state, tick)).outputs
            taped, outcome = record_pass(loop, stepper, state, 0, tick)
        return join_to_autograd(loop, stepper, taped, outcome, inputs, needs_grad)


@contextlib.contextmanager
def forward_pass(loop: Loop) -> Iterator[progress.Tick]:
    """The context of a forward pass: its range in a profile, and its bar."""
    total = None if loop.ending else loop.steps
    with (
        profiling.span("forward", loop.name),
        progress.bar(loop.progress, "forward", total) as tick,
    ):
        yield tick


def _run_untaped(loop: Loop, stepper: Stepper, state: Leaves, tick: progress.Tick) -> Leaves:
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


def join_to_autograd(
    loop: Loop, stepper: Stepper, taped: Taped, outcome: Outcome, inputs: Leaves, needs_grad: Mask
) -> Leaves:
    """The outputs of a recorded pass, with their graph. `inputs` starts with the tape's state."""
    loop = loop.as_run_by(stepper)
    recording = Recording(loop.closed() if loop.ending else loop, needs_grad, taped.segments)
    params = inputs[taped.segments[0].plan.leaves :]
    finished = _ForwardPass(recording, taped.stacks, params, outcome)
    outputs: Leaves = _TapedLoop.apply(finished, *inputs, *outcome.captured)
    return outputs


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


@dataclass
class Recording:
    """All that a reverse pass needs but tensors, which autograd saves."""

    loop: Loop
    needs_grad: Mask
    segments: list[Segment]
    overwritten: bool = False  # a reverse pass has reused the checkpoints' slots
    lock: threading.Lock = field(default_factory=threading.Lock)


class _ForwardPass(NamedTuple):
    recording: Recording
    stacks: Leaves  # the tape's slots, unless they are in a file
    params: Leaves
    outcome: Outcome


class Inputs(NamedTuple):
    """Read only to run the loop again, so changing the first state is no error until then."""

    tensors: Leaves
    versions: list[int]


class Saved(NamedTuple):
    """The tensors that a reverse pass reads, with the parameters as they were at first."""

    stacks: Leaves
    params: Leaves
    residuals: Leaves


class _TapedLoop(torch.autograd.Function):
    """The graph's node for a forward pass that has already run."""

    @staticmethod
    def forward(ctx: Any, finished: _ForwardPass, *inputs: Tensor) -> Leaves:
        recording, stacks, params, outcome = finished
        ctx.recording = recording
        ctx.inputs = Inputs(inputs, list(map(version, inputs)))
        snapshots: Leaves = ()
        ctx.guard = None
        if not recording.loop.detects_changed_params:
            ctx.guard = ParamGuard()
            snapshots = ctx.guard.snapshot(params)
        # Saved, the tape is freed with the graph, and a changed parameter is an error.
        ctx.save_for_backward(*stacks, *params, *outcome.residuals, *snapshots)
        ctx.counts = len(stacks), len(params), len(outcome.residuals), len(snapshots)
        ctx.mark_non_differentiable(*outcome.constant)
        ctx.set_materialize_grads(False)
        return outcome.outputs

    @staticmethod
    @tracing.untraceable_backward
    def backward(ctx: Any, *cotangents: Tensor | None) -> Cotangents:
        given = [cotangent for cotangent in cotangents if cotangent is not None]
        refuse_batched(*given)
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        saved = _unpack(ctx, strict=is_backward_transformed())
        inputs: Inputs = ctx.inputs
        if not torch_private.backward_retains_graph():
            ctx.inputs = None
        return None, *backward(ctx.recording, saved, inputs, cotangents, ctx.needs_input_grad[1:])


def is_backward_transformed() -> bool:
    """Whether a backward pass is differentiated or transformed, and so may run the loop again."""
    return torch.is_grad_enabled() or functorch.in_transform_or_forward_ad()


def backward(
    recording: Recording, saved: Saved, inputs: Inputs, cotangents: Cotangents, needs_grad: Mask
) -> Cotangents:
    """The gradients of a recorded loop's inputs, which can be differentiated if they are to be."""
    pull_back = functools.partial(_reverse_or_rerun, recording, saved, inputs)
    if not is_backward_transformed():
        return masked(pull_back(cotangents), needs_grad)
    if _were_modified(inputs.tensors, inputs.versions):
        raise RuntimeError(
            "an input of the loop that higher derivatives need has been modified by an "
            "inplace operation; change it after them, or give the loop a clone"
        )
    pullback = Pullback(inputs.tensors, needs_grad, pull_back)
    return transforms.backward(recording.loop, pullback, cotangents)


def _were_modified(tensors: Leaves, versions: list[int]) -> bool:
    return list(map(version, tensors)) != versions


def _unpack(ctx: Any, *, strict: bool) -> Saved:
    """What `forward` saved, with the parameters as they were then."""
    saved = iter(ctx.saved_tensors)
    stacks, params, residuals, snapshots = (tuple(itertools.islice(saved, n)) for n in ctx.counts)
    if ctx.guard is not None:
        params = ctx.guard.restore(params, snapshots, strict=strict)
    return Saved(stacks, params, residuals)


def _reverse_or_rerun(
    recording: Recording, saved: Saved, inputs: Inputs, cotangents: Cotangents
) -> Cotangents:
    """`reverse`, or if its kernels cannot be generated, both passes of the loop's fallback.

    That needs a tape of its own, since this one may lack the leaves that the kernels do not read.
    """
    try:
        return reverse(recording, saved, cotangents)
    except CompileError as error:
        fallback = recording.loop.fall_back(error)
    count = recording.loop.state_count
    state = inputs.tensors[:count]
    has_new_version = _were_modified(state, inputs.versions[:count])
    if has_new_version or _differs_from_tape(state, recording, saved):
        raise RuntimeError(
            "the loop's reverse kernels could not be built, so it must run again from its first "
            "state, which has been modified since the forward pass; change it after backward, or "
            "give the loop a clone"
        )
    _, pullback = vjp(fallback.run, state + saved.params, recording.needs_grad)
    return pullback.reverse(cotangents)


def _differs_from_tape(state: Leaves, recording: Recording, saved: Saved) -> bool:
    """Whether slot 0 shows a write to the first state that left no version, as NumPy's do.

    It can tell only for the leaves that the tape holds exactly, in memory.
    """
    plan = recording.segments[0].plan
    if plan.lossy or plan.offloaded:
        return False
    for leaf, stack in zip(state, saved.stacks[: len(state)], strict=True):
        if stack.numel() and not torch.equal(words(dense(leaf.detach())), words(dense(stack[0]))):
            return True
    return False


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
            probe = make_probe(Progress(stepper.gradients, stepper.differentiated_leaves))
            probe = left_to_driver(stepper, probe)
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
