"""The general stepper's reverse pass: run one step again, with its graph, and differentiate that.

A step that does something else the second time would give a wrong gradient with no sign of it. So
each replay must match the forward pass in its graph's size, its captures and the state it gives,
and the last step also in its calls and their constants.
"""

import contextlib
from typing import NoReturn

import torch
from torch import Tensor

from revstep.core import torch_private
from revstep.core.specs import Cotangents, Leaves
from revstep.core.tensors import is_differentiable
from revstep.eager import graph
from revstep.eager.forward import changed_outside
from revstep.eager.log import Log, Note
from revstep.eager.observer import CallObserver, under
from revstep.eager.substitution import Substitution
from revstep.runtime import context

# Sums may be ordered differently in a replay: by a GPU's atomics, or by another count of threads.
_ROUNDINGS = 64


class Replay:
    run_length = 16

    def __init__(self, log: Log, params: Leaves, saved: Leaves, ys_bar: Cotangents) -> None:
        if changed := changed_outside(log):
            raise RuntimeError(
                f"{changed} that step uses has been modified by an inplace operation since the "
                "forward pass; change it after backward, or let the step use a clone"
            )
        self._log, self._call, self._ys_bar = log, log.call, ys_bar
        self._notes, self._count = list(log.notes), len(log.call.state.specs)
        inputs = len(log.call.xs.specs)
        self._xs, self._xs_wanted = params[:inputs], log.wanted[:inputs]
        self._args = tuple(map(_leaf, params[inputs:], log.wanted[inputs:]))
        self._arguments = log.call.arguments(self._args)

        captured = tuple(log.captured)
        self._entangled = graph.entangled(captured)
        self._captured = [
            _leaf(t, True) if i in self._entangled else t for i, t in enumerate(captured)
        ]
        stand_ins = {id(captured[i]): self._captured[i] for i in self._entangled}
        self._substitution = Substitution(stand_ins) if stand_ins else None
        self._indices = {
            graph.edge_of(t): i for i, t in enumerate(self._captured) if t.requires_grad
        }
        self._bypassed = {graph.edge_of(captured[i]) for i in self._entangled}
        self._known = self._bypassed.union(self._indices)
        self._totals: list[Tensor | None] = [None] * (len(params) + len(captured))

        kept = len(ys_bar) if log.call.steps >= log.call.every else 0
        self._expected, self._last_y = saved[: self._count], saved[self._count :][:kept]
        if log.lossy:  # only the last step can be checked, from an exact copy of its input
            with self._preserving():
                self._replay(log.call.steps - 1, saved[self._count + kept :], exact=True)

    def advance(self, state: Leaves, start: int, steps: int, record: Leaves | None) -> Leaves:
        with self._preserving():
            for t in range(start, start + steps):
                for stack, leaf in zip(record or (), state, strict=False):
                    stack[t - start] = leaf
                with context.for_steps(self._log.autocast):
                    state = self._run(t, self._inputs(t, state), None)[0]
                state = tuple(leaf.detach() for leaf in state)
                if self._log.random_leaves:
                    state += self._log.randomness.get_states()
        return state

    def reverse(self, cotangent: Cotangents, start: int, record: Leaves) -> Cotangents:
        state_bar = cotangent[: self._count]
        with self._preserving():
            for offset in reversed(range(len(record[0]))):
                state = tuple(stack[offset] for stack in record)
                state_bar = self._reverse_step(start + offset, state, state_bar)
        return state_bar + cotangent[self._count :]

    def gradients(self) -> Cotangents:
        return tuple(self._totals)

    def _preserving(self) -> contextlib.AbstractContextManager[None]:
        random = self._log.random_leaves or self._log.draws
        return self._log.randomness.preserved() if random else contextlib.nullcontext()

    def _note(self, t: int) -> Note:
        return self._notes[self._log.sequence[t - self._log.start]]

    def _inputs(self, t: int, state: Leaves) -> Leaves:
        """Fresh leaves for step t's state and x, laid out as they were. Sets the generators."""
        note = self._note(t)
        if draws := state[self._count :] or self._log.draws.get(t):
            self._log.randomness.set_states(draws)
        copies = map(_laid_out, state, note.strides)
        x = (_leaf(leaf[t], wanted) for leaf, wanted in zip(self._xs, self._xs_wanted, strict=True))
        return (*map(Tensor.requires_grad_, copies, note.differentiable), *x)

    def _run(self, t: int, inputs: Leaves, observer: CallObserver | None) -> tuple[Leaves, Leaves]:
        state, x = inputs[: self._count], inputs[self._count :]
        if observer is None and self._log.watches(t):  # a compiled step ran eagerly here
            observer = CallObserver(())
        with self._log.bindings.restored():
            if observer is None and self._substitution is None:
                return self._call(t, state, x, self._arguments)
            with under(self._substitution, observer):
                return self._call(t, state, x, self._arguments)

    def _replay(
        self, t: int, state: Leaves, exact: bool
    ) -> tuple[Leaves, Leaves, Leaves, frozenset[int]]:
        """Step t's inputs, next state and outputs, with their graph, and its captures."""
        log, note = self._log, self._note(t)
        with context.for_steps(log.autocast):
            inputs, first = self._inputs(t, state), torch_private.next_sequence_nr()
            observer = None
            if exact and t == self._call.steps - 1:
                observer = CallObserver(inputs + self._args, contents=True)
            after, y = self._run(t, inputs, observer)
            inside, edges = graph.boundary(after + y, first, self._known)
        if not self._bypassed.isdisjoint(edges):
            raise RuntimeError(
                "step gives a custom Function or TorchScript a captured tensor that has a hook, or "
                "that was computed from another captured tensor; pass it as an argument instead"
            )
        captures = frozenset(self._indices[edge] for edge in edges if edge in self._indices)
        if not all(edge in self._indices or hasattr(edge[0], "variable") for edge in edges):
            _refuse(t, "used other tensors")
        if exact:
            if (len(inside), captures) != (note.nodes, note.captures):
                _refuse(t, "used other tensors or operations")
            if observer is not None and observer.digest(after + y) != log.last_digest:
                _refuse(t, "used other constants or operations")
            self._compare(t, self._call.state.names, after, self._expected)
            if y and self._call.y and t + self._call.every >= self._call.steps:
                self._compare(t, self._call.y.names, y, self._last_y)
        self._expected = inputs[: self._count]
        return inputs, after, y, captures

    def _compare(self, t: int, names: list[str], actual: Leaves, expected: Leaves) -> None:
        for name, ours, theirs in zip(names, actual, expected, strict=True):
            if not torch.equal(ours, theirs) and not _close(ours.detach(), theirs.detach()):
                _refuse(t, f"gave another {name}")

    def _reverse_step(self, t: int, state: Leaves, state_bar: Cotangents) -> Cotangents:
        inputs, after, y, captures = self._replay(t, state, exact=not self._log.lossy)
        y_bar = (None if bar is None else bar[t // self._call.every] for bar in self._ys_bar if y)
        seeds = [
            (output, bar)
            for output, bar in zip(after + y, (*state_bar, *y_bar), strict=True)
            if bar is not None and output.requires_grad
        ]
        own = inputs + self._args
        sources = {i: leaf for i, leaf in enumerate(own) if leaf.requires_grad}
        sources |= {len(own) + i: self._captured[i] for i in captures}
        found: list[Tensor | None] = [None] * self._count
        if not seeds or not sources:
            return tuple(found)
        outputs, bars = zip(*seeds, strict=True)
        gradients = torch.autograd.grad(outputs, list(sources.values()), bars, allow_unused=True)
        for i, gradient in zip(sources, gradients, strict=True):
            if i < self._count:
                found[i] = gradient
            elif gradient is not None:
                self._add(t, i - self._count, gradient)
        return tuple(found)

    def _add(self, t: int, index: int, gradient: Tensor) -> None:
        total = self._totals[index]
        if index < len(self._xs):
            if total is None:
                total = self._totals[index] = torch.zeros_like(self._xs[index])
            total[t] = gradient.to_dense()
        elif total is None:
            self._totals[index] = gradient.clone()
        elif total.layout == torch.strided:
            total += gradient
        else:
            total = gradient + total
            self._totals[index] = total.coalesce() if total.is_sparse else total


def _leaf(tensor: Tensor, differentiable: bool) -> Tensor:
    return tensor.detach().requires_grad_() if differentiable else tensor


def _laid_out(leaf: Tensor, strides: tuple[int, ...] | None) -> Tensor:
    if strides is None:
        return leaf.clone(memory_format=torch.contiguous_format)
    return leaf.new_empty_strided(leaf.shape, strides).copy_(leaf)


def _close(actual: Tensor, expected: Tensor) -> bool:
    if not is_differentiable(expected):
        return False
    scale = float(expected.abs().nan_to_num(0, posinf=0).max())
    allowed = min(_ROUNDINGS * torch.finfo(expected.dtype).eps, 1 / 64) * scale
    return torch.allclose(actual, expected, rtol=0, atol=allowed, equal_nan=True)


def _refuse(t: int, what: str) -> NoReturn:
    raise RuntimeError(
        f"step {t} {what} when it was run again for the backward pass, so its gradient would be "
        "wrong. A step must not depend on a counter or other changing Python state, on NumPy's or "
        "Python's random numbers, or on a variable, mode or requires_grad that changes before "
        "backward. Carry such values in the state, or pass them as arguments or as scan's xs."
    )
