"""The public solves: of a linear system, and of a fixed point."""

import inspect
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from revstep.api import inner, promises, sharded
from revstep.api.vector_form import Form
from revstep.compiler.executor.solves import calls, methods
from revstep.compiler.executor.solves.failures import ConvergenceError, Iterate
from revstep.compiler.executor.solves.solver import Options
from revstep.compiler.frontend.inner_calls import Closure
from revstep.core import backends, checks, tracing
from revstep.core.backends import Backend, untraced
from revstep.core.specs import Leaves, Spec
from revstep.runtime import shape_inference

_Vector = TypeVar("_Vector")

_METHODS = {"cg": methods.CG, "bicgstab": methods.BICGSTAB}

_DEFAULT_RTOL = {torch.float32: 1e-5, torch.float64: 1e-10}
_DEFAULT_MAX_STEPS = 10_000


def solve(
    operator: Callable[..., _Vector],
    b: _Vector,
    *args: Any,
    x0: _Vector | None = None,
    method: Literal["cg", "bicgstab"] = "cg",
    preconditioner: Callable[..., _Vector] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_steps: int | None = None,
    backend: Backend = "auto",
) -> _Vector:
    """The x for which `operator(x, *args)` is `b`, by a Krylov method.

    `b`, `args` and all that the operator captures get gradients, from one more solve with its
    transpose. No iterate is kept.

    Args:
        operator: A function, closure, partial or module that is linear in x.
        b: A tensor, or nested tuples, lists, dicts and dataclasses of tensors. It is one system;
            use `torch.vmap` for a batch.
        args: Passed to the operator. They may nest, and hold plain Python values.
        x0: A first guess, of the form of `b`. It gets no gradient.
        method: "cg" for a symmetric operator that is definite, or "bicgstab" for any other.
        preconditioner: `preconditioner(r)` is roughly the x for the right-hand side r. If it needs
            more arguments than r, it is given `args` too.
        rtol: Stop once ‖b − operator(x)‖ ≤ max(rtol·‖b‖, atol). By default it is 1e-5 in float32
            and 1e-10 in float64.
        atol: By default 0.
        max_steps: The most iterations, by default 10,000.
        backend: "triton", "c" or "torch" runs that back end or raises. "auto" warns once if it
            must use PyTorch.

    Raises:
        RuntimeError: If this solve or a derivative's does not converge. It names the step and the
            residual, and has them as its `steps` and `residual`.
    """
    if not isinstance(method, str) or method not in _METHODS:
        raise ValueError(f"method must be one of {tuple(_METHODS)}, got {method!r:.60}")
    settings = _Settings(_METHODS[method], rtol, atol, max_steps, backend)
    x: _Vector = untraced(_solve)(operator, b, args, x0, preconditioner, settings)
    return x


def fixed_point(
    f: Callable[..., _Vector],
    x0: _Vector,
    *args: Any,
    rtol: float | None = None,
    atol: float | None = None,
    max_steps: int | None = None,
    backend: Backend = "auto",
) -> _Vector:
    """The x that `f(x, *args)` leaves as it is, by applying `f` again and again from `x0`.

    `args` and all that `f` captures get gradients, from one more such iteration with the transpose
    of its Jacobian. No iterate is kept.

    Args:
        f: A function, closure, partial or module that is a contraction.
        x0: A tensor, or nested tensors as for `solve`. It gets no gradient.
        args: Passed to `f`. They may nest, and hold plain Python values.
        rtol: Stop once a step changes x by at most max(rtol·‖x‖, atol). By default it is 1e-5 in
            float32 and 1e-10 in float64.
        atol: By default 0.
        max_steps: The most iterations, by default 10,000.
        backend: As for `solve`.

    Raises:
        RuntimeError: If it does not converge, as for `solve`.
    """
    settings = _Settings(methods.FIXED_POINT, rtol, atol, max_steps, backend)
    x: _Vector = untraced(_fixed_point)(f, x0, args, settings)
    return x


class _Settings(NamedTuple):
    """The options, as the user gave them."""

    method: methods.Method
    rtol: float | None
    atol: float | None
    max_steps: int | None
    backend: Backend

    def checked(self, dtype: torch.dtype) -> Options:
        backends.check_name(self.backend)
        default_rtol = _DEFAULT_RTOL[dtype]
        rtol = _tolerance("rtol", self.rtol, default_rtol)
        max_steps = _DEFAULT_MAX_STEPS if self.max_steps is None else self.max_steps
        return Options(
            method=self.method,
            rtol=rtol,
            atol=_tolerance("atol", self.atol, 0.0),
            derived_rtol=max(rtol or default_rtol, torch.finfo(dtype).eps),
            max_steps=checks.integer("max_steps", max_steps, least=1),
            backend=self.backend,
        )


def _tolerance(name: str, value: float | None, default: float) -> float:
    if value is None:
        return default
    number = checks.real_number(name, value)
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, got {number}")
    return number


def _check_callable(name: str, function: object) -> None:
    if not callable(function):
        cure = "a function of x"
        if isinstance(function, Tensor):
            cure = "a function of x, such as `lambda x: matrix @ x`"
        raise TypeError(f"{name} must be callable, got {type(function).__name__}; pass {cure}")


def _solve(
    operator: Callable[..., Any],
    b: object,
    args: tuple[object, ...],
    x0: object,
    preconditioner: Callable[..., Any] | None,
    settings: _Settings,
) -> Any:
    _check_callable("operator", operator)
    if sharded.is_sharded((b, x0)):

        def solve_for(b: object, x0: object = None) -> Any:
            return _solve(operator, b, args, x0, preconditioner, settings)

        return sharded.run_solve(solve_for, (b,) if x0 is None else (b, x0), settings.backend)
    form = Form.of("b", b)
    options = settings.checked(form.dtype)
    functions = [form.closure("operator", operator, args)]
    if preconditioner is not None:
        _check_callable("preconditioner", preconditioner)
        own_args = args if _needs_arguments(preconditioner) else ()
        functions.append(form.closure("preconditioner", preconditioner, own_args))
    guess = () if x0 is None else form.flatten("x0", x0)
    return _run(solve, form, functions, form.flatten("b", b) + guess, options)


def _fixed_point(
    f: Callable[..., Any], x0: object, args: tuple[object, ...], settings: _Settings
) -> Any:
    _check_callable("f", f)
    if sharded.is_sharded(x0):
        return sharded.run_solve(
            lambda x0: _fixed_point(f, x0, args, settings), (x0,), settings.backend
        )
    form = Form.of("x0", x0)
    options = settings.checked(form.dtype)
    functions = [form.closure("f", f, args)]
    return _run(fixed_point, form, functions, form.flatten("x0", x0), options)


def _needs_arguments(function: Callable[..., Any]) -> bool:
    """Whether a function cannot be called with a vector alone."""
    function, _ = promises.unwrap(function)
    if isinstance(function, torch.nn.Module):
        function, _ = promises.unwrap(function.forward)
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return True
    except ValueError:  # it is written in C, and has no signature
        return False
    return False


def _run(
    public: Callable[..., Any],
    form: Form,
    functions: list[Closure],
    operands: Leaves,
    options: Options,
) -> Any:
    """The operands are the leaves of b and then of any x0, or of a fixed point's x0."""
    example = operands[: len(form.specs)]
    if shape_inference.is_running():
        return form.unflatten(tuple(map(torch.zeros_like, example)))
    if tracing.is_recording():
        raise NotImplementedError(
            f"a tracer such as make_fx, export or linearize cannot record {public.__name__}, whose "
            "steps depend on values; decorate the function that calls it with revstep.custom_op"
        )
    try:
        x = inner.call(
            public,
            calls.run,
            functions=functions,
            examples=[example] * len(functions),
            operands=operands,
            like=example,
            options=calls.Problem(options, tuple(map(Spec.of, example))),
            pull_back=calls.PULL_BACK,
        )
    except ConvergenceError as error:
        if isinstance(error.solution, Iterate):
            error.solution = form.unflatten(error.solution)
        raise
    return form.unflatten(x)
