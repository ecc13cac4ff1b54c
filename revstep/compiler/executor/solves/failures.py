"""The error of a solve that does not converge, and what it says of the cause."""

import numpy as np
import torch
from torch import Tensor

from revstep.compiler.executor.solves.iteration import Equation
from revstep.compiler.executor.solves.krylov import Attempt
from revstep.compiler.executor.solves.maps import Operator
from revstep.compiler.executor.solves.methods import CG, FIXED_POINT
from revstep.compiler.executor.solves.vectors import PerMember, Space, leafwise, on_host
from revstep.core.specs import Leaves


class Iterate(tuple[Tensor, ...]):
    """The leaves of a last iterate, until the public call has given it the user's form."""


class ConvergenceError(RuntimeError):
    """A solve has not reached its tolerance.

    Attributes:
        steps: How many iterations it took. This and `residual` are of the first member that failed.
        residual: The norm of the residual that was left.
        solution: The last iterate. The public call gives it the form of its result; it is None if
            the solve was a derivative's or one of a batch.
    """

    def __init__(
        self, message: str, steps: int = 0, residual: float = np.nan, solution: object = None
    ) -> None:
        super().__init__(message)
        self.steps = steps
        self.residual = residual
        self.solution = solution


def error(
    title: str,
    equation: Equation,
    attempt: Attempt,
    tolerance: PerMember,
    cause: str,
) -> ConvergenceError:
    """The error for the first member that has not converged. `cause` is one or more sentences."""
    failed = np.argwhere(~attempt.converged)
    member = tuple(map(int, failed[0]))
    steps, residual = int(attempt.steps[member]), float(attempt.residual[member])
    which = ""
    if equation.space.batch:
        index = ", ".join(map(str, member))
        which = f" for {len(failed)} of {attempt.converged.size} members, the first at [{index}]"
    message = (
        f"{title} did not converge{which}: at step {steps} of {equation.method.title} the residual "
        f"is {residual:.3e}, against a tolerance of {float(tolerance[member]):.3e}. {cause}"
    )
    solution = None if equation.space.batch else Iterate(attempt.x)
    return ConvergenceError(message, steps, residual, solution)


def diagnosis(equation: Equation, b: Leaves, attempt: Attempt, max_steps: int) -> str:
    """The likeliest cause of a failure, and its cure."""
    space, operator = equation.space, equation.operator
    failed = ~attempt.converged
    ran_out = np.any(failed & (attempt.steps >= max_steps))
    advice = f"It reached max_steps={max_steps}; raise that or the tolerance"
    if not np.isfinite(space.norm(b)).all():
        return "Its right-hand side holds a NaN or an infinity."
    if equation.method is FIXED_POINT:
        if ran_out:
            return f"{advice}, and see that f is a contraction."
        return "Its iterates are not finite; see that f is a contraction, or damp it."

    if not np.isfinite(space.norm(operator(space.probe()))).all():
        return "The operator gives a NaN or an infinity, so it is not linear or holds one."
    if np.any(failed & ~_is_linear(space, operator, attempt.x)):
        return (
            "The operator is not linear in x; move any constant term into b, and use "
            "revstep.fixed_point for a nonlinear equation."
        )
    if equation.method is CG:
        for name, map in (("operator", operator), ("preconditioner", equation.preconditioner)):
            if map is not None and np.any(failed & ~_is_symmetric(space, map)):
                return f"The {name} is not symmetric; pass method='bicgstab'."
    if ran_out:
        return f"{advice}, or pass a better preconditioner."
    return (
        "It broke down or stopped improving. The operator or the preconditioner may be singular or "
        f"indefinite, or too ill-conditioned for {space.dtype}."
    )


def _is_linear(space: Space, operator: Operator, x: Leaves) -> PerMember:
    """It is tried at random, on vectors of the size of 1 and of x."""
    is_linear = np.ones(space.batch, bool)
    size = np.nan_to_num(space.norm(x) * space.size**-0.5, nan=1, posinf=1)
    for factor in (np.ones(space.batch), size.clip(space.eps**2, space.eps**-2)):
        u = space.scaled(space.probe(), factor)
        first, second = operator(u), operator(tuple(-2 * leaf for leaf in u))
        defect = space.norm(leafwise(lambda a, b: 2 * a + b, first, second))
        is_linear &= defect <= space.eps**0.5 * space.norm(second)
    return is_linear


def _is_symmetric(space: Space, operator: Operator) -> PerMember:
    u = space.probe()
    v = leafwise(torch.cos, tuple(100 * leaf for leaf in u))
    au, av = operator(u), operator(v)
    defect = np.abs(on_host(space.dot(v, au) - space.dot(u, av)))
    is_symmetric: PerMember = defect <= space.eps**0.5 * space.norm(au)
    return is_symmetric
