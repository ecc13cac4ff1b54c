"""What a step reads besides its arguments, and must find again: autocast and random numbers."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor

from revstep.core import functorch, torch_private
from revstep.core.errors import warn_once
from revstep.core.specs import Leaves

# By device type: whether it is on, and its dtype.
Autocast: TypeAlias = dict[str, tuple[bool, torch.dtype]]


def autocast(kinds: Iterable[str]) -> Autocast:
    return {
        kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
        for kind in kinds
        if torch.amp.is_autocast_available(kind)
    }


@contextlib.contextmanager
def stepping(wanted: Autocast) -> Iterator[None]:
    """Build graphs under `wanted` autocast. They are short-lived, so nothing else may keep them:
    neither autocast's cache of weights nor a caller's saved-tensor hooks."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        for kind, current in autocast(wanted).items():
            enabled, dtype = wanted[kind]
            if enabled or current[0]:
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
        if torch_private.has_saved_tensor_hooks():
            hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda t: t)
            stack.enter_context(hooks)
        yield


class _DeviceGenerator:
    """A device's default generator, through the calls that every accelerator's module has."""

    def __init__(self, module: Any, device: torch.device) -> None:
        self._module, self._device = module, device

    def get_state(self) -> Tensor:
        state: Tensor = self._module.get_rng_state(self._device)
        return state

    def set_state(self, state: Tensor) -> None:
        self._module.set_rng_state(state, self._device)


def _default_generator(device: torch.device) -> torch.Generator | _DeviceGenerator | None:
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    module = getattr(torch, device.type, None)
    if hasattr(module, "get_rng_state") and hasattr(module, "set_rng_state"):
        return _DeviceGenerator(module, device)
    warn_once(
        f"the random state of {device.type} devices cannot be saved, so a step that draws random "
        "numbers there gets wrong gradients; pass any noise in as scan's xs"
    )
    return None


class Randomness:
    """The generators that a step may draw from."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.generators: list[torch.Generator | _DeviceGenerator] = [torch.default_generator]
        for device in sorted({d for d in devices if d.type not in ("cpu", "meta")}, key=str):
            if (generator := _default_generator(device)) is not None:
                self.generators.append(generator)

    def get(self) -> Leaves:
        with functorch.outside_transforms():
            return tuple(generator.get_state() for generator in self.generators)

    def set(self, states: Leaves) -> None:
        with functorch.outside_transforms():
            # Last come the defaults, whose states are the older if one was also adopted by name.
            for generator, state in reversed(list(zip(self.generators, states, strict=True))):
                generator.set_state(state.clone())  # it misreads a view that has an offset

    def adopt(self, seen: dict[torch.Generator, Tensor], before: Leaves) -> Leaves:
        """Add generators that a step passed by name. Returns `before` with their earlier states."""
        new = {g: state for g, state in seen.items() if g not in self.generators}
        self.generators += new
        return (*before, *new.values())

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        before = self.get()
        try:
            yield
        finally:
            self.set(before)
