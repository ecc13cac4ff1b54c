"""Compiling and launching Triton kernels. Its modules import Triton, so import them late."""
