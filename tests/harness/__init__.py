"""Checks of Triton kernels that need no GPU. Both drive the package's own launch code.

`interpreted.watch()` runs it and checks every memory access. `compiled.compile_launches()` builds
what it launches for real GPUs and inspects the binaries.
"""


class KernelFaultError(AssertionError):
    """A kernel that would misbehave on a GPU."""
