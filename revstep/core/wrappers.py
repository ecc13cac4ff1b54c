"""Looking through the wrappers of `torch.func`. All use of its private interface is here."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch import eager_transforms, pyfunctorch
from torch.autograd import forward_ad

from revstep.core.specs import Cotangents, Leaves
from revstep.core.tensors import is_smooth

is_wrapped: Callable[[Tensor], bool] = _functorch.is_functorch_wrapped_tensor


def in_func() -> bool:
    return torch._C._are_functorch_transforms_active()


def active() -> bool:
    """Whether any tensor in reach may be wrapped, or carry a tangent."""
    return in_func() or (forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled())


def maybe_active() -> bool:
    """`active`, in a form that Dynamo can trace."""
    return in_func() or forward_ad._current_level >= 0


def graph_is_kept() -> bool:
    """Whether the backward pass that is running has retain_graph set."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def lowered() -> contextlib.AbstractContextManager[Any]:
    """Calls in it make plain tensors."""
    return (
        pyfunctorch.temporarily_clear_interpreter_stack() if in_func() else contextlib.nullcontext()
    )


def layers(tensor: Tensor) -> Iterator[Tensor]:
    yield tensor
    while is_wrapped(tensor):
        yield (tensor := _functorch.get_unwrapped(tensor))


def level() -> int:
    return _functorch.maybe_current_level() or 0


def beneath(tensor: Tensor, outer: int) -> Tensor:
    """`tensor` without the wrappers of transforms that were opened since `level()` was `outer`."""
    return next(t for t in layers(tensor) if not outer < _functorch.maybe_get_level(t) <= level())


def wants_gradient(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() and any(layer.requires_grad for layer in layers(tensor))


def has_tangent(tensor: Tensor) -> bool:
    return not is_wrapped(tensor) and forward_ad.unpack_dual(tensor).tangent is not None


def is_batched(tensor: Tensor) -> bool:
    return any(map(_functorch.is_batchedtensor, layers(tensor)))


def sample(tensor: Tensor) -> Tensor:
    """A plain constant with the values of `tensor`, or of the first in its batch."""
    *outer, plain = layers(tensor)
    axes = [_functorch.maybe_get_bdim(t) for t in outer if _functorch.is_batchedtensor(t)]
    with lowered():
        index: list[int | slice] = [slice(None)] * plain.ndim
        for axis in reversed(axes):
            index[[i for i, part in enumerate(index) if part != 0][axis]] = 0
        return plain.detach()[tuple(index)]


def _interpreters(kind: Any) -> list[Any]:
    return [i for i in pyfunctorch.retrieve_all_functorch_interpreters() if i.key() == kind]


def draws_differ() -> bool:
    """Whether a vmap is open that does not give its whole batch the same random numbers."""
    return any(i.randomness() != "same" for i in _interpreters(_functorch.TransformType.Vmap))


def differentiating() -> bool:
    return bool(_interpreters(_functorch.TransformType.Grad))


def functionalizing() -> bool:
    return in_func() and bool(_interpreters(_functorch.TransformType.Functionalize))


def jvp(function: Callable[..., Any], primals: Any, tangents: Any, has_aux: bool = False) -> Any:
    """torch.func.jvp, also where the caller has opened forward mode's one level."""
    opened = int(forward_ad._current_level >= 0)
    eager_transforms.JVP_NESTING += opened
    try:
        return torch.func.jvp(function, primals, tangents, has_aux=has_aux)
    finally:
        eager_transforms.JVP_NESTING -= opened


@contextlib.contextmanager
def tangent_rule(saved: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """For a Function's `jvp`: gives what it saved, without this level's tangents.

    PyTorch turns forward mode off in there, which would make an outer level's derivative zero. The
    level is named, because a compiled graph opens it without telling `forward_ad`.
    """
    with forward_ad._set_fwd_grad_enabled(True):
        yield tuple(
            forward_ad.unpack_dual(t, level=0).primal if t is not None and is_smooth(t) else t
            for t in saved
        )


def unpacked(tensors: Leaves) -> tuple[Leaves, Cotangents]:
    """Values and tangents, if the innermost transform is forward mode. Otherwise no tangents."""
    top = _functorch.peek_interpreter_stack()
    if forward_ad._current_level < 0 or (top and top.key() != _functorch.TransformType.Jvp):
        return tensors, (None,) * len(tensors)
    pairs = [forward_ad.unpack_dual(t) if is_smooth(t) else (t, None) for t in tensors]
    return tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)


def packed(value: Tensor, tangent: Tensor) -> Tensor:
    return forward_ad.make_dual(value, tangent) if is_smooth(value) else value
