"""The eager executor's `Loop`. Its `jvp` and `vmap` put the step under `torch.func`."""

import contextlib
import copy
import functools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from revstep.core import devices
from revstep.core.specs import Cotangents, Leaves, Spec
from revstep.eager import flat_step, plain
from revstep.eager.flat_step import FlatStep
from revstep.eager.log import ForwardLog
from revstep.eager.recording import RecordingStepper
from revstep.eager.replay import ReplayStepper
from revstep.runtime import context, function, rng, taping
from revstep.runtime.call import Call, CallInputs
from revstep.runtime.ending import any_true
from revstep.runtime.loop import UNWATCHED, Loop, Mask, Watcher
from revstep.runtime.stepper import Stepper
from revstep.tape import compressed
from revstep.tape.options import Tape


@dataclass
class RngReplay:
    """The random numbers of a loop that may be run several times, and must draw alike each time.

    Attributes:
        generators: Those that it draws from.
        before: Their states before its first step.
        after: Their states after its last, once it has run.
    """

    generators: rng.Generators
    before: rng.RngStates
    after: rng.RngStates = ()

    @contextlib.contextmanager
    def repeated(self) -> Iterator[None]:
        """A context for one run, which leaves the generators as it found them."""
        with self.generators.preserved():
            self.generators.set_states(self.before)
            yield
            self.after = self.generators.get_states()


@dataclass(frozen=True, kw_only=True, eq=False)
class EagerLoop(Loop):
    """A loop that calls its step in PyTorch, at every step of every pass.

    It starts as a user's `Call`, which may capture any tensor. The forward pass finds those, and
    `as_run_by` gives the same loop with a `FlatStep` that takes them as parameters.

    Attributes:
        step: One or the other.
        autocast: The settings that a flat step runs under. A `Call` runs under the caller's.
        first_step: The state is that before this step. A flat step's earlier ys are zeros.
        rng_replay: Where a flat step's random numbers come from. By default, it just draws.
        log: That of the forward pass, if this loop came from `as_run_by`.
    """

    step: Call | FlatStep
    autocast: context.Autocast
    first_step: int = 0
    rng_replay: RngReplay | None = None
    log: ForwardLog | None = None

    vmap_may_fail = True
    detects_changed_params = True  # each replayed step is compared with the forward pass

    def run(self, inputs: Leaves) -> Leaves:
        """Steps are taped only from the first one whose results need a gradient."""
        if isinstance(self.step, Call):
            return self._run_call(self.step, inputs)
        inputs = tuple(leaf.contiguous() for leaf in inputs)
        grad_enabled = torch.is_grad_enabled()
        with (
            self.rng_replay.repeated() if self.rng_replay else contextlib.nullcontext(),
            context.for_steps(self.autocast),
            torch.set_grad_enabled(grad_enabled),
        ):
            outputs = replace(self, step=self._as_call(inputs)).run(inputs)
        if skipped := self.kept.before(self.first_step):
            for stack in outputs[self.state_count :]:
                stack.data[:skipped] = 0
        return outputs

    def forward(self, inputs: Leaves, needs_grad: Mask) -> RecordingStepper:
        """The stepper asks the inputs themselves whether they require a gradient."""
        return RecordingStepper(
            self._as_call(inputs), CallInputs(*self.by_kind(inputs)), self.first_step
        )

    def as_run_by(self, stepper: Stepper) -> "EagerLoop":
        """The steps on the tape, with the captured tensors as further parameters."""
        assert isinstance(stepper, RecordingStepper)
        log = stepper.log
        state_count = self.state_count
        if log.rng_on_tape:
            state_count += len(log.rng_at_tape_start)
        step = flat_step.lift(log.call, state_count, tuple(log.captured), log.bindings)
        return replace(
            self,
            state_count=state_count,
            step=_refuse_other_draws if log.draws_after_condition else step,
            autocast=log.autocast,
            first_step=log.tape_start,
            rng_replay=RngReplay(log.generators, log.rng_at_tape_start),
            log=log,
        )

    def reopened(self) -> Loop:
        """A call's condition may count or read a clock, so it is not asked again."""
        if not isinstance(self.step, Call) or self.step.condition is None:
            return super().reopened()
        call = copy.copy(self.step)
        call.condition = None
        return replace(self, step=call, ending=None)

    def reverse(
        self, params: Leaves, needs_grad: Mask, residuals: Leaves, y_cotangents: Cotangents
    ) -> ReplayStepper:
        """Only a loop from `as_run_by` has a forward pass to replay."""
        assert self.log is not None
        of_params = needs_grad[self.state_count :]
        return ReplayStepper(self.log, params, of_params, residuals, y_cotangents)

    def jvp(self, has_tangent: Mask) -> "EagerLoop":
        """The loop of the step under `torch.func.jvp`."""
        return replace(
            self,
            step=flat_step.jvp(self._as_flat_step(), self, has_tangent),
            state_count=2 * self.state_count,
            xs_count=self.jvp_xs_count(has_tangent),
            log=None,
        )

    def vmap(self, is_batched: Mask, size: int) -> "EagerLoop":
        """The loop of the step under `torch.vmap`."""
        return replace(self, step=flat_step.vmap(self._as_flat_step(), is_batched), log=None)

    def _as_flat_step(self) -> FlatStep:
        if isinstance(self.step, Call):
            return flat_step.lift(self.step, self.state_count, captured=())
        return self.step

    def _as_call(self, inputs: Leaves) -> Call:
        flat = self.step
        if isinstance(flat, Call):
            return flat

        conditions: deque[Tensor] = deque(maxlen=1)  # of an open loop's latest step

        def step(state: Leaves, x: Leaves, params: Leaves) -> tuple[Leaves, Leaves]:
            outputs = flat((*state, *x, *params))
            if self.ending is not None:
                conditions.append(outputs[self.state_count])
            return outputs[: self.state_count], outputs[self.state_count :]

        state, xs, params = self.by_kind(inputs)
        call = Call(step, scanning=True, kept=self.kept)
        call.bind(state, xs, (params,), self.steps)
        if self.ending is not None:
            call.ending = self.ending
            call.condition = lambda state: any_true(conditions[0])
        if self.first_step:  # a call learns the form of y at step 0, which will not be taken
            x = tuple(leaf[self.first_step] for leaf in xs)
            with (
                self.rng_replay.generators.preserved()
                if self.rng_replay
                else contextlib.nullcontext()
            ):
                call(0, state, x, call.args, keep=True)
        return call

    def _run_call(self, call: Call, inputs: Leaves) -> Leaves:
        state, xs, args = self.by_kind(inputs)
        builds_graphs = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        with taping.forward_pass(self) as tick:
            tick(self.first_step)
            if not builds_graphs or self.first_step == call.steps:
                return plain.run(call, state, xs, self.first_step, tick, self.probe)
            stepper = self.forward(inputs, tuple(leaf.requires_grad for leaf in inputs))
            state = stepper.advance_to_tape(state, tick, self.probe)
            log = stepper.log
            if log.tape_start == call.steps:
                return state + stepper.ys.stacks
            if any(devices.is_capturing(leaf.device) for leaf in inputs):
                devices.refuse_capture(
                    "its step runs in PyTorch, and the host must check the backward pass's replay",
                    "revstep.explain says why it is not fused; or call it under torch.no_grad()",
                )
            specs = tuple(map(Spec.of, state))
            log.lossy = compressed.encoded(specs, self.tape.dtype) != specs
            with torch.no_grad():
                taped, outcome = taping.record_pass(self, stepper, state, log.tape_start, tick)
            log.reuses_slots = taped.segments[0].plan.reuses_slots
            inputs = state + xs + args
            needs_grad = tuple(leaf.requires_grad for leaf in inputs)
            outputs = function.join_to_autograd(self, stepper, taped, outcome, inputs, needs_grad)
        return outputs[: self.state_count] + outputs[len(state) :]  # without the generators' states


def run(
    call: Call,
    inputs: CallInputs,
    taken: Sequence[tuple[Leaves, Leaves]],
    *,
    tape: Tape,
    show_progress: bool,
    watcher: Watcher = UNWATCHED,
) -> Leaves:
    """The outputs of a user's call on plain tensors.

    `taken` has the next state and the y of any first steps that tracing has already taken.
    """
    call = call.stepwise(inputs)
    if call.condition is not None and taken:
        _, (holds,) = taken[-1]
        call.take_condition(len(taken) - 1, holds=bool(holds))
    loop = EagerLoop(
        state_count=len(inputs.state),
        xs_count=len(inputs.xs),
        **call.loop_settings(),
        tape=tape,
        progress=show_progress,
        step=call,
        autocast={},
    )
    return watcher.run(loop, inputs.flat(), functools.partial(_resume, taken))


def _refuse_other_draws(inputs: Leaves) -> NoReturn:
    """The flat step of a loop that cannot be run again, though its own tape can be reversed."""
    raise NotImplementedError(
        "this derivative runs a while_loop again, and its cond and its step both draw random "
        "numbers in PyTorch, so the step would get others; draw cond's number in the step, and "
        "carry it in the state"
    )


def _resume(taken: Sequence[tuple[Leaves, Leaves]], loop: Loop, inputs: Leaves) -> Leaves:
    """The outputs of a loop whose first steps have been `taken`."""
    assert isinstance(loop, EagerLoop)
    if not taken:
        return loop.run(inputs)
    if loop.probe is not None:
        for t, (state, _) in enumerate(taken, 1):
            loop.probe.show(t, state)
    count = loop.state_count
    outputs = replace(loop, first_step=len(taken)).run(taken[-1][0] + inputs[count:])
    for t, (_, y) in enumerate(taken):
        if t in loop.kept:
            for stack, leaf in zip(outputs[count:], y, strict=True):
                stack[loop.kept.before(t)] = leaf
    return outputs


@functools.cache
def keep_heap_between_steps() -> None:
    """Stop glibc from handing each step's freed graph back to the system, once for the process.

    The next step would fault it in again, and 256 × 256 then takes half as long again. Once glibc
    has seen a block this large freed, it keeps twice as much. The block is never touched.
    """
    with contextlib.suppress(MemoryError):
        np.empty(31 * 2**20, np.uint8)
