"""Every PyTorch call of one traced step, hoisted or not, in a form that can stand in for tracing.

A trace says what kernels compute, but not where its parameters come from. The log does: it has the
hoisted calls, from the tensors that the step found outside itself to the trace's parameters. It has
two uses. `Follower` holds a new call of the step to it, much faster than a tracer could. And for a
step that is promised to be pure, `replay` makes just the hoisted calls, without the step.

A call's arguments and results are *patterns*: the values themselves, with a `Slot` for each
constant tensor and a placeholder for each one that varies. So a log keeps none of the user's alive.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from revstep.core import functorch, torch_private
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
    """

    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    context: tuple[object, ...]
    is_hoisted: bool
    indices: tuple[tuple[Slot, Tensor], ...]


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
            if not has_indices(call, values):
                return False
            if not call.is_hoisted:
                continue
            try:
                result = run(call, values, floats)
            except Exception:  # the step may catch it, and else raises it from its own line
                return False
            if not bind(call.result, result, values):
                return False
    return True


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


def has_indices(call: LoggedCall, values: Sequence[Any]) -> bool:
    """Whether the constants that a call indexed by still have the values that they had."""
    return all(torch.equal(values[slot.number], copy) for slot, copy in call.indices)


def is_same_value(given: object, expected: object) -> bool:
    """For Python's own values. NaN is itself, and 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if type(given) is not type(expected):
        return False
    return (
        repr(given) == repr(expected) if isinstance(given, float | complex) else given == expected
    )
