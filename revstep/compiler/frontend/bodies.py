"""Gives each custom Function and script in a trace its own trace, or the reason why it has none.

This happens at every call of the loop, as the tracing of the step does, since a backward may read
an attribute that has changed. A body becomes part of its instruction, and so of the cache's key.
Its parameters, scalars and objects are numbered on from the step's.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revstep.compiler.frontend import inner_calls, primitives
from revstep.compiler.frontend.body_tracer import StandIn, TracedBody, trace_script
from revstep.compiler.frontend.function_tracing import trace_function
from revstep.compiler.frontend.instructions import Body, Input, Instruction, Trace
from revstep.core import checks, functorch
from revstep.core.errors import Unsupported
from revstep.core.specs import Spec
from revstep.eager.substitution import carries_derivative
from revstep.runtime import rng


class Inputs(NamedTuple):
    """The values of a trace's inputs, by kind and then by number."""

    param: list[Tensor]
    scalar: list[float]
    object: list[Any]


def with_bodies(trace: Trace, inputs: Inputs) -> Trace:
    """`trace` with a `body` for each Function and script. Their inputs are added to `inputs`."""
    code = list(trace.instructions)
    bodies: dict[Hashable, Body | str] = {}
    for number, call in enumerate(code):
        if inner_calls.is_loop(call):
            linked = inner_calls.linked_bodies(trace, call)
            code[number] = call._replace(linked=tuple(with_bodies(own, inputs) for own in linked))
        if call.func not in (primitives.apply_function, primitives.call_script):
            continue
        values = [_value(place, code[n], inputs) for place, n in enumerate(call.operands())]
        key = _identity(call, values)
        if key not in bodies:
            try:
                bodies[key] = _joined(_trace(trace, number, values), trace, inputs)
            except Unsupported as refusal:
                bodies[key] = str(refusal)
        code[number] = call._replace(body=bodies[key])
    return trace._replace(instructions=tuple(code))


def _value(place: int, operand: Instruction, inputs: Inputs) -> object:
    """What a body is traced on. It may read the values of a constant."""
    source = operand.input
    if source is not None and source.kind in Inputs._fields:
        value = getattr(inputs, source.kind)[source.number]
        if source.kind != "param" or not carries_derivative(value):
            return value
    assert operand.spec is not None
    return StandIn(place, operand.spec)


def _identity(call: Instruction, values: list[object]) -> Hashable:
    """Calls that agree in this have one body."""
    forms = (None if isinstance(argument, int) else argument for argument in call.args)
    return (*forms, call.kwargs, *(v if type(v) is StandIn else id(v) for v in values))


def _trace(trace: Trace, number: int, values: list[object]) -> TracedBody:
    operands = [value.spec for value in values if type(value) is StandIn]
    if torch.is_autocast_enabled(trace.device.type):
        raise Unsupported("autocast is on")
    if not any(spec.dtype in checks.FLOATS for spec in operands):
        raise Unsupported("none of its operands that vary is float32 or float64")
    _check_specs(operands)
    generators = rng.Generators([trace.device])
    before = generators.get_states()
    try:
        with functorch.outside_transforms(), torch.inference_mode(False), torch.no_grad():
            traced = _trace_callee(trace.instructions[number], values)
    finally:
        if drew := generators.drew_since(before):
            generators.set_states(before)
    if drew:
        raise Unsupported("it draws random numbers")
    _check_specs([*traced.specs, *map(Spec.of, traced.builder.params)])
    if traced.specs != _result_specs(trace, number):
        raise Unsupported("the shapes or dtypes of its results depend on values")
    return traced


def _trace_callee(call: Instruction, values: list[object]) -> TracedBody:
    remaining = iter(values)
    (callee, *args), kwargs = call.arguments(lambda _: next(remaining))
    if call.func is primitives.call_script:
        return trace_script(callee, args, kwargs)
    if kwargs:
        raise Unsupported("it is given keyword arguments", "pass them by position")
    return trace_function(callee, args)


def _check_specs(specs: list[Spec]) -> None:
    if any(spec.dtype.is_complex or 0 in spec.shape for spec in specs):
        raise Unsupported("it takes, captures or gives a tensor that is complex or empty")


def _result_specs(trace: Trace, number: int) -> list[Spec | None]:
    """As the call gave them in the step. If they are several, their items follow the call."""
    call, *following = trace.instructions[number:]
    if call.spec is not None:
        return [call.spec]
    return [i.spec for i in following if i.func is primitives.item and i.args[0] == number]


def _joined(traced: TracedBody, step: Trace, inputs: Inputs) -> Body:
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
