"""Two autograd Functions that are closed under every transform: a loop, and its adjoint.

Let L be a loop, T = L.jvp(...) its tangent loop, and A(L) its adjoint, which takes L's inputs and
its outputs' cotangents to its inputs' gradients. Each rule is one of these again:

    jvp of L           T
    backward of L      A(L)
    jvp of A(L)        A(T), seeded with the cotangent on T's tangents, its tangent on T's primals
    backward of A(L)   T for the cotangents, and A(T), seeded on T's tangents, for the inputs
    vmap of either     the same of L.vmap(...)

So no stepper needs more than a first-order reverse pass. Beneath all transforms, a loop runs on
plain autograd with its usual tape. An adjoint looks for that forward pass among those of its call,
and repeats it if there is none.
"""

import contextlib
import itertools
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from revstep.core import functorch, torch_private, tracing
from revstep.core.errors import warn_once
from revstep.core.specs import Cotangents, Leaves
from revstep.core.tensors import is_differentiable, refuse_batched
from revstep.runtime.loop import Loop, Mask
from revstep.runtime.vjp import Pullback, masked, uncompress, vjp

# The arguments of each `jvp` and `vmap` by which a loop was derived from the one that was called.
_Derivation: TypeAlias = tuple[object, ...]

# For each tensor, the axis that vmap maps over, if any.
_Axes: TypeAlias = Sequence[int | None]

# What a vmap rule returns: the outputs, and the batch axis of each.
_Batched: TypeAlias = tuple[Leaves, tuple[int, ...]]


def run(loop: Loop, inputs: Leaves) -> Leaves:
    """The outputs of a loop, whose inputs may be wrapped by `torch.func` or carry tangents."""
    if not functorch.in_transform_or_forward_ad():
        return loop.run(inputs)
    job = _Job(loop, tuple(map(functorch.needs_grad, inputs)))
    primals, tangents = functorch.unpack_duals(inputs)
    if all(tangent is None for tangent in tangents) or any(leaf.requires_grad for leaf in inputs):
        return tuple(_Forward.apply(job, *inputs))
    # The tangent loop gives the primals too, where the jvp rule would run the loop first. This
    # short cut is not for inputs that require a gradient: a backward pass at this level would then
    # not see the tangents.
    tangent = job.jvp(primals, tangents)
    outputs = _Forward.apply(tangent.job, *tangent.inputs)
    return tuple(map(functorch.make_dual, *loop.split_jvp_outputs(outputs)))


def backward(loop: Loop, pullback: Pullback, cotangents: Cotangents) -> Cotangents:
    """The gradients of a plain forward pass's inputs, in a form that can be transformed further."""
    job = _Job(loop, pullback.needs_grad, pullbacks=[((), pullback)])
    try:
        return _adjoint(job, pullback.inputs, cotangents)
    finally:
        job.pullbacks.clear()


@dataclass(frozen=True)
class _Job:
    """The one argument of either Function that is no tensor.

    It is no tuple, because `torch.func` would look inside one.
    """

    loop: Loop
    needs_grad: Mask
    derivation: _Derivation = ()
    # The forward passes that have a tape. Every job of one call shares this list.
    pullbacks: list[tuple[_Derivation, Pullback]] = field(default_factory=list)

    @property
    def input_count(self) -> int:
        return len(self.needs_grad)

    def find_pullback(self, inputs: Leaves) -> Pullback | None:
        for derivation, pullback in self.pullbacks:
            if derivation == self.derivation and pullback.serves(inputs, self.needs_grad):
                return pullback
        return None

    def jvp(self, inputs: Leaves, tangents: Cotangents) -> "_Tangent":
        """The tangent loop. A leaf of the state that lacks a tangent starts from zeros."""
        loop = self.loop
        has_tangent = tuple(
            tangent is not None or i < loop.state_count for i, tangent in enumerate(tangents)
        )
        filled = []
        for leaf, tangent, flag in zip(inputs, tangents, has_tangent, strict=True):
            if tangent is not None:
                filled.append(tangent)
            elif flag:
                filled.append(torch.zeros_like(leaf))
            else:
                filled.append(leaf)  # only to hold its place: `jvp_inputs` drops it
        tangents_need_grad = list(map(functorch.needs_grad, filled))
        job = _Job(
            replace(loop, watch=None).jvp(has_tangent),
            loop.jvp_inputs(self.needs_grad, tangents_need_grad, has_tangent),
            (*self.derivation, has_tangent),
            self.pullbacks,
        )
        is_primal = loop.jvp_inputs([True] * len(inputs), [False] * len(inputs), has_tangent)
        return _Tangent(job, loop.jvp_inputs(inputs, filled, has_tangent), is_primal)

    def vmap(
        self, inputs: Leaves, axes: _Axes, also_batched: Sequence[bool], size: int
    ) -> tuple["_Job", Leaves]:
        """The batched loop and its inputs.

        The state, and the inputs in `also_batched`, get the batch axis even if they lack it.
        """
        is_batched = tuple(
            axis is not None or also_batched[i] or i < self.loop.state_count
            for i, axis in enumerate(axes)
        )
        moved = list(inputs)
        for i in itertools.compress(range(len(inputs)), is_batched):
            moved[i] = _with_batch_axis(inputs[i], axes[i], self.input_axis(i), size)
        derivation = (*self.derivation, (is_batched, size))
        batched = replace(self.loop, watch=None).vmap(is_batched, size)
        job = replace(self, loop=batched, derivation=derivation)
        return job, tuple(moved)

    def input_axis(self, i: int) -> int:
        """Where a batched loop has the batch axis of input i: in xs, after the axis of steps."""
        is_xs = 0 <= i - self.loop.state_count < self.loop.xs_count
        return 1 if is_xs else 0

    def output_axis(self, i: int) -> int:
        """Where a batched loop has the batch axis of output i: in ys, after the axis of steps."""
        return 0 if i < self.loop.state_count else 1


class _Tangent(NamedTuple):
    """A tangent loop T, with its inputs."""

    job: _Job
    inputs: Leaves
    is_primal: Mask  # which of them are the original loop's

    def adjoint(self, needs_grad: Mask, seeds: Cotangents) -> Cotangents:
        """A(T), for just the original loop's inputs, of which `needs_grad` is a mask."""
        of_primals = tuple(map(bool, uncompress(needs_grad, self.is_primal)))
        gradients = _adjoint(replace(self.job, needs_grad=of_primals), self.inputs, seeds)
        return tuple(itertools.compress(gradients, self.is_primal))


class _Forward(torch.autograd.Function):
    """L: from a loop's inputs to its outputs."""

    @staticmethod
    def forward(job: _Job, *inputs: Tensor) -> Leaves:
        # A checkpoint would refill this graph from within `_Adjoint`, where forward mode is off.
        hidden = functorch.in_transform_or_dual_level()
        with tracing.outside_saved_tensor_hooks() if hidden else contextlib.nullcontext():
            outputs, pullback = vjp(job.loop.settled().run, inputs, job.needs_grad)
        if any(job.needs_grad):
            job.pullbacks.append((job.derivation, pullback))
        return outputs

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Leaves) -> None:
        _save(ctx, *inputs)

    @staticmethod
    @tracing.untraceable_backward
    def backward(ctx: Any, *cotangents: Tensor | None) -> Cotangents:
        job = replace(ctx.job, needs_grad=ctx.needs_input_grad[1:])
        gradients = _adjoint(job, ctx.saved_tensors, cotangents)
        if not torch_private.backward_retains_graph():
            job.pullbacks.clear()
        return None, *gradients

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Cotangents:
        job: _Job = ctx.job
        with functorch.jvp_rule(ctx.saved_tensors) as inputs:
            output_tangents = _output_tangents(job.loop, job.jvp(inputs, tangents))
        return masked(output_tangents, map(is_differentiable, output_tangents))

    @staticmethod
    def vmap(info: Any, in_dims: _Axes, job: _Job, *inputs: Tensor) -> _Batched:
        axes = in_dims[1:]
        # A gradient that is taken inside this vmap is one for each entry of the batch.
        differentiated_inside = [
            flag and not functorch.needs_grad(leaf)
            for leaf, flag in zip(inputs, job.needs_grad, strict=True)
        ]
        batched_job, moved = job.vmap(inputs, axes, differentiated_inside, info.batch_size)
        try:
            outputs = _Forward.apply(batched_job, *moved)
        except RuntimeError as error:
            if not job.loop.vmap_may_fail:
                raise
            return _one_by_one(_Forward.apply, job, inputs, axes, info.batch_size, error)
        return outputs, tuple(map(job.output_axis, range(len(outputs))))


class _Adjoint(torch.autograd.Function):
    """A(L): from a loop's inputs, then its outputs' cotangents, to the needed gradients."""

    @staticmethod
    def forward(job: _Job, *tensors: Any) -> Leaves:
        inputs, cotangents = _split(job, tensors)
        pullback = job.find_pullback(inputs)
        if pullback is None:
            pullback = vjp(job.loop.settled().run, inputs, job.needs_grad)[1]
        pairs = zip(inputs, pullback.reverse(cotangents), strict=True)
        return tuple(
            torch.zeros_like(leaf) if gradient is None else gradient.clone()
            for leaf, gradient in itertools.compress(pairs, job.needs_grad)
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Leaves) -> None:
        _save(ctx, *inputs)

    @staticmethod
    @tracing.untraceable_backward
    def backward(ctx: Any, *directions: Tensor | None) -> Cotangents:
        """The cotangent of an input's gradient is a direction: a tangent of that input."""
        job: _Job = ctx.job
        inputs, cotangents = _split(job, ctx.saved_tensors)
        given = [direction for direction in directions if direction is not None]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        refuse_batched(*given)
        inputs_need_grad, cotangents_need_grad = _split(job, ctx.needs_input_grad[1:])
        tangents = uncompress(directions, job.needs_grad)
        tangent = _Job(job.loop, inputs_need_grad).jvp(inputs, tangents)

        nothing = (None,) * len(cotangents)
        by_cotangent: Cotangents = nothing
        if any(cotangents_need_grad):
            by_cotangent = masked(_output_tangents(job.loop, tangent), cotangents_need_grad)
        seeds = job.loop.jvp_outputs(primals=nothing, tangents=cotangents)
        by_input = tangent.adjoint(inputs_need_grad, seeds)
        return None, *by_input, *by_cotangent

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Cotangents:
        job: _Job = ctx.job
        input_tangents, cotangent_tangents = _split(job, tangents)
        with functorch.jvp_rule(ctx.saved_tensors) as saved:
            inputs, cotangents = _split(job, saved)
            if all(tangent is None for tangent in input_tangents):
                # An adjoint is linear in the cotangents.
                gradients = _adjoint(job, inputs, cotangent_tangents)
            else:
                seeds = job.loop.jvp_outputs(primals=cotangent_tangents, tangents=cotangents)
                gradients = job.jvp(inputs, input_tangents).adjoint(job.needs_grad, seeds)
        return tuple(itertools.compress(gradients, job.needs_grad))

    @staticmethod
    def vmap(info: Any, in_dims: _Axes, job: _Job, *tensors: Any) -> _Batched:
        axes = in_dims[1:]
        watch = job.loop.watch
        if watch is not None and watch.sees_cotangents:
            raise NotImplementedError(
                "a monitor's backward cannot see a batch of cotangents, as jacrev has; take one "
                "gradient at a time, or leave the monitor out"
            )
        try:
            batched = _batched_adjoint(job, tensors, axes, info.batch_size)
        except RuntimeError as error:
            # If only the cotangents are batched, the entries can share one small tape, which may
            # fit where the batch's did not.
            shares_tape = all(axis is None for axis in axes[: job.input_count])
            if not (job.loop.vmap_may_fail or shares_tape):
                raise
            return _one_by_one(_Adjoint.apply, job, tensors, axes, info.batch_size, error)
        if watch is not None and watch.check_batch is not None:
            watch.check_batch(batched[0])
        return batched


def _save(ctx: Any, job: _Job, *tensors: Tensor | None) -> None:
    ctx.job = job
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    ctx.set_materialize_grads(False)


def _split(job: _Job, items: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Of an item for each tensor that `_Adjoint` takes: the inputs', and the cotangents'."""
    return tuple(items[: job.input_count]), tuple(items[job.input_count :])


def _output_tangents(loop: Loop, tangent: _Tangent) -> Leaves:
    """T: the tangents of the outputs of `loop`."""
    outputs: Leaves = _Forward.apply(tangent.job, *tangent.inputs)
    return loop.split_jvp_outputs(outputs)[1]


def _adjoint(job: _Job, inputs: Leaves, cotangents: Cotangents) -> Cotangents:
    """A(L), with an entry for every input."""
    given = [cotangent for cotangent in cotangents if cotangent is not None]
    refuse_batched(*given)
    if not given or not any(job.needs_grad):
        return (None,) * len(inputs)
    return uncompress(_Adjoint.apply(job, *inputs, *cotangents), job.needs_grad)


def _batched_adjoint(job: _Job, tensors: tuple[Any, ...], axes: _Axes, size: int) -> _Batched:
    """A of the batched loop. Each entry gets its own gradients, even of a shared input."""
    inputs, cotangents = _split(job, tensors)
    input_axes, cotangent_axes = _split(job, axes)
    batched_job, inputs = job.vmap(inputs, input_axes, job.needs_grad, size)
    moved = [
        None if cotangent is None else _with_batch_axis(cotangent, axis, job.output_axis(i), size)
        for i, (cotangent, axis) in enumerate(zip(cotangents, cotangent_axes, strict=True))
    ]
    differentiated = itertools.compress(range(job.input_count), job.needs_grad)
    return _Adjoint.apply(batched_job, *inputs, *moved), tuple(map(job.input_axis, differentiated))


def _with_batch_axis(leaf: Tensor, axis: int | None, target: int, size: int) -> Tensor:
    """`leaf` with its batch axis at `target`. If it has none, it is the same for every entry."""
    if axis is not None:
        return leaf.movedim(axis, target)
    return leaf.unsqueeze(target).expand(*leaf.shape[:target], size, *leaf.shape[target:])


def _one_by_one(
    apply: Callable[..., Leaves],
    job: _Job,
    tensors: tuple[Any, ...],
    axes: _Axes,
    size: int,
    error: RuntimeError,
) -> _Batched:
    """A vmap rule for a step that cannot be batched: it branches on values, or writes into zeros.

    The plain loop may run such a step, since `jacrev` and `jacfwd` batch its derivatives alone.
    """
    warn_once(f"taking a batch one by one, because of: {error!s:.120}")
    traceback.clear_frames(error.__traceback__)  # they may hold the batch's tape
    rows = []
    for i in range(size):
        entry = [
            tensor if axis is None else tensor.select(axis, i)
            for tensor, axis in zip(tensors, axes, strict=True)
        ]
        rows.append(apply(job, *entry))
    outputs = tuple(map(torch.stack, zip(*rows, strict=True)))
    return outputs, (0,) * len(outputs)
