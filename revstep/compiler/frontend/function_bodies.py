"""Gives each custom Function in a step's trace a trace of its own, or the reason why it has none.

This happens at every call of the loop, as the tracing of the step does, since a backward may read
an attribute that has changed. A body becomes part of its instruction, and so of the cache's key.
Its parameters, scalars and objects are numbered on from the step's.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revstep.compiler.frontend import primitives
from revstep.compiler.frontend.body_tracer import Application, TracedBody, trace_body
from revstep.compiler.frontend.instructions import Argument, FunctionBody, Input, Instruction, Trace
from revstep.core import cache, checks, functorch, torch_private
from revstep.core.errors import Unsupported
from revstep.core.specs import Spec
from revstep.eager.python_state import writers
from revstep.eager.python_state.snapshot import Snapshot
from revstep.runtime import rng

_CHANGES_STATE = "its backward may change Python state"

# The Functions that were seen to, which must not happen a second time.
_impure = cache.weak_table()


class Inputs(NamedTuple):
    """The values of a trace's inputs, by kind and then by number."""

    param: list[Tensor]
    scalar: list[float]
    object: list[Any]


def with_bodies(trace: Trace, inputs: Inputs) -> Trace:
    """`trace` with a `body` for each `apply_function`. Their inputs are added to `inputs`."""
    code = list(trace.instructions)
    bodies: dict[Hashable, FunctionBody | str] = {}
    for number, instruction in enumerate(code):
        if instruction.func is not primitives.apply_function:
            continue
        values = instruction.arguments(lambda n: _value(code[n], inputs))[0]
        function, *args = values
        key = (*map(_identity, instruction.args, values), instruction.kwargs)
        if key not in bodies:
            try:
                traced = _trace(trace, number, Application(function, args))
                bodies[key] = _joined(traced, trace, inputs)
            except Unsupported as refusal:
                bodies[key] = str(refusal)
        code[number] = instruction._replace(body=bodies[key])
    return trace._replace(instructions=tuple(code))


def _value(operand: Instruction, inputs: Inputs) -> object:
    """What a Function is traced on. It may read the values of a constant."""
    source = operand.input
    if source is None or source.kind in ("state", "x"):
        return operand.spec
    value = getattr(inputs, source.kind)[source.number]
    if source.kind == "param" and (value.requires_grad or torch_private.is_wrapped(value)):
        return operand.spec
    return value


def _identity(argument: Argument, value: object) -> Hashable:
    """Applications whose arguments agree in this have one body."""
    if not isinstance(argument, int):
        return argument
    return value if type(value) is Spec else id(value)


def _trace(trace: Trace, number: int, application: Application) -> TracedBody:
    instruction = trace.instructions[number]
    operands = [arg for arg in application.args if type(arg) is Spec]
    if instruction.kwargs:
        raise Unsupported("it is given keyword arguments", "pass them by position")
    if torch.is_autocast_enabled(trace.device.type):
        raise Unsupported("autocast is on for its forward, and may not be for its backward")
    if not any(spec.dtype in checks.FLOATS for spec in operands):
        raise Unsupported("none of its operands that vary is float32 or float64")
    _check_specs(operands)
    traced = _trace_unnoticed(application, trace.device)
    _check_specs([*traced.specs, *map(Spec.of, traced.builder.params)])
    if traced.specs != _result_specs(trace, number):
        raise Unsupported("the shapes or dtypes of its results depend on values")
    return traced


def _trace_unnoticed(application: Application, device: torch.device) -> TracedBody:
    """The plain loop calls no backward at this point, so the call must have no side effects."""
    function = application.function
    snapshot = Snapshot([function, *(arg for arg in application.args if type(arg) is not Spec)])
    if not snapshot.is_whole():
        raise Unsupported(f"it uses {snapshot.opaque or 'an object'}, which cannot be inspected")
    known_pure = (function.forward, function.setup_context)
    if function in _impure or writers.may_write(snapshot.reached.values(), known_pure):
        raise Unsupported(_CHANGES_STATE)
    generators = rng.Generators([device])
    before = generators.get_states()
    try:
        with functorch.outside_transforms(), torch.inference_mode(False), torch.no_grad():
            traced = trace_body(application, snapshot)
    finally:
        if drew := generators.drew_since(before):
            generators.set_states(before)
        if snapshot.change(caches=False) is not None:
            _impure[function] = True
    if function in _impure:
        raise Unsupported(_CHANGES_STATE)
    if drew:
        raise Unsupported("it draws random numbers")
    return traced


def _check_specs(specs: list[Spec]) -> None:
    if any(spec.dtype.is_complex or 0 in spec.shape for spec in specs):
        raise Unsupported("it takes, captures or gives a tensor that is complex or empty")


def _result_specs(trace: Trace, number: int) -> list[Spec | None]:
    """As the Function gave them in the step. If they are several, their items follow the call."""
    call, *following = trace.instructions[number:]
    if call.spec is not None:
        return [call.spec]
    return [i.spec for i in following if i.func is primitives.item and i.args[0] == number]


def _joined(traced: TracedBody, step: Trace, inputs: Inputs) -> FunctionBody:
    """A body as part of a step, whose `inputs` get the body's."""
    body, builder, _ = traced
    code = []
    for instruction in body.trace.instructions:
        source = instruction.input
        if source is not None and source.kind in Inputs._fields:
            renumbered = Input(source.kind, len(getattr(inputs, source.kind)) + source.number)
            code.append(instruction._replace(func=renumbered))
        else:
            code.append(instruction)
    with functorch.outside_transforms():
        inputs.param.extend(param.detach() for param in builder.params)
    inputs.scalar.extend(builder.scalar_values())
    inputs.object.extend(builder.objects)
    trace = body.trace._replace(instructions=tuple(code), dtype=step.dtype, device=step.device)
    return body._replace(trace=trace)
