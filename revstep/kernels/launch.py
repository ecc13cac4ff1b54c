"""Launching one Triton kernel many times over."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch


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
