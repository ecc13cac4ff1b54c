"""Saving and restoring PyTorch's random generators, so that a step that runs again draws alike."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from revstep.core import functorch
from revstep.core.errors import warn_once

# One byte tensor for each generator of a `Generators`.
RngStates: TypeAlias = tuple[Tensor, ...]


def drew(before: RngStates, after: RngStates) -> bool:
    """Whether random numbers were drawn between two readings of the same generators."""
    return not all(map(torch.equal, before, after))


def default_generators(device: torch.device) -> list[torch.Generator]:
    """Those of the CPU and of `device`, if that is a GPU."""
    if device.type == "cuda":
        return [torch.default_generator, torch.cuda.default_generators[device.index]]
    return [torch.default_generator]


class Generators:
    """The generators that a step may draw from.

    They are the default ones of the CPU and of `devices`, then any that have been adopted.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._generators: list[torch.Generator | _DeviceGenerator] = [torch.default_generator]
        accelerators = {device for device in devices if device.type not in ("cpu", "meta")}
        for device in sorted(accelerators, key=str):
            generator = _default_generator(device)
            if generator is not None:
                self._generators.append(generator)

    def get_states(self) -> RngStates:
        """A copy of each generator's state."""
        with functorch.outside_transforms():
            return tuple(generator.get_state() for generator in self._generators)

    def set_states(self, states: RngStates) -> None:
        """Put the generators back as `get_states` found them."""
        pairs = list(zip(self._generators, states, strict=True))
        with functorch.outside_transforms():
            # A default generator that was also adopted is listed twice. Its first entry has the
            # older state, so that one is set last.
            for generator, state in reversed(pairs):
                # It misreads a view that has an offset. Other states are not cloned, as a mode of
                # fake tensors would refuse that.
                generator.set_state(state.clone() if state.storage_offset() else state)

    def drew_since(self, states: RngStates) -> bool:
        """Whether random numbers have been drawn since `get_states` gave `states`."""
        return drew(states, self.get_states())

    def moved_since(self, states: RngStates) -> list[object]:
        """The generators that are no longer as `get_states` found them."""
        rows = zip(self._generators, states, self.get_states(), strict=True)
        return [generator for generator, then, now in rows if not torch.equal(then, now)]

    def adopt(self, named: Mapping[torch.Generator, Tensor], states: RngStates) -> RngStates:
        """Add the generators that a step passed as `generator=`.

        Args:
            named: Each with its state before the step used it.
            states: Those of the generators so far, from before the step.

        Returns:
            The states of all the generators, from before the step.
        """
        new = {each: state for each, state in named.items() if each not in self._generators}
        self._generators += new
        return (*states, *new.values())

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """A context that leaves the generators as it found them."""
        before = self.get_states()
        try:
            yield
        finally:
            self.set_states(before)


class _DeviceGenerator:
    """A device's default generator, through the calls that every accelerator's module has."""

    def __init__(self, module: Any, device: torch.device) -> None:
        self._module = module
        self._device = device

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
