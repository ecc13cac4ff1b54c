"""Runs a block's graph once, forward or in reverse, outside any time loop."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from revstep.compiler.executor.fallback import forward_kernel, reverse_kernel
from revstep.compiler.executor.workspace import Workspace
from revstep.compiler.ir.arrays import Kind, Name, Names
from revstep.compiler.pipeline import CompiledStep, Kernel
from revstep.distributed.mesh import Communicator
from revstep.kernels.routine import Launcher

_INPUT_KINDS = {Kind.STATE_GRAD: Kind.STATE, Kind.X_GRAD: Kind.X}


class Runner:
    """Runs the kernels of a graph that writes only ys, for one pass.

    Attributes:
        workspace: Has its parameters, and sums their gradients.
        ys: The numbers of those that it writes.
    """

    def __init__(self, code: CompiledStep, workspace: Workspace, needs_grad: Names) -> None:
        self.workspace = workspace
        self.ys = [number for _, number in code.results]
        self._code = code
        self._active = needs_grad
        self._launchers: dict[Kernel, Launcher] = {}

    def forward(self, inputs: Mapping[Name, Tensor], ys: Mapping[int, Tensor]) -> None:
        """Write the ys."""
        results = {(Kind.Y, number): y for number, y in ys.items()}
        self._run(forward_kernel(self._code, with_y=True), inputs, results)

    def reverse(
        self, inputs: Mapping[Name, Tensor], seeds: Mapping[int, Tensor]
    ) -> dict[Name, Tensor]:
        """The cotangents that those of some ys give the state and x, by the inputs' names."""
        seeded = frozenset((Kind.Y, number) for number in seeds)
        reverse = reverse_kernel(self._code, self._active | seeded, seeded)
        if reverse is None:
            return {}
        results = {
            array.name: self.workspace.empty(array.shape, array.dtype)
            for array in reverse.kernel.arguments
            if array.kind in _INPUT_KINDS
        }
        given = {(Kind.Y_GRAD, number): seed for number, seed in seeds.items()}
        self._run(reverse.kernel, {**inputs, **given}, results)
        return {(_INPUT_KINDS[kind], number): g for (kind, number), g in results.items()}

    def _run(
        self, kernel: Kernel, inputs: Mapping[Name, Tensor], results: Mapping[Name, Tensor]
    ) -> None:
        tensors = {}
        for array in kernel.arguments:
            if array.name in results:
                tensors[array.name] = results[array.name]
            elif array.name in inputs:
                tensors[array.name] = self.workspace.native(inputs[array.name], array.dtype)
        if kernel not in self._launchers:
            self._launchers[kernel] = self.workspace.launcher(kernel, list(tensors))
        self._launchers[kernel](list(tensors.values()))


def fill_totals(
    communicator: Communicator, phases: Sequence[Runner], inputs: Mapping[Name, Tensor]
) -> None:
    """Write the totals, which are among the state's leaves in `inputs`."""
    for phase in phases:
        terms = {number: inputs[Kind.STATE, number] for number in phase.ys}
        phase.forward(inputs, terms)
        communicator.sum(list(terms.values()))


def reverse_totals(
    communicator: Communicator,
    phases: Sequence[Runner],
    inputs: Mapping[Name, Tensor],
    cotangents: Mapping[Name, Tensor],
) -> None:
    """The transpose of `fill_totals`, in place. Every rank must have the same `cotangents`."""
    for phase in reversed(phases):
        seeds = {n: cotangents[Kind.STATE, n] for n in phase.ys if (Kind.STATE, n) in cotangents}
        if not seeds:
            continue
        communicator.sum(list(seeds.values()))
        for name, term in phase.reverse(inputs, seeds).items():
            if name in cotangents:
                cotangents[name].add_(term.to(cotangents[name].device))
        for seed in seeds.values():
            seed.zero_()
