"""The cache of traces, and the guards under which a step may be verified against one.

A guard never stands in for calling the step: that happens on every call of the loop, so no change
to the step can meet a stale kernel. Guards only decide how cheaply it is called.

- If the step's guard key is that of an entry, it had no side effects when it could read just the
  same. So it is safe to call on placeholders, and to abandon halfway.
- Such a call leaves a log. Later ones, on a state of the same form, are only compared with that.
- If a real call behaves as an entry did, the step is known to repeat itself, and needs no second.
- If the key is that of a refusal, and no tensor's values led up to that, the step would be refused
  again. So it goes straight to the eager executor, which can take any step.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from revstep.compiler.frontend import call_log, layouts, outer_modes, primitives
from revstep.compiler.frontend.call_log import CallLog, form_of
from revstep.compiler.frontend.instruction_list import Allocation, CachedTrace
from revstep.compiler.frontend.instructions import Instruction
from revstep.compiler.frontend.log_follower import Follower
from revstep.compiler.frontend.recording import Behaviour, KnownTrace, Recorder, Recording
from revstep.core import cache, devices, functorch, torch_private
from revstep.core.errors import Unsupported
from revstep.eager.python_state.snapshot import Snapshot
from revstep.runtime import context, state_writes

# A log that is never followed, as of a step whose indices always change, only costs time.
_MOST_LOGS = 8


class GuardKey(NamedTuple):
    """What must be as it was for a step to do as it did."""

    python_state: list[object]
    classes: list[type]  # of the leaves of the state and xs
    autocast: context.Autocast
    default_dtype: torch.dtype
    grad_enabled: bool
    strong_zero: bool


@dataclass
class _Logs:
    """The logs of an entry, by the form of the state and xs, and how many more may be written."""

    by_form: dict[Hashable, tuple[CallLog, KnownTrace]] = field(default_factory=dict)
    allowance: int = _MOST_LOGS


class CacheEntry(NamedTuple):
    """A step that has been seen to repeat itself, and that had no side effects under `key`.

    An entry without a `key` has no `cached` trace or `logs`, and only saves the second call.
    """

    behaviour: Behaviour
    key: GuardKey | None = None
    cached: CachedTrace | None = None
    logs: _Logs | None = None


class Candidate(NamedTuple):
    """What `remember` needs of a call on real values. `key` is None if it had side effects."""

    behaviour: Behaviour
    key: GuardKey | None
    strides: dict[int, tuple[int, ...]]
    reads: list[int]
    written: frozenset[int]


class _Refusal(NamedTuple):
    """Why a step had no trace, under `key` and on inputs of this form."""

    key: GuardKey
    form: list[object]
    refusal: Unsupported


# Keys hold lists, and several entries can have one key. So entries are searched, newest first.
_entries: cache.Table[CacheEntry] = cache.Table(16)
_refusals: cache.Table[_Refusal] = cache.Table(16)


def guard_key(recorder: Recorder, snapshot: Snapshot) -> GuardKey:
    """The key of a step that is about to be called."""
    return GuardKey(
        snapshot.guard_values.copy(),
        list(map(type, recorder.state + recorder.xs)),
        context.current_autocast({device.type for device in recorder.devices}),
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        recorder.strong_zero,
    )


def follow(
    recorder: Recorder, key: GuardKey, snapshot: Snapshot
) -> tuple[KnownTrace, list[Tensor]] | None:
    """The trace and parameters of a call that followed the log of an entry with this key."""
    if not _can_use_logs(recorder, snapshot):
        return None
    call = recorder.call
    form = form_of(recorder.state, recorder.xs, call.steps)
    for entry in _entries.values():
        if entry.logs is None or entry.key != key or not (found := entry.logs.by_form.get(form)):
            continue
        log, known = found
        follower = Follower(log, known.trace.device.type)
        if recorder.follow(follower, log, call.args, snapshot) and not snapshot.change():
            outside = (follower.values[slot] for slot in log.outside)
            if all(tensor is None or id(tensor) in snapshot.reached for tensor in outside):
                state_writes.refuse_shared(call.state.names, recorder.state, known.written)
                objects = call_log.objects(log, known.objects, follower.values)
                params = [follower.values[slot] for slot in log.params]
                return known._replace(objects=objects), params
        entry.logs.by_form.pop(form, None)
    return None


def verify(recorder: Recorder, key: GuardKey, snapshot: Snapshot) -> Recording | None:
    """A call on placeholders that did all that an entry with this key did, if there is one."""
    if snapshot.opaque or outer_modes.foreign_modes():
        return None
    for entry in _entries.values():
        if entry.cached is None or entry.logs is None or entry.key != key:
            continue
        with_log = entry.logs.allowance > 0 and _can_use_logs(recorder, snapshot)
        recording = recorder.record_on_placeholders(entry.cached, snapshot, with_log=with_log)
        if recording and recording.is_accounted_for() and recording.behaviour == entry.behaviour:
            layouts.check(recorder, recording)
            if with_log:
                _keep_log(entry, recorder, recording)
            return recording
    return None


def _can_use_logs(recorder: Recorder, snapshot: Snapshot) -> bool:
    if recorder.all_sites or recorder.call.promise is not None:
        return False
    return _key_tells_all(snapshot) and not torch_private.in_dual_level()


def _keep_log(entry: CacheEntry, recorder: Recorder, recording: Recording) -> None:
    """A follower does not see Functions or scripts, or tensors that are made from arrays."""
    assert entry.logs is not None
    if devices.is_capturing(recorder.call.device):  # its tensors are unwritten until a replay
        return
    entry.logs.allowance -= 1
    tracer = recording.tracer
    if recording.log is None or tracer.builder.has_bodies or tracer.from_numpy:
        entry.logs.allowance = 0
    else:
        form = form_of(recorder.state, recorder.xs, recorder.call.steps)
        entry.logs.by_form[form] = (
            recording.log,
            recording.known()._replace(trace=entry.behaviour.trace),
        )


def recall_refusal(recorder: Recorder, key: GuardKey, snapshot: Snapshot) -> Unsupported | None:
    """The refusal that a call of the step is known to end in, if there is one."""
    for known in _refusals.values():
        alike = known.key == key and _key_tells_all(snapshot)
        if alike and known.form == _form(recorder, snapshot):
            return known.refusal.copy()
    return None


def remember_refusal(
    recorder: Recorder, key: GuardKey, snapshot: Snapshot, refusal: Unsupported
) -> None:
    """Note how the step's first call ended, if any other with this key must end likewise."""
    if recorder.is_refused_for_certain and not recorder.taken and _key_tells_all(snapshot):
        form = _form(recorder, snapshot)
        if recall_refusal(recorder, key, snapshot) is None:
            _refusals.put(object(), _Refusal(key, form, refusal.copy()))


def _key_tells_all(snapshot: Snapshot) -> bool:
    if snapshot.opaque or functorch.in_transform_or_forward_ad():
        return False
    return not outer_modes.foreign_modes()


def _form(recorder: Recorder, snapshot: Snapshot) -> list[object]:
    """What a verified call would find out for itself. A key does not name a library's calls."""
    call = recorder.call
    form: list[object] = [call.state.names, call.state.specs, call.xs.names, call.scanning]
    form += [(leaf.shape[1:], leaf.dtype) for leaf in recorder.xs]
    form += [(leaf.requires_grad, leaf.stride()) for leaf in recorder.state + recorder.xs]
    form += [tensor.requires_grad for tensor in snapshot.tensors()]
    form += snapshot.library_calls()
    return form


def is_known(behaviour: Behaviour) -> bool:
    """Whether a step that behaved like this has been seen to repeat itself."""
    return any(entry.behaviour == behaviour for entry in _entries.values())


def remember(
    candidate: Candidate,
    *,
    all_calls_fuse: bool,
    allocation_of: Callable[[Instruction, tuple[int, ...]], Allocation] = Allocation.of,
) -> None:
    """Add an entry, whose placeholders are to be made as `allocation_of` says.

    Calls that do not fuse could fail on placeholders, and draws must be checked against their
    generators, so either forfeits the key. A solve is not made on placeholders, so only the calls
    of its functions count.
    """
    behaviour, key, strides, reads, written = candidate
    entry = CacheEntry(behaviour)
    code = behaviour.trace.instructions
    draws = any(instruction.func is primitives.draw for instruction in code)
    if key is not None and all_calls_fuse and not draws:
        allocations = {n: allocation_of(code[n], found) for n, found in strides.items()}
        entry = CacheEntry(behaviour, key, CachedTrace(code, allocations, reads, written), _Logs())
    _entries.put(object(), entry)
