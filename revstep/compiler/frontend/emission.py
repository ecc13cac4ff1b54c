"""Adds the instructions of a call that varies to the trace, and binds its results to them."""

from torch import Tensor

from revstep.compiler.frontend import indexing, primitives
from revstep.compiler.frontend.call_checks import checked_results
from revstep.compiler.frontend.calls import TorchCall
from revstep.compiler.frontend.instructions import Argument, Constant, Instruction, Keywords
from revstep.compiler.frontend.rules import decomposed
from revstep.compiler.frontend.trace_builder import TraceBuilder
from revstep.core.specs import Spec


def record_pointwise(builder: TraceBuilder, call: TorchCall) -> None:
    """Record a pointwise call that has run."""
    results = checked_results(builder, call)
    emit(builder, call, results, builder.arguments(call, pointwise=True), may_alias=False)


def record_slicing(builder: TraceBuilder, call: TorchCall) -> None:
    """Record a call such as `u[1:]`. A stencil is mostly these, and they need few checks."""
    results = [call.result]
    if not builder.aliases.note_views(call.name, call.tensors, results):
        emit(builder, call, results, builder.arguments(call, pointwise=False))


def record_script(builder: TraceBuilder, call: TorchCall) -> None:
    """Record a call of a TorchScript function that has run."""
    builder.has_bodies = True
    script, *given = call.args
    args = (Constant.of(script), *map(builder.argument, given))
    kwargs = tuple((name, builder.argument(value)) for name, value in call.kwargs.items())
    emit(builder, call, checked_results(builder, call), (args, kwargs))


def record_general(builder: TraceBuilder, call: TorchCall) -> None:
    """Record any other call that has run: it may index, view or write its operands."""
    if call.name == "broadcast_tensors":
        _record_broadcasts(builder, call)
    elif not indexing.record(builder, call):
        results = checked_results(builder, call)
        if call.in_place or not builder.aliases.note_views(call.name, call.tensors, results):
            emit(builder, call, results, builder.arguments(call, pointwise=False))
    if call.aliases_by_layout():
        builder.aliases.note_aliasing_by_layout(call.tensors[0], call.result)


def emit(
    builder: TraceBuilder,
    call: TorchCall,
    results: list[Tensor],
    arguments: tuple[tuple[Argument, ...], Keywords],
    *,
    may_alias: bool = True,
) -> None:
    """Add the instruction for a call that has run, and bind its results."""
    args, kwargs = arguments
    several = not call.in_place and isinstance(call.result, (tuple, list))
    spec = None if several else Spec.of(results[0])
    number = builder.code.append(Instruction(call.func, args, kwargs, spec, call.in_place))
    if call.in_place:
        builder.write(results[0], number)
        return
    writable = not may_alias or not _shares_memory(builder, call, results)
    if not several:
        builder.aliases.bind(results[0], number, writable=writable)
        builder.strides[number] = results[0].stride()
        return
    for i, tensor in enumerate(results):
        if i == 0 and call.gives_values_and_indices():  # the values fuse on their own
            values = primitives.max_values if call.name == "max" else primitives.min_values
            item = builder.code.append(Instruction(values, args, kwargs, Spec.of(tensor)))
        elif call.func in decomposed.CALLS:
            which = (Constant.of(call.func), Constant(int, i), *args)
            result = Instruction(primitives.one_result, which, kwargs, Spec.of(tensor))
            item = builder.code.append(result)
        else:
            item = builder.emit(primitives.item, Spec.of(tensor), number, Constant(int, i))
        builder.aliases.bind(tensor, item, writable=writable)


def _record_broadcasts(builder: TraceBuilder, call: TorchCall) -> None:
    """Each result of `broadcast_tensors` is one of its operands, or an expanded view of it."""
    aliases = builder.aliases
    for operand, result in zip(call.tensors, checked_results(builder, call), strict=True):
        aliases.pin(operand)
        if result is operand:
            continue
        if operand not in aliases or not aliases.note_views("expand", [operand], [result]):
            spec = Spec.of(result)
            value = builder.tensor(operand)
            number = builder.emit(primitives.converted, spec, value, Constant.of(spec))
            aliases.bind(result, number, writable=False)


def _shares_memory(builder: TraceBuilder, call: TorchCall, results: list[Tensor]) -> bool:
    for i, result in enumerate(results):
        repeated = any(result is other for other in call.tensors + results[:i])
        if repeated and result not in builder.aliases:
            raise builder.unsupported(
                why="it returns a constant as it is, beside values that vary",
                hint="pass it a clone() of that constant",
            )
    return builder.aliases.note_sharing(call.tensors, results)
