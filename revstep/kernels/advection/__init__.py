"""The hand-written advection–diffusion op.

`problem` has the mathematics, and `backends` chooses a stepper. `fused_stepper` runs the routines
of `c_routines` or `triton_routines`, and `torch_stepper` is their plain twin.
"""
