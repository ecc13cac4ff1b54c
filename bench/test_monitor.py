"""What a monitor costs on the wave workload, beside the same gradient without one."""

import functools

import pytest
import torch

import revstep
from bench import measure, test_waves

MONITORS = {
    "no monitor": None,
    "both callbacks, every 10 steps": revstep.Monitor(10, lambda t, u: None, lambda t, u: None),
    "finite=True": revstep.Monitor(finite=True),
}
ROUNDS = 15


def prepare(case, monitor, device="cpu"):
    v, *rest = (tensor.to(device) for tensor in test_waves.problem(case))
    scan = functools.partial(revstep.scan, monitor=monitor)

    def run():
        records = test_waves.through_scan(scan, test_waves.step, v.requires_grad_(), *rest)
        return torch.autograd.grad(records.square().sum(), v)[0]

    return run


@pytest.mark.parametrize("case", test_waves.CASES)
def test_monitor(record, case):
    runs = {name: prepare(case, monitor) for name, monitor in MONITORS.items()}
    gradients = [run() for run in runs.values()]
    assert all(torch.equal(gradient, gradients[0]) for gradient in gradients)
    times = measure.in_turns(runs, ROUNDS)
    times |= measure.in_turns({"plain loop": test_waves.prepare("eager", case)}, 1)
    for name, seconds in times.items():
        record(f"monitored waves, {case}", name, seconds)
