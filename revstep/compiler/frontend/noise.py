"""Takes out of a trace the draws that depend on nothing but their generators.

Such noise can be drawn ahead, for many steps at a time. What is left of the step reads it as an
input, and may then fuse whole.
"""

from typing import NamedTuple

from revstep.compiler.frontend import primitives
from revstep.compiler.frontend.instructions import Constant, Input, Instruction, Trace


class Split(NamedTuple):
    """A trace in two. Both halves keep its instructions' numbers.

    Attributes:
        rest: The step without its generators' states. Each draw is an input of kind "noise".
        draws: The instructions of `primitives.draw`, in order. The i-th gives noise number i.
    """

    rest: Trace
    draws: tuple[int, ...]


def split(trace: Trace) -> Split | None:
    """None if the step draws nothing, or if a draw reads the values of a tensor."""
    code = list(trace.instructions)
    draws = tuple(n for n, instruction in enumerate(code) if instruction.func is primitives.draw)
    if not draws:
        return None
    own_leaves = trace.leaves
    for number in draws:
        _, state, *operands = code[number].operands()
        if not all(_is_constant(code[operand]) for operand in operands):
            return None
        own_leaves -= code[state].input is not None
    for number, instruction in enumerate(code):
        source, *which = instruction.args or (None,)
        if instruction.func is primitives.item and source in draws and which == [Constant.of(0)]:
            code[number] = Instruction(Input("noise", draws.index(source)), spec=instruction.spec)
    results = trace.results[:own_leaves] + trace.results[trace.leaves :]
    return Split(
        trace._replace(instructions=tuple(code), results=results, leaves=own_leaves), draws
    )


def _is_constant(instruction: Instruction) -> bool:
    if instruction.input is None:
        return instruction.func is primitives.full
    return instruction.input.kind in ("scalar", "object")
