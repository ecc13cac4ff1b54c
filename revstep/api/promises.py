"""How the loops recognise a step that `revstep.compile` has returned."""

from collections.abc import Callable
from typing import Any

import torch

from revstep.eager.python_state.paths import hook_tables
from revstep.runtime.call import Promise


class Promised:
    """The base of such steps."""

    def unwrapped(self) -> tuple[Callable[..., Any], Promise]:
        """The user's own step, and the promise about it."""
        raise NotImplementedError


def unwrap(step: Callable[..., Any]) -> tuple[Callable[..., Any], Promise | None]:
    """The step for a loop to call, and the promise about it, if there is one."""
    if isinstance(step, torch.nn.Module):
        return _unwrap_module(step)
    return step.unwrapped() if isinstance(step, Promised) else (step, None)


def _unwrap_module(module: torch.nn.Module) -> tuple[Callable[..., Any], Promise | None]:
    """A module that has a promise, or whose `forward` has, is still called with all its hooks."""
    if isinstance(module, Promised):
        step, promise = module.unwrapped()
        if not any(getattr(module, name) for name in hook_tables()):
            return step, promise
    elif isinstance(module.forward, Promised):
        _, promise = module.forward.unwrapped()
    else:
        return module, None
    return module, promise._replace(instance=module, variant="with hooks")
