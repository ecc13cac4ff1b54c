"""Checks that a custom Function gives in the reverse pass what it gave in the forward pass.

Its Python runs again, and may read a variable that has changed since, or draw at some steps only.
So each pass notes two sums of its results at every step, and the passes are compared at the end.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from revstep.compiler.executor.partial.program import Part, Program, TorchPart

# Sums may be ordered differently in a replay, by a GPU's atomics or by another count of threads.
_ROUNDINGS = 64


class ResultSums:
    """By step and by opaque part: the sum of its results, and that of their sizes.

    Attributes:
        table: Holds them. It is NaN where a part has not run.
    """

    def __init__(self, program: Program, steps: int) -> None:
        parts = opaque_parts(program)
        self._columns = {part: column for column, part in enumerate(parts)}
        shape = (steps, len(parts), 2)
        self.table = torch.full(shape, torch.nan, dtype=torch.float64, device=program.device)
        specs = [program.specs[number] for part in parts for number in part.outputs]
        epsilons = [torch.finfo(spec.dtype).eps for spec in specs if spec.is_differentiable]
        self._tolerance = _ROUNDINGS * max(epsilons, default=0)

    def note(self, t: int, parts: Iterable[Part], values: dict[int, Tensor]) -> None:
        """Note the results of those of `parts` that are opaque, which have run at step t."""
        for part in filter(self._columns.__contains__, parts):
            cells = [_as_reals(values[number]).to(self.table) for number in part.outputs]
            finite = torch.cat(cells).nan_to_num(0, 0, 0)
            self.table[t, self._columns[part]] = torch.stack([finite.sum(), finite.abs().sum()])

    def compare(self, forward: Tensor) -> None:
        """Raise unless this pass agrees with the forward pass, whose table that is."""
        differs = (self.table - forward).abs() > self._tolerance * forward[..., 1:]
        if differs.any():
            t = int(differs.nonzero()[0, 0])
            raise RuntimeError(
                f"a custom Function in step {t} gave another result when it was run again for the "
                "backward pass, so its gradient would be wrong. It must not draw random numbers, "
                "or read a variable that changes before backward; pass such values as arguments."
            )


def opaque_parts(program: Program) -> list[Part]:
    """The parts that run the user's own code."""
    return [part for part in program.parts if isinstance(part, TorchPart) and part.is_opaque]


def _as_reals(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten()
