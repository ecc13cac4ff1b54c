"""One call of a loop whose state is sharded: trace, split, agree, and run."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from revstep.compiler.executor.compiled import CompiledLoop
from revstep.compiler.executor.fallback import Fallback
from revstep.compiler.executor.workspace import Constants
from revstep.compiler.frontend.tracing import TraceResult
from revstep.compiler.ir.arrays import Kind, Name, Names
from revstep.compiler.passes.activity import active_arrays
from revstep.core import backends, functorch
from revstep.core.backends import Backend
from revstep.core.errors import BackendUnavailableError, Unsupported
from revstep.core.specs import Leaves, Spec
from revstep.distributed import agreement, boundary, indices, splitting, tracing
from revstep.distributed.boundary import Layout
from revstep.distributed.halos import Field, Halo
from revstep.distributed.indices import Region
from revstep.distributed.mesh import Communicator, Split
from revstep.distributed.splitting import SplitStep
from revstep.distributed.stepper import ShardedLoop, refuse_transform
from revstep.runtime.call import Call
from revstep.runtime.compile_error import CompileError
from revstep.runtime.ending import refuse_to_go_on
from revstep.runtime.kept import ALL, Kept
from revstep.runtime.loop import Loop
from revstep.tape.options import Tape


class _Input(NamedTuple):
    """One of the caller's tensors, with what messages call it."""

    tensor: Tensor
    label: str
    split: Split


class _Prepared(NamedTuple):
    """What a rank works out alone. `inputs` has the state's leaves, then xs, then parameters."""

    traced: TraceResult
    inputs: dict[Name, _Input]
    step: SplitStep


class _Report(NamedTuple):
    """What a rank tells the others before a loop."""

    facts: dict[str, object]
    needed: Mapping[Name, Region]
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
    ) -> None:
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
            facts: dict[str, object] = {"the count of steps": call.steps}
            if not call.steps:
                return None, _Report(facts, {}, agreement.host())
            target = _target(backend, call.device)
            try:
                traced = tracing.trace(call, stand_ins, strong_zero=strong_zero)
                inputs = self._named_inputs(traced, xs_leaves, stand_ins.args)
                splits = {name: found.split for name, found in inputs.items()}
                step = splitting.split_step(traced, splits, self._rank, target)
            except Unsupported as refusal:
                splitting.refuse(str(refusal))
            tracing.remember(traced)
            prepared = _Prepared(traced, inputs, step)
            return prepared, _Report(facts | _facts(prepared), step.local.needed, agreement.host())

        prepared, self._reports = agreement.together(self._communicator, prepare)
        agreement.check_same(self._communicator, {r: x.facts for r, x in self._reports.items()})
        if prepared is not None:
            self._traced, self._inputs, self._step = prepared
            self._check_replicas()

    def run(
        self, steps: int, kept: Kept, tape: Tape, *, order: list[int] | None, progress: bool
    ) -> Any:
        """What the user gets, after one or more steps. `order` lists entries of the kept ys."""
        active = self._active()
        loop = self._loop(steps, kept, active, tape, progress=progress)
        arrays = self._arrays(loop)
        loop = self._with_agreed_tape(loop, arrays)
        return self._result(loop.run(arrays), kept.before(steps), active, order)

    def count_steps(self) -> tuple[int, Any]:
        """Take steps, with no gradient, while their y holds. Returns how many, and the result."""
        with torch.no_grad():
            loop = self._loop(1, ALL, frozenset(), Tape(), progress=False)
            arrays = self._arrays(loop)
            loop = self._with_agreed_tape(loop, arrays)
            stepper = loop.forward(arrays, (False,) * len(arrays))
            state = arrays[: loop.state_count]
            for count in range(1, self._call.steps + 1):
                state = stepper.advance(state, 0, 1, None)
                outputs = stepper.finish(state).outputs
                holds = outputs[-1].clone()
                self._communicator.sum([holds])
                if not holds:
                    return count, self._result(outputs, 1, frozenset(), None)
                stepper.complete(state, 0)
        refuse_to_go_on(self._call.steps)

    def needs_grad(self) -> bool:
        """Whether any input does."""
        return bool(self._active())

    # Before the ranks have met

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
                inputs[kind, number] = _Input(tensor, name, split)
        return inputs

    # After

    def _check_replicas(self) -> None:
        replicated = {}
        for name, (tensor, label, split) in self._inputs.items():
            if self._rank.replicating(split) and self._is_read(name):
                shard = boundary.local_part(tensor.detach(), self._layout(name), self._rank)
                replicated[f"{label} ({name[0]} {name[1]})"] = (shard, split)
        cure = "give every rank the same, from one seed or by a broadcast"
        agreement.check_replicas(self._communicator, replicated, cure)

    def _is_read(self, name: Name) -> bool:
        return name[0] is Kind.STATE or name in self._read_by_step

    @functools.cached_property
    def _read_by_step(self) -> Names:
        return frozenset(array.name for array in self._step.whole.inputs())

    def _active(self) -> Names:
        """The inputs that need a gradient, and the results that depend on them."""
        needed = (name for name, found in self._inputs.items() if functorch.needs_grad(found[0]))
        return active_arrays(self._step.whole, frozenset(filter(self._is_read, needed)))

    def _layout(self, name: Name) -> Layout:
        tensor, _, split = self._inputs[name]
        is_stack = name[0] is Kind.X
        shape = boundary.graph_shape(tensor.shape[is_stack:], tensor.dtype)
        copied = self._step.local.needed.get(name)
        if name[0] is Kind.STATE:
            copied = indices.whole(shape)
        held = self._step.local.held.get(name)
        return Layout(shape, split, held, copied, tuple(tensor.shape[:is_stack]))

    def _y_layout(self, number: int, count: int) -> Layout:
        assert self._call.y is not None
        spec = self._call.y.specs[number]
        shape = boundary.graph_shape(spec.shape, spec.dtype)
        split = self._step.placed.arrays[Kind.Y, number]
        held = self._step.local.held[Kind.Y, number]
        return Layout(shape, split, held, indices.whole(shape), (count,))

    def _halo(self, *kinds: Kind) -> Halo:
        """That of the inputs of these kinds. The state is sent from the arrays that it is in."""
        fields = []
        for name in self._inputs:
            layout = self._layout(name)
            held = layout.held or indices.entire(layout.shape)
            source = held if name[0] is Kind.STATE else layout.shard(self._rank)
            needed = {
                rank: report.needed.get(name) if name[0] in kinds else None
                for rank, report in self._reports.items()
            }
            fields.append(Field(layout.shape, layout.split, source, held, needed))
        return Halo(self._communicator, fields)

    def _loop(
        self, steps: int, kept: Kept, active: Names, tape: Tape, *, progress: bool
    ) -> ShardedLoop:
        step, device = self._step, self._traced.trace.device
        specs = {
            kind: tuple(
                Spec(a.shape, a.dtype, device) for a in step.local.graph.results() if a.kind is kind
            )
            for kind in (Kind.NEXT, Kind.Y)
        }
        own = len(self._state)
        active_leaves = [(Kind.STATE, i) in active for i in range(own)]
        active_leaves += [bool(active) and s.is_differentiable for s in specs[Kind.NEXT][own:]]
        settings: dict[str, Any] = {
            "state_count": len(specs[Kind.NEXT]),
            "xs_count": len(self._call.xs.specs),
            "steps": steps,
            "kept": kept,
            "tape": tape,
            "progress": progress and not any(self._rank.coordinate),
        }
        local = CompiledLoop(
            **settings,
            constants=Constants(self._traced.scalars, step.local.objects),
            y_specs=specs[Kind.Y],
            fallback=Fallback(_no_fallback, step.code.backend),
            code=step.code,
            state_specs=specs[Kind.NEXT],
        )
        return ShardedLoop(
            **settings,
            local=local,
            phases=step.phases,
            active_leaves=tuple(active_leaves),
            period=step.period,
            halo=self._halo(Kind.STATE),
            communicator=self._communicator,
        )

    def _arrays(self, loop: ShardedLoop) -> Leaves:
        """The loop's inputs. Its totals are yet to be written."""
        layouts = list(map(self._layout, self._inputs))
        shards = []
        for (name, found), layout in zip(self._inputs.items(), layouts, strict=True):
            tensor = found.tensor if self._is_read(name) else found.tensor.detach()
            shard = boundary.local_part(tensor, layout, self._rank)
            shards.append(shard.flip(0) if name[0] is Kind.X and self._call.is_reversed else shard)
        inputs = boundary.Inputs(self._communicator, layouts, self._halo(Kind.X, Kind.PARAM))
        arrays: Leaves = boundary.Distribute.apply(inputs, *shards)
        own = len(self._state)
        totals = [spec.stack(1)[0].zero_() for spec in loop.local.state_specs[own:]]
        return (*arrays[:own], *totals, *arrays[own:])

    def _with_agreed_tape(self, loop: ShardedLoop, arrays: Leaves) -> ShardedLoop:
        """Also builds the forward kernels, so that all ranks hear of a failure."""
        local = loop.local
        needs_grad = tuple(map(functorch.needs_grad, arrays))
        neighbours = sum(report.host == agreement.host() for report in self._reports.values())

        def offer() -> tuple[None, agreement.TapeOffer]:
            try:
                for code in (local.code, *loop.phases):
                    code.forward(with_y=loop.kept.is_all or code is not local.code).check()
                if not any(needs_grad):
                    return None, agreement.TapeOffer(every_step=True, states=loop.steps)
                active = local.active(loop.local_mask(needs_grad))
                read = None if loop.phases else local.taped_leaves(active)
                cut = None if loop.phases else local.intermediates(active)
                sizes = (local.state_specs, loop.steps, read, cut, local.work())
            except CompileError as error:
                raise error.cause from None
            return None, agreement.offer_tape(loop.tape, *sizes, neighbours)

        _, offers = agreement.together(self._communicator, offer)
        tape, holds_every_step = agreement.agreed_tape(loop.tape, loop.steps, offers)
        return replace(loop, tape=tape, holds_every_step=holds_every_step)

    def _result(
        self, outputs: Leaves, kept_count: int, active: Names, order: list[int] | None
    ) -> Any:
        call, own = self._call, len(self._state)
        y_specs = call.y.specs if call.y else ()
        names = [(Kind.STATE, i) for i in range(own)] + [(Kind.Y, i) for i in range(len(y_specs))]
        layouts = [self._layout(name) for name in names[:own]]
        layouts += [self._y_layout(number, kept_count) for number in range(len(y_specs))]
        labels = call.state.names + (call.y.names if call.y else [])
        is_active = [name in active for name in names]
        form = boundary.Outputs(self._communicator, layouts, labels, own, is_active)
        ys = outputs[len(outputs) - len(y_specs) :]
        shards = boundary.Collect.apply(form, *outputs[:own], *ys)

        results = []
        for leaf, shard in zip(self._state, shards, strict=False):
            placements = leaf.placements if isinstance(leaf, DTensor) else None
            results.append(boundary.global_form(shard, Spec.of(leaf), placements, self._mesh))
        for spec, layout, shard in zip(y_specs, layouts[own:], shards[own:], strict=True):
            of_stack = boundary.placements_of_stack(spec, layout.split, self._mesh)
            if order is not None:
                shard = shard[order]
            stack = spec._replace(shape=(len(shard), *spec.shape))
            results.append(boundary.global_form(shard, stack, of_stack, self._mesh))
        return call.result(tuple(results))


def _target(backend: Backend, device: torch.device) -> Backend:
    backends.check_name(backend)
    if backend == "torch":
        raise BackendUnavailableError(
            "only kernels can run a loop over a DTensor, and backend='torch' has none; leave "
            "backend out, or pass the state's full_tensor()"
        )
    return backends.resolve(backend, device)


def _no_fallback() -> Loop:
    raise AssertionError("a named back end has no fallback")


def _facts(prepared: _Prepared) -> dict[str, object]:
    """All that decides the ranks' messages, or must be the same for a right result."""
    traced, inputs, step = prepared
    call = traced.call
    return {
        "the step": _digest(step.listing.encode()),
        "the step's numbers": repr(traced.scalars),
        "the points that the step indexes": _digest(*splitting.point_lists(traced.objects)),
        "the steps whose y is kept": _digest(repr(call.kept).encode()),
        "how the tensors are sharded": [found.split for found in inputs.values()],
        "which tensors need a gradient": [functorch.needs_grad(i.tensor) for i in inputs.values()],
    }


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"|".join(parts)).digest()
