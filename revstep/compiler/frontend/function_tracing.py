"""Traces the forward and the backward of one custom Function, with no side effects."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from revstep.compiler.frontend.body_tracer import (
    BodyTracer,
    StandIn,
    TracedBody,
    with_stand_ins,
    zeros,
)
from revstep.core import cache, torch_private
from revstep.core.errors import Unsupported
from revstep.core.specs import Leaves, Spec
from revstep.eager.observer import CallObserver
from revstep.eager.python_state import writers
from revstep.eager.python_state.snapshot import Snapshot

_CHANGES_STATE = "its backward may change Python state"

# The Functions that were seen to, which must not happen a second time.
_impure = cache.weak_table()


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


def trace_function(function: Any, args: list[object]) -> TracedBody:
    """A Function's body, for arguments among which are `StandIn`s. Or else it raises Unsupported.

    The plain loop calls no backward at this point, so nothing may show that this one does.
    """
    snapshot = Snapshot([function, *(arg for arg in args if type(arg) is not StandIn)])
    if not snapshot.is_whole():
        raise Unsupported(f"it uses {snapshot.opaque or 'an object'}, which cannot be inspected")
    known_pure = (function.forward, function.setup_context)
    if function in _impure or writers.may_write(snapshot.reached.values(), known_pure):
        raise Unsupported(_CHANGES_STATE)
    try:
        traced = _trace(function, args, snapshot)
    finally:
        if snapshot.change(caches=False) is not None:
            _impure[function] = True
    if function in _impure:
        raise Unsupported(_CHANGES_STATE)
    return traced


def _trace(function: Any, given: list[object], snapshot: Snapshot) -> TracedBody:
    args, stand_ins = with_stand_ins(given, need_grad=True)
    tracer = BodyTracer(stand_ins, snapshot)
    context = _Context(args)
    with tracer.running():
        outputs = _forward(function, context, args)
        was_asked = context.was_asked_for_needs or tracer.was_asked_for_needs
        seeds, differentiable = _seeds(context, outputs)
        with torch_private.disable_torch_function():
            tracer.note_results(outputs)
            cotangents = tracer.begin_backward(differentiable)
        gradients = _backward(function, context, args, seeds)
    if was_asked:
        _check_needs_do_not_matter(function, given)
    for place, seen in enumerate(tracer.captured_versions):
        if place not in tracer.from_numpy and id(seen.tensor()) not in snapshot.reached:
            raise Unsupported("it uses a tensor made outside PyTorch's own calls")
    numbers = {i: tracer.builder.tensor(gradient) for i, gradient in gradients.items()}
    traced = tracer.body()
    body = traced.body._replace(
        cotangents=tuple(map(cotangents.get, range(len(outputs)))),
        gradients=tuple(numbers.get(i) for i, arg in enumerate(given) if type(arg) is StandIn),
    )
    return traced._replace(body=body)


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
        seed = zeros(Spec.of(output))
        is_marked = any(output is marked for marked in context.non_differentiable)
        if output.is_floating_point() and not is_marked:
            cotangents[i] = seed
        seeds.append(seed if i in cotangents or context.materialize_grads else None)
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


def _check_needs_do_not_matter(function: Any, given: list[object]) -> None:
    """One trace serves every step, though what needs a gradient may differ from step to step."""
    digests = []
    for need_grad in (False, True):
        args, stand_ins = with_stand_ins(given, need_grad=need_grad)
        context = _Context(args)
        observer = CallObserver(tuple(stand_ins.values()))
        try:
            with observer:
                outputs = _forward(function, context, args)
        except Exception as error:
            raise Unsupported(f"with no gradient, it raised {type(error).__name__}") from None
        digests.append(observer.digest(outputs))
    if digests[0] != digests[1]:
        raise Unsupported("its results depend on which of its arguments need a gradient")
