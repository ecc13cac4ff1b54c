"""The demonstration problem: a Gaussian pulse on [−1, 1]², in a velocity that depends on it.

c₀ = exp(−(x² + y²)/0.1)        u = U·(s + 0.5·tanh c₀)        J = Σ c² after the last step
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

SPEED = 0.5  # U
KAPPA = 0.01
DT = 0.001
COUPLING = 0.1  # the flux's velocity is u·(1 + COUPLING·c)

# (n, steps, s): J, ∂J/∂U, ∂J/∂κ and Σ ∂J/∂c₀, by complex-step differentiation in NumPy.
EXPECTED = {
    (64, 229, 0.5): (155.519786230723, -0.640296902456914, -1.4283658771829, 623.152568322859),
    (128, 500, 0.5): (632.652404643855, -1.33117651066139, -3.13172940185692, 2532.90801749951),
    (256, 500, 0.5): (2552.79270847719, -1.33460627842235, -3.13913979759396, 10213.3602111046),
    (64, 229, -0.2): (155.758192623805, -0.176025803006604, -1.43336919776124, 623.356889562317),
}


class Result(NamedTuple):
    """J, and its derivatives with respect to c₀, U and κ."""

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


def plain_step(c: Tensor, u: Tensor, kappa: Tensor, dt: Tensor | float) -> Tensor:
    """One step of `advection_diffusion` as a user would write it, with upwind fluxes."""
    c_xp = c.roll(-1, -2)
    c_yp = c.roll(-1, -1)
    v = u * (1 + COUPLING * c)
    fx = v * c.where(v > 0, c_xp)
    fy = v * c.where(v > 0, c_yp)
    advected = (fx - fx.roll(1, -2)) + (fy - fy.roll(1, -1))
    return c - dt * advected + dt * kappa * (c_xp + c.roll(1, -2) + c_yp + c.roll(1, -1) - 4 * c)


def plain_loop(
    c: Tensor,
    u: Tensor,
    kappa: Tensor,
    dt: Tensor | float,
    steps: int,
    step: Callable[..., Tensor] = plain_step,
) -> Tensor:
    """The last state, from a Python loop that autograd records in full."""
    for _ in range(steps):
        c = step(c, u, kappa, dt)
    return c


def value_and_gradient(
    solve: Callable[[Tensor, Tensor, Tensor, float, int], Tensor],
    c0: Tensor,
    speed: Tensor,
    kappa: Tensor,
    steps: int,
    s: float = 0.5,
) -> Result:
    """J and its derivatives, where `solve(c, u, kappa, dt, steps)` gives the last state.

    With s = −0.2, u has both signs.
    """
    u = speed * (s + 0.5 * torch.tanh(c0))
    value = solve(c0, u, kappa, DT, steps).square().sum()
    return Result(value.detach(), *torch.autograd.grad(value, (c0, speed, kappa)))
