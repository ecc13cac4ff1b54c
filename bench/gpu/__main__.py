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

from bench import table

LIMIT_SECONDS = 450

PYTEST = ["-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider", "-p", "no:benchmark"]
ALL_CORES = ["-n", "auto", "--maxprocesses", "16", "--dist", "worksteal"]

PARTS = {
    "check": ["-m", "revstep", "--check", "--device", "cuda"],
    "bandwidth": [*PYTEST, "bench/gpu/test_bandwidth.py"],  # whose tapes fill much of the card
    "workloads": [*PYTEST, *ALL_CORES, "bench/gpu/test_workloads.py"],
    "ordinary": [*PYTEST, *ALL_CORES, "bench/gpu/test_ordinary.py"],
    "gathers": [*PYTEST, *ALL_CORES, "bench/gpu/test_gather.py"],
    "tests": [*PYTEST, *ALL_CORES, "tests"],
}


def run(command, log, environment):
    """Run Python with its output copied to `log`, and say whether it succeeded in time."""
    process = subprocess.Popen(
        [sys.executable, "-u", *command],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    # Interrupted, pytest still prints its summary.
    timer = threading.Timer(LIMIT_SECONDS, process.send_signal, [signal.SIGINT])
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
    parser.add_argument("--part", action="append", choices=PARTS, help="all, if none is given")
    parser.add_argument("--out", type=Path, default=Path(".benchmarks"), help="where to save")
    args, extra = parser.parse_known_args()
    if not torch.cuda.is_available():
        from bench.gpu import report

        return report.main()

    args.out.mkdir(parents=True, exist_ok=True)
    environment = {
        "OMP_NUM_THREADS": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # or each worker starts a pool of its own
        **os.environ,
        table.FILE_VARIABLE: str(args.out / "figures.jsonl"),
    }
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    failed = []
    for name in args.part or PARTS:
        start = time.monotonic()
        command = PARTS[name] if name == "check" else [*PARTS[name], *extra]
        with (args.out / f"{name}.log").open("w") as log:
            passed = run(command, log, environment)
        print(f"{name}: {time.monotonic() - start:.0f} s", flush=True)
        if not passed:
            failed.append(name)
    return f"failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
