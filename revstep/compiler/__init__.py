"""The compiled stepper: trace a step, cut it into stages, differentiate, and emit C or Triton.

The step is traced by really calling it, on every call of `loop`, so no change to it can meet a
stale kernel. If it cannot be fused, those calls count as its first steps unless they left no mark.
"""

import functools
from collections import deque

import torch
from torch.autograd import forward_ad

from revstep import _arguments
from revstep._backends import Backend, BackendUnavailableError
from revstep._call import Call
from revstep._stepper import Leaves
from revstep.compiler.fused import Fused
from revstep.compiler.instructions import NotFusedError, Trace
from revstep.compiler.python_state import Snapshot
from revstep.compiler.trace import Recorder
from revstep.general.ambient import Randomness
from revstep.general.spy import under, version

__all__ = ["Attempt", "Fused"]

# Calls that have been seen to repeat themselves. Another just like one needs no second call.
_repeatable: deque[object] = deque(maxlen=16)


class Attempt:
    """Fuses one call, or else keeps in `taken` the steps that cannot be taken again."""

    def __init__(
        self, call: Call, state: Leaves, xs: Leaves, args: Leaves, strong_zero: bool
    ) -> None:
        self.taken: list[tuple[Leaves, Leaves]] = []  # each one's next state and y
        self._call, self._state, self._xs, self._args = call, state, xs, args
        self._strong_zero, self._marked = strong_zero, False

    def load(self, backend: Backend) -> Fused | None:
        if backend == "torch":
            return None
        randomness = Randomness(leaf.device for leaf in self._state + self._xs + self._args)
        before = randomness.get()
        try:
            self._check_inputs()
            recorder, trace = self._trace(randomness, before)
            fused = Fused(self._call, self._state, self._xs, recorder, trace, backend)
        except (NotFusedError, BackendUnavailableError) as error:
            if not self._marked:
                self.taken.clear()
                randomness.set(before)
            raise BackendUnavailableError(str(error)) from None
        self.taken.clear()
        return fused

    def _check_inputs(self) -> None:
        if not any(leaf.dtype in _arguments.FLOATS and leaf.numel() for leaf in self._state):
            raise NotFusedError("the state has no float32 or float64 values")
        if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            raise NotFusedError("it is called inside a transform or forward mode")

    def _trace(self, randomness: Randomness, before: Leaves) -> tuple[Recorder, Trace]:
        call, arguments = self._call, self._call.args
        snapshot = functools.partial(Snapshot, (call.step, *arguments))
        world = snapshot()
        recorder, trace, world, changed = self._record(0, self._state, arguments, world, snapshot)
        if not all(map(torch.equal, before, randomness.get())) or recorder.generators:
            raise NotFusedError("it draws random numbers")
        if world.opaque is not None:
            raise NotFusedError(f"it can reach {world.opaque}, and may behave differently later")
        outside = [seen.tensor() for seen in recorder.sightings]
        behaviour = (trace, recorder.scalars, recorder.hoisted)
        if (
            not changed
            and all(id(t) in world.reached for t in outside)
            and behaviour in _repeatable
        ):
            return recorder, trace
        if changed and call.steps == 1:
            raise NotFusedError("it changes Python state")
        last = min(1, call.steps - 1)
        again, repeat, _, changed = self._record(last, self.taken[0][0], arguments, world, snapshot)
        same = [seen.tensor() for seen in again.sightings]
        if changed or behaviour != (repeat, again.scalars, again.hoisted):
            self._marked = True
            raise NotFusedError(
                f"its Python behaviour changes from one call to the next{_at(call)}"
            )
        if any(a is None or a is not b for a, b in zip(outside, same, strict=False)):
            raise NotFusedError(f"it uses a tensor made outside PyTorch's own calls{_at(call)}")
        _repeatable.append(behaviour)
        return recorder, trace

    def _record(
        self,
        t: int,
        state: Leaves,
        arguments: list[object],
        world: Snapshot,
        snapshot: "functools.partial[Snapshot]",
    ) -> tuple[Recorder, Trace, Snapshot, bool]:
        """Take step t. Also returns the Python state after it, and whether that changed."""
        # Each leaf is its own tensor, even if the caller passed one twice or also captured it.
        own = tuple(leaf.contiguous().view_as(leaf) for leaf in state)
        x = tuple(leaf[t].contiguous() for leaf in self._xs)
        like = max((s for s in own if s.dtype in _arguments.FLOATS), key=lambda leaf: leaf.numel())
        versions, recorder = list(map(version, own + x)), Recorder(own, x, like, self._strong_zero)
        with under(recorder):
            after, y = self._call(t, own, x, arguments, keep=True)
        if len(self.taken) < self._call.steps:
            self.taken.append((after, y))
        now = snapshot()
        touched = any(seen.changed() is not None for seen in recorder.sightings)
        touched |= versions != list(map(version, own + x)) or bool(recorder.generators)
        self._marked |= touched or bool(recorder.effect) or now != world or now.opaque is not None
        self._marked |= torch.is_inference_mode_enabled()  # where changes leave no version
        return recorder, recorder.finish(after + y), now, now != world


def _at(call: Call) -> str:
    code = getattr(call.step, "__code__", None)
    return f" (the step at {code.co_filename}:{code.co_firstlineno})" if code else ""
