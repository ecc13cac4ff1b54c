"""Decides whether a call of a loop can be fused, by calling its step once or twice.

That happens on every call of the loop, so no change to the step can meet a stale kernel. If it
cannot be fused, those calls count as its first steps unless they left no mark.
"""

import contextlib
from collections import deque
from typing import NamedTuple

import torch

from revstep import _arguments
from revstep._backends import Backend, BackendUnavailableError
from revstep._call import Call
from revstep._stepper import Leaves
from revstep._tensors import version
from revstep.compiler.fused import Fused
from revstep.compiler.instructions import NotFusedError, Trace
from revstep.compiler.ledger import OffScript, Script
from revstep.compiler.trace import Recorder
from revstep.compiler.unwrapping import UnwrappingRecorder
from revstep.general import ambient
from revstep.general.python_state import Snapshot
from revstep.general.spy import under
from revstep.tape import host
from revstep.transforms import wrappers


class _Known(NamedTuple):
    """A step that has been seen to repeat itself. Another just like it needs no second call."""

    behaviour: object
    setting: object  # all that it could read, if it is wholly fused: then it can be rehearsed
    script: Script


_known: deque[_Known] = deque(maxlen=16)


class _Take(NamedTuple):
    recorder: Recorder
    trace: Trace
    world: Snapshot  # after the call
    changed: bool  # the world
    state: Leaves

    @property
    def behaviour(self) -> object:
        return self.recorder.ledger.hoisted, self.recorder.ledger.scalars, self.trace

    def outside(self) -> list[torch.Tensor | None]:
        return [seen.tensor() for seen in self.recorder.sightings]

    def accounted_for(self) -> bool:
        return not self.changed and all(id(t) in self.world.reached for t in self.outside())


class Attempt:
    """Fuses one call, or else keeps in `taken` the steps that cannot be taken again."""

    def __init__(
        self, call: Call, state: Leaves, xs: Leaves, args: Leaves, strong_zero: bool
    ) -> None:
        self.taken: list[tuple[Leaves, Leaves]] = []  # each one's next state and y
        self.disturbed = False  # it has left a mark under a transform, where no step is kept
        self._call, self._state, self._xs = call, state, xs
        self._strong_zero, self._devices = strong_zero, {t.device for t in state + xs + args}

    def load(self, backend: Backend) -> Fused | None:
        if backend == "torch":
            return None
        randomness = ambient.Randomness(self._devices)
        before = randomness.get()
        try:
            self._check_inputs()
            world = self._snapshot()
            modes = (ambient.autocast({d.type for d in self._devices}), torch.get_default_dtype())
            setting = (world.outline, modes, self._strong_zero)
            rehearsed = self._rehearse(setting, world)
            take = rehearsed or self._take(0, self._state, world)
            if not all(map(torch.equal, before, randomness.get())) or take.recorder.generators:
                raise NotFusedError("it draws random numbers")
            if not rehearsed:
                self._require_repeatable(take)
            fused = Fused(self._call, self._state, self._xs, take.recorder, take.trace, backend)
        except (NotFusedError, BackendUnavailableError) as error:
            if not self.taken:
                randomness.set(before)
            raise BackendUnavailableError(str(error)) from None
        if not rehearsed:
            script = Script(take.trace.instructions, take.recorder.ledger.layouts)
            simple = take.accounted_for() and fused.whole is not None
            _known.appendleft(_Known(take.behaviour, setting if simple else None, script))
        self.taken.clear()
        return fused

    def _check_inputs(self) -> None:
        if not any(leaf.dtype in _arguments.FLOATS and leaf.numel() for leaf in self._state):
            raise NotFusedError("the state has no float32 or float64 values")

    def _snapshot(self) -> Snapshot:
        return Snapshot((self._call.step, *self._call.args))

    def _rehearse(self, setting: object, world: Snapshot) -> _Take | None:
        """A step that finds all as it was, when it left no mark, can be called on blanks."""
        for known in [known for known in _known.copy() if known.setting == setting]:
            with contextlib.suppress(OffScript, Exception):  # a real call will show what is wrong
                take = self._take(0, self._state, world, known.script)
                if take.accounted_for() and take.behaviour == known.behaviour:
                    return take
        return None

    def _require_repeatable(self, take: _Take) -> None:
        call = self._call
        if take.world.opaque is not None:
            raise NotFusedError(
                f"it can reach {take.world.opaque}, and may behave differently later"
            )
        if take.accounted_for() and any(k.behaviour == take.behaviour for k in _known.copy()):
            return
        if take.changed and call.steps == 1:
            raise NotFusedError("it changes Python state")
        again = self._take(min(1, call.steps - 1), take.state, take.world)
        if again.changed or again.behaviour != take.behaviour:
            raise NotFusedError(
                f"its Python behaviour changes from one call to the next{_at(call)}"
            )
        if any(
            a is None or a is not b for a, b in zip(take.outside(), again.outside(), strict=False)
        ):
            raise NotFusedError(f"it uses a tensor made outside PyTorch's own calls{_at(call)}")
        host.trim_heap()  # of two steps' autograd graphs

    def _take(self, t: int, state: Leaves, world: Snapshot, script: Script | None = None) -> _Take:
        wrapped, xs = wrappers.in_func(), self._xs
        if wrapped:
            state, xs = tuple(map(wrappers.sample, state)), tuple(map(wrappers.sample, xs))
        with wrappers.lowered():
            # Each leaf is its own tensor, even if the caller passed one twice or also captured it.
            own = tuple(leaf.contiguous().view_as(leaf) for leaf in state)
            x = tuple(leaf[t].contiguous() for leaf in xs)
        like = max((s for s in own if s.dtype in _arguments.FLOATS), key=torch.numel)
        versions, kind = list(map(version, own + x)), UnwrappingRecorder if wrapped else Recorder
        recorder = kind(own, x, like, self._strong_zero, script)
        try:
            with under(recorder):
                after, y = self._call(t, own, x, self._call.args, keep=True)
        except (OffScript, Exception) as error:
            if not wrapped:
                raise
            raise NotFusedError(f"{recorder.failure or error}") from None
        now = self._snapshot()
        changed = versions != list(map(version, own + x)) or now != world
        changed |= any(seen.changed() is not None for seen in recorder.sightings)
        changed |= bool(recorder.effect)
        if wrappers.active():
            self.disturbed |= changed and not script
        elif t == len(self.taken) and not script:
            # Under inference_mode a change leaves no version.
            unsure = recorder.generators or now.opaque or torch.is_inference_mode_enabled()
            self.taken += [(after, y)] * bool(changed or unsure or self.taken)
        state = after if self.taken else tuple(leaf.detach() for leaf in after)  # frees the graph
        return _Take(recorder, recorder.finish(after + y), now, now != world, state)


def _at(call: Call) -> str:
    code = getattr(call.step, "__code__", None)
    return f" (the step at {code.co_filename}:{code.co_firstlineno})" if code else ""
