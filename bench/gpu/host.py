"""The host's share of a launch and of a warm `CSR` call, over a stub CUDA driver. It needs no GPU.

Triton's real compiler and launcher run, on CPU tensors, and the driver returns at once. So these
times leave out the real driver's, and compare only with one another. Systems take turns in rounds,
and each figure is that of the best round.
"""

import argparse
import contextlib
import functools
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch

import revstep
from bench.gpu import host_worker
from revstep.check import workload
from tests.support import ROOT, STUB_DRIVER

STEPS = 1000


def in_turns(systems, rounds):
    """The least that each system, a call that gives seconds, took in any round."""
    times = {name: [] for name in systems}
    for _ in range(rounds):
        for name, system in systems.items():
            times[name].append(system())
    return {name: min(seconds) for name, seconds in times.items()}


def step_tables():
    """The launcher and the longest table of each pass of a generated advection step."""
    from revstep.kernels.triton.routine import Launcher

    with mock.patch.object(Launcher, "__call__", autospec=True) as call:
        inputs = workload.inputs(256, torch.float64, "cpu")
        last = revstep.loop(workload.plain_step, *inputs, 0.1, steps=STEPS, backend="triton")
        forward = [each.args for each in call.call_args_list]
        call.reset_mock()
        last.sum().backward()
        reverse = [each.args for each in call.call_args_list]
    # Their tensors are gone, which does no harm where no kernel runs.
    passes = {"forward": forward, "reverse": reverse}
    return {name: max(calls, key=lambda args: len(args[1])) for name, calls in passes.items()}


def through_triton(kernel, arguments):
    """A call of STEPS launches by `binary[grid]`, with dispatch and the indexing done before."""
    start = kernel.warmup(*arguments, grid=(1,), enable_fp_fusion=False)[1, 1, 1]

    def run():
        for _ in range(STEPS):
            start(*arguments)

    return run


def kernel_of_pointers(count):
    from revstep.kernels.triton.modules import Grid, Module
    from revstep.kernels.triton.routine import from_source

    parameters = ", ".join(f"array{i}" for i in range(count))
    source = f"import triton\n@triton.jit\ndef peer({parameters}):\n    pass\n"
    return from_source(Module(source, (Grid("peer", 1, 4),), None)).kernels[0].function


def per_launch(gpu, run):
    before = gpu.launches()
    return host_worker.seconds_per_call(run, calls=1) / (gpu.launches() - before)


def report_launches(gpu, rounds):
    print(f"Per launch of a generated advection step, in {STEPS} steps without CUDA graphs")
    print("Target: 0.4 times binary[grid]. revstep's time includes its table of addresses.")
    for name, (launcher, rows) in step_tables().items():
        (job,) = launcher._jobs.values()
        arrays = [torch.ones(1) for _ in job.bindings]
        row = torch.zeros(len(arrays), dtype=torch.int64)
        kernel, _, rest = job.routine.launches(1, len(arrays))[-1]
        runs = {
            "revstep's launcher": functools.partial(launcher, rows),
            f"binary[grid], given the step's {len(arrays)} arrays as tensors": through_triton(
                kernel_of_pointers(len(arrays)), arrays
            ),
            "binary[grid] of revstep's kernel, given its one row": through_triton(
                job.routine.kernels[kernel].function, [row, *rest]
            ),
        }
        for run in runs.values():
            run()
        systems = {system: functools.partial(per_launch, gpu, run) for system, run in runs.items()}
        (ours, seconds), *peers = in_turns(systems, rounds).items()
        print(f"  {name:<9}{ours:<56}{seconds * 1e6:7.2f} µs")
        for peer, peer_seconds in peers:
            ratio = f"revstep takes {seconds / peer_seconds:.2f}x"
            print(f"  {'':<9}{peer:<56}{peer_seconds * 1e6:7.2f} µs   {ratio}")


@contextlib.contextmanager
def worker(checkout):
    """A function that times a case of `host_worker`, in a process that imports `checkout`."""
    command = [sys.executable, "-P", host_worker.__file__, STUB_DRIVER]
    environment = {**os.environ, "PYTHONPATH": str(checkout)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:

        def seconds(case):
            print(case, file=process.stdin, flush=True)
            answer = process.stdout.readline()
            if not answer:
                sys.exit(f"the process for {checkout} ended while it timed {case!r}")
            return float(answer)

        yield seconds


def report_gathers(against, rounds):
    print(f"\nPer warm call of a CSR of {host_worker.ROWS} rows")
    checkouts = {"this": ROOT}
    if against is not None:
        checkouts["other"] = against.resolve()
        print(f"Beside {against}. Target for Triton: a fifth of the time at commit 4ea52b4.")
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(worker(path)) for name, path in checkouts.items()}
        for case in host_worker.CASES:
            systems = {name: functools.partial(ask, case) for name, ask in workers.items()}
            best = in_turns(systems, rounds)
            line = f"  {case:<48}{best['this'] * 1e6:7.1f} µs"
            if against is not None:
                line += f"{best['other'] * 1e6:9.1f} µs{best['this'] / best['other']:7.2f}x"
            print(line, flush=True)


def check_arguments(parser, args):
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.against is not None and not (args.against / "revstep/__init__.py").exists():
        parser.error(f"--against must be a checkout of revstep, and {args.against} is not")
    if not STUB_DRIVER.exists():
        sys.exit(
            f"Nothing was timed: there is no stub CUDA driver at {STUB_DRIVER}. It is not part of "
            "this repository; name it by $REVSTEP_STUB_DRIVER."
        )


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.gpu.host", description=__doc__)
    parser.add_argument("--against", type=Path, help="another checkout, whose CSR is timed too")
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    check_arguments(parser, args)
    report_launches(host_worker.install_stub(STUB_DRIVER), args.rounds)
    report_gathers(args.against, args.rounds)


if __name__ == "__main__":
    main()
