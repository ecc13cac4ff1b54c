"""Recover the floor of a walled basin from the height of its surface.

The shallow-water equations on a staggered grid: heights in the cells, velocities on inner faces.
"""

from collections.abc import Sequence
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

import fitting
import revstep

CELLS, STEPS, EVERY = 96, 400, 20
COURANT, DRAG = 0.4, 0.001  # in units in which gravity, the cell and the mean depth are 1

Water: TypeAlias = tuple[Tensor, Tensor, Tensor]


def step(water: Water, floor: Tensor) -> Water:
    height, u, v = water
    depth = height - floor
    across = u * torch.where(u > 0, depth[:-1], depth[1:])
    along = v * torch.where(v > 0, depth[:, :-1], depth[:, 1:])
    outflow = F.pad(across, (0, 0, 1, 1)).diff(dim=0) + F.pad(along, (1, 1)).diff(dim=1)
    height = height - COURANT * outflow
    u = (1 - DRAG) * u - COURANT * height.diff(dim=0)
    v = (1 - DRAG) * v - COURANT * height.diff(dim=1)
    return height, u, v


def hill(cells: int, row: float, column: float, width: float) -> Tensor:
    x = torch.linspace(0, 1, cells)
    return torch.exp(-((x[:, None] - row) ** 2 + (x - column) ** 2) / width**2)


def basin(cells: int, device: str) -> tuple[Water, Tensor]:
    """Water at rest with two mounds on it, and the true floor."""
    height = (0.05 * (hill(cells, 0.15, 0.2, 0.08) + hill(cells, 0.8, 0.9, 0.08))).to(device)
    floor = 0.35 * hill(cells, 0.35, 0.65, 0.15) - 0.25 * hill(cells, 0.7, 0.3, 0.12) - 1
    at_rest = (height.new_zeros(cells - 1, cells), height.new_zeros(cells, cells - 1))
    return (height, *at_rest), floor.to(device)


def surfaces(water: Water, floor: Tensor) -> Tensor:
    def observed(water: Water, _: None) -> tuple[Water, Tensor]:
        water = step(water, floor)
        return water, water[0]

    heights: Tensor = revstep.scan(observed, water, None, steps=STEPS, every=EVERY)[1]
    return heights


def main(argv: Sequence[str] | None = None) -> None:
    args = fitting.arguments(__doc__, "shallow_water.png", 600, argv)
    water, truth = basin(CELLS, args.device)
    observed, floor = surfaces(water, truth), torch.full_like(truth, -1).requires_grad_()

    def loss() -> Tensor:
        rough = floor.diff(dim=0).square().mean() + floor.diff(dim=1).square().mean()
        return F.mse_loss(surfaces(water, floor), observed) + 1e-5 * rough

    history = fitting.descend(loss, [floor], args.iterations, 0.01)
    print(f"error {(floor - truth).norm() / (truth + 1).norm():.6f} of the first")
    fitting.save(
        args.picture, "floor", {"True": truth, "Recovered": floor}, history, cmap="terrain"
    )


if __name__ == "__main__":
    main()
