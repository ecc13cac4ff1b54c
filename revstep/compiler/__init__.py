"""The compiled stepper: trace a step, cut it into stages, differentiate, and emit C or Triton."""

from revstep.compiler.executor.attempt import Attempt
from revstep.compiler.executor.fused import Fused

__all__ = ["Attempt", "Fused"]
