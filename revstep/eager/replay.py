"""The eager executor's reverse pass: run one step again, with its graph, and differentiate that.

A step that does something else the second time would give a wrong gradient with no sign of it. So
each replay must match the forward pass in its graph's size, its captures and the state it gives,
and the last step also in its calls and their constants.

A pure step that reaches just what it did in the forward pass can only do the same again. A few
light steps make one *chain*, which is compared and differentiated at once. Its graph is read only
if a step has a size that none had before, for any tensor that the search for purity has missed.

Where chains end depends on the tape, and the gradient's last bits must not. So autograd is made to
add the terms of every sum in the same order, whether or not a chain ends between them.

A chain that does not give the tape's very values is taken again as single steps, which may differ
by rounding. On a GPU only the first chain is waited for. If a later one turns out to have differed,
the whole pass is taken again. That needs the forward pass's own states, so on a tape whose slots
are reused, each chain after the first is one step.
"""

import contextlib
import gc
import itertools
import math
import weakref
from collections.abc import Iterable
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from revstep.core import torch_private
from revstep.core.specs import Cotangents, Leaves
from revstep.eager import graph
from revstep.eager.captures import needing_substitutes
from revstep.eager.log import ForwardLog, Strides, describe_capture
from revstep.eager.observer import CallObserver, uncompiled, under
from revstep.eager.replay_check import ReplayCheck, are_equal, refuse
from revstep.eager.substitution import Substitution
from revstep.runtime import context
from revstep.runtime.gradients import GradientSums, y_cotangents_at
from revstep.runtime.loop import Mask
from revstep.runtime.stepper import Stepper, advance_stepwise, by_step, reverse_stepwise
from revstep.runtime.taping import RepeatPass


class _Replayed(NamedTuple):
    """The tensors of one step or of a chain, joined by its graph."""

    inputs: Leaves  # the first state, then x or a slice of xs
    state: Leaves  # the last one
    y: Leaves  # or the stacks of the kept ones; empty if there is none
    y_cotangents: Cotangents
    captures: Iterable[int]  # indices of `ForwardLog.captured`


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
            _refuse_modified(modified)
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
        self._param_ids = frozenset(map(id, (*self._args, *self._captured)))
        self._outside = self._replaced_edges.union(self._indices)

        y_count = len(y_cotangents) if call.kept.before(call.steps) else 0
        y_end = self._state_count + y_count
        self._expected_state = residuals[: self._state_count]  # of the next step to be replayed
        self._last_y = residuals[self._state_count : y_end]
        self._check = ReplayCheck(call)
        self._waits_for_chains = True

        # No step was seen to use these in the forward pass, and none may turn out to.
        self._written = [] if log.purity is None else log.purity.written()
        self._read_sizes: set[int] = set()  # of the steps in the chains whose graphs were read
        self._unknown_leaves: list[weakref.ref[Tensor]] = []  # that those graphs reached
        self._chain_length = 0  # with none, each step is taken and checked by itself
        if log.purity is not None and not substitutes and not log.has_inexact_chain:
            with log.bindings.restored():
                if log.purity.holds():
                    self._chain_length = log.light_steps()
        self.run_length = max(self.run_length, 4 * self._chain_length)
        if log.lossy:  # only the last step can be checked, from an exact copy of its input
            with self._preserving_rng():
                self._replay(call.steps - 1, residuals[y_end:], is_exact=True)

    def advance(self, state: Leaves, start: int, steps: int, record: Leaves | None) -> Leaves:
        """Recompute steps from a checkpoint, each as the forward pass took it."""
        try:
            with self._preserving_rng():
                return advance_stepwise(self._recompute, state, start, steps, record)
        except Exception:
            self._check_deferred()  # which would have failed first
            raise

    def reverse(self, cotangent: Cotangents, start: int, record: Leaves) -> Cotangents:
        """Replay, check and differentiate each chain or step."""
        try:
            return self._reverse(cotangent, start, record)
        except Exception:
            self._check_deferred()  # which would have failed first
            raise

    def differentiated_leaves(self, t: int) -> Mask | None:
        """Those that required a gradient in the forward pass."""
        return self._log.summary(t).needs_grad if t < self._call.steps else None

    def gradients(self) -> Cotangents:
        """Those of xs, of args, and of the captured tensors."""
        self._check_deferred()
        self._check_unknown_leaves()
        return self._sums.totals()

    def _check_deferred(self) -> None:
        """Wait for the comparisons that were left on a GPU, and raise if one has failed."""
        if not self._check.defers:
            return
        if not self._check.chains_matched():
            self._log.has_inexact_chain = True
            raise RepeatPass
        self._check.check_steps()

    def _reverse(self, cotangent: Cotangents, start: int, record: Leaves) -> Cotangents:
        count = self._state_count
        before = cotangent[:count]
        left = len(record[0])
        with self._preserving_rng():
            while left and self._chain_length:
                chains = math.ceil(left / self._chain_length)
                first = left - left // chains
                steps = range(start + first, start + left)
                chain = self._replay_chain(steps, tuple(stack[first] for stack in record))
                if chain is not None:
                    before = self._differentiate(chain, slice(steps.start, steps.stop), before)
                    left = first
                del chain  # or its graph's nodes would still be there beside the next one's
            if left:
                record = tuple(stack[:left] for stack in record)
                before = reverse_stepwise(self._reverse_step, before, start, record)
        return before + cotangent[count:]

    def _preserving_rng(self) -> contextlib.AbstractContextManager[None]:
        if self._log.rng_on_tape or self._log.rng_by_step:
            return self._log.generators.preserved()
        return contextlib.nullcontext()

    def _prepare(self, t: int, state: Leaves, entries: int | slice) -> Leaves:
        """Set the generators for step t. Returns new leaves for its state and `entries` of xs."""
        log = self._log
        rng_states = log.rng_by_step.get(t) or state[self._state_count :]
        if rng_states:
            log.generators.set_states(rng_states)
        summary = log.summary(t)
        copies = map(_copy_with_strides, state, summary.strides)
        x = [leaf[entries] for leaf in self._xs]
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
        with self._log.bindings.restored():
            if observer is None and self._substitution is None:
                return self._call_as_before(t, state, x)
            with under(self._substitution, observer):
                return self._call(t, state, x, self._arguments)

    def _call_as_before(self, t: int, state: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
        """Under an observer, a step that uses torch.compile ran uncompiled. So it must again."""
        if t not in self._log.observed:
            return self._call(t, state, x, self._arguments)
        with uncompiled:
            return self._call(t, state, x, self._arguments)

    def _recompute(self, t: int, state: Leaves) -> Leaves:
        has_graph = self._log.summary(t).has_graph
        with context.for_steps(self._log.autocast), torch.set_grad_enabled(has_graph):
            state, _ = self._call_step(t, self._writable(t, self._prepare(t, state, t)), None)
        state = tuple(leaf.detach() for leaf in state)
        if self._log.rng_on_tape:
            return state + self._log.generators.get_states()
        return state

    def _replay_chain(self, steps: range, state: Leaves) -> _Replayed | None:
        """Take `steps` with one graph. None, with chains made shorter or ended, if that fails."""
        log = self._log
        count = self._state_count
        # The first step's size chose the length, and a later step may do far more.
        nodes_per_step = 1 + max(log.first_calls, log.summary(log.tape_start).node_count or 0)
        last_number = torch_private.next_sequence_nr() + 4 * self._chain_length * nodes_per_step
        ys = []
        numbers = [torch_private.next_sequence_nr()]  # then those before and after each step
        with context.for_steps(log.autocast), log.bindings.restored():
            inputs = self._prepare(steps.start, state, slice(steps.start, steps.stop))
            state = inputs[:count]
            xs = by_step(inputs[count:], len(steps))
            numbers.append(torch_private.next_sequence_nr())
            for t, x in zip(steps, xs, strict=True):
                if t > steps.start and numbers[-1] > last_number:
                    self._chain_length = 1
                    return None
                if t in log.rng_by_step:
                    log.generators.set_states(log.rng_by_step[t])
                if log.writes_state:
                    state = self._writable(t, state)
                if t in log.observed:
                    state, y = self._call_as_before(t, state, x)
                else:
                    state, y = self._call.again(t, state, x, self._arguments)
                if len(self._param_ids.union(map(id, state))) < len(self._param_ids) + count:
                    state = _aliases(state)  # each leaf has a sum of its own, as it has on the tape
                if y:
                    ys.append(_aliases(y))  # so that its cotangent is added after later steps'
                numbers.append(torch_private.next_sequence_nr())
            stacks = tuple(map(torch.stack, zip(*ys, strict=True)))
        results = state
        expected = self._expected_state
        kept = self._call.kept.entries(steps.start, steps.stop)
        if ys and self._call.kept.is_last(steps[-1], self._call.steps):
            results += ys[-1]
            expected += self._last_y
        if not self._accepts_chain(steps, results, expected):
            self._chain_length = 0
            return None
        sizes = {after - before for before, after in itertools.pairwise(numbers[1:])}
        if not sizes <= self._read_sizes:
            self._read_sizes |= sizes
            _, exits = graph.step_graph(state + stacks, numbers[0], self._outside)
            self._captures_at(steps.start, exits, inputs)
        self._expected_state = inputs[:count]
        seeds = tuple(None if stack is None else stack[kept] for stack in self._y_cotangents)
        return _Replayed(inputs, state, stacks, seeds, range(len(self._captured)))

    def _accepts_chain(self, steps: range, results: Leaves, expected: Leaves) -> bool:
        """False if it is known to have given other values. Rounding errors could grow along it."""
        if self._waits_for_chains:
            if self._check.defers:
                self._waits_for_chains = False
                if self._log.reuses_slots:
                    self._chain_length = 1
            return all(map(are_equal, results, expected))
        if len(steps) == 1:
            self._check.compare_step(steps.start, results, expected)
        else:
            self._check.compare_chain(results, expected)
        return True

    def _replay(self, t: int, state: Leaves, *, is_exact: bool) -> _Replayed:
        """Take step t with its graph. If `state` is exact, hold the step to the forward pass."""
        log = self._log
        with context.for_steps(log.autocast):
            inputs = self._prepare(t, state, t)
            given = self._writable(t, inputs)
            clones = {graph.edge_of(leaf) for leaf in given if leaf.grad_fn is not None}
            first_number = torch_private.next_sequence_nr()
            digest = log.digests.get(t) if is_exact else None
            observer = None
            if digest is not None or self._written:
                observer = CallObserver(given + self._args, contents=digest is not None)
            next_state, y = self._call_step(t, given, observer)
            nodes, exits = graph.step_graph(next_state + y, first_number, self._outside)
        captures = self._captures_at(t, exits - clones, inputs)
        if observer is not None:
            for tensor in filter(observer.is_captured, self._written):
                _refuse_modified(describe_capture(tensor))
        if is_exact:
            summary = log.summary(t)
            was_read = summary.node_count is not None
            if was_read and (len(nodes), captures) != (summary.node_count, summary.captures):
                refuse(t, "used other tensors or operations")
            if observer and digest is not None and observer.digest(next_state + y) != digest:
                refuse(t, "used other constants or operations")
            if y and self._call.kept.is_last(t, self._call.steps):
                self._check.compare_step(t, next_state + y, self._expected_state + self._last_y)
            else:
                self._check.compare_step(t, next_state, self._expected_state)
        self._expected_state = inputs[: self._state_count]
        seeds = y_cotangents_at(t, self._y_cotangents, self._call.kept)
        return _Replayed(inputs, next_state, y, seeds, captures)

    def _captures_at(self, t: int, exits: set[graph.Edge], inputs: Leaves) -> frozenset[int]:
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
                refuse(t, "used other tensors")
            elif self._log.purity is not None:
                leaf = edge[0].variable
                if not any(leaf is own for own in inputs + self._args):
                    self._unknown_leaves.append(weakref.ref(leaf))
        return frozenset(captures)

    def _check_unknown_leaves(self) -> None:
        """One that has outlived its graph was not made by the step, and so has been missed."""
        if any(leaf() is not None for leaf in self._unknown_leaves):
            gc.collect()
        for reference in self._unknown_leaves:
            if (leaf := reference()) is not None:
                raise RuntimeError(
                    f"at a late step, step uses {describe_capture(leaf)} that none of its "
                    "variables leads to, so its gradient would be lost; pass it as an argument"
                )

    def _reverse_step(self, t: int, state: Leaves, cotangent: Cotangents) -> Cotangents:
        step = self._replay(t, state, is_exact=not self._log.lossy)
        return self._differentiate(step, t, cotangent)

    def _differentiate(
        self, replayed: _Replayed, entries: int | slice, cotangent: Cotangents
    ) -> Cotangents:
        """The cotangent of the first state of a step or a chain, which read `entries` of xs."""
        if replayed.y:
            cotangent += replayed.y_cotangents
        outputs = []
        seeds = []
        for output, seed in zip(replayed.state + replayed.y, cotangent, strict=True):
            if seed is not None and output.requires_grad:
                outputs.append(output)
                seeds.append(seed)

        # By their places among the state, x, args and the captured tensors.
        own = replayed.inputs + self._args
        sources = {i: leaf for i, leaf in enumerate(own) if leaf.requires_grad}
        sources |= {len(own) + i: self._captured[i] for i in replayed.captures}
        before: list[Tensor | None] = [None] * self._state_count
        if not outputs or not sources:
            return tuple(before)
        if isinstance(entries, slice):  # a chain goes on with each sum, term by term
            for i, source in sources.items():
                if i >= len(replayed.inputs):
                    total = self._sums.take_dense(i - self._state_count)
                    if total is not None:
                        outputs.append(source)
                        seeds.append(total)
        gradients = torch.autograd.grad(outputs, list(sources.values()), seeds, allow_unused=True)
        for i, gradient in zip(sources, gradients, strict=True):
            if i < self._state_count:
                before[i] = gradient
            elif gradient is not None:
                self._sums.add_from_step(i - self._state_count, entries, gradient)
        return tuple(before)


def _aliases(leaves: Leaves) -> Leaves:
    return tuple([leaf.view_as(leaf) if leaf.requires_grad else leaf for leaf in leaves])


def _fresh_leaf(tensor: Tensor, needs_grad: bool) -> Tensor:
    return tensor.detach().requires_grad_() if needs_grad else tensor


def _copy_with_strides(leaf: Tensor, strides: Strides) -> Tensor:
    if strides is None:
        return leaf.clone(memory_format=torch.contiguous_format)
    return leaf.new_empty_strided(leaf.shape, strides).copy_(leaf)


def _refuse_modified(name: str) -> NoReturn:
    raise RuntimeError(
        f"{name} that step uses has been modified by an inplace operation since the forward pass; "
        "change it after backward, or let the step use a clone"
    )
