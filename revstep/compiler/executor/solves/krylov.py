"""Restarts a Krylov method until the true residual b − A x is small.

A method's own residual comes from a recurrence. That drifts by rounding, and means nothing if the
operator is not linear or the method has broken down. So after each run the operator is applied to
x, and if need be the method runs again for a correction. A residual that is very large or very
small is first scaled by a power of two, so the size of b does not matter.
"""

from typing import NamedTuple

import numpy as np
import torch

from revstep.compiler.executor.solves.iteration import Equation, Limits, TensorAlgebra, iterate
from revstep.compiler.executor.solves.methods import BICGSTAB, CG, Progress
from revstep.compiler.executor.solves.vectors import PerMember, leafwise, on_host, power_of_two
from revstep.core.specs import Leaves

# Conjugate gradients measures its residual through the preconditioner, as √(r·z). The plain norm
# may then be this many times the tolerance.
_PRECONDITIONED_SLACK = 10

# Rounding x alone leaves a residual of about eps·‖A‖·‖x‖, and each step adds some of its own. The
# residual may be this many times that for each root of a step, but no more than this share of b.
_ROUNDING_SLACK = 2
_MOST_ROUNDING = 0.1

# Up to this many times eps·‖b‖ is put down to rounding with no further look.
_CERTAIN_ROUNDING = 1000

# A wary run gives up this many steps after four times those that its best residual took.
_PATIENCE = 100

# A restart has helped if it brought the residual down to this share.
_HELPFUL = 0.9


class Attempt(NamedTuple):
    """How far a solve has come. All but `x` are on the host, with an entry for each member."""

    x: Leaves
    residual: PerMember
    steps: PerMember
    converged: PerMember


def attempt(
    equation: Equation,
    b: Leaves,
    x0: Leaves,
    size: PerMember,
    tolerance: PerMember,
    max_steps: int,
    *,
    wary: bool,
) -> Attempt:
    """Solve A x = b, whose `size` is ‖b‖, as far as can be done. `x0` may be empty.

    A `wary` attempt gives up early on a residual that behaves as for a system with no solution.
    """
    space = equation.space
    zeros = leafwise(torch.zeros_like, b)
    x, r, residual = zeros, b, size
    if x0:  # unless zero is a better start, as it is for b = 0
        r0 = leafwise(torch.sub, b, equation.operator(x0))
        residual0 = space.norm(r0)
        is_better = residual0 <= size
        x, r = space.chosen(is_better, x0, x), space.chosen(is_better, r0, r)
        residual = np.where(is_better, residual0, size)

    is_measured_through_m = equation.method is CG and equation.preconditioner is not None
    slack = _PRECONDITIONED_SLACK if is_measured_through_m else 1
    steps = np.zeros(space.batch)
    converged = np.zeros(space.batch, bool)
    is_trying = np.isfinite(size)
    is_restart = False
    while is_trying.any():
        active = is_trying & (residual > tolerance) & (steps < max_steps)
        new_x, has_met_goal = x, ~active
        if active.any():
            goal = (tolerance / np.where(active, residual, np.inf)) ** 2
            limits = Limits(active, max_steps - steps, goal)
            if wary:
                limits = _wary(equation, limits)
            correction, progress = _correction(equation, r, residual, zeros, limits, is_restart)
            new_x = correction if x is zeros else leafwise(torch.add, x, correction)
            steps = steps + progress.steps
            # Short of a goal that is beyond the dtype, a run may end by dividing zero by zero.
            is_exact = (progress.measure <= space.eps**2) & (steps < max_steps)
            has_met_goal = has_met_goal | is_exact | (progress.measure <= progress.goal)
        new_r = leafwise(torch.sub, b, equation.operator(new_x))
        new_residual = space.norm(new_r)

        leeway = (slack - 1) * tolerance + _CERTAIN_ROUNDING * space.eps * size
        is_small = new_residual <= tolerance + np.where(has_met_goal, leeway, 0)
        may_be_rounding = has_met_goal & ~is_small & (new_residual <= _MOST_ROUNDING * size)
        if may_be_rounding.any():
            allowed = tolerance + _rounding(equation, new_x, b, size, steps)
            is_small = is_small | (may_be_rounding & (new_residual <= allowed))
        converged = converged | (is_trying & is_small)
        if not is_restart and converged.all():  # as is usual
            return Attempt(new_x, new_residual, steps, converged)
        has_helped = new_residual < _HELPFUL * residual
        # Another shadow residual may get BiCGStab past a breakdown at its very start.
        may_retry = active & (equation.method is BICGSTAB and not is_restart)
        is_taken = is_trying & (has_helped | ~may_retry | is_small | (steps >= max_steps))
        x, r = space.chosen(is_taken, new_x, x), space.chosen(is_taken, new_r, r)
        residual = np.where(is_taken, new_residual, residual)
        is_trying = is_trying & ~converged & (has_helped | may_retry) & (steps < max_steps)
        is_restart = True
    return Attempt(x, residual, steps, converged)


def _correction(
    equation: Equation,
    r: Leaves,
    residual: PerMember,
    zeros: Leaves,
    limits: Limits,
    is_restart: bool,
) -> tuple[Leaves, Progress]:
    """One run's solution of A d = r."""
    space = equation.space
    scale = None
    if is_restart or not space.is_moderate(residual):
        scale = power_of_two(np.where(limits.active, residual, 1), space.dtype)
        r = space.scaled(r, 1 / scale)
    shadow = r
    if is_restart:
        weight = space.size**-0.5
        shadow = leafwise(lambda leaf, noise: leaf + weight * noise, r, space.probe())
    state = equation.method.start(TensorAlgebra(equation), r, zeros, shadow)
    correction, progress = iterate(equation, state, shadow, limits)
    return correction if scale is None else space.scaled(correction, scale), progress


def _wary(equation: Equation, limits: Limits) -> Limits:
    """BiCGStab's residual jumps about by nature. But for rounding, no run outlasts its unknowns."""
    space = equation.space
    growth = space.eps ** (-0.5 if equation.method is CG else -1)
    steps = np.minimum(limits.steps, 4 * space.size + _PATIENCE)
    return limits._replace(steps=steps, growth=growth, patience=_PATIENCE)


def _rounding(
    equation: Equation, x: Leaves, b: Leaves, size: PerMember, steps: PerMember
) -> PerMember:
    """The most residual that rounding explains.

    That is none if x·b is below eps·‖A‖·‖x‖². Then x has grown along a null vector, as it does for
    a system with no solution, until any residual would pass for rounding.
    """
    space = equation.space
    # This is what A makes of a random relative change in each entry of x, and so about ‖A‖·‖x‖.
    response = space.norm(equation.operator(leafwise(torch.mul, x, space.probe())))
    length = space.norm(x)
    scale = power_of_two(length, space.dtype)
    along_x = np.abs(on_host(space.dot(space.scaled(x, 1 / scale), b))) * (scale / length)
    allowed = _ROUNDING_SLACK * np.sqrt(steps + 4) * space.eps * (response + size)
    return np.where(along_x >= space.eps * response, allowed, 0)
