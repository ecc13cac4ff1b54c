"""The general stepper's forward pass.

Each step builds its autograd graph, as it would in a plain loop. The graph is read for what the
step captured, and dropped. Its inputs are guarded, so a tensor that escapes cannot quietly lose its
gradient.
"""

import itertools
import weakref
from typing import NamedTuple, NoReturn, TypeGuard

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from revstep._call import Call, describe
from revstep._progress import Tick
from revstep._stepper import Leaves, Outcome
from revstep._tensors import version
from revstep.general import ambient, graph
from revstep.general.log import Log, Note, strides_of
from revstep.general.spy import Sighting, Spy, under
from revstep.tape.store import Spec


class _Taken(NamedTuple):
    state: Leaves
    note: Note
    has_gradient: bool
    random_before: Leaves
    random_after: Leaves
    changed: str | None  # what the step changed in place


class FirstPass:
    run_length = 16

    def __init__(self, call: Call, first: int, state: Leaves, xs: Leaves, args: Leaves) -> None:
        devices = {leaf.device for leaf in state + xs + args}
        kinds = {"cpu", *(device.type for device in devices)}
        self.log = Log(call, ambient.autocast(kinds), ambient.Randomness(devices), first)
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
        self._argument_leaves = pytree.tree_leaves(self._arguments)
        self._guards = {leaf.grad_fn for leaf in self._args if leaf.requires_grad}
        self._first_node = graph.next_number()
        self._indices: dict[graph.Edge, int] = {}
        self._outside: dict[graph.Edge, Tensor] = {}
        self._taken: _Taken | None = None
        self._last_y: Leaves = ()
        self._last_input: Leaves = ()

    def until_gradient(self, state: Leaves, tick: Tick) -> tuple[int, Leaves]:
        """Step with no tape while no result needs a gradient. Returns where the tape must start."""
        with ambient.stepping(self.log.autocast):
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
        with ambient.stepping(log.autocast):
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
        pairs = itertools.zip_longest(self._argument_leaves, pytree.tree_leaves(self._arguments))
        if self._args and any(before is not now for before, now in pairs):
            refuse_change("a list or dict among args")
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
        versions, before = list(map(version, own + self._args)), log.randomness.get()
        state_after, nodes, leaves, others, spy = self._run(t, own)

        # The graph is gone. So a leaf that is still alive was not made by the step itself.
        captures = frozenset(
            map(self._index, [*others, *filter(_is_tensor, (r() for r in leaves))])
        )
        changed = None
        if versions != (now := list(map(version, own + self._args))):
            names = [*call.state.names, *call.xs.names, *call.arg_names]
            changed = next(n for n, a, b in zip(names, versions, now, strict=True) if a != b)
        if spy is not None:
            log.sightings += [seen for seen in spy.sightings if seen.tensor() is not None]
            changed = changed or spy.effect or changed_outside(log)
            before = log.randomness.adopt(spy.generators if t == log.first else {}, before)
        note = Note(flags, tuple(map(strides_of, state)), nodes, captures)
        has_gradient = any(self._differentiable) or bool(self._ys_differentiable)
        return _Taken(state_after, note, has_gradient, before, log.randomness.get(), changed)

    def _run(
        self, t: int, own: Leaves
    ) -> tuple[Leaves, int, list[weakref.ref[Tensor]], list[Tensor], Spy | None]:
        """Returns the next state, the graph's size, and the leaves and others it reached."""
        call, count = self._call, len(self._differentiable)
        guards = self._guards | {leaf.grad_fn for leaf in own}
        inputs = {id(leaf) for leaf in own + self._args}  # the step may make one require a gradient
        first, spy = graph.next_number(), None
        if self.log.watches(t):
            spy = Spy(own + self._args, contents=t == call.steps - 1)
        if spy is None:
            state, y = call(t, own[:count], own[count:], self._arguments)
        else:
            with under(spy):
                state, y = call(t, own[:count], own[count:], self._arguments)
            self.log.last_digest = spy.digest(state + y)
            self._outside = graph.by_edge(seen.tensor() for seen in spy.sightings)
        nodes, edges = graph.boundary(state + y, first, self._indices)
        edges = {edge for edge in edges if edge[0] not in guards}
        variables = (node.variable for node, _ in edges if hasattr(node, "variable"))
        leaves = [weakref.ref(leaf) for leaf in variables if id(leaf) not in inputs]
        others = [self._owner(edge, first) for edge in edges if not hasattr(edge[0], "variable")]
        self._differentiable = tuple(leaf.requires_grad for leaf in state)
        self._keep(t, y)
        return tuple(leaf.detach() for leaf in state), nodes, leaves, others, spy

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

    def _owner(self, edge: graph.Edge, first: int) -> Tensor:
        """The captured tensor, not a leaf, that an edge belongs to."""
        if edge in self._indices:
            return self.log.captured[self._indices[edge]]
        from_earlier_step = self._first_node <= edge[0]._sequence_nr() < first
        if edge not in self._outside and not from_earlier_step:
            self._outside = graph.search()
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
            self.log.sightings.append(Sighting(weakref.ref(tensor), version(tensor)))
            self._anchor = graph.guarded([self._anchor, tensor])[0]
        return self._indices[edge]


def _is_tensor(value: Tensor | None) -> TypeGuard[Tensor]:
    return value is not None


def _drew(taken: _Taken) -> bool:
    return not all(map(torch.equal, taken.random_before, taken.random_after))


def changed_outside(log: Log) -> str | None:
    for seen in log.sightings:
        if (tensor := seen.changed()) is not None:
            return f"a captured tensor ({describe(Spec.of(tensor))})"
    return None


def refuse_change(name: str) -> NoReturn:
    raise RuntimeError(
        f"step changes {name} in place, so it cannot be run again for the backward pass. Change a "
        "clone instead, carry what changes in the state, put norm layers in eval mode, and call a "
        "lazy module once beforehand."
    )
