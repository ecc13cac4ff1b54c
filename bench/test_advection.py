"""Value and gradient of the advection–diffusion problem on the CPU, beside its peers."""

import functools

import pytest
import torch

from bench import measure
from bench.advection_peers import JAX_SYSTEMS, TORCH_SYSTEMS, prepare
from revstep.check import workload

SIZES = [(64, 229), (128, 500), (256, 500)]
LARGE_SIZES = [(1024, 500), (256, 5000)]
# The others keep several states per step, which at the large sizes is over 16 GB.
FRUGAL_SYSTEMS = ("revstep", "torch.compile", "jax scan, checkpoint")


@functools.cache
def expected(n, steps):
    return workload.EXPECTED.get((n, steps, 0.5)) or prepare("revstep", n, steps)()


@pytest.mark.parametrize(
    ("n", "steps", "system"),
    [(*size, system) for size in SIZES for system in TORCH_SYSTEMS + JAX_SYSTEMS]
    + [(*size, system) for size in LARGE_SIZES for system in FRUGAL_SYSTEMS],
)
def test_gradient(compare, n, steps, system):
    if system in JAX_SYSTEMS:
        pytest.importorskip("enzyme_ad" if "enzyme" in system else "jax")
    figures = measure.cold(prepare, system, n, steps)
    if system == "revstep" and (n, steps) in SIZES:  # the larger ones keep only checkpoints
        tape = steps * n * n * 8
        figures |= {"tape MiB": tape / 2**20, "bytes": 2 * tape}
    run = prepare(system, n, steps)
    assert run() == pytest.approx(expected(n, steps), rel=1e-11)
    rounds = 3 if (n, steps) in LARGE_SIZES else None
    compare(f"advection-diffusion, {n} x {n}, {steps} steps", system, run, rounds, **figures)


def test_memory_bandwidth(compare):
    """A copy reads and writes each byte once, as the two passes do the tape."""
    source = torch.ones(2**27, dtype=torch.float64)
    target = torch.zeros_like(source)
    compare("memory", "copy of 1 GiB", lambda: target.copy_(source), bytes=2 * source.nbytes)
    assert torch.equal(target, source)
