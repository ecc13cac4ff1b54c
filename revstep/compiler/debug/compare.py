"""Says how two sets of results differ, beyond rounding."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from revstep.core.tensors import as_real

_K = TypeVar("_K")

# As a share of a result's largest finite magnitude, or of 1 if that is larger.
_FLOAT64_TOLERANCE = 1e-9
_TOLERANCE = 1e-3


def difference(actual: Tensor, expected: Tensor) -> str | None:
    """The first cell in which two tensors of one size differ, with both its values."""
    if expected.numel() == 0:
        return None
    actual, expected = as_real(actual), as_real(expected)
    tolerance = _FLOAT64_TOLERANCE if expected.dtype == torch.float64 else _TOLERANCE
    expected = expected.detach().cpu().double()
    actual = actual.detach().cpu().double().reshape(expected.shape)
    scale = max(1.0, float(expected.abs().nan_to_num(0, posinf=0).max()))
    wrong = ~torch.isclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
    if not wrong.any():
        return None
    cell = tuple(wrong.nonzero()[0].tolist())
    return (
        f"is {float(actual[cell]):.9g} at {list(cell)}, and should be {float(expected[cell]):.9g}"
    )


def first_difference(
    actual: Mapping[_K, Tensor], expected: Mapping[_K, Tensor]
) -> tuple[_K, str] | None:
    """The first result that differs, and how. One that is missing counts as zeros."""
    for key, wanted in expected.items():
        found = difference(actual.get(key, torch.zeros_like(wanted)), wanted)
        if found is not None:
            return key, found
    return None


def random_like(tensor: Tensor) -> Tensor:
    """A cotangent for a tensor: the same for any of its size, and drawn by no user's generator."""
    if tensor.is_complex():
        return torch.view_as_complex(random_like(as_real(tensor.detach())))
    generator = torch.Generator().manual_seed(tensor.numel())
    values = torch.randn(tensor.numel(), dtype=torch.float64, device="cpu", generator=generator)
    return values.view(tensor.shape).to(tensor)


def vjp(
    results: Sequence[Tensor], sources: Mapping[_K, Tensor], cotangents: Sequence[Tensor]
) -> dict[_K, Tensor]:
    """Autograd's gradient of each source, which is zero if the results do not depend on it."""
    pairs = [pair for pair in zip(results, cotangents, strict=True) if pair[0].requires_grad]
    if not pairs or not sources:
        return {key: torch.zeros_like(source) for key, source in sources.items()}
    outputs, seeds = zip(*pairs, strict=True)
    gradients = torch.autograd.grad(
        outputs, list(sources.values()), seeds, retain_graph=True, materialize_grads=True
    )
    return dict(zip(sources, gradients, strict=True))
