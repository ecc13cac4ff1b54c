"""Decides whether one call of a loop runs in kernels, or falls back to the eager stepper."""

from collections.abc import Sequence
from typing import NamedTuple

from revstep.compiler.executor import express
from revstep.compiler.executor.compiled_call import CompiledCall, compile_call
from revstep.compiler.frontend import guards, promised, tracing
from revstep.compiler.frontend.recording import Recorder, Recording, TakenStep
from revstep.core import backends, errors
from revstep.core.backends import Backend
from revstep.core.errors import BackendUnavailableError, Unsupported
from revstep.core.specs import Leaves
from revstep.eager.python_state.snapshot import Snapshot
from revstep.runtime.call import Call, CallInputs
from revstep.runtime.compile_error import NOT_BUGS


class Compilation(NamedTuple):
    """What `try_compile` came to: kernels, or else what the eager stepper needs to know.

    Attributes:
        fused: The compiled call, or None.
        reason: Why there is none, as a clause.
        taken: The loop's first steps, which tracing took and which cannot be taken again.
        side_effect: What tracing saw the step change under a transform, where no step can be kept.
        reuse: For a promised step, the trace that has served again.
    """

    fused: CompiledCall | None
    reason: str | None = None
    taken: Sequence[TakenStep] = ()
    side_effect: str | None = None
    reuse: promised.Reuse | None = None


class _OpenRecorder(Recorder):
    """For an open loop. If a traced call counts as its last step, no other may follow."""

    def record(self, t: int, state: Leaves, snapshot: Snapshot) -> Recording:
        try:
            return super().record(t, state, snapshot)
        finally:
            if self.taken and not self.taken[-1].y[0]:
                self.call.steps = len(self.taken)


def try_compile(
    call: Call,
    inputs: CallInputs,
    backend: Backend,
    *,
    strong_zero: bool = False,
    explaining: bool = False,
    may_transpose: bool = True,
) -> Compilation:
    """Trace and compile the step of a loop, if that can be done.

    If it cannot, "auto" says why in one warning. A named back end raises BackendUnavailableError
    instead, and so does `strong_zero`, which only kernels implement. When `explaining` there is no
    such warning, and the trace has a line for each of its instructions. Unless it
    `may_transpose`, the loop takes and gives its leaves in the caller's own layout.
    """
    backends.check_name(backend)
    if not call.steps:
        backends.select(backend, call.device, lambda name: None)
        return Compilation(None, "there are no steps")
    if backend == "torch":
        if strong_zero:
            raise _strong_zero_error("backend='torch' fuses nothing")
        return Compilation(None, "backend='torch' was asked for")
    try:
        target = backends.resolve(backend, call.device)
    except BackendUnavailableError as error:
        _announce(str(error), backend, strong_zero=strong_zero, explaining=explaining)
        return Compilation(None, str(error))

    if call.promise is not None:
        if not explaining and (found := _recall(call, inputs, target, strong_zero=strong_zero)):
            return found
        promised.separate_floats(call)
    kind = Recorder if call.ending is None else _OpenRecorder
    recorder = kind(call, inputs, strong_zero=strong_zero, all_sites=explaining)
    may_recall = backend == "auto" and not strong_zero and not explaining
    try:
        outcome = _compile(recorder, target, may_transpose=may_transpose, may_recall=may_recall)
    except Exception as error:
        if recorder.step_raised or isinstance(error, NOT_BUGS):
            raise
        required = target if strong_zero else backend
        reason = errors.report_internal_error(error, "compiling the step", required)
        return _not_fused(recorder, reason)
    finally:
        # Older traces may have found a cache as it was for their own arguments.
        if call.promise is not None and (recorder.has_changed_state or recorder.side_effect):
            promised.forget(call.promise.owner)
            express.forget(call.promise.owner)
    if outcome.reason is not None:
        _announce(outcome.reason, backend, strong_zero=strong_zero, explaining=explaining)
    return outcome


def _recall(
    call: Call, inputs: CallInputs, target: Backend, *, strong_zero: bool
) -> Compilation | None:
    """A promised step's call, if one of its traces serves. If not, tracing it will say why."""
    found = promised.recall(call, inputs, strong_zero=strong_zero)
    if found is None:
        return None
    traced, reuse = found
    try:
        fused = compile_call(traced, inputs.state, inputs.xs, target, may_transpose=True)
    except (Unsupported, BackendUnavailableError):
        return None
    return Compilation(fused, reuse=reuse)


def _compile(
    recorder: Recorder, target: Backend, *, may_transpose: bool, may_recall: bool
) -> Compilation:
    """Trace, partition, generate and load. The step or the toolchain may not allow that."""
    try:
        traced = tracing.trace_step(recorder, may_recall=may_recall)
        fused = compile_call(
            traced, recorder.state, recorder.xs, target, may_transpose=may_transpose
        )
    except (Unsupported, BackendUnavailableError) as refusal:
        if recorder.step_raised:  # a loop inside the step has raised it
            raise
        recorder.check_filled_cache()
        return _not_fused(recorder, str(refusal))
    if traced.rng_states:
        recorder.restore_rng_states()
    if traced.cache_entry is not None:
        all_calls_fuse = fused.code.whole is not None or fused.code.fuses_but_for_solves
        guards.remember(traced.cache_entry, all_calls_fuse=all_calls_fuse)
    if recorder.call.promise is not None:
        promised.remember(recorder)
    return Compilation(fused)


def _not_fused(recorder: Recorder, reason: str) -> Compilation:
    """Hand the loop over to the eager stepper, as the traced calls have left it."""
    recorder.restore_rng_states()
    return Compilation(None, reason, recorder.taken, recorder.side_effect)


def _announce(reason: str, backend: Backend, *, strong_zero: bool, explaining: bool) -> None:
    """Say why there are no kernels: in an error if they are required, and else in a warning."""
    if strong_zero:
        raise _strong_zero_error(f"backend={backend!r} cannot run: {reason}") from None
    if backend != "auto" or not explaining:
        backends.fall_back(backend, reason)


def _strong_zero_error(cause: str) -> BackendUnavailableError:
    return BackendUnavailableError(
        f"strong_zero=True needs a fused step ({cause}); guard the singular operation's input "
        "instead, as in torch.where(u > 0, u, 1).sqrt()"
    )
