"""Takes a step that has solves, as sharded graphs with the solves between them.

The step's *values* are its inputs and the results of its solves. One graph before each solve
computes that solve's operands from the values so far, and a last one computes the step's results.
So the light work that leads to a solve is repeated after it.

A value is named as graphs read it: a parameter as itself, and any other as an x with the number of
its instruction.
"""

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from revstep.compiler.executor.solves.calls import Problem
from revstep.compiler.frontend import inner_calls, primitives
from revstep.compiler.frontend.builder import GraphBuilder
from revstep.compiler.frontend.instructions import Trace, ancestors
from revstep.compiler.ir.arrays import Kind, Name
from revstep.compiler.ir.graph import Graph
from revstep.compiler.passes.reshapes import cancel_reshapes
from revstep.core import cache, functorch
from revstep.core.errors import Unsupported
from revstep.core.specs import Leaves, Spec
from revstep.distributed import agreement, solves
from revstep.distributed.boundary import Layout, Needs
from revstep.distributed.executor import Executor, Run
from revstep.distributed.graphs import ShardedGraph
from revstep.distributed.lockstep import LockstepLoop
from revstep.distributed.mesh import Communicator, Split
from revstep.distributed.splitting import Splitter
from revstep.runtime.loop import Mask

_KINDS = {"state": Kind.STATE, "x": Kind.X}


def solves_in(trace: Trace) -> dict[int, Problem]:
    """The solves that a step's results depend on, by the numbers of their instructions."""
    found = {}
    for number in ancestors(trace, trace.results, through=range(len(trace.instructions))):
        call = inner_calls.call_of(trace.instructions[number])
        if call is not None and isinstance(call.options, Problem):
            found[number] = call.options
    return found


class _Solve(NamedTuple):
    """A solve, with the graph before it.

    Attributes:
        before: Its ys are the solve's operands, and then the values `computed` for its bodies.
        results: By the index of a leaf of the solution, the name of that value.
    """

    problem: Problem
    before: ShardedGraph
    computed: list[Name]
    bodies: list[solves.Body]
    results: dict[int, Name]


class StepwiseExecutor(Executor):
    """The executor of a step with solves, whose `inputs` are in the order of a loop's."""

    def __init__(self, splitter: Splitter, inputs: Mapping[Name, Layout]) -> None:
        self._splitter = splitter
        self._trace = trace = splitter.traced.trace
        self._inputs = inputs
        self._names = {name: name for name in inputs if name[0] is Kind.PARAM}  # of their values
        for number, instruction in enumerate(trace.instructions):
            if (source := instruction.input) is not None and source.kind in _KINDS:
                self._names[_KINDS[source.kind], source.number] = (Kind.X, number)
        self._splits = {value: inputs[name].split for name, value in self._names.items()}
        self._solves = [self._split_solve(*solve) for solve in solves_in(trace).items()]
        leaves = {(Kind.Y, i): inputs[Kind.STATE, i].split for i in range(trace.leaves)}
        self._last = ShardedGraph(splitter, self._graph(trace.results), self._splits | leaves, None)

    def needs(self) -> list[Needs]:
        """In the order of `_graphs`."""
        return [graph.step.needs() for graph in self._graphs()]

    def connect(self, communicator: Communicator, needs: Sequence[Needs]) -> None:
        """Plans the exchanges."""
        self._communicator = communicator
        for graph, own in zip(self._graphs(), needs, strict=True):
            graph.connect(communicator, own)

    def is_read(self, name: Name) -> bool:
        """All are taken to be."""
        return True

    def y_splits(self) -> Mapping[int, Split]:
        """As the last graph has them."""
        return dict(enumerate(y.split for y in self._last.ys[self._trace.leaves :]))

    def run(self, shards: Leaves, run: Run) -> Leaves:
        """A single step keeps its autograd graph, and so is not solved again."""
        leaves = self._trace.leaves
        xs_count = sum(kind is Kind.X for kind, _ in self._inputs)
        if run.steps == 1 and not xs_count and len(self._last.ys) == leaves:
            return self._step(shards)

        def offer() -> agreement.TapeOffer:
            if not any(map(functorch.needs_grad, shards)):
                return agreement.TapeOffer(every_step=True, states=run.steps)
            specs = tuple(map(Spec.of, shards[:leaves]))
            return agreement.offer_tape(run.tape, specs, run.steps, None, None, run.neighbours)

        tape, _ = agreement.agreed_tape(self._communicator, run.tape, run.steps, offer)
        loop = LockstepLoop(
            state_count=leaves,
            xs_count=xs_count,
            steps=run.steps,
            kept=run.kept,
            tape=tape,
            progress=run.progress,
            step=self._step,
            active=self._active(tuple(map(functorch.needs_grad, shards))),
        )
        return loop.run(shards)

    def run_while(self, shards: Leaves, limit: int) -> tuple[int, Leaves] | None:
        """Every rank has the same y."""
        state, params = shards[: self._trace.leaves], shards[self._trace.leaves :]
        for count in range(1, limit + 1):
            outputs = self._step(state + params)
            state = outputs[:-1]
            if not outputs[-1]:
                return count, state
        return None

    def _step(self, inputs: Leaves) -> Leaves:
        pairs = zip(self._inputs, inputs, strict=True)
        values = {self._names[name]: shard for name, shard in pairs if name in self._names}
        for solve in self._solves:
            found = solve.before(values)
            count = len(found) - len(solve.computed)
            given = values | dict(zip(solve.computed, found[count:], strict=True))
            options = solve.problem.options
            x = solves.solve(self._communicator, options, solve.bodies, found[:count], given)
            values |= {name: x[index] for index, name in solve.results.items()}
        return self._last(values)

    def _active(self, needs_grad: Mask) -> Mask:
        """Which of a loop's outputs may depend on the inputs in `needs_grad`, at any step."""
        leaves = self._trace.leaves
        while True:
            flagged = itertools.compress(self._inputs, needs_grad)
            active = {self._names[name] for name in flagged if name in self._names}
            for solve in self._solves:
                captured = (name for body in solve.bodies for name in body.captured.values())
                if any(solve.before.active_ys(active)) or not active.isdisjoint(captured):
                    active.update(solve.results.values())
            outputs = self._last.active_ys(active)
            state = tuple(map(operator.or_, needs_grad[:leaves], outputs[:leaves]))
            if state == needs_grad[:leaves]:
                return state + outputs[leaves:]
            needs_grad = state + needs_grad[leaves:]

    def _graphs(self) -> list[ShardedGraph]:
        graphs = [self._last]
        for solve in self._solves:
            graphs += [solve.before, *(body.graph for body in solve.bodies)]
        return graphs

    # Splitting

    def _graph(self, outputs: Iterable[int]) -> Graph:
        """That of some of the step's instructions, from the values so far."""
        known = frozenset(number for kind, number in self._splits if kind is Kind.X)
        graph, unfused = _graph_of(self._trace, tuple(outputs), known)
        self._splitter.refuse_unfused(unfused)
        return graph

    def _split_solve(self, number: int, problem: Problem) -> _Solve:
        trace, splitter = self._trace, self._splitter
        instruction = trace.instructions[number]
        count, operands = len(problem.specs), inner_calls.operands_of(instruction)
        traces = inner_calls.linked_bodies(trace, instruction)
        pairs = zip(inner_calls.bodies_of(instruction), traces, strict=True)
        bodies = [self._body(number, *body, linked) for body, linked in pairs]

        captured = (name for body in bodies for name in body.captured.values())
        computed = [name for name in dict.fromkeys(captured) if name not in self._splits]
        before = self._graph([*operands, *(instruction for _, instruction in computed)])
        arrays = splitter.placed(before, self._splits).arrays
        found = [arrays[y.name] for y in before.results()]
        splits = self._splits | dict(zip(computed, found[len(operands) :], strict=True))

        # A vector is split wherever b, x0 or the operator's result is.
        vector = [_merged(found[i : len(operands) : count]) for i in range(count)]
        arrays = splitter.placed(bodies[0].graph, bodies[0].splits(vector, splits), number).arrays
        vector = [_merged([split, arrays[Kind.Y, i]]) for i, split in enumerate(vector)]
        ys = {(Kind.Y, i): vector[i % count] for i in range(len(operands))}
        sharded_bodies = []
        for body in bodies:
            own = body.splits(vector, splits) | {(Kind.Y, i): s for i, s in enumerate(vector)}
            graph = ShardedGraph(splitter, body.graph, own, number)
            sharded_bodies.append(solves.Body(graph, body.vector, body.captured))
        sharded_before = ShardedGraph(splitter, before, self._splits | ys, None)

        results = {}
        for place, item in enumerate(trace.instructions):
            if item.func is primitives.item and item.args[0] == number:
                index = item.arguments(int)[0][1]
                results[index] = (Kind.X, place)
                self._splits[Kind.X, place] = vector[index]
        return _Solve(problem, sharded_before, computed, sharded_bodies, results)

    def _body(
        self, call: int, replay: inner_calls.Replay, captured: Sequence[int], linked: Trace
    ) -> "_Body":
        sources = replay.by_kind((), captured)
        vector, names = {}, {}
        for place, instruction in enumerate(replay.trace.instructions):
            own, outer = instruction.input, linked.instructions[place].input
            if own is not None and own.kind == "state":
                vector[own.number] = (Kind.X, place)
            elif own is not None and outer is not None and outer.kind == "x":
                names[Kind.X, place] = (Kind.X, sources[own.kind][own.number])
        known = frozenset(place for _, place in (*vector.values(), *names))
        graph, unfused = _graph_of(linked, linked.results, known)
        self._splitter.refuse_unfused(unfused, call)
        read = [array.name for array in graph.inputs()]
        names = {name: names.get(name, name) for name in read if name in names or _is_param(name)}
        leaves = [vector.get(i, (Kind.X, -1 - i)) for i in range(linked.leaves)]
        return _Body(graph, leaves, names)


class _Body(NamedTuple):
    """A `solves.Body` on the global shapes."""

    graph: Graph
    vector: list[Name]
    captured: dict[Name, Name]

    def splits(self, vector: Sequence[Split], values: Mapping[Name, Split]) -> dict[Name, Split]:
        """Those of its inputs."""
        own = dict(zip(self.vector, vector, strict=True))
        return own | {name: values[value] for name, value in self.captured.items()}


def _is_param(name: Name) -> bool:
    return name[0] is Kind.PARAM


def _merged(splits: Sequence[Split]) -> Split:
    """Each axis is split as in the first of them that splits it."""
    by_axis = zip(*splits, strict=True)
    return tuple(next((d for d in dimensions if d is not None), None) for dimensions in by_axis)


@cache.memoized(64)
def _graph_of(
    trace: Trace, outputs: tuple[int, ...], known: frozenset[int]
) -> tuple[Graph, dict[int, Unsupported]]:
    """The graph from the `known` instructions to `outputs`, and its calls that cannot be fused."""
    unknown = frozenset(range(len(trace.instructions))) - known
    needed = ancestors(trace, outputs, through=unknown)
    given = {number: (Kind.X, number) for number in needed if number in known}
    builder = GraphBuilder(trace, needed, given, strong_zero=False)
    if builder.unfused:
        return Graph(()), builder.unfused
    graph = builder.graph({(Kind.Y, i): number for i, number in enumerate(outputs)})
    return cancel_reshapes(graph), {}
