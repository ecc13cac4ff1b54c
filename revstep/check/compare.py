"""Compares a computation done by revstep with the same one in plain PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import torch
from torch import Tensor

import revstep
from revstep.core.backends import Backend

# Values and gradients, by the names that a failure gives them.
Named: TypeAlias = Mapping[str, Tensor]

# Relative to a tensor's largest value. They allow for sums in another order, and little more.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-4}


class CheckError(Exception):
    """A wrong value, or a step that did not run as it should have."""


class SkippedError(Exception):
    """The case does not apply to the target."""


class Target(NamedTuple):
    """`backend` is never "auto": a named back end runs or raises, so no fallback can pass."""

    device: str
    backend: Backend

    @classmethod
    def of(cls, device: str, backend: Backend) -> Self:
        if backend == "auto":
            fastest: dict[str, Backend] = {"cpu": "c", "cuda": "triton"}
            backend = fastest.get(device.partition(":")[0], "torch")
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
        """Takes `explain`'s arguments."""
        if self.backend == "torch":
            return
        plan = revstep.explain(*args, backend=self.backend, **options)
        if plan.backend != self.backend or (wholly and plan.unfused):
            raise CheckError(f"the step did not fuse: {plan.unfused}")
        if not wholly and not plan.unfused:
            raise CheckError("the step fused wholly, so nothing ran between kernels")


def plain_loop(step: Callable[..., Any], state: Any, *args: Any, steps: int) -> Any:
    for _ in range(steps):
        state = step(state, *args)
    return state


def with_gradients(outputs: Named, inputs: Named) -> Named:
    """The outputs, and the inputs' gradients for cotangents that are the same on every call."""
    noise = torch.Generator().manual_seed(1)
    cotangents = [(0.5 + torch.rand(y.shape, generator=noise)).to(y) for y in outputs.values()]
    gradients = torch.autograd.grad(list(outputs.values()), list(inputs.values()), cotangents)
    names = (f"gradient of {name}" for name in inputs)
    return {**outputs, **dict(zip(names, gradients, strict=True))}


def assert_close(
    pairs: Sequence[tuple[Named, Named]], tolerance: float | None = None, cellwise: bool = False
) -> str:
    """Hold each of ours to the one expected. Returns the largest error, in words.

    An error is relative to the tensor's largest finite value or, if `cellwise`, to the cell's own.
    """
    worst, faults = 0.0, []
    for ours, expected in pairs:
        for name, want in expected.items():
            got = ours[name]
            if (got.shape, got.dtype, got.device) != (want.shape, want.dtype, want.device):
                faults.append(f"{name} is {_layout(got)}, not {_layout(want)}")
                continue
            allowed = TOLERANCE[want.dtype] if tolerance is None else tolerance
            got, want = got.detach().cpu().double(), want.detach().cpu().double()
            errors = _errors(got, want, cellwise)
            cell = tuple(map(int, torch.unravel_index(errors.argmax(), errors.shape)))
            worst = max(worst, float(errors[cell]))
            if errors[cell] > allowed:
                faults.append(
                    f"{name}{list(cell) or ''} is {got[cell]:.17g}, not {want[cell]:.17g} "
                    f"({int((errors > allowed).sum())} of {errors.numel()} values are off by more "
                    f"than {allowed:.0e})"
                )
    if faults:
        raise CheckError("\n".join(faults))
    return f"error {worst:.0e}"


def _errors(got: Tensor, want: Tensor, cellwise: bool) -> Tensor:
    """Infinite where either has a NaN or an infinity that the other lacks."""
    size = want.abs() if cellwise else want.nan_to_num(0, 0, 0).abs().max()
    errors = ((got - want).abs() / size).nan_to_num(torch.inf, torch.inf)
    return errors.masked_fill((got == want) | (got.isnan() & want.isnan()), 0)


def _layout(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
