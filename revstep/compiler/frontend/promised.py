"""The traces of steps that `revstep.compile` has promised to be pure, reused with no call of them.

An entry is a trace, the log of the call that gave it, and the paths to that call's outside tensors.
It serves a later call of the loop if

- the state, xs and the execution context have the same form;
- the paths can still be followed, to tensors with the same signatures;
- the float arguments are the same, or the log's floats have formulas;
- the hoisted calls, made again, read the same values into Python and give the same indices.

Otherwise the step is traced again. One that has no log or no paths is traced at every call.
"""

import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revstep.compiler.frontend import call_log, outer_modes, tracing
from revstep.compiler.frontend.call_log import CallLog, signature
from revstep.compiler.frontend.formulas import Formulas, SymbolicFollower
from revstep.compiler.frontend.recording import KnownTrace, Recorder, Recording
from revstep.compiler.frontend.tracing import TraceResult
from revstep.core import cache, devices, functorch, torch_private
from revstep.eager.python_state import paths
from revstep.eager.python_state.paths import Paths
from revstep.runtime import rng, state_writes
from revstep.runtime.call import Call, CallInputs, ResultForm

# The most entries of one step. Each holds a trace, and copies of the indices that went into it.
_MOST_ENTRIES = 64

# The most of those for one form of the state and xs, as they are tried in turn.
_MOST_VARIANTS = 8


class _Entry(NamedTuple):
    """What one traced call leaves.

    Attributes:
        known: Its trace.
        log: Its calls.
        paths: To the tensors of the slots `located`, and then to the log's objects.
        located: Those slots, each with its signature.
        values: By slot, a copy of each tensor that the step made from an array, and else None.
        floats: Its float arguments, by their `repr`.
        formulas: For the log's floats, if the step can do with any others.
        outline: Of a nested state and xs.
        result_form: Of what the step returned.
    """

    known: KnownTrace
    log: CallLog
    paths: Paths
    located: tuple[tuple[int, object], ...]
    values: list[Any]
    floats: list[str]
    formulas: Formulas | None
    outline: list[object]
    result_form: ResultForm


class Reuse(NamedTuple):
    """An entry that has served a call, with that call's floats: its arguments, and the log's."""

    entry: _Entry
    arguments: list[str]
    floats: dict[int, float]

    @property
    def known(self) -> KnownTrace:
        """The entry's trace."""
        return self.entry.known

    def parameters(
        self, step: object, instance: object, args: Sequence[object]
    ) -> list[Tensor] | None:
        """The trace's, if it serves a call with the same floats, whose state and xs are alike."""
        entry = self.entry
        values = _find_outside(entry, _roots(instance, [step, *args], len(args)))
        if values is None:
            return None
        if self.arguments and list(map(repr, _float_arguments(args))) != self.arguments:
            return None
        if not call_log.replay(entry.log, values, self.floats):
            return None
        return [values[slot] for slot in entry.log.params]


# By the owner of a promise: for each form, its entries. Both are in the order of their last use.
_entries = cache.weak_table()
_lock = threading.Lock()

# By owner and form too: what a single step did at its last call, if it changed a count as well.
_unconfirmed = cache.weak_table()


def recall(
    call: Call, inputs: CallInputs, *, strong_zero: bool
) -> tuple[TraceResult, Reuse] | None:
    """The trace of a promised step, with this call's parameters, if an entry serves."""
    assert call.promise is not None
    by_form = _entries.get(call.promise.owner)
    if by_form is None or outer_modes.foreign_modes():
        return None
    form = _form(call, inputs, strong_zero=strong_zero)
    variants = by_form.get(form, ())
    for entry in variants:
        result = _reuse(entry, call, strong_zero=strong_zero)
        if result is not None:
            if entry is not variants[0]:
                _store(call, form, entry)
            state_writes.refuse_shared(call.state.names, inputs.state, entry.known.written)
            return result
    return None


def forget(owner: object) -> None:
    """Drop all the entries of a step."""
    with _lock:
        _entries.pop(owner, None)


def separate_floats(call: Call) -> None:
    """Make each float argument an object of its own, which no literal in the step can be."""
    call.args = [float.fromhex(arg.hex()) if type(arg) is float else arg for arg in call.args]


def remember(recorder: Recorder) -> None:
    """Add an entry for a call that has compiled, if all that it depends on can be checked."""
    recording = recorder.accepted
    assert recording is not None
    call, log, tracer = recorder.call, recording.log, recording.tracer
    if log is None or outer_modes.foreign_modes() or not tracer.functions.are_all_known():
        return
    if devices.is_capturing(call.device):  # the log's tensors are unwritten until a replay
        return
    if recording.changed or not call.result_form().is_reusable():
        return
    inputs = CallInputs(recorder.state, recorder.xs, ())
    form = _form(call, inputs, strong_zero=recorder.strong_zero)
    if recorder.has_counted and call.steps == 1 and not _has_repeated(call, form, recording):
        return
    assert tracer.writer is not None
    from_numpy = {id(tracer.captured_versions[place].tensor()) for place in tracer.from_numpy}
    values: list[Any] = [None] * log.size
    located = {}
    for slot, tensor in tracer.writer.outside.items():
        if id(tensor) in from_numpy:
            with functorch.outside_transforms():
                values[slot] = functorch.example_value(tensor).clone()
        else:
            located[slot] = tensor
    defaults = rng.default_generators(call.device)
    objects = [value for value in log.objects if value not in defaults]
    assert call.promise is not None
    roots = _roots(call.promise.instance, call.snapshot_roots(), len(call.args))
    found = paths.find(recording.snapshot, roots, 2, [*located.values(), *objects])
    if found is None:
        return
    entry = _Entry(
        known=recording.known(),
        log=log,
        paths=found,
        located=tuple((slot, log.outside[slot]) for slot in located),
        values=values,
        floats=list(map(repr, _float_arguments(call.args))),
        outline=call.outline(),
        result_form=call.result_form(),
        formulas=_find_formulas(recorder, recording, log),
    )
    call.set_result_form(entry.result_form)  # the search for formulas may have stopped halfway
    _store(call, form, entry)


def _has_repeated(call: Call, form: Hashable, recording: Recording) -> bool:
    """Whether a single step did as at its last call. If not, it may compute with its count."""
    assert call.promise is not None
    with _lock:
        by_form = _unconfirmed.setdefault(call.promise.owner, {})
        last = by_form.pop(form, None)
        by_form[form] = recording.behaviour
        if len(by_form) > _MOST_ENTRIES:
            del by_form[next(iter(by_form))]
    return bool(last == recording.behaviour)


def _reuse(entry: _Entry, call: Call, *, strong_zero: bool) -> tuple[TraceResult, Reuse] | None:
    assert call.promise is not None
    if entry.outline != call.outline():
        return None
    found = _find_outside(
        entry, _roots(call.promise.instance, call.snapshot_roots(), len(call.args))
    )
    if found is None:
        return None
    arguments = _float_arguments(call.args)
    spelt = list(map(repr, arguments))
    floats: dict[int, float] | None = {}
    if spelt != entry.floats:
        floats = entry.formulas.evaluate(arguments) if entry.formulas else None
    if floats is None or not call_log.replay(entry.log, found, floats):
        return None
    call.set_result_form(entry.result_form)
    params = [found[slot] for slot in entry.log.params]
    known = entry.known._replace(objects=call_log.objects(entry.log, entry.known.objects, found))
    traced = tracing.from_known(known, call, params, floats, strong_zero=strong_zero)
    return traced, Reuse(entry, spelt, floats)


def _find_outside(entry: _Entry, roots: list[object]) -> list[Any] | None:
    """By slot, the outside tensors that the step would find now, if they are like the old ones."""
    found = entry.paths.follow(roots)
    if found is None or len(set(map(id, found))) < len(found):  # the step can see that two are one
        return None
    values = entry.values.copy()
    for (slot, expected), tensor in zip(entry.located, found, strict=False):
        if signature(tensor) != expected:
            return None
        values[slot] = tensor
    return values


def _store(call: Call, form: Hashable, entry: _Entry) -> None:
    """Make `entry` the first of its form. Readers take no lock, so no tuple of them is changed."""
    assert call.promise is not None
    with _lock:
        by_form = _entries.setdefault(call.promise.owner, {})
        others = [other for other in by_form.pop(form, ()) if other is not entry]
        by_form[form] = (entry, *others[: _MOST_VARIANTS - 1])
        while sum(map(len, by_form.values())) > _MOST_ENTRIES:
            del by_form[next(iter(by_form))]


def _form(call: Call, inputs: CallInputs, *, strong_zero: bool) -> Hashable:
    """What a trace depends on, apart from what paths lead to."""
    assert call.promise is not None
    device_type = call.device.type
    return (
        id(call.promise.instance),
        call.promise.variant,
        call.scanning,
        strong_zero,
        call_log.form_of(inputs.state, inputs.xs, call.steps),
        call_log.call_context(device_type),
        call_log.call_context("cpu") if device_type != "cpu" else None,
        torch.get_default_dtype(),
        torch.get_default_device() if torch_private.function_mode_count() else None,
        torch_private.in_dual_level(),
        tuple(functorch.open_transforms()),
    )


def _roots(instance: object, given: list[object], arg_count: int) -> list[object]:
    """The instance and then a call's `snapshot_roots`, without the values of float arguments."""
    roots = [instance, *given]
    for place in range(2, 2 + arg_count):
        if type(roots[place]) is float:
            roots[place] = float
    return roots


def _float_arguments(args: Sequence[object]) -> list[float]:
    return [arg for arg in args if type(arg) is float]


def _find_formulas(recorder: Recorder, recording: Recording, log: CallLog) -> Formulas | None:
    """Not for a step that could keep a symbol, or tell it from a float."""
    call, snapshot = recorder.call, recording.snapshot
    arguments = _float_arguments(call.args)
    if not arguments or recording.tracer.builder.has_bodies:
        return None
    if id(type) in snapshot.reached or snapshot.stored_a_float():
        return None
    follower = SymbolicFollower(log, call.device.type, arguments)
    symbols = iter(follower.symbols)
    args = [next(symbols) if type(arg) is float else arg for arg in call.args]
    return follower.formulas if recorder.follow(follower, log, args, snapshot) else None
