"""Writes a `CallLog` while a tracer records a step.

Whatever a log could not repeat exactly, it does not try to: then there is no log, and the step is
traced at every call.
"""

import collections
import re
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from revstep.compiler.frontend import hoisting, indexing, inner_tracing, interception, primitives
from revstep.compiler.frontend.call_log import CallLog, LoggedCall, Slot, call_context, signature
from revstep.compiler.frontend.calls import TorchCall
from revstep.compiler.frontend.inner_calls import InnerCall, Replay
from revstep.compiler.frontend.instructions import function_name
from revstep.compiler.frontend.rules import registry
from revstep.compiler.frontend.trace_builder import TraceBuilder
from revstep.compiler.ir.tables import Points
from revstep.core import devices, functorch, torch_private
from revstep.core.nested import tensors_in
from revstep.core.specs import Leaves
from revstep.core.tensors import is_differentiable
from revstep.kernels.csr.pattern import Pattern

# They cannot change, so a pattern holds them as they are.
_VALUES = frozenset(
    {bool, int, float, complex, str, range, types.NoneType, types.EllipsisType}
    | {torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format}
    | {InnerCall, Replay}
)

# These draw unless a probability is 0 or 1, and a trace that has no draw cannot come to make one.
_MAY_DRAW = re.compile("dropout|attention|^(lstm|gru|rnn_)")


class _NotLoggable(Exception):
    """A call that a log could not repeat."""


class LogWriter:
    """Is told of each call that the tracer of `builder` handles.

    It holds the step's own tensors weakly, because the tracer asks which of them are still alive.

    Attributes:
        outside: By slot, the tensors that the step used and did not make by a call.
    """

    def __init__(self, builder: TraceBuilder, state: Leaves, x: Leaves, device_type: str) -> None:
        self.outside: dict[int, Tensor] = {}
        self._builder = builder
        self._aliases = builder.aliases
        self._device_type = device_type
        self._first_context = self._context = call_context(device_type)
        self._calls: list[LoggedCall] = []
        self._patterns: dict[int, tuple[weakref.ref[Tensor], Slot | Tensor]] = {}  # by id
        self._signatures: dict[int, object] = {}
        self._size = 0
        self._objects: dict[int, object] = {}
        self._fixed_floats: set[int] = set()
        self._points: dict[int, int] = {}
        self._cells: dict[tuple[torch.dtype, torch.device], Tensor] = {}
        self._shared = hoisting.UnversionedWrites()  # of the slots whose memory is an array's
        self._has_failed = False
        self._pending: tuple[tuple[object, ...], int] | None = None  # a context, and an instruction
        try:
            self._state = tuple(map(self._new_placeholder, state))
            self._x = tuple(map(self._new_placeholder, x))
        except _NotLoggable:
            self._has_failed = True

    def note_query(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Note a call that reads only shapes, dtypes or devices. Signatures vouch for those."""
        try:
            for tensor in tensors_in((*args, *kwargs.values())):
                self._tensor_pattern(tensor)
        except _NotLoggable:
            self._has_failed = True

    def before_call(self) -> None:
        """Announce any other call. If the last one never ended, the step has caught its error."""
        self._has_failed |= self._pending is not None
        self._pending = (call_context(self._device_type), len(self._builder.code.instructions))

    def after_call(
        self,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
    ) -> None:
        """Note the call that `before_call` announced, once the tracer has handled it."""
        assert self._pending is not None
        (context, start), self._pending = self._pending, None
        if self._has_failed:
            return
        try:
            self._calls.append(self._logged(func, args, kwargs, result, context, start))
        except _NotLoggable:
            self._has_failed = True

    def finish(self, results: Leaves, params: list[Tensor]) -> CallLog | None:
        """The log of a step that gave `results`, and a trace with these parameters."""
        if self._has_failed or self._pending is not None or self._shared.happened():
            return None
        # A log makes no recorded write, so a constant that the step overwrote needs no copy.
        sources = [self._builder.copied.get(id(param), param) for param in params]
        try:
            patterns = tuple(map(self._tensor_pattern, results))
            slots = list(map(self._tensor_pattern, sources))
        except _NotLoggable:
            return None
        if not all(isinstance(slot, Slot) for slot in slots):
            return None
        return CallLog(
            calls=tuple(self._calls),
            prologue=tuple(call for call in self._calls if call.is_hoisted or call.indices),
            state=self._state,
            x=self._x,
            results=patterns,
            size=self._size,
            outside=self._signatures,
            params=tuple(slot.number for slot in slots if isinstance(slot, Slot)),
            objects=tuple(self._objects.values()),
            fixed_floats=frozenset(self._fixed_floats),
            points=self._points,
        )

    def _logged(
        self,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        context: tuple[object, ...],
        start: int,
    ) -> LoggedCall:
        name = function_name(func)
        # A replay finds the grad mode that the calls before it left, and changes nothing else.
        if context != self._context or context[1:] != self._first_context[1:]:
            raise _NotLoggable
        self._context = call_context(self._device_type)
        if name in hoisting.EXPORTS:
            raise _NotLoggable

        operands = tensors_in((*args, *kwargs.values()))
        arg_patterns = self._pattern(args)
        kwarg_patterns = {key: self._pattern(value) for key, value in kwargs.items()}
        is_mark = func in inner_tracing.MARKS
        is_hoisted = not is_mark and self._is_hoisted(operands, tensors_in(result))
        # The values of its operand decide whether `rrelu` draws.
        if is_hoisted and (func is primitives.apply_function or "rrelu" in name):
            raise _NotLoggable
        if _MAY_DRAW.search(name):
            floats = _floats_in((*args, *kwargs.values()))
            self._fixed_floats.update(id(value) for value in floats if value in (0, 1))
        indices: tuple[tuple[Slot, Tensor], ...] = ()
        points = None
        if not is_hoisted:
            indices = () if is_mark else tuple(self._indices(func, name, operands))
            if any(devices.is_asynchronous(copy.device) for _, copy in indices):
                call = TorchCall(func, args, kwargs)
                points = self._slot_for_points(call, start)
                if indexing.assigns_by_mask(call):  # comparing it would wait, for nothing
                    indices = ()
            self._note_fixed_floats((*args, *kwargs.values()), start)
        pattern = self._result_pattern(result, is_hoisted=is_hoisted)
        return LoggedCall(
            func, arg_patterns, kwarg_patterns, pattern, context, is_hoisted, indices, points
        )

    def _is_hoisted(self, operands: list[Tensor], results: list[Tensor]) -> bool:
        """`p.expand_as(u)` and `u.new_tensor(...)` are, though they are given what varies."""
        varying = [tensor in self._aliases for tensor in results]
        if not any(varying) and not any(tensor in self._aliases for tensor in operands):
            return True
        new = (t for t in results if t not in self._aliases and self._known(t) is None)
        if next(new, None) is None:
            return False
        if any(varying):
            raise _NotLoggable
        return True

    def _indices(
        self, func: Callable[..., Any], name: str, operands: list[Tensor]
    ) -> Iterator[tuple[Slot, Tensor]]:
        """Unless a call is pointwise, its integers and masks may decide a shape or a window."""
        rule = registry.rules().get(func)
        if rule is not None and rule.pointwise:
            return
        for tensor in operands:
            slot = self._known(tensor)
            may_decide = not is_differentiable(tensor) or name in self._builder.fixed_calls
            if isinstance(slot, Slot) and may_decide and tensor not in self._aliases:
                if functorch.is_batched(tensor):
                    raise _NotLoggable
                with functorch.outside_transforms():
                    copy = functorch.example_value(tensor).clone()
                yield slot, copy

    def _slot_for_points(self, call: TorchCall, start: int) -> Slot | None:
        """If the instructions from `start` on use points that can be found with no wait."""
        for instruction in self._builder.code.instructions[start:]:
            source = instruction.input
            if source is None or source.kind != "object":
                continue
            points = self._builder.objects[source.number]
            if isinstance(points, Points) and indexing.lists_points(call):
                slot = Slot(self._size, points.index.shape)
                self._size += 1
                self._points[source.number] = slot.number
                return slot
        return None

    def _note_fixed_floats(self, given: tuple[Any, ...], start: int) -> None:
        """Note those that the instructions from `start` on do not read as run-time scalars."""
        floats = collections.Counter(map(id, _floats_in(given)))
        if not floats:
            return
        code = self._builder.code.instructions
        reads = collections.Counter(n for call in code[start:] for n in call.operands())
        for identity, count in floats.items():
            number = self._builder.input_number(identity)
            if number is None or reads[number] < count:
                self._fixed_floats.add(identity)

    def _pattern(self, value: Any) -> Any:
        kind = type(value)
        if kind in _VALUES or isinstance(value, np.number | np.bool_):
            return value
        if isinstance(value, Tensor):
            return self._tensor_pattern(value)
        if kind is tuple or kind is list:
            return kind(map(self._pattern, value))
        if kind is slice:
            return slice(*self._pattern((value.start, value.stop, value.step)))
        if kind is np.ndarray and not value.dtype.hasobject:
            return value.copy(order="K")
        if isinstance(value, Pattern | torch.Generator):
            return self._objects.setdefault(id(value), value)
        if isinstance(value, type) or interception.is_script(value):
            return value
        raise _NotLoggable

    def _tensor_pattern(self, tensor: Tensor) -> Slot | Tensor:
        known = self._known(tensor)
        if known is not None:
            return known
        if tensor in self._aliases:
            raise _NotLoggable
        slot = self._new_slot(tensor)
        self.outside[slot.number] = tensor
        self._signatures[slot.number] = signature(tensor)
        return slot

    def _result_pattern(self, result: Any, *, is_hoisted: bool) -> Any:
        if isinstance(result, Tensor):
            known = self._known(result)
            if known is None:
                return self._new_slot(result) if is_hoisted else self._new_placeholder(result)
            if is_hoisted and not isinstance(known, Slot):
                raise _NotLoggable
            return known
        if type(result) in _VALUES:
            return result
        if not isinstance(result, tuple | list):
            raise _NotLoggable
        items = [self._result_pattern(item, is_hoisted=is_hoisted) for item in result]
        if is_hoisted or type(result) is tuple:
            return tuple(items)
        is_named_tuple = type(result).__module__ == "torch.return_types"
        if type(result) is list or (is_named_tuple and Slot not in map(type, items)):
            return type(result)(items)
        raise _NotLoggable

    def _known(self, tensor: Tensor) -> Slot | Tensor | None:
        found = self._patterns.get(id(tensor))
        return found[1] if found is not None and found[0]() is tensor else None

    def _new_slot(self, tensor: Tensor) -> Slot:
        if tensor.is_nested or torch.nn.parameter.is_lazy(tensor):
            raise _NotLoggable
        slot = Slot(self._size, tensor.shape)
        self._size += 1
        self._shared.watch_if_shared(tensor)
        self._patterns[id(tensor)] = (weakref.ref(tensor), slot)
        return slot

    def _new_placeholder(self, tensor: Tensor) -> Tensor:
        """It has the tensor's shape, dtype and device, and one cell of memory."""
        if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
            raise _NotLoggable
        with torch_private.disable_torch_function(), functorch.outside_transforms():
            key = (tensor.dtype, tensor.device)
            if key not in self._cells:
                self._cells[key] = torch.zeros((), dtype=tensor.dtype, device=tensor.device)
            placeholder = self._cells[key].expand(tensor.shape)
        self._patterns[id(tensor)] = (weakref.ref(tensor), placeholder)
        return placeholder


def _floats_in(value: Any) -> Iterator[float]:
    if type(value) is float:
        yield value
    elif type(value) in (tuple, list):
        for item in value:
            yield from _floats_in(item)
