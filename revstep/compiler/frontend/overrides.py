"""Finds what gives PyTorch's calls another meaning than kernels give them: subclasses and modes."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, overrides

from revstep.compiler.frontend import torch_calls
from revstep.core import torch_private

_NOT_OPERATIONS = frozenset(
    {"__new__", "__init__", "__repr__", "__str__", "__format__", "__hash__", "__deepcopy__"}
    | {"__reduce_ex__", "__getstate__", "__setstate__", "__torch_function__"}
)


@functools.lru_cache(256)
def overrides_calls(cls: type[Tensor]) -> bool:
    """Whether a class has its own `__torch_function__`."""
    handler = next(vars(b)["__torch_function__"] for b in cls.__mro__ if _handles_calls(b))
    return handler not in (
        vars(Tensor)["__torch_function__"],
        torch_private.disabled_torch_function,
    )


def _handles_calls(cls: type) -> bool:
    return "__torch_function__" in vars(cls)


@functools.lru_cache(256)
def overrides_methods(cls: type[Tensor]) -> bool:
    """Whether a class has its own version of a method or operator of `Tensor`."""
    return any(
        callable(member) and name not in _NOT_OPERATIONS and hasattr(Tensor, name)
        for base in cls.__mro__[: cls.__mro__.index(Tensor)]
        for name, member in vars(base).items()
    )


def foreign_modes() -> list[Any]:
    """The open function and dispatch modes that are neither PyTorch's nor ours."""
    if not torch_private.function_mode_count() and not torch_private.dispatch_mode_count():
        return []
    modes = torch_private.function_modes() + torch_private.dispatch_modes()
    return list(filter(_is_foreign, modes))


def _is_foreign(mode: object) -> bool:
    return type(mode).__module__.partition(".")[0] not in ("torch", "revstep")


class _Witness:
    """Logs the calls that pass one place in a stack of modes."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[object] = []

    def _log(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in torch_calls.METADATA:
            leaves = torch_private.tree_leaves((args, kwargs or {}, result))
            self.calls.append((func, [_identity(leaf) for leaf in leaves]))
        return result


def _identity(value: object) -> object:
    if isinstance(value, slice):
        return [_identity(part) for part in (value.start, value.stop, value.step)]
    return id(value) if isinstance(value, Tensor) else repr(value)


class _FunctionWitness(_Witness, overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._log(func, args, kwargs)


class _DispatchWitness(_Witness, torch_private.TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._log(func, args, kwargs)


def witnessed(altering: list[str]) -> contextlib.AbstractContextManager[None]:
    """Adds to `altering` the names of the foreign modes that do more than pass each call on.

    Each is put between two witnesses, which then see the same calls and results if it does not.
    """
    modes = foreign_modes()
    return _witnessed(modes, altering) if modes else contextlib.nullcontext()


@contextlib.contextmanager
def _witnessed(modes: list[Any], altering: list[str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        pairs = [stack.enter_context(_between_witnesses(mode)) for mode in modes]
        yield
    for mode, (below, above) in zip(modes, pairs, strict=True):
        if below.calls != above.calls:
            altering.append(type(mode).__name__)


@contextlib.contextmanager
def _between_witnesses(mode: Any) -> Iterator[tuple[_Witness, _Witness]]:
    is_function_mode = isinstance(mode, overrides.TorchFunctionMode)
    witness = _FunctionWitness if is_function_mode else _DispatchWitness
    below, above = witness(), witness()
    _replace([mode], [below, mode, above])
    try:
        yield below, above
    finally:
        _replace([below, mode, above], [mode])


def _replace(old: list[Any], new: list[Any]) -> None:
    """Swap a run of modes in a stack, without entering or leaving any."""
    if isinstance(old[0], overrides.TorchFunctionMode):
        pop, push = torch_private.pop_function_mode, torch_private.push_function_mode
    else:
        pop, push = torch_private.pop_dispatch_mode, torch_private.push_dispatch_mode
    popped = [pop()]
    while popped[-1] is not old[0]:
        popped.append(pop())
    for mode in (*new, *reversed(popped[: -len(old)])):
        push(mode)
