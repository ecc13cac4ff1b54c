"""Checks that a custom Function gives in the reverse pass what it gave in the forward pass.

Its Python runs again, and may read a variable that has changed since, or draw at some steps only.
So each pass notes two sums of its results at every step, and the passes are compared at the end.
A result with a NaN or an infinity is not compared.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from revstep.compiler.executor.partial.program import Part, Program, TorchPart
from revstep.core import checks, devices, torch_private
from revstep.core.tensors import as_real
from revstep.kernels.transfer import upload

# Sums may be ordered differently in a replay, by a GPU's atomics or by another count of threads.
_ROUNDINGS = 64

# Sums go into the table this many at a time, as each write costs more than the sum itself.
_MOST_PENDING = 128

_DIFFERS = (
    "a custom Function in {} gave another result when it was run again for the backward pass, so "
    "its gradient would be wrong. It must not draw random numbers, or read a variable that changes "
    "before backward; pass such values as arguments."
)


class ResultSums:
    """By step and by result of an opaque part: the sum of its cells, and that of their sizes."""

    def __init__(self, program: Program, steps: int) -> None:
        self._results = {part: part.outputs for part in opaque_parts(program)}
        numbers = [number for outputs in self._results.values() for number in outputs]
        self._columns = {number: column for column, number in enumerate(numbers)}
        shape = (max(1, steps), len(numbers), 2)
        self._table = torch.full(shape, torch.nan, dtype=torch.float64, device=program.device)
        specs = (program.specs[number] for number in numbers)
        epsilons = [torch.finfo(spec.dtype).eps for spec in specs if spec.is_differentiable]
        self._tolerance = _ROUNDINGS * max(epsilons, default=0)
        self._places: list[tuple[int, int]] = []  # of the sums that are not yet in the table
        self._sums: list[Tensor] = []

    def note(self, t: int, parts: Iterable[Part], values: dict[int, Tensor]) -> None:
        """Note the results of those of `parts` that are opaque, which have run at step t."""
        for part in parts:
            for number in self._results.get(part, ()):
                cells = upload(_as_floats(values[number]), self._table.device)
                self._places.append((t, self._columns[number]))
                self._sums += (cells.sum(), cells.abs().sum())
        if len(self._places) >= _MOST_PENDING:
            self.table()

    def table(self) -> Tensor:
        """All the sums so far. They are NaN where a part has not run."""
        if self._places:
            while len(self._table) <= max(t for t, _ in self._places):  # a count may be unknown
                self._table = torch.cat([self._table, torch.full_like(self._table, torch.nan)])
            places = upload(torch.tensor(self._places, device="cpu"), self._table.device)
            rows, columns = places.unbind(1)
            self._table[rows, columns] = torch.stack(self._sums).view(-1, 2).double()
            self._places, self._sums = [], []
        return self._table

    def compare(self, forward: Tensor) -> None:
        """Raise unless this pass agrees with the forward pass, whose table that is."""
        steps = min(len(self.table()), len(forward))
        forward = forward[:steps]
        differs = (self._table[:steps] - forward).abs() > self._tolerance * forward[..., 1:]
        if devices.is_capturing(differs.device):
            torch_private.assert_async(~differs.any(), _DIFFERS.format("a step"))
        elif differs.any():
            raise RuntimeError(_DIFFERS.format(f"step {int(differs.nonzero()[0, 0])}"))


def opaque_parts(program: Program) -> list[Part]:
    """The parts that run the user's own code."""
    return [part for part in program.parts if isinstance(part, TorchPart) and part.is_opaque]


def _as_floats(tensor: Tensor) -> Tensor:
    real = as_real(tensor)
    return real if real.dtype in checks.FLOATS else real.double()
