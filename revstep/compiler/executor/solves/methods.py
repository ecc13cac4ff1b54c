"""The iterative methods, each written once for tensors and for the compiler's nodes.

    cg           A x = b        Hestenes and Stiefel, 1952
    bicgstab     A x = b        van der Vorst, 1992, preconditioned on the right
    fixed_point  x = F(x) + b

The Krylov methods start from x = 0. A member of a batch that is not `active` keeps its x, and a
step that would divide by zero leaves x as it was and reports a breakdown.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

# Tensors or nodes. A scalar has Python's arithmetic and comparisons, and `&` and `|`.
Vector: TypeAlias = tuple[Any, ...]
Scalar: TypeAlias = Any

# BiCGStab takes its smoothing step as if t and s were at least this aligned. Where they are nearly
# orthogonal, as with strong advection, the usual step would be nearly zero and stall the method
# (Sleijpen and van der Vorst, 1995).
_LEAST_COSINE = 0.7


class Algebra(Protocol):
    """What a method is written in.

    Attributes:
        eps: The relative spacing of the numbers.
        has_preconditioner: If not, `precondition` returns its argument.
    """

    eps: float
    has_preconditioner: bool

    def apply(self, v: Vector) -> Vector:
        """The operator's result."""

    def precondition(self, v: Vector) -> Vector:
        """The preconditioner's result."""

    def dot(self, u: Vector, v: Vector) -> Scalar:
        """Each member's inner product."""

    def add(self, u: Vector, factor: Scalar | float, v: Vector) -> Vector:
        """u + factor·v."""

    def scale(self, factor: Scalar, v: Vector) -> Vector:
        """factor·v."""

    def select(self, condition: Scalar, u: Vector, v: Vector) -> Vector:
        """Each member from one vector or the other."""

    def where(self, condition: Scalar, a: Scalar, b: Scalar | float) -> Scalar:
        """Each member from one scalar or the other."""

    def abs(self, a: Scalar) -> Scalar:
        """|a|."""

    def sqrt(self, a: Scalar) -> Scalar:
        """√a."""


class State(NamedTuple):
    """What a method carries from step to step. The first vector is x."""

    vectors: tuple[Vector, ...]
    scalars: tuple[Scalar, ...]


class Progress(NamedTuple):
    """The scalars by which each member of a batch stops. `measure` is a squared relative residual.

    Attributes:
        active: 1 until the member has stopped, and then 0.
        steps: How many it has taken.
        limit: How many it may take.
        measure: That of its last step.
        goal: It stops at a measure this small.
        best: Its least measure so far, within a factor of two.
        best_step: When it had that.
        growth: It gives up if its measure grows by this factor from a `best` that shows progress.
        patience: Or if it takes so many steps more than four times `best_step`.
    """

    active: Scalar
    steps: Scalar
    limit: Scalar
    measure: Scalar
    goal: Scalar
    best: Scalar
    best_step: Scalar
    growth: Scalar
    patience: Scalar


class Method(NamedTuple):
    """An iterative method.

    Attributes:
        title: What messages call it.
        start: From the algebra of tensors, and what else the method needs, to the first state.
        step: From the state, a vector that is `given` to every step, and `active`, to the next
            state, its measure, and whether the method can go on.
    """

    title: str
    start: Callable[..., State]
    step: Callable[[Algebra, State, Vector, Scalar], tuple[State, Scalar, Scalar]]


def advance(
    method: Method, algebra: Algebra, state: State, given: Vector, progress: Progress
) -> tuple[State, Progress]:
    """One step of a method, and the test of whether to take another."""
    where = algebra.where
    was_active = progress.active > 0
    state, measure, can_go_on = method.step(algebra, state, given, was_active)
    steps = progress.steps + progress.active
    is_best = measure < progress.best * 0.5
    best = where(is_best, measure, progress.best)
    best_step = where(is_best, steps, progress.best_step)
    is_steady = (measure <= progress.growth * best) & (steps <= best_step * 4 + progress.patience)
    # Before any progress, a sound solve may spend long at a residual far above its first.
    is_starting = (best > 0.25) & (measure <= progress.growth * progress.growth)
    is_needed = (measure > progress.goal) & (measure < math.inf) & (steps < progress.limit)
    active = where(can_go_on & is_needed & (is_steady | is_starting), progress.active, 0.0)
    measure = where(was_active, measure, progress.measure)
    return state, progress._replace(
        active=active, steps=steps, measure=measure, best=best, best_step=best_step
    )


def _is_finite(algebra: Algebra, a: Scalar) -> Scalar:
    return algebra.abs(a) < math.inf


def _start_cg(algebra: Algebra, r: Vector, zeros: Vector, shadow: Vector) -> State:
    z = algebra.precondition(r)
    rz = algebra.dot(r, z)
    vectors = (zeros, zeros, r, z) if algebra.has_preconditioner else (zeros, zeros, r)
    return State(vectors, (rz, rz, rz))


def _step_cg(
    algebra: Algebra, state: State, given: Vector, active: Scalar
) -> tuple[State, Scalar, Scalar]:
    """Its measure is r·z, as a share of the first. Without a preconditioner, z is r."""
    x, p, r, *_ = state.vectors
    z = state.vectors[-1]
    rz, last_rz, first_rz = state.scalars

    p = algebra.add(z, algebra.where(active, rz / last_rz, 0.0), p)
    q = algebra.apply(p)
    alpha = rz / algebra.dot(p, q)
    is_sound = active & _is_finite(algebra, alpha)
    alpha = algebra.where(is_sound, alpha, 0.0)
    x = algebra.add(x, alpha, p)
    r = algebra.add(r, -alpha, q)
    z = algebra.precondition(r)
    next_rz = algebra.dot(r, z)

    vectors = (x, p, r, z)[: len(state.vectors)]
    return State(vectors, (next_rz, rz, first_rz)), algebra.abs(next_rz / first_rz), is_sound


def _start_bicgstab(algebra: Algebra, r: Vector, zeros: Vector, shadow: Vector) -> State:
    rr = algebra.dot(r, r)
    return State((zeros, r, r), (algebra.dot(shadow, r), rr, rr))


def _step_bicgstab(
    algebra: Algebra, state: State, shadow: Vector, active: Scalar
) -> tuple[State, Scalar, Scalar]:
    """Its measure is r·r, as a share of the first."""
    x, p, r = state.vectors
    rho, rr, first_rr = state.scalars
    where = algebra.where

    y = algebra.precondition(p)
    v = algebra.apply(y)
    alpha = rho / algebra.dot(shadow, v)
    is_sound = active & _is_finite(algebra, alpha)
    s = algebra.add(r, -where(is_sound, alpha, 0.0), v)
    z = algebra.precondition(s)
    t = algebra.apply(z)
    ss, ts, tt = algebra.dot(s, s), algebra.dot(t, s), algebra.dot(t, t)

    # If the divisor of alpha was only rounding error, s has none of r's digits.
    is_sound = is_sound & (ss * algebra.eps**1.5 < rr)
    least = algebra.sqrt(ss / tt) * _LEAST_COSINE
    omega = where(algebra.abs(ts / tt) > least, ts / tt, where(ts < 0.0, -least, least))
    omega = where(is_sound & _is_finite(algebra, omega), omega, 0.0)
    x = algebra.select(is_sound, algebra.add(algebra.add(x, alpha, y), omega, z), x)
    r = algebra.add(s, -omega, t)
    next_rho, next_rr = algebra.dot(shadow, r), algebra.dot(r, r)

    beta = (next_rho / rho) * (alpha / omega)
    can_go_on = is_sound & _is_finite(algebra, beta) & (algebra.abs(beta) > 0.0)
    p = algebra.add(r, where(can_go_on, beta, 0.0), algebra.add(p, -omega, v))
    return State((x, p, r), (next_rho, next_rr, first_rr)), next_rr / first_rr, can_go_on


def _start_fixed_point(algebra: Algebra, x: Vector, scale: Scalar, floor: Scalar) -> State:
    return State((x,), (scale, floor))


def _step_fixed_point(
    algebra: Algebra, state: State, b: Vector, active: Scalar
) -> tuple[State, Scalar, Scalar]:
    """Its measure is the square of the change, as a share of x·x or of `floor` if that is more.

    Both are taken in units of 1 / `scale`, so that no square overflows or underflows.
    """
    (x,) = state.vectors
    scale, floor = state.scalars
    new = algebra.add(algebra.apply(x), 1.0, b)
    change, size = algebra.scale(scale, algebra.add(new, -1.0, x)), algebra.scale(scale, new)
    xx = algebra.dot(size, size)
    measure = algebra.dot(change, change) / algebra.where(xx < floor, floor, xx)
    # Against an infinite x·x, any change would look small.
    measure = algebra.where(xx < math.inf, measure, math.inf)
    return State((algebra.select(active, new, x),), state.scalars), measure, active


CG = Method("conjugate gradients", _start_cg, _step_cg)
BICGSTAB = Method("BiCGStab", _start_bicgstab, _step_bicgstab)
FIXED_POINT = Method("the fixed-point iteration", _start_fixed_point, _step_fixed_point)
