"""A step as a closed function of flat tensors, which `torch.func` can transform."""

import itertools
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from revstep.core import functorch
from revstep.core.specs import Leaves
from revstep.core.tensors import is_differentiable
from revstep.eager.substitution import Substitution
from revstep.runtime.bindings import Bindings
from revstep.runtime.call import Call
from revstep.runtime.loop import Loop, Mask

# From the state, x and the parameters to the next state and y. It reads no other tensor that
# carries a derivative.
FlatStep: TypeAlias = Callable[[Leaves], Leaves]


def lift(
    call: Call, state_count: int, captured: Leaves, bindings: Bindings | None = None
) -> FlatStep:
    """A user's step, with the tensors that it captures lifted into parameters.

    Args:
        call: The step. The tensors of its args are the first parameters.
        state_count: The leaves of the flat state. Any beyond the call's own are passed through.
        captured: The remaining parameters stand for these.
        bindings: The values that the step's variables are to have. By default, their present ones.
    """
    if bindings is None:
        bindings = Bindings(call.roots())
        bindings.settle(set(map(id, captured)))
    own_count = len(call.state.specs)
    x_end = state_count + len(call.xs.specs)
    args_end = x_end + len(call.arg_names)

    def step(inputs: Leaves) -> Leaves:
        substitutes = dict(zip(map(id, captured), inputs[args_end:], strict=True))
        # The step may write into its state, and the inputs' tangents may share memory.
        state = tuple(leaf.clone() for leaf in inputs[:own_count])
        substitution = Substitution(substitutes, inputs + state)
        arguments = call.arguments(inputs[x_end:args_end])
        with bindings.restored(), substitution:
            # Any step but the first, whose state may have its keys in another order.
            state, y = call(1, state, inputs[state_count:x_end], arguments, keep=True)
        # The step may return a captured tensor, with no call in between.
        return (
            *map(substitution.substitute, state),
            *inputs[own_count:state_count],
            *map(substitution.substitute, y),
        )

    return step


def jvp(step: FlatStep, loop: Loop, has_tangent: Mask) -> FlatStep:
    """The step of `loop.jvp(has_tangent)`, where `step` is that of `loop`."""
    count = len(has_tangent)
    is_primal = loop.jvp_inputs([True] * count, [False] * count, has_tangent)
    is_tangent = [not flag for flag in is_primal]
    places_with_tangent = list(itertools.compress(range(count), has_tangent))

    def tangent_step(joined: Leaves) -> Leaves:
        primals = tuple(itertools.compress(joined, is_primal))
        pairs = zip(places_with_tangent, itertools.compress(joined, is_tangent), strict=True)
        # torch.func.jvp takes only real or complex tensors.
        tangents = {i: tangent for i, tangent in pairs if is_differentiable(primals[i])}
        return loop.jvp_outputs(*push_forward(step, primals, tangents))

    return tangent_step


def push_forward(
    step: FlatStep, primals: Leaves, tangents: dict[int, Tensor]
) -> tuple[Leaves, Leaves]:
    """A step's outputs and their tangents, given the tangents of some inputs by their places."""

    def differentiable_part(*varied: Tensor) -> tuple[Leaves, Leaves]:
        inputs = list(primals)
        for i, value in zip(tangents, varied, strict=True):
            inputs[i] = value
        outputs = step(tuple(inputs))
        return tuple(filter(is_differentiable, outputs)), outputs

    _, found, outputs = functorch.nested_jvp(
        differentiable_part,
        tuple(primals[i] for i in tangents),
        tuple(tangents.values()),
        has_aux=True,
    )
    remaining = iter(found)
    output_tangents = []
    for output in outputs:
        if is_differentiable(output):
            # PyTorch gives a float32 scalar times a Python number a float64 tangent.
            output_tangents.append(next(remaining).to(output.dtype))
        else:
            output_tangents.append(torch.zeros_like(output))
    return outputs, tuple(output_tangents)


def vmap(step: FlatStep, is_batched: Mask) -> FlatStep:
    """The step over a batch along axis 0, all of which draws the same random numbers."""
    axes = tuple(0 if flag else None for flag in is_batched)
    batched: FlatStep = torch.vmap(step, in_dims=(axes,), randomness="same")
    return batched
