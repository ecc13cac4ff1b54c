"""The hand-written advection–diffusion stepper, on each back end."""

from revstep.core.backends import Backend
from revstep.kernels.advection.c_stepper import CStepper, library
from revstep.kernels.advection.stepper import AdvectionStepper, Problem
from revstep.kernels.advection.torch_stepper import TorchStepper


def load_stepper(problem: Problem, backend: Backend) -> type[AdvectionStepper]:
    """Return a back end's stepper once it is known to run, or raise BackendUnavailableError."""
    if backend == "triton":
        from revstep.kernels.advection.triton_stepper import TritonStepper

        return TritonStepper
    if backend == "c":
        library(problem)
        return CStepper
    return TorchStepper
