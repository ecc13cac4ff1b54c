"""One call of a loop whose state is sharded: trace, split, agree, and run."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from revstep.compiler.frontend import printing
from revstep.compiler.frontend.instructions import Trace
from revstep.compiler.frontend.partition import Partition, partition
from revstep.compiler.frontend.tracing import TraceResult
from revstep.compiler.ir.arrays import Kind, Name
from revstep.compiler.passes.reshapes import cancel_reshapes
from revstep.core import backends, cache, collector, functorch
from revstep.core.backends import Backend
from revstep.core.errors import BackendUnavailableError, Unsupported
from revstep.core.specs import Leaves, Spec
from revstep.distributed import agreement, boundary, splitting, stepwise, tracing
from revstep.distributed.boundary import Layout, Needs
from revstep.distributed.executor import Executor, Run
from revstep.distributed.fused import FusedExecutor
from revstep.distributed.mesh import Communicator
from revstep.distributed.stepper import refuse_transform
from revstep.kernels.csr.pattern import Pattern
from revstep.runtime.call import Call
from revstep.runtime.ending import refuse_to_go_on
from revstep.runtime.kept import Kept
from revstep.tape.options import Tape


class _Input(NamedTuple):
    """One of the caller's tensors, with what messages call it."""

    tensor: Tensor
    label: str
    layout: Layout


class _Prepared(NamedTuple):
    """What a rank works out alone. `inputs` has the state's leaves, then xs, then parameters."""

    inputs: dict[Name, _Input]
    executor: Executor


class _Report(NamedTuple):
    """What a rank tells the others before a loop."""

    facts: dict[str, object]
    needs: list[Needs]
    host: str


class ShardedCall:
    """A call that all ranks have traced, split and compared. Making one is a collective."""

    def __init__(
        self,
        call: Call,
        state: object,
        xs: object,
        args: tuple[object, ...],
        steps: int | None,
        *,
        backend: Backend,
        strong_zero: bool,
        order: list[int] | None = None,
    ) -> None:
        """`order` is the one that the user has given the kept ys, if any."""
        if functorch.in_transform_or_forward_ad():
            refuse_transform()
        self._call = call
        fake_state, self._state = tracing.with_stand_ins(state)
        self._mesh = next(leaf for leaf in self._state if isinstance(leaf, DTensor)).device_mesh
        self._communicator = Communicator(self._mesh)
        self._rank = self._communicator.rank

        def prepare() -> tuple[_Prepared | None, _Report]:
            fake_xs, xs_leaves = tracing.with_stand_ins(xs)
            stand_ins = call.bind(fake_state, fake_xs, args, steps)
            facts: dict[str, object] = {
                "the count of steps": call.steps,
                "reverse": call.is_reversed,
                "the order of the kept ys": _digest(repr(order).encode()),
            }
            if not call.steps:
                return None, _Report(facts, [], agreement.host())
            target = _target(backend, call.device)
            try:
                traced = tracing.trace(call, stand_ins, strong_zero=strong_zero)
                inputs = self._named_inputs(traced, xs_leaves, stand_ins.args)
                executor = _executor(splitting.Splitter(traced, self._rank, target), inputs)
            except Unsupported as refusal:
                splitting.refuse(str(refusal))
            tracing.remember(traced)
            report = _Report(facts | _facts(traced, inputs), executor.needs(), agreement.host())
            return _Prepared(inputs, executor), report

        prepared, reports = agreement.together(self._communicator, prepare)
        agreement.check_same(self._communicator, {rank: r.facts for rank, r in reports.items()})
        self._neighbours = sum(report.host == agreement.host() for report in reports.values())
        if prepared is not None:
            self._inputs, self._executor = prepared
            by_graph = zip(*(report.needs for report in reports.values()), strict=True)
            needs = [{b: own for rank in ranks for b, own in rank.items()} for ranks in by_graph]
            self._executor.connect(self._communicator, needs)
            self._check_replicas()

    def run(
        self, steps: int, kept: Kept, tape: Tape, *, order: list[int] | None, progress: bool
    ) -> Any:
        """What the user gets, after one or more steps. `order` lists entries of the kept ys."""
        is_first = not any(self._rank.coordinate)
        run = Run(steps, kept, tape, progress and is_first, self._neighbours)
        shards = self._executor.run(self._shards(), run)
        count = len(self._state)
        ys = tuple(shard if order is None else shard[order] for shard in shards[count:])
        return self._call.result(self._global_state(shards[:count]) + self._global_ys(ys))

    def count_steps(self) -> tuple[int, Any]:
        """Take steps, with no gradient, while their y holds. Returns how many, and the state."""
        with torch.no_grad():
            found = self._executor.run_while(self._shards(), self._call.steps)
        if found is None:
            refuse_to_go_on(self._call.steps)
        count, state = found
        last, _ = self._call.result((*self._global_state(state), torch.tensor([False])))
        return count, last

    def needs_grad(self) -> bool:
        """Whether any input does."""
        return any(map(functorch.needs_grad, self._shards()))

    def _named_inputs(self, traced: TraceResult, xs: Leaves, args: Leaves) -> dict[Name, _Input]:
        call = self._call
        arg_names = dict(zip(map(id, args), call.arg_names, strict=True))
        captured = "a tensor of shape {} that the step uses"
        labels = [arg_names.get(id(p), captured.format(list(p.shape))) for p in traced.params]
        kinds = {
            Kind.STATE: (self._state, call.state.names),
            Kind.X: (xs, call.xs.names),
            Kind.PARAM: (tuple(traced.params), labels),
        }
        inputs = {}
        for kind, (tensors, names) in kinds.items():
            for number, (tensor, name) in enumerate(zip(tensors, names, strict=True)):
                split = boundary.split_of(name, tensor, self._mesh, is_stack=kind is Kind.X)
                stack = tuple(tensor.shape[: kind is Kind.X])
                shape = boundary.graph_shape(tensor.shape[len(stack) :], tensor.dtype)
                inputs[kind, number] = _Input(tensor, name, Layout(shape, split, stack))
        return inputs

    def _check_replicas(self) -> None:
        replicated = {}
        for name, (tensor, label, layout) in self._inputs.items():
            if self._rank.replicating(layout.split) and self._executor.is_read(name):
                shard = boundary.local_part(tensor.detach(), layout, self._rank)
                replicated[f"{label} ({name[0]} {name[1]})"] = (shard, layout.split)
        cure = "give every rank the same, from one seed or by a broadcast"
        agreement.check_replicas(self._communicator, replicated, cure)

    def _shards(self) -> Leaves:
        shards = []
        for name, (tensor, _, layout) in self._inputs.items():
            tensor = tensor if self._executor.is_read(name) else tensor.detach()
            shard = boundary.local_part(tensor, layout, self._rank)
            shards.append(shard.flip(0) if name[0] is Kind.X and self._call.is_reversed else shard)
        return tuple(shards)

    def _global_state(self, shards: Leaves) -> Leaves:
        leaves = []
        for leaf, shard in zip(self._state, shards, strict=True):
            placements = leaf.placements if isinstance(leaf, DTensor) else None
            leaves.append(boundary.global_form(shard, Spec.of(leaf), placements, self._mesh))
        return tuple(leaves)

    def _global_ys(self, shards: Leaves) -> Leaves:
        stacks = []
        for number, spec in enumerate(self._call.y.specs if self._call.y else ()):
            split, shard = self._executor.y_splits()[number], shards[number]
            placements = boundary.placements_of_stack(spec, split, self._mesh)
            stack = spec._replace(shape=(len(shard), *spec.shape))
            stacks.append(boundary.global_form(shard, stack, placements, self._mesh))
        return tuple(stacks)


def _executor(splitter: splitting.Splitter, inputs: Mapping[Name, _Input]) -> Executor:
    traced = splitter.traced
    if traced.trace.leaves > len(traced.call.state.specs):
        if traced.has_checks:
            splitting.refuse(
                "it asserts something of its values, or has an inner while_loop; do that outside "
                "the loop"
            )
        splitting.refuse("it draws random numbers; draw them beforehand, and pass them as xs")
    layouts = {name: found.layout for name, found in inputs.items()}
    found = _partition(traced.trace)
    if found.whole is not None:
        return FusedExecutor(splitter, found.whole, layouts)
    if stepwise.solves_in(traced.trace):
        return stepwise.StepwiseExecutor(splitter, layouts)
    splitter.refuse_unfused(found.unfused)
    splitting.refuse("a leaf of the state or y is empty, or has a dtype that kernels lack")


@cache.memoized(16)
@collector.paused()
def _partition(trace: Trace) -> Partition:
    found = partition(trace, strong_zero=False)  # so that a custom backward gets its own error
    return found if found.whole is None else found._replace(whole=cancel_reshapes(found.whole))


def _target(backend: Backend, device: torch.device) -> Backend:
    backends.check_name(backend)
    if backend == "torch":
        raise BackendUnavailableError(
            "only kernels can run a loop over a DTensor, and backend='torch' has none; leave "
            "backend out, or pass the state's full_tensor()"
        )
    return backends.resolve(backend, device)


def _facts(traced: TraceResult, inputs: Mapping[Name, _Input]) -> dict[str, object]:
    """All that decides the ranks' messages, or must be the same for a right result."""
    patterns = (found for found in traced.objects if isinstance(found, Pattern))
    return {
        "the step": _step_digest(traced.trace),
        "the step's numbers": repr(traced.scalars),
        "the points that the step indexes": _digest(*splitting.point_lists(traced.objects)),
        "the rows of a CSR": _digest(*map(_rows_digest, patterns)),
        "the steps whose y is kept": _digest(repr(traced.call.kept).encode()),
        "how the tensors are sharded": [found.layout.split for found in inputs.values()],
        "which tensors need a gradient": [functorch.needs_grad(i.tensor) for i in inputs.values()],
        splitting.OVERLAP_VARIABLE: splitting.overlap_setting(),
    }


@cache.memoized(16)
def _step_digest(trace: Trace) -> bytes:
    """That of its text, and of its solves' options."""
    text = printing.dump(trace).replace(str(trace.device), "device")
    options = (problem.options for problem in stepwise.solves_in(trace).values())
    settings = [(own.method.title, own.rtol, own.atol, own.max_steps) for own in options]
    return _digest(text.encode(), repr(settings).encode())


def _rows_digest(pattern: Pattern) -> bytes:
    arrays = (pattern.offsets, pattern.indices)
    return _digest(*(array.cpu().numpy().tobytes() for array in arrays))


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"|".join(parts)).digest()
