"""The public promise that a step is pure, so that it need not be traced at every call."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from revstep.api.loop import run_call
from revstep.api.promises import Promised
from revstep.api.settings import Settings
from revstep.compiler.executor.express import Request
from revstep.core import tracing
from revstep.core.backends import untraced
from revstep.core.specs import Leaves
from revstep.runtime.call import Call, Promise, is_inside_step
from revstep.runtime.kept import ALL

_Step = TypeVar("_Step", bound=Callable[..., Any])

_DEFAULTS = Settings(tape=None, backend="auto", progress=False, strong_zero=False)

# Annotations are left out, as a loop looks at all that its step can reach.
_COPIED_ATTRIBUTES = ("__module__", "__name__", "__qualname__", "__doc__")


def compile(step: _Step) -> _Step:
    """Promise that `step` is pure, so that it is traced once for each set of shapes and dtypes.

    `loop`, `scan` and `explain` take the result in the place of `step`. Called directly, with the
    state first, it takes one fused, differentiable step.

    Python values that the step captures are fixed when it is traced, as with `jax.jit`. Its
    arguments, and the tensors and parameters that it captures, are read at every call.

    Args:
        step: A function, method, closure, partial or module. For a module the result is a module,
            which holds that one as `module`.
    """
    if isinstance(step, type) or not callable(step):
        raise TypeError(f"step must be a function or a module, got {step!r:.60}")
    if isinstance(step, Promised):
        return step
    if isinstance(step, torch.nn.Module):
        return cast(_Step, CompiledModule(step))
    return cast(_Step, CompiledFunction(step))


class CompiledFunction(functools.partial[Any], Promised):
    """What `compile` makes of a function.

    It is a partial so that whatever looks through a step's variables sees the function.
    """

    def __new__(cls, step: Callable[..., Any], unbound: object = None) -> "CompiledFunction":
        """`unbound` is the decorated method that `step` was bound from, if it was."""
        self = super().__new__(cls, step)
        vars(self)["_unbound"] = unbound
        functools.update_wrapper(self, step, _COPIED_ATTRIBUTES, updated=())
        return self

    def unwrapped(self) -> tuple[Callable[..., Any], Promise]:
        """All the bound forms of a method keep their traces with the method."""
        step, unbound = vars(self)["__wrapped__"], vars(self)["_unbound"]
        return step, Promise(self) if unbound is None else Promise(unbound, step.__self__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Take one step."""
        return _one_step(self, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "CompiledFunction":
        """Bind it as the step would be bound."""
        step = vars(self)["__wrapped__"]
        if instance is None or not isinstance(step, types.FunctionType):
            return self
        return CompiledFunction(types.MethodType(step, instance), self)

    def __reduce__(self) -> Any:
        """A decorated function or method goes by its name. No trace is kept."""
        step = vars(self)["__wrapped__"]
        if vars(self)["_unbound"] is not None:
            return getattr, (step.__self__, step.__name__)
        name = getattr(step, "__qualname__", "")
        found: object = sys.modules.get(getattr(step, "__module__", ""))
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (compile, (step,))

    def __repr__(self) -> str:
        """As it was made."""
        return f"revstep.compile({vars(self)['__wrapped__']!r})"


class CompiledModule(torch.nn.Module, Promised):
    """What `compile` makes of a module."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module
        self.training = module.training

    def unwrapped(self) -> tuple[Callable[..., Any], Promise]:
        """The module that it holds."""
        return self.module, Promise(self)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Take one step."""
        return _one_step(self, args, kwargs)


class _OneStep(Call):
    """A step with any result, as the step of a `scan`. Its last arguments go by the `keywords`.

    A result of the form that `loop` or `scan` wants shares their kernels. Any other is all of y.
    """

    def __init__(
        self, step: Callable[..., Any], promise: Promise, keywords: tuple[str, ...]
    ) -> None:
        super().__init__(step, scanning=True, kept=ALL, promise=promise)
        self._keywords = keywords

    def result(self, outputs: Leaves) -> Any:
        """What the step itself would return."""
        count = len(self.state.specs)
        state, y = super().result(outputs[:count] + tuple(stack[0] for stack in outputs[count:]))
        if y is None:
            return state
        return (state, y["y"]) if "y" in y else y["result"]

    def _invoke(self, state: Any, *rest: object) -> Any:
        _, *args = rest
        count = len(args) - len(self._keywords)
        keywords = dict(zip(self._keywords, args[count:], strict=True))
        result = self.step(state, *args[:count], **keywords)
        if self._is_state(result):
            return result, None
        if type(result) is tuple and len(result) == 2 and self._is_state(result[0]):
            return result[0], {"y": result[1]}
        return state, {"result": result}

    def _is_state(self, value: object) -> bool:
        try:
            self.state.flatten(value)
        except ValueError:
            return False
        return True


def _one_step(compiled: Promised, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Inside another step, or under a tracer, the step's calls simply join the caller's."""
    step, promise = compiled.unwrapped()
    if not args or tracing.is_tracing() or is_inside_step():
        return step(*args, **kwargs)
    keywords = tuple(kwargs)
    promise = promise._replace(variant=keywords)
    return untraced(_run)(step, promise, keywords, *args, *kwargs.values())


def _run(
    step: Callable[..., Any],
    promise: Promise,
    keywords: tuple[str, ...],
    state: object,
    *args: object,
) -> Any:
    request = None
    if _DEFAULTS.are_defaults():  # not in anomaly mode
        request = Request.of(promise, state, None, _DEFAULTS.backend, (1, ALL))
    if request is not None and (found := request.run(step, promise.instance, args)):
        return found[0]
    call = _OneStep(step, promise, keywords)
    return run_call(call, call.bind(state, None, args, 1), _DEFAULTS, request)
