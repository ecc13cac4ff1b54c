"""Working under PyTorch's tracers: Dynamo, make_fx, export, fake tensors and `torch.jit.trace`.

A tracer sees operators, and cannot see a kernel's launch. Left alone it would record the
`torch.empty` of a result, and nothing that fills it. Activation checkpoints also record what a
call does, and are dealt with here too.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from revstep.core import functorch, torch_private
from revstep.core.backends import untraced

_F = TypeVar("_F", bound=Callable[..., Any])


def is_tracing() -> bool:
    """Whether Dynamo or any other tracer is at work. Dynamo can trace this."""
    return torch.compiler.is_compiling() or is_recording()


def is_recording() -> bool:
    """Whether operators are being recorded, rewritten or faked.

    That is so under make_fx, export, AOTAutograd, linearize, FakeTensorMode, jit.trace and
    functionalize. Other dispatch modes, such as a count of operations, only watch.
    """
    if torch_private.dispatch_mode_count() and _has_tracer_mode():
        return True
    return (
        torch_private.in_pre_dispatch_trace()
        or torch_private.in_jit_trace()
        or functorch.in_functionalize()
    )


def _has_tracer_mode() -> bool:
    return (
        torch_private.tracer_mode("PROXY") is not None
        or torch_private.tracer_mode("FAKE") is not None
        or torch_private.tracer_mode("FUNCTIONAL") is not None
    )


def wants_loop_operator() -> bool:
    """Whether a tracer is to get a whole loop as one operator.

    That has a first derivative in reverse mode and no more, so no transform may be open.
    """
    if torch.compiler.is_dynamo_compiling():
        return not functorch.in_transform_or_dual_level()
    if not is_tracing():
        return False
    return not functorch.in_transform_or_forward_ad() and not torch_private.in_jit_trace()


def refuse_transformed_jit_trace(name: str, tensor: Tensor) -> None:
    """Raise if `torch.jit.trace` is recording, and the argument `name` is a transform's wrapper."""
    if torch_private.in_jit_trace() and torch_private.is_wrapped(tensor):
        raise NotImplementedError(
            f"torch.jit.trace cannot read the shape of {name} under a transform of torch.func; "
            "trace with make_fx or torch.export"
        )


def is_fake(tensor: Tensor) -> bool:
    """Whether a tracer that is running made `tensor`, to stand for a plain one."""
    return is_recording() and torch_private.is_tracer_tensor(tensor)


def lift_constant(tensor: Tensor) -> Tensor:
    """One of our own tensors, as an operator's argument. A fake mode may refuse real ones."""
    if torch.compiler.is_dynamo_compiling() or torch_private.is_tracer_tensor(tensor):
        return tensor
    mode = torch_private.tracer_mode("FAKE")
    if mode is None or mode.allow_non_fake_inputs:
        return tensor
    lifted: Tensor = torch.ops.aten.lift_fresh_copy(tensor)
    return lifted


def untraceable_backward(backward: _F) -> _F:
    """Decorate a Function's `backward` that launches kernels, which no tracer may look into."""

    def checked(*args: Any) -> Any:
        if is_recording():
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
    """A context for graphs that a checkpoint must not count or refill, such as a traced step's."""
    if torch_private.has_saved_tensor_hooks():
        return torch_private.without_saved_tensor_hooks()
    return contextlib.nullcontext()


def outside_selective_checkpoints() -> contextlib.AbstractContextManager[None]:
    """Hide a call's operators from a selective checkpoint, which then recomputes it whole.

    The checkpoint pairs the two passes' operators by their order. Ours differ from pass to pass,
    as traces and tables get cached, and kernels write into results that it would keep.
    """
    if torch_private.dispatch_mode_count():
        return _without_selective_modes()
    return contextlib.nullcontext()


@contextlib.contextmanager
def _without_selective_modes() -> Iterator[None]:
    modes = torch_private.dispatch_modes()
    others = [mode for mode in modes if not torch_private.is_selective_checkpoint_mode(mode)]
    if len(others) == len(modes) or is_recording():
        yield
        return
    _replace_dispatch_modes(others)
    try:
        yield
    finally:
        _replace_dispatch_modes(modes)


def _replace_dispatch_modes(modes: list[Any]) -> None:
    while torch_private.dispatch_mode_count():
        torch_private.pop_dispatch_mode()
    for mode in modes:
        torch_private.push_dispatch_mode(mode)
