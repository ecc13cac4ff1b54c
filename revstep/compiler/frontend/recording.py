"""Calls a loop's step under a tracer, and keeps account of what those calls leave behind.

The user must not be able to tell that the step was traced. A call with no side effects is simply
dropped. One that has some, or may have, counts as the loop's next step: if the step is then not
fused, the eager stepper goes on from there. Under a transform no call can count, so a side effect
is noted, and the loop is refused.
"""

import contextlib
import itertools
import operator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from revstep.compiler.frontend import interception, outer_modes, overrides
from revstep.compiler.frontend.call_log import CallLog
from revstep.compiler.frontend.instruction_list import CachedTrace, TraceMismatch
from revstep.compiler.frontend.instructions import Trace
from revstep.compiler.frontend.log_follower import Follower
from revstep.compiler.frontend.sites import CallSite
from revstep.compiler.frontend.tracer import Tracer
from revstep.compiler.frontend.unwrapping import UnwrappingTracer
from revstep.core import collector, functorch, stand_ins, torch_private
from revstep.core.errors import Unsupported
from revstep.core.overlap import overlap
from revstep.core.specs import Leaves
from revstep.core.tensors import version
from revstep.eager.observer import uncompiled
from revstep.eager.python_state.snapshot import Allowed, Interrupted, Snapshot
from revstep.runtime import rng, state_writes
from revstep.runtime.call import Call, CallInputs


class TakenStep(NamedTuple):
    """The results of a traced call that counts as one of the loop's steps."""

    state: Leaves
    y: Leaves


class Behaviour(NamedTuple):
    """All that a call of the step did. Two calls with equal behaviours compute one function."""

    digests: list[int]  # of its work on constants
    scalars: list[float]
    trace: Trace


class KnownTrace(NamedTuple):
    """What a recording says of any call that does the same. It has none of that call's tensors.

    Attributes:
        trace: With no bodies, as those depend on the values of parameters.
        generators: Those that the step draws from.
        has_bodies: Whether it applies a custom Function or calls a script.
        has_inner_calls: Whether it calls a loop or a solve, whose bodies are still in line.
        written: For each leaf of the state, whether the step writes it in place.

    The rest are as in a `TraceResult`.
    """

    trace: Trace
    scalars: list[float]
    objects: list[object]
    sites: list[CallSite | None]
    given_scalars: list[object]
    generators: tuple[torch.Generator, ...]
    has_checks: bool
    has_bodies: bool
    has_inner_calls: bool
    written: list[bool]


@dataclass(slots=True)
class Recording:
    """One call of the step that gave a trace.

    Attributes:
        tracer: That recorded it, and has its inputs.
        behaviour: With the trace.
        snapshot: Of the Python state before the call.
        changed: The name of some Python state that the call changed.
        contiguous: Whether the state and x that it was given were.
        stays_contiguous: Whether the next state is.
        written: For each leaf of the state, whether it wrote that in place.
        log: Of its calls, if one was asked for and could be written.
    """

    tracer: Tracer
    behaviour: Behaviour
    snapshot: Snapshot
    changed: str | None
    contiguous: bool
    stays_contiguous: bool
    written: list[bool]
    log: CallLog | None

    def known(self) -> KnownTrace:
        """The part of it that later calls can share."""
        builder = self.tracer.builder
        return KnownTrace(
            trace=self.behaviour.trace,
            scalars=self.behaviour.scalars,
            objects=builder.objects,
            sites=builder.code.sites,
            given_scalars=builder.scalars,
            generators=tuple(self.tracer.draws.streams),
            has_checks=bool(self.tracer.assertions.conditions),
            has_bodies=builder.has_bodies,
            has_inner_calls=self.tracer.bodies.is_used,
            written=self.written,
        )

    def captured(self) -> list[Tensor | None]:
        """The tensors that the call used and did not make. None for any that has since died."""
        tracer = self.tracer
        used = enumerate(tracer.captured_versions)
        return [seen.tensor() for place, seen in used if place not in tracer.from_numpy]

    def is_accounted_for(self) -> bool:
        """Whether the call changed nothing, and used only tensors that were there before it."""
        return not self.changed and all(id(t) in self.snapshot.reached for t in self.captured())


class _TracedCall:
    """One call of the step under a tracer: its inputs, and then its results.

    The step is given `state`, whose leaves stand for those of `originals`.
    """

    def __init__(
        self,
        originals: Leaves,
        state: Leaves,
        x: Leaves,
        snapshot: Snapshot,
        tracer: Tracer,
        *,
        contiguous: bool,
    ) -> None:
        self.originals = originals
        self.state = state
        self.x = x
        self.snapshot = snapshot
        self.tracer = tracer
        self.contiguous = contiguous
        self.probes = outer_modes.Probes()
        self.results: TakenStep | None = None
        self.moved_generators: list[object] = []
        self._state_versions = list(map(version, state))
        self._x_versions = list(map(version, x))

    def written(self) -> list[bool]:
        """For each leaf of the state, whether it has been written, also by a call not recorded."""
        return list(map(operator.ne, map(version, self.state), self._state_versions))

    def changed_tensors(self) -> bool:
        """Whether it has written to x, or to any other tensor that is not its own."""
        return self._x_versions != list(map(version, self.x)) or self.tracer.changed_outside()


class Recorder:
    """Makes the traced calls for one call of a loop.

    With `all_sites` every instruction gets its line, at a small cost that only labels justify.

    Attributes:
        taken: The calls that count as the loop's first steps.
        side_effect: What the step changed under a transform, as a noun phrase.
        step_raised: Whether the exception in flight came from the step, and so is the user's.
        is_refused_for_certain: Whether a call met an obstacle before it had read any values.
        last_call: The tracer of the last call on real values, and the snapshot from before it.
        has_counted: Whether a step that is promised to be pure has counted or logged its calls.
            That is passed over, as it is how one finds out when a step is traced.
        has_changed_state: Whether such a step has changed anything else, as by filling a cache.
        accepted: The recording that stands for all steps, once there is one.
    """

    tracer_class: type[Tracer] = Tracer

    def __init__(
        self, call: Call, inputs: CallInputs, *, strong_zero: bool, all_sites: bool
    ) -> None:
        self.call = call
        self.state = inputs.state
        self.xs = inputs.xs
        self.strong_zero = strong_zero
        self.all_sites = all_sites
        self.devices = inputs.devices()
        self.taken: list[TakenStep] = []
        self.side_effect: str | None = None
        self.step_raised = False
        self.is_refused_for_certain = False
        self.last_call: tuple[Tracer, Snapshot] | None = None
        self.has_counted = False
        self.has_changed_state = False
        self.accepted: Recording | None = None
        self._filled_cache = False  # under a transform
        self._generators = rng.Generators(self.devices)
        self._rng_states = self._generators.get_states()  # after the calls that count

    def snapshot(self) -> Snapshot:
        """The Python state that the step can reach, as it is at this moment."""
        return Snapshot.of(self.call.snapshot_roots())

    @collector.paused()
    def record(self, t: int, state: Leaves, snapshot: Snapshot) -> Recording:
        """Trace step `t` on real values. It sees the caller's own layouts, as it may count."""
        if functorch.in_transform_or_forward_ad():
            return self._record_transformed(t, state, snapshot)
        traced = self._prepare(t, state, snapshot, contiguous=False)
        is_next = t == len(self.taken)
        try:
            self._run(traced, t, Allowed.ANYTHING)
        finally:
            rng_states = self._rng_states
            if is_next and traced.results is not None:
                self.taken.append(traced.results)  # until it is known to have changed nothing
                self._rng_states = self._generators.get_states()
        self.last_call = traced.tracer, snapshot
        self.is_refused_for_certain = traced.tracer.reads_before_refusal == 0
        changed = snapshot.change()
        if changed and self.call.promise is not None and not snapshot.only_counted():
            self.has_changed_state = True
        # A later call follows one that counts, so it counts too.
        if is_next and t == 0 and not changed and self._can_be_repeated(traced):
            self.taken.clear()
            self._rng_states = rng_states
        # A first call may fill a cache by any means. The second then has a snapshot of its own.
        fills_cache = changed is not None and t == 0 and self.call.steps > 1
        return self._finish(traced, changed, opaque_allowed=fills_cache)

    def record_contiguous(self, t: int, snapshot: Snapshot) -> Recording:
        """Trace on contiguous copies a step that is known to have no side effects."""
        traced = self._prepare(t, self.state, snapshot, contiguous=True)
        self._run(traced, t, Allowed.ANYTHING)
        return self._finish(traced, snapshot.change())

    def record_on_placeholders(
        self, cached: CachedTrace, snapshot: Snapshot, *, with_log: bool
    ) -> Recording | None:
        """Call the step without computing anything. None if it departs from `cached`."""
        try:
            traced = self._prepare(0, self.state, snapshot, contiguous=True, cached=cached)
        except TraceMismatch:  # the state or x has other shapes
            return None
        if with_log:
            traced.tracer.start_log(traced.x)
        try:
            self._run(traced, 0, Allowed.KNOWN)
            return self._finish(traced, snapshot.change())
        except (TraceMismatch, Interrupted, Unsupported):
            pass
        except Exception:
            if not self.step_raised:
                raise
        self.step_raised = False  # a call on real values will show if anything is wrong
        if traced.tracer.internal_error is not None:
            raise traced.tracer.internal_error
        return None

    def follow(
        self, follower: Follower, log: CallLog, args: list[object], snapshot: Snapshot
    ) -> bool:
        """Call the step on a log's placeholders, and say whether it did just what is in the log."""
        before = self._generators.get_states() if self.accepted else self._rng_states
        had_grad = torch.is_grad_enabled()
        try:
            with uncompiled, follower, snapshot.watching(Allowed.KNOWN):
                state, y = self.call(0, log.state, log.x, args, keep=True)
            has_followed = follower.has_followed(state + y)
        except (TraceMismatch, Interrupted, Exception):  # a real call will show what is wrong
            has_followed = False
        finally:
            if torch.is_grad_enabled() != had_grad:  # it was ended inside a no_grad block
                torch.set_grad_enabled(had_grad)
        if self._generators.drew_since(before):
            self._generators.set_states(before)
            return False
        return has_followed and not snapshot.opaque

    def check_filled_cache(self) -> None:
        """Under a transform, see if a step that has filled a cache changes what it put there."""
        if self._filled_cache and not self.side_effect:
            with contextlib.suppress(Unsupported):
                self._record_transformed(0, self.state, self.snapshot())

    def restore_rng_states(self) -> None:
        """Undo the draws of calls that do not count, for the loop to make them again."""
        self._generators.set_states(self._rng_states)

    def _record_transformed(self, t: int, state: Leaves, snapshot: Snapshot) -> Recording:
        """Under `torch.func` or forward mode, where a call cannot count."""
        traced = self._prepare(t, state, snapshot, contiguous=True)
        try:
            self._run(traced, t, Allowed.READABLE)
        except Interrupted:
            self._note_side_effects(traced)
            raise self.uses_opaque(snapshot) from None
        except (TraceMismatch, Exception) as error:
            ended_early = self.step_raised or isinstance(error, TraceMismatch)
            if not (ended_early and torch_private.in_transform()):
                raise
            # The step was given samples, so only a call on its own tensors can blame it.
            self.step_raised = False
            self._note_side_effects(traced)
            traced.tracer.raise_failure()
            raise Unsupported(
                f"under a transform, tracing it on plain tensors raised {type(error).__name__}: "
                f"{error}"
            ) from None
        self._note_side_effects(traced)
        return self._finish(traced, snapshot.change())

    def _prepare(
        self,
        t: int,
        state: Leaves,
        snapshot: Snapshot,
        *,
        contiguous: bool,
        cached: CachedTrace | None = None,
    ) -> _TracedCall:
        """Step t's inputs and tracer. With `contiguous` the inputs are made so."""
        if snapshot.opaque:
            raise self.uses_opaque(snapshot)
        originals = state
        xs = self.xs
        tracer_class = self.tracer_class
        if torch_private.in_transform():
            state = tuple(map(functorch.example_value, state))
            xs = tuple(map(functorch.example_value, xs))
            tracer_class = UnwrappingTracer
        with functorch.outside_transforms():
            x = tuple(leaf[t] for leaf in xs)
            if contiguous:
                state = tuple(leaf.contiguous() for leaf in state)
                x = tuple(leaf.contiguous() for leaf in x)
            # Each leaf is its own tensor, even if the caller passed one twice or also captured it.
            # A known step is stopped before any write that it did not make last time.
            state = tuple(
                state_writes.writable_copy(leaf)
                if cached is None or i in cached.written
                else leaf.view_as(leaf)
                for i, leaf in enumerate(state)
            )
        contiguous = contiguous or all(leaf.is_contiguous() for leaf in state + x)
        is_promised = self.call.promise is not None
        tracer = tracer_class(
            state,
            x,
            snapshot,
            strong_zero=self.strong_zero,
            cached=cached,
            all_sites=self.all_sites or is_promised,
        )
        tracer.may_count = t == len(self.taken)
        if is_promised:
            tracer.start_log(x)
        return _TracedCall(originals, state, x, snapshot, tracer, contiguous=contiguous)

    def _run(self, traced: _TracedCall, t: int, allowed: Allowed) -> None:
        before = self._generators.get_states()
        try:
            self._call_step(traced, t, allowed)
        finally:
            traced.moved_generators = self._generators.moved_since(before)
            self._rng_states = self._generators.adopt(traced.tracer.generators, self._rng_states)

    def _call_step(self, traced: _TracedCall, t: int, allowed: Allowed) -> None:
        with (
            # A step that is ended early cannot leave its own no_grad block.
            torch.set_grad_enabled(torch.is_grad_enabled()),
            traced.probes.installed(),
            uncompiled,
            interception.wrappers,
            traced.tracer,
            traced.snapshot.watching(allowed),
        ):
            try:
                state, y = self.call(t, traced.state, traced.x, self.call.args, keep=True)
            except Exception:
                self.step_raised = True
                raise
            traced.results = TakenStep(state, y)
        try:
            state_writes.refuse_shared(self.call.state.names, traced.originals, traced.written())
        except RuntimeError:
            self.step_raised = True
            raise

    def _can_be_repeated(self, traced: _TracedCall) -> bool:
        """Whether a call that changed no Python state is sure to have changed nothing else."""
        tracer = traced.tracer
        if tracer.internal_error is not None or traced.snapshot.opaque:
            return False  # it was not all seen
        if torch.is_inference_mode_enabled():
            return False  # a write leaves no version
        return not traced.changed_tensors()

    def _note_side_effects(self, traced: _TracedCall) -> None:
        """After a call under a transform."""
        if traced.changed_tensors():
            self.side_effect = "a tensor that is not its own"
        elif (changed := traced.snapshot.change(caches=False)) is not None:
            self.side_effect = f"`{changed}`"
        elif traced.snapshot.change() is not None:
            self._filled_cache = True

    def _finish(
        self, traced: _TracedCall, changed: str | None, *, opaque_allowed: bool = False
    ) -> Recording:
        """The recording of a call that has returned. Raises Unsupported if it gave no trace."""
        assert traced.results is not None
        state, y = traced.results
        trace = traced.tracer.finish(state + y)
        if traced.snapshot.opaque and not opaque_allowed:
            raise self.uses_opaque(traced.snapshot)
        with functorch.outside_transforms():
            traced.tracer.draws.check_complete(
                [*traced.moved_generators, *traced.tracer.generators]
            )
        traced.probes.check()
        _check_classes(traced.state, state)
        if any(written := traced.written()):
            self._check_writes(traced, written, state)
        if changed and self.call.promise is not None and traced.snapshot.only_counted():
            self.has_counted = True
            changed = None
        builder, writer = traced.tracer.builder, traced.tracer.writer
        return Recording(
            traced.tracer,
            Behaviour(builder.digests, builder.scalar_values(), trace),
            traced.snapshot,
            changed,
            traced.contiguous,
            stays_contiguous=all(leaf.is_contiguous() for leaf in state),
            written=written,
            log=writer.finish(state + y, traced.tracer.parameters()) if writer else None,
        )

    def _check_writes(self, traced: _TracedCall, written: list[bool], state: Leaves) -> None:
        """Refuse a step that writes its state, unless the trace has all that the writes do.

        `state` is the next one. Any of its leaves may come to be written, at some later step.
        """
        names = self.call.state.names
        recorded = traced.tracer.written_leaves()
        for i in itertools.compress(range(len(written)), written):
            if i not in recorded:
                raise Unsupported(
                    f"it writes {names[i]} outside PyTorch's own calls{locate(self.call)}",
                    "return the new value instead",
                )
        used = [seen.tensor() for seen in traced.tracer.captured_versions]
        for i, leaf in enumerate(state):
            others = (other for other in (*state[:i], *used) if other is not None)
            if _repeats_cells(leaf) or any(overlap(leaf, other) for other in others):
                raise Unsupported(
                    f"it writes its state in place, and returns a {names[i]} whose cells are "
                    f"shared{locate(self.call)}",
                    "return a clone() of it",
                )

    def uses_opaque(self, snapshot: Snapshot) -> Unsupported:
        """The refusal of a step for what `snapshot` could not read."""
        if str(snapshot.opaque).endswith("(a ScriptModule)"):
            return Unsupported(
                f"it calls a scripted module, whose work is hidden{locate(self.call)}",
                "call the module as it was before torch.jit was applied to it",
            )
        return Unsupported(
            f"it uses {snapshot.opaque}, whose state cannot be inspected{locate(self.call)}",
            "use that before the loop, and pass the values as arguments or xs",
        )


def locate(call: Call) -> str:
    """Where the step is defined, to end a reason with. Empty unless it is a function."""
    code = getattr(call.step, "__code__", None)
    return f" (the step at {code.co_filename}:{code.co_firstlineno})" if code else ""


def _repeats_cells(leaf: Tensor) -> bool:
    """Whether it is a view as `expand` makes."""
    return any(n > 1 and not stride for n, stride in zip(leaf.shape, leaf.stride(), strict=True))


def _check_classes(before: Leaves, after: Leaves) -> None:
    """Refuse a state whose next step would call other methods than the traced one did.

    A stand-in's class says nothing of the leaf that it stands for.
    """
    for leaf, result in zip(before, after, strict=True):
        if stand_ins.is_stand_in(leaf):
            continue
        old, new = type(leaf), type(result)
        if old is not new and any(map(overrides.overrides_methods, (old, new))):
            raise Unsupported(
                f"it turns a {old.__name__} of the state into a {new.__name__}, whose methods "
                "differ",
                "return the class that it is given",
            )
