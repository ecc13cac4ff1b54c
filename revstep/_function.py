"""The one autograd Function: it drives any stepper over a tape.

For s[t+1] = F(s[t], p), the tape holds s[0] ... s[n-1]. From g[n], the cotangent of s[n], the
reverse pass computes g[t] = g[t+1]·∂F/∂s(s[t], p) and sums g[t+1]·∂F/∂p(s[t], p) over t.
"""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from revstep._stepper import Leaves, StepperFactory
from revstep._tensors import refuse_batched
from revstep.tape import full

_NO_FORWARD_MODE = (
    "revstep has no forward-mode derivatives. Use backward() or torch.autograd.grad on tensors "
    "that carry no tangent, or a plain PyTorch loop."
)


@dataclass(frozen=True)
class _Plan:
    make_stepper: StepperFactory
    steps: int
    state_leaves: int
    recording: bool


def wants_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def run(make_stepper: StepperFactory, state: Leaves, params: Leaves, steps: int) -> Leaves:
    """Advance `state` by `steps` steps, differentiably in `state` and `params`."""
    inputs = state + params
    plan = _Plan(make_stepper, steps, len(state), any(map(wants_gradient, inputs)))
    # With nothing to record this still goes through apply, which refuses forward-mode tangents
    # and torch.func's wrappers where the kernels would silently drop them.
    outputs: Leaves = _TimeLoop.apply(plan, *inputs)
    return outputs


class _TimeLoop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, *inputs: Tensor) -> Leaves:
        state, params = inputs[: plan.state_leaves], inputs[plan.state_leaves :]
        record = full.allocate(state, plan.steps) if plan.recording else None
        if plan.steps:
            state = plan.make_stepper(params).advance(state, plan.steps, record)
        else:
            state = tuple(leaf.clone() for leaf in state)
        if record is not None:
            ctx.plan = plan
            # Saved, the tape is freed with the graph, and a changed parameter is an error.
            ctx.save_for_backward(*record, *params)
        return state

    @staticmethod
    def backward(ctx: Any, *cotangent: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "revstep computes first derivatives only, so it cannot honour create_graph=True. "
                "Leave that argument out, or use a plain PyTorch loop for higher derivatives."
            )
        if any(forward_ad.unpack_dual(leaf).tangent is not None for leaf in cotangent):
            raise NotImplementedError(_NO_FORWARD_MODE)
        refuse_batched(*cotangent)
        plan: _Plan = ctx.plan
        saved: Leaves = ctx.saved_tensors
        stepper = plan.make_stepper(saved[plan.state_leaves :])
        if plan.steps:
            # A saved-tensor hook may hand the tape back in another layout.
            record = tuple(leaf.contiguous() for leaf in saved[: plan.state_leaves])
            cotangent = stepper.reverse(cotangent, record)
        return None, *cotangent, *stepper.gradients()

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise NotImplementedError(_NO_FORWARD_MODE)
