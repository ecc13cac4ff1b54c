"""One rank's loop: its blocks' compiled steps, with exchanges and sums over the mesh between them.

A state is *complete* if it has its ghost cells and its totals. The state before step t is completed
whenever t is a multiple of the period. Within a run, the blocks that need no message take their
steps while that goes on. At its end all are completed at once, so the tape holds only states that a
step can start from, and a recomputation gets the same bits. The reverse pass applies the transpose
of that completion, once it has reversed step t.

All lists of arrays go by name and then by block, so a block's own are every n-th.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeVar

import torch
from torch import Tensor

from revstep.compiler.executor.compiled import CompiledLoop
from revstep.compiler.executor.workspace import Workspace
from revstep.compiler.ir.arrays import Kind, Name
from revstep.compiler.pipeline import CompiledStep
from revstep.core.specs import Cotangents, Leaves
from revstep.distributed import launches
from revstep.distributed.halos import Finish, Halo
from revstep.distributed.mesh import Communicator
from revstep.runtime import function
from revstep.runtime.loop import Loop, Mask
from revstep.runtime.stepper import Outcome, Stepper
from revstep.tape.plan import Intermediates

_T = TypeVar("_T")


def refuse_transform() -> NoReturn:
    """Raise for anything but a first derivative in reverse mode."""
    raise NotImplementedError(
        "a loop over a DTensor has only first derivatives in reverse mode, and no torch.func "
        "transforms; use backward() or torch.autograd.grad without create_graph"
    )


def interleaved(by_block: Sequence[Sequence[_T]]) -> tuple[_T, ...]:
    """One list of each block's items."""
    return tuple(itertools.chain(*zip(*by_block, strict=True)))


@dataclass(frozen=True, kw_only=True, eq=False)
class ShardedLoop(Loop):
    """A loop over one rank's arrays. Every rank must run it with the same count of tape slots.

    Attributes:
        blocks: The steps of each of the rank's blocks.
        phases: The steps that give its terms of the totals. With any, it has a single block.
        active_leaves: For each leaf of the state, whether it has a cotangent on any rank.
        period: How many steps it takes between exchanges.
        halo: Those of the state's leaves.
        communicator: Of its mesh.
        holds_every_step: Whether all ranks' tapes do. Only then may a tape hold less than states.
    """

    blocks: Sequence[CompiledLoop]
    phases: Sequence[CompiledStep]
    active_leaves: Mask
    period: int
    halo: Halo
    communicator: Communicator
    holds_every_step: bool = True

    def run(self, inputs: Leaves) -> Leaves:
        """The state in `inputs` is completed in place."""
        return function.run(self, inputs)

    def forward(self, inputs: Leaves, needs_grad: Mask) -> "ShardedStepper":
        """It completes the first state."""
        count, masks = len(self.blocks), self.masks(needs_grad)
        steps = [own.forward(inputs[b::count], masks[b]) for b, own in enumerate(self.blocks)]
        stepper = ShardedStepper(self, steps, inputs[self.state_count :], masks[0])
        stepper.complete(inputs[: self.state_count], 0)
        return stepper

    def reverse(
        self, params: Leaves, needs_grad: Mask, residuals: Leaves, y_cotangents: Cotangents
    ) -> "ShardedStepper":
        """Cotangents are exchanged between runs, so they must be in their plain form."""
        count, masks = len(self.blocks), self.masks(needs_grad)
        steps = []
        for b, own in enumerate(self.blocks):
            kept = len(own.residual_leaves(own.active(masks[b])))
            given = (params[b::count], masks[b], residuals[:kept], y_cotangents[b::count])
            steps.append(own.reverse(*given))
            steps[-1].works_in_place = False
            residuals = residuals[kept:]
        return ShardedStepper(self, steps, params, masks[0])

    def jvp(self, has_tangent: Mask) -> Loop:
        """It has none."""
        refuse_transform()

    def vmap(self, is_batched: Mask, size: int) -> Loop:
        """It has none."""
        refuse_transform()

    def masks(self, needs_grad: Mask) -> list[Mask]:
        """Each block's. A leaf may depend on a source that only another block has."""
        mask = self.active_leaves + needs_grad[self.state_count :]
        return [mask[b :: len(self.blocks)] for b in range(len(self.blocks))]

    def tapes_less(self, needs_grad: Mask) -> tuple[list[bool] | None, Intermediates | None]:
        """A stepper's `taped_leaves` and `intermediates`. The phases may read any leaf."""
        if self.phases or not self.holds_every_step:
            return None, None
        pairs = list(zip(self.blocks, self.masks(needs_grad), strict=True))
        read = list(interleaved([own.taped_leaves(own.active(mask)) for own, mask in pairs]))
        own, mask = pairs[0]
        return read, own.intermediates(own.active(mask)) if len(pairs) == 1 else None


class ShardedStepper(Stepper):
    """Cuts each run at the exchanges, and hands the pieces to the blocks' compiled steppers."""

    def __init__(
        self, loop: ShardedLoop, steps: Sequence[Stepper], params: Leaves, needs_grad: Mask
    ) -> None:
        """`needs_grad` is that of any one block."""
        self._loop = loop
        self._steps = steps
        self._params = params
        self._needs_grad = needs_grad
        self._xs_gradients: dict[int, Tensor] = {}
        self.run_length = min(own.run_length for own in steps)
        is_alone = loop.halo.is_empty() and not loop.phases
        self._period = loop.steps if is_alone else loop.period

        count = len(steps)
        in_messages = {number % count for number in loop.halo.in_messages()}
        self._rims = sorted(in_messages) if count > 1 else [0]
        self._middles = [b for b in range(count) if b not in self._rims]

        first = loop.blocks[0]
        given = (params[loop.xs_count :], first.constants, first.state_specs[0].device)
        names = first.names_in(needs_grad)
        self._phases = [launches.Runner(c, Workspace(c, *given), names) for c in loop.phases]

    def taped_leaves(self) -> list[bool] | None:
        """Those of the blocks' steps."""
        return self._tapes_less()[0]

    def intermediates(self) -> Intermediates | None:
        """Those of a single block's steps."""
        return self._tapes_less()[1]

    def advance(self, state: Leaves, start: int, steps: int, record: Leaves | None) -> Leaves:
        """The state that it returns is complete, unless it is the last."""
        leaves, count = list(state), len(self._steps)
        finish: Finish | None = None
        for first, stop in self._pieces(start, start + steps):
            part = record and tuple(stack[first - start : stop - start] for stack in record)
            for group in (self._middles, self._rims):
                for b in group:
                    own = tuple(leaves[b::count]), first, stop - first, part and part[b::count]
                    leaves[b::count] = self._steps[b].advance(*own)
                if finish is not None:
                    finish()
                    finish = None
            if stop % self._period == 0 and stop < self._loop.steps:
                finish = self._start_completion(tuple(leaves), stop)
        if finish is not None:
            finish()
        return tuple(leaves)

    def complete(self, state: Leaves, t: int) -> None:
        """Give the state before step t its ghost cells and its totals, in place."""
        self._start_completion(state, t)()

    def finish(self, state: Leaves) -> Outcome:
        """No output counts as constant, as every rank must join the reverse pass."""
        count = len(self._steps)
        outcomes = [own.finish(state[b::count]) for b, own in enumerate(self._steps)]
        residuals = tuple(tensor for outcome in outcomes for tensor in outcome.residuals)
        return Outcome(interleaved([outcome.outputs for outcome in outcomes]), residuals=residuals)

    def reverse(self, cotangent: Cotangents, start: int, record: Leaves) -> Cotangents:
        """The cotangent that it returns is that of a state which is not yet complete."""
        leaves = list(cotangent)
        for first, stop in reversed(self._pieces(start, start + len(record[0]))):
            part = tuple(stack[first - start : stop - start] for stack in record)
            self._reverse_blocks(self._rims, leaves, first, part)
            finish = None
            if first % self._period == 0:
                self._reverse_totals(leaves, part, first)
                finish = self._loop.halo.start_fold(leaves, leaves)
            self._reverse_blocks(self._middles, leaves, first, part)
            if finish is not None:
                finish()
        return tuple(leaves)

    def gradients(self) -> Cotangents:
        """The blocks' own terms of them."""
        found = list(interleaved([own.gradients() for own in self._steps]))
        terms = list(self._xs_gradients.items())
        for phase in self._phases:
            terms += [(self._loop.xs_count + i, g) for i, g in phase.workspace.gradients().items()]
        for number, term in terms:
            so_far = found[number]
            found[number] = term if so_far is None else so_far + term
        return tuple(found)

    def _tapes_less(self) -> tuple[list[bool] | None, Intermediates | None]:
        return self._loop.tapes_less(interleaved([self._needs_grad] * len(self._steps)))

    def _pieces(self, start: int, stop: int) -> list[tuple[int, int]]:
        exchanges = range(start - start % self._period + self._period, stop, self._period)
        return list(itertools.pairwise([start, *exchanges, stop]))

    def _start_completion(self, state: Leaves, t: int) -> Finish:
        finish_fill = self._loop.halo.start_fill(state, state)

        def finish() -> None:
            finish_fill()
            if self._phases:
                launches.fill_totals(self._loop.communicator, self._phases, self._inputs(state, t))

        return finish

    def _inputs(self, state: Leaves, t: int) -> dict[Name, Tensor]:
        inputs = {(Kind.STATE, i): leaf for i, leaf in enumerate(state)}
        return inputs | {(Kind.X, i): self._params[i][t] for i in range(self._loop.xs_count)}

    def _reverse_blocks(
        self, blocks: list[int], leaves: list[Tensor | None], start: int, record: Leaves
    ) -> None:
        """Each active leaf gets a cotangent, even if a block's steps give it none."""
        count = len(self._steps)
        for b in blocks:
            found = self._steps[b].reverse(tuple(leaves[b::count]), start, record[b::count])
            for i, spec in enumerate(self._loop.blocks[b].state_specs):
                number, leaf = i * count + b, found[i]
                if not self._loop.active_leaves[number]:
                    leaf = None
                elif leaf is None:
                    leaf = torch.zeros(spec.shape, dtype=spec.dtype, device=spec.device)
                leaves[number] = leaf

    def _reverse_totals(self, leaves: list[Tensor | None], record: Leaves, t: int) -> None:
        if not self._phases:
            return
        cotangents = {(Kind.STATE, i): g for i, g in enumerate(leaves) if g is not None}
        for i in range(self._loop.xs_count):
            if self._needs_grad[len(leaves) + i]:
                if i not in self._xs_gradients:
                    self._xs_gradients[i] = torch.zeros_like(self._params[i])
                cotangents[Kind.X, i] = self._xs_gradients[i][t]
        inputs = self._inputs(tuple(stack[0] for stack in record), t)
        launches.reverse_totals(self._loop.communicator, self._phases, inputs, cotangents)
