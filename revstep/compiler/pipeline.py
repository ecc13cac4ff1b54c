"""The pipeline: which passes take a step's graph to its kernels, and in what order.

    step      simplify ─┬──────────────── expand ─ fuse ─ order ─ allocate ─ lower ─ plan ─ emit
    adjoint             └ differentiate ─ simplify ─ expand ─ fuse ─ order ─ ...

A step that fuses whole goes through `lay_out` first. If its tape is to hold a `Cut`, the step goes
through `write_saved` and the adjoint through `read_saved`, before they are simplified. For Triton,
`drop_stores` follows `fuse` where leaves or their cotangents pass through the step.

The body of an inner loop takes the same passes, when the step's own stages are lowered.

Every pass is a plain function whose result `dump`, `verify` and `evaluate` accept. To add one, put
it in `GRAPH_PASSES` or in one of a `Target`'s lists, in targets.py.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch

from revstep.compiler.ir.arrays import Kind, Name, Names
from revstep.compiler.ir.custom_gradient import has_custom
from revstep.compiler.ir.graph import Graph
from revstep.compiler.ir.inner_loops import history_bytes, nodes_within
from revstep.compiler.ir.labels import Labels
from revstep.compiler.ir.schedule import Schedule, Stage, StagedGraph
from revstep.compiler.ir.verify import verify
from revstep.compiler.passes.accumulators import plan_accumulators
from revstep.compiler.passes.activity import active_arrays, result_name, with_reached_leaves
from revstep.compiler.passes.buffers import allocate_buffers
from revstep.compiler.passes.differentiate import StrongZero, differentiate
from revstep.compiler.passes.drop_custom_gradients import drop_custom_gradients
from revstep.compiler.passes.fuse import fuse, fuse_adjoint
from revstep.compiler.passes.jvp import jvp
from revstep.compiler.passes.layout import LaidOut, choose_layout
from revstep.compiler.passes.legalize_types import legalize_types
from revstep.compiler.passes.limits import check_limits
from revstep.compiler.passes.lower import lower
from revstep.compiler.passes.lower_loops import (
    LoopLowering,
    merge_loops,
    store_loops,
    write_from_loops,
)
from revstep.compiler.passes.pass_through import (
    drop_stores,
    find_negated,
    find_passed,
    negate_cotangents,
    without_constants,
)
from revstep.compiler.passes.reshapes import cancel_reshapes
from revstep.compiler.passes.saved import Cut, choose_cut, read_saved, require_saved, write_saved
from revstep.compiler.passes.slabs import forward_writes
from revstep.compiler.passes.split_fields import split_fields
from revstep.compiler.passes.stencil_weights import weigh_after_shifts
from revstep.compiler.passes.vmap import vmap
from revstep.compiler.passes.work import estimate_work
from revstep.compiler.targets import TARGETS, Target
from revstep.core import cache, collector, errors, progress
from revstep.core.backends import Backend
from revstep.kernels.routine import Routine

IR: TypeAlias = Graph | StagedGraph | Schedule
_IR = TypeVar("_IR", bound=IR)

# Is told each pass's name and result.
Observer: TypeAlias = Callable[[str, IR], None]

# For every target. They run on a step before it is differentiated, and again on its adjoint.
GRAPH_PASSES: tuple[Callable[[Graph], Graph], ...] = (forward_writes, split_fields)


def lay_out(step: Graph, backend: Backend) -> LaidOut:
    """A whole step in the layout that suits a target."""
    step = cancel_reshapes(step)
    return choose_layout(step) if TARGETS[backend].needs_long_rows else LaidOut(step)


class Kernel:
    """The generated code of one forward or reverse step.

    Attributes:
        arguments: The arrays that it takes, in order.
        launches: How many stages (in C) or kernels (in Triton) one step runs.
        streamed: The numbers of the state's leaves that it can copy to the tape.
    """

    def __init__(self, schedule: Schedule, target: Target) -> None:
        self.schedule = schedule
        self.arguments = schedule.arguments
        self.work = estimate_work(schedule)
        self.streamed = frozenset(leaf.number for leaf in schedule.streamed)
        self._target = target
        self._code = target.emit(schedule, None)
        self.launches = self._code.launches

    def source(self, labels: Labels | None = None) -> str:
        """Its text. With `labels` it has the user's names and lines, and is otherwise the same.

        What is built has none, so that no text of the user's reaches a compiler, and so that
        editing a comment or renaming a variable does not build anything again.
        """
        return self._target.emit(self.schedule, labels).source if labels else self._code.source

    def check(self) -> None:
        """Raise BackendUnavailableError if its back end can build nothing."""
        self._code.check()

    def start(self) -> bool:
        """Begin to build it in the background, if it is not cached. Returns whether it is not."""
        return self._code.start()

    def load(self) -> Routine:
        """Build it or find it cached. Raises BackendUnavailableError if it cannot be built."""
        return self._code.load()


class Reverse(NamedTuple):
    """A reverse step.

    Attributes:
        kernel: Its code.
        gives: The leaves of the state and of x that it gives a cotangent.
        passed: For each leaf whose cotangent it does not store, the one whose cotangent that is.
        negated: The leaves whose cotangents it takes and gives with the opposite sign.
    """

    kernel: Kernel
    gives: Names
    passed: Mapping[int, int] = {}
    negated: frozenset[int] = frozenset()


class CompiledStep:
    """A step's graph, and the kernels that are made of it when they are first needed.

    A leaf of the next state goes by the state's name, so `needs_grad` and `seeded` are sets of
    names of the kinds STATE, X, PARAM and Y.

    Attributes:
        graph: The step, after the passes that come before differentiation.
        results: The names of the next state's leaves, then of y's.
        input_dtypes: By name, the dtype in which kernels read each input that they use.
        accumulators: Where its parameters' gradients are summed.
        computes_indices: Whether it or its adjoint adds at indices that it computes.
        has_loops: Whether it has inner loops.
        follows_tracks: Whether its kernels' arrays can be bound to tracks.
        passed: If so, for each leaf that the step only copies, the number of its source.
        constant_leaves: Those that are their own source. The reverse step finds them off the tape.
    """

    def __init__(
        self,
        step: Graph,
        dtype: torch.dtype,
        backend: Backend,
        strong_zero: StrongZero,
        observer: Observer | None = None,
    ) -> None:
        self.dtype = dtype
        self.backend = backend
        self.strong_zero = strong_zero
        self._target = TARGETS[backend]
        self._observer = observer

        self._step = self._run(legalize_types, step, dtype)
        self.graph = self._simplified(self._step)
        self.results = [result_name(array) for array in self.graph.results()]
        self.accumulators = plan_accumulators(self.graph, self._target.accumulator_shape, dtype)
        self.input_dtypes = {array.name: array.dtype for array in self.graph.inputs()}
        operations = {node.op for node in nodes_within(self.graph)}
        self.computes_indices = not operations.isdisjoint(("take", "scatter_add"))
        self.has_loops = "inner_loop" in operations
        self._has_y = _has_y(self.results)
        self.follows_tracks = self._target.follows_tracks
        self.passed = find_passed(self.graph) if self.follows_tracks else {}
        self.constant_leaves = frozenset(i for i, source in self.passed.items() if i == source)

        self._active: dict[Names, Names] = {}
        self._stages: dict[bool, StagedGraph] = {}
        self._forwards: dict[tuple[bool, Cut | None, Names], Kernel] = {}
        self._adjoints: dict[tuple[Names, Names], Graph] = {}
        self._reverses: dict[tuple[Names, Names, Cut | None], Reverse | None] = {}
        self._reverses_by_outputs: dict[object, Reverse] = {}
        self._reverses_in_place: dict[Kernel, Reverse] = {}  # by the kernel that stores all
        self._reads: dict[Names, Names] = {}
        self._cuts: dict[Names, Cut | None] = {}

    def forward(self, with_y: bool, cut: Cut | None = None, dropped: Names = frozenset()) -> Kernel:
        """The forward step, which leaves out y unless it is wanted, and saves any cut's values.

        It does not store the results `dropped`, which are leaves that `droppable` has given.
        """
        with_y = with_y and self._has_y
        key = (with_y, cut, dropped)
        if key not in self._forwards:
            staged = self.stages(with_y) if cut is None else self._saving_stages(with_y, cut)
            if dropped:
                staged = self._run(drop_stores, staged, dropped)
            self._forwards[key] = self._kernel(staged, checks_limits=True)
        return self._forwards[key]

    def droppable(self, with_y: bool) -> Mapping[int, int]:
        """`passed`, unless the forward step is better off storing every leaf.

        A kernel must store something.
        """
        leaves = sum(kind is Kind.STATE for kind, _ in self.results)
        if len(self.passed) in (0, leaves) or self.forward(with_y).schedule.needs_every_store:
            return {}
        return self.passed

    def reverse(self, needs_grad: Names, seeded: Names, cut: Cut | None = None) -> Reverse | None:
        """The reverse step for cotangents of the results `seeded`. None if it has nothing to do.

        With a cut it reads that in the place of the state, or raises NotSavedError if it cannot.
        """
        key = (needs_grad, seeded, cut)
        if key not in self._reverses:
            adjoint = self.adjoint(needs_grad, seeded)
            with_y = _has_y(seeded)
            self._reverses[key] = self._reverse(adjoint, with_y, cut) if adjoint.outputs else None
        return self._reverses[key]

    def reverse_in_place(
        self, needs_grad: Names, seeded: Names, cut: Cut | None = None
    ) -> Reverse | None:
        """`reverse`, without the stores of cotangents that pass through, where that is better."""
        usual = self.reverse(needs_grad, seeded, cut)
        if usual is None or not self.follows_tracks or usual.kernel.schedule.needs_every_store:
            return usual
        if usual.kernel not in self._reverses_in_place:
            adjoint = self.adjoint(needs_grad, seeded)
            negated = find_negated(adjoint)
            if negated:
                adjoint = self._run(negate_cotangents, adjoint, negated)
            passed = find_passed(adjoint)
            found = usual
            if 0 < len(passed) < len(adjoint.results()):
                staged = self._reverse_stages(adjoint, _has_y(seeded), cut)
                staged = self._run(drop_stores, staged, {(Kind.STATE_GRAD, i) for i in passed})
                found = Reverse(self._kernel(staged), usual.gives, passed, negated)
            self._reverses_in_place[usual.kernel] = found
        return self._reverses_in_place[usual.kernel]

    def active(self, needs_grad: Names) -> Names:
        """`needs_grad`, with each leaf of the state and of y that comes to depend on them."""
        if needs_grad not in self._active:
            self._active[needs_grad] = active_arrays(self.graph, needs_grad)
        return self._active[needs_grad]

    def read_in_reverse(self, needs_grad: Names) -> Names:
        """The arrays that the reverse step reads, whichever results the loss uses."""
        if needs_grad not in self._reads:
            adjoint = self.adjoint(needs_grad, needs_grad.intersection(self.results))
            self._reads[needs_grad] = frozenset(array.name for array in adjoint.inputs())
        return self._reads[needs_grad]

    def inner_tape_bytes(self, needs_grad: Names) -> int:
        """The room in which a reverse step keeps the states of its inner loops."""
        if not self.has_loops:
            return 0
        return history_bytes(self.adjoint(needs_grad, needs_grad.intersection(self.results)))

    def cut(self, needs_grad: Names) -> Cut | None:
        """What to tape in the place of the leaves that the reverse step reads, if it is smaller.

        There is none where it would change the order of a sum, as every tape gives the same bits.
        """
        if needs_grad not in self._cuts:
            adjoint = self.adjoint(needs_grad, needs_grad.intersection(self.results))
            has_partial_sums = any(output.target.is_reducing() for output in adjoint.outputs)
            may_reorder = has_partial_sums and self._target.sums_by_tile
            cut = None if may_reorder else choose_cut(self.graph, adjoint)
            if cut is not None and self.constant_leaves:
                cut = without_constants(cut, adjoint, self.constant_leaves)
            self._cuts[needs_grad] = cut
        return self._cuts[needs_grad]

    def stages(self, with_y: bool) -> StagedGraph:
        """The forward step, fused."""
        with_y = with_y and self._has_y
        if with_y not in self._stages:
            self._stages[with_y] = self._fused(self._forward_graph(with_y))
        return self._stages[with_y]

    def adjoint(self, needs_grad: Names, seeded: Names) -> Graph:
        """The reverse step's graph."""
        key = (needs_grad, seeded)
        whole = self._adjoints.get((needs_grad, needs_grad.intersection(self.results)))
        if key not in self._adjoints and whole is not None:
            seeded = with_reached_leaves(whole, seeded)
            key = (needs_grad, seeded)
        if key not in self._adjoints:
            settings = (needs_grad, seeded, self.accumulators, self.strong_zero)
            adjoint = self._run(differentiate, self.graph, *settings)
            self._adjoints[key] = self._run(weigh_after_shifts, self._without_custom(adjoint))
        return self._adjoints[key]

    def jvp(self, tangent_names: Mapping[Name, Name]) -> "CompiledStep":
        """The step that also carries tangents, as the pass `jvp` lays them out."""
        return _jvp(self, tuple(tangent_names.items()))

    def vmap(self, mapped: Names, size: int) -> "CompiledStep":
        """The step over a batch, along a new first axis of its results and `mapped` inputs."""
        return _vmap(self, mapped, size)

    def _forward_graph(self, with_y: bool) -> Graph:
        graph = self.graph.only(lambda result: with_y or result.kind is Kind.NEXT)
        return self._without_custom(graph)

    @collector.paused()
    def _saving_stages(self, with_y: bool, cut: Cut) -> StagedGraph:
        graph = self._run(write_saved, self._forward_graph(with_y), cut)
        return self._fused(self._run(split_fields, graph))

    @collector.paused()
    @progress.compiling("generating a step's kernels")
    def _reverse(self, adjoint: Graph, with_y: bool, cut: Cut | None) -> Reverse:
        """Different seeds often grow to the same adjoint, which is then scheduled once."""
        key = (adjoint.outputs, with_y, cut)
        if key not in self._reverses_by_outputs:
            staged = self._reverse_stages(adjoint, with_y, cut)
            inputs = {Kind.STATE_GRAD: Kind.STATE, Kind.X_GRAD: Kind.X}
            gives = ((inputs[a.kind], a.number) for a in adjoint.results() if a.kind in inputs)
            self._reverses_by_outputs[key] = Reverse(self._kernel(staged), frozenset(gives))
        return self._reverses_by_outputs[key]

    @collector.paused()
    def _reverse_stages(self, adjoint: Graph, with_y: bool, cut: Cut | None) -> StagedGraph:
        if cut is None:
            forward = self.stages(with_y)
        else:
            adjoint = self._run(read_saved, adjoint, cut)
            require_saved(adjoint, cut)
            after_cut = self._run(read_saved, self._forward_graph(with_y), cut)
            forward = self._fused(after_cut)
        expanded = self._expanded(self._simplified(adjoint))
        return self._run(fuse_adjoint, expanded, forward, self._target.costs)

    def _simplified(self, graph: Graph) -> Graph:
        for graph_pass in GRAPH_PASSES:
            graph = self._run(graph_pass, graph)
        return graph

    def _without_custom(self, graph: Graph) -> Graph:
        return self._run(drop_custom_gradients, graph) if has_custom(graph) else graph

    def _expanded(self, graph: Graph) -> Graph:
        for graph_pass in self._target.expand:
            graph = self._run(graph_pass, graph)
        return self._run(store_loops, graph) if self.has_loops else graph

    def _fused(self, graph: Graph) -> StagedGraph:
        return self._run(fuse, self._expanded(graph), self._target.costs)

    @collector.paused()
    @progress.compiling("generating a step's kernels")
    def _kernel(self, staged: StagedGraph, *, checks_limits: bool = False) -> Kernel:
        """With `checks_limits` it raises Unsupported if an inner loop's body is too large."""
        return Kernel(self._scheduled(staged, self._target.plan, checks_limits), self._target)

    def _scheduled(
        self,
        staged: StagedGraph,
        plan: Iterable[Callable[[Schedule], Schedule]],
        checks_limits: bool,
    ) -> Schedule:
        has_loops = any(map(Stage.is_loop, staged.stages()))
        if has_loops:
            staged = self._run(merge_loops, staged)
        for staged_pass in self._target.order:
            staged = self._run(staged_pass, staged)
        if has_loops:
            staged = self._run(write_from_loops, staged)
        staged = self._run(allocate_buffers, staged, self._target.padded_bytes)
        assert staged.buffers is not None
        schedule_body = functools.partial(self._scheduled_body, checks_limits=checks_limits)
        loops = LoopLowering(staged.buffers, schedule_body, self._target.padded_bytes)
        schedule = self._run(lower, staged, self.dtype, loops)
        for schedule_pass in plan:
            schedule = self._run(schedule_pass, schedule)
        return schedule

    def _scheduled_body(self, body: Graph, *, checks_limits: bool) -> Schedule:
        """That of an inner loop. The observer sees it only as part of the step's."""
        unobserved = copy.copy(self)
        unobserved._observer = None
        staged = unobserved._fused(unobserved._without_custom(unobserved._simplified(body)))
        scheduled = functools.cache(
            lambda: unobserved._scheduled(staged, self._target.plan_inner, checks_limits)
        )
        if checks_limits:
            check_limits(staged.stages(), lambda: scheduled().bodies())
        return scheduled()

    @collector.paused()
    @progress.compiling("generating a step's kernels")
    def _run(self, compiler_pass: Callable[..., _IR], *arguments: Any) -> _IR:
        """Run one pass. In strict mode, which the tests run in, its result is verified."""
        result = compiler_pass(*arguments)
        if self._observer is not None:
            self._observer(compiler_pass.__name__, result)
        if errors.is_strict():
            verify(result)
        return result

    def _transformed(self, transform: Callable[..., Graph], *arguments: Any) -> "CompiledStep":
        step = self._run(transform, self._step, *arguments)
        return CompiledStep(step, self.dtype, self.backend, self.strong_zero, self._observer)


def _has_y(names: Iterable[Name]) -> bool:
    return any(kind is Kind.Y for kind, _ in names)


@cache.memoized(64)
def _jvp(step: CompiledStep, tangent_names: tuple[tuple[Name, Name], ...]) -> CompiledStep:
    return step._transformed(jvp, dict(tangent_names), bool(step.strong_zero))


@cache.memoized(64)
def _vmap(step: CompiledStep, mapped: Names, size: int) -> CompiledStep:
    return step._transformed(vmap, mapped, size)
