"""Defining and launching Triton kernels so that little is compiled and dispatched."""

import contextlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import triton


def jit_for_any_size(kernel: Callable[..., None]) -> Any:
    """triton.jit, with one binary whatever the integers' values and the pointers' alignment."""
    names = [name for name in inspect.signature(kernel).parameters if name.islower()]
    return triton.jit(kernel, do_not_specialize=names)


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[object, ...]
    warps: int


def launch_in_turn(
    launches: list[Launch], counters: Iterable[tuple[int, ...]], device: torch.device
) -> None:
    """For each counter, launch each `kernel(*counter, *arguments)` on `device`'s current stream.

    Only a kernel's first launch goes through Triton's dispatch, which looks at every argument. The
    rest reuse the binary it chose. So counters must fit 32 bits and be listed under the kernel's
    do_not_specialize, and `arguments` must hold all the others in order, constants too.
    """
    direct: list[Any] = [None] * len(launches)
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        for counter in counters:
            for i, (kernel, programs, arguments, warps) in enumerate(launches):
                if direct[i] is not None:
                    direct[i](*counter, *arguments)
                    continue
                # Unfused, a product rounds as PyTorch's does.
                grid = (programs, 1, 1)
                binary = kernel[grid](*counter, *arguments, num_warps=warps, enable_fp_fusion=False)
                if binary is not None:  # the interpreter has none
                    direct[i] = binary[grid]


def launch_each(
    kernel: Any,
    programs: int,
    counters: Iterable[tuple[int, ...]],
    arguments: tuple[object, ...],
    device: torch.device,
    *,
    num_warps: int,
) -> None:
    launch_in_turn([Launch(kernel, programs, arguments, num_warps)], counters, device)
