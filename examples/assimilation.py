"""4D-Var: recover a basin's first surface from a few noisy gauges, read at irregular times.

The waves are high enough to change the stable time step, so the solver chooses each one as it
goes. How many steps lie between two readings then depends on the surface that is being fitted.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fitting
import revstep
from shallow_water import hill

CELLS, READINGS, GAUGES = 64, 16, 100
DURATION, COURANT = 90.0, 0.4  # in units in which gravity, the cell and the mean depth are 1
NOISE, SMOOTHNESS = 0.002, 0.3


class Water(NamedTuple):
    height: Tensor
    u: Tensor
    v: Tensor
    time_left: Tensor  # until the next reading
    steps: Tensor


@revstep.compile
def is_before_reading(water: Water) -> Tensor:
    return water.time_left > 0


@revstep.compile
def step(water: Water) -> Water:
    """The longest stable step that does not pass the next reading."""
    height, u, v, time_left, steps = water
    depth = 1 + height
    fastest = depth.amax().sqrt() + torch.maximum(u.abs().amax(), v.abs().amax())
    dt = torch.minimum(COURANT / fastest, time_left)
    across = u * torch.where(u > 0, depth[:-1], depth[1:])
    along = v * torch.where(v > 0, depth[:, :-1], depth[:, 1:])
    outflow = F.pad(across, (0, 0, 1, 1)).diff(dim=0) + F.pad(along, (1, 1)).diff(dim=1)
    height = height - dt * outflow
    u, v = u - dt * height.diff(dim=0), v - dt * height.diff(dim=1)
    return Water(height, u, v, time_left - dt, steps + 1)


def forecast(height: Tensor, times: Tensor, gauges: Tensor) -> tuple[Tensor, Tensor]:
    """The heights at each time's own gauges, and the count of steps to the last."""
    at_rest = height.new_zeros(CELLS - 1, CELLS), height.new_zeros(CELLS, CELLS - 1)
    water = Water(height, *at_rest, height.new_zeros(()), height.new_zeros(()))
    readings = []
    for wait, cells in zip(times.diff(prepend=times.new_zeros(1)), gauges, strict=True):
        water = revstep.while_loop(is_before_reading, step, water._replace(time_left=wait))
        readings.append(water.height.flatten()[cells])
    return torch.stack(readings), water.steps


def main(argv: Sequence[str] | None = None) -> None:
    args = fitting.arguments(__doc__, "assimilation.png", 120, argv)
    torch.manual_seed(0)
    truth = 0.5 * hill(CELLS, 0.3, 0.35, 0.12) + 0.3 * hill(CELLS, 0.75, 0.7, 0.08)
    truth = (truth - 0.25 * hill(CELLS, 0.35, 0.8, 0.1)).to(args.device)
    times = (DURATION * torch.rand(READINGS)).sort().values.to(args.device)
    gauges = torch.randint(CELLS**2, (READINGS, GAUGES)).to(args.device)
    observed, _ = forecast(truth, times, gauges)
    observed += NOISE * torch.randn_like(observed)
    height = torch.zeros_like(truth, requires_grad=True)
    counts = []

    def loss() -> Tensor:
        readings, steps = forecast(height, times, gauges)
        counts.append(steps)
        rough = height.diff(2, 0).square().mean() + height.diff(2, 1).square().mean()
        return F.mse_loss(readings, observed) + SMOOTHNESS * rough

    history = fitting.descend(loss, [height], args.iterations, 0.02)
    print(f"error {(height - truth).norm() / truth.norm():.6f} of the first")
    print(f"{counts[0]:.0f} steps from the first guess, and {counts[-1]:.0f} from the last")
    fields = {"True first surface": truth, "Recovered": height}
    fitting.save(args.picture, "height", fields, history, cmap="viridis")


if __name__ == "__main__":
    main()
