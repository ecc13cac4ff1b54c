"""A graph over sharded fields as a differentiable function of a rank's shards.

It reads arrays of the kinds X and PARAM, and writes ys. Each call is a collective: an exchange of
ghost cells, an all-reduce for each phase of totals, and the rank's kernels.
"""

from collections.abc import Mapping, Set
from typing import Any

import torch
from torch import Tensor

from revstep.compiler.executor.workspace import Constants, Workspace
from revstep.compiler.ir.arrays import Kind, Name, Names
from revstep.compiler.ir.graph import Graph
from revstep.compiler.passes.activity import active_arrays
from revstep.core import cache, functorch
from revstep.core.specs import Cotangents, Leaves
from revstep.distributed import launches
from revstep.distributed.boundary import Boundary, Collect, Distribute, Layout, Needs, Result
from revstep.distributed.mesh import Communicator, Split
from revstep.distributed.splitting import Splitter


class ShardedGraph:
    """A graph whose inputs, and perhaps some ys, are split as in `splits`.

    Attributes:
        step: The rank's part of it.
        ys: Their layouts, in order.
    """

    def __init__(
        self, splitter: Splitter, graph: Graph, splits: Mapping[Name, Split], call: int | None
    ) -> None:
        """`call` is as for `Splitter`."""
        placed = splitter.placed(graph, splits, call)
        self.step = splitter.split(placed)
        self.ys = [Layout(y.shape, placed.arrays[y.name]) for y in graph.results()]
        self._traced = splitter.traced
        self._graph = graph
        arrays = (a for a in graph.inputs() if a.kind in (Kind.X, Kind.PARAM))
        self._inputs = {array.name: Layout(array.shape, splits[array.name]) for array in arrays}
        (self._own,) = self.step.blocks.values()

    @property
    def input_names(self) -> list[Name]:
        """Those of the tensors that it reads."""
        return list(self._inputs)

    def connect(self, communicator: Communicator, needs: Needs) -> None:
        """Plan the exchange, given what all ranks need."""
        self._boundary = Boundary(communicator, self._inputs, self.step.local_steps(), needs)

    def active_ys(self, needs_grad: Set[Name]) -> tuple[bool, ...]:
        """Whether each of its ys depends on an input in `needs_grad`."""
        active = _active(self._graph, frozenset(needs_grad & self._inputs.keys()))
        return tuple((Kind.Y, i) in active for i in range(len(self.ys)))

    def __call__(self, tensors: Mapping[Name, Tensor]) -> Leaves:
        """The shards of its ys, given at least those of its inputs."""
        names = self._inputs
        needs_grad = frozenset(name for name in names if functorch.needs_grad(tensors[name]))
        active = self.active_ys(needs_grad if torch.is_grad_enabled() else frozenset())
        arrays = Distribute.apply(self._boundary, *map(tensors.get, names)) if names else ()
        results = [
            Result((Kind.Y, i), layout, "a value of the step", active[i])
            for i, layout in enumerate(self.ys)
        ]
        ys = _Kernels.apply(self, needs_grad, *arrays)
        shards: Leaves = Collect.apply(self._boundary, results, *ys)
        return shards

    def forward(self, arrays: Leaves) -> tuple[Leaves, Leaves]:
        """The rank's arrays of ys, and the totals."""
        results = self._own.local.graph.results()
        device = self._traced.trace.device
        made = [torch.empty(a.shape, dtype=a.dtype, device=device) for a in results]
        count = len(results) - len(self.ys)
        totals, ys = tuple(made[:count]), tuple(made[count:])
        inputs = self._named(arrays, totals)
        main, *phases = self._runners(inputs, frozenset())
        launches.fill_totals(self._boundary.communicator, phases, inputs)
        main.forward(inputs, dict(enumerate(ys)))
        return ys, totals

    def reverse(
        self, arrays: Leaves, totals: Leaves, needs_grad: Names, seeds: Cotangents
    ) -> Cotangents:
        """The cotangents of the rank's arrays of inputs."""
        inputs = self._named(arrays, totals)
        needs_grad |= {(Kind.STATE, i) for i, t in enumerate(totals) if t.is_floating_point()}
        found = {name: torch.zeros_like(inputs[name]) for name in needs_grad}
        main, *phases = runners = self._runners(inputs, needs_grad)
        given = {number: seed for number, seed in enumerate(seeds) if seed is not None}
        for name, term in main.reverse(inputs, given).items():
            found[name] += term.to(found[name].device)
        launches.reverse_totals(self._boundary.communicator, phases, inputs, found)
        for runner in runners:
            for number, term in runner.workspace.gradients().items():
                found[Kind.PARAM, number] += term
        return tuple(map(found.get, self._inputs))

    def _named(self, arrays: Leaves, totals: Leaves) -> dict[Name, Tensor]:
        named = dict(zip(self._inputs, arrays, strict=True))
        return named | {(Kind.STATE, number): total for number, total in enumerate(totals)}

    def _runners(self, inputs: Mapping[Name, Tensor], needs_grad: Names) -> list[launches.Runner]:
        traced, own = self._traced, self._own
        unread = torch.empty(0)
        params = tuple(inputs.get((Kind.PARAM, i), unread) for i in range(len(traced.params)))
        given = (params, Constants(traced.scalars, own.local.objects), traced.trace.device)
        codes = (own.code, *own.phases)
        return [launches.Runner(code, Workspace(code, *given), needs_grad) for code in codes]


@cache.memoized(128)
def _active(graph: Graph, needs_grad: Names) -> Names:
    return active_arrays(graph, needs_grad)


class _Kernels(torch.autograd.Function):
    """From a rank's arrays of a graph's inputs to those of its ys."""

    @staticmethod
    def forward(ctx: Any, graph: ShardedGraph, needs_grad: Names, *arrays: Tensor) -> Leaves:
        ys, ctx.totals = graph.forward(arrays)
        ctx.graph, ctx.needs_grad = graph, needs_grad
        ctx.save_for_backward(*arrays)
        ctx.set_materialize_grads(False)
        return ys

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Cotangents:
        return None, None, *ctx.graph.reverse(ctx.saved_tensors, ctx.totals, ctx.needs_grad, seeds)
