"""Gives each inner loop one stage, and lowers that to a schedule of its own, which is repeated.

The arrays of that schedule lie in the step's. An x or a y is an entry of its stack. A leaf of the
state is read from its operand at the first step and written to its result at the last. In between
it lies in a stack of ys if it is one of them, and else in two buffers that take turns.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeAlias

import torch

from revstep.compiler.ir import inner_loops, leaves
from revstep.compiler.ir.arrays import Access, Array, Kind
from revstep.compiler.ir.graph import Graph, Output, rebuilt
from revstep.compiler.ir.index_map import Shape
from revstep.compiler.ir.inner_loops import InnerLoop, LoopResult, is_loop, run_of
from revstep.compiler.ir.node import Movement, Node, make
from revstep.compiler.ir.schedule import (
    Buffers,
    EarlyEnd,
    LoweredLoop,
    Place,
    Schedule,
    Stage,
    StagedGraph,
)

# Takes the body of a loop through the passes that follow differentiation.
ScheduleBody: TypeAlias = Callable[[Graph], Schedule]


def store_loops(graph: Graph) -> Graph:
    """Each result of a loop is read back from memory, by a later stage than the loop's own.

    An operation that reads only memory, such as another loop, reads the result where it lies.
    """

    def store(node: Node, args: tuple[Node, ...]) -> Node:
        if isinstance(node.operation, Movement):
            count = len(node.operation.operands_in_memory(node))
            pairs = zip(node.args[:count], args, strict=False)
            args = (*(new.args[0] if is_loop(old) else new for old, new in pairs), *args[count:])
        same = rebuilt(node, args)
        return make("read_back", (same,)) if is_loop(node) else same

    return graph.rewrite(store) if any(map(is_loop, graph.nodes())) else graph


def merge_loops(staged: StagedGraph) -> StagedGraph:
    """One stage for each run of a loop. A reverse step repeats a run once, with its histories."""
    firsts: dict[object, Stage] = {}
    stores: dict[Stage, list[Node]] = {}
    for stage in filter(Stage.is_loop, staged.stages()):
        first = firsts.setdefault(run_of(stage.stores[0]), stage)
        stores.setdefault(first, []).extend(stage.stores)

    def merged(stage: Stage) -> Stage | None:
        if stage in stores:
            return replace(stage, stores=tuple(stores[stage]))
        return None if stage.is_loop() else stage

    return _with_stages(staged, merged)


def write_from_loops(staged: StagedGraph) -> StagedGraph:
    """A loop itself writes each output that would only be a copy of one of its results."""
    copies: dict[Node, Output] = {}  # by result
    for output in (output for stage in staged.stages() for output in stage.outputs):
        if _is_copy(output):
            copies.setdefault(output.value.args[0], output)

    def writing(stage: Stage) -> Stage | None:
        if stage.is_loop():
            own = (Output(copies[value].target, value) for value in stage.stores if value in copies)
            return replace(stage, outputs=tuple(own))
        rest = replace(stage, outputs=tuple(o for o in stage.outputs if o not in copies.values()))
        used = set(rest.nodes())
        return replace(rest, reads=tuple(v for v in stage.reads if v in used)) if used else None

    return _with_stages(staged, writing)


def _with_stages(staged: StagedGraph, changed: Callable[[Stage], Stage | None]) -> StagedGraph:
    groups = (tuple(filter(None, map(changed, group))) for group in staged.groups)
    return replace(staged, groups=tuple(filter(None, groups)))


def _is_copy(output: Output) -> bool:
    (array, mapping), value = output
    is_result = value.op == "read_back" and is_loop(value.args[0])
    return is_result and mapping.is_identity() and array.kind is not Kind.PARAM_GRAD


class LoopLowering:
    """Lowers a step's loops, and adds the scratch that they need.

    Attributes:
        buffers: The step's, with that scratch.
    """

    def __init__(
        self, buffers: Buffers, schedule_body: ScheduleBody, padded_bytes: Callable[[int], int]
    ) -> None:
        self.buffers = buffers
        self._schedule_body = schedule_body
        self._padded_bytes = padded_bytes

    def lower(self, stage: Stage) -> LoweredLoop:
        """The loop that stores a stage's values."""
        loop, nodes = run_of(stage.stores[0])
        stored = self.buffers.arrays
        given = (stored[node] if node in stage.reads else node.attribute(Array) for node in nodes)
        operands = dict(zip(loop.inputs, given, strict=True))
        results = {value.attribute(LoopResult).array: stored[value] for value in stage.stores}

        body, results = _with_histories(loop.needed(results), results)
        body, homes = _without_copies_of_state(body, results)
        renamed = _as_parameters(operands)
        schedule = self._schedule_body(inner_loops.with_arrays(body, renamed))

        may_end = loop.stops or loop.is_limited
        places = {renamed.get(a, a): _entries(loop, a, own) for a, own in operands.items()}
        places |= {a: _entries(loop, a, own) for a, own in results.items() if a.kind is Kind.Y}
        for following in (array for array in body.results() if array.kind is Kind.NEXT):
            leaf = following._replace(kind=Kind.STATE)
            if following in homes:
                after = _entries(loop, following._replace(kind=Kind.Y), homes[following])
                before = after._replace(start=after.start - after.step)
            else:
                pair = self._scratch((2, *leaf.shape), leaf.dtype)
                before = Place(pair, 0, 1, alternates=True)
                after = Place(
                    pair, 1, -1, alternates=True, last=None if may_end else results.get(following)
                )
            places[leaf], places[following] = before._replace(first=operands[leaf]), after
        size, is_zeroed = schedule.buffers.size, bool(schedule.buffers.zeroed)
        workspace = self._scratch((max(2, size),), torch.uint8, zeroed=is_zeroed)
        places[schedule.workspace] = Place(workspace)
        used = {array: places.get(array, Place(array)) for array in schedule.arguments}
        if not may_end:
            return LoweredLoop(schedule, loop.steps, used)
        # Its threads meet after each step, and no step may begin before the last has ended.
        sweeps = tuple(sweep._replace(spans_steps=False) for sweep in schedule.sweeps)
        schedule = replace(schedule, sweeps=sweeps, threads_keep_apart=False)
        return LoweredLoop(schedule, loop.steps, used, _early_end(loop, operands, results, places))

    def _scratch(self, shape: Shape, dtype: torch.dtype, *, zeroed: bool = False) -> Array:
        self.buffers, array = self.buffers.with_scratch(shape, dtype, self._padded_bytes)
        if zeroed:
            self.buffers = replace(self.buffers, zeroed=(*self.buffers.zeroed, array))
        return array


def _early_end(
    loop: InnerLoop,
    operands: Mapping[Array, Array],
    results: Mapping[Array, Array],
    places: Mapping[Array, Place],
) -> EarlyEnd:
    last = {array: own for array, own in results.items() if array.kind is Kind.NEXT}
    return EarlyEnd(
        flag=places[loop.inputs[0]] if loop.stops else None,
        limit=Place(operands[loop.inputs[-1]]) if loop.is_limited else None,
        copies=tuple((places[a._replace(kind=Kind.STATE)], own) for a, own in last.items()),
    )


def _with_histories(
    body: Graph, results: Mapping[Array, Array]
) -> tuple[Graph, dict[Array, Array]]:
    """A history is one more y, which copies its leaf."""
    numbers = itertools.count(1 + max(array.number for array in body.results()))
    outputs = list(body.outputs)
    renamed = {}
    for array, stored in results.items():
        if array.kind is Kind.STATE:
            y = array._replace(kind=Kind.Y, number=next(numbers))
            outputs.append(Output(Access.whole(y), leaves.array(array)))
            renamed[y] = stored
        else:
            renamed[array] = stored
    return Graph(tuple(outputs)), renamed


def _without_copies_of_state(
    body: Graph, results: Mapping[Array, Array]
) -> tuple[Graph, dict[Array, Array]]:
    """The body without the ys that are leaves of the next state, and by each such leaf, its stack.

    A leaf whose last value is a result too has a place for that, and so cannot lie in a stack.
    """
    outputs = ((target.array, value) for target, value in body.outputs)
    free = {
        (value, array.shape): array
        for array, value in outputs
        if array.kind is Kind.NEXT and array not in results
    }
    homes = {}
    dropped = set()
    for (array, _), value in body.outputs:
        if array.kind is Kind.Y and (value, array.shape) in free:
            homes[free.pop((value, array.shape))] = results[array]
            dropped.add(array)
    return body.only(lambda array: array not in dropped), homes


def _as_parameters(operands: Mapping[Array, Array]) -> dict[Array, Array]:
    """New names for the body's parameters. To later passes, one is the same at every outer step.

    So it is the step's own parameter if its operand is, and otherwise an x that does not move.
    """
    numbers = itertools.count(len(operands))
    return {
        array: own if own.kind is Kind.PARAM else array._replace(kind=Kind.X, number=next(numbers))
        for array, own in operands.items()
        if array.kind is Kind.PARAM
    }


def _entries(loop: InnerLoop, array: Array, own: Array) -> Place:
    """The place of one of the body's arrays, whose operand or result lies in `own`."""
    if array.kind not in (Kind.X, Kind.Y):
        return Place(own)
    return Place(own, loop.steps - 1, -1) if loop.reverse else Place(own, 0, 1)
