"""A callable that keeps its state in variables, as the step of a `scan`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from revstep.core import trees
from revstep.core.specs import Cotangents, Leaves
from revstep.eager.implicit_state import logs, scopes
from revstep.eager.implicit_state.fields import Field, describe_change
from revstep.eager.implicit_state.scopes import Scope, Values, Variable
from revstep.eager.implicit_state.trial import ImplicitState, refuse
from revstep.runtime.call import Call, CallInputs
from revstep.runtime.kept import Kept
from revstep.runtime.state_writes import write_count

_EVERY_STEP = "change the same tensors at every step, choosing their values with torch.where"


class ImplicitCall(Call):
    """A call whose state is the tensors of some fields. Its steps leave every variable as it was.

    The callable's `arguments` are no inputs of the loop: their tensors count as captured.

    If it has logs, y is a pair: its own result, and for each log the tensors that it appended.
    """

    def __init__(
        self, step: Callable[..., Any], arguments: list[object], found: ImplicitState, kept: Kept
    ) -> None:
        super().__init__(step, scanning=True, kept=kept)
        self._given = arguments
        self._scopes = found.scopes
        self._fields = found.fields
        self._variables = {variable for field in found.fields for variable in field.variables}
        self._variables |= found.counters.keys()
        self._counters = found.counters
        self._logs = found.logs
        self._variables |= {log.variable for log in found.logs}
        self._constants = [(name, tensor, write_count(tensor)) for name, tensor in found.constants]

    @contextlib.contextmanager
    def started(self, xs: object, steps: int) -> Iterator[CallInputs]:
        """`bind` the fields' state, and give the context to run the loop in.

        A tensor that `finish` will write is replaced by a clone meanwhile, since the loop may save
        whatever it can reach.
        """
        with self._scopes.preserved():
            state = []
            for field in self._fields:
                tensors = field.contents.tensors()
                if not field.is_rebound:
                    tensors = [tensors[0].clone()]
                    for variable in field.variables:
                        variable.set(tensors[0])
                state += tensors
            yield self._bind_state(tuple(state), xs, steps)

    def finish(self, state: Leaves) -> None:
        """Give the fields the last state. One that is never rebound stays the same tensor."""
        for name, tensor, count in self._constants:
            if write_count(tensor) != count:
                refuse(f"writes in place into `{name}`, but not at its first call", _EVERY_STEP)
        leaves = iter(state)
        for field in self._fields:
            if field.is_rebound:
                field.variables[0].set(field.contents.filled(leaves))
            else:
                field.contents.leaves[0].copy_(next(leaves))

    def monitored(self, t: int, leaves: Cotangents) -> dict[str, Tensor | None]:
        """The tensors of the fields, by their names."""
        names = (name for field in self._fields for name in field.names())
        return dict(zip(names, leaves, strict=False))

    def roots(self) -> list[object]:
        """As for any call, with the callable's arguments."""
        return super().roots() + self._given

    def snapshot_roots(self) -> list[object]:
        """As for any call, with the callable's arguments."""
        return super().snapshot_roots() + self._given

    def _bind_state(self, state: Leaves, xs: object, steps: int) -> CallInputs:
        inputs = self.bind(state, xs, (), steps)
        self.state.names = [name for field in self._fields for name in field.names()]
        return inputs

    def _invoke(self, state: Any, *rest: object) -> tuple[Leaves, object]:
        with self._scopes.preserved():
            return self._call_step(state, rest[0])

    def _call_step(self, state: Leaves, x: Any) -> tuple[Leaves, object]:
        """The fields' next tensors, and y. It leaves the variables as the step does."""
        self._bind_fields(state)
        appenders = [logs.Appender() for _ in self._logs]
        for log, appender in zip(self._logs, appenders, strict=True):
            log.variable.set(appender)
        before = self._scopes.read()
        try:
            y = self.step(*self._given) if x is None else self.step(x, *self._given)
        finally:
            for appender in appenders:
                logs.check_unread(appender)
        if appenders:
            y = (y, list(map(logs.Log.tensors, self._logs, appenders)))
        after = self._scopes.read()
        self._check_other_variables(before, after)
        return tuple(t for field in self._fields for t in _tensors(field, after)), y

    def _bind_fields(self, state: Leaves) -> None:
        leaves = iter(state)
        for field in self._fields:
            # A clone takes even the writes that leave no version, and that a loop would not see.
            tensors = [next(leaves).clone() if flag else next(leaves) for flag in field.written]
            value = field.contents.filled(iter(tensors))
            for variable in field.variables:
                variable.set(value)

    def _check_other_variables(
        self, before: dict[Scope, Values], after: dict[Scope, Values]
    ) -> None:
        for scope, values in after.items():
            for key in scopes.rebound(before[scope], values):
                variable = Variable(scope, key)
                old, new = variable.value_in(before[scope]), variable.value_in(values)
                if variable not in self._variables and not trees.is_same(old, new):
                    change = describe_change(variable, old, new)
                    refuse(f"{change}, but not at its first call", _EVERY_STEP)


def _tensors(field: Field, readings: dict[Scope, Values]) -> list[Tensor]:
    """Those that a step has left in a field."""
    first, *others = field.variables
    value = first.value_in(readings[first.scope])
    for other in others:
        if other.value_in(readings[other.scope]) is not value:
            refuse(f"parts `{first.label}` from `{other.label}` after its first call", _EVERY_STEP)
    tensors = field.contents.tensors_of(value)
    if tensors is None:
        old = field.contents.structure.unflatten(field.contents.leaves)
        refuse(describe_change(first, old, value))
    return tensors
