"""A model, not a measurement, of how the 3-D wave scales over many GPUs.

The cells that the middle rank computes, its messages and their bytes are counted from the extents
that the compiler gives it. The machine is the four assumed constants below.
Nothing overlaps.
"""

import math

import torch

import waves
from revstep.compiler.frontend import tracing
from revstep.compiler.frontend.partition import partition
from revstep.compiler.ir.arrays import Kind
from revstep.core import stand_ins
from revstep.core.specs import Spec
from revstep.distributed import extents, indices
from revstep.distributed.halos import boxes
from revstep.distributed.localize import localize
from revstep.distributed.mesh import Rank
from revstep.distributed.placement import place

MEMORY_BYTES_PER_SECOND = 2.4e12
LINK_BYTES_PER_SECOND = 50e9
MESSAGE_SECONDS = 20e-6
EXCHANGE_SECONDS = 300e-6  # on the host

CELLS = 4096
STEP_BYTES = 16 + 28  # for each cell, forward and in reverse
MESHES = ((8, 8), (16, 16), (32, 32))


def step(state, scale):
    u, before = state
    return 2 * u - before + scale * waves.laplacian(u, 1, 3), u


def counts(graph, sizes):
    """The period, the cells held and owned, and one exchange's messages and bytes."""
    shape, split = (CELLS,) * 3, (0, 1, None)
    placed = place(graph, {array.name: split for array in graph.inputs()}, sizes)
    rank = Rank(sizes, tuple(size // 2 for size in sizes))
    period = extents.choose_period(placed, rank, ())
    local = localize(placed, rank, (), period, torch.device("cpu"))
    messages = received = 0
    for peer in set(rank.peers()) - {rank}:
        ghosts = [
            math.prod(part.stop - part.start for part in box[1:])
            for name in ((Kind.STATE, 0), (Kind.STATE, 1))
            for box in boxes(local.needed[name], peer.owned(shape, split), local.held[name])
        ]
        messages += bool(ghosts)
        received += 4 * sum(ghosts)
    held = math.prod(indices.shape_of(local.held[Kind.STATE, 0]))
    return period, held, math.prod(map(len, rank.owned(shape, split))), messages, received


def main():
    spec = Spec((CELLS,) * 3, torch.float32, torch.device("cpu"))
    # The third leaf stands for the parameter, as only the state is traced on stand-ins here.
    state = tuple(stand_ins.empty(spec) for _ in range(3))
    traced = tracing.trace(lambda s: (*step(s[:2], s[2]), s[2]), state)
    graph = partition(traced.trace, strong_zero=False).whole
    print("| GPUs | Steps to an exchange | Messages | MiB received | ms per step | Efficiency |")
    for sizes in MESHES:
        period, held, owned, messages, received = counts(graph, sizes)
        exchange = EXCHANGE_SECONDS + messages * MESSAGE_SECONDS + received / LINK_BYTES_PER_SECOND
        seconds = held * STEP_BYTES / MEMORY_BYTES_PER_SECOND + 2 * exchange / period
        efficiency = owned * STEP_BYTES / MEMORY_BYTES_PER_SECOND / seconds
        row = (f"{math.prod(sizes):,}", period, messages, f"{received / 2**20:.0f}")
        print("|", *(f"{cell} |" for cell in (*row, f"{seconds * 1e3:.1f}", f"{efficiency:.0%}")))


if __name__ == "__main__":
    main()
