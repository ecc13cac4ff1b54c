"""A partly fused step, as parts that read and write numbered values.

The values of a trace have the numbers of their instructions. A transform numbers its own from
there on.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from revstep.compiler.executor.workspace import Constants
from revstep.compiler.frontend import inner_calls, primitives
from revstep.compiler.frontend.inner_calls import Closure, InnerCall
from revstep.compiler.frontend.instructions import Instruction, Trace
from revstep.compiler.frontend.partition import EagerPart, FusedPart, Partition
from revstep.compiler.ir.graph import Graph
from revstep.compiler.pipeline import CompiledStep
from revstep.core.specs import Leaves, Spec

# From a call's run-time numbers and objects, and a part's inputs, to that part's outputs.
PartFunction: TypeAlias = Callable[[Constants, Leaves], Leaves]

# These can take sizes straight from a tensor's memory, by no operator that a mode would see.
_READ_SIZES = frozenset(
    {"tensor_split", "ctc_loss", "_pack_padded_sequence", "_pad_packed_sequence"}
    | {"lstm", "gru", "rnn_tanh", "rnn_relu"}
)


@dataclass(frozen=True, eq=False)
class CompiledPart:
    """A part that kernels run. They read the loop's parameters directly.

    Attributes:
        code: Its graph and kernels.
        inputs: The values that it reads. Each is the array of kind X with the same number.
        outputs: The values that it writes.
        arrays: For each of those, the number of its array of kind Y.
    """

    code: CompiledStep
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    arrays: tuple[int, ...]


class OwnDerivative(NamedTuple):
    """What it takes to use the `pull_back` of a part's call.

    Attributes:
        call: It has one.
        traces: Those of its functions.
        operands: The values that are its operands.
        params: Those that are its functions' parameters, one function after another.
        closures: Gives its functions, from the constants and those values.
        results: The values that are its results.
    """

    call: InnerCall
    traces: tuple[Trace, ...]
    operands: tuple[int, ...]
    params: tuple[int, ...]
    closures: Callable[[Constants, Leaves], list[Closure]]
    results: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class TorchPart:
    """A part that PyTorch runs.

    Attributes:
        function: Computes `outputs` from `inputs`, and changes neither.
        inputs: The values that it reads.
        outputs: The values that it writes.
        name: What `explain` calls it.
        scalars: The run-time numbers that it reads.
        is_differentiable: Whether a derivative can pass through it.
        is_costly: Whether its results are better taped than computed again.
        can_be_captured: Whether a dispatch mode sees all that it reads, as a joint graph needs.
        is_linear: Whether it is linear, so that a cotangent of zeros does as well as none.
        is_opaque: Whether it runs code of the user's, which may not do the same a second time.
        may_draw: Whether it could draw random numbers at a later step, though the trace has none.
        has_kernels: Whether it is a loop or a solve, which runs kernels of its own.
        own_derivative: If its call has one, and has not been transformed.
    """

    function: PartFunction
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    name: str
    scalars: tuple[int, ...] = ()
    is_differentiable: bool = True
    is_costly: bool = False
    can_be_captured: bool = True
    is_linear: bool = False
    is_opaque: bool = False
    may_draw: bool = False
    has_kernels: bool = False
    own_derivative: OwnDerivative | None = None


Part: TypeAlias = CompiledPart | TorchPart


@dataclass(frozen=True, eq=False)
class Program:
    """A step that is a sequence of parts.

    Attributes:
        parts: In the order that they run.
        specs: Of each value.
        state: The values that are the leaves of the state.
        x: Those of x.
        params: By a parameter's number, its value. One that only kernels read may have none.
        results: The leaves of the next state, then of y.
        device: Where kernels run.
    """

    parts: tuple[Part, ...]
    specs: Mapping[int, Spec]
    state: tuple[int, ...]
    x: tuple[int, ...]
    params: Mapping[int, int]
    results: tuple[int, ...]
    device: torch.device

    def compiled_parts(self) -> list[CompiledPart]:
        """The parts that kernels run."""
        return [part for part in self.parts if isinstance(part, CompiledPart)]

    def has_kernels(self) -> bool:
        """Whether any part is fused, or is a call that runs kernels of its own."""
        return any(isinstance(part, CompiledPart) or part.has_kernels for part in self.parts)

    @functools.cached_property
    def state_parts(self) -> frozenset[Part]:
        """The parts that the next state depends on. The others serve only y."""
        needed = set(self.results[: len(self.state)])
        found = set()
        for part in reversed(self.parts):
            if not needed.isdisjoint(part.outputs):
                found.add(part)
                needed.update(part.inputs)
        return frozenset(found)

    @functools.cached_property
    def may_draw(self) -> list[str]:
        """The names of the parts that could draw random numbers which the trace does not have."""
        return [part.name for part in self.parts if isinstance(part, TorchPart) and part.may_draw]

    @functools.cached_property
    def scalars(self) -> tuple[int, ...]:
        """The run-time numbers that PyTorch's parts read."""
        return tuple(n for part in self.parts if isinstance(part, TorchPart) for n in part.scalars)


def from_trace(
    trace: Trace, partition: Partition, compile_graph: Callable[[Graph], CompiledStep]
) -> Program:
    """The program of a partitioned trace."""
    inputs: dict[str, dict[int, int]] = {"state": {}, "x": {}, "param": {}}
    specs = {}
    for number, instruction in enumerate(trace.instructions):
        if instruction.spec is not None:
            specs[number] = instruction.spec
            if instruction.input is not None:
                inputs[instruction.input.kind][instruction.input.number] = number
    built: list[Part] = []
    for part in partition.parts:
        if isinstance(part, FusedPart):
            outputs = tuple(part.outputs)
            built.append(
                CompiledPart(compile_graph(part.step), tuple(part.inputs), outputs, outputs)
            )
        else:
            reasons = [partition.unfused[n].reason for n in part.numbers if n in partition.unfused]
            found = _torch_part(trace, part, is_costly=bool(reasons))
            built.append(replace(found, has_kernels=inner_calls.RUNS_APART in reasons))
    return Program(
        parts=tuple(built),
        specs=specs,
        state=tuple(value for _, value in sorted(inputs["state"].items())),
        x=tuple(inputs["x"].values()),
        params=inputs["param"],
        results=trace.results,
        device=trace.device,
    )


def _torch_part(trace: Trace, part: EagerPart, *, is_costly: bool) -> TorchPart:
    code = trace.instructions
    tensors = tuple(n for n in part.inputs if code[n].spec is not None)
    others = {n: source for n in part.inputs if n not in tensors and (source := code[n].input)}
    prepared = [(number, code[number].prepared()) for number in part.numbers]

    def function(constants: Constants, inputs: Leaves) -> Leaves:
        values: dict[int, Any] = dict(zip(tensors, inputs, strict=True))
        for number, (kind, place) in others.items():
            values[number] = (constants.scalars if kind == "scalar" else constants.objects)[place]
        for number, run in prepared:
            values[number] = run(values.__getitem__)
        return tuple([values[number] for number in part.outputs])

    calls = [code[number] for number in part.numbers]
    main = next(call for call in reversed(calls) if call.func is not primitives.item)
    has_objects = any(kind == "object" for kind, _ in others.values())
    return TorchPart(
        function=function,
        inputs=tensors,
        outputs=tuple(part.outputs),
        name=inner_calls.name_of(main),
        scalars=tuple(place for kind, place in others.values() if kind == "scalar"),
        is_differentiable=main.func is not Tensor.detach,
        is_costly=is_costly,
        can_be_captured=not has_objects and all(map(_can_be_captured, calls)),
        is_opaque=main.func is primitives.apply_function,
        may_draw=not _is_native(main) or "rrelu" in main.name,  # which draws for negative cells
        own_derivative=_own_derivative(trace, part, main),
    )


def _own_derivative(trace: Trace, part: EagerPart, main: Instruction) -> OwnDerivative | None:
    call = inner_calls.call_of(main)
    if call is None or call.pull_back is None:
        return None
    code = trace.instructions
    bodies = list(inner_calls.bodies_of(main))
    params = tuple(n for _, captured in bodies for n in captured if code[n].spec is not None)

    def closures(constants: Constants, values: Leaves) -> list[Closure]:
        given = dict(zip(params, values, strict=True))
        by_kind = {"scalar": constants.scalars, "object": constants.objects}

        def value(number: int) -> Any:
            source = code[number].input
            if source is not None and source.kind in by_kind:
                return by_kind[source.kind][source.number]
            return given[number]

        return [Closure(replay, tuple(map(value, captured))) for replay, captured in bodies]

    return OwnDerivative(
        call=call,
        traces=tuple(replay.trace for replay, _ in bodies),
        operands=tuple(inner_calls.operands_of(main)),
        params=params,
        closures=closures,
        results=tuple(part.outputs),
    )


def _can_be_captured(call: Instruction) -> bool:
    """Another library's operator may have a backward in Python, which can read values unseen."""
    return _is_native(call) and call.func is not primitives.draw and call.name not in _READ_SIZES


def _is_native(call: Instruction) -> bool:
    """Whether it runs only PyTorch's own operators."""
    if call.func in (primitives.apply_function, primitives.call_script):
        return False
    module = getattr(call.func, "__module__", None) or "torch"  # a method in C has none
    if hasattr(call.func, "namespace") or hasattr(call.func, "overloads"):
        return str(call.func).startswith("aten.")
    return module.partition(".")[0] == "torch" or module == primitives.__name__
