"""The CPU seconds that Triton takes to compile the compressible model at 64², for sm_90.

It needs no GPU. Each checkout compiles both passes in a process of its own, with an empty cache,
over the stub CUDA driver. They take turns in rounds, and each figure is that of the best round.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.gpu import host, host_worker

# It imports the other checkout's revstep, but this one's worker.
_WORKER = """
import functools, os, pathlib, runpy, sys
import compressible, revstep
runpy.run_path(sys.argv[1])["install_stub"](pathlib.Path(sys.argv[2]))
import triton.compiler

def cpu_seconds():
    return sum(os.times()[:4])  # ptxas is a child process

def timed(*args, **options):
    global total
    start = cpu_seconds()
    kernel = compile(*args, **options)
    total += cpu_seconds() - start
    return kernel

total, compile = 0, triton.compiler.compile
triton.compiler.compile = timed
os.cpu_count = lambda: 1  # one kernel at a time, so that no time is counted twice
compressible.value_and_gradient(64, loop=functools.partial(revstep.loop, backend="triton"), steps=2)
assert total
print(total)
"""


def cpu_seconds(checkout):
    with tempfile.TemporaryDirectory() as cache:
        path = os.pathsep.join([str(checkout), str(checkout / "examples")])
        environment = {**os.environ, "PYTHONPATH": path, "TRITON_CACHE_DIR": cache}
        command = [sys.executable, "-P", "-c", _WORKER, host_worker.__file__, host.STUB_DRIVER]
        return float(subprocess.check_output(command, env={**environment, "REVSTEP_QUIET": "1"}))


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.gpu.compile_time", description=__doc__)
    parser.add_argument("--against", type=Path, help="another checkout, which is timed too")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    host.check_arguments(parser, args)
    checkouts = [host.ROOT] if args.against is None else [host.ROOT, args.against.resolve()]
    systems = {path: functools.partial(cpu_seconds, path) for path in checkouts}
    best = host.in_turns(systems, args.rounds)
    print("Target: half the time at commit 4ea52b4.")
    for path, seconds in best.items():
        print(f"{seconds:7.1f} s{seconds / best[checkouts[-1]]:7.2f}x  {path}")


if __name__ == "__main__":
    main()
