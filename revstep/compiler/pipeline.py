"""A step's forward and reverse passes, each generated when it is first needed."""

import functools
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import torch

from revstep.compiler.codegen.binding import Pass
from revstep.compiler.codegen.c_pass import CPass
from revstep.compiler.codegen.triton_pass import TritonPass
from revstep.compiler.frontend.building import Step
from revstep.compiler.ir import graph, linear, views
from revstep.compiler.ir.graph import ZERO, Array, Name, Node, topological
from revstep.compiler.ir.views import Shape, View
from revstep.compiler.passes import adjoint, stages
from revstep.compiler.passes.lowering import ACCUMULATED
from revstep.compiler.passes.stages import Place
from revstep.core.backends import Backend

Names: TypeAlias = frozenset[Name]


class Reverse(NamedTuple):
    code: Pass
    gives: Names  # the state and x that get a cotangent, and the totals that are added to


class Total(NamedTuple):
    """Where the gradient of one view of a parameter is summed over the steps."""

    number: int
    param: int
    view: View
    shape: Shape
    frame: View | None  # places the cotangent in `view`'s cells


class CompiledStep:
    def __init__(self, step: Step, dtype: torch.dtype, backend: Backend, strong_zero: bool) -> None:
        self.step, self.dtype, self.backend, self.strong_zero = step, dtype, backend, strong_zero
        self.results = step.results
        self._parts = {
            name: list(linear.fields(value, step.shapes[name]))
            for name, value in step.results.items()
        }
        self._order = topological(v for parts in self._parts.values() for _, v in parts)
        self.emitter: type[CPass | TritonPass] = CPass if backend == "c" else TritonPass
        self.inputs = {v.detail[:2]: v for v in self._order if v.op == "array"}
        self.totals: dict[Node, Total] = {}
        for value in self._order:
            viewed = value.args[0] if value.op == "remap" else value
            if viewed.op == "array" and viewed.detail.kind == "param":
                view = views.identity(viewed.detail.shape) if viewed is value else value.detail
                frame, view = _framed(view, step.shapes.values())
                number, shape = viewed.detail.number, self.emitter.accumulator(view)
                self.totals[value] = Total(len(self.totals), number, view, shape, frame)
        self.loops = functools.cache(self._loops)
        self.forward = functools.cache(self._forward)
        self._reverses: dict[tuple[Names, Names], Reverse | None] = {}
        self.active = functools.cache(self._active)
        self.read_in_reverse = functools.cache(self._read_in_reverse)
        self._adjoint = functools.cache(self._differentiate)

    def _active(self, wanted: Names) -> Names:
        """`wanted`, with every leaf of the state and of y that some step makes depend on them."""
        while True:
            found = adjoint.dependents(self._order, wanted)
            parts = self._parts.items()
            more = wanted.union(name for name, ps in parts if any(v in found for _, v in ps))
            if more == wanted:
                return wanted
            wanted = more

    def _read_in_reverse(self, active: Names) -> Names:
        """The arrays that the reverse step reads, whichever results the loss uses."""
        _, bars = self._adjoint(active, active.intersection(self.results))
        return frozenset(v.detail[:2] for v in topological(bars.values()) if v.op == "array")

    def _loops(self, with_y: bool) -> list[stages.Loop]:
        results = [
            (Place(Array("next" if kind == "state" else kind, n, view.source), view), value)
            for (kind, n), parts in self._parts.items()
            for view, value in parts
            if with_y or kind == "state"
        ]
        return stages.cut(self._prepared(results))

    def _forward(self, with_y: bool) -> Pass:
        return self.emitter(self.loops(with_y), self.dtype)

    def _differentiate(self, active: Names, seeded: Names) -> tuple[Names, dict[Node, Node]]:
        """Seeds are added until they cover every leaf of the state that a cotangent reaches."""
        while True:
            seeds = [
                (value, linear.remap(graph.array(f"{kind}_seed", n, view.source), view))
                for kind, n in sorted(seeded)
                for view, value in self._parts[kind, n]
            ]
            bars = adjoint.differentiate(seeds, active, self.strong_zero)
            reached = (array.detail[:2] for array in bars if array not in self.totals)
            more = seeded.union(name for name in reached if name[0] == "state")
            if more == seeded:
                return seeded, bars
            seeded = more

    def reverse(self, active: Names, seeded: Names) -> Reverse | None:
        """The reverse step for cotangents of the results `seeded`. None if it has nothing to do."""
        seeded, bars = self._adjoint(active, seeded)
        if (active, seeded) not in self._reverses:
            self._reverses[active, seeded] = self._reverse(seeded, bars)
        return self._reverses[active, seeded]

    def _reverse(self, seeded: Names, bars: dict[Node, Node]) -> Reverse | None:
        carried = (name for name in sorted(seeded) if name[0] == "state")
        bars = {graph.array(*name, self.step.shapes[name]): ZERO for name in carried} | bars
        results, gives = [], set()
        for source, bar in bars.items():
            if (total := self.totals.get(source)) is not None:
                array = Array(ACCUMULATED, total.number, total.shape)
                results.append(
                    (Place(array, views.identity(total.view.shape)), linear.remap(bar, total.frame))
                )
                gives.add(array[:2])
            else:
                kind, number, shape = source.detail
                array = Array(f"{kind}_bar", number, shape)
                results += [(Place(array, view), v) for view, v in linear.fields(bar, shape)]
                gives.add((kind, number))
        if not results:
            return None
        # The forward stages are cut first and kept whole. Cutting the adjoint without them would
        # recompute each stage for every offset at which a later one reads it.
        forward = self.loops(any(kind == "y" for kind, _ in seeded))
        ready = {value for loop in forward for value in loop.stores}
        backward = stages.cut(self._prepared(results), ready)
        forward = stages.needed(forward, (value for loop in backward for value in loop.reads))
        for loop in backward:
            loop.level += forward[-1].level + 1 if forward else 0
        return Reverse(self.emitter(forward + backward, self.dtype), frozenset(gives))

    def _prepared(self, results: list[tuple[Place, Node]]) -> list[tuple[Place, Node]]:
        values = graph.rewrite((value for _, value in results), self.emitter.prepare)
        return [(place, value) for (place, _), value in zip(results, values, strict=True)]


def _framed(view: View, grids: Iterable[Shape]) -> tuple[View | None, View]:
    """A parameter read in a grid's interior has its gradient summed in the whole grid's loop."""
    grids = [grid for grid in grids if len(grid) == len(view.shape)]
    for grid in () if view.shape in grids else grids:
        margins = [whole - n for whole, n in zip(grid, view.shape, strict=True)]
        if all(0 <= 4 * m <= n and m % 2 == 0 for m, n in zip(margins, grid, strict=True)):
            ranges = {axis: (-margin // 2, grid[axis]) for axis, margin in enumerate(margins)}
            frame = views.window(view.shape, ranges)
            framed = frame and views.compose(frame, view)
            if not view.source and not view.has_voids():
                framed = views.broadcast((), grid)
            return frame, framed or view
    return views.identity(view.shape), view
