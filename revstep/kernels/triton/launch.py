"""Defining, compiling and launching Triton kernels, with little work on the host."""

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import torch
import triton
from torch import Tensor

from revstep.core.tensors import require_device

# For one thread, on every NVIDIA card.
_MOST_REGISTERS = 255


def jit_for_any_size(kernel: Callable[..., None]) -> Any:
    """triton.jit, with one binary whatever the integers' values and the pointers' alignment."""
    names = [name for name in inspect.signature(kernel).parameters if name.islower()]
    return triton.jit(kernel, do_not_specialize=names)


def interpreted(kernel: Any) -> bool:
    """Whether `kernel` was defined under TRITON_INTERPRET=1, and so has no binary."""
    return not isinstance(kernel, triton.JITFunction)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def current_stream() -> int:
    driver = triton.runtime.driver.active
    stream: int = driver.get_current_stream(driver.get_current_device())
    return stream


class Binary:
    """A kernel compiled for the current device, and for arguments like the examples."""

    def __init__(self, kernel: Any, examples: Iterable[object], warps: int) -> None:
        # Unfused, a product rounds as PyTorch's does.
        options = {"num_warps": warps, "enable_fp_fusion": False}
        self._nvidia = triton.runtime.driver.active.get_current_target().backend == "cuda"
        if self._nvidia:
            options["enable_reflect_ftz"] = False  # or float32 functions flush denormals to zero
        self._compile = functools.partial(kernel.warmup, *examples, grid=(1,), **options)
        self._compiled = self._compile()

    def load(self) -> None:
        """Put it on the device. This must not first happen while a CUDA graph is captured."""
        self._run = self._compiled.run
        if self._nvidia and self._compiled.n_spills:
            # ptxas may spill to reach a round count of registers. Told that it has them all, it
            # does not, but it then takes far more than it needs, so this is no default.
            roomy = self._compile(maxnreg=_MOST_REGISTERS)
            run = roomy.run
            if roomy.n_spills < self._compiled.n_spills:
                self._compiled, self._run = roomy, run
        del self._compile  # the examples may be large tensors
        self._handles = (self._compiled.function, self._compiled.packed_metadata, None, None, None)

    def launch(self, programs: int, stream: int, *arguments: object) -> None:
        """Skips Triton's dispatch and hooks. Pointers may be given as integers."""
        self._run(programs, 1, 1, stream, *self._handles, *arguments)


_compiling = threading.Lock()


def compile_all(
    kernels: Sequence[tuple[Any, tuple[object, ...], int]], device: torch.device
) -> list[Binary]:
    """Compile and load a Binary from each tuple of its arguments, on several threads.

    Some releases of CPython raise SystemError when two threads parse source at once. Triton would
    then keep a placeholder as that kernel's hash, and fetch another's binary from its cache. So the
    hashes are taken first, on one thread, and a kernel that fails later is compiled again alone.
    """

    def compile_one(arguments: tuple[Any, tuple[object, ...], int]) -> Binary:
        with on_device(device):
            return Binary(*arguments)

    with _compiling:
        for kernel, _, _ in kernels:
            _ = kernel.cache_key
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = [pool.submit(compile_one, arguments) for arguments in kernels]
        binaries = [
            compile_one(arguments) if job.exception() else job.result()
            for arguments, job in zip(kernels, jobs, strict=True)
        ]
        for binary in binaries:
            binary.load()
    return binaries


_binaries: dict[object, Binary] = {}


def launch(kernel: Any, programs: int, arguments: tuple[object, ...], warps: int) -> None:
    """Launch a `jit_for_any_size` kernel on the current stream of its first argument's device.

    `arguments` are all of its own, in order, and its constants come last.
    """
    if interpreted(kernel):
        kernel[programs,](*arguments)
        return
    kinds: list[object] = []
    values: list[object] = []
    for argument, parameter in zip(arguments, kernel.params, strict=True):
        if isinstance(argument, Tensor):
            kinds.append(argument.dtype)
            values.append(argument.data_ptr())
            continue
        values.append(argument)
        if isinstance(argument, int) and not parameter.is_constexpr:
            kinds.append(-(2**31) <= argument < 2**31)
        else:
            kinds.append(argument)
    device = cast(Tensor, arguments[0]).device
    require_device(arguments, device)
    with on_device(device):
        key = (kernel.fn, warps, triton.runtime.driver.active.get_current_device(), *kinds)
        if (binary := _binaries.get(key)) is None:
            binary = _binaries[key] = compile_all([(kernel, arguments, warps)], device)[0]
        binary.launch(programs, current_stream(), *values)
