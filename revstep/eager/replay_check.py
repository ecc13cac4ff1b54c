"""Compares the values that a reverse pass replays with those of the forward pass.

On a CPU each comparison is made at once. On a GPU the host would wait for it, so the verdicts stay
on the device until the pass ends, and the error is then the one that the first failure would have
raised. A comparison takes a dozen kernels, so those of small steps are made many at a time.
"""

import collections
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from revstep.core import devices
from revstep.core.specs import Leaves
from revstep.core.tensors import is_differentiable
from revstep.runtime.call import Call

# Sums may be ordered differently in a replay: by a GPU's atomics, or by another count of threads.
# So a result may differ by this many roundings of its largest value, though by no more than the
# given share of it, which matters for 16-bit dtypes.
_ROUNDINGS = 64
_LARGEST_SHARE = 1 / 64

# The comparisons that have not yet been made hold up to this much memory, and so many steps.
_MOST_PENDING_BYTES = 4 * 2**20
_MOST_PENDING_STEPS = 64


class _Pair(NamedTuple):
    t: int
    replayed: Tensor
    expected: Tensor


class ReplayCheck:
    """The comparisons of one reverse pass over a call's steps, from the last to the first.

    Attributes:
        defers: Whether a leaf of the state or of y is on a device that the host would wait for.
    """

    def __init__(self, call: Call) -> None:
        trees = [call.state, call.y] if call.y else [call.state]
        self._names = [name for tree in trees for name in tree.names]
        self._is_deferred = [
            devices.is_asynchronous(spec.device) and 0 not in spec.shape
            for tree in trees
            for spec in tree.specs
        ]
        self.defers = any(self._is_deferred)
        self._steps = call.steps
        self._pending: dict[int, list[_Pair]] = collections.defaultdict(list)  # by leaf
        self._pending_bytes = 0
        self._differs: dict[torch.device, Tensor] = {}  # by step and by leaf
        self._chains_match: dict[torch.device, Tensor] = {}

    def compare_step(self, t: int, replayed: Leaves, expected: Leaves) -> None:
        """Raise, now or in `check_steps`, if step t's results differ by more than rounding.

        They are the next state, and may go on with y.
        """
        for leaf, (new, old) in enumerate(zip(replayed, expected, strict=True)):
            if self._is_deferred[leaf]:
                self._defer(leaf, t, new, old)
            elif not torch.equal(new, old) and _differ(new.detach()[None], old.detach()[None]):
                refuse(t, f"gave another {self._names[leaf]}")
        if self._pending_bytes > _MOST_PENDING_BYTES:
            self._compare_pending()

    def compare_chain(self, replayed: Leaves, expected: Leaves) -> None:
        """Note for `chains_matched` whether a chain's results have the very same values."""
        for new, old in zip(replayed, expected, strict=True):
            matches = _same_cells(new.detach(), old.detach()).all()
            self._chains_match.setdefault(new.device, matches).logical_and_(matches)

    def chains_matched(self) -> bool:
        """Whether all that `compare_chain` was given did. It waits for the devices."""
        return all(self._chains_match.values())

    def check_steps(self) -> None:
        """Raise for the first deferred comparison that has failed. It waits for the devices."""
        self._compare_pending()
        failures = []
        for table in self._differs.values():
            if table.any():
                failures += table.nonzero().tolist()
        if failures:
            last = max(t for t, _ in failures)
            leaf = min(leaf for t, leaf in failures if t == last)
            refuse(last, f"gave another {self._names[leaf]}")

    def _defer(self, leaf: int, t: int, replayed: Tensor, expected: Tensor) -> None:
        pairs = self._pending[leaf]
        if pairs and (len(pairs) == _MOST_PENDING_STEPS or pairs[-1].t != t + 1):
            self._compare_pending()
        self._pending_bytes += 2 * expected.nbytes
        replayed = replayed.detach()
        if self._pending_bytes <= _MOST_PENDING_BYTES:  # it waits, and a backward may write to it
            replayed = replayed.clone()
        self._pending[leaf].append(_Pair(t, replayed, expected.detach()))

    def _compare_pending(self) -> None:
        """Each leaf's pairs are of consecutive steps."""
        for leaf, pairs in self._pending.items():
            steps, replayed, expected = zip(*reversed(pairs), strict=True)
            differs = _differ(_stacked(replayed), _stacked(expected))
            if differs.device not in self._differs:
                self._differs[differs.device] = differs.new_zeros(self._steps, len(self._names))
            self._differs[differs.device][steps[0] : steps[-1] + 1, leaf] = differs
        self._pending.clear()
        self._pending_bytes = 0


def are_equal(replayed: Tensor, expected: Tensor) -> bool:
    """Whether two tensors have the same values, NaNs included. It waits for their device."""
    return torch.equal(replayed, expected) or bool(_same_cells(replayed, expected).all())


def refuse(t: int, what: str) -> NoReturn:
    """Raise for step t, whose replay has done `what`."""
    raise RuntimeError(
        f"step {t} {what} when it was run again for the backward pass, so its gradient would be "
        "wrong. A step must not depend on a counter or other changing Python state, on NumPy's or "
        "Python's random numbers, or on a variable, mode or requires_grad that changes before "
        "backward. Carry such values in the state, or pass them as arguments or as scan's xs."
    )


def _stacked(tensors: Leaves) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)


def _same_cells(replayed: Tensor, expected: Tensor) -> Tensor:
    return (replayed == expected) | (replayed.isnan() & expected.isnan())


def _differ(replayed: Tensor, expected: Tensor) -> Tensor:
    """For each entry of two stacks, which are not empty, whether they differ by over rounding."""
    replayed, expected = (stack.reshape(len(stack), -1) for stack in (replayed, expected))
    if not is_differentiable(expected):
        return (replayed != expected).any(1)
    share = min(_ROUNDINGS * torch.finfo(expected.dtype).eps, _LARGEST_SHARE)
    if expected.itemsize == 1:  # PyTorch has no arithmetic on such floats
        replayed, expected = replayed.float(), expected.float()
    largest: Tensor = torch.linalg.vector_norm(expected.nan_to_num(0, 0, 0), torch.inf, dim=1)
    # A gap is NaN between equal infinities, and beside a NaN, which the last line sees to.
    gap: Tensor = torch.linalg.vector_norm((replayed - expected).nan_to_num_(0), torch.inf, dim=1)
    return (gap > share * largest) | (replayed.isnan() != expected.isnan()).any(1)
