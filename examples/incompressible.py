"""Find the force that stirs a disc of dye into a cross, in an incompressible flow.

The Navier–Stokes equations on a periodic, staggered grid: dye and pressure in the cells, and each
velocity on the face before. Every step solves for the pressure by conjugate gradients.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

import fitting
import revstep

CELLS, STEPS, KNOTS = 64, 60, 10
VISCOSITY, DIFFUSIVITY = 0.1, 0.03  # in units in which the cell and the time step are 1
STRONGEST = 0.03  # force

Flow: TypeAlias = tuple[Tensor, Tensor, Tensor]


def laplacian(field: Tensor) -> Tensor:
    return field.roll(1, 0) + field.roll(-1, 0) + field.roll(1, 1) + field.roll(-1, 1) - 4 * field


def divergence(down: Tensor, across: Tensor) -> Tensor:
    return down.roll(-1, 0) - down + across.roll(-1, 1) - across


def midway(field: Tensor, axis: int) -> Tensor:
    """The values half a cell earlier along an axis."""
    return 0.5 * (field + field.roll(1, axis))


def step(flow: Flow, force: Tensor, solve: Callable[..., Tensor] = revstep.solve) -> Flow:
    u, v, dye = flow
    dye = dye + DIFFUSIVITY * laplacian(dye) - divergence(u * midway(dye, 0), v * midway(dye, 1))
    shear = midway(u, 1) * midway(v, 0)
    u = u + VISCOSITY * laplacian(u) - divergence(midway(u, 0).square(), shear) + force[0]
    v = v + VISCOSITY * laplacian(v) - divergence(shear, midway(v, 1).square()) + force[1]
    pressure = solve(laplacian, divergence(u, v))
    return u - pressure + pressure.roll(1, 0), v - pressure + pressure.roll(1, 1), dye


def shapes(device: str) -> tuple[Tensor, Tensor]:
    """The disc, and a cross of the same area."""
    x = torch.linspace(-1, 1, CELLS, device=device)
    down, across = x[:, None].abs(), x.abs()
    disc = torch.sigmoid(25 * (0.45 - torch.hypot(down, across)))
    outside = torch.maximum(torch.minimum(down, across) - 0.15, torch.maximum(down, across) - 0.6)
    return disc, torch.sigmoid(-25 * outside)


def stirred(dye: Tensor, knots: Tensor) -> Tensor:
    """The dye at the end, for a smooth force that has these values on a coarse grid."""
    force = STRONGEST * F.interpolate(knots.tanh()[None], CELLS, mode="bicubic")[0]
    at_rest = torch.zeros_like(dye)
    return revstep.loop(step, (at_rest, at_rest, dye), force, steps=STEPS)[2]


def main(argv: Sequence[str] | None = None) -> None:
    args = fitting.arguments(__doc__, "incompressible.png", 100, argv)
    disc, cross = shapes(args.device)
    knots = torch.zeros(2, KNOTS, KNOTS, device=args.device, requires_grad=True)

    history = fitting.descend(
        lambda: F.mse_loss(stirred(disc, knots), cross), [knots], args.iterations, 0.05
    )
    with torch.no_grad():
        dye = stirred(disc, knots)
    print(f"error {(dye - cross).norm() / (disc - cross).norm():.6f} of the first")
    fields = {"Wanted": cross, "At the start": disc, "Stirred": dye}
    fitting.save(args.picture, "dye", fields, history, cmap="magma")


if __name__ == "__main__":
    main()
