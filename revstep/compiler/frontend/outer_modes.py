"""Finds out whether a function or dispatch mode that is open around a loop alters its calls.

Kernels would bypass such a mode. One that only counts or logs does no harm. To tell them apart,
each is put between two probes while the step is traced: if the mode just passes each call on, both
probes see the same calls and results.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from revstep.compiler.frontend.rules import registry
from revstep.core import torch_private
from revstep.core.errors import Unsupported


def foreign_modes() -> list[object]:
    """The open function and dispatch modes that are neither PyTorch's nor ours."""
    if not torch_private.function_mode_count() and not torch_private.dispatch_mode_count():
        return []
    modes = torch_private.function_modes() + torch_private.dispatch_modes()
    return [m for m in modes if type(m).__module__.partition(".")[0] not in ("torch", "revstep")]


class _Probe:
    """Logs the calls that pass one place in a stack of modes."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[object] = []
        self.internal_error: Exception | None = None  # kept from the step, which must go on

    def _log(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in registry.METADATA:
            try:
                leaves = torch_private.tree_leaves((args, kwargs or {}, result))
                self.calls.append((func, list(map(_identity, leaves))))
            except Exception as error:
                self.internal_error = error
        return result


class _FunctionProbe(_Probe, TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._log(func, args, kwargs)


class _DispatchProbe(_Probe, torch_private.TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._log(func, args, kwargs)


class Probes:
    """A probe below and a probe above each foreign mode that is open."""

    def __init__(self) -> None:
        self._stacks: list[tuple[_Probe, object, _Probe]] = []
        for mode in foreign_modes():
            probe = _FunctionProbe if isinstance(mode, TorchFunctionMode) else _DispatchProbe
            self._stacks.append((probe(), mode, probe()))

    def installed(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the probes are on PyTorch's stacks of modes."""
        return self._installed() if self._stacks else contextlib.nullcontext()

    def check(self) -> None:
        """Raise Unsupported if a mode has done more than pass each call on."""
        for below, mode, above in self._stacks:
            if error := below.internal_error or above.internal_error:
                raise error
            if below.calls != above.calls:
                raise Unsupported(
                    f"the mode {type(mode).__name__} alters or adds calls, which kernels would "
                    "bypass",
                    "call the loop outside it",
                )

    @contextlib.contextmanager
    def _installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for below, mode, above in self._stacks:
                _replace([mode], [below, mode, above])
                stack.callback(_replace, [below, mode, above], [mode])
            yield


def _identity(value: object) -> object:
    if isinstance(value, slice):
        return [_identity(part) for part in (value.start, value.stop, value.step)]
    return id(value) if isinstance(value, Tensor) else repr(value)


def _replace(old: list[object], new: list[object]) -> None:
    """Swap a run of modes in their stack, without entering or leaving any."""
    if isinstance(old[0], TorchFunctionMode):
        pop, push = torch_private.pop_function_mode, torch_private.push_function_mode
    else:
        pop, push = torch_private.pop_dispatch_mode, torch_private.push_dispatch_mode
    popped = [pop()]
    while popped[-1] is not old[0]:
        popped.append(pop())
    inner = popped[: -len(old)]
    for mode in (*new, *reversed(inner)):
        push(mode)
