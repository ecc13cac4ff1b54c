"""A trace as text for people, one instruction to a line:

%0 = state[0]                 : float32[8]  # u
%1 = roll(%0, 1)              : float32[8]  # left, at model.py:3
%2 = sub(%1, %0)              : float32[8]  # model.py:4
return state[0] = %2
"""

from pathlib import Path

from revstep.compiler.frontend import inner_calls
from revstep.compiler.frontend.instructions import (
    Argument,
    Body,
    Constant,
    Instruction,
    Trace,
    function_name,
)
from revstep.compiler.ir.labels import Labels
from revstep.core.specs import Spec

# The types are aligned, unless a call is longer than this.
_WIDEST_CALL = 56


def dump(trace: Trace, labels: Labels | None = None) -> str:
    """The text of a trace. With `labels`, comments give the user's names and lines."""
    labels = labels or Labels()
    calls = [f"%{n} = {_call(instruction)}" for n, instruction in enumerate(trace.instructions)]
    width = max(len(call) for call in calls if len(call) <= _WIDEST_CALL)
    lines = []
    for number, instruction in enumerate(trace.instructions):
        line = calls[number]
        if instruction.spec is not None:
            line = f"{line:<{width}} : {_spec(instruction.spec)}"
        if comment := _comment(number, instruction, labels):
            line += f"  # {comment}"
        lines.append(line)
        if instruction.func is inner_calls.call_inner:
            for replay, _ in inner_calls.bodies_of(instruction):
                lines += ["    " + inner for inner in dump(replay.trace).splitlines()]
        elif isinstance(instruction.body, Body):
            lines += ["    " + inner for inner in _body(instruction.body)]
    results = [f"state[{i}] = %{n}" for i, n in enumerate(trace.results[: trace.leaves])]
    results += [f"y[{i}] = %{n}" for i, n in enumerate(trace.results[trace.leaves :])]
    return "\n".join([*lines, f"return {', '.join(results)}"])


def _body(body: Body) -> list[str]:
    """Its state is the call's operands, and its x a Function's cotangents."""
    *lines, _ = dump(body.trace).splitlines()
    results = ", ".join(f"%{number}" for number in body.trace.results)
    if not body.gradients:
        return [*lines, f"return {results}"]
    gradients = ", ".join("None" if number is None else f"%{number}" for number in body.gradients)
    return [*lines, f"return {results}, with the gradients {gradients}"]


def _call(instruction: Instruction) -> str:
    if instruction.input is not None:
        return f"{instruction.input.kind}[{instruction.input.number}]"
    if (call := inner_calls.call_of(instruction)) is not None:
        operands = ", ".join(f"%{n}" for n in inner_calls.operands_of(instruction))
        captured = [f"%{n}" for _, numbers in inner_calls.bodies_of(instruction) for n in numbers]
        return f"{call.public.__name__}({operands})" + (
            f" with {', '.join(captured)}" if captured else ""
        )
    arguments = [_argument(argument) for argument in instruction.args]
    arguments += [f"{key}={_argument(argument)}" for key, argument in instruction.kwargs]
    return f"{function_name(instruction.func)}({', '.join(arguments)})"


def _argument(argument: Argument) -> str:
    if isinstance(argument, int):
        return f"%{argument}"
    if isinstance(argument, Constant):
        return _spec(argument.value) if argument.type is Spec else repr(argument.value)
    items = ", ".join(map(_argument, argument.items))
    if argument.type is list:
        return f"[{items}]"
    return f"({items})" if argument.type is tuple else f"{argument.type.__name__}({items})"


def _spec(spec: Spec) -> str:
    return f"{str(spec.dtype).removeprefix('torch.')}{list(spec.shape)}"


def _comment(number: int, instruction: Instruction, labels: Labels) -> str:
    if instruction.input is not None:
        return labels.arrays.get(instruction.input, "")
    line = labels.lines.get(number)
    if line is None:
        return ""
    place = f"{Path(line.file).name}:{line.number}"
    return f"{line.variable}, at {place}" if line.variable else place
