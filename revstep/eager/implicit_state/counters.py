"""The calls of a step that changes Python numbers, as `self.n += 1` and `self.t += dt` do.

If they follow from their own earlier values, they are worked out for every step before the loop,
and what the step makes of them joins its xs. Otherwise they ride in the state, and the step is
given the numbers themselves, which keeps it in PyTorch.
"""

import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from revstep.core import devices
from revstep.core.specs import Leaves, Spec
from revstep.eager.implicit_state import tally
from revstep.eager.implicit_state.call import ImplicitCall
from revstep.eager.implicit_state.fields import describe_change
from revstep.eager.implicit_state.scopes import Variable
from revstep.eager.implicit_state.tally import CounterInUse, Program, Recording
from revstep.eager.implicit_state.trial import ImplicitState, refuse
from revstep.kernels.transfer import upload
from revstep.runtime.call import CallInputs
from revstep.runtime.kept import Kept


class ForcedCall(ImplicitCall):
    """A call whose counters are tallies. Its forward pass may raise CounterInUse."""

    def __init__(
        self, step: Callable[..., Any], arguments: list[object], found: ImplicitState, kept: Kept
    ) -> None:
        super().__init__(step, arguments, found, kept)
        self._generators = found.generators
        self._program: Program | None = None
        self._first_recording: Recording | None = None
        self._last: list[object] = []
        self._host_forcing: Leaves = ()
        self._math = [
            (Variable(scope, key), substitute)
            for scope, values in found.scopes.read().items()
            for key, value in values.items()
            if (substitute := tally.recording_math(value)) is not None
        ]

    def finish(self, state: Leaves) -> None:
        """Give the counters their last values too."""
        super().finish(state)
        for variable, value in zip(self._counters, self._last, strict=True):
            variable.set(value)

    def for_eager(self, inputs: CallInputs) -> CallInputs:
        """The forcing stays on the host, or `table[n]` would wait for the device at every step."""
        xs = inputs.xs[: len(inputs.xs) - len(self._host_forcing)] + self._host_forcing
        self.xs.specs = tuple(map(Spec.of, xs))
        return inputs._replace(xs=xs)

    def _bind_state(self, state: Leaves, xs: object, steps: int) -> CallInputs:
        """Call the step once for its program, and add the forcing to xs."""
        first = tuple(leaf[0] for leaf in super()._bind_state(state, xs, steps).xs)
        with self._generators.preserved():
            results = self._invoke(state, (self.xs.unflatten(first), ()))
        assert self._program is not None
        assert self._first_recording is not None
        self._first_recording.check_released()
        del results  # only now, as their graph is what may hold a tally
        if not any(getattr(f, "__module__", "") == "math" for f, _ in self._program.operations):
            self._math = []
        try:
            self._last, series = self._program.run(list(self._counters.values()), steps)
            forcing = tuple(map(tally.as_tensor, series))
        except (ArithmeticError, ValueError, TypeError, RuntimeError) as error:
            raise CounterInUse(f"working out {self._describe()} raised {error!r}") from None
        if any(len(set(map(type, values))) > 1 for values in series):
            raise CounterInUse(f"what it makes of {self._describe()} changes its type")
        self._host_forcing = forcing
        if devices.is_asynchronous(self.device):
            forcing = tuple(upload(leaf, self.device) for leaf in forcing)
        own_names = self.xs.names
        inputs = super()._bind_state(state, (xs, forcing), steps)
        self.xs.names = own_names + [f"forcing[{i}]" for i in range(len(forcing))]
        return inputs

    def _call_step(self, state: Leaves, x: Any) -> tuple[Leaves, object]:
        own, forcing = x
        given = None
        if self._program is not None:
            given = dict(zip(self._program.forcing, forcing, strict=True))
        labels = [variable.label for variable in self._counters]
        recording = Recording(labels, list(self._counters.values()), given)
        for register, variable in enumerate(self._counters):
            variable.set(recording.tally(register))
        for variable, substitute in self._math:
            variable.set(substitute)
        try:
            results = super()._call_step(state, own)
        finally:
            recording.check_unused()
        program = recording.program([variable.get() for variable in self._counters])
        if self._program is None:
            self._program, self._first_recording = program, recording
        elif program != self._program:
            raise CounterInUse(f"what it does to {self._describe()} differs from step to step")
        return results

    def _describe(self) -> str:
        return " and ".join(f"`{variable.label}`" for variable in self._counters)


class CarryingCall(ImplicitCall):
    """A call whose counters are the last leaves of its state."""

    def finish(self, state: Leaves) -> None:
        """Give the counters their last values too."""
        super().finish(state)
        self._bind_counters(state)

    def _bind_state(self, state: Leaves, xs: object, steps: int) -> CallInputs:
        inputs = super()._bind_state((*state, *map(_packed, self._counters.values())), xs, steps)
        self.state.names += [variable.label for variable in self._counters]
        return inputs

    def _call_step(self, state: Leaves, x: Any) -> tuple[Leaves, object]:
        self._bind_counters(state)
        tensors, y = super()._call_step(state, x)
        for variable, start in self._counters.items():
            if type(variable.get()) is not type(start):
                refuse(describe_change(variable, start, variable.get()))
        return (*tensors, *(_packed(variable.get()) for variable in self._counters)), y

    def _bind_counters(self, state: Leaves) -> None:
        leaves = state[-len(self._counters) :]
        for (variable, start), leaf in zip(self._counters.items(), leaves, strict=True):
            variable.set(_unpacked(leaf, type(start)))


def _packed(value: Any) -> Tensor:
    """A number as a leaf of the state. A float is kept as its bits, so that no tape rounds it."""
    if not isinstance(value, int):
        (value,) = struct.unpack("q", struct.pack("d", value))
    return torch.tensor(value, dtype=torch.int64, device="cpu")


def _unpacked(leaf: Tensor, kind: type) -> Any:
    return int(leaf) if kind is int else kind(*struct.unpack("d", struct.pack("q", int(leaf))))
