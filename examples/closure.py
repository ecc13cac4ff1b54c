"""Train a small network, through a coarse solver of Burgers' equation, to follow a fine one.

The network adds a flux for what the coarse grid cannot resolve. It is small enough to fuse with the
rest of the step.
"""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import fitting
import revstep

COARSE, RATIO, STEPS, COURANT, VISCOSITY = 48, 16, 60, 0.15, 0.04  # in coarse cells and their time


def flux(u: Tensor, viscosity: float) -> Tensor:
    """Through each cell's right face. Where the grid is too coarse, this rings."""
    right = u.roll(-1, -1)
    return (u * u + u * right + right * right) / 6 - viscosity * (right - u)


def fine_step(u: Tensor, _: None) -> tuple[Tensor, Tensor]:
    through = flux(u, VISCOSITY * RATIO)
    u = u - COURANT * (through - through.roll(1, -1))
    return u, u


def coarse_step(u: Tensor, _: None, network: torch.nn.Module | None) -> tuple[Tensor, Tensor]:
    near = torch.stack([u.roll(by, -1) for by in (1, 0, -1, -2)], -1)
    through = flux(u, VISCOSITY) + (0 if network is None else network(near)[..., 0])
    u = u - COURANT * (through - through.roll(1, -1))
    return u, u


def reference(count: int, device: str) -> tuple[Tensor, Tensor]:
    """Random smooth fields and their fine solutions, both averaged over the coarse cells."""
    x = torch.arange(COARSE * RATIO) * (2 * torch.pi / (COARSE * RATIO))
    modes = (torch.randn(count, 1) * (k * x + 7 * torch.rand(count, 1)).sin() for k in (1, 2, 3))
    start = (0.45 * torch.stack(list(modes)).sum(0)).to(device)
    later = revstep.scan(fine_step, start, None, steps=STEPS * RATIO, every=RATIO)[1]
    return F.avg_pool1d(start, RATIO), F.avg_pool1d(later, RATIO)


def main(argv: Sequence[str] | None = None) -> None:
    args = fitting.arguments(__doc__, "closure.png", 500, argv)
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(4, 24), torch.nn.Tanh(), torch.nn.Linear(24, 1))
    torch.nn.init.zeros_(network.to(args.device).get_parameter("2.weight"))

    def solve(start: Tensor, closure: torch.nn.Module | None) -> Tensor:
        backend: Literal["c", "triton"] = "c" if start.is_cpu else "triton"
        later: Tensor = revstep.scan(
            coarse_step, start, None, closure, steps=STEPS, backend=backend
        )[1]
        return later

    start, later = reference(32, args.device)
    history = fitting.descend(
        lambda: F.mse_loss(solve(start, network), later),
        network.parameters(),
        args.iterations,
        0.02,
    )
    start, later = reference(32, args.device)  # unseen in training
    with torch.no_grad():
        bare, closed = solve(start, None), solve(start, network)
    print(f"error {(closed - later).norm() / (bare - later).norm():.6f} of the bare solver's")
    runs = {"Fine, averaged": later, "Coarse": bare, "Coarse, with the closure": closed}
    fields = {title: run[:, 0] for title, run in runs.items()}
    fitting.save(
        args.picture, "u, in space and time", fields, history, cmap="RdBu_r", origin="lower"
    )


if __name__ == "__main__":
    main()
