"""Records the checks that a step makes on its values, such as `assert (u > 0).all()`.

A branch counts as one if its other side can only end in a `raise`. The trace takes the side that
goes on, and has one more leaf in its state, which says whether every check so far has passed. If
that ends up false, the loop is run again in PyTorch. So the user gets their own exception, and a
branch that only looked like a check costs nothing but time.
"""

import dis
from types import CodeType, FrameType

import torch

from revstep.compiler.frontend import primitives, sites
from revstep.compiler.frontend.calls import TorchCall
from revstep.compiler.frontend.instructions import Constant, Input, Instruction
from revstep.compiler.frontend.trace_builder import TraceBuilder
from revstep.core import cache
from revstep.core.specs import Spec

# What may come between the reading of a truth value and the jump on it.
_LEADING_TO_A_JUMP = frozenset({"PRECALL", "CALL", "TO_BOOL"})

_ENDS = ("RETURN_", "YIELD_")


class Assertions:
    """The checks of one call of a step on `device`.

    Attributes:
        conditions: The instructions that must be true.
        spec: Theirs.
    """

    def __init__(self, builder: TraceBuilder, device: torch.device) -> None:
        self.conditions: list[int] = []
        self._builder = builder
        self.spec = Spec(torch.Size(), torch.bool, device)

    def record(self, call: TorchCall, passing: bool) -> None:
        """Note that a call which reads a truth value must give `passing`."""
        builder, spec = self._builder, self.spec
        value = builder.tensor(call.args[0])
        number = builder.emit(primitives.converted, spec, value, Constant.of(spec))
        self.conditions.append(number if passing else builder.emit(torch.logical_not, spec, number))

    def take_since(self, count: int) -> int:
        """Take away all the conditions but the first `count`, and return their conjunction."""
        passed, *others = self.conditions[count:]
        del self.conditions[count:]
        for condition in others:
            passed = self._builder.emit(torch.logical_and, self.spec, passed, condition)
        return passed

    def add_leaf(self, place: int) -> int:
        """Add the leaf at this place in the state, and return the instruction of its next value.

        The generators' states, which come last, make way for it.
        """
        code = self._builder.code.instructions
        for number, instruction in enumerate(code):
            source = instruction.input
            if source is not None and source.kind == "state" and source.number >= place:
                code[number] = instruction._replace(func=Input("state", source.number + 1))
        passed = self._builder.code.append(Instruction(Input("state", place), spec=self.spec))
        for condition in self.conditions:
            passed = self._builder.emit(torch.logical_and, self.spec, passed, condition)
        return passed


def reads_a_truth_value(call: TorchCall) -> bool:
    """Whether a call gives Python a bool that is a tensor's one value."""
    if call.name not in ("__bool__", "item") or call.args[0].numel() != 1:
        return False
    return call.name == "__bool__" or call.args[0].dtype == torch.bool


def passing_value(frame: FrameType) -> bool | None:
    """What such a call must give for the step to go on, or None unless it is a check.

    `frame` is one of the tracer's, inside that call.
    """
    while frame.f_globals.get("__package__") == __package__ and frame.f_back is not None:
        frame = frame.f_back
    return _passing_value(frame.f_code, frame.f_lasti)


@cache.memoized(256)
def _passing_value(code: CodeType, offset: int) -> bool | None:
    listing = sites.listing(code)
    index = sites.index_at(listing, offset)
    while listing[index].opname in _LEADING_TO_A_JUMP:
        index += 1
    jump = listing[index]
    if not jump.opname.startswith("POP_JUMP") or not jump.opname.endswith(("TRUE", "FALSE")):
        return None
    raises_after_jump = _must_raise(listing, _target(listing, jump))
    if raises_after_jump == _must_raise(listing, index + 1):
        return None
    return jump.opname.endswith("TRUE") != raises_after_jump


def _must_raise(listing: list[dis.Instruction], start: int) -> bool:
    """Whether no path from the instruction at this index returns or yields."""
    pending = [start]
    seen = set()
    while pending:
        index = pending.pop()
        if index in seen:
            continue
        seen.add(index)
        instruction = listing[index]
        name = instruction.opname
        if name.startswith(_ENDS):
            return False
        if instruction.opcode in dis.hasjrel:
            pending.append(_target(listing, instruction))
        always_jumps = name.startswith(("JUMP_FORWARD", "JUMP_BACKWARD"))
        if not always_jumps and name not in ("RAISE_VARARGS", "RERAISE"):
            pending.append(index + 1)
    return True


def _target(listing: list[dis.Instruction], jump: dis.Instruction) -> int:
    """The index of the first instruction at its target or after, as prefixes are not listed."""
    return sites.index_at(listing, jump.argval - 1) + 1
