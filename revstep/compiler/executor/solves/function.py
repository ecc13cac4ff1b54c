"""The autograd Function of a solve, whose derivatives are solves again.

Let x solve A(x, θ) = b, and let J be ∂A/∂x there. By the implicit function theorem,

    tangent    J ẋ = ḃ − ∂A/∂θ·θ̇
    adjoint    Jᵀλ = x̄,   b̄ = λ,   θ̄ = −λᵀ·∂A/∂θ

For x = F(x, θ) + b the same holds with x − F in the place of A, and both are fixed points again. No
iterate is kept. The rules are made of differentiable calls, so they nest to any order.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from revstep.compiler.executor.solves import solver
from revstep.compiler.executor.solves.failures import ConvergenceError
from revstep.compiler.executor.solves.maps import Map, pull_back
from revstep.compiler.executor.solves.methods import FIXED_POINT
from revstep.compiler.executor.solves.solver import System
from revstep.compiler.executor.solves.vectors import leafwise
from revstep.core import functorch, torch_private, tracing
from revstep.core.specs import Cotangents, Leaves
from revstep.core.tensors import readable, refuse_batched
from revstep.eager import flat_step
from revstep.runtime.loop import Mask
from revstep.runtime.param_guard import ParamGuard
from revstep.runtime.vjp import masked, uncompress


def solve(system: System, b: Leaves, x0: Leaves, params: Leaves) -> Leaves:
    """The solution, for tensors that may need gradients, be wrapped or carry tangents.

    `x0` may be empty, and `params` are the operator's and then the preconditioner's.
    """
    x0 = tuple(leaf.detach() for leaf in x0)
    if functorch.in_transform_or_forward_ad() or any(map(functorch.needs_grad, b + params)):
        return tuple(_Solve.apply(system, *b, *params, *x0))
    with torch.no_grad():
        return _Solve.forward(system, *b, *params, *x0)


def adjoint(
    system: System, x: Leaves, params: Leaves, cotangents: Cotangents, needs_grad: Mask
) -> Cotangents:
    """The gradients of b and of the parameters, for those of them in `needs_grad`."""
    given = [cotangent for cotangent in cotangents if cotangent is not None]
    count = system.operator.param_count
    b_needs_grad, varied = needs_grad[: len(x)], needs_grad[len(x) :]
    if not given or not any(needs_grad[: len(x) + count]):
        return (None,) * len(needs_grad)
    refuse_batched(*given)
    rhs = _filled(cotangents, x)
    with solver.without_autocast(system.space.device):
        transposed, transposed_params = _transposed(system, x, params, varied)
        multiplier = _solve_derived(transposed, "adjoint", rhs, transposed_params)

        gradients: Cotangents = (None,) * count
        if any(flags := varied[:count]):
            sources = tuple(itertools.compress(params, flags))
            seeds = _signed(system, multiplier)
            found = pull_back(lambda new: _apply(system, x, params, flags, new), sources, seeds)
            gradients = uncompress(found, flags)
    return (*masked(multiplier, b_needs_grad), *gradients, *[None] * (len(params) - count))


class _Solve(torch.autograd.Function):
    """From b, the parameters and any x0 to x."""

    @staticmethod
    def forward(system: System, *tensors: Tensor) -> Leaves:
        b, params, x0 = _split(system, tensors)
        with tracing.outside_selective_checkpoints():
            return solver.solve(system, leafwise(readable, b), leafwise(readable, x0), params)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Leaves) -> None:
        ctx.system, *tensors = inputs
        _, params, _ = _split(ctx.system, tensors)
        ctx.guard, ctx.is_guarded = ParamGuard(), tuple(map(_can_be_guarded, params))
        with functorch.isolated():
            snapshots = ctx.guard.snapshot(tuple(itertools.compress(params, ctx.is_guarded)))
        ctx.save_for_backward(*output, *params, *snapshots)
        ctx.save_for_forward(*output, *params)
        ctx.set_materialize_grads(False)

    @staticmethod
    @tracing.untraceable_backward
    def backward(ctx: Any, *cotangents: Tensor | None) -> Cotangents:
        x, params, snapshots = _split(ctx.system, ctx.saved_tensors)
        params = _as_they_were(ctx.guard, params, ctx.is_guarded, snapshots)
        b_needs_grad, params_need_grad, x0 = _split(ctx.system, ctx.needs_input_grad[1:])
        gradients = adjoint(ctx.system, x, params, cotangents, b_needs_grad + params_need_grad)
        return None, *gradients, *[None] * len(x0)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Leaves:
        system: System = ctx.system
        b_tangents, param_tangents, _x0 = _split(system, tangents)
        count = system.operator.param_count
        with functorch.jvp_rule(ctx.saved_tensors) as saved:
            x, params, _x0 = _split(system, saved)
            rhs = _filled(b_tangents, x)
            moved = {i: t for i, t in enumerate(param_tangents[:count]) if t is not None}
            if moved:
                # The cells of a dual tensor cannot overlap.
                primals = leafwise(Tensor.contiguous, params[:count])
                function = system.operator.function
                change = flat_step.push_forward(lambda p: function(x, p), primals, moved)[1]
                rhs = leafwise(torch.add, rhs, _signed(system, change))
            linearized = replace(system, operator=system.operator.jacobian(), varied=())
            return _solve_derived(linearized, "tangent", rhs, params[:count] + x + params[count:])

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[int | None], system: System, *tensors: Tensor
    ) -> tuple[Leaves, tuple[int, ...]]:
        size = info.batch_size
        moved = [
            tensor if axis is None else tensor.movedim(axis, 0)
            for tensor, axis in zip(tensors, in_dims[1:], strict=True)
        ]
        b, params, x0 = _split(system, moved)
        b_flags, flags, x0_flags = _split(system, [axis is not None for axis in in_dims[1:]])
        count = system.operator.param_count
        b, x0 = _expanded(b, b_flags, size), _expanded(x0, x0_flags, size)
        if not size:  # any empty result will do that depends on what x does
            apply = replace(system.operator, code=None).batched(flags[:count], size).function
            return leafwise(torch.add, b, apply(b, params[:count])), (0,) * len(b)
        batched = replace(
            system,
            operator=system.operator.batched(flags[:count], size),
            preconditioner=system.preconditioner
            and system.preconditioner.batched(flags[count:], size),
            space=system.space._replace(batch=(size, *system.space.batch)),
        )
        return solve(batched, b, x0, params), (0,) * len(b)


def _split(system: System, items: Sequence[Any]) -> tuple[tuple[Any, ...], ...]:
    """Of an item for each of the Function's tensors: those of b, the parameters and x0."""
    start = len(system.space.specs)
    end = start + sum(map.param_count for map in system.maps)
    return tuple(items[:start]), tuple(items[start:end]), tuple(items[end:])


def _can_be_guarded(param: Tensor) -> bool:
    return param.layout == torch.strided and not torch_private.is_wrapped(param)


def _as_they_were(guard: ParamGuard, params: Leaves, is_guarded: Mask, snapshots: Leaves) -> Leaves:
    """The parameters of the forward pass, even after a write through NumPy, or else an error.

    A copy has no history, so it cannot stand in if the gradient is to be differentiated.
    """
    strict = torch.is_grad_enabled() or functorch.in_transform_or_forward_ad()
    with functorch.isolated():
        guarded = tuple(itertools.compress(params, is_guarded))
        restored = guard.restore(guarded, snapshots, strict=strict)
    pairs = zip(params, uncompress(restored, is_guarded), strict=True)
    return params if strict else tuple(now if then is None else then for now, then in pairs)


def _solve_derived(
    system: System, role: Literal["adjoint", "tangent"], rhs: Leaves, params: Leaves
) -> Leaves:
    options = system.options._replace(rtol=system.options.derived_rtol, atol=0.0)
    try:
        return solve(replace(system, options=options, role=role), rhs, (), params)
    except ConvergenceError as error:
        error.solution = None
        raise


def _transposed(system: System, x: Leaves, params: Leaves, varied: Mask) -> tuple[System, Leaves]:
    """The adjoint's system, and its parameters."""
    count = system.operator.param_count
    own, others = params[:count] + x, params[count:]
    fixed = (False,) * len(x)
    varied = varied[:count] + fixed + varied[count:]
    preconditioner = system.preconditioner
    if preconditioner is not None and _has_transpose(preconditioner, x, others):
        preconditioner, others, varied = preconditioner.transpose(), others + x, varied + fixed
    operator = system.operator.transpose()
    return replace(system, operator=operator, preconditioner=preconditioner, varied=varied), (
        own + others
    )


def _has_transpose(preconditioner: Map, x: Leaves, params: Leaves) -> bool:
    """One that is detached or calls NumPy has none. It will do as it is, as any other would."""
    if preconditioner.code is not None:
        return preconditioner.is_differentiable()
    with functorch.outside_transforms(), torch.enable_grad():
        at = tuple(functorch.example_value(leaf).clone().requires_grad_() for leaf in x)
        try:
            results = preconditioner.function(at, tuple(map(functorch.example_value, params)))
        except RuntimeError:
            return False
    return all(leaf.requires_grad for leaf in results)


def _apply(system: System, x: Leaves, params: Leaves, flags: Mask, new: Leaves) -> Leaves:
    """The operator at x, with new values for its parameters in `flags`."""
    pairs = zip(params, uncompress(new, flags), strict=False)
    return system.operator.function(x, tuple(old if p is None else p for old, p in pairs))


def _signed(system: System, v: Leaves) -> Leaves:
    """A term of the operator's, moved to the side of the equation that b is on."""
    return v if system.options.method is FIXED_POINT else leafwise(torch.neg, v)


def _filled(derivatives: Cotangents, like: Leaves) -> Leaves:
    pairs = zip(derivatives, like, strict=True)
    return tuple(torch.zeros_like(leaf) if given is None else given for given, leaf in pairs)


def _expanded(leaves: Leaves, is_batched: Mask, size: int) -> Leaves:
    pairs = zip(leaves, is_batched, strict=True)
    return tuple(leaf if flag else leaf.expand(size, *leaf.shape) for leaf, flag in pairs)
