"""The demonstration problem: a Gaussian pulse on [−1, 1]², in a velocity that depends on it.

c₀ = exp(−(x² + y²)/0.1)        u = U·(s + 0.5·tanh c₀)        J = Σ c² after the last step
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

SPEED, KAPPA, DT = 0.5, 0.01, 0.001


class Result(NamedTuple):
    value: Tensor
    d_c0: Tensor
    d_speed: Tensor
    d_kappa: Tensor

    def summary(self) -> tuple[float, ...]:
        """J, ∂J/∂U, ∂J/∂κ and Σ ∂J/∂c₀."""
        return tuple(map(float, (self.value, self.d_speed, self.d_kappa, self.d_c0.sum())))


def inputs(n: int, dtype: torch.dtype, device: torch.device | str) -> tuple[Tensor, ...]:
    """c₀, U and κ, each requiring a gradient."""
    x = torch.linspace(-1, 1, n, dtype=dtype, device=device)
    c0 = torch.exp(-(x[:, None] ** 2 + x**2) / 0.1)
    return tuple(t.requires_grad_() for t in (c0, x.new_tensor(SPEED), x.new_tensor(KAPPA)))


def value_and_gradient(
    solve: Callable[[Tensor, Tensor, Tensor, float, int], Tensor],
    c0: Tensor,
    speed: Tensor,
    kappa: Tensor,
    steps: int,
    s: float = 0.5,
) -> Result:
    """`solve(c, u, kappa, dt, steps)` gives the last state. s = −0.2 gives u both signs."""
    u = speed * (s + 0.5 * torch.tanh(c0))
    value = solve(c0, u, kappa, DT, steps).square().sum()
    return Result(value.detach(), *torch.autograd.grad(value, (c0, speed, kappa)))
