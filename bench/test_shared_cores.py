"""Processes that share the cores, each with a thread for every core, beside one that has them all.

At best, two take twice as long as one. Threads that spin at a barrier make that far worse.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import revstep

SIZE, STEPS, CALLS = 128, 500, 5

_start = None  # in a worker, the barrier at which all have built their kernels


def step(u, kappa):
    flux = kappa * torch.tanh(u.roll(-1, 0) - u)
    return u + flux - flux.roll(1, 0)


def fused(u, kappa):
    return revstep.loop(step, u, kappa, steps=STEPS, backend="c")


def plain(u, kappa):
    for _ in range(STEPS):
        u = step(u, kappa)
    return u


def set_start(barrier):
    global _start
    _start = barrier


def seconds_per_call(system):
    u = torch.rand(SIZE, SIZE, dtype=torch.float64, requires_grad=True)
    kappa = torch.tensor(0.1, dtype=torch.float64, requires_grad=True)

    def run():
        torch.autograd.grad(system(u, kappa).square().sum(), (u, kappa))

    run()
    _start.wait()
    began = time.perf_counter()
    for _ in range(CALLS):
        run()
    return (time.perf_counter() - began) / CALLS


def slowest(system, processes):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(processes, context, set_start, (context.Barrier(processes),)) as pool:
        return max(pool.map(seconds_per_call, [system] * processes))


@pytest.mark.parametrize("system", [fused, plain])
@pytest.mark.parametrize("processes", [1, 2])
def test_shared_cores(record, system, processes):
    group = f"sharing the cores, {SIZE} x {SIZE}, {STEPS} steps"
    record(group, f"{system.__name__}, {processes} at once", slowest(system, processes))
