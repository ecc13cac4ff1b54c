"""Named ranges for `torch.profiler`. While none is running, each costs a test of one flag."""

import contextlib

from revstep.core import torch_private

_NOTHING = contextlib.nullcontext()


def span(activity: str, subject: str = "") -> contextlib.AbstractContextManager[object]:
    """A context that a profile shows as `revstep::activity(subject)`, or without a subject."""
    if not torch_private.is_profiling():
        return _NOTHING
    name = f"revstep::{activity}({subject})" if subject else f"revstep::{activity}"
    return torch_private.profiler_range(name)
