"""Applies a `Monitor` to one call, whichever executor runs it."""

import bisect
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from revstep.core import checks, devices, functorch, torch_private, tracing
from revstep.core.specs import Cotangents, Leaves, Spec, Specs
from revstep.core.tensors import version
from revstep.eager import graph
from revstep.monitor.diagnosis import Diagnosis, Run
from revstep.monitor.finite import are_finite, first_bad, is_finite
from revstep.monitor.options import Monitor
from revstep.monitor.search import NotFinite
from revstep.runtime import rng
from revstep.runtime.call import Call, CallInputs, is_inside_step
from revstep.runtime.ending import StepLimitError
from revstep.runtime.loop import UNWATCHED, Loop, Watcher
from revstep.runtime.watch import Probe, Progress, ReversePass, Watch

# Between two checks of the state, the steps compute about so many values, within these counts. A
# check reads the state once, and makes the host wait for a GPU.
_CPU_VALUES_PER_CHECK = 2**24
_GPU_VALUES_PER_CHECK = 2**30
_FEWEST_STEPS_PER_CHECK = 64
_MOST_STEPS_PER_CHECK = 4096


def detects_anomalies() -> bool:
    """Whether `torch.autograd.detect_anomaly` asks for NaNs to be found."""
    return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()


def watcher_for(monitor: Monitor | None, call: Call, inputs: CallInputs) -> Watcher:
    """That of a call. Raises if the user gave a monitor where none can work."""
    if monitor is None and (not detects_anomalies() or is_inside_step()):  # the outer loop checks
        return UNWATCHED
    if (obstacle := _obstacle(call)) is None:
        if not call.steps:
            check_without_steps(monitor, call, inputs)
        return MonitorWatcher(monitor or Monitor(), call, inputs)
    if monitor is None:
        return UNWATCHED
    raise NotImplementedError(
        f"a monitor cannot see a loop {obstacle}; leave it out there, and look at one plain call"
    )


def check_without_steps(monitor: Monitor | None, call: Call, inputs: CallInputs) -> None:
    """Raise if values are checked, and the state of a loop that takes no step is not finite."""
    if monitor is None or not monitor.finite or _obstacle(call) is not None:
        return
    if found := first_bad(call.state.names, _plain(inputs.state)):
        raise FloatingPointError(f"the loop took no step, and was given {found[1]}")


def _obstacle(call: Call) -> str | None:
    if tracing.is_recording():
        return "that a tracer is recording"
    if devices.is_capturing(call.device):
        return "in a CUDA graph"
    if functorch.in_vmap():
        return "under vmap"
    return "in forward mode" if torch_private.in_dual_level() else None


class MonitorWatcher(Watcher):
    """Calls back, and checks values. If a call starts again, it goes on from where it had got."""

    def __init__(self, monitor: Monitor, call: Call, inputs: CallInputs) -> None:
        self._monitor = monitor
        self._call = call
        self._generators = rng.default_generators(call.device)
        self._first_number = torch_private.next_sequence_nr()
        self._latest = 0  # the time that `forward` has last seen
        self._is_recomputed = torch_private.in_backward()  # as by torch.utils.checkpoint
        self._differentiated: tuple[bool, ...] = ()  # which leaves of the last state are
        self._diagnosis = None
        # Anomaly mode is not to refuse a state that is infinite on purpose.
        if monitor.finite or (detects_anomalies() and are_finite(_plain(inputs.state))):
            self._diagnosis = Diagnosis(call, inputs)

    def run(
        self,
        loop: Loop,
        inputs: Leaves,
        run: Callable[[Loop, Leaves], Leaves],
        shown: Callable[[Cotangents], Cotangents] = lambda leaves: leaves,
    ) -> Leaves:
        """Raises FloatingPointError if values are checked, and an output is not finite."""
        plain = _plain(inputs)
        this = Run(functools.partial(_replay, loop, plain), shown)
        reverse = functools.partial(self._reverse, this, plain[loop.state_count :])
        watch = Watch(
            self._forward_probe(this, plain),
            reverse,
            sees_cotangents=self._monitor.backward is not None,
            check_batch=_check_batch if self._monitor.finite else None,
        )
        try:
            outputs = run(replace(loop, watch=watch), inputs)
        except NotFinite as found:
            bad, ys = found.t, cast(Leaves, ())
        except StepLimitError:  # a NaN may be what has kept it going
            if not self._is_bad_at_limit(this, loop):
                raise
            bad, ys = loop.steps, ()
        else:
            self._differentiated = tuple(map(functorch.needs_grad, outputs[: loop.state_count]))
            if self._diagnosis is None:
                return outputs
            steps = loop.steps_taken()
            if are_finite(_plain(outputs)):
                if any(map(functorch.needs_grad, outputs)):
                    self._diagnosis.keep_variables()
                    self._check_hoisted(inputs, steps)
                return outputs
            ys = cast(Leaves, shown(_plain(outputs))[len(self._call.state.specs) :])
            bad = self._first_bad_y(ys, steps)
        assert self._diagnosis is not None
        with _without_anomaly_mode():
            raise FloatingPointError(self._diagnosis.of_forward(this, bad, ys))

    def _is_bad_at_limit(self, run: Run, loop: Loop) -> bool:
        """Whether values are checked, and an open loop's last permitted state is not finite."""
        if self._diagnosis is None or loop.ending is None:
            return False
        with _without_anomaly_mode():
            return not self._diagnosis.is_finite_after(run, loop.steps)

    def _forward_probe(self, run: Run, inputs: Leaves) -> Probe | None:
        callback = None if self._is_recomputed else self._monitor.forward
        if callback is None and self._diagnosis is None:
            return None
        period = _steps_per_check(self._call.state.specs)
        times = self._times()
        if callback is None:
            times = range(period, checks.MAX_STEPS + 1, period)
        period += -period % times.step

        def see(t: int, state: Cotangents) -> None:
            if callback is not None and t > self._latest:
                self._latest = t
                copies = _copies(run.shown(state), self._call.state.specs)
                self._call_back(callback, t, copies, inputs)
            if self._diagnosis is not None and t % period == 0 and not are_finite(state):
                raise NotFinite(t)

        return Probe(times, see)

    def _reverse(self, run: Run, params: Leaves, reverse: ReversePass) -> Cotangents:
        callback, specs = self._monitor.backward, self._call.state.specs
        latest = reverse.steps.stop + 1

        def see(progress: Progress, t: int, cotangent: Cotangents) -> None:
            nonlocal latest
            assert callback is not None
            if t < latest:  # unless the pass is being repeated
                latest = t
                flags = progress.differentiated_leaves(t) or self._differentiated
                copies = _copies(run.shown(cotangent), specs)
                self._call_back(callback, t, tuple(map(_cotangent, copies, specs, flags)), params)

        def make_probe(progress: Progress) -> Probe | None:
            return Probe(self._times(), functools.partial(see, progress)) if callback else None

        if self._diagnosis is None:
            return reverse.run(make_probe)
        with _without_anomaly_mode():
            gradients = reverse.run(make_probe)
            wanted = itertools.chain(reverse.needs_grad, itertools.repeat(True))  # and captures
            is_excused = not self._monitor.finite and not are_finite(reverse.cotangents)
            if is_excused or are_finite(itertools.compress(gradients, wanted)):
                return gradients
            raise FloatingPointError(self._diagnosis.of_reverse(run, reverse))

    def _call_back(
        self, callback: Callable[[int, Any], object], t: int, leaves: Cotangents, inputs: Leaves
    ) -> None:
        """It must not write the pass's `inputs`. What it draws is put back, as steps may draw."""
        if torch.is_grad_enabled():
            with torch.no_grad():
                self._call_back(callback, t, leaves, inputs)
            return
        versions = list(map(version, inputs))
        # This runs with cold caches, where the contexts of `rng.Generators` take 20 µs.
        rng_states = [generator.get_state() for generator in self._generators]
        try:
            callback(self._call.earlier_steps + t, self._call.monitored(t, leaves))
        finally:
            for generator, state in zip(self._generators, rng_states, strict=True):
                generator.set_state(state)
        if list(map(version, inputs)) != versions:
            raise RuntimeError(
                "an input of the loop was changed in place while it ran; a monitor's callbacks "
                "may change only the copies that they are given"
            )

    def _times(self) -> range:
        """Those of the callbacks, which count from the first step of the user's loop."""
        every = min(self._monitor.every, 2 * checks.MAX_STEPS)
        return range(every - self._call.earlier_steps % every, checks.MAX_STEPS + 1, every)

    def _first_bad_y(self, ys: Leaves, steps: int) -> int:
        """The count of steps after which a y was first not finite, or else `steps`."""
        entries = []
        for stack in ys:
            if not is_finite(stack):
                entries.append(int((~stack.isfinite()).nonzero()[0, 0]))
        if not entries:
            return steps
        return bisect.bisect_right(range(steps), min(entries), key=self._call.kept.before)

    def _check_hoisted(self, inputs: Leaves, steps: int) -> None:
        """Watch the derivatives of the step's work on parameters alone, which precedes the loop."""
        diagnosis = self._diagnosis
        assert diagnosis is not None
        if torch_private.in_transform():
            return

        def hook(gradients: Cotangents, cotangents: Cotangents) -> None:
            if not are_finite(gradients) and are_finite(cotangents):
                with _without_anomaly_mode():
                    raise FloatingPointError(diagnosis.of_hoisted(steps))

        for node in graph.step_graph(inputs, self._first_number, ()).nodes:
            node.register_hook(hook)


def _replay(loop: Loop, inputs: Leaves, probe: Probe) -> None:
    replace(loop.reopened(), watch=Watch(probe), progress=False).run(inputs)


def _check_batch(gradients: Cotangents) -> None:
    """Raise unless every member's gradients are finite."""
    chains = [list(functorch.wrapper_chain(leaf)) for leaf in gradients if leaf is not None]
    with functorch.outside_transforms():
        if not are_finite(chain[-1] for chain in chains):
            raise FloatingPointError(
                "the loop's gradient has a NaN or an infinity for some of a batch of cotangents, "
                "as jacrev has; take one gradient at a time to find the step"
            )


def _steps_per_check(specs: Specs) -> int:
    is_on_gpu = any(devices.is_asynchronous(spec.device) for spec in specs)
    values = _GPU_VALUES_PER_CHECK if is_on_gpu else _CPU_VALUES_PER_CHECK
    steps = values // max(1, sum(math.prod(spec.shape) for spec in specs))
    return min(max(steps, _FEWEST_STEPS_PER_CHECK), _MOST_STEPS_PER_CHECK)


def _plain(tensors: Leaves) -> Leaves:
    return tuple(map(functorch.example_value, tensors))


def _copies(leaves: Cotangents, specs: Specs) -> Cotangents:
    """Of the user's own leaves, in their own shapes."""
    copies: list[Tensor | None] = []
    for leaf, spec in zip(leaves, specs, strict=False):
        if leaf is not None and leaf.shape != spec.shape:  # as its source's, if it passes through
            leaf = leaf.view(spec.shape)
        copies.append(
            None if leaf is None else (leaf.detach() if leaf.requires_grad else leaf).clone()
        )
    return tuple(copies)


def _cotangent(leaf: Tensor | None, spec: Spec, is_differentiated: bool) -> Tensor | None:
    if not is_differentiated:
        return None
    return spec.stack(1)[0].zero_() if leaf is None else leaf


@contextlib.contextmanager
def _without_anomaly_mode() -> Iterator[None]:
    """Inside a replayed step, PyTorch's own check would raise first, and name no step."""
    if not torch.is_anomaly_enabled():
        yield
        return
    with torch.autograd.set_detect_anomaly(False):
        yield
