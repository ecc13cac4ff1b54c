"""Checks `every` and `at`, the arguments that choose the steps whose outputs a scan returns."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from revstep.core import checks, functorch
from revstep.kernels.transfer import upload
from revstep.runtime.call import Tree
from revstep.runtime.kept import Every, Kept, Listed


class Selection(NamedTuple):
    """The steps that a loop is to keep.

    Attributes:
        kept: Each of them once, in order.
        order: If the user listed them otherwise, the entry for each item of that list.
    """

    kept: Kept
    order: list[int] | None = None

    def check_count(self, steps: int) -> None:
        """Raise if a listed step is not among so many."""
        if isinstance(self.kept, Listed) and self.kept.before(steps) < len(self.kept.numbers):
            raise ValueError(
                f"at has step {self.kept.numbers[-1]}, but the scan takes {steps}; steps count "
                "from 1, so take more of them or leave that one out"
            )

    def arranged(self, ys: Any) -> Any:
        """The stacks of the kept steps' ys, in the user's order."""
        if self.order is None or ys is None:
            return ys
        form = Tree("y", ys)
        order = torch.tensor(self.order, device="cpu")
        stacks = (stack.index_select(0, upload(order, stack.device)) for stack in form.flatten(ys))
        return form.unflatten(tuple(stacks))


def checked(every: int, at: Iterable[int] | None) -> Selection:
    """The selection that the user's arguments stand for. `every` is known to be positive."""
    if at is None:
        return Selection(Every(every))
    if every != 1:
        raise ValueError(f"pass at or every, not both; got every={every}")
    numbers = _integers(at)
    if numbers and min(numbers) < 1:
        raise ValueError(
            f"at has step {min(numbers)}, but steps count from 1: step n gives the output after n "
            "steps. For the first state, use the one that you passed"
        )
    kept = Listed(tuple(sorted(set(numbers))))
    if numbers == list(kept.numbers):
        return Selection(kept)
    return Selection(kept, [kept.before(number - 1) for number in numbers])


def _integers(at: Any) -> list[int]:
    cure = "pass a list of whole numbers, as in at=[3, 7, 19]"
    if isinstance(at, Tensor):
        if functorch.is_batched(at):
            raise NotImplementedError("vmap cannot map over at; every member keeps the same steps")
        at = functorch.example_value(at)
    if isinstance(at, Tensor | np.ndarray):
        if at.ndim != 1:
            raise ValueError(f"at must have one axis, got shape {tuple(at.shape)}; {cure}")
        at = at.tolist()
    if isinstance(at, str | bytes | dict | set | frozenset) or not isinstance(at, Iterable):
        raise TypeError(f"at must be a sequence of steps, got {at!r:.60}; {cure}")
    return [checks.integer(f"at[{i}]", item, least=-(2**63)) for i, item in enumerate(at)]
