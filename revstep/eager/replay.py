"""The eager executor's reverse pass: run one step again, with its graph, and differentiate that.

A step that does something else the second time would give a wrong gradient with no sign of it. So
each replay must match the forward pass in its graph's size, its captures and the state it gives,
and the last step also in its calls and their constants.
"""

import contextlib
import itertools
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from revstep.core import torch_private
from revstep.core.specs import Cotangents, Leaves
from revstep.core.tensors import is_differentiable
from revstep.eager import graph
from revstep.eager.captures import needing_substitutes
from revstep.eager.log import ForwardLog, Strides
from revstep.eager.observer import CallObserver, under
from revstep.eager.substitution import Substitution
from revstep.runtime import context
from revstep.runtime.gradients import GradientSums, y_cotangents_at
from revstep.runtime.loop import Mask
from revstep.runtime.stepper import Stepper, advance_stepwise, reverse_stepwise

# Sums may be ordered differently in a replay: by a GPU's atomics, or by another count of threads.
# So a result may differ by this many roundings of its largest value, though by no more than the
# given share of it, which matters for 16-bit dtypes.
_ROUNDINGS = 64
_LARGEST_SHARE = 1 / 64


class _ReplayedStep(NamedTuple):
    """One step's tensors, joined by its graph."""

    inputs: Leaves  # the state, then x
    state: Leaves  # the next one
    y: Leaves
    captures: frozenset[int]  # indices of `ForwardLog.captured`


class ReplayStepper(Stepper):
    """Takes a reverse pass over the forward pass that wrote `log`.

    `params` are the leaves of xs and then of args, and `needs_grad` has a flag for each of them.
    """

    run_length = 16

    def __init__(
        self,
        log: ForwardLog,
        params: Leaves,
        needs_grad: Mask,
        residuals: Leaves,
        y_cotangents: Cotangents,
    ) -> None:
        if modified := log.modified_capture():
            raise RuntimeError(
                f"{modified} that step uses has been modified by an inplace operation since the "
                "forward pass; change it after backward, or let the step use a clone"
            )
        call = log.call
        self._log = log
        self._call = call
        self._y_cotangents = y_cotangents
        self._state_count = len(call.state.specs)  # without the generators' states
        xs_count = len(call.xs.specs)
        self._xs = params[:xs_count]
        self._xs_need_grad = needs_grad[:xs_count]
        self._args = tuple(map(_fresh_leaf, params[xs_count:], needs_grad[xs_count:]))
        self._arguments = call.arguments(self._args)
        self._sums = GradientSums(self._xs, len(params) + len(log.captured))

        # What autograd is asked about: each captured tensor, or its substitute.
        self._captured = list(log.captured)
        self._replaced_edges: set[graph.Edge] = set()
        substitutes: dict[int, Tensor] = {}
        for i in needing_substitutes(tuple(log.captured)):
            original = log.captured[i]
            self._captured[i] = substitutes[id(original)] = original.detach().requires_grad_()
            self._replaced_edges.add(graph.edge_of(original))
        self._substitution = Substitution(substitutes) if substitutes else None
        self._indices = {
            graph.edge_of(tensor): i
            for i, tensor in enumerate(self._captured)
            if tensor.requires_grad
        }
        self._outside = self._replaced_edges.union(self._indices)

        y_count = len(y_cotangents) if call.steps >= call.every else 0
        y_end = self._state_count + y_count
        self._expected_state = residuals[: self._state_count]  # of the next step to be replayed
        self._last_y = residuals[self._state_count : y_end]
        if log.lossy:  # only the last step can be checked, from an exact copy of its input
            with self._preserving_rng():
                self._replay(call.steps - 1, residuals[y_end:], is_exact=True)

    def advance(self, state: Leaves, start: int, steps: int, record: Leaves | None) -> Leaves:
        """Recompute steps from a checkpoint, each as the forward pass took it."""
        with self._preserving_rng():
            return advance_stepwise(self._recompute, state, start, steps, record)

    def reverse(self, cotangent: Cotangents, start: int, record: Leaves) -> Cotangents:
        """Replay, check and differentiate each step."""
        count = self._state_count
        with self._preserving_rng():
            before = reverse_stepwise(self._reverse_step, cotangent[:count], start, record)
        return before + cotangent[count:]

    def gradients(self) -> Cotangents:
        """Those of xs, of args, and of the captured tensors."""
        return self._sums.totals()

    def _preserving_rng(self) -> contextlib.AbstractContextManager[None]:
        if self._log.rng_on_tape or self._log.rng_by_step:
            return self._log.generators.preserved()
        return contextlib.nullcontext()

    def _prepare(self, t: int, state: Leaves) -> Leaves:
        """Set the generators for step t. Returns new leaves for its state and x, as they were."""
        log = self._log
        rng_states = state[self._state_count :] or log.rng_by_step.get(t)
        if rng_states:
            log.generators.set_states(rng_states)
        summary = log.summary(t)
        copies = map(_copy_with_strides, state, summary.strides)
        x = [leaf[t] for leaf in self._xs]
        return (
            *map(Tensor.requires_grad_, copies, summary.needs_grad),
            *map(_fresh_leaf, x, self._xs_need_grad),
        )

    def _writable(self, t: int, inputs: Leaves) -> Leaves:
        """`inputs`, with a clone for each leaf of the state that step t writes in place."""
        written = self._log.summary(t).written
        if not any(written):
            return inputs
        pairs = itertools.zip_longest(inputs, written)
        return tuple(leaf.clone() if flag else leaf for leaf, flag in pairs)

    def _call_step(
        self, t: int, inputs: Leaves, observer: CallObserver | None
    ) -> tuple[Leaves, Leaves]:
        state = inputs[: self._state_count]
        x = inputs[self._state_count :]
        if observer is None and self._log.observes(t):
            # Under an observer, a step that uses torch.compile ran uncompiled. So it must again.
            observer = CallObserver(())
        with self._log.bindings.restored():
            if observer is None and self._substitution is None:
                return self._call(t, state, x, self._arguments)
            with under(self._substitution, observer):
                return self._call(t, state, x, self._arguments)

    def _recompute(self, t: int, state: Leaves) -> Leaves:
        with context.for_steps(self._log.autocast):
            state, _ = self._call_step(t, self._writable(t, self._prepare(t, state)), None)
        state = tuple(leaf.detach() for leaf in state)
        if self._log.rng_on_tape:
            return state + self._log.generators.get_states()
        return state

    def _replay(self, t: int, state: Leaves, *, is_exact: bool) -> _ReplayedStep:
        """Take step t with its graph. If `state` is exact, hold the step to the forward pass."""
        log = self._log
        with context.for_steps(log.autocast):
            inputs = self._prepare(t, state)
            given = self._writable(t, inputs)
            clones = {graph.edge_of(leaf) for leaf in given if leaf.grad_fn is not None}
            first_number = torch_private.next_sequence_nr()
            observer = None
            if is_exact and t == self._call.steps - 1:
                observer = CallObserver(given + self._args, contents=True)
            next_state, y = self._call_step(t, given, observer)
            nodes, exits = graph.step_graph(next_state + y, first_number, self._outside)
        captures = self._captures_at(t, exits - clones)
        if is_exact:
            summary = log.summary(t)
            if len(nodes) != summary.node_count or captures != summary.captures:
                _refuse(t, "used other tensors or operations")
            if observer is not None and observer.digest(next_state + y) != log.last_digest:
                _refuse(t, "used other constants or operations")
            _compare(t, self._call.state.names, next_state, self._expected_state)
            if y and self._call.y and t + self._call.every >= self._call.steps:
                _compare(t, self._call.y.names, y, self._last_y)
        self._expected_state = inputs[: self._state_count]
        return _ReplayedStep(inputs, next_state, y, captures)

    def _captures_at(self, t: int, exits: set[graph.Edge]) -> frozenset[int]:
        """The captured tensors that a graph's exits lead to. Any other must lead to a leaf."""
        if not self._replaced_edges.isdisjoint(exits):
            raise RuntimeError(
                "step gives a custom Function or TorchScript a captured tensor that has a hook, or "
                "that was computed from another captured tensor; pass it as an argument instead"
            )
        captures = []
        for edge in exits:
            if edge in self._indices:
                captures.append(self._indices[edge])
            elif not graph.ends_at_leaf(edge):
                _refuse(t, "used other tensors")
        return frozenset(captures)

    def _reverse_step(self, t: int, state: Leaves, cotangent: Cotangents) -> Cotangents:
        step = self._replay(t, state, is_exact=not self._log.lossy)
        if step.y:
            cotangent += y_cotangents_at(t, self._y_cotangents, self._call.every)
        outputs = []
        seeds = []
        for output, seed in zip(step.state + step.y, cotangent, strict=True):
            if seed is not None and output.requires_grad:
                outputs.append(output)
                seeds.append(seed)

        # By their places among the state, x, args and the captured tensors.
        own = step.inputs + self._args
        sources = {i: leaf for i, leaf in enumerate(own) if leaf.requires_grad}
        sources |= {len(own) + i: self._captured[i] for i in step.captures}
        before: list[Tensor | None] = [None] * self._state_count
        if not outputs or not sources:
            return tuple(before)
        gradients = torch.autograd.grad(outputs, list(sources.values()), seeds, allow_unused=True)
        for i, gradient in zip(sources, gradients, strict=True):
            if i < self._state_count:
                before[i] = gradient
            elif gradient is not None:
                self._sums.add_from_step(i - self._state_count, t, gradient)
        return tuple(before)


def _fresh_leaf(tensor: Tensor, needs_grad: bool) -> Tensor:
    return tensor.detach().requires_grad_() if needs_grad else tensor


def _copy_with_strides(leaf: Tensor, strides: Strides) -> Tensor:
    if strides is None:
        return leaf.clone(memory_format=torch.contiguous_format)
    return leaf.new_empty_strided(leaf.shape, strides).copy_(leaf)


def _compare(t: int, names: list[str], replayed: Leaves, expected: Leaves) -> None:
    for name, new, old in zip(names, replayed, expected, strict=True):
        if not torch.equal(new, old) and not _differs_by_rounding(new.detach(), old.detach()):
            _refuse(t, f"gave another {name}")


def _differs_by_rounding(replayed: Tensor, expected: Tensor) -> bool:
    if not is_differentiable(expected):
        return False
    largest = float(expected.abs().nan_to_num(0, posinf=0).max())
    share = min(_ROUNDINGS * torch.finfo(expected.dtype).eps, _LARGEST_SHARE)
    return torch.allclose(replayed, expected, rtol=0, atol=share * largest, equal_nan=True)


def _refuse(t: int, what: str) -> NoReturn:
    raise RuntimeError(
        f"step {t} {what} when it was run again for the backward pass, so its gradient would be "
        "wrong. A step must not depend on a counter or other changing Python state, on NumPy's or "
        "Python's random numbers, or on a variable, mode or requires_grad that changes before "
        "backward. Carry such values in the state, or pass them as arguments or as scan's xs."
    )
