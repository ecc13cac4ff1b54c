"""Gradients through long time-stepping loops, with a compact tape and fused reverse kernels.

The names in `__all__` are the public interface. The subpackages are internal.
"""

from revstep._advection import advection_diffusion
from revstep._gather import CSR, csr_gather
from revstep.tape.host import release_memory

__all__ = ["CSR", "advection_diffusion", "csr_gather", "release_memory"]
