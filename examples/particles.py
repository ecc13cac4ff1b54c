"""Stir a disc of tracer particles into a star, by fitting an unsteady flow.

Each particle reads the velocity from a coarse grid, at indices that it works out from its own
position. The flow blends a few stream functions as time goes on, so it is free of divergence.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import fitting
import revstep

PARTICLES, STEPS = 4000, 100
NODES, FRAMES = 24, 3  # of the flow's grid along each axis, and in time
PIXELS = 40  # of the picture in which the particles are counted


def corners(position: Tensor, nodes: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For each corner of each particle's cell in the unit square: its row, column and weight."""
    scaled = position * nodes
    low = scaled.floor()
    fraction, low = scaled - low, low.long()
    found = []
    for i in (0, 1):
        for j in (0, 1):
            across = fraction[:, 0] if i else 1 - fraction[:, 0]
            along = fraction[:, 1] if j else 1 - fraction[:, 1]
            found.append(((low[:, 0] + i) % nodes, (low[:, 1] + j) % nodes, across * along))
    return found


def step(position: Tensor, blend: Tensor, velocities: Tensor) -> tuple[Tensor, None]:
    velocity = (blend[:, None, None, None] * velocities).sum(0)
    drift = sum(velocity[i, j] * weight[:, None] for i, j, weight in corners(position, NODES))
    return position + drift / STEPS, None


def stirred(position: Tensor, streams: Tensor) -> Tensor:
    """Where the particles end. The stream functions are smoothed, to keep eddies large."""
    for _ in range(2):
        streams = F.avg_pool2d(F.pad(streams, (1, 1, 1, 1), mode="circular"), 3, stride=1)
    by_row, by_column = (streams.roll(-1, axis) - streams.roll(1, axis) for axis in (1, 2))
    velocities = torch.stack([by_column, -by_row], -1)
    time = torch.linspace(0, FRAMES - 1, STEPS, device=streams.device)
    blends = (1 - (time[:, None] - torch.arange(FRAMES, device=streams.device)).abs()).relu()
    return revstep.scan(step, position, blends, velocities)[0]


def density(position: Tensor) -> Tensor:
    counts = position.new_zeros(PIXELS, PIXELS)
    for i, j, weight in corners(position, PIXELS):
        counts = counts.index_put((i, j), weight, accumulate=True)
    return counts


def blob(lobes: float, device: str) -> Tensor:
    """Particles spread evenly over a star of fixed area. With no lobes it is a disc."""
    number = torch.arange(PARTICLES, device=device)
    turn = number * math.pi * (3 - 5**0.5)
    angle = turn + lobes / 5 * (5 * turn).sin()
    radius = 0.25 * (number / PARTICLES / (1 + lobes * (5 * turn).cos())).sqrt()
    return 0.5 + radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1)


def main(argv: Sequence[str] | None = None) -> None:
    args = fitting.arguments(__doc__, "particles.png", 300, argv)
    start, target = blob(0, args.device), density(blob(0.6, args.device))
    streams = torch.zeros(FRAMES, NODES, NODES, device=args.device, requires_grad=True)

    def loss() -> Tensor:
        difference = (density(stirred(start, streams)) - target)[None]
        fine, coarse = (F.avg_pool2d(difference, n, stride=1).square().mean() for n in (2, 6))
        return fine + coarse

    history = fitting.descend(loss, [streams], args.iterations, 0.02)
    print(f"error {(history[-1] / history[0]) ** 0.5:.6f} of the first")
    fields = {"Wanted": target, "Start": density(start), "End": density(stirred(start, streams))}
    fitting.save(args.picture, "particles in a pixel", fields, history, cmap="magma")


if __name__ == "__main__":
    main()
