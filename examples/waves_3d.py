"""Waveform inversion in three dimensions, on one process or with the grid shared among many.

Under `torchrun --nproc-per-node N`, each process holds a slab of the grid, and none holds it whole.
"""

import os
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import fitting
import revstep
import waves

CELLS, SPONGE, H, DT, STEPS, SHOTS = 44, 8, 10.0, 0.002, 130, 6

# From a function of the three coordinates, each from −1 to 1, to its values on the grid.
Sampler: TypeAlias = Callable[[Callable[[Tensor, Tensor, Tensor], Tensor]], Tensor]


def sampler(device: torch.device) -> Sampler:
    """Each process computes only its own slab."""
    x = torch.linspace(-1, 1, CELLS, device=device)
    if not distributed.is_initialized():
        return lambda function: function(x[:, None, None], x[:, None], x)
    mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
    slab = -(-CELLS // mesh.size())
    own = x[mesh.get_rank() * slab :][:slab]

    def sample(function: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
        values = function(own[:, None, None], x[:, None], x)
        shape, stride = torch.Size([CELLS] * 3), (CELLS**2, CELLS, 1)
        return DTensor.from_local(values, mesh, [Shard(0)], shape=shape, stride=stride)

    return sample


def rock(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    fast = torch.exp(-((x - 0.15) ** 2 + (y - 0.15) ** 2 + z**2) / 0.2**2)
    slow = torch.exp(-((x + 0.15) ** 2 + (y + 0.15) ** 2 + z**2) / 0.2**2)
    return 2000 + 250 * fast - 200 * slow


def sponge(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    width = 2 * SPONGE / CELLS
    dx, dy, dz = (((axis.abs() - 1 + width) / width).relu() for axis in (x, y, z))
    return 0.3 * (dx**2 + dy**2 + dz**2)


def target(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    """One where the speed is sought, falling to zero well short of the sources and receivers."""
    return torch.exp(-(((x**2 + y**2 + z**2) / 0.45**2) ** 3))


def sphere(count: int, device: torch.device) -> Tensor:
    """Cells that are spread evenly over a sphere just inside the sponge, as [3, count]."""
    height = torch.linspace(-1, 1, count + 2)[1:-1]
    angle, radius = 2.4 * torch.arange(count), (1 - height**2).sqrt()
    points = torch.stack([height, radius * angle.cos(), radius * angle.sin()])
    return (CELLS / 2 + (CELLS / 2 - SPONGE) * points).long().to(device)


def records(speed: Tensor, damping: Tensor, source: Tensor, receivers: Tensor) -> Tensor:
    """What the receivers record of one shot. It is the same on every process."""

    def step(state: tuple[Tensor, Tensor], pulse: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        u, before = state
        push = waves.laplacian(u, H, 3).index_put(tuple(source), pulse, accumulate=True)
        after = (2 * u - (1 - damping) * before + scale * push) / (1 + damping)
        return (after, u), u[tuple(receivers)]

    scale, still = (speed * DT) ** 2, torch.zeros_like(damping)
    pulses = waves.ricker(20, 0.06, DT, STEPS)[:, None].to(source.device)
    found: Tensor = revstep.scan(step, (still, still), pulses)[1]
    return found


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def main(argv: Sequence[str] | None = None) -> None:
    args = fitting.arguments(__doc__, "waves_3d.png", 60, argv)
    device = torch.device(args.device)
    if distributed.is_torchelastic_launched():
        if device.type == "cuda":
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    is_first = not distributed.is_initialized() or distributed.get_rank() == 0
    sample = sampler(device)
    truth, damping, sought = sample(rock), sample(sponge), sample(target)
    sources, receivers = sphere(SHOTS, device).split(1, dim=1), sphere(200, device)

    def survey(speed: Tensor) -> Tensor:
        return torch.stack([records(speed, damping, source, receivers) for source in sources])

    observed = survey(truth)
    change = torch.zeros_like(truth).requires_grad_()
    history = fitting.descend(
        lambda: (survey(2000 + sought * change) - observed).square().mean(),
        [change],
        args.iterations,
        15,
        quiet=not is_first,
    )
    speed = 2000 + sought * change.detach()
    error = whole((speed - truth).square().sum()) / whole((2000 - truth).square().sum())
    slices = {"True": whole(truth[..., CELLS // 2]), "Recovered": whole(speed[..., CELLS // 2])}
    if is_first:
        print(f"error {error.sqrt():.6f} of the first")
        fitting.save(args.picture, "speed, m/s", slices, history, cmap="RdBu_r")
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
