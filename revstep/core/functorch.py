"""Working under the transforms of `torch.func`, and under forward-mode differentiation.

Each open transform has a level, counted from the outermost, and wraps the tensors that it tracks.
A wrapper has no memory of its own, so no kernel can read one.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from revstep.core import torch_private
from revstep.core.specs import Cotangents, Leaves
from revstep.core.tensors import is_differentiable


def in_transform_or_forward_ad() -> bool:
    """Whether any tensor in reach may be wrapped, or pass a tangent on."""
    if torch_private.in_transform():
        return True
    return torch_private.in_dual_level() and torch_private.is_forward_ad_enabled()


def in_transform_or_dual_level() -> bool:
    """The same, but also true where forward mode is turned off. Dynamo can trace this."""
    return torch_private.in_transform() or torch_private.in_dual_level()


def in_grad_transform() -> bool:
    """Whether `torch.func.grad`, `vjp` or `jacrev` is open."""
    return any(transform.kind == "Grad" for transform in open_transforms())


def in_functionalize() -> bool:
    """Whether `torch.func.functionalize` is open."""
    if not torch_private.in_transform():  # every public call asks, so this case is kept short
        return False
    return any(transform.kind == "Functionalize" for transform in open_transforms())


def in_vmap() -> bool:
    """Whether `torch.vmap` is open."""
    return any(transform.kind == "Vmap" for transform in open_transforms())


def vmap_randomness_differs() -> bool:
    """Whether a vmap is open that does not give its whole batch the same random numbers."""
    return any(t.kind == "Vmap" and t.randomness != "same" for t in open_transforms())


def open_transforms() -> list[torch_private.Transform]:
    """From the outermost."""
    return torch_private.transform_stack() if torch_private.in_transform() else []


def current_level() -> int:
    """The level of the innermost open transform, or 0."""
    return torch_private.transform_level() or 0


def outside_transforms() -> contextlib.AbstractContextManager[object]:
    """A context in which PyTorch's calls make plain tensors."""
    if torch_private.in_transform():
        return torch_private.without_transforms()
    return contextlib.nullcontext()


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """A context in which no transform, mode or subclass sees PyTorch's calls, nor any tracer."""
    with outside_transforms_and_modes(), torch_private.disable_torch_function():
        yield


@contextlib.contextmanager
def outside_transforms_and_modes() -> Iterator[None]:
    """A context that sets aside those that are open. A step can still be traced inside it."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(outside_transforms())
        while torch_private.function_mode_count():
            stack.callback(torch_private.push_function_mode, torch_private.pop_function_mode())
        while torch_private.dispatch_mode_count():
            stack.callback(torch_private.push_dispatch_mode, torch_private.pop_dispatch_mode())
        yield


def wrapper_chain(tensor: Tensor) -> Iterator[Tensor]:
    """`tensor`, then the tensor inside it, and so on down to a plain one."""
    yield tensor
    while torch_private.is_wrapped(tensor):
        tensor = torch_private.unwrap(tensor)
        yield tensor


def unwrap_to_level(tensor: Tensor, level: int) -> Tensor:
    """`tensor` without the wrappers of the open transforms above `level`."""
    while level < torch_private.wrapper_level(tensor) <= current_level():
        tensor = torch_private.unwrap(tensor)
    return tensor


def needs_grad(tensor: Tensor) -> bool:
    """Whether autograd, or a transform at any level, records the operations on `tensor`."""
    return torch.is_grad_enabled() and any(t.requires_grad for t in wrapper_chain(tensor))


def has_tangent(tensor: Tensor) -> bool:
    """Whether `tensor` is a dual tensor of `forward_ad`, and no transform's wrapper."""
    if torch_private.is_wrapped(tensor):
        return False
    return forward_ad.unpack_dual(tensor).tangent is not None


def is_batched(tensor: Tensor) -> bool:
    """Whether a vmap at any level has a batch of values for `tensor`."""
    return any(map(torch_private.is_vmap_wrapper, wrapper_chain(tensor)))


def example_value(tensor: Tensor) -> Tensor:
    """A plain constant with the values of `tensor`, or of the first in its batch, or else zeros."""
    *wrappers, plain = wrapper_chain(tensor)
    with outside_transforms():
        if wrappers and not plain.numel():
            return plain.new_zeros(tensor.shape)
        index: list[int | slice] = [slice(None)] * plain.ndim
        visible_axes = list(range(plain.ndim))
        for wrapper in reversed(wrappers):
            if torch_private.is_vmap_wrapper(wrapper):
                index[visible_axes.pop(torch_private.batch_dim(wrapper))] = 0
        return plain.detach()[tuple(index)]


def nested_jvp(
    function: Callable[..., Any], primals: Any, tangents: Any, *, has_aux: bool = False
) -> Any:
    """`torch.func.jvp`, also where the caller has opened forward mode's one level."""
    if not torch_private.in_dual_level():
        return torch.func.jvp(function, primals, tangents, has_aux=has_aux)
    with torch_private.reusing_dual_level():
        return torch.func.jvp(function, primals, tangents, has_aux=has_aux)


@contextlib.contextmanager
def jvp_rule(saved: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """The context for a Function's `jvp`. It gives what was saved, without this level's tangents.

    PyTorch turns forward mode off in a `jvp`, which would make an outer level's derivative zero.
    """
    with torch_private.set_forward_ad_enabled(True):
        yield tuple(map(_primal, saved))


def _primal(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or not is_differentiable(tensor):
        return tensor
    # The level is named, because a compiled graph opens it without telling `forward_ad`.
    primal: Tensor = forward_ad.unpack_dual(tensor, level=0).primal
    return primal


def unpack_duals(tensors: Leaves) -> tuple[Leaves, Cotangents]:
    """Primals and tangents, if the innermost transform is forward mode. Otherwise no tangents."""
    if not _forward_ad_is_innermost():
        return tensors, (None,) * len(tensors)
    pairs = [forward_ad.unpack_dual(t) if is_differentiable(t) else (t, None) for t in tensors]
    return tuple(primal for primal, _ in pairs), tuple(tangent for _, tangent in pairs)


def _forward_ad_is_innermost() -> bool:
    if not torch_private.in_dual_level():
        return False
    transforms = open_transforms()
    return not transforms or transforms[-1].kind == "Jvp"


def make_dual(primal: Tensor, tangent: Tensor) -> Tensor:
    """`primal` with a tangent, if its dtype can have one."""
    return forward_ad.make_dual(primal, tangent) if is_differentiable(primal) else primal
