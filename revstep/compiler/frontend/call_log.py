"""Every PyTorch call of one traced step, hoisted or not, in a form that can stand in for tracing.

A trace says what kernels compute, but not where its parameters come from. The log does: it has the
hoisted calls, from the tensors that the step found outside itself to the trace's parameters. It has
two uses. `Follower` holds a new call of the step to it, much faster than a tracer could. And for a
step that is promised to be pure, `replay` makes just the hoisted calls, without the step.

A call's arguments and results are *patterns*: the values themselves, with a `Slot` for each
constant tensor and a placeholder for each one that varies. So a log keeps none of the user's alive.

A trace holds only for the values of the constants that the step indexed by, so a log has copies to
compare. On a GPU the host waits for that, which spares a hundred small kernels for the tables of
a source and a receiver. In a caller's CUDA graph it cannot, so there the points are found again,
and each replay follows the indices that it finds.
"""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from revstep.compiler.frontend import indexing
from revstep.compiler.frontend.instructions import function_name
from revstep.compiler.ir.tables import Points
from revstep.core import devices, functorch, torch_private
from revstep.core.specs import Leaves


@dataclass(frozen=True, slots=True)
class Slot:
    """A tensor that is the same at every step, and may be another at the next call of the loop."""

    number: int
    shape: torch.Size


class LoggedCall(NamedTuple):
    """One call that a function mode was handed.

    Attributes:
        func: PyTorch's function.
        args: A pattern.
        kwargs: A pattern for each.
        result: A pattern.
        context: As `call_context` gave it before the call.
        is_hoisted: Whether it must really run, as it makes, changes or reads a constant.
        indices: The constants whose values went into the trace, each with a copy of those.
        points: The slot for the points that it indexes, if a CUDA graph can find them again.
    """

    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    context: tuple[object, ...]
    is_hoisted: bool
    indices: tuple[tuple[Slot, Tensor], ...]
    points: Slot | None


class CallLog(NamedTuple):
    """The calls of one step.

    Attributes:
        calls: In order.
        prologue: Those of them that are hoisted or have indices.
        state: The placeholders that stand for the leaves of the state.
        x: Those for x.
        results: Patterns of the leaves of the next state, and of y.
        size: How many slots there are.
        outside: By slot, the `signature` of each tensor that the step found and did not make.
        params: The slots of the trace's parameters.
        objects: The CSR patterns and generators among the calls' arguments.
        fixed_floats: The ids of the floats among them that became constants of the trace.
        points: By the number of one of the trace's objects, the slot for it in a CUDA graph.
    """

    calls: tuple[LoggedCall, ...]
    prologue: tuple[LoggedCall, ...]
    state: tuple[Tensor, ...]
    x: tuple[Tensor, ...]
    results: tuple[Any, ...]
    size: int
    outside: dict[int, object]
    params: tuple[int, ...]
    objects: tuple[object, ...]
    fixed_floats: frozenset[int]
    points: dict[int, int]


def call_context(device_type: str) -> tuple[object, ...]:
    """The settings that change what a call computes or differentiates. The grad mode is first."""
    autocast = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
    return torch.is_grad_enabled(), torch_private.is_forward_ad_enabled(), autocast


def signature(tensor: Tensor) -> object:
    """All that a trace can depend on in a tensor, apart from its values."""
    cls = Tensor if type(tensor) is torch.nn.Parameter else type(tensor)
    if tensor.layout is not torch.strided or tensor.is_nested:
        form: object = (tensor.layout, tensor.is_nested or tensor.shape)
    else:
        form = (tensor.shape, tensor.stride())
    derivatives: object = tensor.requires_grad
    if torch_private.is_wrapped(tensor):
        derivatives = (derivatives, functorch.needs_grad(tensor), functorch.is_batched(tensor))
    return cls, form, tensor.dtype, tensor.device, derivatives


def form_of(state: Leaves, xs: Leaves, steps: int) -> Hashable:
    """All that a trace can depend on in a loop's state and xs. Any steps over 1 will do."""
    entries = [signature(stack[0]) for stack in xs]
    return steps == 1, torch.is_inference_mode_enabled(), *map(signature, state), None, *entries


def replay(log: CallLog, values: list[Any], floats: Mapping[int, float]) -> bool:
    """Make the hoisted calls, and say whether the trace still holds.

    `values` has the tensor for each slot of `log.outside`, and gets the others. `floats` has new
    values for some of the log's floats, by id.
    """
    if not log.prologue:
        return True
    with torch.set_grad_enabled(torch.is_grad_enabled()):  # it may stop inside a no_grad block
        for call in log.prologue:
            if not call.is_hoisted:
                if not take_indices(call, values):
                    return False
                continue
            try:
                result = run(call, values, floats)
            except Exception as error:  # the step may catch it, and else raises it from its line
                _check_capture(log, call, error)
                return False
            if not bind(call.result, result, values):
                return False
    return True


def objects(log: CallLog, known: list[object], values: Sequence[Any]) -> list[object]:
    """The trace's objects for a call that has filled `values`. `known` are the logged call's."""
    if not known or not _is_captured(log):
        return known
    found = known.copy()
    for number, points in enumerate(known):
        if number in log.points:
            found[number] = values[log.points[number]]
        elif isinstance(points, Points):
            # Any table that is computed now stays unwritten until the graph is replayed.
            found[number] = copy.copy(points)
            devices.keep_for_graphs(points)
    return found


def run(call: LoggedCall, values: Sequence[Any], floats: Mapping[int, float]) -> Any:
    """Make a call on the slots' present `values`."""
    args = [filled(pattern, values, floats) for pattern in call.args]
    kwargs = {name: filled(pattern, values, floats) for name, pattern in call.kwargs.items()}
    return call.func(*args, **kwargs)


def filled(pattern: Any, values: Sequence[Any], floats: Mapping[int, float]) -> Any:
    """The value that a pattern stands for."""
    kind = type(pattern)
    if kind is Slot:
        return values[pattern.number]
    if kind is float:
        return floats.get(id(pattern), pattern)
    if kind is tuple or kind is list:
        return kind([filled(item, values, floats) for item in pattern])
    if kind is np.ndarray:  # a call may share its memory with a tensor that the next one writes
        return pattern.copy(order="K")
    if kind is slice:
        return slice(*filled((pattern.start, pattern.stop, pattern.step), values, floats))
    return pattern


def bind(pattern: Any, result: Any, values: list[Any]) -> bool:
    """Put a hoisted call's tensors in their slots. False if the step would see a difference."""
    if type(pattern) is Slot:
        values[pattern.number] = result
        return isinstance(result, Tensor) and result.shape == pattern.shape
    if type(pattern) in (tuple, list):
        if not isinstance(result, tuple | list) or len(result) != len(pattern):
            return False
        return all(bind(*pair, values) for pair in zip(pattern, result, strict=True))
    return is_same_value(result, pattern)


def take_indices(call: LoggedCall, values: list[Any]) -> bool:
    """Whether the trace holds for what a call now indexes by. It may fill the points' slot."""
    if not any(devices.is_capturing(logged.device) for _, logged in call.indices):
        return all(torch.equal(values[slot.number], logged) for slot, logged in call.indices)
    if call.points is None:
        return False
    kwargs = {name: filled(pattern, values, {}) for name, pattern in call.kwargs.items()}
    points = indexing.find_points(call.func, filled(call.args, values, {}), kwargs)
    values[call.points.number] = points
    return points.index.shape == call.points.shape


def is_same_value(given: object, expected: object) -> bool:
    """For Python's own values. NaN is itself, and 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if type(given) is not type(expected):
        return False
    return (
        repr(given) == repr(expected) if isinstance(given, float | complex) else given == expected
    )


def _is_captured(log: CallLog) -> bool:
    return any(devices.is_capturing(leaf.device) for leaf in log.state)


def _check_capture(log: CallLog, call: LoggedCall, error: Exception) -> None:
    """A failure may have ended the caller's capture, and all later errors would say only that."""
    if _is_captured(log):
        devices.refuse_capture(
            f"its step's `{function_name(call.func)}` on constants raised {error!r:.200}",
            "read such values, and make tensors from Python's, before the capture",
        )
