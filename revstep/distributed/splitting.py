"""From a trace to the compiled graphs of a rank's blocks, or to the reason why there are none."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

import torch

from revstep.compiler.frontend.tracing import TraceResult
from revstep.compiler.ir.arrays import Kind, Name
from revstep.compiler.ir.graph import Graph, Output
from revstep.compiler.ir.tables import Points
from revstep.compiler.pipeline import CompiledStep
from revstep.core import cache, collector, progress
from revstep.core.backends import Backend
from revstep.core.errors import BackendUnavailableError, Unsupported
from revstep.distributed import extents
from revstep.distributed.indices import Region
from revstep.distributed.localize import LocalStep, localize
from revstep.distributed.mesh import Block, Rank, Split
from revstep.distributed.placement import CannotSplit, PlacedStep, place

OVERLAP_VARIABLE = "REVSTEP_OVERLAP"

# Cutting a shard has the ghost cells' work done three times, to hide their transfer. By the
# bandwidths of a GPU and its network, that pays for an exchange of so many bytes that is at most
# this share of the shard. A CPU takes longer over a cell than a network does.
_LEAST_OVERLAPPED_BYTES = 2**24
_MOST_OVERLAPPED_SHARE = 1 / 8


class BlockStep(NamedTuple):
    """A block's graphs, with the kernels of `local.graph` and of `local.phases`."""

    local: LocalStep
    code: CompiledStep
    phases: list[CompiledStep]


class SplitStep(NamedTuple):
    """A graph as one rank takes it.

    Attributes:
        placed: On the global shapes, with splits and totals.
        period: How many steps it takes between exchanges.
        blocks: Those of the rank.
    """

    placed: PlacedStep
    period: int
    blocks: dict[Block, BlockStep]

    def local_steps(self) -> dict[Block, LocalStep]:
        """The blocks' graphs."""
        return {block: own.local for block, own in self.blocks.items()}

    def needs(self) -> dict[Block, dict[Name, Region]]:
        """The cells of the inputs that each block needs, which other ranks must be told."""
        return {block: own.local.needed for block, own in self.blocks.items()}


_split_steps: cache.Table[SplitStep] = cache.Table(32)


def refuse(reason: str) -> NoReturn:
    """Raise the error for a step that has no local form. There is nothing to fall back to."""
    raise BackendUnavailableError(f"this step cannot be split across ranks: {reason}") from None


def point_lists(objects: Sequence[object]) -> tuple[bytes, ...]:
    """The cells in each of a trace's lists of points."""
    lists = (found for found in objects if isinstance(found, Points))
    return tuple(points.index.cpu().numpy().tobytes() for points in lists)


def overlap_setting() -> bool | None:
    """Whether the user has asked for exchanges to overlap with work, if they have said."""
    value = os.environ.get(OVERLAP_VARIABLE, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{OVERLAP_VARIABLE} must be 0 or 1, got {value!r:.60}; or leave it unset")
    return value == "1" if value else None


class Splitter(NamedTuple):
    """Splits the graphs of one trace for one rank.

    A `call` is the number of the instruction whose body a graph is. Refusals then name its line.
    """

    traced: TraceResult
    rank: Rank
    backend: Backend

    def refuse_unfused(self, unfused: Mapping[int, Unsupported], call: int | None = None) -> None:
        """Raise if any instruction cannot be fused."""
        for number, refusal in unfused.items():
            site = self.traced.sites[number if call is None else call]
            what = f"{site.describe()}," if site else "one of its calls"
            refuse(f"{what} cannot be fused, and only a step that fuses is split ({refusal})")

    def placed(
        self, graph: Graph, splits: Mapping[Name, Split], call: int | None = None
    ) -> PlacedStep:
        """A graph's placement, given those of its inputs and of any results."""
        try:
            return _placed(graph.outputs, tuple(splits.items()), self.rank.sizes)
        except CannotSplit as error:
            if call is None and (origin := graph.origins.calls.get(error.node)) is not None:
                call = origin.instruction
            site = None if call is None else self.traced.sites[call]
            refuse(f"{site.describe()}: {error}" if site else str(error))

    def split(self, placed: PlacedStep) -> SplitStep:
        """The rank's part of a placed graph, with this call's objects."""
        objects, overlaps = self.traced.objects, overlap_setting()
        key = (placed, self.rank, self.backend, self.traced.trace.device, overlaps)
        key_with_points = (*key, point_lists(objects))
        found = _split_steps.get(key_with_points)
        if found is None:
            found = _split_steps.put(key_with_points, self._split(placed, overlaps))
        blocks = {}
        for block, own in found.blocks.items():
            local = own.local._replace(objects=[*objects, *own.local.objects[len(objects) :]])
            blocks[block] = own._replace(local=local)
        return found._replace(blocks=blocks)

    @collector.paused()
    @progress.compiling("generating a step's kernels")
    def _split(self, placed: PlacedStep, overlaps: bool | None) -> SplitStep:
        trace, objects, sizes = self.traced.trace, self.traced.objects, self.rank.sizes
        is_step = any(array.kind is Kind.NEXT for array in placed.graph.results())
        period, rims = 1, (0,) * len(sizes)
        if is_step and not placed.phases:  # with which the ranks meet at every step
            period = extents.choose_period(placed, sizes, objects)
            ghosts = extents.ghosts(placed, sizes, objects, period)
            if overlaps or (overlaps is None and overlap_pays(ghosts, trace.device)):
                rims = ghosts.depths
        blocks = {}
        for block in self.rank.blocks(rims):
            local = localize(placed, block, objects, period, trace.device)
            main = local.graph.only(lambda array: is_step or array.kind is Kind.Y)
            graphs = (main, *local.phases)
            code, *phases = (_compiled(g.outputs, trace.dtype, self.backend) for g in graphs)
            blocks[block] = BlockStep(local, code, phases)
        return SplitStep(placed, period, blocks)


def overlap_pays(ghosts: extents.Ghosts, device: torch.device) -> bool:
    """Whether shards with such ghost cells are best cut into rims and a middle."""
    is_large = ghosts.nbytes >= _LEAST_OVERLAPPED_BYTES
    return device.type != "cpu" and is_large and ghosts.share <= _MOST_OVERLAPPED_SHARE


@cache.memoized(64)
@collector.paused()
def _placed(
    outputs: tuple[Output, ...], splits: tuple[tuple[Name, Split], ...], sizes: tuple[int, ...]
) -> PlacedStep:
    return place(Graph(outputs), dict(splits), sizes)


@cache.memoized(128)
def _compiled(outputs: tuple[Output, ...], dtype: torch.dtype, backend: Backend) -> CompiledStep:
    """New points often leave a block's graph as it was."""
    return CompiledStep(Graph(outputs), dtype, backend, strong_zero="fields")
