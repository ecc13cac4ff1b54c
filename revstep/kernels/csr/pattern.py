"""A checked sparsity pattern, and what is derived from it once: its transpose and its levels.

Pickles of format 1 name `Pattern` in this module, and its fields.
"""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from revstep.core import cache, functorch, torch_private
from revstep.kernels.csr.levels import Level, offsets_of, split_rows

_T = TypeVar("_T")
_Derived: TypeAlias = "weakref.WeakKeyDictionary[Pattern, dict[Hashable, object]]"

# Kept apart from the patterns, so that using one changes no state that a step can reach.
_derived_on_host: _Derived = cache.weak_table()

# These last as long as their pattern, and `release_memory` leaves them: a launch on another
# stream, or a CUDA graph that the caller has captured, may hold their bare addresses.
_derived_on_device: _Derived = weakref.WeakKeyDictionary()


class Weights(NamedTuple):
    """Entry j of a pattern has the weight values[order[j]]."""

    values: Tensor | None  # None for ones
    order: Tensor | None  # None for values[j]


@dataclass(eq=False)
class Pattern:
    """The rows of a CSR matrix.

    Kernels trust these arrays, so they are never shared with the caller or changed.
    """

    offsets: Tensor
    indices: Tensor  # from 0 to size − 1
    size: int
    reused: bool  # worth rearranging for speed
    values: Tensor | None = None  # the default weights, if not ones: signs, or a matrix's values
    order: Tensor | None = None  # entry j takes weights[order[j]]; None for weights[j]

    @property
    def rows(self) -> int:
        """The count of rows, which is the size of a gather's result."""
        return self.offsets.shape[0] - 1

    @property
    def entries(self) -> int:
        """The count of indices."""
        return self.indices.shape[0]

    @property
    def device(self) -> torch.device:
        """Where its arrays are."""
        return self.indices.device

    def to(self, device: torch.device) -> "Pattern":
        """The same rows on `device`."""
        if device == self.device:
            return self
        with functorch.outside_transforms(), torch.inference_mode(False):
            return replace(
                self,
                offsets=self.offsets.to(device),
                indices=self.indices.to(device),
                values=None if self.values is None else self.values.to(device),
            )

    def once(self, key: Hashable, derive: Callable[[], _T]) -> _T:
        """The result of `derive`, cached under `key`. Hold on to it while its address is in use."""
        table = _derived_on_host if self.indices.is_cpu else _derived_on_device
        derived = table.setdefault(self, {})
        if key not in derived:
            # A caller's modes would record this work, or send new tensors to another device.
            with torch_private.disable_torch_function(), functorch.outside_transforms():
                result = derive()
            if self.device.type == "cuda":  # its next user may be on another stream
                torch.cuda.current_stream(self.device).synchronize()
            derived.setdefault(key, result)  # another thread's result may be in use already
        return cast(_T, derived[key])

    def entry_rows(self) -> Tensor:
        """The row of each entry."""
        return self.once("entry rows", lambda: torch.repeat_interleave(self.offsets.diff()))

    def transpose(self) -> "Pattern":
        """The transposed matrix. Its `order` lets it take weights in this one's order."""
        return self.once("transpose", self._transpose)

    def repeated(self, count: int) -> "Pattern":
        """`count` copies down the diagonal, with no default weights."""
        return self.once(("repeated", count), lambda: self._repeated(count))

    def levels(self, longest: int) -> list[Level]:
        """The rows cut into pieces of at most `longest` entries."""
        return self.once(("levels", longest), lambda: split_rows(self.offsets, longest))

    def weights(self, given: Tensor | None, dtype: torch.dtype) -> Weights:
        """The caller's weights if there are any, and otherwise the default ones in `dtype`."""
        if given is not None:
            return Weights(given, self.order)
        values = self.values
        if values is None:
            return Weights(None, None)
        return Weights(self.once(dtype, lambda: values.to(dtype)), None)

    def _transpose(self) -> "Pattern":
        order = self.indices.argsort(stable=True).to(self.indices.dtype)
        counts = torch.bincount(self.indices, minlength=self.size).to(order.dtype)
        values = None if self.values is None else self.values.index_select(0, order)
        rows = self.entry_rows().index_select(0, order)
        return Pattern(offsets_of(counts), rows, self.rows, self.reused, values, order)

    def _repeated(self, count: int) -> "Pattern":
        needs_int64 = count * max(self.size, self.rows + self.entries) >= 2**30
        dtype = torch.int64 if needs_int64 else self.indices.dtype
        starts = torch.arange(count, dtype=dtype, device=self.device)[:, None] * self.size
        offsets = offsets_of(self.offsets.diff().to(dtype).tile(count))
        return Pattern(offsets, (self.indices + starts).flatten(), count * self.size, reused=False)
