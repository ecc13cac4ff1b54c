"""The shapes of an operator's results, from running its function on zeros with one step a loop."""

import threading
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from revstep.core import torch_private
from revstep.core.specs import Leaves, Spec, Specs
from revstep.runtime.operators import Implementation

_this_thread = threading.local()


def is_running() -> bool:
    """Whether only the shapes and dtypes of a loop's results matter, and not their values."""
    return getattr(_this_thread, "is_running", False)


def by_running(implementation: Implementation) -> Implementation:
    """A fake implementation, which runs the real one out of the tracers' sight.

    It fixes symbolic sizes and integers at their present values.
    """

    def fake(tensors: Leaves, integers: list[int], reals: list[float], text: str) -> Leaves:
        specs = tuple(Spec(tuple(map(int, t.shape)), t.dtype, t.device) for t in tensors)
        results = _on_zeros(implementation, specs, list(map(int, integers)), reals, text)
        return tuple(
            torch.empty(spec.shape, dtype=spec.dtype, device=spec.device) for spec in results
        )

    return fake


def _on_zeros(implementation: Implementation, specs: Specs, *settings: Any) -> Specs:
    _this_thread.is_running = True
    try:
        with (
            torch_private.without_fake_mode(),
            disable_proxy_modes_tracing(),
            torch_private.with_autograd_keys(),
        ):
            zeros = tuple(
                torch.zeros(spec.shape, dtype=spec.dtype, device=spec.device) for spec in specs
            )
            return tuple(map(Spec.of, implementation(zeros, *settings)))
    finally:
        _this_thread.is_running = False
