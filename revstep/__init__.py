"""Gradients through long time-stepping loops, with a compact tape and fused reverse kernels.

The names in `__all__` are the public interface. The subpackages are internal.
"""

from revstep._advection import advection_diffusion
from revstep.tape.host import release_memory

__all__ = ["advection_diffusion", "release_memory"]
