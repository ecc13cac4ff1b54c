"""What can be known of the Triton kernels without a GPU."""

import os

import torch

import revstep
from revstep import _workload


def advection(dtype, size):
    def solve(*args):
        return revstep.advection_diffusion(*args, backend="triton")

    _workload.value_and_gradient(solve, *_workload.inputs(size, dtype, "cpu"), 1)
    return size * size


def gather(dtype, rows):
    """Rows of two entries that read each x once, with weights. A cell is an entry."""
    x, weights = torch.ones(2, 2 * rows, dtype=dtype).requires_grad_()
    offsets, indices = torch.arange(0, 2 * rows + 1, 2), torch.randperm(2 * rows)
    y = revstep.csr_gather(x.detach(), offsets, indices, weights, backend="triton")
    y.backward(torch.ones_like(y))
    return 2 * rows


# Each is compiled at a large size and interpreted at a small one, and returns its count of cells.
SCENARIOS = [(advection, 4096, 64), (gather, 4096, 512)]


def main():
    os.environ["TRITON_INTERPRET"] = "1"  # to count traffic; compiling happens in other processes
    from tests.harness.compiled import compile_launches
    from tests.harness.interpreted import watch

    print("No GPU: these figures come from compiling, and from counting accesses.\n")
    print(
        f"{'kernel':<16}{'dtype':<9}{'target':<8}registers  spilled  shared  instructions  "
        "bytes/cell  loads (count x bits)"
    )
    for scenario, large, small in SCENARIOS:
        for dtype in (torch.float64, torch.float32):
            with watch() as launches:
                cells = scenario(dtype, small)
            traffic = {launch.kernel: launch.traffic() / cells for launch in launches}
            for b in sorted(compile_launches(scenario, dtype, large), key=lambda b: b.kernel):
                loads = ", ".join(f"{n} x {bits}" for bits, n in sorted(b.loads.items())[::-1])
                print(
                    f"{b.kernel:<16}{str(dtype)[6:]:<9}{b.target:<8}{b.registers:9}"
                    f"{b.spilled_bytes:9}{b.shared_bytes:8}{b.instructions:14}"
                    f"{traffic[b.kernel]:12.1f}  {loads}"
                )
