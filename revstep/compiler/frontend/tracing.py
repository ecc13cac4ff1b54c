"""From a step to the one trace that stands for all its calls, or to the reason why none does.

A known step is verified against its cached trace, on placeholders. A new one is traced twice, to
see that it repeats itself. To look at the trace of any step:

    result = tracing.trace(step, state, *args, xs=xs)
    print(result.dump())
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor

from revstep.compiler.frontend import (
    diagnosis,
    folding,
    guards,
    labels,
    layouts,
    limits,
    overrides,
    printing,
)
from revstep.compiler.frontend.bodies import Inputs, with_bodies
from revstep.compiler.frontend.diagnosis import CARRY_HINT
from revstep.compiler.frontend.instructions import Trace
from revstep.compiler.frontend.recording import KnownTrace, Recorder, Recording, locate
from revstep.compiler.frontend.sites import CallSite
from revstep.compiler.ir.labels import Labels
from revstep.core import checks, functorch, host_memory
from revstep.core.errors import Unsupported
from revstep.core.specs import Leaves, Spec, Specs
from revstep.eager.python_state.snapshot import Snapshot
from revstep.runtime.call import Call
from revstep.runtime.kept import ALL


@dataclass(slots=True)
class TraceResult:
    """A trace, with the inputs and the source of this call of the loop.

    Attributes:
        trace: Of the step, on contiguous inputs.
        params: The values of its inputs of kind "param", by number.
        scalars: Those of kind "scalar".
        objects: Those of kind "object".
        strong_zero: Whether it was traced for `strong_zero`, which hoists less.
        call: The step and its arguments.
        sites: By instruction, the user's call that it comes from. None for the state and x. Unless
            `all_sites` was asked for, also for most calls of a known step that is wholly fused.
        given_scalars: The objects that the step's own `scalars` were converted from.
        cache_entry: For `guards.remember`, once the trace has compiled. None if it is cached.
        rng_states: The first states of the generators that the step draws from. They are the last
            leaves of the trace's state.
        has_checks: Whether the leaf before those says if the step's checks have all passed.
    """

    trace: Trace
    params: list[Tensor]
    scalars: list[float]
    objects: list[object]
    strong_zero: bool
    call: Call
    sites: list[CallSite | None]
    given_scalars: list[object]
    cache_entry: guards.Candidate | None
    rng_states: dict[Generator, Tensor]
    has_checks: bool

    def with_checks(self, state: Leaves) -> Leaves:
        """The step's own first state, and then the leaf for its checks if it has any."""
        if not self.has_checks:
            return state
        return (*state, torch.ones((), dtype=torch.bool, device=self.trace.device))

    def state_specs(self) -> Specs:
        """Those of the leaves that `with_checks` gives."""
        return self.call.state.specs + tuple(map(Spec.of, self.with_checks(())))

    def labels(self) -> Labels:
        """The user's names and lines. They are worked out here, so only `explain` pays for them."""
        return labels.find(self.call, self.trace, self.sites, self.params, self.given_scalars)

    def dump(self) -> str:
        """The trace as text, with the user's names and lines."""
        return printing.dump(self.trace, self.labels())


def trace(
    step: Callable[..., Any], state: object, *args: object, xs: object = None, scan: bool = False
) -> TraceResult:
    """Trace a step as `loop` would, or as `scan` would if there are `xs` or `scan` is set.

    This is for tests and documents. It raises Unsupported if there is no trace.
    """
    call = Call(step, scanning=scan or xs is not None, kept=ALL)
    inputs = call.bind(state, xs, args, 2 if xs is None else None)
    return trace_step(Recorder(call, inputs, strong_zero=False, all_sites=True))


def trace_step(recorder: Recorder, *, may_recall: bool = False) -> TraceResult:
    """The trace that stands for every step of a loop. Raises Unsupported if there is none.

    With `may_recall`, a step that is sure to be refused as it was before is not called.
    """
    _check_inputs(recorder.state, recorder.xs)
    snapshot = recorder.snapshot()
    key = guards.guard_key(recorder, snapshot)
    if may_recall and (refusal := guards.recall_refusal(recorder, key, snapshot)):
        raise refusal
    try:
        return _trace(recorder, key, snapshot)
    except Unsupported as first:
        refusal = diagnosis.completed(first, recorder)
        guards.remember_refusal(recorder, key, snapshot, refusal)
        raise refusal.copy() from None


def from_known(
    known: KnownTrace,
    call: Call,
    params: list[Tensor],
    floats: Mapping[int, float],
    *,
    strong_zero: bool,
) -> TraceResult:
    """The result for a call with these parameters, and with the generators as they are now.

    `floats` has new values for some of the step's own scalars, by id.
    """
    trace, sites, scalars, objects = known.trace, known.sites, known.scalars, known.objects
    if known.has_inner_calls:
        trace, numbers = folding.fold(trace)
        sites = [sites[number] for number in numbers]
    if floats:
        pairs = zip(known.given_scalars, scalars, strict=True)
        scalars = [floats.get(id(given), value) for given, value in pairs]
    if known.has_bodies:
        params, scalars, objects = inputs = Inputs([*params], [*scalars], [*objects])
        trace = with_bodies(trace, inputs)
    rng_states = {}
    if known.generators:
        with functorch.outside_transforms():
            rng_states = {generator: generator.get_state() for generator in known.generators}
    return TraceResult(
        trace=trace,
        params=params,
        scalars=scalars,
        objects=objects,
        strong_zero=strong_zero,
        call=call,
        sites=sites,
        given_scalars=known.given_scalars,
        cache_entry=None,
        rng_states=rng_states,
        has_checks=known.has_checks,
    )


def _trace(recorder: Recorder, key: guards.GuardKey, snapshot: Snapshot) -> TraceResult:
    call, strong_zero = recorder.call, recorder.strong_zero
    if (followed := guards.follow(recorder, key, snapshot)) is not None:
        return from_known(followed[0], call, followed[1], {}, strong_zero=strong_zero)
    verified = guards.verify(recorder, key, snapshot)
    recording = verified or recorder.record(0, recorder.state, snapshot)
    streams = recording.tracer.draws.streams
    if streams and functorch.vmap_randomness_differs():
        raise Unsupported(
            "it draws random numbers under vmap",
            "pass randomness='same', or draw them before the loop and pass them as xs",
        )
    entry = None
    if verified is None:
        recording = _repeatable(recorder, recording)
        layouts.check(recorder, recording)
        builder = recording.tracer.builder
        pure = recording.is_accounted_for() and not recorder.taken and not recorder.has_counted
        written = recording.tracer.written_leaves()
        entry = guards.Candidate(
            recording.behaviour, key if pure else None, builder.strides, builder.reads, written
        )
    recorder.accepted = recording
    params = [*recording.tracer.parameters()]
    result = from_known(recording.known(), call, params, {}, strong_zero=strong_zero)
    result.cache_entry = entry
    result.rng_states = {generator: stream.before for generator, stream in streams.items()}
    return result


def _check_inputs(state: Leaves, xs: Leaves) -> None:
    if not any(leaf.dtype in checks.FLOATS_AND_COMPLEX and leaf.numel() for leaf in state):
        raise Unsupported("the state has no float32, float64 or complex values")
    limits.check_leaves(len(state) + len(xs))
    for cls in map(type, state + xs):
        if overrides.overrides_calls(cls):
            raise Unsupported(
                f"the state or xs holds a {cls.__name__}, whose __torch_function__ kernels "
                "would bypass",
                overrides.PLAIN_TENSORS_HINT,
            )


def _repeatable(recorder: Recorder, first: Recording) -> Recording:
    """The recording to compile, once later steps are known to do as the first did."""
    if first.changed and recorder.call.steps == 1:  # there is no second call to make
        _check_only_filled_caches(recorder, first)
        return first
    if recorder.has_counted and recorder.call.steps == 1:
        return _on_contiguous(recorder, first, 0)
    if first.is_accounted_for() and not first.tracer.draws.streams and not recorder.has_counted:
        first = _on_contiguous(recorder, first, 0)
        if guards.is_known(first.behaviour):
            return first

    # A first call may fill a cache. If the second changes nothing, no later one can.
    t = min(1, recorder.call.steps - 1)
    state = recorder.taken[-1].state if recorder.taken else recorder.state
    second = recorder.record(t, state, recorder.snapshot() if first.changed else first.snapshot)
    if second.changed:
        place = diagnosis.written_at(second.changed, second.snapshot) or locate(recorder.call)
        raise Unsupported(
            f"`{second.changed}` changes from one call to the next{place}", CARRY_HINT
        )
    second.tracer.draws.check_follows(first.tracer.draws)
    if first.contiguous:
        second = _on_contiguous(recorder, second, t)
    _check_alike(recorder.call, first, second)
    host_memory.trim_heap()  # of two steps' autograd graphs
    return first if first.contiguous else _on_contiguous(recorder, second, t)


def _check_only_filled_caches(recorder: Recorder, only: Recording) -> None:
    """A loop's only step may import a module or fill a `functools` cache, and nothing more."""
    reached = recorder.snapshot().reached
    captures_persist = all(id(tensor) in reached for tensor in only.captured())
    if only.tracer.draws.streams:
        raise Unsupported(f"it draws, and changes `{only.changed}`{locate(recorder.call)}")
    if not only.contiguous or not captures_persist or only.snapshot.change(caches=False):
        raise Unsupported(f"it changes `{only.changed}`{locate(recorder.call)}", CARRY_HINT)


def _check_alike(call: Call, first: Recording, second: Recording) -> None:
    """Refuse a step whose two calls did other things, or did them to other tensors."""
    same_objects = second.tracer.functions.given == first.tracer.functions.given
    if second.behaviour != first.behaviour or not same_objects:
        raise Unsupported(
            f"its Python behaviour changes from one call to the next{locate(call)}", CARRY_HINT
        )
    for a, b in zip(first.captured(), second.captured(), strict=False):
        if a is None or a is not b:
            raise Unsupported(
                "it uses a tensor made outside PyTorch's own calls, as by a scripted module"
                f"{locate(call)}",
                "make that tensor before the loop, or compute it with plain PyTorch",
            )


def _on_contiguous(recorder: Recorder, recording: Recording, t: int) -> Recording:
    """`recording`, or if its inputs were not contiguous, one of step `t` whose inputs are."""
    return recording if recording.contiguous else recorder.record_contiguous(t, recording.snapshot)
