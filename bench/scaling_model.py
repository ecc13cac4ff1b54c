"""A model, not a measurement, of how the 3-D wave scales over many GPUs.

The cells that the middle rank computes, its messages and their bytes are counted from the extents
that the compiler gives it. The machine is the four assumed constants below.
"""

import math
from collections import Counter
from typing import NamedTuple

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


class Counts(NamedTuple):
    """Those of the middle rank. `held` has the cells of each of its blocks, its middle first."""

    period: int
    held: list[int]
    owned: int
    messages: int
    received_bytes: int


def counts(graph, sizes, overlaps):
    shape, split = (CELLS,) * 3, (0, 1, None)
    placed = place(graph, {array.name: split for array in graph.inputs()}, sizes)
    rank = Rank(sizes, tuple(size // 2 for size in sizes))
    period = extents.choose_period(placed, sizes, ())
    rims = extents.ghosts(placed, sizes, (), period).depths if overlaps else (0, 0)
    held, received = [], Counter()
    for block in rank.blocks(rims):
        local = localize(placed, block, (), period, torch.device("cpu"))
        held.append(math.prod(indices.shape_of(local.held[Kind.STATE, 0])))
        for peer in set(rank.peers()) - {rank}:
            for name in ((Kind.STATE, 0), (Kind.STATE, 1)):
                for box in boxes(local.needed[name], peer.owned(shape, split), local.held[name]):
                    received[peer] += 4 * math.prod(part.stop - part.start for part in box[1:])
    owned = math.prod(map(len, rank.owned(shape, split)))
    return Counts(period, sorted(held, reverse=True), owned, len(received), received.total())


def step_seconds(found):
    """Those of a forward and a reverse step. A single block hides none of an exchange."""
    transfer = found.messages * MESSAGE_SECONDS + found.received_bytes / LINK_BYTES_PER_SECOND
    exchanges = 2 * (EXCHANGE_SECONDS + transfer) / found.period
    middle, *rims = (cells * STEP_BYTES / MEMORY_BYTES_PER_SECOND for cells in found.held)
    return max(middle, exchanges) + sum(rims) if rims else middle + exchanges


def main():
    spec = Spec((CELLS,) * 3, torch.float32, torch.device("cpu"))
    # The third leaf stands for the parameter, as only the state is traced on stand-ins here.
    state = tuple(stand_ins.empty(spec) for _ in range(3))
    traced = tracing.trace(lambda s: (*step(s[:2], s[2]), s[2]), state)
    graph = partition(traced.trace, strong_zero=False).whole
    print("| GPUs | Steps to an exchange | Messages | MiB received | Efficiency | Overlapped |")
    for sizes in MESHES:
        whole, cut = (counts(graph, sizes, overlaps) for overlaps in (False, True))
        ideal = whole.owned * STEP_BYTES / MEMORY_BYTES_PER_SECOND
        row = [f"{math.prod(sizes):,}", whole.period, whole.messages]
        row.append(f"{whole.received_bytes / 2**20:.0f}")
        row += [f"{ideal / step_seconds(found):.0%}" for found in (whole, cut)]
        print("|", *(f"{cell} |" for cell in row))


if __name__ == "__main__":
    main()
