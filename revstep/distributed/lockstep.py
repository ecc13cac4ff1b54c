"""The time loop of a step that is a differentiable function with collectives in it.

Every rank must call such a step, and its backward, in the same order. So this loop calls them just
as the tape's schedule says, one step at a time. The eager executor would not do: it takes steps
again and in chains, by the sizes and the values of a rank's own tensors.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from revstep.core.specs import Cotangents, Leaves
from revstep.distributed.stepper import refuse_transform
from revstep.runtime import function
from revstep.runtime.loop import Loop, Mask
from revstep.runtime.stepper import Outcome, Stepper, advance_stepwise, reverse_stepwise


@dataclass(frozen=True, kw_only=True, eq=False)
class LockstepLoop(Loop):
    """A loop over one rank's shards. Every rank must run it with the same count of tape slots.

    Attributes:
        step: From the state, one entry of xs and the parameters, to the next state and y.
        active: For each of the loop's outputs, whether it has a gradient.
    """

    step: Callable[[Leaves], Leaves]
    active: Mask

    def run(self, inputs: Leaves) -> Leaves:
        """The tape holds states alone."""
        outputs = function.run(self, inputs)
        for output in outputs:
            if output.requires_grad:
                output.register_hook(_check_first_derivative)
        return outputs

    def forward(self, inputs: Leaves, needs_grad: Mask) -> Stepper:
        """It builds no graphs."""
        return _Forward(self, inputs[self.state_count :])

    def reverse(
        self, params: Leaves, needs_grad: Mask, residuals: Leaves, y_cotangents: Cotangents
    ) -> Stepper:
        """It takes each step again, with a graph."""
        return _Reverse(self, params, needs_grad[self.state_count :], y_cotangents)

    def jvp(self, has_tangent: Mask) -> Loop:
        """It has none."""
        refuse_transform()

    def vmap(self, is_batched: Mask, size: int) -> Loop:
        """It has none."""
        refuse_transform()


def _check_first_derivative(cotangent: Tensor) -> None:
    if function.is_backward_transformed():
        refuse_transform()


class _Steps(Stepper):
    """What both passes share. `params` starts with xs."""

    run_length = 1

    def __init__(self, loop: LockstepLoop, params: Leaves) -> None:
        self._loop = loop
        self._params = params

    def advance(self, state: Leaves, start: int, steps: int, record: Leaves | None) -> Leaves:
        with torch.no_grad():
            return advance_stepwise(self._step, state, start, steps, record)

    def _step(self, t: int, state: Leaves) -> Leaves:
        return self._loop.step(self._inputs(t, state))[: len(state)]

    def _inputs(self, t: int, state: Leaves) -> Leaves:
        count = self._loop.xs_count
        return (*state, *(stack[t] for stack in self._params[:count]), *self._params[count:])


class _Forward(_Steps):
    """Also fills the stacks of ys."""

    def __init__(self, loop: LockstepLoop, params: Leaves) -> None:
        super().__init__(loop, params)
        self._ys: Leaves = ()

    def finish(self, state: Leaves) -> Outcome:
        outputs = (*(leaf.clone() for leaf in state), *self._ys)
        pairs = zip(outputs, self._loop.active, strict=True)
        return Outcome(outputs, tuple(output for output, is_active in pairs if not is_active))

    def _step(self, t: int, state: Leaves) -> Leaves:
        loop = self._loop
        outputs = loop.step(self._inputs(t, state))
        y = outputs[len(state) :]
        if not self._ys:
            count = loop.kept.before(loop.steps)
            self._ys = tuple(leaf.new_empty(count, *leaf.shape) for leaf in y)
        if t in loop.kept:
            for stack, leaf in zip(self._ys, y, strict=True):
                stack[loop.kept.before(t)] = leaf
        return outputs[: len(state)]


class _Reverse(_Steps):
    """Sums the gradients of those of `params` that are in `needs_grad`."""

    def __init__(
        self, loop: LockstepLoop, params: Leaves, needs_grad: Mask, y_cotangents: Cotangents
    ) -> None:
        super().__init__(loop, params)
        self._needs_grad = loop.active[: loop.state_count] + needs_grad
        self._y_cotangents = y_cotangents
        self._gradients: list[Tensor | None] = [None] * len(params)

    def reverse(self, cotangent: Cotangents, start: int, record: Leaves) -> Cotangents:
        return reverse_stepwise(self._reverse_step, cotangent, start, record)

    def gradients(self) -> Cotangents:
        return tuple(self._gradients)

    def _reverse_step(self, t: int, state: Leaves, cotangent: Cotangents) -> Cotangents:
        loop, kept = self._loop, self._loop.kept
        of_y = (
            g[kept.before(t)] if g is not None and t in kept else None for g in self._y_cotangents
        )
        found = self._pull_back(self._inputs(t, state), (*cotangent, *of_y))
        for number, term in enumerate(found[len(state) :]):
            if term is None:
                continue
            total = self._gradients[number]
            if total is None:
                total = self._gradients[number] = torch.zeros_like(self._params[number])
            (total[t] if number < loop.xs_count else total).add_(term)
        return found[: len(state)]

    def _pull_back(self, inputs: Leaves, seeds: Cotangents) -> Cotangents:
        """The cotangents of one step's inputs, from those of its outputs."""
        if all(seed is None for seed in seeds):
            return (None,) * len(inputs)
        flags = self._needs_grad
        inputs = tuple(
            x.detach().requires_grad_(flag) for x, flag in zip(inputs, flags, strict=True)
        )
        with torch.enable_grad():
            outputs = self._loop.step(inputs)
        pairs = zip(outputs, seeds, strict=True)
        seeded = [(output, g) for output, g in pairs if g is not None and output.requires_grad]
        if not seeded:
            return (None,) * len(inputs)
        ends, given = zip(*seeded, strict=True)
        sources = list(itertools.compress(inputs, flags))
        found = iter(torch.autograd.grad(ends, sources, given, allow_unused=True))
        return tuple(next(found) if flag else None for flag in flags)
