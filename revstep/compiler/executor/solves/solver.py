"""Takes one system to its tolerance, or raises. All tensors here are plain."""

import contextlib
import logging
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch

from revstep.compiler.executor.solves import failures, krylov, singular
from revstep.compiler.executor.solves.iteration import Equation, Limits, TensorAlgebra, iterate
from revstep.compiler.executor.solves.krylov import Attempt
from revstep.compiler.executor.solves.maps import Map, Operator, announce_fallback
from revstep.compiler.executor.solves.methods import FIXED_POINT, Method
from revstep.compiler.executor.solves.vectors import (
    PerMember,
    Space,
    leafwise,
    power_of_two,
    random_vector,
)
from revstep.core import backends, devices
from revstep.core.backends import Backend
from revstep.core.errors import BackendUnavailableError
from revstep.core.specs import Leaves
from revstep.runtime import context
from revstep.runtime.compile_error import CompileError
from revstep.runtime.loop import Mask

_logger = logging.getLogger("revstep.solve")

# Taking the null part from b leaves a little of it, by rounding, so that may be done again.
_MOST_PROJECTIONS = 3


class Options(NamedTuple):
    """What the user chose, with the defaults filled in.

    Attributes:
        derived_rtol: The tolerance of the derivatives' solves. `atol` is in the units of b, which
            say nothing of a cotangent's size.
    """

    method: Method
    rtol: float
    atol: float
    derived_rtol: float
    max_steps: int
    backend: Backend


@dataclass(frozen=True)
class System:
    """A(x, params) = b, or x = F(x, params) + b for the method of fixed points.

    Attributes:
        role: Whose solve it is: the user's, or a derivative's.
        varied: In an adjoint, the parameters that get a gradient: the operator's, and then the
            preconditioner's.
    """

    operator: Map
    preconditioner: Map | None
    space: Space
    options: Options
    role: Literal["forward", "adjoint", "tangent"] = "forward"
    varied: Mask = ()

    @property
    def maps(self) -> list[Map]:
        """The operator, and then any preconditioner."""
        return list(filter(None, (self.operator, self.preconditioner)))

    @property
    def title(self) -> str:
        """What messages call it."""
        name = "fixed_point" if self.options.method is FIXED_POINT else "solve"
        return name if self.role == "forward" else f"the {self.role} of {name}"


def solve(system: System, b: Leaves, x0: Leaves, params: Leaves) -> Leaves:
    """The solution, in new tensors. `x0` may be empty. Gradients must be off."""
    device = system.space.device
    if devices.is_capturing(device):
        devices.refuse_capture(
            "a solve reads its residual on the host", "take a fixed count of steps with loop"
        )
    with without_autocast(device), np.errstate(all="ignore"):
        try:
            return _solve(system, _equation(system, params, _target(system)), b, x0)
        except CompileError as error:
            announce_fallback(error, system.options.backend)
        return _solve(system, _equation(system, params, "torch"), b, x0)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """No tolerance could be met by an operator that rounds its products to half precision."""
    kind = device.type
    if not torch.amp.is_autocast_available(kind) or not torch.is_autocast_enabled(kind):
        return contextlib.nullcontext()
    settings = context.current_autocast([kind]).items()
    return context.autocast_as({name: s._replace(enabled=False) for name, s in settings})


def _target(system: System) -> Backend:
    """The caller has announced a back end that cannot run."""
    try:
        return backends.resolve(system.options.backend, system.space.device)
    except BackendUnavailableError:
        return "torch"


def _equation(system: System, params: Leaves, target: Backend) -> Equation:
    def bound(map: Map, own: Leaves) -> Operator:
        return Operator(replace(map, code=None) if target == "torch" else map, own)

    count = system.operator.param_count
    preconditioner = bound(system.preconditioner, params[count:]) if system.preconditioner else None
    operator = bound(system.operator, params[:count])
    return Equation(system.options.method, operator, preconditioner, system.space, target)


def _solve(system: System, equation: Equation, b: Leaves, x0: Leaves) -> Leaves:
    options = system.options
    if options.method is FIXED_POINT:
        result, tolerance = _fixed_point(equation, b, x0 or b, options)
    else:
        result, tolerance = _linear(system, equation, b, x0)
    if not result.converged.all():
        cause = failures.diagnosis(equation, b, result, options.max_steps)
        raise failures.error(system.title, equation, result, tolerance, cause)
    if _logger.isEnabledFor(logging.DEBUG):
        figures = {"steps": int(result.steps.max()), "residual": float(result.residual.max())}
        message = "%s converged at step %d, with a residual of %.3e"
        _logger.debug(message, system.title, *figures.values(), extra=figures)
    given = set(map(id, b + x0))
    return tuple(leaf.clone() if id(leaf) in given else leaf for leaf in result.x)


def _least_tolerance(space: Space) -> float:
    """Below this norm, the entries of a vector are denormal."""
    return float(torch.finfo(space.dtype).tiny * space.size**0.5)


def _fixed_point(
    equation: Equation, b: Leaves, x0: Leaves, options: Options
) -> tuple[Attempt, PerMember]:
    """Iterate until ‖Δx‖ ≤ max(atol, rtol·‖x‖). Towards x = 0, ‖x‖ counts as at least eps·‖x0‖."""
    space = equation.space
    rtol = max(options.rtol, space.eps)
    first_size = space.norm(x0)
    size = np.maximum(first_size, space.norm(leafwise(torch.add, equation.operator(x0), b)))
    scale = power_of_two(size, space.dtype)
    least = np.maximum(max(options.atol, _least_tolerance(space)) / rtol, space.eps * first_size)
    floor = np.maximum((least / scale) ** 2, torch.finfo(space.dtype).tiny)

    everyone = np.ones(space.batch)
    limits = Limits(everyone, options.max_steps * everyone, rtol**2 * everyone)
    algebra = TensorAlgebra(equation)
    state = FIXED_POINT.start(algebra, x0, space.scalar(1 / scale), space.scalar(floor))
    x, progress = iterate(equation, state, b, limits)
    converged = np.asarray(progress.measure <= progress.goal)
    size = np.maximum(space.norm(x), least)
    return Attempt(x, np.sqrt(progress.measure) * size, progress.steps, converged), rtol * size


def _linear(system: System, equation: Equation, b: Leaves, x0: Leaves) -> tuple[Attempt, PerMember]:
    """If a wary attempt fails, the operator may be singular, or the method may need patience."""
    space, options = equation.space, system.options
    least = max(options.atol, _least_tolerance(space))
    whole = size = space.norm(b)
    tolerance = np.maximum(options.rtol * size, least)
    result = krylov.attempt(equation, b, x0, size, tolerance, options.max_steps, wary=True)
    if result.converged.all():
        return result, tolerance

    def retried(members: PerMember, *, wary: bool) -> Attempt:
        goal = np.where(members, tolerance, np.inf)
        new = krylov.attempt(equation, b, x0, size, goal, options.max_steps, wary=wary)
        figures = (np.where(members, *pair) for pair in zip(new[1:], result[1:], strict=True))
        return Attempt(space.chosen(members, new.x, result.x), *figures)

    for _ in range(_MOST_PROJECTIONS):
        failed = ~result.converged & np.isfinite(size)
        # The user's own b is seldom out of range by rounding, so the cap on steps is no sign of it.
        if not np.any(failed & ((result.steps < options.max_steps) | (system.role != "forward"))):
            break
        null, is_singular = singular.null_part(equation, b, options.max_steps)
        is_singular = is_singular & failed
        if not is_singular.any():
            break
        is_significant = is_singular & (space.norm(null) > space.eps ** (1 / 3) * whole)
        if is_significant.any() and (cause := _objection(system, equation, null, is_significant)):
            refused = result._replace(converged=~is_significant)
            raise failures.error(system.title, equation, refused, tolerance, cause)
        b = space.chosen(is_singular, leafwise(torch.sub, b, null), b)
        size = space.norm(b)
        # What is left has the rounding errors of the whole.
        lower = np.maximum(np.maximum(options.rtol * size, least), space.eps * whole)
        tolerance = np.where(is_singular, lower, tolerance)
        result = retried(is_singular, wary=True)

    gave_up = ~result.converged & np.isfinite(size) & (result.steps < options.max_steps)
    return retried(gave_up, wary=False) if gave_up.any() else result, tolerance


def _objection(
    system: System, equation: Equation, null: Leaves, is_significant: PerMember
) -> str | None:
    """Why a part of b that is more than rounding error may not be left out, if it may not."""
    if system.role == "forward":
        return (
            "The operator is singular, and b is not in its range, so there is no solution. For a "
            "periodic or Neumann problem, subtract the mean from b. If b is only rounding error, "
            "pass an atol."
        )
    if not any(system.varied):
        return None
    # The gradient leaves out how the null part moves with the parameters, so it must not move.
    params = [param for operator in equation.operators for param in operator.params]
    for i in np.flatnonzero(system.varied):
        (noise,) = random_vector((system.space.specs[0]._replace(shape=params[i].shape),))
        params[i] = params[i] * (1 + 0.1 * noise.to(params[i]))
    _, image, rounding = singular.response(_equation(system, tuple(params), equation.backend), null)
    if np.any(is_significant & (image > rounding * system.space.eps**-0.5)):
        return (
            "The operator is singular, and the loss depends on a part of x that the equation "
            "leaves open, which moves with the parameters. Fix that part before using x, as by "
            "subtracting its mean."
        )
    return None
