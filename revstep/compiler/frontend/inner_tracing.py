"""Records the functions that an inner loop or a solve takes, in line with the step's other calls.

Each function is called once, on copies, between two marks. So it may close over any of the step's
values, and its constants are hoisted, its calls logged and its trace verified as any others are.

    %4 = open_body(1)           the function's arguments are its items, of which 1 is state
    %5 = item(%4, 0)
    %6 = mul(%5, %2)
    %7 = close_body(%4, (%6,))
    %8 = call_inner(loop, (%7,), (%3,))

`open_body`, `close_body` and `results_of` are handed to a mode, as if they were PyTorch's.

Kernels cannot raise. So a check in a loop's body, such as an `assert`, becomes one more y, and the
step checks that stack. Likewise a `while_loop` gets one more result, for its `max_steps`.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revstep.compiler.frontend import primitives
from revstep.compiler.frontend.assertions import Assertions
from revstep.compiler.frontend.calls import TorchCall
from revstep.compiler.frontend.inner_calls import (
    InnerCall,
    LoopOptions,
    Replay,
    call_inner,
    run_body,
)
from revstep.compiler.frontend.instructions import Constant, Container, Instruction
from revstep.compiler.frontend.trace_builder import TraceBuilder
from revstep.compiler.ir.index_map import Shape
from revstep.core.errors import Unsupported
from revstep.core.specs import Leaves, Spec, Specs

# A call of PyTorch's takes as long as its work on this many cells.
_CALL_CELLS = 5000


def open_body(state: Leaves, xs: Leaves, stacks_all: bool) -> Leaves:
    """The arguments for a function's one call: copies of `state`, and of the first of `xs`.

    `stacks_all` says that it is the step of a loop which would return every step's y.
    """
    return _copies((*state, *(stack[0] for stack in xs)))


def close_body(results: Leaves) -> None:
    """Mark the end of that call."""


def results_of(call: InnerCall, bodies: int, operands: Leaves) -> Leaves:
    """Stand-ins for the results of a call that takes the last so many bodies."""
    return _zeros(call.results)


MARKS = frozenset({open_body, close_body, results_of, run_body})


class _OpenBody(NamedTuple):
    number: int  # of its `open_body`
    state: Leaves
    sealed: int  # what the aliases' `sealed` was before it
    stacks_all: bool
    checks: int  # how many the step had made before it


class InnerBodies:
    """The bodies that one call of a step has opened. `checks` are that step's.

    Attributes:
        values: The true results of the next `results_of`, if there are to be any.
        is_used: Whether the trace has a `call_inner`.
    """

    def __init__(self, builder: TraceBuilder, checks: Assertions) -> None:
        self.values: Leaves | None = None
        self.is_used = False
        self._builder = builder
        self._checks = checks
        self._has_check = False  # whether the last body's last result is one
        self._open: list[_OpenBody] = []
        self._closed: list[int] = []  # the `close_body` of each that no call has taken yet

    @property
    def is_open(self) -> bool:
        """Whether the present call is inside a body."""
        return bool(self._open)

    @property
    def can_pass_checks_on(self) -> bool:
        """Whether the outcome of a check that is made here can reach the step."""
        return all(body.stacks_all for body in self._open)

    def record(self, call: TorchCall, *, on_real_values: bool, defers_checks: bool) -> None:
        """Record one of the `MARKS`, and give it its result."""
        if call.func is open_body:
            state, _, stacks_all = call.args
            self._record_open(len(state), call.run(), stacks_all)
        elif call.func is close_body:
            call.run()
            self._record_close(*call.args)
        elif call.func is results_of:
            values, self.values = self.values, None
            results = call.run() if values is None else call.give(_copies(values))
            inner, bodies, operands = call.args
            options = inner.options
            if isinstance(options, LoopOptions) and options.stops and defers_checks:
                inner = replace(inner, options=options._replace(is_checked=True))
                self._record_checked_call(inner, bodies, operands, results, ())
            elif self._has_check:
                self._record_checked_call(inner, bodies, operands, results, (options.steps,))
            else:
                self._record_call(inner, bodies, operands, results)
        else:
            replay = call.args[0]
            specs = tuple(replay.trace.instructions[n].spec for n in replay.trace.results)
            results = call.give(_copies(call.run()) if on_real_values else _zeros(specs))
            self._bind(results, self._copy_instructions(*call.args))

    def last_body_calls(self) -> float:
        """About how many small calls PyTorch takes for the last body. Any inner call is many."""
        code = self._builder.code.instructions
        body = code[next(code[self._closed[-1]].operands()) :]
        if any(instruction.func is call_inner for instruction in body):
            return math.inf
        specs = (instruction.spec for instruction in body if instruction.spec is not None)
        return sum(1 + math.prod(spec.shape) / _CALL_CELLS for spec in specs)

    def check_finished(self) -> None:
        """Refuse a step that has returned with a body that no call has taken."""
        if self._open or self._closed:
            raise Unsupported("it catches an exception from a loop or solve inside it")

    def _record_open(self, leaves: int, arguments: Leaves, stacks_all: bool) -> None:
        builder = self._builder
        number = builder.code.append(Instruction(open_body, (Constant(int, leaves),)))
        state, checks = arguments[:leaves], len(self._checks.conditions)
        self._open.append(_OpenBody(number, state, builder.aliases.sealed, stacks_all, checks))
        builder.aliases.sealed = number
        for place, argument in enumerate(arguments):
            item = self._item(number, place, argument)
            builder.aliases.bind(argument, item, writable=place < leaves)

    def _record_close(self, results: Leaves) -> None:
        builder, aliases = self._builder, self._builder.aliases
        number, state, sealed, _, earlier_checks = self._open[-1]
        is_written = any(aliases.base_number(leaf) != n for n, leaf in enumerate(state, number + 1))
        if is_written and not aliases.are_writable_apart(results[: len(state)]):
            raise Unsupported(
                "a loop inside it writes its state in place, and returns one whose cells are "
                "shared",
                "return a clone() of it",
            )
        numbers = list(map(builder.tensor, results))
        self._has_check = len(self._checks.conditions) > earlier_checks
        if self._has_check:
            numbers.append(self._checks.take_since(earlier_checks))
        args = (number, Container(tuple, tuple(numbers)))
        self._closed.append(builder.code.append(Instruction(close_body, args)))
        self._open.pop()
        aliases.sealed = sealed

    def _record_checked_call(
        self, call: InnerCall, bodies: int, operands: Leaves, results: Leaves, shape: Shape
    ) -> None:
        """Record a call with one more result, of this shape, which must be true in every cell."""
        emit, single = self._builder.emit, self._checks.spec
        spec = single._replace(shape=torch.Size(shape))
        checked = replace(call, results=(*call.results, spec))
        number = self._record_call(checked, bodies, operands, results)
        passed = emit(primitives.item, spec, number, Constant(int, len(results)))
        self._checks.conditions.append(emit(Tensor.all, single, passed) if shape else passed)
        self._has_check = False

    def _record_call(self, call: InnerCall, bodies: int, operands: Leaves, results: Leaves) -> int:
        site = self._builder.code.site
        self._builder.code.site = site and replace(site, func=call.public)
        closed = Container(tuple, tuple(self._closed.pop() for _ in range(bodies))[::-1])
        args = (Constant.of(call), closed, self._builder.argument(operands))
        number = self._builder.code.append(Instruction(call_inner, args))
        self._bind(results, [self._item(number, *result) for result in enumerate(results)])
        self.is_used = True
        return number

    def _copy_instructions(
        self, replay: Replay, leaves: Leaves, captured: Sequence[Any]
    ) -> list[int]:
        """Add a body's calls to the trace. Returns the numbers of its results."""
        builder = self._builder
        inputs = replay.by_kind(leaves, captured)
        adders = {"scalar": builder.scalar, "object": builder.add_object}
        numbers: list[int] = []
        for instruction in replay.trace.instructions:
            if (source := instruction.input) is None:
                numbers.append(builder.code.append(instruction.renumbered(numbers.__getitem__)))
                self.is_used |= instruction.func is call_inner
            else:
                add: Any = adders.get(source.kind, builder.tensor)
                numbers.append(add(inputs[source.kind][source.number]))
        builder.has_bodies |= replay.has_functions
        return [numbers[number] for number in replay.trace.results]

    def _item(self, number: int, place: int, tensor: Tensor) -> int:
        return self._builder.emit(primitives.item, Spec.of(tensor), number, Constant(int, place))

    def _bind(self, tensors: Leaves, numbers: Sequence[int]) -> None:
        for tensor, number in zip(tensors, numbers, strict=True):
            self._builder.aliases.bind(tensor, number)


def _copies(leaves: Leaves) -> Leaves:
    return tuple(leaf.clone(memory_format=torch.contiguous_format) for leaf in leaves)


def _zeros(specs: Specs) -> Leaves:
    return tuple(primitives.full(spec, 0) for spec in specs)
