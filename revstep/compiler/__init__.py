"""The compiled stepper: trace a step, cut it into stages, differentiate, and emit C or Triton."""

from revstep.compiler.attempt import Attempt
from revstep.compiler.fused import Fused

__all__ = ["Attempt", "Fused"]
