"""A checked sparsity pattern, and what is derived from it once: its transpose and its levels."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from revstep.core import functorch, torch_private

_T = TypeVar("_T")

# Kept apart from the patterns, so that using one changes no state that a step can reach.
_derived: weakref.WeakKeyDictionary["Pattern", dict[Hashable, Any]] = weakref.WeakKeyDictionary()


class Level(NamedTuple):
    """Rows cut into pieces of bounded length, so that no row holds up the rest.

    Piece p sums entries offsets[p] to offsets[p + 1]. If targets[p] >= 0 it is that whole row.
    Otherwise it is partial sum ~targets[p]; a row's partial sums are consecutive, and are the
    entries of the next level.
    """

    offsets: Tensor
    targets: Tensor | None  # None if piece p is row p
    partials: int


@dataclass(eq=False)
class Pattern:
    """Kernels trust these arrays, so they are never shared with the caller or changed."""

    offsets: Tensor
    indices: Tensor  # from 0 to size − 1
    size: int
    reused: bool  # worth rearranging for speed
    values: Tensor | None = None  # the default weights, if not ones: signs, or a matrix's values
    order: Tensor | None = None  # entry j takes weights[order[j]]; None for weights[j]

    @property
    def rows(self) -> int:
        return self.offsets.shape[0] - 1

    @property
    def entries(self) -> int:
        return self.indices.shape[0]

    @property
    def device(self) -> torch.device:
        return self.indices.device

    def to(self, device: torch.device) -> "Pattern":
        if device == self.device:
            return self
        with functorch.outside_transforms(), torch.inference_mode(False):
            values = None if self.values is None else self.values.to(device)
            offsets, indices = self.offsets.to(device), self.indices.to(device)
        return replace(self, offsets=offsets, indices=indices, values=values)

    def once(self, key: Hashable, derive: Callable[[], _T]) -> _T:
        cache = _derived.setdefault(self, {})
        if key not in cache:
            # A caller's modes would record this work, or send new tensors to another device.
            with torch_private.disable_torch_function(), functorch.outside_transforms():
                derived = derive()
            if self.device.type == "cuda":  # its next user may be on another stream
                torch.cuda.current_stream(self.device).synchronize()
            cache[key] = derived
        result: _T = cache[key]
        return result

    def entry_rows(self) -> Tensor:
        return self.once("entry rows", lambda: torch.repeat_interleave(self.offsets.diff()))

    def transpose(self) -> "Pattern":
        return self.once("transpose", self._transpose)

    def repeated(self, count: int) -> "Pattern":
        """`count` copies down the diagonal, with no default weights."""

        def derive() -> Pattern:
            wide = count * max(self.size, self.rows + self.entries) >= 2**30
            dtype = torch.int64 if wide else self.indices.dtype
            starts = torch.arange(count, dtype=dtype, device=self.device)[:, None] * self.size
            offsets = offsets_of(self.offsets.diff().to(dtype).tile(count))
            return Pattern(offsets, (self.indices + starts).flatten(), count * self.size, False)

        return self.once(("repeated", count), derive)

    def levels(self, longest: int) -> list[Level]:
        return self.once(("levels", longest), lambda: _cut(self.offsets, None, longest))

    def weights(self, given: Tensor | None, dtype: torch.dtype) -> tuple[Tensor | None, ...]:
        """The weights to use, and the order to read them in."""
        if given is not None:
            return given, self.order
        values = self.values
        return None if values is None else self.once(dtype, lambda: values.to(dtype)), None

    def _transpose(self) -> "Pattern":
        order = self.indices.argsort(stable=True).to(self.indices.dtype)
        counts = torch.bincount(self.indices, minlength=self.size).to(order.dtype)
        values = None if self.values is None else self.values.index_select(0, order)
        rows = self.entry_rows().index_select(0, order)
        return Pattern(offsets_of(counts), rows, self.rows, self.reused, values, order)


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=lengths.dtype)])


def ranges(starts: Tensor, counts: Tensor, step: Tensor | int = 1) -> Tensor:
    """starts[i], starts[i] + step[i], ... (counts[i] of them), for each i in turn."""
    owner = torch.repeat_interleave(counts)
    rank = torch.arange(len(owner), dtype=owner.dtype, device=owner.device)
    rank -= offsets_of(counts).index_select(0, owner)
    rank *= step if isinstance(step, int) else step.index_select(0, owner)
    return starts.index_select(0, owner).add_(rank)


def _cut(offsets: Tensor, rows: Tensor | None, longest: int) -> list[Level]:
    lengths = offsets.diff()
    if int(lengths.max()) <= longest:
        return [Level(offsets, rows, 0)]
    if rows is None:
        rows = torch.arange(len(lengths), dtype=lengths.dtype, device=lengths.device)
    pieces, long = ((lengths + longest - 1) // longest).clamp_(min=1), lengths > longest
    partial = long.repeat_interleave(pieces)
    targets = torch.where(
        partial, -partial.cumsum(0, dtype=rows.dtype), rows.repeat_interleave(pieces)
    )
    bounds = torch.cat([ranges(offsets[:-1], pieces, longest), offsets[-1:]])
    level = Level(bounds, targets, int(partial.sum()))
    return [level, *_cut(offsets_of(pieces[long]), rows[long], longest)]
