"""One rank's loop: its compiled steps, with exchanges and sums over the mesh between them.

A state is *complete* if it has its ghost cells and its totals. The state before step t is completed
whenever t is a multiple of the period, as soon as it is made. So the tape holds only states that a
step can start from, and a recomputation repeats the same exchanges and gets the same bits. The
reverse pass applies the transpose of that completion, once it has reversed step t.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor

from revstep.compiler.executor.compiled import CompiledLoop
from revstep.compiler.executor.fallback import forward_kernel, reverse_kernel
from revstep.compiler.executor.workspace import Workspace
from revstep.compiler.ir.arrays import Kind, Name, Names
from revstep.compiler.pipeline import CompiledStep, Kernel
from revstep.core.specs import Cotangents, Leaves
from revstep.distributed.halos import Halo
from revstep.distributed.mesh import Communicator
from revstep.kernels.routine import Launcher
from revstep.runtime import function
from revstep.runtime.loop import Loop, Mask
from revstep.runtime.stepper import Outcome, Stepper
from revstep.tape.plan import Intermediates


def refuse_transform() -> NoReturn:
    """Raise for anything but a first derivative in reverse mode."""
    raise NotImplementedError(
        "a loop over a DTensor has only first derivatives in reverse mode, and no torch.func "
        "transforms; use backward() or torch.autograd.grad without create_graph"
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class ShardedLoop(Loop):
    """A loop over one rank's arrays. Every rank must run it with the same count of tape slots.

    Attributes:
        local: The rank's steps.
        phases: The steps that give its terms of the totals.
        active_leaves: For each leaf of the state, whether it has a cotangent on any rank.
        period: How many steps it takes between exchanges.
        halo: Those of the state's leaves.
        communicator: Of its mesh.
        holds_every_step: Whether all ranks' tapes do. Only then may a tape hold less than states.
    """

    local: CompiledLoop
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
        needs_grad = self.local_mask(needs_grad)
        params = inputs[self.state_count :]
        stepper = ShardedStepper(self, self.local.forward(inputs, needs_grad), params, needs_grad)
        stepper.complete(inputs[: self.state_count], 0)
        return stepper

    def reverse(
        self, params: Leaves, needs_grad: Mask, residuals: Leaves, y_cotangents: Cotangents
    ) -> "ShardedStepper":
        """Cotangents are exchanged between runs, so they must be in their plain form."""
        needs_grad = self.local_mask(needs_grad)
        steps = self.local.reverse(params, needs_grad, residuals, y_cotangents)
        steps.works_in_place = False
        return ShardedStepper(self, steps, params, needs_grad)

    def jvp(self, has_tangent: Mask) -> Loop:
        """It has none."""
        refuse_transform()

    def vmap(self, is_batched: Mask, size: int) -> Loop:
        """It has none."""
        refuse_transform()

    def local_mask(self, needs_grad: Mask) -> Mask:
        """A leaf may depend on a source that only another rank has."""
        return self.active_leaves + needs_grad[self.state_count :]


class _Phase:
    """Runs the kernels that give a rank's terms of some totals, for one pass."""

    def __init__(self, code: CompiledStep, workspace: Workspace, needs_grad: Names) -> None:
        self.workspace = workspace
        self.totals = [number for _, number in code.results]
        self._code = code
        self._active = needs_grad
        self._launchers: dict[Kernel, Launcher] = {}

    def forward(self, inputs: dict[Name, Tensor], terms: dict[Name, Tensor]) -> None:
        self._run(forward_kernel(self._code, with_y=True), inputs, terms)

    def reverse(self, inputs: dict[Name, Tensor], seeds: dict[Name, Tensor]) -> dict[Name, Tensor]:
        """The cotangents that the totals' give the state and x."""
        seeded = frozenset((Kind.Y, number) for _, number in seeds)
        reverse = reverse_kernel(self._code, self._active | seeded, seeded)
        if reverse is None:
            return {}
        results = {
            array.name: self.workspace.empty(array.shape, array.dtype)
            for array in reverse.kernel.arguments
            if array.kind in (Kind.STATE_GRAD, Kind.X_GRAD)
        }
        self._run(reverse.kernel, inputs | seeds, results)
        return results

    def _run(self, kernel: Kernel, inputs: dict[Name, Tensor], results: dict[Name, Tensor]) -> None:
        tensors = {}
        for array in kernel.arguments:
            if array.name in results:
                tensors[array.name] = results[array.name]
            elif array.name in inputs:
                tensors[array.name] = self.workspace.native(inputs[array.name], array.dtype)
        if kernel not in self._launchers:
            self._launchers[kernel] = self.workspace.launcher(kernel, list(tensors))
        self._launchers[kernel](list(tensors.values()))


class ShardedStepper(Stepper):
    """Cuts each run at the exchanges, and hands the pieces to the rank's compiled stepper."""

    def __init__(self, loop: ShardedLoop, steps: Stepper, params: Leaves, needs_grad: Mask) -> None:
        self._loop = loop
        self._steps = steps
        self._params = params
        self._xs_gradients: dict[int, Tensor] = {}
        self.run_length = steps.run_length
        is_alone = loop.halo.is_empty() and not loop.phases
        self._period = loop.steps if is_alone else loop.period

        local = loop.local
        names = local.names_in(needs_grad)
        device = local.state_specs[0].device
        self._phases = [
            _Phase(code, Workspace(code, params[loop.xs_count :], local.constants, device), names)
            for code in loop.phases
        ]

    def taped_leaves(self) -> list[bool] | None:
        """The phases' adjoints may read any leaf."""
        return self._steps.taped_leaves() if self._may_tape_less() else None

    def intermediates(self) -> Intermediates | None:
        """Those of the rank's steps."""
        return self._steps.intermediates() if self._may_tape_less() else None

    def advance(self, state: Leaves, start: int, steps: int, record: Leaves | None) -> Leaves:
        """The state that it returns is complete, unless it is the last."""
        for first, stop in self._pieces(start, start + steps):
            part = record and tuple(stack[first - start : stop - start] for stack in record)
            state = self._steps.advance(state, first, stop - first, part)
            if stop % self._period == 0 and stop < self._loop.steps:
                self.complete(state, stop)
        return state

    def complete(self, state: Leaves, t: int) -> None:
        """Give the state before step t its ghost cells and its totals, in place."""
        self._loop.halo.fill(state, state)
        for phase in self._phases:
            terms = {(Kind.Y, number): state[number] for number in phase.totals}
            phase.forward(self._inputs(state, t), terms)
            self._loop.communicator.sum(list(terms.values()))

    def finish(self, state: Leaves) -> Outcome:
        """No output counts as constant, as every rank must join the reverse pass."""
        return self._steps.finish(state)._replace(constant=())

    def reverse(self, cotangent: Cotangents, start: int, record: Leaves) -> Cotangents:
        """The cotangent that it returns is that of a state which is not yet complete."""
        for first, stop in reversed(self._pieces(start, start + len(record[0]))):
            part = tuple(stack[first - start : stop - start] for stack in record)
            cotangent = self._dense(self._steps.reverse(cotangent, first, part))
            if first % self._period == 0:
                self._reverse_completion(cotangent, tuple(stack[0] for stack in part), first)
        return cotangent

    def gradients(self) -> Cotangents:
        """The rank's own terms of them."""
        found = list(self._steps.gradients())
        terms = list(self._xs_gradients.items())
        for phase in self._phases:
            terms += [(self._loop.xs_count + i, g) for i, g in phase.workspace.gradients().items()]
        for number, term in terms:
            so_far = found[number]
            found[number] = term if so_far is None else so_far + term
        return tuple(found)

    def _may_tape_less(self) -> bool:
        return self._loop.holds_every_step and not self._phases

    def _pieces(self, start: int, stop: int) -> list[tuple[int, int]]:
        exchanges = range(start - start % self._period + self._period, stop, self._period)
        return list(itertools.pairwise([start, *exchanges, stop]))

    def _inputs(self, state: Leaves, t: int) -> dict[Name, Tensor]:
        inputs = {(Kind.STATE, i): leaf for i, leaf in enumerate(state)}
        return inputs | {(Kind.X, i): self._params[i][t] for i in range(self._loop.xs_count)}

    def _dense(self, cotangent: Cotangents) -> Cotangents:
        """Zeros for each active leaf that this rank's steps have given no cotangent."""
        loop = self._loop
        found: list[Tensor | None] = []
        for leaf, spec, is_active in zip(
            cotangent, loop.local.state_specs, loop.active_leaves, strict=True
        ):
            if is_active and leaf is None:
                leaf = torch.zeros(spec.shape, dtype=spec.dtype, device=spec.device)
            found.append(leaf if is_active else None)
        return tuple(found)

    def _reverse_completion(self, cotangent: Cotangents, state: Leaves, t: int) -> None:
        for phase in reversed(self._phases):
            seeds = {(Kind.Y_GRAD, n): g for n in phase.totals if (g := cotangent[n]) is not None}
            if not seeds:
                continue
            self._loop.communicator.sum(list(seeds.values()))
            for (kind, number), term in phase.reverse(self._inputs(state, t), seeds).items():
                if kind is Kind.X_GRAD:
                    if number not in self._xs_gradients:
                        self._xs_gradients[number] = torch.zeros_like(self._params[number])
                    self._xs_gradients[number][t] += term.to(self._params[number].device)
                elif (total := cotangent[number]) is not None:
                    total.add_(term)
            for seed in seeds.values():
                seed.zero_()
        self._loop.halo.fold(cotangent, cotangent)
