"""Decides whether a call of a loop can be fused, by tracing its step.

That happens on every call of the loop, so no change to the step can meet a stale kernel. A new step
is traced twice, to see that it repeats itself. A known one is checked against its cached trace, on
placeholders. If the step has side effects, the traced calls count as the loop's first steps.
"""

import contextlib
from collections import deque
from typing import NamedTuple

import torch

from revstep.compiler.executor.fused import Fused
from revstep.compiler.frontend import limits, overrides
from revstep.compiler.frontend.instructions import Trace
from revstep.compiler.frontend.ledger import OffScript, Script
from revstep.compiler.frontend.trace import Recorder
from revstep.compiler.frontend.unwrapping import UnwrappingRecorder
from revstep.core import checks, functorch, host_memory, torch_private
from revstep.core.backends import Backend
from revstep.core.errors import BackendUnavailableError, Unsupported
from revstep.core.specs import Leaves
from revstep.core.tensors import version
from revstep.eager.observer import under
from revstep.eager.python_state import Interrupted, Snapshot
from revstep.runtime import context, rng
from revstep.runtime.call import Call

_STATE_CURE = "carry what changes in the state, or compute it before the loop and pass it as xs"


class _CacheEntry(NamedTuple):
    """A step that has been seen to repeat itself. Another just like it needs no second call."""

    behaviour: object
    guards: object  # all that it could read, if it is wholly fused: then placeholders will do
    script: Script


_cache: deque[_CacheEntry] = deque(maxlen=16)


class _TraceResult(NamedTuple):
    recorder: Recorder
    trace: Trace
    snapshot: Snapshot  # from before the call
    changed: str | None  # the Python state that it changed
    contiguous: bool  # its inputs were
    stays_contiguous: bool  # the next state is

    @property
    def behaviour(self) -> object:
        return self.recorder.ledger.hoisted, self.recorder.ledger.scalars, self.trace

    def outside(self) -> list[torch.Tensor | None]:
        return [seen.tensor() for seen in self.recorder.captured_versions]

    def accounted_for(self) -> bool:
        """Whether it changed nothing, and used only tensors that were there before."""
        return not self.changed and all(id(t) in self.snapshot.reached for t in self.outside())


class Attempt:
    """Fuses one call, or else keeps in `taken` the steps that cannot be taken again."""

    def __init__(
        self, call: Call, state: Leaves, xs: Leaves, args: Leaves, strong_zero: bool
    ) -> None:
        self.taken: list[tuple[Leaves, Leaves]] = []  # each one's next state and y
        self.disturbed: str | None = None  # what it changed under a transform, which keeps no step
        self._filled_cache = False  # under a transform
        self._call, self._state, self._xs = call, state, xs
        self._strong_zero, self._devices = strong_zero, {t.device for t in state + xs + args}

    def load(self, backend: Backend) -> Fused | None:
        if backend == "torch":
            return None
        generators = rng.Generators(self._devices)
        before = generators.get_states()
        try:
            self._check_inputs()
            snapshot = self._snapshot()
            guards = self._guards(snapshot)
            verified = self._verify_cached(guards, snapshot)
            result = verified or self._trace(0, self._state, snapshot)
            if generators.drew_since(before) or result.recorder.generators:
                raise Unsupported("it draws random numbers")
            if not verified:
                result = self._repeated(result)
            self._check_layouts(result)
            fused = Fused(self._call, self._state, self._xs, result.recorder, result.trace, backend)
        except (Unsupported, BackendUnavailableError) as error:
            if self._filled_cache and not self.disturbed:
                with contextlib.suppress(Unsupported):  # to see if it changes what it cached
                    self._trace(0, self._state, self._snapshot())
            if not self.taken:
                generators.set_states(before)
            raise BackendUnavailableError(str(error)) from None
        if not verified:
            ledger = result.recorder.ledger
            script = Script(result.trace.instructions, ledger.layouts, ledger.reads)
            simple = result.accounted_for() and not self.taken and fused.whole is not None
            _cache.appendleft(_CacheEntry(result.behaviour, guards if simple else None, script))
        self.taken.clear()
        return fused

    def _check_inputs(self) -> None:
        if not any(leaf.dtype in checks.FLOATS and leaf.numel() for leaf in self._state):
            raise Unsupported("the state has no float32 or float64 values")
        limits.check_leaves(len(self._state) + len(self._xs))
        for cls in map(type, self._state + self._xs):
            if overrides.overrides_calls(cls):
                raise Unsupported(
                    f"the state or xs holds a {cls.__name__}, whose __torch_function__ kernels "
                    "would bypass; pass plain tensors"
                )

    def _check_layouts(self, result: _TraceResult) -> None:
        """A trace is of contiguous inputs. It holds for others unless it depends on an alias."""
        call = result.recorder.layout_dependence()
        if call is None:
            return
        contiguous = self._is_contiguous(self._state, 0)
        if not contiguous or not (result.stays_contiguous or self._call.steps == 1):
            raise Unsupported(
                f"it writes in place after {call}, which copies or not by the layout, and the "
                "state or xs is not contiguous at every step; write into a clone()"
            )

    def _is_contiguous(self, state: Leaves, t: int) -> bool:
        if torch_private.in_transform():
            state = tuple(map(functorch.example_value, state))
            return all(leaf.is_contiguous() for leaf in state) and all(
                functorch.example_value(leaf[t]).is_contiguous() for leaf in self._xs
            )
        return all(leaf.is_contiguous() for leaf in (*state, *(x[t] for x in self._xs)))

    def _snapshot(self) -> Snapshot:
        return Snapshot.of((self._call.step, *self._call.args))

    def _guards(self, snapshot: Snapshot) -> object:
        """What must be as it was for a step to do as it did."""
        autocast = context.current_autocast({device.type for device in self._devices})
        modes = (autocast, torch.get_default_dtype(), torch.is_grad_enabled())
        classes = list(map(type, self._state + self._xs))
        return snapshot.outline.copy(), modes, classes, self._strong_zero

    def _verify_cached(self, guards: object, snapshot: Snapshot) -> _TraceResult | None:
        """A step whose guards hold had no side effects, so it is safe to call on placeholders."""
        if snapshot.opaque or overrides.foreign_modes():
            return None
        for entry in [entry for entry in _cache.copy() if entry.guards == guards]:
            # A real call will show what is wrong.
            with contextlib.suppress(OffScript, Interrupted, Exception):
                result = self._trace(0, self._state, snapshot, entry.script)
                if result.accounted_for() and result.behaviour == entry.behaviour:
                    return result
        return None

    def _repeated(self, first: _TraceResult) -> _TraceResult:
        """The trace to compile, once later steps are known to do as the first did."""
        call = self._call
        if first.changed and call.steps == 1:  # there is no second call to make
            reached = self._snapshot().reached
            settled = first.contiguous and all(id(t) in reached for t in first.outside())
            if settled and first.snapshot.change(caches=False) is None:
                return first
            raise Unsupported(f"it changes `{first.changed}`{_at(call)}; {_STATE_CURE}")
        if first.accounted_for():
            first = self._on_contiguous(first, 0)
            if any(entry.behaviour == first.behaviour for entry in _cache.copy()):
                return first
        # A first call may fill a cache. If the second changes nothing, no later one can.
        t = min(1, call.steps - 1)
        state = self.taken[-1][0] if self.taken else self._state
        snapshot = self._snapshot() if first.changed else first.snapshot
        again = self._trace(t, state, snapshot)
        if again.changed:
            raise Unsupported(
                f"`{again.changed}` changes from one call to the next{_at(call)}; {_STATE_CURE}"
            )
        if first.contiguous:
            again = self._on_contiguous(again, t)
        if again.behaviour != first.behaviour:
            raise Unsupported(
                f"its Python behaviour changes from one call to the next{_at(call)}; {_STATE_CURE}"
            )
        if any(
            a is None or a is not b for a, b in zip(first.outside(), again.outside(), strict=False)
        ):
            raise Unsupported(f"it uses a tensor made outside PyTorch's own calls{_at(call)}")
        host_memory.trim_heap()  # of two steps' autograd graphs
        return first if first.contiguous else self._on_contiguous(again, t)

    def _on_contiguous(self, result: _TraceResult, t: int) -> _TraceResult:
        """Trace again, if need be, a step that is known to have no side effects."""
        if result.contiguous:
            return result
        return self._trace(t, self._state, result.snapshot, extra=True)

    def _trace(
        self,
        t: int,
        state: Leaves,
        snapshot: Snapshot,
        script: Script | None = None,
        extra: bool = False,
    ) -> _TraceResult:
        """A call that may have to count as step t sees the caller's own layouts. An `extra` one,
        like one on placeholders or under a transform, is discarded, and sees contiguous inputs."""
        call, wrapped, xs = self._call, torch_private.in_transform(), self._xs
        transformed = functorch.in_transform_or_forward_ad()
        discarded = extra or script is not None or transformed
        if snapshot.opaque:
            raise Unsupported(_uses_opaque(snapshot, call))
        if wrapped:
            state, xs = (
                tuple(map(functorch.example_value, state)),
                tuple(map(functorch.example_value, xs)),
            )
        with functorch.outside_transforms():
            x = tuple(leaf[t] for leaf in xs)
            if discarded:
                state, x = (tuple(leaf.contiguous() for leaf in part) for part in (state, x))
            # Each leaf is its own tensor, even if the caller passed one twice or also captured it.
            own = tuple(leaf.view_as(leaf) for leaf in state)
        like = max((s for s in own if s.dtype in checks.FLOATS), key=torch.numel)
        versions, kind = list(map(version, own + x)), UnwrappingRecorder if wrapped else Recorder
        recorder = kind(own, x, like, self._strong_zero, script)
        allowed = "known" if script else "readable" if transformed else "anything"
        altering: list[str] = []
        try:
            with (
                overrides.witnessed(altering),
                under(recorder),
                snapshot.watching(allowed),
            ):
                after, y = call(t, own, x, call.args, keep=True)
        except (OffScript, Interrupted, Exception) as error:
            if script or not (wrapped or isinstance(error, Interrupted)):
                raise
            self._note_disturbance(recorder, snapshot)
            if isinstance(error, Interrupted):
                raise Unsupported(_uses_opaque(snapshot, call)) from None
            raise Unsupported(f"{recorder.failure or error}") from None

        changed = snapshot.change()
        wrote_inputs = versions != list(map(version, own + x))
        if transformed and not script:
            self._note_disturbance(recorder, snapshot, wrote_inputs)
        elif not discarded and t == len(self.taken):
            effect = changed or wrote_inputs or recorder.changed_outside()
            # Under inference_mode a change leaves no version.
            unsure = recorder.generators or snapshot.opaque or torch.is_inference_mode_enabled()
            if effect or unsure or self.taken:
                self.taken.append((after, y))
        trace = recorder.finish(after + y)
        # A first call may fill a cache by any means. The second then has a snapshot of its own.
        fills_cache = changed and t == 0 and call.steps > 1 and not discarded
        if snapshot.opaque and not fills_cache:
            raise Unsupported(_uses_opaque(snapshot, call))
        if altering:
            raise Unsupported(
                f"the mode {altering[0]} alters or adds calls, which kernels would bypass; call "
                "the loop outside it"
            )
        _check_classes(own, after)
        contiguous = discarded or all(leaf.is_contiguous() for leaf in own + x)
        stays = all(leaf.is_contiguous() for leaf in after)
        return _TraceResult(recorder, trace, snapshot, changed, contiguous, stays)

    def _note_disturbance(
        self, recorder: Recorder, snapshot: Snapshot, wrote_inputs: bool = False
    ) -> None:
        if wrote_inputs or recorder.changed_outside():
            self.disturbed = "a tensor that is not its own"
        elif (changed := snapshot.change(caches=False)) is not None:
            self.disturbed = f"`{changed}`"
        elif snapshot.change() is not None:
            self._filled_cache = True


def _check_classes(state: Leaves, after: Leaves) -> None:
    """The next step would call other methods than the traced one did."""
    for old, new in zip(map(type, state), map(type, after), strict=True):
        if old is not new and any(map(overrides.overrides_methods, (old, new))):
            raise Unsupported(
                f"it turns a {old.__name__} of the state into a {new.__name__}, whose methods "
                "differ; return the class that it is given"
            )


def _uses_opaque(snapshot: Snapshot, call: Call) -> str:
    return (
        f"it uses {snapshot.opaque}, whose state cannot be inspected{_at(call)}; use that before "
        "the loop, and pass the values as arguments or xs"
    )


def _at(call: Call) -> str:
    code = getattr(call.step, "__code__", None)
    return f" (the step at {code.co_filename}:{code.co_firstlineno})" if code else ""
