"""A solve as a function of the user's closures and of flat tensors, alone or inside a step.

The closures are the operator and then any preconditioner. The operands are the leaves of b and
then of any x0, or for a fixed point those of x0 alone.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from revstep.compiler.executor.solves import closures, function, solver
from revstep.compiler.executor.solves.maps import is_affine
from revstep.compiler.executor.solves.methods import FIXED_POINT
from revstep.compiler.executor.solves.solver import Options, System
from revstep.compiler.executor.solves.vectors import Space
from revstep.compiler.frontend import primitives
from revstep.compiler.frontend.inner_calls import Closure, PullBack
from revstep.compiler.frontend.instructions import Trace
from revstep.core import torch_private
from revstep.core.specs import Cotangents, Leaves, Specs
from revstep.runtime.loop import Mask


class Problem(NamedTuple):
    """All about a call but its closures and operands. `specs` are those of x."""

    options: Options
    specs: Specs


def run(functions: Sequence[Closure], operands: Leaves, problem: Problem) -> Leaves:
    """The solution, with all its derivatives."""
    count = len(problem.specs)
    b, x0 = operands[:count], operands[count:]
    system, params = _system(functions, b, problem)
    if problem.options.method is FIXED_POINT:
        b, x0 = _zeros(problem.specs), b
    if torch.is_grad_enabled() or torch_private.function_mode_count():
        # An outer loop may be replacing what its step captures, and its mode sees no Function.
        # It needs the same graph of a step whether or not it has opened that mode.
        b, params = (tuple(leaf.view_as(leaf) for leaf in leaves) for leaves in (b, params))
    return function.solve(system, b, x0, params)


def _gradients(
    functions: Sequence[Closure],
    x: Leaves | None,
    cotangents: Cotangents,
    problem: Problem,
    needs_grad: Mask,
) -> Cotangents:
    """Those of the operands, and of the traced closures' parameters."""
    count = len(problem.specs)
    x = x or _zeros(problem.specs)
    system, params = _system(functions, x, problem)
    # The bodies of custom Functions may have added constants to each closure's own parameters.
    is_own: list[bool] = []
    for closure, map in zip(functions, system.maps, strict=True):
        own = len(closure.traced()[1])
        is_own += [True] * own + [False] * (map.param_count - own)
    operand_count = len(needs_grad) - sum(is_own)
    flags = iter(needs_grad[operand_count:])
    varied = tuple(own and next(flags) for own in is_own)
    has_b = problem.options.method is not FIXED_POINT
    b_needs_grad = tuple(has_b and flag for flag in needs_grad[:count])

    found = function.adjoint(system, x, params, cotangents, b_needs_grad + varied)
    of_x0 = (None,) * (operand_count - count)
    return (*found[:count], *of_x0, *itertools.compress(found[count:], is_own))


def _reads_solution(traces: Sequence[Trace], problem: Problem, needs_grad: Mask) -> bool:
    """It is not needed for the gradient of b alone, if the Jacobians are known not to vary."""
    inputs = (call.input for trace in traces for call in trace.instructions)
    param_count = sum(source is not None and source.kind == "param" for source in inputs)
    if any(needs_grad[len(needs_grad) - param_count :]):
        return True
    codes = (closures.code_of(trace, problem.options.backend) for trace in traces)
    return not all(code is not None and is_affine(code, len(problem.specs)) for code in codes)


PULL_BACK = PullBack(_gradients, _reads_solution)


def _system(
    functions: Sequence[Closure], example: Leaves, problem: Problem
) -> tuple[System, Leaves]:
    """The system, and the parameters of all its maps."""
    with solver.without_autocast(example[0].device):
        found = [closures.convert(f, example, problem.options.backend) for f in functions]
    (operator, *others), params = zip(*found, strict=True)
    system = System(operator, others[0] if others else None, Space(problem.specs), problem.options)
    return system, tuple(itertools.chain(*params))


def _zeros(specs: Specs) -> Leaves:
    return tuple(primitives.full(spec, 0) for spec in specs)
