"""Defining, compiling and launching Triton kernels, with little work on the host.

What has been loaded on a device stays there for the life of the process, as a C library does. A
launch that is still queued, or a CUDA graph that the caller captured, may refer to it.
"""

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias, cast

import torch
import triton
from torch import Tensor

from revstep.core.tensors import require_device

# What `triton.jit` returns, and what compiling that gives. Triton has no type stubs.
JitFunction: TypeAlias = Any
_CompiledKernel: TypeAlias = Any

# For one thread, on every NVIDIA card.
_MOST_REGISTERS = 255

# By device and hash. Triton unloads a kernel that nothing refers to.
_loaded: dict[tuple[int, str], _CompiledKernel] = {}

# Those of `launch`, by kernel and kinds of argument. They are few, and all in `_loaded` anyway.
_binaries: dict[Hashable, "Binary"] = {}

_compiling = threading.Lock()


def jit_for_any_size(kernel: Callable[..., None]) -> JitFunction:
    """triton.jit, with one binary whatever the integers' values and the pointers' alignment.

    Parameters with lower-case names are run-time values, and the others constants.
    """
    names = [name for name in inspect.signature(kernel).parameters if name.islower()]
    return triton.jit(kernel, do_not_specialize=names)


def is_interpreted(kernel: JitFunction) -> bool:
    """Whether `kernel` was defined under TRITON_INTERPRET=1, and so has no binary."""
    return not isinstance(kernel, triton.JITFunction)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """A context in which `device` is the current one."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def current_device() -> int:
    """The index of the current device, as Triton's driver has it."""
    index: int = triton.runtime.driver.active.get_current_device()
    return index


def current_stream() -> int:
    """The handle of the current device's current stream."""
    driver = triton.runtime.driver.active
    stream: int = driver.get_current_stream(driver.get_current_device())
    return stream


class Variant(NamedTuple):
    """What to compile: a kernel, for arguments like the examples. A dtype stands for a pointer."""

    kernel: JitFunction
    examples: tuple[object, ...]
    warps: int


class Binary:
    """A kernel compiled for the current device, and for arguments like the examples."""

    def __init__(self, kernel: JitFunction, examples: Iterable[object], warps: int) -> None:
        # Unfused, a product rounds as PyTorch's does.
        options = {"num_warps": warps, "enable_fp_fusion": False}
        self._nvidia = triton.runtime.driver.active.get_current_target().backend == "cuda"
        if self._nvidia:
            options["enable_reflect_ftz"] = False  # or float32 functions flush denormals to zero
        self._compile = functools.partial(kernel.warmup, *examples, grid=(1,), **options)
        self._compiled = self._compile()

    def load(self) -> None:
        """Put it on the device. This must not first happen while a CUDA graph is captured."""
        compiled = _load(self._compiled)
        if self._nvidia and compiled.n_spills:
            # ptxas may spill to reach a round count of registers. Told that it has them all, it
            # does not, but it then takes far more than it needs, so this is no default.
            unlimited = _load(self._compile(maxnreg=_MOST_REGISTERS))
            if unlimited.n_spills < compiled.n_spills:
                compiled = unlimited
        del self._compile  # the examples may be large tensors
        self._compiled = compiled
        self._run = compiled.run
        no_hooks = (None, None, None)  # the launch's metadata, and hooks before and after it
        self._handles = (compiled.function, compiled.packed_metadata, *no_hooks)

    def launch(self, programs: int, stream: int, *arguments: object) -> None:
        """Enqueue it, skipping Triton's dispatch and hooks. Pointers may be given as integers."""
        self._run(programs, 1, 1, stream, *self._handles, *arguments)


def compile_all(variants: Sequence[Variant], device: torch.device) -> list[Binary]:
    """Compile each variant, on several threads, and load it.

    Some releases of CPython raise SystemError when two threads parse source at once. Triton would
    then keep a placeholder as that kernel's hash, and fetch another's binary from its cache. So the
    hashes are taken first, on one thread, and a kernel that fails later is compiled again alone.
    """

    def compile_one(variant: Variant) -> Binary:
        with on_device(device):
            return Binary(*variant)

    with _compiling:
        for variant in variants:
            _ = variant.kernel.cache_key
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            futures = [pool.submit(compile_one, variant) for variant in variants]
        binaries = [
            compile_one(variant) if future.exception() else future.result()
            for variant, future in zip(variants, futures, strict=True)
        ]
        for binary in binaries:
            binary.load()
    return binaries


def launch(kernel: JitFunction, programs: int, arguments: tuple[object, ...], warps: int) -> None:
    """Launch a `jit_for_any_size` kernel on the current stream of its first argument's device.

    `arguments` are all of its own, in order, and its constants come last.
    """
    if is_interpreted(kernel):
        kernel[programs,](*arguments)
        return
    kinds: list[object] = []  # all that a binary depends on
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
        key = (kernel.fn, warps, current_device(), *kinds)
        binary = _binaries.get(key)
        if binary is None:
            (binary,) = compile_all([Variant(kernel, arguments, warps)], device)
            _binaries[key] = binary
        binary.launch(programs, current_stream(), *values)


def _load(compiled: _CompiledKernel) -> _CompiledKernel:
    """`compiled` on the current device, or an equal kernel that is there already."""
    compiled = _loaded.setdefault((current_device(), compiled.hash), compiled)
    _ = compiled.run  # which loads it
    return compiled
