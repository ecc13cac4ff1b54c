"""Checks, benchmarks and tests on a GPU. Without one, reports what compiling the kernels shows.

Each part runs in processes of its own, and is stopped after 7½ minutes. Its log, and each figure as
it is measured, are saved. Further arguments go to pytest.
"""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch

LIMIT_SECONDS = 450

PYTEST = ["-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"]
ALL_CORES = ["-n", "auto", "--maxprocesses", "16", "--dist", "worksteal"]


def benchmark(file, extra, warm_up=True):
    """The first command checks every answer and fills the compilers' caches, on all cores."""
    target = [f"bench/gpu/{file}", *extra]
    timed = [*PYTEST, "--benchmark-quiet", *target]
    return [[*PYTEST, *ALL_CORES, "--benchmark-disable", *target], timed] if warm_up else [timed]


def parts(extra):
    return {
        "check": [["-m", "revstep", "--check", "--device", "cuda"]],
        "bandwidth": benchmark("test_bandwidth.py", extra, warm_up=False),
        "workloads": benchmark("test_workloads.py", extra),
        "ordinary": benchmark("test_ordinary.py::test_beside_pytorch", extra),
        "ordinary-graphs": benchmark("test_ordinary.py::test_beside_graphs", extra),
        "ordinary-jax": benchmark("test_ordinary.py::test_beside_jax", extra),
        "gathers": benchmark("test_gather.py", extra, warm_up=False),
        "tests": [[*PYTEST, *ALL_CORES, "-p", "no:benchmark", "tests", *extra]],
    }


def run(command, deadline, log, environment):
    """Run Python with its output copied to `log`, and say whether it succeeded in time."""
    process = subprocess.Popen(
        [sys.executable, "-u", *command],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    # Interrupted, pytest still prints its summary.
    timer = threading.Timer(deadline - time.monotonic(), process.send_signal, [signal.SIGINT])
    timer.start()
    try:
        for line in process.stdout:
            print(line, end="", flush=True)
            print(line, end="", flush=True, file=log)
        return process.wait() == 0
    finally:
        timer.cancel()


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--part", action="append", choices=parts([]), help="all, if none is given")
    parser.add_argument("--out", type=Path, default=Path(".benchmarks"), help="where to save")
    args, extra = parser.parse_known_args()
    if not torch.cuda.is_available():
        from bench.gpu import report

        return report.main()

    args.out.mkdir(parents=True, exist_ok=True)
    environment = {
        "OMP_NUM_THREADS": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAX_COMPILATION_CACHE_DIR": str(args.out / "jax"),  # which the warm-up fills
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        **os.environ,
        "REVSTEP_FIGURES": str(args.out / "figures.jsonl"),
    }
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    failed = []
    for name in args.part or parts(extra):
        start = time.monotonic()
        with (args.out / f"{name}.log").open("w") as log:
            passed = True
            for command in parts(extra)[name]:
                passed &= run(command, start + LIMIT_SECONDS, log, environment)
        print(f"{name}: {time.monotonic() - start:.0f} s", flush=True)
        if not passed:
            failed.append(name)
    return f"failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
