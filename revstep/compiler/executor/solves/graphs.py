"""A method's step as graphs, with those of the operator and the preconditioner inside.

If both fuse, the step is one graph. Its state is the method's vectors, leaf by leaf, and then its
scalars and its `Progress`, each stacked in one array. Its y says which members are still active.
Its parameters are the operator's, the preconditioner's, and the leaves of the `given` vector.

A map that does not fuse cuts the step into parts, between which PyTorch calls that map. The parts
then read and write numbered values, of which the first are that state.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from revstep.compiler.executor.solves import methods
from revstep.compiler.executor.solves.embedding import Embedded, inlined
from revstep.compiler.executor.solves.methods import Method, Progress, State, Vector
from revstep.compiler.executor.solves.vectors import Space
from revstep.compiler.ir import index_map, leaves, movement
from revstep.compiler.ir.arrays import Access, Array, Kind
from revstep.compiler.ir.graph import Graph, Output, rebuilt
from revstep.compiler.ir.index_map import Shape, squeezed
from revstep.compiler.ir.node import Node, apply, constant, topological
from revstep.compiler.ir.pointwise import where
from revstep.compiler.passes.row_reductions import has_reducible_rows
from revstep.compiler.pipeline import CompiledStep
from revstep.core import cache, collector
from revstep.core.backends import Backend

# How many of an inner product's terms C adds before it stores them, in a field of so many cells.
# The axis must keep more entries than would be taken apart as fields.
_FOLD = 8
_LEAST_FOLDED_LENGTH = _FOLD * (movement.MOST_FIELDS + 1)
_LEAST_FOLDED_CELLS = 4096


class Signature(NamedTuple):
    """All that decides a step's kernels.

    Attributes:
        maps: The operator, and then any preconditioner.
        first_given: The number of the parameter that is the `given` vector's first leaf.
        vector_count: How many vectors the method's state has.
        scalar_count: How many scalars.
    """

    method: Method
    maps: tuple[Embedded, ...]
    first_given: int
    vector_count: int
    scalar_count: int
    space: Space
    backend: Backend


class Call(NamedTuple):
    """PyTorch's call of one of the `maps`, from some numbered values to others."""

    map: int
    operands: tuple[int, ...]
    results: tuple[int, ...]


class Part(NamedTuple):
    """Kernels, if any are needed, and the call that follows them unless they end the step."""

    code: CompiledStep | None
    call: Call | None


class Parts(NamedTuple):
    """A step that is cut by calls. `results` numbers the values that are the next state."""

    parts: tuple[Part, ...]
    results: tuple[int, ...]


@cache.memoized(64)
@collector.paused()
def whole_step(signature: Signature) -> CompiledStep:
    """The step, for maps that all have code."""
    builder = _Builder(signature, Kind.STATE)
    state, progress = builder.step()
    outputs = list(builder.outputs(state, progress, Kind.NEXT, 0))
    flags = Array(Kind.Y, 0, squeezed(signature.space.batch), torch.bool)
    return builder.compiled([*outputs, Output(Access.whole(flags), progress.active > 0.0)])


@cache.memoized(64)
@collector.paused()
def step_in_parts(signature: Signature) -> Parts:
    """The step, for maps of which some have no code."""
    builder = _Builder(signature, Kind.X)
    state, progress = builder.step()
    first_result = builder.value_count
    builder.value_count += builder.state_count
    outputs = list(builder.outputs(state, progress, Kind.Y, first_result))
    results = tuple(range(first_result, builder.value_count))

    # From the last part to the first, as each must write all that the later ones read of it.
    parts = []
    call = None
    unwritten: set[Node] = set()
    for cut in reversed(builder.cuts):
        graph = builder.reading_values(Graph(tuple(outputs)), cut.earlier)
        parts.append(Part(builder.compiled(graph.outputs) if outputs else None, call))
        unwritten |= cut.earlier.intersection(topological((v for _, v in outputs), cut.earlier))
        unwritten |= {node for node in cut.operands if node.op != "array"}
        call = Call(cut.map, tuple(map(builder.number, cut.operands)), cut.results)
        outputs = [builder.writing(node) for node in cut.latest if node in unwritten]
    parts.append(Part(builder.compiled(outputs) if outputs else None, call))
    return Parts(tuple(reversed(parts)), results)


class _Cut(NamedTuple):
    """A call of a map that has no code.

    Attributes:
        earlier: The vectors' leaves and the inner products that were made before it.
        latest: Those of them that were made since the call before.
    """

    map: int
    operands: Vector
    results: tuple[int, ...]
    earlier: frozenset[Node]
    latest: tuple[Node, ...]


class _Builder:
    """The `Algebra` of nodes. It reads the state from arrays of the kind `source`."""

    def __init__(self, signature: Signature, source: Kind) -> None:
        space = signature.space
        self.eps = space.eps
        self.has_preconditioner = len(signature.maps) > 1
        self.state_count = signature.vector_count * len(space.specs) + 2
        self.value_count = self.state_count
        self.cuts: list[_Cut] = []
        self._signature = signature
        self._source = source
        self._dtype = space.dtype
        self._batch = space.batch
        self._shapes = [space.batch + tuple(spec.shape) for spec in space.specs]
        self._made: dict[Node, None] = {}  # in order
        self._numbers: dict[Node, int] = {}

    def step(self) -> tuple[State, Progress]:
        """The next state and progress."""
        signature, count = self._signature, len(self._shapes)
        firsts = range(0, signature.vector_count * count, count)
        vectors = tuple(self._vector(self._source, first) for first in firsts)
        state = State(vectors, self._scalars(self.state_count - 2, signature.scalar_count))
        progress = Progress(*self._scalars(self.state_count - 1, len(Progress._fields)))
        given = self._vector(Kind.PARAM, signature.first_given)
        return methods.advance(signature.method, self, state, given, progress)

    def outputs(self, state: State, progress: Progress, kind: Kind, first: int) -> Iterator[Output]:
        """The writing of both to arrays of a kind, whose numbers start at `first`."""
        numbers = itertools.count(first)
        for vector in state.vectors:
            for node, shape in zip(vector, self._shapes, strict=True):
                yield Output(Access.whole(self._array(kind, next(numbers), shape)), node)
        for scalars in (state.scalars, progress):
            shape = (len(scalars), *self._batch)
            array = self._array(kind, next(numbers), shape)
            for i, node in enumerate(scalars):
                yield Output(Access(array, index_map.select(shape, 0, i)), node)

    def compiled(self, outputs: Iterable[Output]) -> CompiledStep:
        """The step that has these outputs."""
        graph = Graph(tuple(outputs))
        return CompiledStep(graph, self._dtype, self._signature.backend, strong_zero=False)

    # Values that pass from one part to another

    def number(self, node: Node) -> int:
        """That of the value that holds a node."""
        if node.op == "array":
            return node.attribute(Array).number
        if node not in self._numbers:
            self._numbers[node] = self.value_count
            self.value_count += 1
        return self._numbers[node]

    def writing(self, node: Node) -> Output:
        """The output that writes a node to its value."""
        return Output(Access.whole(self._array(Kind.Y, self.number(node), node.field_shape)), node)

    def reading_values(self, graph: Graph, nodes: frozenset[Node]) -> Graph:
        """The graph that reads some nodes from their values."""

        def read(node: Node, args: tuple[Node, ...]) -> Node:
            if node in nodes:
                return leaves.array(self._array(Kind.X, self.number(node), node.field_shape))
            return rebuilt(node, args)

        return graph.rewrite(read)

    # The algebra

    def apply(self, v: Vector) -> Vector:
        return self._call(0, v)

    def precondition(self, v: Vector) -> Vector:
        return self._call(1, v) if self.has_preconditioner else v

    def dot(self, u: Vector, v: Vector) -> Node:
        sums = []
        for a, b, shape in zip(u, v, self._shapes, strict=True):
            axes = range(len(self._batch), len(shape))
            terms = (a * b, shape)
            if self._signature.backend == "c" and not has_reducible_rows(squeezed(shape)):
                terms = _folded_products(a, b, shape, axes)
            sums.append(movement.reduce_sum(*terms, axes))
        total = movement.sum_of(sums)
        self._noted([total])
        return total

    def add(self, u: Vector, factor: Node | float, v: Vector) -> Vector:
        triples = zip(self._spread(factor), v, u, strict=True)
        return self._noted(apply("fma", *triple) for triple in triples)

    def scale(self, factor: Node, v: Vector) -> Vector:
        return self._noted(a * b for a, b in zip(self._spread(factor), v, strict=True))

    def select(self, condition: Node, u: Vector, v: Vector) -> Vector:
        triples = zip(self._spread(condition), u, v, strict=True)
        return self._noted(where(*triple) for triple in triples)

    def where(self, condition: Node, a: Node, b: Node | float) -> Node:
        return where(condition, a, b)

    def abs(self, a: Node) -> Node:
        return apply("abs", a)

    def sqrt(self, a: Node) -> Node:
        return apply("sqrt", a)

    def _call(self, which: int, v: Vector) -> Vector:
        embedded = self._signature.maps[which]
        if embedded.code is not None:
            return self._noted(inlined(embedded, v, self._shapes))
        first = self.value_count
        self.value_count += len(v)
        before = self.cuts[-1].earlier if self.cuts else frozenset()
        latest = tuple(node for node in self._made if node not in before)
        results = tuple(range(first, self.value_count))
        self.cuts.append(_Cut(which, v, results, frozenset(self._made), latest))
        return self._vector(Kind.X, first)

    def _noted(self, nodes: Iterable[Node]) -> Vector:
        vector = tuple(nodes)
        self._made |= {node: None for node in vector if node.op != "array"}
        return vector

    def _spread(self, scalar: Node | float) -> list[Node]:
        """A scalar, broadcast to each leaf."""
        node = scalar if isinstance(scalar, Node) else constant(scalar, self._dtype)
        sources = (self._batch + (1,) * (len(shape) - len(self._batch)) for shape in self._shapes)
        maps = map(index_map.broadcast, sources, self._shapes)
        return [movement.reindex(node, mapping) for mapping in maps]

    def _array(self, kind: Kind, number: int, shape: Shape) -> Array:
        return Array(kind, number, squeezed(shape), self._dtype)

    def _vector(self, kind: Kind, first: int) -> Vector:
        numbered = enumerate(self._shapes, first)
        return tuple(leaves.array(self._array(kind, i, shape)) for i, shape in numbered)

    def _scalars(self, number: int, count: int) -> tuple[Node, ...]:
        shape = (count, *self._batch)
        stack = leaves.array(self._array(self._source, number, shape))
        return tuple(movement.slices(stack, shape, 0))


def _folded_products(a: Node, b: Node, shape: Shape, axes: range) -> tuple[Node, Shape]:
    """A field with the same sum along `axes` as a·b, and its shape.

    C stores a field of few rows before it sums it, so several products go into each cell of this
    one. They are of neighbouring rows, or else of whole stretches of one row.
    """
    axis = next((axis for axis in axes if shape[axis] >= _LEAST_FOLDED_LENGTH), None)
    if axis is None or math.prod(shape) < _LEAST_FOLDED_CELLS:
        return a * b, shape
    length = math.ceil(shape[axis] / _FOLD)
    if math.prod(shape[axis + 1 :]) > 1:
        maps = [index_map.window(shape, {axis: (i, length)}, {axis: _FOLD}) for i in range(_FOLD)]
    else:
        maps = [index_map.window(shape, {axis: (i * length, length)}) for i in range(_FOLD)]
    first, *others = ((movement.reindex(a, m), movement.reindex(b, m)) for m in maps)
    total = first[0] * first[1]
    for factors in others:
        total = apply("fma", *factors, total)
    return total, index_map.resized(shape, [axis], length)
