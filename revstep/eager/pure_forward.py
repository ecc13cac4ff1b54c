"""Takes the forward steps of a pure step, once all that it can capture is known.

Their graphs are not read. All that one could still tell is which results need a gradient, so where
every result that can have one is known to need it, no graph is built.

A pure step can be called again. So whole runs are taken on the guess that their steps draw nothing,
write nothing and keep their layouts and flags. If one does otherwise, they are taken one at a time.
"""

import contextlib
import itertools
import operator
from typing import NamedTuple

import torch
from torch import Tensor

from revstep.core import cache, torch_private
from revstep.core.specs import Leaves
from revstep.core.tensors import version
from revstep.eager.escapes import EscapeGuard
from revstep.eager.log import (
    ForwardLog,
    StepSummary,
    describe_capture,
    refuse_modification,
    strides_of,
)
from revstep.eager.results import Results
from revstep.runtime import rng, state_writes
from revstep.runtime.loop import Mask
from revstep.runtime.stepper import by_step

_REQUIRES_GRAD = operator.attrgetter("requires_grad")

# The keys of the steps that gave the same values with a graph and without. They hold lists, so they
# are searched.
_needing_no_graph: cache.Table[list[object]] = cache.Table(16)


class SharedInputs(NamedTuple):
    """What the steps are given besides their states. `arguments` hold the tensors `args`."""

    xs: Leaves
    xs_need_grad: Mask
    args: Leaves
    arguments: list[object]


class _Called(NamedTuple):
    state: Leaves  # the next one
    y: Leaves
    written: Mask
    has_graph: bool


class PureForward:
    """Goes on with a forward pass whose `log` has a `purity`. Gradients must be enabled."""

    def __init__(
        self, log: ForwardLog, inputs: SharedInputs, guard: EscapeGuard, results: Results
    ) -> None:
        self._log = log
        self._call = log.call
        self._inputs = inputs
        self._guard = guard
        self._results = results
        self._versions = list(map(version, inputs.xs + inputs.args))
        assert log.purity is not None
        self._purity = log.purity
        self._key: list[object] = [log.purity.key, log.autocast]
        self._needs_graph: bool | None = None  # to give its values; None until that is tried
        if log.purity.reads_grad_mode:
            self._needs_graph = True
        elif self._key in _needing_no_graph.values():
            self._needs_graph = False
        self._has_guessed_wrong = False

    def advance(self, state: Leaves, steps: range, record: Leaves) -> Leaves:
        """As `Stepper.advance`. An empty `record` stands for none."""
        slots = by_step(record, len(steps))
        done = 0
        while done < len(steps):
            if count := self._run_length(steps[done:]):
                last = self._try_run(state, steps[done : done + count], slots[done : done + count])
                if last is not None:
                    state = last
                    done += count
                    continue
            for i, slot in enumerate(slots[done]):
                slot.copy_(state[i])
            state = self._take(steps[done], state)
            done += 1
        return state

    def finish(self) -> None:
        """Refuse what no step was watched for."""
        versions = map(version, self._inputs.xs + self._inputs.args)
        names = self._call.xs.names + self._call.arg_names
        for name in itertools.compress(names, map(operator.ne, versions, self._versions)):
            refuse_modification(name)
        for tensor in self._purity.written():
            refuse_modification(describe_capture(tensor))
        self._purity.check_nothing_escaped()

    # Runs

    def _run_length(self, steps: range) -> int:
        """How many of `steps` to try as one run."""
        log = self._log
        if self._has_guessed_wrong or log.rng_on_tape or log.writes_state:
            return 0
        if log.summary(steps.start - 1).needs_grad != self._results.state_needs_grad:
            return 0
        if self._builds_graphs(steps):
            return min(len(steps), log.light_steps())
        return 0 if self._needs_graph is None else len(steps)

    def _builds_graphs(self, steps: range) -> bool:
        return bool(self._needs_graph) or not self._results.are_settled(steps)

    def _try_run(self, state: Leaves, steps: range, slots: list[Leaves]) -> Leaves | None:
        """The state after `steps`, or None if they must be taken again one at a time."""
        generators = self._log.generators
        rng_before = generators.get_states()
        needs_grad = self._results.state_needs_grad
        has_graph = self._builds_graphs(steps)
        count = len(state)
        entries = (leaf[steps.start : steps.stop] for leaf in self._inputs.xs)
        inputs = (*map(state_writes.writable_copy, state), *entries)
        if has_graph:
            inputs = self._guard.aliases(inputs, needs_grad + self._inputs.xs_need_grad)
        with torch.set_grad_enabled(has_graph), contextlib.suppress(RuntimeError):
            last = self._run(inputs[:count], steps, by_step(inputs[count:], len(steps)), slots)
            if last is not None and not generators.drew_since(rng_before):
                summary = StepSummary(needs_grad, (None,) * count, (False,) * count)
                self._log.append(summary._replace(has_graph=has_graph), len(steps))
                return tuple(leaf.detach() for leaf in last)
        generators.set_states(rng_before)
        self._has_guessed_wrong = True
        return None

    def _run(
        self, state: Leaves, steps: range, xs: list[Leaves], slots: list[Leaves]
    ) -> Leaves | None:
        has_graph = torch.is_grad_enabled()
        needs_grad = self._results.state_needs_grad
        for t, x, places in zip(steps, xs, slots, strict=True):
            if not all(map(Tensor.is_contiguous, state)):
                return None
            for i, place in enumerate(places):
                place.copy_(state[i].detach() if has_graph else state[i])
            writes = sum(map(torch_private.version_counter, state))
            next_state, y = self._call(t, state, x, self._inputs.arguments)
            if sum(map(torch_private.version_counter, state)) != writes:
                return None
            if has_graph and tuple(map(_REQUIRES_GRAD, next_state)) != needs_grad:
                return None
            if y:
                self._results.keep_y(t, y)
            state = next_state
        return state

    # Single steps

    def _take(self, t: int, state: Leaves) -> Leaves:
        log = self._log
        needs_grad = self._results.state_needs_grad
        state = state[: len(needs_grad)]  # without the generators' states
        strides = tuple(map(strides_of, state))
        rng_before = log.generators.get_states()
        if self._builds_graphs(range(t, t + 1)):
            called = self._with_graph(t, state)
        elif self._needs_graph is None:
            called = self._both_ways(t, state, rng_before)
        else:
            called = self._preferably_without_graph(t, state, rng_before)
        state_writes.refuse_shared(self._call.state.names, state, called.written)
        log.append(StepSummary(needs_grad, strides, called.written, has_graph=called.has_graph))
        if called.has_graph:
            self._results.state_needs_grad = tuple(map(_REQUIRES_GRAD, called.state))
        if called.y:
            self._results.keep_y(t, called.y)
        on_tape = log.note_draws(t, rng_before, log.generators.get_states())
        return (*map(Tensor.detach, called.state), *on_tape)

    def _with_graph(self, t: int, state: Leaves) -> _Called:
        count = len(state)
        inputs = (*state, *(leaf[t] for leaf in self._inputs.xs))
        flags = self._results.state_needs_grad + self._inputs.xs_need_grad
        inputs = self._guard.aliases(inputs, flags)
        return self._call_step(t, inputs[:count], inputs[count:])

    def _without_graph(self, t: int, state: Leaves) -> _Called:
        with torch.no_grad():
            return self._call_step(t, state, tuple(leaf[t] for leaf in self._inputs.xs))

    def _call_step(self, t: int, state: Leaves, x: Leaves) -> _Called:
        versions = list(map(version, state))
        next_state, y = self._call(t, state, x, self._inputs.arguments)
        written = tuple(map(operator.ne, map(version, state), versions))
        return _Called(next_state, y, written, torch.is_grad_enabled())

    def _both_ways(self, t: int, state: Leaves, rng_before: rng.RngStates) -> _Called:
        """Find out if the step needs a graph: it may read one, or PyTorch choose other kernels."""
        without = None
        with contextlib.suppress(Exception):
            without = self._without_graph(t, tuple(map(state_writes.writable_copy, state)))
        self._log.generators.set_states(rng_before)
        called = self._with_graph(t, state)
        self._needs_graph = without is None or not all(
            map(torch.equal, without.state + without.y, called.state + called.y)
        )
        if not self._needs_graph:
            _needing_no_graph.put(object(), self._key)
        return called

    def _preferably_without_graph(
        self, t: int, state: Leaves, rng_before: rng.RngStates
    ) -> _Called:
        """On some branch the step may call `autograd.grad`. Any other error will come again."""
        given = tuple(map(state_writes.writable_copy, state)) if self._log.writes_state else state
        versions = list(map(version, state))
        try:
            return self._without_graph(t, given)
        except RuntimeError:
            if list(map(version, state)) != versions:
                raise
        self._needs_graph = True
        self._log.generators.set_states(rng_before)
        return self._with_graph(t, state)
