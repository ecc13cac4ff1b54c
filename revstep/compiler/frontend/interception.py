"""Shows the tracer two calls that no function mode sees: `Function.apply`, and a script's.

While any step is traced, both are wrapped for the whole process. A wrapper only passes its call on,
unless the innermost mode of its own thread asks for it. That mode is then handed
`primitives.apply_function` or `primitives.call_script`, as if those were PyTorch's.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch.overrides import handle_torch_function, has_torch_function

from revstep.compiler.frontend import primitives
from revstep.core import lookup, torch_private

_ScriptFunction: Any = lookup.resolve("torch.jit.ScriptFunction")


class Interceptor:
    """The base of a function mode that may be handed those calls."""

    def intercepts(self, func: Callable[..., Any], args: tuple[Any, ...]) -> bool:
        """Whether it wants this call of a primitive. The first argument is the class or script."""
        raise NotImplementedError


class TakesBodies:
    """The base of a function mode that may be handed the marks of inner_tracing.py."""

    def takes_bodies(self) -> bool:
        """Whether it may at this moment."""
        return True


def is_followed() -> bool:
    """Whether the innermost mode takes those marks."""
    if not has_torch_function((None,)):  # no mode is open, or they are disabled
        return False
    mode = torch_private.function_modes()[-1]
    return isinstance(mode, TakesBodies) and mode.takes_bodies()


class _Wrappers:
    """A context in which the wrappers are in place. The last thread to leave takes them away."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._installed = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._installed.enter_context(torch_private.wrapping_function_apply(_apply))
                if _ScriptFunction is not None:
                    self._installed.enter_context(_wrapping_scripts())
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._installed.close()


wrappers = _Wrappers()


def is_script(function: object) -> bool:
    """Whether it is a TorchScript function."""
    return type(function) is _ScriptFunction


def _apply(apply: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if _is_wanted(primitives.apply_function, (cls, *args)):
        return handle_torch_function(primitives.apply_function, (), cls, *args, **kwargs)
    return apply(*args, **kwargs)


@contextlib.contextmanager
def _wrapping_scripts() -> Iterator[None]:
    original = vars(_ScriptFunction)["__call__"]

    def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _is_wanted(primitives.call_script, (script, *args)):
            return handle_torch_function(primitives.call_script, (), script, *args, **kwargs)
        return original.__get__(script)(*args, **kwargs)

    _ScriptFunction.__call__ = call
    try:
        yield
    finally:
        _ScriptFunction.__call__ = original


def _is_wanted(func: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    if not has_torch_function(args[:1]):  # no mode is open, or they are disabled
        return False
    modes = torch_private.function_modes()
    if not modes or not isinstance(modes[-1], Interceptor):
        return False
    with torch_private.disable_torch_function():
        return modes[-1].intercepts(func, args)
