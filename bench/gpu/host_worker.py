"""Times warm `CSR` calls for `host.py`, with whichever checkout of revstep is on the path.

It reads a case's name from each line of its input, and answers with the seconds of one call.
"""

import functools
import importlib
import os
import sys
import time
from pathlib import Path

import torch

import revstep

# Few enough that C's kernels take next to none of the time.
ROWS = 64


def install_stub(path):
    """Put a driver that runs nothing under Triton, and let CPU tensors reach it."""
    os.environ.pop("TRITON_INTERPRET", None)
    sys.path.append(str(path.parent))
    gpu = importlib.import_module(path.stem).install(run=False)
    for name in ("revstep.core.backends", "revstep._backends"):  # the second is older checkouts'
        if name in sys.modules:
            sys.modules[name]._check_device = lambda name, device: None
    return gpu


def seconds_per_call(run, calls):
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def gather_call(backend, weighted=False, requires_grad=False, backward=False):
    gather = revstep.CSR(torch.arange(0, 2 * ROWS + 1, 2), torch.randperm(2 * ROWS), 2 * ROWS)
    inputs = [torch.ones(3, 2 * ROWS, requires_grad=requires_grad)]
    if weighted:
        inputs.append(torch.ones(2 * ROWS, requires_grad=requires_grad))
    if not backward:
        return lambda: gather(*inputs, backend=backend)
    cotangent = torch.ones(3, ROWS)
    return lambda: torch.autograd.grad(gather(*inputs, backend=backend), inputs, cotangent)


FORMS = {
    "no gradient": {},
    "no gradient, weights": {"weighted": True},
    "requires_grad": {"requires_grad": True},
    "requires_grad, weights": {"requires_grad": True, "weighted": True},
    "with backward": {"requires_grad": True, "backward": True},
    "with backward, weights": {"requires_grad": True, "backward": True, "weighted": True},
}

CASES = {
    f"{backend}: {form}": functools.partial(gather_call, backend, **options)
    for backend in ("triton", "c")
    for form, options in FORMS.items()
}


def main():
    gpu = install_stub(Path(sys.argv[1]))
    calls = {}
    for line in sys.stdin:
        case = line.strip()
        if case not in calls:
            calls[case] = CASES[case]()
        before = gpu.launches()
        calls[case]()  # the first one compiles, and any other warms the caches
        assert (gpu.launches() > before) == case.startswith("triton")
        print(seconds_per_call(calls[case], calls=100), flush=True)


if __name__ == "__main__":
    main()
