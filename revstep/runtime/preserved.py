"""Keeps the reverse pass from reading parameters or xs that have changed since the forward pass.

Autograd's version counters miss writes through NumPy, `.data` or a raw pointer. A plain loop often
survives those, since it saves intermediates, but the reverse pass here computes them again. So a
small tensor is copied, which gives the right gradient. A large one gets a checksum, which costs no
memory to speak of and gives an error.
"""

import torch
from torch import Tensor

from revstep.core import functorch, torch_private
from revstep.core.checksum import checksum, words
from revstep.core.specs import Leaves

# Up to this size, one copy is quicker than two checksums and about as small.
_COPIED_BYTES = 2**16

_CHANGED = (
    "a tensor that the loop read (a captured one, an argument or xs) has been modified since the "
    "forward pass, through NumPy or .data; change it after backward, or give the loop a clone"
)


class Preserved:
    """Knows nothing but addresses: its tensors are saved with the tape, and freed with it."""

    def __init__(self) -> None:
        self._copied: list[bool] = []
        self._addresses: list[tuple[int, int]] = []  # of each parameter and its evidence

    def keep(self, params: Leaves) -> Leaves:
        """A copy or a checksum of each, to be saved last."""
        self._copied = [param.nbytes <= _COPIED_BYTES for param in params]
        pairs = zip(params, self._copied, strict=True)
        evidence = tuple(param.clone() if copied else checksum(param) for param, copied in pairs)
        self._addresses = [
            (p.data_ptr(), e.data_ptr()) for p, e in zip(params, evidence, strict=True)
        ]
        return evidence

    def restore(self, saved: Leaves, first: int, strict: bool) -> Leaves:
        """`saved` without the evidence, and with the parameters, from `first` on, as they were.

        With `strict`, a change is an error even where there is a copy.
        """
        end = len(saved) - len(self._copied)
        tensors = list(saved[:end])
        for i, (evidence, copied) in enumerate(zip(saved[end:], self._copied, strict=True)):
            param = tensors[first + i]
            if copied:
                tensors[first + i] = evidence
            if (strict or not copied) and not self._was_hooked(i, param, evidence):
                with torch.no_grad(), functorch.outside_transforms():
                    if copied:
                        _require_equal(words(param.contiguous()), words(evidence.contiguous()))
                    else:
                        _require_equal(checksum(param), evidence)
        return tuple(tensors)

    def _was_hooked(self, i: int, param: Tensor, evidence: Tensor) -> bool:
        """Whether a saved-tensor hook has stored both elsewhere, and perhaps rounded them."""
        address, own = self._addresses[i]
        return param.data_ptr() != address and evidence.data_ptr() != own


def _require_equal(now: Tensor, then: Tensor) -> None:
    if now.is_cuda and now.shape == then.shape:
        # As for an index out of range, so that the host does not wait.
        torch_private.assert_async((now == then).all(), _CHANGED)
    elif not now.is_meta and not torch.equal(now, then):
        raise RuntimeError(_CHANGED)
