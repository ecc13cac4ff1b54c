"""What a step reads besides its arguments, and must find again: autocast and random numbers."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import torch
from torch import Tensor

from revstep._stepper import Leaves
from revstep.transforms import wrappers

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
        if torch._C._autograd._top_saved_tensors_default_hooks(False) is not None:
            hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda t: t)
            stack.enter_context(hooks)
        yield


class Randomness:
    """The generators that a step may draw from."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        gpus = sorted({device.index for device in devices if device.type == "cuda"})
        self.generators = [torch.default_generator]
        self.generators += [torch.cuda.default_generators[index] for index in gpus]

    def get(self) -> Leaves:
        with wrappers.lowered():
            return tuple(generator.get_state() for generator in self.generators)

    def set(self, states: Leaves) -> None:
        with wrappers.lowered():
            for generator, state in zip(self.generators, states, strict=True):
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
