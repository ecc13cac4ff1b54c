"""A traced step's forward and reverse passes, each generated when it is first needed."""

import functools
from typing import NamedTuple, TypeAlias

from revstep._backends import Backend
from revstep.compiler import adjoint, stages
from revstep.compiler.binding import Pass
from revstep.compiler.c_pass import CPass
from revstep.compiler.graph import Array, Node, constant, topological
from revstep.compiler.trace import NotFusedError, Trace
from revstep.compiler.triton_pass import TritonPass

# Arrays, by kind and number.
Names: TypeAlias = frozenset[tuple[str, int]]


class Reverse(NamedTuple):
    code: Pass
    gives: Names  # the state, x and parameters that get a cotangent


class Compiled:
    def __init__(self, trace: Trace, backend: Backend, strong_zero: bool) -> None:
        self.trace, self.backend, self._strong_zero = trace, backend, strong_zero
        step = adjoint.build(trace)
        self.results = {("state", i): value for i, value in enumerate(step.state)}
        self.results |= {("y", i): value for i, value in enumerate(step.y)}
        self._order = topological(self.results.values())
        self.nodes = len(self._order)
        self._emitter: type[CPass | TritonPass] = CPass if backend == "c" else TritonPass
        arrays = {value.detail for value in self._order if value.op == "array"}
        self.accumulators = {
            array[:2]: self._emitter.accumulator(array.shape, trace.grid)
            for array in arrays
            if array.kind == "param"
        }
        self.x_shapes = {array.number: array.shape for array in arrays if array.kind == "x"}
        if len(self.x_shapes) < sum(array.kind == "x" for array in arrays):
            raise NotFusedError("it broadcasts one leaf of xs along different axes")
        self.forward = functools.cache(self._forward)
        self.reverse = functools.cache(self._reverse)
        self.active = functools.cache(self._active)
        self.taped_leaves = functools.cache(self._taped_leaves)
        self._adjoint = functools.cache(self._differentiate)

    def _active(self, wanted: Names) -> Names:
        """`wanted`, with every leaf of the state and of y that some step makes depend on them."""
        while True:
            found = adjoint.dependents(self._order, wanted)
            more = wanted.union(name for name, value in self.results.items() if value in found)
            if more == wanted:
                return wanted
            wanted = more

    def _taped_leaves(self, active: Names) -> list[bool]:
        """The leaves that the reverse step reads, whichever results the loss uses."""
        _, totals = self._adjoint(active, active.intersection(self.results))
        read = {v.detail[:2] for v in topological(totals.values()) if v.op == "array"}
        return [("state", i) in read for i in range(self.trace.leaves)]

    def _loops(self, with_y: bool) -> list[stages.Loop]:
        return stages.cut(
            [
                (Array("next" if kind == "state" else kind, number, self.trace.grid), value)
                for (kind, number), value in self.results.items()
                if with_y or kind == "state"
            ]
        )

    def _forward(self, with_y: bool) -> Pass:
        return self._emit(self._loops(with_y))

    def _differentiate(
        self, active: Names, seeded: Names
    ) -> tuple[Names, dict[tuple[str, int], Node]]:
        """Seeds are added until they cover every leaf of the state that a cotangent reaches."""
        grid = self.trace.grid
        while True:
            seeds = [
                (self.results[name], adjoint.array(f"{name[0]}_seed", name[1], grid, grid))
                for name in sorted(seeded)
            ]
            totals = adjoint.differentiate(seeds, active, grid, self._strong_zero)
            more = seeded.union(name for name in totals if name[0] == "state")
            if more == seeded:
                return seeded, totals
            seeded = more

    def _reverse(self, active: Names, seeded: Names) -> Reverse | None:
        seeded, totals = self._adjoint(active, seeded)
        totals = {name: constant(0) for name in sorted(seeded) if name[0] == "state"} | totals
        if not totals:
            return None
        results = [
            (Array(f"{kind}_bar", n, self.accumulators.get((kind, n), self.trace.grid)), value)
            for (kind, n), value in totals.items()
        ]
        # The forward stages are cut first and kept whole. Cutting the adjoint without them would
        # recompute each stage for every offset at which a later one reads it.
        forward = self._loops(any(kind == "y" for kind, _ in seeded))
        ready = {value for loop in forward for value in loop.stores}
        backward = stages.cut(results, ready)
        forward = stages.needed(forward, (value for loop in backward for value in loop.reads))
        for loop in backward:
            loop.level += forward[-1].level + 1 if forward else 0
        return Reverse(self._emit(forward + backward), frozenset(totals))

    def _emit(self, loops: list[stages.Loop]) -> Pass:
        return self._emitter(loops, self.trace.grid, self.trace.dtype)


@functools.lru_cache(64)
def compiled(trace: Trace, backend: Backend, strong_zero: bool) -> Compiled:
    return Compiled(trace, backend, strong_zero)
