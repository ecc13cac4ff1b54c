"""The compiled stepper: trace a step, cut it into stages, differentiate, and emit C or Triton."""

from revstep.compiler.executor.compiling import Compilation, try_compile
from revstep.compiler.executor.fused import Fused

__all__ = ["Compilation", "Fused", "try_compile"]
