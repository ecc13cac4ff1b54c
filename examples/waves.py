"""Waveform inversion: recover a rock's speed of sound from what receivers around it record.

Under `torchrun --nproc-per-node N`, each process takes its share of the shots.
"""

import math
import os
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel

import fitting
import revstep

CELLS, SPONGE, H, DT, STEPS, SHOTS = 88, 20, 10.0, 0.002, 400, 8


def laplacian(u: Tensor, h: float, rank: int = 2) -> Tensor:
    """Fourth order, along the last `rank` axes, with zeros outside the grid."""
    total = -2.5 * rank / h**2 * u
    for axis in range(-rank, 0):
        wide = F.pad(u, (0, 0) * (-1 - axis) + (2, 2))
        far, near, _, ahead, beyond = (wide.narrow(axis, k, u.shape[axis]) for k in range(5))
        total = total + 4 / 3 / h**2 * (near + ahead) - 1 / 12 / h**2 * (far + beyond)
    return total


def ricker(frequency: float, peak: float, dt: float, steps: int) -> Tensor:
    phase = (math.pi * frequency * (torch.arange(steps) * dt - peak)) ** 2
    return (1 - 2 * phase) * torch.exp(-phase)


def ring(count: int) -> Tensor:
    """Cells on a circle just inside the sponge, as [2, count]."""
    angle = torch.arange(count) * (2 * math.pi / count)
    return (SPONGE + CELLS / 2 + 0.46 * CELLS * torch.stack([angle.sin(), angle.cos()])).long()


class Survey(torch.nn.Module):
    """Its result is the receivers' records, as [step, shot, receiver]."""

    def __init__(self, speed: Tensor) -> None:
        super().__init__()
        self.speed = torch.nn.Parameter(speed)

    def forward(self, shots: Tensor) -> Tensor:
        speed = F.pad(self.speed[None], (SPONGE,) * 4, "replicate")[0]
        depth = (
            (torch.arange(len(speed)) - (len(speed) - 1) / 2).abs() - CELLS / 2
        ).relu() / SPONGE
        damping = (0.25 * (depth[:, None] ** 2 + depth**2)).to(speed)
        sources = torch.cat([torch.arange(len(shots))[None], ring(SHOTS)[:, shots]]).to(
            speed.device
        )
        rows, columns = ring(64).to(speed.device)

        def step(
            state: tuple[Tensor, Tensor], pulse: Tensor
        ) -> tuple[tuple[Tensor, Tensor], Tensor]:
            u, before = state
            push = laplacian(u, H).index_put(tuple(sources), -pulse, accumulate=True)
            after = (2 * u - (1 - damping) * before + (speed * DT) ** 2 * push) * (
                1 / (1 + damping)
            )
            return (after, u), u[:, rows, columns]

        still = speed.new_zeros(len(shots), *speed.shape)
        records: Tensor = revstep.scan(step, (still, still), ricker(10, 0.11, DT, STEPS).to(speed))[
            1
        ]
        return records


def rock() -> Tensor:
    x = torch.linspace(-1, 1, CELLS)
    lens = ((x[:, None] + 0.3) ** 2 + (x + 0.25) ** 2 < 0.08).float()
    slab = (((x[:, None] - 0.3 + 0.4 * x).abs() < 0.12) & ((x - 0.1).abs() < 0.5)).float()
    return 2000 + 250 * lens - 200 * slab


def misfit(model: torch.nn.Module, shots: Tensor, observed: Tensor) -> Tensor:
    return F.mse_loss(model(shots), observed)


def main(argv: Sequence[str] | None = None) -> None:
    args = fitting.arguments(__doc__, "waves.png", 200, argv)
    rank, ranks, device = 0, 1, torch.device(args.device)
    if distributed.is_torchelastic_launched():
        if device.type == "cuda":
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        if not distributed.is_initialized():
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        rank, ranks = distributed.get_rank(), distributed.get_world_size()
    if SHOTS % ranks:
        raise SystemExit(f"the {SHOTS} shots cannot be shared evenly among {ranks} processes")
    shots, truth = torch.arange(rank, SHOTS, ranks), rock().to(device)
    with torch.no_grad():
        observed = Survey(truth)(shots)
    survey = Survey(torch.full_like(truth, 2000))
    model = DistributedDataParallel(survey) if distributed.is_initialized() else survey
    history = fitting.descend(
        lambda: misfit(model, shots, observed), model.parameters(), args.iterations, 15, rank > 0
    )
    if rank == 0:
        print(f"error {(survey.speed - truth).norm() / (2000 - truth).norm():.6f} of the first")
        fields = {"True": truth, "Recovered": survey.speed}
        fitting.save(args.picture, "speed, m/s", fields, history, cmap="RdBu_r")
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
