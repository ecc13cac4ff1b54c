"""Defining, compiling and launching Triton kernels, with little work on the host.

What has been loaded on a device stays there for the life of the process, as a C library does. A
launch that is still queued, or a CUDA graph that the caller captured, may refer to it.
"""

import contextlib
import copy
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

# Those of `PreparedLaunch`, by kernel and kinds of argument. They are few, and all in `_loaded`.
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
        self._run, self._handles, self._takes_tuple = _entry_point(compiled)

    def launch(self, programs: int, stream: int, *arguments: object) -> None:
        """Enqueue it, skipping Triton's dispatch and hooks. Pointers may be given as integers."""
        if self._takes_tuple:
            self._run(programs, 1, 1, stream, *self._handles, arguments)
        else:
            self._run(programs, 1, 1, stream, *self._handles, *arguments)


class _EntryPoint(NamedTuple):
    """A launch is `run(*grid, stream, *handles, *arguments)`, or has the arguments in a tuple."""

    run: Callable[..., None]
    handles: tuple[object, ...]
    takes_tuple: bool


def _entry_point(compiled: _CompiledKernel) -> _EntryPoint:
    """The quickest way to launch a loaded kernel.

    Triton's launcher is a Python wrapper that allocates scratch memory and calls a C function, and
    takes longer than that function does. A kernel with no scratch can skip it. What it passes on
    differs between releases, so that is observed here, on a copy that launches nothing. If it is
    of no known form, the wrapper stays.
    """
    wrapper = compiled.run
    no_hooks = (None, None, None)  # the launch's metadata, and hooks before and after it
    handles = (compiled.function, compiled.packed_metadata, *no_hooks)
    wrapped = _EntryPoint(wrapper, handles, takes_tuple=False)
    scratch = [getattr(wrapper, f"{kind}_scratch_size", None) for kind in ("global", "profile")]
    if scratch != [0, 0] or not inspect.isbuiltin(getattr(wrapper, "launch", None)):
        return wrapped
    if getattr(compiled.metadata, "instrumentation_mode", None):  # it may add arguments
        return wrapped

    passed: list[object] = []
    observer = copy.copy(wrapper)
    observer.launch = lambda *values: passed.extend(values)
    grid_and_stream = [2, 3, 5, 7]
    argument = object()
    observer(*grid_and_stream, *handles, argument)
    if passed[:4] != grid_and_stream or passed[-1] not in (argument, (argument,)):
        return wrapped
    return _EntryPoint(wrapper.launch, tuple(passed[4:-1]), takes_tuple=passed[-1] is not argument)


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


class PreparedLaunch:
    """A launch of a `jit_for_any_size` kernel, with all settled but its first few tensors.

    `arguments` are all of the kernel's own, in order. The first `operands` of them are examples,
    which each call replaces with tensors of the same dtypes and device; a call does not check that.
    All tensors are on one device, and the launch goes to that device's current stream.
    """

    def __init__(
        self,
        kernel: JitFunction,
        programs: int,
        arguments: tuple[object, ...],
        *,
        operands: int,
        warps: int,
    ) -> None:
        self._kernel = kernel
        self._programs = programs
        self._fixed = arguments[operands:]  # which also keeps their memory alive
        self._values = tuple(a.data_ptr() if isinstance(a, Tensor) else a for a in self._fixed)
        self._device = cast(Tensor, arguments[0]).device
        require_device(arguments, self._device)
        self._binary = None
        if not is_interpreted(kernel):
            self._driver = triton.runtime.driver.active
            with on_device(self._device):
                self._device_index = current_device()
                self._binary = _binary_for(Variant(kernel, arguments, warps), self._device)

    def __call__(self, *operands: Tensor) -> None:
        """Enqueue it."""
        if self._binary is None:
            self._kernel[self._programs,](*operands, *self._fixed)
            return
        addresses = map(Tensor.data_ptr, operands)
        stream = self._driver.get_current_stream(self._device_index)
        if self._driver.get_current_device() == self._device_index:
            self._binary.launch(self._programs, stream, *addresses, *self._values)
        else:
            with on_device(self._device):
                self._binary.launch(self._programs, stream, *addresses, *self._values)


def launch(kernel: JitFunction, programs: int, arguments: tuple[object, ...], warps: int) -> None:
    """Prepare a launch, and enqueue it once."""
    PreparedLaunch(kernel, programs, arguments, operands=0, warps=warps)()


def _binary_for(variant: Variant, device: torch.device) -> Binary:
    """The binary of a `jit_for_any_size` kernel on `device`, which must be the current one."""
    kinds: list[object] = []  # all that it depends on
    for argument, parameter in zip(variant.examples, variant.kernel.params, strict=True):
        if isinstance(argument, Tensor):
            kinds.append(argument.dtype)
        elif isinstance(argument, int) and not parameter.is_constexpr:
            kinds.append(-(2**31) <= argument < 2**31)
        else:
            kinds.append(argument)
    key = (variant.kernel.fn, variant.warps, current_device(), *kinds)
    if key not in _binaries:
        (_binaries[key],) = compile_all([variant], device)
    return _binaries[key]


def _load(compiled: _CompiledKernel) -> _CompiledKernel:
    """`compiled` on the current device, or an equal kernel that is there already."""
    compiled = _loaded.setdefault((current_device(), compiled.hash), compiled)
    _ = compiled.run  # which loads it
    return compiled
