"""Holds a new call of a step to the log of an earlier one.

If the step makes the same calls on the same arguments, the earlier trace is its trace too. A call
on what varies is only compared, and answered with the log's placeholder. A hoisted one really runs.
"""

import operator
from collections.abc import Callable, Container
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

from revstep.compiler.frontend import call_log
from revstep.compiler.frontend.call_log import CallLog, LoggedCall, Slot, call_context
from revstep.compiler.frontend.instruction_list import TraceMismatch
from revstep.compiler.frontend.interception import TakesBodies
from revstep.compiler.frontend.rules import registry
from revstep.core.specs import Leaves
from revstep.eager.implicit_state.tally import Tally


class Follower(TorchFunctionMode, TakesBodies):
    """The mode for a call of the step on the log's placeholders. If it strays, TraceMismatch.

    Attributes:
        values: By slot, the tensors that have been found or made so far.
    """

    def __init__(self, log: CallLog, device_type: str) -> None:
        super().__init__()
        self.values: list[Any] = [None] * log.size
        self._log = log
        self._remaining = iter(log.calls)
        self._device_type = device_type

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Container[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """This sets the cost of a warm `loop` over a long step."""
        if Tally in types:
            return NotImplemented
        if func in registry.METADATA:
            return func(*args, **(kwargs or {}))
        call = next(self._remaining, None)
        if call is None or func != call.func or call_context(self._device_type) != call.context:
            raise TraceMismatch
        if not self._are_same(args, call.args):
            raise TraceMismatch
        if (kwargs or call.kwargs) and not self._are_same_keywords(kwargs or {}, call.kwargs):
            raise TraceMismatch
        if call.is_hoisted:
            result = self._run(call, args, kwargs or {})
            if not call_log.bind(call.result, result, self.values):
                raise TraceMismatch
            return result
        if call.indices and not call_log.take_indices(call, self.values):
            raise TraceMismatch
        if type(call.result) is Tensor:
            return call.result
        return call_log.filled(call.result, self.values, {})

    def has_followed(self, results: Leaves) -> bool:
        """Whether a step that returned `results` has done all that is in the log."""
        return next(self._remaining, None) is None and self._are_same(results, self._log.results)

    def _run(self, call: LoggedCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return call.func(*args, **kwargs)

    def _are_same(self, given: Any, patterns: Any) -> bool:
        if len(given) != len(patterns):
            return False
        return all(map(operator.is_, given, patterns)) or all(map(self._is_same, given, patterns))

    def _are_same_keywords(self, given: dict[str, Any], patterns: dict[str, Any]) -> bool:
        return list(given) == list(patterns) and self._are_same(given.values(), patterns.values())

    def _is_same(self, given: Any, pattern: Any) -> bool:
        if given is pattern:
            return True
        kind = type(pattern)
        if kind is Slot:
            return self._takes(pattern.number, given)
        if type(given) is not kind or kind is Tensor:
            return False
        if kind is slice:
            if given.start is pattern.start and given.stop is pattern.stop:
                return self._is_same(given.step, pattern.step)
            parts = operator.attrgetter("start", "stop", "step")
            return self._are_same(parts(given), parts(pattern))
        if kind is tuple or kind is list:
            return self._are_same(given, pattern)
        if kind is np.ndarray:
            alike = (given.dtype, given.shape, given.strides) == (
                pattern.dtype,
                pattern.shape,
                pattern.strides,
            )
            return alike and given.tobytes() == pattern.tobytes()
        return call_log.is_same_value(given, pattern)

    def _takes(self, number: int, given: object) -> bool:
        """Whether `given` is the tensor in a slot. An outside one goes there at its first use."""
        if self.values[number] is not None:
            return given is self.values[number]
        self.values[number] = given
        return isinstance(given, Tensor) and call_log.signature(given) == self._log.outside[number]
