"""`python -m bench.plot_budget` draws docs/budget.png: time against the memory for checkpoints."""

import functools
import math
import timeit
from pathlib import Path

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

import revstep
from bench.advection_peers import jax_gradient
from revstep.check import workload

N, STEPS = 128, 2000
SLOTS = (4, 12, 40, 150, 600, STEPS)


def torch_run(solve):
    inputs = workload.inputs(N, torch.float64, "cpu")
    return lambda: workload.value_and_gradient(solve, *inputs, STEPS).summary()


def hand_written(slots):
    return torch_run(functools.partial(revstep.advection_diffusion, tape=revstep.Tape(slots=slots)))


def eager(slots):
    options = {"tape": revstep.Tape(slots=slots), "backend": "torch"}
    return torch_run(lambda *a: revstep.loop(workload.plain_step, *a[:4], steps=a[4], **options))


def segmented(length):
    def solve(c, u, kappa, dt, steps):
        for start in range(0, steps, length):
            count = min(length, steps - start)
            c = checkpoint(workload.plain_loop, c, u, kappa, dt, count, use_reentrant=False)
        return c

    return torch_run(solve)


def equinox(slots):
    from equinox.internal import scan

    checkpointed = functools.partial(scan, xs=None, kind="checkpointed", checkpoints=slots)
    return jax_gradient(N, STEPS, checkpointed)


def segment_states(length):
    """The states at the segments' starts, and one segment's graph, in states."""
    saved, inputs = {}, workload.inputs(N, torch.float64, "cpu")

    def pack(tensor):
        saved[tensor.data_ptr()] = tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: None):
        workload.plain_loop(inputs[0], inputs[0] * 1, inputs[2], workload.DT, length)
    return math.ceil(STEPS / length) + sum(t.nbytes for t in saved.values()) / inputs[0].nbytes


SYSTEMS = {
    "revstep.advection_diffusion": (hand_written, {k: min(k + 1, STEPS) for k in SLOTS}),
    "revstep.loop, eager stepper": (eager, {k: min(k + 1, STEPS) for k in SLOTS}),
    "Equinox checkpointed scan": (equinox, {k: k for k in SLOTS}),
    "torch.utils.checkpoint, in segments": (segmented, dict.fromkeys((20, 5, 1))),
}


def main():
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes, expected = figure.subplots(), hand_written(STEPS)()
    for name, (system, settings) in SYSTEMS.items():
        points = []
        for setting, states in settings.items():
            run = system(setting)
            np.testing.assert_allclose(run(), expected, rtol=1e-10)
            size = (states or segment_states(setting)) * N * N * 8 / 2**20
            seconds = timeit.timeit(run, number=1)
            if seconds < 0.5:
                seconds = min(timeit.repeat(run, number=1, repeat=9))
            points.append((size, seconds))
            print(f"{name:<38}{size:8.1f} MiB{seconds:8.3f} s", flush=True)
        axes.loglog(*zip(*points, strict=True), "o-", label=name)
    axes.set(xlabel="memory for stored states, MiB", ylabel="value and gradient, s")
    axes.set_title(f"Advection–diffusion, {N} × {N}, {STEPS:,} steps, two CPU cores")
    axes.grid(which="major", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2)
    figure.savefig(Path(__file__).parent.parent / "docs/budget.png", dpi=110)


if __name__ == "__main__":
    main()
