"""The cache of traces, and the guards under which a step may be verified against one.

A guard never stands in for calling the step: that happens on every call of the loop, so no change
to the step can meet a stale kernel. Guards only decide how cheaply it is called.

- If the step's guard key is that of an entry, it had no side effects when it could read just the
  same. So it is safe to call on placeholders, and to abandon halfway.
- If a real call behaves as an entry did, the step is known to repeat itself, and needs no second.
"""

from typing import NamedTuple

import torch

from revstep.compiler.frontend import outer_modes
from revstep.compiler.frontend.instruction_list import CachedTrace
from revstep.compiler.frontend.recording import Behaviour, Recorder, Recording
from revstep.core import cache
from revstep.eager.python_state.snapshot import Snapshot
from revstep.runtime import context


class GuardKey(NamedTuple):
    """What must be as it was for a step to do as it did."""

    python_state: list[object]
    classes: list[type]  # of the leaves of the state and xs
    autocast: object
    default_dtype: torch.dtype
    grad_enabled: bool
    strong_zero: bool


class CacheEntry(NamedTuple):
    """A step that has been seen to repeat itself. Without a `key` it is never verified against."""

    behaviour: Behaviour
    cached: CachedTrace
    key: GuardKey | None


# Keys hold lists, and several entries can have one key. So entries are searched, newest first.
_entries: cache.Table[CacheEntry] = cache.Table(16)


def guard_key(recorder: Recorder, snapshot: Snapshot) -> GuardKey:
    """The key of a step that is about to be called."""
    return GuardKey(
        snapshot.outline.copy(),
        list(map(type, recorder.state + recorder.xs)),
        context.current_autocast({device.type for device in recorder.devices}),
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        recorder.strong_zero,
    )


def verify(recorder: Recorder, key: GuardKey, snapshot: Snapshot) -> Recording | None:
    """A call on placeholders that did all that an entry with this key did, if there is one."""
    if snapshot.opaque or outer_modes.foreign_modes():
        return None
    for entry in _entries.values():
        if entry.key == key:
            recording = recorder.record_on_placeholders(entry.cached, snapshot)
            if (
                recording
                and recording.is_accounted_for()
                and recording.behaviour == entry.behaviour
            ):
                return recording
    return None


def is_known(behaviour: Behaviour) -> bool:
    """Whether a step that behaved like this has been seen to repeat itself."""
    return any(entry.behaviour == behaviour for entry in _entries.values())


def entry_for(recording: Recording, key: GuardKey | None) -> CacheEntry:
    """The entry for a call on real values."""
    builder = recording.tracer.builder
    cached = CachedTrace(recording.behaviour.trace.instructions, builder.strides, builder.reads)
    return CacheEntry(recording.behaviour, cached, key)


def remember(entry: CacheEntry, *, wholly_fused: bool) -> None:
    """Add an entry. Calls that do not fuse could fail on placeholders, so such a step gets none."""
    _entries.put(object(), entry if wholly_fused else entry._replace(key=None))
