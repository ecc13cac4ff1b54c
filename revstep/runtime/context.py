"""The execution context of a step: the thread's modes that decide what its calls compute and save.

A step that runs again in the backward pass must find the context of the forward pass, whatever the
caller has entered or left since.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import torch

from revstep.core import torch_private


class AutocastSetting(NamedTuple):
    """The state of autocast for one type of device."""

    enabled: bool
    dtype: torch.dtype


# By type of device. One that is left out keeps whatever setting is in force.
Autocast: TypeAlias = dict[str, AutocastSetting]


def current_autocast(device_types: Iterable[str]) -> Autocast:
    """The settings in force, for those of `device_types` that have autocast."""
    return {
        kind: AutocastSetting(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
        for kind in device_types
        if torch.amp.is_autocast_available(kind)
    }


@contextlib.contextmanager
def autocast_as(autocast: Autocast) -> Iterator[None]:
    """A context with these settings, in which autocast keeps no cache of weights."""
    with contextlib.ExitStack() as stack:
        for kind, (enabled, dtype) in autocast.items():
            if enabled or torch.is_autocast_enabled(kind):
                stack.enter_context(
                    torch.autocast(kind, dtype=dtype, enabled=enabled, cache_enabled=False)
                )
        yield


def for_steps(autocast: Autocast) -> contextlib.AbstractContextManager[object]:
    """A context in which steps build their autograd graphs, under `autocast`.

    The graphs are short-lived, so nothing else may keep them: autocast's cache of weights is off,
    and a caller's saved-tensor hooks are covered by ones that do nothing.
    """
    casts = any(on or torch.is_autocast_enabled(kind) for kind, (on, _) in autocast.items())
    if casts or torch_private.has_saved_tensor_hooks():
        return _covering(autocast)
    return torch.enable_grad()


@contextlib.contextmanager
def _covering(autocast: Autocast) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.enter_context(autocast_as(autocast))
        if torch_private.has_saved_tensor_hooks():
            hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda t: t)
            stack.enter_context(hooks)
        yield
