"""From a trace to one rank's compiled steps, or to the reason why the step cannot be split."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

import torch

from revstep.compiler.frontend import printing
from revstep.compiler.frontend.partition import partition
from revstep.compiler.frontend.tracing import TraceResult
from revstep.compiler.ir.arrays import Name
from revstep.compiler.ir.graph import Graph, Output
from revstep.compiler.ir.tables import Points
from revstep.compiler.passes.reshapes import cancel_reshapes
from revstep.compiler.pipeline import CompiledStep
from revstep.core import cache, collector, progress
from revstep.core.backends import Backend
from revstep.core.errors import BackendUnavailableError
from revstep.distributed import extents
from revstep.distributed.localize import LocalStep, localize
from revstep.distributed.mesh import Rank, Split
from revstep.distributed.placement import CannotSplit, PlacedStep, place


class SplitStep(NamedTuple):
    """A step as one rank takes it.

    Attributes:
        listing: The text of its trace, which is the same on every rank.
        whole: Its graph on the global shapes.
        placed: The same, with splits and totals.
        period: How many steps it takes between exchanges.
        local: The rank's graphs.
        code: The kernels of `local.graph`.
        phases: Those of `local.phases`.
    """

    listing: str
    whole: Graph
    placed: PlacedStep
    period: int
    local: LocalStep
    code: CompiledStep
    phases: list[CompiledStep]


_split_steps: cache.Table[SplitStep] = cache.Table(16)


def refuse(reason: str) -> NoReturn:
    """Raise the error for a step that has no local form. There is nothing to fall back to."""
    raise BackendUnavailableError(f"this step cannot be split across ranks: {reason}") from None


def point_lists(objects: Sequence[object]) -> tuple[bytes, ...]:
    """The cells in each of a trace's lists of points."""
    lists = (found for found in objects if isinstance(found, Points))
    return tuple(points.index.cpu().numpy().tobytes() for points in lists)


def split_step(
    traced: TraceResult, splits: Mapping[Name, Split], rank: Rank, backend: Backend
) -> SplitStep:
    """The part of a traced step that a rank takes, given how its inputs are split."""
    key = (traced.trace, tuple(splits.items()), rank, backend, point_lists(traced.objects))
    found = _split_steps.get(key)
    if found is None:
        found = _split_steps.put(key, _split(traced, splits, rank, backend))
    objects = [*traced.objects, *found.local.objects[len(traced.objects) :]]
    return found._replace(local=found.local._replace(objects=objects))


@collector.paused()
@progress.compiling("generating a step's kernels")
def _split(
    traced: TraceResult, splits: Mapping[Name, Split], rank: Rank, backend: Backend
) -> SplitStep:
    whole = _whole_graph(traced)
    try:
        placed = place(whole, splits, rank.sizes)
    except CannotSplit as error:
        origin = whole.origins.calls.get(error.node)
        site = traced.sites[origin.instruction] if origin else None
        refuse(f"{site.describe()}: {error}" if site else str(error))
    period = extents.choose_period(placed, rank, traced.objects)
    local = localize(placed, rank, traced.objects, period, traced.trace.device)
    graphs = (local.graph, *local.phases)
    code, *phases = (_compiled(graph.outputs, traced.trace.dtype, backend) for graph in graphs)
    listing = printing.dump(traced.trace).replace(str(traced.trace.device), "device")
    return SplitStep(listing, whole, placed, period, local, code, phases)


def _whole_graph(traced: TraceResult) -> Graph:
    if traced.trace.leaves > len(traced.call.state.specs):
        if traced.has_checks:
            refuse("it asserts something of its values; make that check outside the loop")
        refuse("it draws random numbers; draw them before the loop, and pass them as sharded xs")
    found = partition(traced.trace, strong_zero=traced.strong_zero)
    for number, refusal in found.unfused.items():
        site = traced.sites[number]
        call = site.describe() if site else "one of its calls"
        refuse(f"{call} cannot be fused, and only a step that fuses whole is split ({refusal})")
    if found.whole is None:
        refuse("a leaf of the state or y is empty, or has a device or dtype that kernels lack")
    return cancel_reshapes(found.whole)


@cache.memoized(64)
def _compiled(outputs: tuple[Output, ...], dtype: torch.dtype, backend: Backend) -> CompiledStep:
    """New points often leave a rank's graph as it was."""
    return CompiledStep(Graph(outputs), dtype, backend, strong_zero=True)
