"""Defining and launching Triton kernels so that little is compiled and dispatched."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
import triton


def jit_for_any_size(kernel: Callable[..., None]) -> Any:
    """triton.jit, with one binary whatever the integers' values and the pointers' alignment."""
    names = [name for name in kernel.__annotations__ if name.islower() and name != "return"]
    return triton.jit(kernel, do_not_specialize=names)


def launch_each(
    kernel: Any,
    programs: int,
    counters: Iterable[tuple[int, ...]],
    arguments: tuple[object, ...],
    device: torch.device,
    *,
    num_warps: int,
) -> None:
    """Launch `kernel(*counter, *arguments)` on `device`'s current stream for each counter.

    Only the first launch goes through Triton's dispatch, which looks at every argument. The rest
    reuse the binary it chose. So counters must fit 32 bits and be listed under the kernel's
    do_not_specialize, and `arguments` must hold all the others in order, constants too.
    """
    grid = (programs, 1, 1)
    relaunch = None
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        for counter in counters:
            if relaunch is not None:
                relaunch(*counter, *arguments)
                continue
            # Unfused, a product rounds as PyTorch's does; kernels ask for tl.fma where it is safe.
            binary = kernel[grid](*counter, *arguments, num_warps=num_warps, enable_fp_fusion=False)
            if binary is not None:  # the interpreter has none
                relaunch = binary[grid]
