"""Finds the part of a right-hand side that a singular operator cannot reach.

A pressure's operator is singular, and a solve needs a b in its range. A cotangent need not be: it
has rounding errors, and the loss may depend on the pressure's mean. With the preconditioner M, or
the identity, a Krylov method moves in the range of A M. So b is split into a part in that range and
a part n with A M n = 0. A solve for the first part alone is the same linear map as the method's
own, extended to every b, and its transpose is the adjoint's.

The split takes only consistent solves: that of A M w = A M n gives the part w of n that is in the
range. Each round takes that away, until n is null to rounding.
"""

from dataclasses import replace

import numpy as np
import torch

from revstep.compiler.executor.solves import krylov
from revstep.compiler.executor.solves.iteration import Equation
from revstep.compiler.executor.solves.maps import Operator
from revstep.compiler.executor.solves.methods import CG
from revstep.compiler.executor.solves.vectors import PerMember, leafwise
from revstep.core.specs import Leaves

_MOST_ROUNDS = 4

# A vector is null if its image is at most this many times what rounding its entries would give.
_NULL_SLACK = 4

# The rounds solve to full precision, which takes more steps than the caller may have allowed for.
_STEPS_FACTOR = 4


def null_part(equation: Equation, b: Leaves, max_steps: int) -> tuple[Leaves, PerMember]:
    """The part n of b, and for which members it was found. A regular operator has none."""
    space = equation.space
    least = space.eps * space.norm(b)
    n = b
    for rounds in range(_MOST_ROUNDS + 1):
        image, size, rounding = response(equation, n)
        is_null = (size <= _NULL_SLACK * rounding) & np.isfinite(rounding)
        is_large = space.norm(n) > least
        is_open = is_large & ~is_null & np.isfinite(size)
        if rounds == _MOST_ROUNDS or not is_open.any():
            break
        tolerance = np.where(is_open, rounding, np.inf)
        n = leafwise(torch.sub, n, _preimage(equation, image, tolerance, _STEPS_FACTOR * max_steps))
    # An operator that gives zero for everything, as a detached one's transpose does, is a fault.
    return n, is_null & is_large & (response(equation, space.probe())[1] > 0)


def response(equation: Equation, n: Leaves) -> tuple[Leaves, PerMember, PerMember]:
    """A M n, its norm, and the norm that rounding the entries of n and of M n alone would give."""
    space, apply = equation.space, equation.operator
    y = n
    shaken = leafwise(torch.mul, n, space.probe())
    if equation.preconditioner is not None:
        y = equation.preconditioner(n)
        shaken = leafwise(torch.addcmul, equation.preconditioner(shaken), y, space.probe())
    image = apply(y)
    return image, space.norm(image), space.eps * space.norm(apply(shaken))


def _preimage(equation: Equation, image: Leaves, tolerance: PerMember, max_steps: int) -> Leaves:
    """The w in the range of A M for which A M w is `image`, or as near as can be found."""
    space, a, m = equation.space, equation.operator, equation.preconditioner

    def solved(equation: Equation, b: Leaves, tolerance: PerMember) -> Leaves:
        return krylov.attempt(equation, b, (), space.norm(b), tolerance, max_steps, wary=True).x

    if m is None:
        return solved(equation, image, tolerance)
    if equation.method is not CG:
        product = Operator(replace(a.map, function=lambda v, _: a(m(v)), code=None), ())
        return solved(equation._replace(operator=product, preconditioner=None), image, tolerance)
    # A M is not symmetric. But A y = image is, and so is M w = y with A as its preconditioner.
    y = solved(equation, image, tolerance)
    return solved(equation._replace(operator=m, preconditioner=a), y, space.eps * space.norm(y))
