"""Two autograd Functions that are closed under every transform: a loop, and its adjoint.

With L a loop, T its tangent loop and A(L) its adjoint, each rule is one of these again:

    jvp of L        T
    backward of L   A(L)
    jvp of A(L)     A(T), seeded with the cotangent on T's tangents, and its tangent on T's values
    backward of A   T for the cotangents, and A(T) for the inputs
    vmap of either  the same of the batched loop

Beneath all transforms, a loop runs on plain autograd with its usual tape. An adjoint looks for that
run among those of its call, and repeats it if there is none.
"""

import contextlib
import itertools
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revstep.core import functorch, torch_private, tracing
from revstep.core.errors import warn_once
from revstep.core.specs import Cotangents, Leaves
from revstep.core.tensors import is_differentiable, refuse_batched
from revstep.runtime.loop import Mask, System


class Run(NamedTuple):
    """A finished forward pass."""

    lineage: tuple[object, ...]
    inputs: Leaves
    wanted: Mask
    reverse: Callable[[Cotangents], Cotangents]


@dataclass(frozen=True)
class _Job:
    system: System
    wanted: Mask  # by input
    lineage: tuple[object, ...] = ()  # how the system was derived from the call's own
    runs: list[Run] = field(default_factory=list)  # shared by the whole call

    def tangent(self, inputs: Leaves, tangents: Cotangents) -> tuple["_Job", Leaves, list[int]]:
        """The tangent loop, its inputs, and where among them `inputs` are."""
        system = self.system
        moving = tuple(t is not None or i < system.leaves for i, t in enumerate(tangents))
        slopes = [
            torch.zeros_like(leaf) if t is None and flag else leaf if t is None else t
            for leaf, t, flag in zip(inputs, tangents, moving, strict=True)
        ]
        wanted = system.paired(self.wanted, list(map(functorch.needs_grad, slopes)), moving)
        primal = system.paired([True] * len(moving), [False] * len(moving), moving)
        job = _Job(system.tangent(moving), wanted, (*self.lineage, moving), self.runs)
        return job, system.paired(inputs, slopes, moving), [i for i, p in enumerate(primal) if p]

    def batched(
        self, inputs: Leaves, axes: Sequence[int | None], also: Sequence[bool], size: int
    ) -> tuple["_Job", Leaves]:
        """The state, and the inputs marked in `also`, get the batch axis even if they lack it."""
        system = self.system
        mapped = tuple(
            axis is not None or also[i] or i < system.leaves for i, axis in enumerate(axes)
        )
        moved = tuple(
            _with_batch(leaf, axis, self.axis(i), size) if flag else leaf
            for i, (leaf, axis, flag) in enumerate(zip(inputs, axes, mapped, strict=True))
        )
        lineage = (*self.lineage, (mapped, size))
        return replace(self, system=system.batched(mapped, size), lineage=lineage), moved

    def axis(self, i: int) -> int:
        return int(0 <= i - self.system.leaves < self.system.inputs)


def _with_batch(leaf: Tensor, axis: int | None, to: int, size: int) -> Tensor:
    if axis is not None:
        return leaf.movedim(axis, to)
    return leaf.unsqueeze(to).expand(*leaf.shape[:to], size, *leaf.shape[to:])


def run(system: System, inputs: Leaves) -> Leaves:
    """Run a loop whose inputs may be wrapped, or carry tangents."""
    job = _Job(system, tuple(map(functorch.needs_grad, inputs)))
    primals, tangents = functorch.unpack_duals(inputs)
    if all(tangent is None for tangent in tangents) or any(leaf.requires_grad for leaf in inputs):
        return tuple(_Loop.apply(job, *inputs))
    # The tangent loop gives the values too, where the jvp rule would run the loop first. But a
    # backward pass at this level would then not see the tangents.
    job, paired, _ = job.tangent(primals, tangents)
    outputs = _Loop.apply(job, *paired)
    values = (
        *outputs[: system.leaves],
        *outputs[2 * system.leaves : system.leaves + len(outputs) // 2],
    )
    return tuple(map(functorch.make_dual, values, system.tangent_outputs(outputs)))


def reverse(system: System, done: Run, cotangents: Cotangents) -> Cotangents:
    """The gradients of a plain run's inputs, in a form that can be transformed further."""
    job = _Job(system, done.wanted, runs=[done])
    try:
        return _adjoint(job, done.inputs, cotangents)
    finally:
        job.runs.clear()


def start(
    function: Callable[[Leaves], Leaves],
    inputs: Leaves,
    wanted: Mask,
    lineage: tuple[Any, ...] = (),
) -> tuple[Leaves, Run]:
    """Run `function` on a graph of its own."""
    leaves = tuple(t.detach().requires_grad_(w) for t, w in zip(inputs, wanted, strict=True))
    with torch.set_grad_enabled(any(wanted)):
        outputs = function(leaves)
    ends = [torch.autograd.graph.get_gradient_edge(t) if t.requires_grad else None for t in outputs]

    def backward(cotangents: Cotangents) -> Cotangents:
        pairs = [(e, g) for e, g in zip(ends, cotangents, strict=True) if e and g is not None]
        if not pairs:
            return (None,) * len(leaves)
        (edges, seeds), sources = zip(*pairs, strict=True), list(itertools.compress(leaves, wanted))
        found = iter(torch.autograd.grad(edges, sources, seeds, True, allow_unused=True))
        return tuple(next(found) if flag else None for flag in wanted)

    return tuple(t.detach() for t in outputs), Run(lineage, leaves, wanted, backward)


def serves(done: Run, inputs: Leaves, wanted: Mask) -> bool:
    enough = all(had or not needed for had, needed in zip(done.wanted, wanted, strict=True))
    return enough and all(
        a.is_set_to(b) or torch.equal(a, b) for a, b in zip(done.inputs, inputs, strict=True)
    )


def _keep(ctx: Any, job: _Job, tensors: Sequence[Tensor | None]) -> None:
    ctx.job = job
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    ctx.set_materialize_grads(False)


class _Loop(torch.autograd.Function):
    @staticmethod
    def forward(job: _Job, *inputs: Tensor) -> Leaves:
        # A checkpoint would refill this graph from within `_Adjoint`, where forward mode is off.
        hidden = functorch.in_transform_or_dual_level()
        with tracing.outside_saved_tensor_hooks() if hidden else contextlib.nullcontext():
            outputs, done = start(job.system.run, inputs, job.wanted, job.lineage)
        job.runs.extend([done] * any(job.wanted))
        return outputs

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Leaves) -> None:
        _keep(ctx, inputs[0], inputs[1:])

    @staticmethod
    @tracing.untraceable_backward
    def backward(ctx: Any, *cotangents: Tensor | None) -> Cotangents:
        job = replace(ctx.job, wanted=ctx.needs_input_grad[1:])
        gradients = _adjoint(job, ctx.saved_tensors, cotangents)
        if not torch_private.backward_retains_graph():
            job.runs.clear()
        return None, *gradients

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Cotangents:
        with functorch.jvp_rule(ctx.saved_tensors) as inputs:
            job, paired, _places = ctx.job.tangent(inputs, tangents)
            slopes = ctx.job.system.tangent_outputs(_Loop.apply(job, *paired))
        return tuple(t if is_differentiable(t) else None for t in slopes)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], job: _Job, *inputs: Tensor) -> Any:
        # A gradient that is taken inside this vmap is one for each entry of the batch.
        inside = [
            w and not functorch.needs_grad(t) for t, w in zip(inputs, job.wanted, strict=True)
        ]
        batch, moved = job.batched(inputs, axes[1:], inside, info.batch_size)
        try:
            outputs = _Loop.apply(batch, *moved)
        except RuntimeError as error:
            if job.system.always_batches:
                raise
            return _one_by_one(_Loop.apply, job, inputs, axes[1:], info.batch_size, error)
        return outputs, tuple(int(i >= job.system.leaves) for i in range(len(outputs)))


def _adjoint(job: _Job, inputs: Leaves, cotangents: Cotangents) -> Cotangents:
    given = [g for g in cotangents if g is not None]
    refuse_batched(*given)
    if not given or not any(job.wanted):
        return (None,) * len(inputs)
    found = iter(_Adjoint.apply(job, *inputs, *cotangents))
    return tuple(next(found) if flag else None for flag in job.wanted)


class _Adjoint(torch.autograd.Function):
    """From a loop's inputs and its outputs' cotangents, to the gradients that are wanted."""

    @staticmethod
    def forward(job: _Job, *tensors: Any) -> Leaves:
        inputs, cotangents = tensors[: len(job.wanted)], tensors[len(job.wanted) :]
        runs = (r for r in job.runs if r.lineage == job.lineage and serves(r, inputs, job.wanted))
        done = next(runs, None) or start(job.system.run, inputs, job.wanted)[1]
        gradients = zip(inputs, done.reverse(cotangents), job.wanted, strict=True)
        return tuple(torch.zeros_like(t) if g is None else g.clone() for t, g, w in gradients if w)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Leaves) -> None:
        _keep(ctx, inputs[0], inputs[1:])

    @staticmethod
    @tracing.untraceable_backward
    def backward(ctx: Any, *directions: Tensor | None) -> Cotangents:
        count, system, saved = len(ctx.job.wanted), ctx.job.system, ctx.saved_tensors
        if all(direction is None for direction in directions):
            return (None,) * (1 + len(saved))
        refuse_batched(*(direction for direction in directions if direction is not None))
        inputs, cotangents, wanted = saved[:count], saved[count:], ctx.needs_input_grad[1:]
        rest = iter(directions)
        tangents = tuple(next(rest) if flag else None for flag in ctx.job.wanted)
        job, paired, places = _Job(system, wanted[:count]).tangent(inputs, tangents)
        slopes = [None] * len(cotangents)
        if any(wanted[count:]):
            slopes = system.tangent_outputs(_Loop.apply(job, *paired))
        seeds = system.paired_outputs([None] * len(cotangents), cotangents)
        found = _adjoint(_only(job, places, wanted), paired, seeds)
        by_cotangent = (s if flag else None for s, flag in zip(slopes, wanted[count:], strict=True))
        return None, *(found[i] for i in places), *by_cotangent

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Cotangents:
        wanted, count = ctx.job.wanted, len(ctx.job.wanted)
        with functorch.jvp_rule(ctx.saved_tensors) as saved:
            if all(tangent is None for tangent in tangents[:count]):
                found = _adjoint(ctx.job, saved[:count], tangents[count:])
                return tuple(itertools.compress(found, wanted))
            job, paired, places = ctx.job.tangent(saved[:count], tangents[:count])
            seeds = ctx.job.system.paired_outputs(tangents[count:], saved[count:])
            found = _adjoint(_only(job, places, wanted), paired, seeds)
        return tuple(found[i] for i in itertools.compress(places, wanted))

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], job: _Job, *tensors: Any) -> Any:
        try:
            return _batched_adjoint(job, tensors, axes[1:], info.batch_size)
        except RuntimeError as error:
            shared_tape = all(axis is None for axis in axes[1 : 1 + len(job.wanted)])
            if job.system.always_batches and not shared_tape:
                raise
            return _one_by_one(_Adjoint.apply, job, tensors, axes[1:], info.batch_size, error)


def _one_by_one(
    apply: Callable[..., Leaves],
    job: _Job,
    tensors: tuple[Any, ...],
    axes: tuple[Any, ...],
    size: int,
    error: RuntimeError,
) -> tuple[Leaves, tuple[int, ...]]:
    """A vmap rule for a step that cannot be batched: it branches on values, or writes into zeros.

    The plain loop may run such a step, since `jacrev` and `jacfwd` batch its derivatives alone.
    """
    warn_once(f"taking a batch one by one, because of: {error!s:.120}")
    traceback.clear_frames(error.__traceback__)  # they may hold the batch's tape
    pairs = list(zip(tensors, axes, strict=True))
    rows = [
        apply(job, *(t if axis is None else t.select(axis, i) for t, axis in pairs))
        for i in range(size)
    ]
    outputs = tuple(map(torch.stack, zip(*rows, strict=True)))
    return outputs, (0,) * len(outputs)


def _batched_adjoint(job: _Job, tensors: tuple[Any, ...], axes: tuple[Any, ...], size: int) -> Any:
    count = len(job.wanted)
    job, inputs = job.batched(tensors[:count], axes[:count], job.wanted, size)
    cotangents = (
        g if g is None else _with_batch(g, axis, int(i >= job.system.leaves), size)
        for i, (g, axis) in enumerate(zip(tensors[count:], axes[count:], strict=True))
    )
    places = itertools.compress(range(count), job.wanted)
    return _Adjoint.apply(job, *inputs, *cotangents), tuple(map(job.axis, places))


def _only(job: _Job, places: list[int], wanted: Mask) -> _Job:
    """A tangent loop's job, wanting gradients of the original's inputs alone."""
    chosen = set(itertools.compress(places, wanted))
    return replace(job, wanted=tuple(i in chosen for i in range(len(job.wanted))))
