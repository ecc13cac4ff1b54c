"""Telling when PyTorch is tracing. A tracer sees operators, and cannot see a kernel's launch.

Left alone it would record the `torch.empty` of a result, and nothing that fills it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _python_dispatch, checkpoint

from revstep.core import wrappers
from revstep.core.backends import untraced

_F = TypeVar("_F", bound=Callable[..., Any])

_native: Any = torch._C
_in_jit_trace: Callable[[], bool] = getattr(_native, "_is_tracing", lambda: False)
_KEYS = _native._TorchDispatchModeKey
_SELECTIVE = (checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode)


def active() -> bool:
    """Whether Dynamo or any other tracer is at work. Dynamo can trace this."""
    return torch.compiler.is_compiling() or recording()


def recording() -> bool:
    """Whether operators are being recorded, rewritten or faked.

    That is so under make_fx, export, AOTAutograd, linearize, FakeTensorMode, jit.trace and
    functionalize. Other dispatch modes, such as a count of operations, only watch.
    """
    if _native._len_torch_dispatch_stack():
        keys = (_KEYS.PROXY, _KEYS.FAKE, _KEYS.FUNCTIONAL)
        if any(_native._get_dispatch_mode(key) is not None for key in keys):
            return True
    return (
        _native._dispatch_tls_is_dispatch_key_included(_native.DispatchKey.PreDispatch)
        or _in_jit_trace()
        or wrappers.functionalizing()
    )


def takes_loop_operators() -> bool:
    """Whether a whole loop is to be one operator. Such a one has a first derivative and no more."""
    if torch.compiler.is_dynamo_compiling():
        return not wrappers.maybe_active()
    return active() and not wrappers.active() and not _in_jit_trace()


def refuse_transformed_jit_trace(name: str, tensor: Tensor) -> None:
    if _in_jit_trace() and wrappers.is_wrapped(tensor):
        raise NotImplementedError(
            f"torch.jit.trace cannot read the shape of {name} under a transform of torch.func; "
            "trace with make_fx or torch.export"
        )


def is_placeholder(tensor: Tensor) -> bool:
    """Whether a tracer that is running made `tensor`, to stand for a plain one."""
    return isinstance(tensor, FakeTensor | FunctionalTensor) and recording()


def constant(tensor: Tensor) -> Tensor:
    """One of our own tensors, as an operator's argument. A fake mode may refuse real ones."""
    if torch.compiler.is_dynamo_compiling() or isinstance(tensor, FakeTensor | FunctionalTensor):
        return tensor
    mode = _native._get_dispatch_mode(_KEYS.FAKE)
    if mode is None or mode.allow_non_fake_inputs:
        return tensor
    lifted: Tensor = torch.ops.aten.lift_fresh_copy(tensor)
    return lifted


def kernel_backward(backward: _F) -> _F:
    """Decorates a Function's `backward` that launches kernels, which no tracer may look into."""

    def checked(*args: Any) -> Any:
        if recording():
            raise NotImplementedError(
                "the backward pass of a loop cannot be traced alone, since a tracer cannot see "
                "its kernels or its tape; trace the forward pass with it"
            )
        return backward(*args)

    @functools.wraps(backward)
    def wrapper(*args: Any) -> Any:
        return untraced(checked)(*args)

    return cast(_F, wrapper)


def outside_saved_tensor_hooks() -> contextlib.AbstractContextManager[None]:
    """For graphs that a checkpoint must not count or refill, such as a step's trial calls."""
    if _native._autograd._top_saved_tensors_default_hooks(False) is None:
        return contextlib.nullcontext()
    return _without_hooks()


@contextlib.contextmanager
def _without_hooks() -> Iterator[None]:
    autograd = _native._autograd
    with contextlib.ExitStack() as stack:
        while (hooks := autograd._top_saved_tensors_default_hooks(False)) is not None:
            autograd._pop_saved_tensors_default_hooks()
            stack.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        yield


def outside_selective_checkpoints() -> contextlib.AbstractContextManager[None]:
    """Hide a call's operators from a selective checkpoint, which then recomputes it whole.

    The checkpoint pairs the two passes' operators by their order. Ours differ from pass to pass,
    as traces and tables get cached, and kernels write into results that it would keep.
    """
    if not _native._len_torch_dispatch_stack():
        return contextlib.nullcontext()
    return _without_selective_modes()


@contextlib.contextmanager
def _without_selective_modes() -> Iterator[None]:
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    if not any(isinstance(mode, _SELECTIVE) for mode in modes) or recording():
        yield
        return
    _replace_modes([mode for mode in modes if not isinstance(mode, _SELECTIVE)])
    try:
        yield
    finally:
        _replace_modes(modes)


def _replace_modes(modes: list[Any]) -> None:
    while _native._len_torch_dispatch_stack():
        _python_dispatch._pop_mode()
    for mode in modes:
        _python_dispatch._push_mode(mode)
