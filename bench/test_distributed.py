"""Two ranks of one thread, beside one process of two threads: the value and the gradient.

Targets: 85% of the one process's speed, and at most 0.6 of its added memory on each rank. Rounds
take turns. The plain loop is timed on fewer steps, as it keeps every intermediate.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.distributed.tensor import Shard, distribute_tensor

import compressible
import revstep
import waves
from bench import measure
from bench.test_waves import DT, H
from tests.distributed.problems import whole
from tests.distributed.ranks import Ranks
from tests.loop.support import plain_scan

ROUNDS = 5
PLAIN_STEPS = 3
WAVE_STEPS = 200


def wave_problem(steps, n=160):
    """The speeds, the source's cell and the receivers', as [3, count], and the wavelet."""
    speed = torch.full((n, n, n), 2000.0, dtype=torch.float32)
    speed[n // 2 :] = 2500
    source = torch.tensor([[n // 2 - 5], [n // 2], [n // 2]])
    line = torch.arange(4, n - 4, 3)
    receivers = torch.stack(
        [line, torch.full_like(line, n // 2 + 3), torch.full_like(line, n // 2)]
    )
    return speed, source, receivers, waves.ricker(15, 0.05, DT, steps).float()


def wave(place):
    speed, source, receivers, wavelet = wave_problem(WAVE_STEPS)
    speed, source, receivers = place(speed).requires_grad_(), tuple(source), tuple(receivers)

    def step(state, pulse, scale):
        u, before = state
        push = waves.laplacian(u, H, 3).index_put(source, -pulse[None], accumulate=True)
        return (2 * u - before + scale * push, u), u[receivers]

    def run(scan, steps):
        still = torch.zeros_like(speed)
        _, records = scan(step, (still, still), wavelet[:steps], (speed * DT) ** 2)
        return torch.autograd.grad(records.square().sum(), speed)[0]

    return run


def air(place, n=256):
    h, dt = 200 / n, 1 / compressible.step_count(n)
    x = (torch.arange(n, dtype=torch.float64) + 0.5) * h - 100
    pulse = place(2 * torch.exp(-(x[:, None] ** 2 + x**2) / 800)).requires_grad_()
    step = lambda air, _: (compressible.step(air, h, dt), None)  # noqa: E731

    def run(scan, steps):
        zero = torch.zeros_like(pulse)
        first = compressible.Air(zero + 10, zero, zero, zero + 1, zero + 300, zero, pulse)
        last, _ = scan(step, first, None, steps=steps)
        return torch.autograd.grad(whole(last.tracer.square().sum()), pulse)[0]

    return run


# Each problem, and its count of steps.
PROBLEMS = {"3-D wave, 160^3": (wave, WAVE_STEPS), "compressible, 256^2": (air, 229)}

_prepared = {}


def one_round(mesh, name, is_sharded):
    """The seconds, the added bytes since the first round began, and the gradient's norm."""
    build, steps = PROBLEMS[name]
    if not is_sharded:
        if distributed.get_rank():
            return None
        torch.set_num_threads(2)
    if name not in _prepared:
        place = (lambda t: distribute_tensor(t, mesh, [Shard(0)])) if is_sharded else torch.clone
        run = build(place)
        run(revstep.scan, 2)  # what importing and compiling add is not the loop's
        _prepared[name] = run, measure.reset_peak()
    run, before = _prepared[name]
    start = time.perf_counter()
    gradient = run(revstep.scan, steps)
    seconds = time.perf_counter() - start
    added = measure.resident_bytes("VmHWM") - before
    return seconds, added, float(whole(gradient.square().sum())) ** 0.5


def messages(mesh, name):
    """How many a rank sends in a call, and their bytes."""
    swap, sizes = distributed.batch_isend_irecv, []

    def counting(operations):
        sizes.extend(op.tensor.nbytes for op in operations if op.op is distributed.isend)
        return swap(operations)

    with mock.patch.object(distributed, "batch_isend_irecv", counting):
        one_round(mesh, name, True)
    return len(sizes), sum(sizes)


def devito_with_mpi():
    """Its seconds and its gradient's norm, on two ranks of one thread. None if it cannot run."""
    if not shutil.which("mpiexec") or not importlib.util.find_spec("devito"):
        return None
    if subprocess.run([sys.executable, "-c", "import mpi4py.MPI"], check=False).returncode:
        return None
    command = ["mpiexec", "-n", "2", sys.executable, "-m", "bench.devito_mpi", str(WAVE_STEPS)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    return tuple(map(float, printed.split()[-2:]))


@pytest.mark.parametrize("name", PROBLEMS)
def test_two_ranks(record, name):
    build, steps = PROBLEMS[name]
    groups = {"one process, two threads": Ranks(2, quick=False), "two ranks": Ranks(2, quick=False)}
    rounds = {system: [] for system in groups}
    try:
        for _ in range(ROUNDS):
            for system, ranks in groups.items():
                found = ranks.run("2", one_round, name, system == "two ranks")
                rounds[system].append(
                    [max(column) for column in zip(*filter(None, found), strict=True)]
                )
        count, sent = groups["two ranks"].run("2", messages, name)[0]
    finally:
        for ranks in groups.values():
            ranks.close()
    alone, shared = (found[-1][2] for found in rounds.values())
    assert shared == pytest.approx(alone, rel=1e-4)

    group = f"{name} x {steps}, per step"
    for system, found in rounds.items():
        figures = {"added MiB": found[-1][1] / 2**20}
        if system == "two ranks":
            figures |= {"messages": count, "MiB sent": sent / 2**20}
        record(group, system, min(seconds for seconds, _, _ in found), per=steps, **figures)
    if build is wave and (found := devito_with_mpi()):
        assert found[1] == pytest.approx(alone, rel=1e-3)
        record(group, "Devito, two MPI ranks", found[0], per=steps)
    run = build(torch.clone)
    start = time.perf_counter()
    run(plain_scan, PLAIN_STEPS)
    record(group, "plain loop, two threads", time.perf_counter() - start, per=PLAIN_STEPS)
