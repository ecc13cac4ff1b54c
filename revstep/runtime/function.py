"""Differentiates a loop on plain tensors: the autograd Function that takes any stepper over a tape.

For s[t+1] = F(s[t], p), the tape holds s[0] ... s[n-1], or enough of them to recompute the rest.
From g[n], the cotangent of s[n], the reverse pass computes g[t] = g[t+1]·∂F/∂s(s[t], p) and sums
g[t+1]·∂F/∂p(s[t], p) over t.

The forward pass runs before the Function is applied, because only then are all of p known: a step
may first touch a tensor at any step. `torch.func` cannot work in that order, so it has Functions of
its own in `transforms`.
"""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revstep.core import functorch, torch_private, tracing
from revstep.core.checksum import words
from revstep.core.specs import Cotangents, Leaves
from revstep.core.tensors import dense, refuse_batched, version
from revstep.runtime import taping, transforms
from revstep.runtime.compile_error import CompileError
from revstep.runtime.loop import Loop, Mask
from revstep.runtime.param_guard import ParamGuard
from revstep.runtime.segments import Taped
from revstep.runtime.stepper import Outcome, Stepper
from revstep.runtime.taping import Recording, Saved
from revstep.runtime.vjp import Pullback, masked, vjp


def run(loop: Loop, inputs: Leaves) -> Leaves:
    """Take all of a loop's steps, and return its outputs. There is a tape only if one is needed."""
    try:
        return _run(loop, inputs)
    except CompileError as error:
        fallback = loop.fall_back(error)
    return fallback.run(inputs)


def _run(loop: Loop, inputs: Leaves) -> Leaves:
    needs_grad = tuple(map(functorch.needs_grad, inputs))
    state = inputs[: loop.state_count]
    with taping.forward_pass(loop) as tick:
        with torch.no_grad():
            stepper = loop.forward(inputs, needs_grad)
            if not any(needs_grad):
                return stepper.finish(taping.run_untaped(loop, stepper, state, tick)).outputs
            taped, outcome = taping.record_pass(loop, stepper, state, 0, tick)
        return join_to_autograd(loop, stepper, taped, outcome, inputs, needs_grad)


def join_to_autograd(
    loop: Loop, stepper: Stepper, taped: Taped, outcome: Outcome, inputs: Leaves, needs_grad: Mask
) -> Leaves:
    """The outputs of a recorded pass, with their graph. `inputs` starts with the tape's state."""
    loop = loop.as_run_by(stepper)
    recording = Recording(loop.closed() if loop.ending else loop, needs_grad, taped.segments)
    params = inputs[taped.segments[0].plan.leaves :]
    finished = _ForwardPass(recording, taped.stacks, params, outcome)
    outputs: Leaves = _TapedLoop.apply(finished, *inputs, *outcome.captured)
    return outputs


class _ForwardPass(NamedTuple):
    recording: Recording
    stacks: Leaves  # the tape's slots, unless they are in a file
    params: Leaves
    outcome: Outcome


class Inputs(NamedTuple):
    """Read only to run the loop again, so changing the first state is no error until then."""

    tensors: Leaves
    versions: list[int]


class _TapedLoop(torch.autograd.Function):
    """The graph's node for a forward pass that has already run."""

    @staticmethod
    def forward(ctx: Any, finished: _ForwardPass, *inputs: Tensor) -> Leaves:
        recording, stacks, params, outcome = finished
        ctx.recording = recording
        ctx.inputs = Inputs(inputs, list(map(version, inputs)))
        snapshots: Leaves = ()
        ctx.guard = None
        if not recording.loop.detects_changed_params:
            ctx.guard = ParamGuard()
            snapshots = ctx.guard.snapshot(params)
        # Saved, the tape is freed with the graph, and a changed parameter is an error.
        ctx.save_for_backward(*stacks, *params, *outcome.residuals, *snapshots)
        ctx.counts = len(stacks), len(params), len(outcome.residuals), len(snapshots)
        ctx.mark_non_differentiable(*outcome.constant)
        ctx.set_materialize_grads(False)
        return outcome.outputs

    @staticmethod
    @tracing.untraceable_backward
    def backward(ctx: Any, *cotangents: Tensor | None) -> Cotangents:
        given = [cotangent for cotangent in cotangents if cotangent is not None]
        refuse_batched(*given)
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        saved = _unpack(ctx, strict=is_backward_transformed())
        inputs: Inputs = ctx.inputs
        if not torch_private.backward_retains_graph():
            ctx.inputs = None
        return None, *backward(ctx.recording, saved, inputs, cotangents, ctx.needs_input_grad[1:])


def is_backward_transformed() -> bool:
    """Whether a backward pass is differentiated or transformed, and so may run the loop again."""
    return torch.is_grad_enabled() or functorch.in_transform_or_forward_ad()


def backward(
    recording: Recording, saved: Saved, inputs: Inputs, cotangents: Cotangents, needs_grad: Mask
) -> Cotangents:
    """The gradients of a recorded loop's inputs, which can be differentiated if they are to be."""
    pull_back = functools.partial(_reverse_or_rerun, recording, saved, inputs)
    if not is_backward_transformed():
        return masked(pull_back(cotangents), needs_grad)
    if _were_modified(inputs.tensors, inputs.versions):
        raise RuntimeError(
            "an input of the loop that higher derivatives need has been modified by an "
            "inplace operation; change it after them, or give the loop a clone"
        )
    pullback = Pullback(inputs.tensors, needs_grad, pull_back)
    return transforms.backward(recording.loop, pullback, cotangents)


def _were_modified(tensors: Leaves, versions: list[int]) -> bool:
    return list(map(version, tensors)) != versions


def _unpack(ctx: Any, *, strict: bool) -> Saved:
    """What `forward` saved, with the parameters as they were then."""
    saved = iter(ctx.saved_tensors)
    stacks, params, residuals, snapshots = (tuple(itertools.islice(saved, n)) for n in ctx.counts)
    if ctx.guard is not None:
        params = ctx.guard.restore(params, snapshots, strict=strict)
    return Saved(stacks, params, residuals)


def _reverse_or_rerun(
    recording: Recording, saved: Saved, inputs: Inputs, cotangents: Cotangents
) -> Cotangents:
    """`reverse`, or if its kernels cannot be generated, both passes of the loop's fallback.

    That needs a tape of its own, since this one may lack the leaves that the kernels do not read.
    """
    try:
        return taping.reverse(recording, saved, cotangents)
    except CompileError as error:
        fallback = recording.loop.fall_back(error)
    count = recording.loop.state_count
    state = inputs.tensors[:count]
    has_new_version = _were_modified(state, inputs.versions[:count])
    if has_new_version or _differs_from_tape(state, recording, saved):
        raise RuntimeError(
            "the loop's reverse kernels could not be built, so it must run again from its first "
            "state, which has been modified since the forward pass; change it after backward, or "
            "give the loop a clone"
        )
    _, pullback = vjp(fallback.run, state + saved.params, recording.needs_grad)
    return pullback.reverse(cotangents)


def _differs_from_tape(state: Leaves, recording: Recording, saved: Saved) -> bool:
    """Whether slot 0 shows a write to the first state that left no version, as NumPy's do.

    It can tell only for the leaves that the tape holds exactly, in memory.
    """
    plan = recording.segments[0].plan
    if plan.lossy or plan.offloaded:
        return False
    for leaf, stack in zip(state, saved.stacks[: len(state)], strict=True):
        if stack.numel() and not torch.equal(words(dense(leaf.detach())), words(dense(stack[0]))):
            return True
    return False
