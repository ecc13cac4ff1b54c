"""Traces the forward and the backward of one custom Function, on stand-ins for its operands."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from revstep.compiler.frontend import draws, hoisting, interception, primitives
from revstep.compiler.frontend.calls import TorchCall
from revstep.compiler.frontend.instruction_list import TraceMismatch
from revstep.compiler.frontend.instructions import FunctionBody
from revstep.compiler.frontend.trace_builder import TraceBuilder
from revstep.compiler.frontend.tracer import Tracer
from revstep.core import torch_private
from revstep.core.errors import Unsupported
from revstep.core.specs import Leaves, Spec
from revstep.eager.observer import CallObserver, uncompiled
from revstep.eager.python_state.snapshot import Snapshot

# In a backward, their bounds decide whether a cotangent of zero stays zero.
_CLAMPS = frozenset({"clamp", "clamp_min", "clamp_max", "clip", "hardtanh"})


class Application(NamedTuple):
    """A Function and its arguments. One that varies or may need a gradient is only a `Spec`."""

    function: Any
    args: list[object]


class TracedBody(NamedTuple):
    """A Function's trace, the builder that has its inputs, and its results' specs."""

    body: FunctionBody
    builder: TraceBuilder
    specs: list[Spec]


class _Context(FunctionCtx):
    """What a Function is given as `ctx`. Every stand-in of floats needs a gradient, or none."""

    def __init__(self, args: Sequence[object]) -> None:
        self.to_save = ()
        self.non_differentiable = ()
        self.materialize_grads = True
        self.was_asked_for_needs = False
        self._needs = tuple(isinstance(arg, Tensor) and arg.requires_grad for arg in args)

    @property
    def needs_input_grad(self) -> tuple[bool, ...]:
        self.was_asked_for_needs = True
        return self._needs

    @property
    def saved_tensors(self) -> Leaves:
        return tuple(self.to_save)


class _BodyTracer(Tracer):
    """A tracer whose `state` is the stand-ins. It must leave no mark, so a refusal ends the call.

    Attributes:
        was_asked_for_needs: Whether the Function has read a `requires_grad`.
    """

    def __init__(self, stand_ins: Leaves, snapshot: Snapshot) -> None:
        super().__init__(stand_ins, (), snapshot, strong_zero=False)
        self.was_asked_for_needs = False
        self._results_are_real = False
        for number, stand_in in enumerate(stand_ins):
            self._aliases.bind(stand_in, number, writable=False)

    def intercepts(self, func: Callable[..., Any], args: tuple[Any, ...]) -> bool:
        """Only scripts. Of a Function inside a Function, nothing but the forward runs."""
        return func is primitives.call_script

    def begin_backward(self, cotangents: dict[int, Tensor]) -> dict[int, int]:
        """Add the cotangents as inputs, and return their numbers under the same keys."""
        self.builder.fixed_calls |= _CLAMPS | {f"{name}_" for name in _CLAMPS}
        self._add_inputs("x", tuple(cotangents.values()), range(len(cotangents)))
        return {key: self.builder.tensor(cotangent) for key, cotangent in cotangents.items()}

    def _handle(self, call: TorchCall) -> Any:
        if call.name == "requires_grad":
            self.was_asked_for_needs = True
            return call.run()
        if draws.is_draw(call):
            self._refuse(Unsupported("it draws random numbers"))
        return super()._handle(call)

    def _hoist(self, call: TorchCall) -> Any:
        target = call.kwargs.get("out", call.args[0] if call.args else None)
        is_own = isinstance(target, Tensor) and self._aliases.is_fresh(target)
        may_write = call.in_place or call.name in hoisting.EXPORTS
        if (may_write and not is_own) or call.name == "backward":
            raise Unsupported(f"its `{call.name}` may change a tensor outside")
        return super()._hoist(call)

    def _check_context(self) -> None:
        if torch.is_grad_enabled() or torch.is_autocast_enabled(self._device_type):
            raise self.builder.unsupported("under autocast or enable_grad")


def trace_body(application: Application, snapshot: Snapshot) -> TracedBody:
    """Raises Unsupported if there is no trace. `snapshot` is of all that the Function reaches."""
    args = _with_stand_ins(application.args, need_grad=True)
    positions = [i for i, arg in enumerate(application.args) if type(arg) is Spec]
    tracer = _BodyTracer(tuple(args[i] for i in positions), snapshot)
    context = _Context(args)
    try:
        with uncompiled, interception.wrappers, tracer:
            outputs = _forward(application.function, context, args)
            asked = context.was_asked_for_needs or tracer.was_asked_for_needs
            seeds, differentiable = _seeds(context, outputs)
            with torch_private.disable_torch_function():
                results = tuple(map(tracer.builder.tensor, outputs))
                cotangents = tracer.begin_backward(differentiable)
            gradients = _backward(application.function, context, args, seeds)
        if asked:
            _check_needs_do_not_matter(application)
    except Unsupported:
        raise
    except (TraceMismatch, Exception) as error:
        tracer.raise_failure()
        raise Unsupported(f"tracing it raised {type(error).__name__}: {error!s:.80}") from None
    finally:
        for generator, state in tracer.generators.items():
            generator.set_state(state)

    trace = tracer.finish(tuple(gradients.values()))
    _check_repeatable(tracer, snapshot)
    numbers = dict(zip(gradients, trace.results, strict=True))
    body = FunctionBody(
        trace._replace(results=results),
        operands=tuple(positions),
        cotangents=tuple(map(cotangents.get, range(len(outputs)))),
        gradients=tuple(map(numbers.get, positions)),
    )
    return TracedBody(body, tracer.builder, list(map(Spec.of, outputs)))


def _with_stand_ins(args: Sequence[object], *, need_grad: bool) -> list[Any]:
    def stand_in(spec: Spec) -> Tensor:
        return _zeros(spec).requires_grad_(need_grad and spec.dtype.is_floating_point)

    return [stand_in(arg) if type(arg) is Spec else arg for arg in args]


def _zeros(spec: Spec) -> Tensor:
    return torch.zeros(spec.shape, dtype=spec.dtype, device=spec.device)


def _forward(function: Any, context: _Context, args: list[Any]) -> Leaves:
    if function.setup_context is torch.autograd.Function.setup_context:
        result = function.forward(context, *args)
    else:
        result = function.forward(*args)
        function.setup_context(context, tuple(args), result)
    outputs = result if isinstance(result, tuple) else (result,)
    if not all(isinstance(output, Tensor) for output in outputs):
        raise Unsupported("it returns something that is no tensor")
    if len(set(map(id, outputs))) < len(outputs):
        raise Unsupported("it returns one tensor twice")
    return outputs


def _seeds(context: _Context, outputs: Leaves) -> tuple[list[Tensor | None], dict[int, Tensor]]:
    """What the backward is given for each output, and by position, those that are cotangents."""
    seeds: list[Tensor | None] = []
    cotangents = {}
    for i, output in enumerate(outputs):
        zeros = _zeros(Spec.of(output))
        is_marked = any(output is marked for marked in context.non_differentiable)
        if output.is_floating_point() and not is_marked:
            cotangents[i] = zeros
        seeds.append(zeros if i in cotangents or context.materialize_grads else None)
    if len(cotangents) > 1 and not context.materialize_grads:
        raise Unsupported("its backward can tell which of its results are unused")
    return seeds, cotangents


def _backward(
    function: Any, context: _Context, args: list[Any], seeds: list[Tensor | None]
) -> dict[int, Tensor]:
    """By position, the gradient of each argument that needs one and is given one."""
    if getattr(function, "boxed_grads_call", False):
        raise Unsupported("its backward takes a list")
    has_vjp = function.vjp is not torch.autograd.Function.vjp
    result = (function.vjp if has_vjp else function.backward)(context, *seeds)
    given = result if isinstance(result, tuple) else (result,)
    if len(given) < len(args) or any(extra is not None for extra in given[len(args) :]):
        raise Unsupported("its backward does not give one gradient for each argument")
    gradients = {}
    for i, (arg, gradient) in enumerate(zip(args, given, strict=False)):
        if gradient is not None and not isinstance(arg, Tensor):
            raise Unsupported("its backward gives a gradient to something that is no tensor")
        if gradient is not None and arg.requires_grad:
            gradients[i] = _conformed(gradient, arg)
    return gradients


def _conformed(gradient: Tensor, source: Tensor) -> Tensor:
    """A gradient in its source's shape and dtype, as autograd would make it."""
    if gradient.shape != source.shape:
        new_axes = gradient.ndim - source.ndim
        lengths = (1,) * new_axes + tuple(source.shape)
        pairs = list(zip(lengths, gradient.shape, strict=False))
        if new_axes < 0 or any(length not in (1, found) for length, found in pairs):
            raise Unsupported("its backward gives a gradient of the wrong shape")
        axes = [axis for axis, length in enumerate(lengths) if length == 1]
        gradient = gradient.sum(axes).reshape(source.shape)
    return gradient if gradient.dtype == source.dtype else gradient.to(source.dtype)


def _check_needs_do_not_matter(application: Application) -> None:
    """One trace serves every step, though what needs a gradient may differ from step to step."""
    digests = []
    for need_grad in (False, True):
        args = _with_stand_ins(application.args, need_grad=need_grad)
        context = _Context(args)
        observer = CallObserver(tuple(arg for arg in args if isinstance(arg, Tensor)))
        with observer:
            outputs = _forward(application.function, context, args)
        digests.append(observer.digest(outputs))
    if digests[0] != digests[1]:
        raise Unsupported("its results depend on which of its arguments need a gradient")


def _check_repeatable(tracer: _BodyTracer, snapshot: Snapshot) -> None:
    """Refuse a trace that holds only for these stand-ins."""
    if tracer.generators:
        raise Unsupported("it draws random numbers")
    if tracer.layout_query is not None or tracer.builder.aliases.layout_dependence is not None:
        raise Unsupported("what it does depends on how its operands lie in memory")
    for place, seen in enumerate(tracer.captured_versions):
        if place not in tracer.from_numpy and id(seen.tensor()) not in snapshot.reached:
            raise Unsupported("it uses a tensor made outside PyTorch's own calls")
    if any(map(torch_private.is_wrapped, tracer.parameters())):
        raise Unsupported("it uses an outside tensor that a transform has wrapped")
