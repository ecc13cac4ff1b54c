"""Compares a computation done by revstep with the same one in plain PyTorch."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

# Values and gradients, by the names that a failure gives them.
Named: TypeAlias = Mapping[str, Tensor]

# Relative to a tensor's largest value. They allow for sums in another order, and little more.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-4}


class CheckError(Exception):
    """A wrong value, or a step that did not run as it should have."""


class Comparison(NamedTuple):
    """Tensors from revstep, and those of the same names from plain PyTorch."""

    actual: Named
    expected: Named


def with_gradients(outputs: Named, inputs: Named) -> Named:
    """The outputs, and the inputs' gradients for cotangents that are the same on every call."""
    noise = torch.Generator().manual_seed(1)
    cotangents = [(0.5 + torch.rand(y.shape, generator=noise)).to(y) for y in outputs.values()]
    gradients = torch.autograd.grad(list(outputs.values()), list(inputs.values()), cotangents)
    names = (f"gradient of {name}" for name in inputs)
    return {**outputs, **dict(zip(names, gradients, strict=True))}


def values_and_gradients(actual: Named, expected: Named, inputs: Named) -> Comparison:
    """The comparison of two sets of outputs, and of the gradients that each gives `inputs`."""
    return Comparison(with_gradients(actual, inputs), with_gradients(expected, inputs))


def assert_close(
    *comparisons: Comparison, tolerance: float | None = None, cellwise: bool = False
) -> str:
    """Raise CheckError, naming every tensor that is wrong. Else return the largest error, in words.

    An error is relative to the tensor's largest finite value or, if `cellwise`, to the cell's own.
    """
    worst = 0.0
    faults = []
    for comparison in comparisons:
        for name, expected in comparison.expected.items():
            allowed = TOLERANCE[expected.dtype] if tolerance is None else tolerance
            try:
                error = _largest_error(
                    name, comparison.actual[name], expected, allowed, cellwise=cellwise
                )
            except CheckError as fault:
                faults.append(str(fault))
            else:
                worst = max(worst, error)
    if faults:
        raise CheckError("\n".join(faults))
    return f"error {worst:.0e}"


def _largest_error(
    name: str, actual: Tensor, expected: Tensor, allowed: float, *, cellwise: bool
) -> float:
    """One tensor's. If it is more than `allowed`, raise CheckError with the worst cell."""
    if _layout(actual) != _layout(expected):
        raise CheckError(f"{name} is {_layout(actual)}, not {_layout(expected)}")
    actual = actual.detach().cpu().double()
    expected = expected.detach().cpu().double()
    errors = _relative_errors(actual, expected, cellwise=cellwise)
    cell = tuple(map(int, torch.unravel_index(errors.argmax(), errors.shape)))
    if errors[cell] > allowed:
        place = f"{name}{list(cell)}" if cell else name
        raise CheckError(
            f"{place} is {actual[cell]:.17g}, not {expected[cell]:.17g} "
            f"({int((errors > allowed).sum())} of {errors.numel()} values are off by more "
            f"than {allowed:.0e})"
        )
    return float(errors[cell])


def _relative_errors(actual: Tensor, expected: Tensor, *, cellwise: bool) -> Tensor:
    """Each cell's error. It is infinite where one has a NaN or an infinity that the other lacks."""
    if cellwise:
        scale = expected.abs()
    else:
        scale = expected.nan_to_num(nan=0, posinf=0, neginf=0).abs().max()
    errors = ((actual - expected).abs() / scale).nan_to_num(nan=torch.inf, posinf=torch.inf)
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    return errors.masked_fill(same, 0)


def _layout(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
