"""What can be known of the Triton kernels without a GPU."""

import functools
import itertools
import os
import sys
from pathlib import Path

import torch

import revstep
from revstep.check import workload

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import waves

fused = functools.partial(revstep.loop, backend="triton")


def advection(dtype, size):
    solve = functools.partial(revstep.advection_diffusion, backend="triton")
    workload.value_and_gradient(solve, *workload.inputs(size, dtype, "cpu"), 1)
    return size * size


def generated(dtype, size):
    solve = lambda *args: fused(workload.plain_step, *args[:4], steps=1)  # noqa: E731
    workload.value_and_gradient(solve, *workload.inputs(size, dtype, "cpu"), 1)
    return size * size


def wave(dtype, size):
    u, before, scale = torch.ones(3, size, size, size, dtype=dtype).requires_grad_()
    step = lambda s, scale: (2 * s[0] - s[1] + scale * waves.laplacian(s[0], 1, 3), s[0])  # noqa: E731
    fused(step, (u, before), scale, steps=1)[0].sum().backward()
    return size**3


def gather(dtype, rows):
    """Rows of two entries that read each x once, with weights. A cell is an entry."""
    x, weights = torch.ones(2, 2 * rows, dtype=dtype).requires_grad_()
    offsets, indices = torch.arange(0, 2 * rows + 1, 2), torch.randperm(2 * rows)
    y = revstep.csr_gather(x.detach(), offsets, indices, weights, backend="triton")
    y.backward(torch.ones_like(y))
    return 2 * rows


# Each is compiled at a large size and interpreted at a small one, and returns its count of cells.
SCENARIOS = [(advection, 4096, 64), (generated, 4096, 64), (wave, 256, 16), (gather, 4096, 512)]


def main():
    os.environ["TRITON_INTERPRET"] = "1"  # to count traffic; compiling happens in other processes
    from tests.harness.compiled import compile_launches
    from tests.harness.interpreted import watch
    from tests.harness.launch_plans import planned_as

    print("No GPU: these figures come from compiling, and from counting accesses.\n")
    print(
        f"{'scenario':<11}{'kernel':<16}{'dtype':<9}{'target':<8}registers  spilled  shared  "
        "instructions  on a path  bytes/cell  loads (count x bits)"
    )
    for scenario, large, small in SCENARIOS:
        for dtype in (torch.float64, torch.float32):
            with planned_as("large"), watch() as launches:
                cells = scenario(dtype, small)
            # Each scenario launches two kernels, once each, in the same order on every target.
            traffic = itertools.cycle([launch.traffic() / cells for launch in launches])
            for b in compile_launches(scenario, dtype, large):
                loads = ", ".join(f"{n} x {bits}" for bits, n in sorted(b.loads.items())[::-1])
                path = "{}-{}".format(*b.path_lengths()) if b.cubin else ""
                print(
                    f"{scenario.__name__:<11}{b.kernel:<16}{str(dtype)[6:]:<9}{b.target:<8}"
                    f"{b.registers:9}{b.spilled_bytes:9}{b.shared_bytes:8}{b.instructions:14}"
                    f"{path:>11}"
                    f"{next(traffic):12.1f}  {loads}"
                )
