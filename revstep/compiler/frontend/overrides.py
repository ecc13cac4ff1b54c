"""Finds tensor subclasses that give PyTorch's calls another meaning than kernels give them."""

import torch
from torch import Tensor

from revstep.core import cache, stand_ins, torch_private

PLAIN_TENSORS_HINT = "pass plain tensors"

_NOT_OPERATIONS = frozenset(
    {"__new__", "__init__", "__repr__", "__str__", "__format__", "__hash__", "__deepcopy__"}
    | {"__reduce_ex__", "__getstate__", "__setstate__", "__torch_function__"}
)


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor's values lie in its memory by strides, and no subclass dispatches on it.

    A stand-in for a sharded field counts too.
    """
    has_own_dispatch = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if has_own_dispatch and not stand_ins.is_stand_in(tensor):
        return False
    return not tensor.is_nested and tensor.layout == torch.strided


@cache.memoized(256)
def overrides_calls(cls: type[Tensor]) -> bool:
    """Whether a class has its own `__torch_function__`."""
    owner = next(base for base in cls.__mro__ if "__torch_function__" in vars(base))
    standard = (vars(Tensor)["__torch_function__"], torch_private.disabled_torch_function)
    return vars(owner)["__torch_function__"] not in standard


@cache.memoized(256)
def overrides_methods(cls: type[Tensor]) -> bool:
    """Whether a class has its own version of a method or operator of `Tensor`."""
    return any(
        callable(member) and name not in _NOT_OPERATIONS and hasattr(Tensor, name)
        for base in cls.__mro__[: cls.__mro__.index(Tensor)]
        for name, member in vars(base).items()
    )
