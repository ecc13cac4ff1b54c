"""The eager executor's forward pass.

Each step builds its autograd graph, as it would in a plain loop. The graph is read for what the
step captured, and dropped. What the replay must match goes into a `ForwardLog`. A pure step
needs that only until all that it can capture is known, and `pure_forward` takes it from there.
"""

import itertools
import operator
import weakref
from collections.abc import Container
from typing import Any, NamedTuple

from torch import Tensor

from revstep.core import torch_private
from revstep.core.progress import Tick
from revstep.core.specs import Leaves
from revstep.core.tensors import version
from revstep.eager import graph, plain
from revstep.eager.captures import CaptureFinder
from revstep.eager.escapes import EscapeGuard
from revstep.eager.log import ForwardLog, StepSummary, refuse_modification, strides_of
from revstep.eager.observer import CallObserver, under
from revstep.eager.pure_forward import PureForward, SharedInputs
from revstep.eager.purity import Purity
from revstep.eager.results import Results
from revstep.runtime import context, rng, state_writes
from revstep.runtime.bindings import Bindings
from revstep.runtime.call import Call, CallInputs
from revstep.runtime.stepper import Outcome, Stepper, advance_stepwise
from revstep.runtime.watch import Probe
from revstep.tape.store import sliced

# With fewer steps, showing that the step is pure costs more than it saves.
_FEWEST_PURE_STEPS = 3


class _TakenStep(NamedTuple):
    state: Leaves  # the next one
    summary: StepSummary
    rng_before: rng.RngStates
    rng_after: rng.RngStates
    modified: str | None  # what the step changed in place, other than its state


class _DroppedGraph(NamedTuple):
    """What is left of one call of the step, once its graph has been dropped."""

    state: Leaves  # the next one
    node_count: int
    leaves: list[weakref.ref[Tensor]]  # the leaves of autograd that it reached
    exits: set[graph.Edge]  # to outside tensors that are no leaves
    observer: CallObserver | None
    survivors: graph.Survivors | None  # for a graph of a new form


class RecordingStepper(Stepper):
    """Takes a forward pass, and fills `log`. It must be made with gradients enabled.

    If `log.rng_on_tape`, its state ends with the generators' states.
    """

    run_length = 16

    def __init__(self, call: Call, inputs: CallInputs, first_step: int) -> None:
        devices = inputs.devices()
        self.log = ForwardLog(
            call,
            context.current_autocast({"cpu", *(device.type for device in devices)}),
            rng.Generators(devices),
            Bindings(call.roots()),
            first_step=first_step,
            tape_start=first_step,
        )
        self._results = Results(call, inputs.state)
        self.ys = self._results.ys
        self._call = call
        self._xs = tuple(leaf.detach() for leaf in inputs.xs)
        self._xs_need_grad = tuple(leaf.requires_grad for leaf in inputs.xs)

        self._guard = EscapeGuard(inputs.flat())
        self._args = self._guard.aliases(inputs.args, [leaf.requires_grad for leaf in inputs.args])
        self._guard.add_inputs(self._args)
        self._arg_nodes = {leaf.grad_fn for leaf in self._args if leaf.requires_grad}
        self._arguments = call.arguments(self._args)
        self._argument_leaves = torch_private.tree_leaves(self._arguments)

        self._captures = CaptureFinder(self.log, self._guard)
        self._graph_forms: set[tuple[int, int, int]] = set()
        self._taken_early: _TakenStep | None = None  # the first on the tape
        self._last_input: Leaves = ()

        self._purity = None
        if call.steps - first_step >= _FEWEST_PURE_STEPS:
            self._purity = Purity.of(call, inputs.flat())
        self._pure_forward: PureForward | None = None

    def advance_to_tape(self, state: Leaves, tick: Tick, probe: Probe | None) -> Leaves:
        """Step with no tape while no result needs a gradient, and set `log.tape_start`.

        Returns the state before that step, or the last state if no step needs a tape.
        """
        log = self.log
        # The caller's tensors must stay as they are, and so must the first state on the tape.
        copying = True
        with context.for_steps(log.autocast):
            while log.tape_start < self._call.steps:
                given = state
                if copying:
                    given = tuple(state_writes.writable_copy(leaf.detach()) for leaf in state)
                taken = self._take(log.tape_start, given)
                written = taken.summary.written
                if copying:
                    state_writes.refuse_shared(self._call.state.names, state, written)
                if any(self._results.state_needs_grad) or self._results.ys_needing_grad:
                    if any(written) and not copying:
                        refuse_modification(self._call.state.names[written.index(True)])
                    self._taken_early = taken
                    self.run_length = max(self.run_length, 4 * log.light_steps())
                    log.rng_at_tape_start = taken.rng_before
                    # A tape must have a leaf, and with no state these are the only ones.
                    log.rng_on_tape = rng.drew(taken.rng_before, taken.rng_after) or not state
                    return state + taken.rng_before if log.rng_on_tape else state
                state = taken.state
                copying = any(written)
                log.tape_start += 1
                tick(1)
                if probe is not None:
                    probe.show(log.tape_start, state)
                if self._call.stops_after(log.tape_start - 1, state):
                    break
                if self._has_no_source_of_gradients():
                    call, start = self._call, log.tape_start
                    state = plain.take_steps(call, state, self._xs, start, self.ys.put, tick, probe)
                    log.tape_start = call.steps
                self._purity = None  # the step whose digest stands for the rest is not on the tape
        return state

    def advance(self, state: Leaves, start: int, steps: int, record: Leaves | None) -> Leaves:
        """Take each step with its graph, and log it.

        The step may write into `state`, which after `advance_to_tape` is this stepper's own.
        """
        if self._call.condition is None:
            return self._advance(state, start, steps, record)
        for t in range(start, start + steps):
            state = self._advance(state, t, 1, record and sliced(record, t - start, 1))
            if self._stops_after(t, state):
                self.stopped_at = t + 1
                break
        return state

    def _stops_after(self, t: int, state: Leaves) -> bool:
        """The condition is not replayed, so a replay must start each step after its draws.

        Its state is guarded as a step's is, since it too may keep a result.
        """
        log = self.log
        needs_grad = self._results.state_needs_grad
        rng_before = log.generators.get_states()
        with context.for_steps(log.autocast):
            guarded = self._guard.aliases(state[: len(needs_grad)], needs_grad)
            stops = self._call.stops_after(t, guarded)
        if rng.drew(rng_before, rng_after := log.generators.get_states()):
            log.rng_by_step[t + 1] = rng_after
            log.condition_draws = True
        return stops

    def _advance(self, state: Leaves, start: int, steps: int, record: Leaves | None) -> Leaves:
        state = tuple(leaf.detach() for leaf in state)
        stop = start + steps
        with context.for_steps(self.log.autocast):
            while start < stop and self._pure_forward is None:
                state = advance_stepwise(self._step, state, start, 1, record)
                start += 1
                record = record and tuple(stack[1:] for stack in record)
            if self._pure_forward is not None:
                state = self._pure_forward.advance(state, range(start, stop), record or ())
        return state

    def finish(self, state: Leaves) -> Outcome:
        """The residuals are the last state, the last kept y, and a lossy tape's last input."""
        log = self.log
        if modified := log.modified_capture():
            refuse_modification(modified)
        if self._pure_forward is not None:
            self._pure_forward.finish()
        if self._args and self._arguments_were_modified():
            refuse_modification("a list or dict among args")
        log.bindings.settle({id(seen.tensor()) for seen in log.captured_versions})

        # The caller may change the outputs, and the replay is checked against the originals.
        last = tuple(leaf.clone() for leaf in state)
        ys = self.ys.stacks
        count = len(self._results.state_needs_grad)
        constant = [last[i] for i in range(count) if not self._results.state_needs_grad[i]]
        constant += last[count:]  # the generators' states
        constant += [stack for i, stack in enumerate(ys) if i not in self._results.ys_needing_grad]
        residuals = (*state[:count], *self._results.last_y, *self._last_input)
        return Outcome(last + ys, tuple(constant), tuple(log.captured), residuals)

    def _has_no_source_of_gradients(self) -> bool:
        if self._purity is None or self._purity.differentiable:
            return False
        return not any(self._xs_need_grad) and not self._arg_nodes

    def _arguments_were_modified(self) -> bool:
        now = torch_private.tree_leaves(self._arguments)
        return any(old is not new for old, new in itertools.zip_longest(self._argument_leaves, now))

    def _step(self, t: int, state: Leaves) -> Leaves:
        log = self.log
        if log.lossy and (t == self._call.steps - 1 or self._call.condition is not None):
            self._last_input = tuple(leaf.clone() for leaf in state)
        taken = self._taken_early
        self._taken_early = None
        if taken is None:
            state = state[: len(self._results.state_needs_grad)]
            taken = self._take(t, state)
            state_writes.refuse_shared(self._call.state.names, state, taken.summary.written)
        if taken.modified is not None:
            refuse_modification(taken.modified)
        log.append(taken.summary)
        if self._purity is not None and not log.lossy:  # a rounded tape can check no values
            self._try_pure_steps(self._purity)
        return taken.state + log.note_draws(t, taken.rng_before, taken.rng_after)

    def _try_pure_steps(self, purity: Purity) -> None:
        """Hand the remaining steps to a `PureForward`, if all that they can capture is known."""
        if self._captures.complete(purity.differentiable):
            purity.note_values(self.log.captured_versions)
            self.log.purity = purity
            inputs = SharedInputs(self._xs, self._xs_need_grad, self._args, self._arguments)
            self._pure_forward = PureForward(self.log, inputs, self._guard, self._results)

    def _take(self, t: int, state: Leaves) -> _TakenStep:
        """Take step t, and find what it captured and changed."""
        log = self.log
        needs_grad = self._results.state_needs_grad
        inputs = (*(leaf.detach() for leaf in state), *(leaf[t] for leaf in self._xs))
        inputs = self._guard.aliases(inputs, needs_grad + self._xs_need_grad)
        versions = list(map(version, inputs + self._args))
        rng_before = log.generators.get_states()

        dropped = self._call_step(t, inputs, self._captures.indices)
        written, modified = self._writes(inputs, versions)
        is_repeatable = modified is None and not any(written)
        if is_repeatable and dropped.survivors is not None and _may_be_foreign(dropped):
            # The nodes that a second call reaches too are outside the step.
            self._rewind_generators(rng_before, dropped.observer)
            dropped = self._call_step(t, inputs, _Union(self._captures.indices, dropped.survivors))
            written, modified = self._writes(inputs, versions)

        captured = [self._captures.tensor_at(edge) for edge in dropped.exits]
        for reference in dropped.leaves:
            # The graph is gone. So a leaf that is still alive was not made by the step itself.
            if (leaf := reference()) is not None:
                captured.append(leaf)
        captures = frozenset(map(self._captures.index_of, captured))

        if (observer := dropped.observer) is not None:
            alive = [seen for seen in observer.captured_versions if seen.tensor() is not None]
            log.captured_versions += alive
            modified = modified or observer.effect or log.modified_capture()
            if t == log.first_step:
                rng_before = log.generators.adopt(observer.generators, rng_before)
        strides = tuple(map(strides_of, state))
        summary = StepSummary(needs_grad, strides, written, dropped.node_count, captures)
        return _TakenStep(dropped.state, summary, rng_before, log.generators.get_states(), modified)

    def _writes(self, inputs: Leaves, versions: list[int]) -> tuple[tuple[bool, ...], str | None]:
        """Which leaves of the state have been written, and the name of any other input that has."""
        written = tuple(map(operator.ne, map(version, inputs + self._args), versions))
        count = len(self._results.state_needs_grad)
        names = self._call.xs.names + self._call.arg_names
        return written[:count], next(itertools.compress(names, written[count:]), None)

    def _rewind_generators(self, states: rng.RngStates, observer: CallObserver | None) -> None:
        self.log.generators.set_states(states)
        if observer is not None:
            for generator, state in observer.generators.items():
                generator.set_state(state)

    def _call_step(self, t: int, inputs: Leaves, outside: Container[graph.Edge]) -> _DroppedGraph:
        """Call the step on its state and x. The edges in `outside` are known to be no part of it.

        The graph lives only in this function's variables.
        """
        count = len(self._results.state_needs_grad)
        input_nodes = self._arg_nodes | {leaf.grad_fn for leaf in inputs}
        first_number = torch_private.next_sequence_nr()
        observer = None
        log = self.log
        if t in (log.first_step, self._call.steps - 1):
            # The last step of a pure one may not come here, so its first is digested too.
            is_digested = t == self._call.steps - 1 or self._purity is not None
            observer = CallObserver(inputs + self._args, contents=is_digested)
            with under(observer):
                state, y = self._call(t, inputs[:count], inputs[count:], self._arguments)
            log.observed.add(t)
            if is_digested:
                log.digests[t] = observer.digest(state + y)
            if t == log.first_step:
                log.first_calls = observer.calls
                log.first_bytes = observer.result_bytes
            self._captures.add_candidates(seen.tensor() for seen in observer.captured_versions)
        else:
            state, y = self._call(t, inputs[:count], inputs[count:], self._arguments)

        nodes, all_exits = graph.step_graph(state + y, first_number, outside)
        all_exits = {edge for edge in all_exits if edge[0] not in input_nodes}
        exits = {edge for edge in all_exits if not graph.ends_at_leaf(edge)}
        variables = [node.variable for node, _ in all_exits - exits]
        own = {id(leaf) for leaf in inputs + self._args}  # the step may make one require a gradient
        leaves = [weakref.ref(leaf) for leaf in variables if id(leaf) not in own]

        # Tags are slow to set, so they go only on the first graph of each form.
        survivors = None
        form = (len(nodes), len(all_exits), hash(frozenset(exits)))
        if form not in self._graph_forms:
            self._graph_forms.add(form)
            survivors = graph.Survivors(nodes, exits, input_nodes)

        self._results.state_needs_grad = tuple(leaf.requires_grad for leaf in state)
        self._results.keep_y(t, y)
        next_state = tuple(leaf.detach() for leaf in state)
        return _DroppedGraph(next_state, len(nodes), leaves, exits, observer, survivors)


class _Union:
    """The union of two containers of edges."""

    def __init__(self, indices: Container[graph.Edge], survivors: graph.Survivors) -> None:
        self._indices = indices
        self._survivors = survivors

    def __contains__(self, edge: Any) -> bool:
        return edge in self._indices or edge in self._survivors


def _may_be_foreign(dropped: _DroppedGraph) -> bool:
    """Whether nodes that outlived the step's graph may be another thread's, not kept by the step.

    A backward pass has its own thread on a GPU, and runs only steps that can be repeated. Elsewhere
    a second call could repeat a side effect, so it needs the evidence of an outside tensor.
    """
    survivors = dropped.survivors
    if survivors is None or not survivors.exist():
        return False
    if torch_private.in_backward():
        return True
    if dropped.observer is None:
        return False
    used = graph.by_edge(seen.tensor() for seen in dropped.observer.captured_versions)
    return any(survivors.is_tagged(node) for node, _ in used)
