"""The general stepper's forward pass.

Each step builds its autograd graph, as it would in a plain loop. The graph is read for what the
step captured, and dropped. Its inputs are guarded, so a tensor that escapes cannot quietly lose its
gradient.
"""

import itertools
import weakref
from collections.abc import Container
from typing import NamedTuple, NoReturn, TypeGuard

import torch
from torch import Tensor

from revstep.core import autograd_nodes, torch_private
from revstep.core.progress import Tick
from revstep.core.specs import Leaves, Spec
from revstep.core.tensors import version
from revstep.eager import graph
from revstep.eager.log import Log, Note, strides_of
from revstep.eager.observer import CallObserver, TensorVersion, under
from revstep.runtime import context, rng
from revstep.runtime.bindings import Bindings
from revstep.runtime.call import Call, describe
from revstep.runtime.stepper import Outcome


class _Taken(NamedTuple):
    state: Leaves
    note: Note
    has_gradient: bool
    random_before: Leaves
    random_after: Leaves
    changed: str | None  # what the step changed in place


class _Graph(NamedTuple):
    """What is left of one call of the step, once its graph has been dropped."""

    state: Leaves
    nodes: int
    leaves: list[weakref.ref[Tensor]]  # that it reached
    edges: set[graph.Edge]  # to outside tensors that are no leaves
    observer: CallObserver | None
    survivors: graph.Survivors | None  # for a graph of a new form


class FirstPass:
    run_length = 16

    def __init__(self, call: Call, first: int, state: Leaves, xs: Leaves, args: Leaves) -> None:
        devices = {leaf.device for leaf in state + xs + args}
        kinds = {"cpu", *(device.type for device in devices)}
        bindings = Bindings((call.step, *call.objects()))
        self.log = Log(
            call, context.current_autocast(kinds), rng.Generators(devices), bindings, first
        )
        self.log.wanted = tuple(leaf.requires_grad for leaf in xs + args)
        self.ys = call.empty_outputs()
        self._call, self._xs = call, xs
        self._differentiable = tuple(leaf.requires_grad for leaf in state)
        self._ys_differentiable: set[int] = set()
        # Every guard leads here, and so to every input: autograd cannot prune the way to an error.
        self._anchor = graph.guarded([torch.empty(0), *state, *xs, *args])[0]
        self._args = self._guard(args, self.log.wanted[len(xs) :])
        self._anchor = graph.guarded([self._anchor, *self._args])[0]
        self._arguments = call.arguments(self._args)
        self._argument_leaves = torch_private.tree_leaves(self._arguments)
        self._guards = {leaf.grad_fn for leaf in self._args if leaf.requires_grad}
        self._anchors = {self._anchor.grad_fn, *self._guards}
        self._first_node = torch_private.next_sequence_nr()
        self._forms: set[tuple[int, int, int]] = set()
        self._searched = False
        self._indices: dict[graph.Edge, int] = {}
        self._outside: dict[graph.Edge, Tensor] = {}
        self._taken: _Taken | None = None
        self._last_y: Leaves = ()
        self._last_input: Leaves = ()

    def until_gradient(self, state: Leaves, tick: Tick) -> tuple[int, Leaves]:
        """Step with no tape while no result needs a gradient. Returns where the tape must start."""
        with context.for_steps(self.log.autocast):
            for t in range(self.log.first, self._call.steps):
                # A copy, so that a step that changes its input cannot spoil a caller's parameter.
                given = tuple(s.detach().clone() if s.requires_grad else s for s in state)
                taken = self._take(t, given)
                if taken.has_gradient:
                    self.log.start, self._taken = t, taken
                    self.log.random_at_start = taken.random_before
                    self.log.random_leaves = _drew(taken) or not state  # a tape needs a leaf
                    return t, state + (taken.random_before if self.log.random_leaves else ())
                state = taken.state
                tick(1)
        return self._call.steps, state

    def advance(self, state: Leaves, start: int, steps: int, record: Leaves | None) -> Leaves:
        log, count = self.log, len(self._call.state.specs)
        with context.for_steps(log.autocast):
            for t in range(start, start + steps):
                for stack, leaf in zip(record or (), state, strict=False):
                    stack[t - start] = leaf.detach()
                if log.lossy and t == self._call.steps - 1:
                    self._last_input = tuple(leaf.detach().clone() for leaf in state)
                taken, self._taken = self._taken or self._take(t, state[:count]), None
                if taken.changed is not None:
                    refuse_change(taken.changed)
                if not log.random_leaves and _drew(taken):
                    log.draws[t] = taken.random_before
                log.add(taken.note)
                state = taken.state + (taken.random_after if log.random_leaves else ())
        return state

    def outcome(self, state: Leaves) -> Outcome:
        if changed := changed_outside(self.log):
            refuse_change(changed)
        pairs = itertools.zip_longest(
            self._argument_leaves, torch_private.tree_leaves(self._arguments)
        )
        if self._args and any(before is not now for before, now in pairs):
            refuse_change("a list or dict among args")
        self.log.bindings.settle({id(seen.tensor()) for seen in self.log.captured_versions})
        # The caller may change the outputs, and the replay is checked against the originals.
        outputs = (*(leaf.clone() for leaf in state), *self.ys)
        flags = [*self._differentiable, *[False] * (len(state) - len(self._differentiable))]
        flags += [i in self._ys_differentiable for i in range(len(self.ys))]
        constant = tuple(leaf for leaf, flag in zip(outputs, flags, strict=True) if not flag)
        saved = (*state[: len(self._differentiable)], *self._last_y, *self._last_input)
        return Outcome(outputs, constant, tuple(self.log.captured), saved)

    def _guard(self, leaves: Leaves, flags: tuple[bool, ...]) -> Leaves:
        chosen = [leaf for leaf, flag in zip(leaves, flags, strict=True) if flag]
        aliases = iter(graph.guarded([*chosen, self._anchor]) if chosen else ())
        return tuple(next(aliases) if f else leaf for leaf, f in zip(leaves, flags, strict=True))

    def _take(self, t: int, state: Leaves) -> _Taken:
        log, call, flags = self.log, self._call, self._differentiable
        own = (*(leaf.detach() for leaf in state), *(leaf.detach()[t] for leaf in self._xs))
        own = self._guard(own, flags + log.wanted[: len(self._xs)])
        versions, before = list(map(version, own + self._args)), log.randomness.get_states()
        found = self._run(t, own, self._indices)
        unchanged = versions == list(map(version, own + self._args))
        if (
            unchanged
            and found.survivors is not None
            and _maybe_foreign(found.survivors, found.observer)
        ):
            # The nodes that a second call reaches too are outside the step.
            log.randomness.set_states(before)
            if found.observer is not None:
                for generator, start in found.observer.generators.items():
                    generator.set_state(start)
            found = self._run(t, own, _Either(self._indices, found.survivors))
        observer = found.observer

        # The graph is gone. So a leaf that is still alive was not made by the step itself.
        leaves = filter(_is_tensor, (reference() for reference in found.leaves))
        captures = frozenset(map(self._index, [*map(self._owner, found.edges), *leaves]))
        changed = None
        if versions != (now := list(map(version, own + self._args))):
            names = [*call.state.names, *call.xs.names, *call.arg_names]
            changed = next(n for n, a, b in zip(names, versions, now, strict=True) if a != b)
        if observer is not None:
            log.captured_versions += [
                seen for seen in observer.captured_versions if seen.tensor() is not None
            ]
            changed = changed or observer.effect or changed_outside(log)
            before = log.randomness.adopt(observer.generators if t == log.first else {}, before)
        note = Note(flags, tuple(map(strides_of, state)), found.nodes, captures)
        has_gradient = any(self._differentiable) or bool(self._ys_differentiable)
        return _Taken(found.state, note, has_gradient, before, log.randomness.get_states(), changed)

    def _run(self, t: int, own: Leaves, outside: Container[graph.Edge]) -> _Graph:
        """Call the step. The edges in `outside` are known to be no part of it."""
        call, count = self._call, len(self._differentiable)
        guards = self._guards | {leaf.grad_fn for leaf in own}
        inputs = {id(leaf) for leaf in own + self._args}  # the step may make one require a gradient
        first, observer = torch_private.next_sequence_nr(), None
        if self.log.watches(t):
            observer = CallObserver(own + self._args, contents=t == call.steps - 1)
        if observer is None:
            state, y = call(t, own[:count], own[count:], self._arguments)
        else:
            with under(observer):
                state, y = call(t, own[:count], own[count:], self._arguments)
            self.log.last_digest = observer.digest(state + y)
            self._outside |= graph.by_edge(seen.tensor() for seen in observer.captured_versions)
        inside, edges = graph.boundary(state + y, first, outside)
        edges = {edge for edge in edges if edge[0] not in guards}
        variables = (node.variable for node, _ in edges if hasattr(node, "variable"))
        leaves = [weakref.ref(leaf) for leaf in variables if id(leaf) not in inputs]
        others = {edge for edge in edges if not hasattr(edge[0], "variable")}
        form, survivors = (len(inside), len(edges), hash(frozenset(others))), None
        if form not in self._forms:
            self._forms.add(form)
            survivors = graph.Survivors(inside, others, guards)
        self._differentiable = tuple(leaf.requires_grad for leaf in state)
        self._keep(t, y)
        after = tuple(leaf.detach() for leaf in state)
        return _Graph(after, len(inside), leaves, others, observer, survivors)

    def _keep(self, t: int, y: Leaves) -> None:
        every = self._call.every
        if t < every:
            self.ys = self._call.empty_outputs()
        for i, leaf in enumerate(y):
            self.ys[i][t // every] = leaf.detach()
            if leaf.requires_grad:
                self._ys_differentiable.add(i)
        if y and t + every >= self._call.steps:
            self._last_y = tuple(leaf.detach().clone() for leaf in y)

    def _owner(self, edge: graph.Edge) -> Tensor:
        """The captured tensor, not a leaf, that an edge belongs to."""
        if edge in self._indices:
            return self.log.captured[self._indices[edge]]
        # A number from this pass proves nothing, since each thread counts for itself.
        recent = (
            self._first_node
            <= torch_private.sequence_nr(edge[0])
            < torch_private.next_sequence_nr()
        )
        from_earlier_step = recent and not self._anchors.isdisjoint(
            autograd_nodes.upstream([edge[0]])
        )
        if recent and self._searched and edge not in self._outside:
            from_earlier_step = True  # it did not exist at the last search
        if edge not in self._outside and not from_earlier_step:
            self._outside, self._searched = graph.search(), True
        if from_earlier_step or edge not in self._outside:
            raise RuntimeError(
                f"step uses a result of {edge[0].name()} that it kept from an earlier step, or "
                "that no Python tensor holds, so its gradient would be lost; carry it in the "
                "state, or compute it before the loop (fill any lazy cache) and pass it in"
            )
        return self._outside[edge]

    def _index(self, tensor: Tensor) -> int:
        edge = graph.edge_of(tensor)
        if edge not in self._indices:
            self._indices[edge] = len(self.log.captured)
            self.log.captured.append(tensor)
            self.log.captured_versions.append(TensorVersion(weakref.ref(tensor), version(tensor)))
            self._anchor = graph.guarded([self._anchor, tensor])[0]
            self._anchors.add(self._anchor.grad_fn)
        return self._indices[edge]


class _Either:
    """The union of two containers."""

    def __init__(self, *parts: Container[graph.Edge]) -> None:
        self._parts = parts

    def __contains__(self, edge: object) -> bool:
        return any(edge in part for part in self._parts)


def _maybe_foreign(survivors: graph.Survivors, observer: CallObserver | None) -> bool:
    """Whether nodes that outlived the step's graph may be another thread's, not kept by the step.

    A backward pass has its own thread on a GPU, and runs only steps that can be repeated. Elsewhere
    a second call could repeat a side effect, so it needs the evidence of an outside tensor.
    """
    if not survivors.exist():
        return False
    if torch_private.in_backward():
        return True
    sighted = (
        graph.by_edge(seen.tensor() for seen in observer.captured_versions) if observer else {}
    )
    return any(survivors.tagged(node) for node, _ in sighted)


def _is_tensor(value: Tensor | None) -> TypeGuard[Tensor]:
    return value is not None


def _drew(taken: _Taken) -> bool:
    return not all(map(torch.equal, taken.random_before, taken.random_after))


def changed_outside(log: Log) -> str | None:
    for seen in log.captured_versions:
        if (tensor := seen.changed()) is not None:
            return f"a captured tensor ({describe(Spec.of(tensor))})"
    return None


def refuse_change(name: str) -> NoReturn:
    raise RuntimeError(
        f"step changes {name} in place, so it cannot be run again for the backward pass. Change a "
        "clone instead, carry what changes in the state, put norm layers in eval mode, and call a "
        "lazy module once beforehand."
    )
