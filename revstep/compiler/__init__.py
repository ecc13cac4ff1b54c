"""The compiler: trace a step, fuse it into stages, differentiate it, and emit C or Triton.

`executor.compiling.try_compile` is the way in.
"""
