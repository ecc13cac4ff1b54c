"""Loading the advection–diffusion op's stepper for a back end."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from revstep.core.backends import Backend
from revstep.core.specs import Leaves
from revstep.kernels.advection import c_routines
from revstep.kernels.advection.fused_stepper import FusedStepper
from revstep.kernels.advection.problem import Problem
from revstep.kernels.advection.torch_stepper import TorchStepper
from revstep.runtime.stepper import Stepper


class Implementation(NamedTuple):
    """A back end that is ready for one problem."""

    name: Backend
    stepper: Callable[[Leaves, float], Stepper]  # for the parameters and the coupling


def load_implementation(problem: Problem, backend: Backend) -> Implementation:
    """Return a back end once it is known to run, or raise BackendUnavailableError."""
    if backend == "torch":
        return Implementation(backend, functools.partial(TorchStepper, problem))
    if backend == "c":
        routines = c_routines.load(problem)
    else:
        from revstep.kernels.advection import triton_routines

        routines = triton_routines.load(problem)
    return Implementation(backend, functools.partial(FusedStepper, problem, routines))
