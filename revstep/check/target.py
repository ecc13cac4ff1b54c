"""The device and the back end that are being checked, and problems of the right size for them."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from revstep.api.explain import explain
from revstep.check.compare import CheckError
from revstep.core.backends import Backend

_FASTEST: dict[str, Backend] = {"cpu": "c", "cuda": "triton"}


class SkippedError(Exception):
    """The case does not apply to the target."""


class Target(NamedTuple):
    """A device, and the back end that is to run on it.

    That is never "auto": a named back end runs or raises, so no fallback can pass for it.
    """

    device: str
    backend: Backend

    @classmethod
    def of(cls, device: str, backend: Backend) -> Self:
        """The target of the command's flags, with the device's fastest back end for "auto"."""
        if backend == "auto":
            device_type = device.partition(":")[0]
            backend = _FASTEST.get(device_type, "torch")
        return cls(device, backend)

    @property
    def interpreted(self) -> bool:
        """Whether this is Triton's interpreter, which takes milliseconds for each program."""
        return self.backend == "triton" and not self.device.startswith("cuda")

    @property
    def grid(self) -> tuple[int, int]:
        """Prime and unequal extents, enough for several threads or programs."""
        return (11, 19) if self.interpreted else (131, 67)

    def uniform(
        self, low: float, high: float, *shape: int, dtype: torch.dtype = torch.float64
    ) -> Tensor:
        """A random tensor that requires a gradient, with the same values on every device."""
        if dtype == torch.float64 and self.device.startswith("mps"):
            raise SkippedError("the device has no float64")
        values = low + (high - low) * torch.rand(shape, dtype=dtype)
        return values.to(self.device).requires_grad_()

    def require_fused(self, *args: Any, wholly: bool = True, **options: Any) -> None:
        """Raise unless a step fuses wholly or, if not `wholly`, only in part.

        The other arguments are `explain`'s. Nothing is asked of the back end "torch".
        """
        if self.backend == "torch":
            return
        plan = explain(*args, backend=self.backend, **options)
        if plan.backend != self.backend or (wholly and plan.unfused):
            raise CheckError(f"the step did not fuse: {plan.unfused}")
        if not wholly and not plan.unfused:
            raise CheckError("the step fused wholly, so nothing ran between kernels")
