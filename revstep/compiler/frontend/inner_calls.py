"""Calls inside a step that take functions of the user's: inner loops, and solves.

Such a call is one instruction of the step's trace, `call_inner`, whose length does not depend on
how often it calls those functions. Each of them is a *body*: a trace of its own, whose state and x
are the function's arguments, and whose other inputs are all that it closes over.

inner_tracing.py records a body in line with the step's other calls, and folding.py then takes it
out. A loop becomes a node of the graph (loop_graphs.py). Any other call, and a loop whose body does
not fuse, is made by the partial executor, with `Replay`s in the place of the user's functions.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from torch.overrides import handle_torch_function

from revstep.compiler.frontend import interception, primitives
from revstep.compiler.frontend.instructions import (
    Constant,
    Container,
    InputKind,
    Instruction,
    Trace,
)
from revstep.core.specs import Cotangents, Leaves, Specs
from revstep.runtime.kept import Kept

# The kinds of input that a body closes over, in the order in which it is given them.
CAPTURED_KINDS: tuple[InputKind, ...] = ("param", "scalar", "object")

# Why a call is no node of a graph, if it has kernels of its own and the user need not be told.
RUNS_APART = "it runs as a call of its own"


@dataclass(frozen=True)
class Replay:
    """A body as a function: of its state and x, and then of all that it closes over."""

    trace: Trace

    def __hash__(self) -> int:
        """That of its trace, which is slow to work out again."""
        return self._hash

    def __call__(self, leaves: Leaves, *captured: Any) -> Leaves:
        """The body's results. A tracer is handed the whole call, and copies the instructions."""
        if interception.is_followed():
            results: Leaves = handle_torch_function(run_body, (), self, leaves, captured)
            return results
        return run_body(self, leaves, captured)

    def by_kind(self, leaves: Sequence[Any], captured: Sequence[Any]) -> dict[str, Sequence[Any]]:
        """What stands for its inputs, by their kind and then by their number."""
        inputs = {"state": leaves[: self.trace.leaves], "x": leaves[self.trace.leaves :]}
        for kind in CAPTURED_KINDS:
            count = self._input_counts[kind]
            inputs[kind], captured = captured[:count], captured[count:]
        return inputs

    @functools.cached_property
    def has_functions(self) -> bool:
        """Whether it applies a custom Function or calls a script, at any depth."""
        code = self.trace.instructions
        if any(call.func in (primitives.apply_function, primitives.call_script) for call in code):
            return True
        inner = (call for call in code if call.func is call_inner)
        return any(replay.has_functions for call in inner for replay, _ in bodies_of(call))

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.trace)

    @functools.cached_property
    def _input_counts(self) -> Counter[str]:
        return Counter(call.input.kind for call in self.trace.instructions if call.input)


class Closure(NamedTuple):
    """A function from leaves to leaves, with the further arguments that it takes."""

    function: Callable[..., Leaves]
    args: tuple[Any, ...] = ()

    def __call__(self, leaves: Leaves) -> Leaves:
        """Call it."""
        return self.function(leaves, *self.args)

    @property
    def is_traced(self) -> bool:
        """Whether it is a `Replay`, which is pure and reaches nothing but its arguments."""
        return isinstance(self.function, Replay)

    def traced(self) -> tuple[Trace, Leaves, Sequence[float], Sequence[object]]:
        """If so, its trace, with that trace's parameters, scalars and objects."""
        assert isinstance(self.function, Replay)
        inputs = self.function.by_kind((), self.args)
        return self.function.trace, tuple(inputs["param"]), inputs["scalar"], inputs["object"]


# From a call's functions, operands and options to its results, differentiably.
Run: TypeAlias = Callable[[Sequence[Closure], Leaves, Any], Leaves]


class PullBack(NamedTuple):
    """A call's first derivative, which reads its functions' parameters and none of its operands.

    Both functions end in the call's options and a mask. That says which of the operands, and then
    which of each function's parameters, need a gradient.

    Attributes:
        gradients: From the functions, the results or None, and their cotangents, to a gradient or
            None for each entry of the mask.
        reads_results: From the functions' traces, to whether `gradients` needs the results.
    """

    gradients: Callable[..., Cotangents]
    reads_results: Callable[..., bool]


@dataclass(frozen=True)
class InnerCall:
    """All about a call but its functions and operands.

    Attributes:
        public: The function that the user has called.
        run: Makes the call.
        options: Its last argument.
        results: Their specs.
        pull_back: Its derivative, if that is not left to autograd.
    """

    public: Callable[..., Any]
    run: Run
    options: Hashable
    results: Specs
    pull_back: PullBack | None = None


class LoopOptions(NamedTuple):
    """The options of a loop, whose operands are its first state and its xs.

    Attributes:
        steps: Two or more. If it `stops`, its `max_steps`.
        kept: The steps whose y it returns.
        memory: The most bytes that its states may take in the reverse pass, if the user has said.
        may_fuse: False if the user has asked for PyTorch.
        launch: What `run` needs besides.
        stops: Whether it is a `while_loop`, whose bodies are its condition and its step.
        is_checked: Whether that has a last result, which is false if it reached `max_steps`.
    """

    steps: int
    kept: Kept
    memory: int | None
    may_fuse: bool
    launch: Hashable
    stops: bool = False
    is_checked: bool = False


def call_inner(
    call: InnerCall, bodies: Sequence[tuple[Replay, tuple[Any, ...]]], operands: Leaves
) -> Leaves:
    """A call's results. Each body comes with what it closes over."""
    return call.run([Closure(*body) for body in bodies], operands, call.options)


def run_body(replay: Replay, leaves: Leaves, captured: Sequence[Any]) -> Leaves:
    """A body's results, in PyTorch."""
    return replay.trace.run(replay.by_kind(leaves, captured))


def call_of(instruction: Instruction) -> InnerCall | None:
    """The call that an instruction makes, if it is a `call_inner`."""
    if instruction.func is not call_inner:
        return None
    call, _, _ = instruction.args
    assert isinstance(call, Constant)
    found: InnerCall = call.value
    return found


def name_of(instruction: Instruction) -> str:
    """What messages call any instruction."""
    call = call_of(instruction)
    return instruction.name if call is None else call.public.__name__


def is_loop(instruction: Instruction) -> bool:
    """Whether an instruction is a `loop`, a `scan` or a `while_loop`."""
    call = call_of(instruction)
    return call is not None and isinstance(call.options, LoopOptions)


def is_while_loop(instruction: Instruction) -> bool:
    """Whether it is the last of those."""
    call = call_of(instruction)
    return call is not None and isinstance(call.options, LoopOptions) and call.options.stops


def is_solve(instruction: Instruction) -> bool:
    """Whether an instruction is a `solve` or a `fixed_point`, which have their own derivative."""
    call = call_of(instruction)
    return call is not None and call.pull_back is not None


def operands_of(instruction: Instruction) -> list[int]:
    """The numbers of the operands of a `call_inner`, without what its bodies close over."""
    operands: list[int] = instruction.arguments(int)[0][2]
    return list(operands)


def bodies_of(instruction: Instruction) -> Iterator[tuple[Replay, tuple[int, ...]]]:
    """Each body of a `call_inner` that has been folded, with the numbers that it closes over."""
    yield from instruction.arguments(int)[0][1]


def body_argument(replay: Replay, captured: Sequence[int]) -> Container:
    """How a `call_inner` names one of its bodies."""
    return Container(tuple, (Constant.of(replay), Container(tuple, tuple(captured))))


def linked_bodies(trace: Trace, loop: Instruction) -> tuple[Trace, ...]:
    """A loop's bodies, in which each input of the enclosing `trace` is itself.

    Any other tensor that one closes over becomes one more leaf of x, though it is the same at every
    step. So scalars, objects and parameters have one numbering, however deep loops are nested.
    """
    return tuple(_linked(trace, *body) for body in bodies_of(loop))


def _linked(trace: Trace, replay: Replay, captured: Sequence[int]) -> Trace:
    numbers = replay.by_kind((), captured)
    code = list(replay.trace.instructions)
    for place, instruction in enumerate(code):
        source = instruction.input
        if source is not None and source.kind in CAPTURED_KINDS:
            outer = trace.instructions[numbers[source.kind][source.number]]
            if outer.input is not None and outer.input.kind in CAPTURED_KINDS:
                code[place] = outer
            else:
                code[place] = instruction._replace(func=source._replace(kind="x", number=place))
    return replay.trace._replace(instructions=tuple(code), dtype=trace.dtype, device=trace.device)
