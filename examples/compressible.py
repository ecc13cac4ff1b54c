"""A tracer drifting and spreading in compressible air: seven fields on a periodic C-grid, WENO5-Z
fluxes and SSP-RK3, as an ordinary PyTorch step.

Prints J = ∫C² at time 1, and its derivatives by the pulse's height, its width and the wind.
"""

import argparse
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import revstep

R_DRY, R_VAPOUR = 8.314462618 / 0.02897, 8.314462618 / 0.018015
P0, GRAVITY, KAPPA, EPSILON = 1e5, 9.81, 40.0, 9.99999993922529e-9
X, Y = -2, -1


class Air(NamedTuple):
    """Face i lies between cells i − 1 and i."""

    mx: Tensor  # momentum on x-faces
    my: Tensor  # on y-faces
    mz: Tensor
    density: Tensor  # of dry air
    heat: Tensor
    vapour: Tensor
    tracer: Tensor


def at(f: Tensor, k: int, axis: int) -> Tensor:
    return f.roll(-k, axis) if k else f


def weno(f: Tensor, speed: Tensor, axis: int, k: int = 0) -> Tensor:
    """f midway between its entries k − 1 and k, from upwind."""
    near, forward = [at(f, k + i, axis) for i in range(-3, 3)], speed > 0
    f1, f2, f3, f4, f5 = (torch.where(forward, near[i], near[5 - i]) for i in range(5))
    b0 = 13 / 4 * (f3 - 2 * f4 + f5) ** 2 + 3 / 4 * (3 * f3 - 4 * f4 + f5) ** 2
    b1 = 13 / 4 * (f2 - 2 * f3 + f4) ** 2 + 3 / 4 * (f2 - f4) ** 2
    b2 = 13 / 4 * (f1 - 2 * f2 + f3) ** 2 + 3 / 4 * (f1 - 4 * f2 + 3 * f3) ** 2
    tau = (b0 - b2).abs()
    a0 = 0.3 * (1 + (tau / (b0 + EPSILON)) ** 2)
    a1 = 0.6 * (1 + (tau / (b1 + EPSILON)) ** 2)
    a2 = 0.1 * (1 + (tau / (b2 + EPSILON)) ** 2)
    p0, p1, p2 = 2 * f3 + 5 * f4 - f5, 5 * f3 - f2 + 2 * f4, 2 * f1 - 7 * f2 + 11 * f3
    return (a0 * p0 + a1 * p1 + a2 * p2) / (6 * (a0 + a1 + a2))


def centred(f: Tensor, axis: int, k: int = 0) -> Tensor:
    inner = at(f, k - 1, axis) + at(f, k, axis)
    return (7 * inner - at(f, k - 2, axis) - at(f, k + 1, axis)) / 12


def on_face(f: Tensor, axis: int) -> Tensor:
    return (f + at(f, -1, axis)) / 2


def tendencies(air: Air, h: float) -> Air:
    mx, my, mz, density, heat, vapour, tracer = air
    rho = density + vapour
    u, v = mx / on_face(density, X), my / on_face(density, Y)
    w, theta, q = mz / density, heat / density, vapour / rho
    r, cp = (1 - q) * R_DRY + q * R_VAPOUR, 1005 * (1 - q) + 1850 * q
    pressure = P0 * (rho * r * theta / P0) ** (cp / (cp - r))

    def inflow(fx: Tensor, fy: Tensor) -> Tensor:
        return ((fx - at(fx, 1, X)) + (fy - at(fy, 1, Y))) / h

    def momentum(own: Tensor, other: Tensor, speed: Tensor, along: int, across: int) -> Tensor:
        a, b = centred(own, along, 1), centred(other, along)
        at_centres, at_corners = a * weno(speed, a, along, 1) + pressure, b * weno(speed, b, across)
        return (
            at(at_centres, -1, along) - at_centres + (at_corners - at(at_corners, 1, across))
        ) / h

    def scalar(s: Tensor, carrier: Tensor) -> Tensor:
        fx, fy = (
            on_face(carrier, axis)
            * (speed * weno(s, speed, axis) - KAPPA / h * (s - at(s, -1, axis)))
            for speed, axis in ((u, X), (v, Y))
        )
        return inflow(fx, fy)

    return Air(
        momentum(mx, my, u, X, Y),
        momentum(my, mx, v, Y, X),
        inflow(mx * weno(w, mx, X), my * weno(w, my, Y)) - GRAVITY * rho,
        inflow(mx, my),
        scalar(theta, density),
        scalar(q, rho),
        scalar(tracer / rho, rho),
    )


Rates = Callable[[Air, float], Air]


def step(start: Air, h: float, dt: float, rates: Rates = tendencies, cold: bool = False) -> Air:
    """`cold` takes the first stage's tendencies to be zero."""
    air = start if cold else Air(*(f + dt * g for f, g in zip(start, rates(start, h), strict=True)))
    for weight in (1 / 4, 2 / 3):
        fields = zip(start, air, rates(air, h), strict=True)
        air = Air(*((1 - weight) * f0 + weight * (f + dt * g) for f0, f, g in fields))
    return air


def step_count(n: int) -> int:
    return math.ceil((math.sqrt(1.4 * 287 * 300) + 10) / (0.5 * 200 / n))


def value_and_gradient(
    n: int,
    cold: bool = False,
    device: str = "cpu",
    loop: Callable[..., Air] = revstep.loop,
    steps: int | None = None,
) -> tuple[float, ...]:
    """J, and its derivatives by height, width and wind. `steps` stops the run short."""
    knobs = torch.tensor([2.0, 20, 10], dtype=torch.float64, device=device, requires_grad=True)
    (height, width, wind), h, dt = knobs, 200 / n, 1 / step_count(n)
    x = (torch.arange(n).to(knobs.detach()) + 0.5) * h - 100
    pulse = height * torch.exp(-(x[:, None] ** 2 + x**2) / (2 * width**2))
    zero = torch.zeros_like(pulse)
    air = Air(zero + wind, zero, zero, zero + 1, zero + 300, zero, pulse)
    if cold:
        air = step(air, h, dt, cold=True)
    air = loop(step, air, h, dt, steps=(steps or step_count(n)) - cold)
    value = h**2 * air.tracer.square().sum()
    return value.item(), *torch.autograd.grad(value, knobs)[0].tolist()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=64, help="cells along each side")
    parser.add_argument("--cold", action="store_true", help="start with tendencies of zero")
    devices = ["cpu", *["cuda"] * torch.cuda.is_available()]
    parser.add_argument("--device", choices=devices, default=devices[-1])
    args = parser.parse_args(argv)
    if args.size < 1:
        parser.error("--size must be at least 1")
    for name in ("first call", "second call"):
        start = time.perf_counter()
        figures = value_and_gradient(args.size, args.cold, args.device)
        print(f"{name:<13}{time.perf_counter() - start:.3f} s", flush=True)
    for name, figure in zip(("J", "dJ/dheight", "dJ/dwidth", "dJ/dwind"), figures, strict=True):
        print(f"{name:<13}{figure:.15g}")


if __name__ == "__main__":
    main()
