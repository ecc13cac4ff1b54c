"""Gradients through long time-stepping loops, with a compact tape and fused reverse kernels.

The names in `__all__` are the public interface. The subpackages are internal.
"""

from revstep.api.advection import advection_diffusion
from revstep.api.compile import compile
from revstep.api.custom_op import custom_op
from revstep.api.explain import explain
from revstep.api.gather import CSR, csr_gather
from revstep.api.loop import loop, scan
from revstep.api.memory import release_memory
from revstep.api.repeat import repeat
from revstep.api.solve import fixed_point, solve
from revstep.api.while_loop import while_loop
from revstep.monitor.options import Monitor
from revstep.tape.options import Tape

__all__ = [
    "CSR",
    "Monitor",
    "Tape",
    "advection_diffusion",
    "compile",
    "csr_gather",
    "custom_op",
    "explain",
    "fixed_point",
    "loop",
    "release_memory",
    "repeat",
    "scan",
    "solve",
    "while_loop",
]
