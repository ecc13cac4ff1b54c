"""Takes the bodies that inner_tracing.py has recorded in line out of a trace.

Of the calls between a body's two marks, those that depend on its arguments go into it. The others
are the same at each of its calls, so they stay in the step and are made once. A custom Function is
the exception, since its backward must not be given the sum of those calls' cotangents.
"""

from collections.abc import Mapping
from typing import NamedTuple

from revstep.compiler.frontend import inner_calls, primitives
from revstep.compiler.frontend.inner_calls import CAPTURED_KINDS, Replay, call_inner
from revstep.compiler.frontend.inner_tracing import close_body
from revstep.compiler.frontend.instructions import (
    Constant,
    Container,
    Input,
    InputKind,
    Instruction,
    Trace,
)
from revstep.core import cache
from revstep.core.errors import Unsupported


class Folded(NamedTuple):
    """A trace with no marks, and for each of its instructions, the number that it had."""

    trace: Trace
    numbers: list[int]


# A known step comes with the same trace again, which would be slow to hash. It is held for its id.
_by_identity: cache.Table[tuple[Trace, Folded]] = cache.Table(16)


def fold(trace: Trace) -> Folded:
    """The trace in which each `call_inner` holds its bodies."""
    found = _by_identity.get(id(trace)) or _by_identity.put(id(trace), (trace, _fold(trace)))
    return found[1]


def _fold(trace: Trace) -> Folded:
    code: dict[int, Instruction] = {}  # those that are in no body so far
    bodies: dict[int, Container] = {}  # by their `close_body`
    for number, instruction in enumerate(trace.instructions):
        if instruction.func is close_body:
            bodies[number] = _take_body(code, instruction, trace)
        elif instruction.func is call_inner:
            call, given, operands = instruction.args
            assert isinstance(given, Container)
            items = (bodies[item] if isinstance(item, int) else item for item in given.items)
            code[number] = instruction._replace(args=(call, Container(tuple, (*items,)), operands))
        else:
            code[number] = instruction
    used = {n for instruction in code.values() for n in instruction.operands()}
    if not used.union(trace.results) <= code.keys():
        raise Unsupported("it keeps a value from inside a loop or solve", "return it as y")
    return Folded(_renumbered(trace, code, trace.results), list(code))


def _take_body(code: dict[int, Instruction], close: Instruction, step: Trace) -> Container:
    """Remove a body's instructions from `code`. Returns the argument that stands for it."""
    first, *results = close.operands()
    (count,) = code.pop(first).args
    assert isinstance(count, Constant)
    own: dict[int, Instruction] = {}
    for number in [number for number in code if number > first]:
        instruction = code[number]
        if instruction.func is primitives.item and instruction.args[0] == first:
            place = len(own)
            is_state = place < count.value
            source = Input("state", place) if is_state else Input("x", place - count.value)
            own[number] = Instruction(source, spec=code.pop(number).spec)
        elif instruction.func is primitives.apply_function or _reads_any(instruction, own):
            own[number] = code.pop(number)

    used = [*(n for instruction in own.values() for n in instruction.operands()), *results]
    captured: dict[InputKind, list[int]] = {kind: [] for kind in CAPTURED_KINDS}
    inputs = {number: instruction for number, instruction in own.items() if instruction.input}
    for number in dict.fromkeys(number for number in used if number not in own):
        if number not in code:
            raise Unsupported("it keeps a value from inside a loop or solve", "return it as y")
        kind = _captured_kind(code[number])
        args = code[number].args if kind == "scalar" else ()
        inputs[number] = Instruction(Input(kind, len(captured[kind])), args, spec=code[number].spec)
        captured[kind].append(number)
    body = _renumbered(step._replace(leaves=count.value), inputs | own, tuple(results))
    return inner_calls.body_argument(Replay(body), [n for ns in captured.values() for n in ns])


def _reads_any(instruction: Instruction, others: Mapping[int, Instruction]) -> bool:
    return any(number in others for number in instruction.operands())


def _captured_kind(instruction: Instruction) -> InputKind:
    source = instruction.input
    return source.kind if source is not None and source.kind in CAPTURED_KINDS else "param"


def _renumbered(like: Trace, code: Mapping[int, Instruction], results: tuple[int, ...]) -> Trace:
    """The trace of some instructions, in their order in `code`."""
    new = {number: place for place, number in enumerate(code)}.__getitem__
    instructions = tuple(instruction.renumbered(new) for instruction in code.values())
    return like._replace(instructions=instructions, results=tuple(map(new, results)))
