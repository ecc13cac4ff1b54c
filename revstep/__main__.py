"""Compute the value and gradient of a Gaussian pulse's advection and diffusion, and time them.

Or, with --check, test each kind of kernel on this machine.
"""

import argparse
import functools
import sys
import time
from collections.abc import Callable, Sequence

import torch

from revstep import Tape, advection_diffusion
from revstep.check import report, workload
from revstep.core import backends
from revstep.core.specs import Spec
from revstep.kernels.advection.backends import load_implementation
from revstep.kernels.advection.problem import ParamFlags, Problem
from revstep.tape import plan
from revstep.tape.sizes import format_bytes

_LABELS = ("J", "dJ/dU", "dJ/dkappa", "sum dJ/dc0")

# The best of this many warm runs is shown, or of as many as start within the time.
_WARM_RUNS = 20
_WARM_SECONDS = 1.0


def _at_least(least: int) -> Callable[[str], int]:
    """An argparse type for integers from `least` up."""

    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return int(text)

    return integer


def _device(parser: argparse.ArgumentParser, text: str) -> torch.device:
    """The device called `text`, if a tensor can be made on it and read back."""
    try:
        probe = torch.zeros(1, device=text)
        probe.item()
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0][:200]
        parser.error(f"argument --device: cannot use {text!r} ({reason}); try cpu")
    return probe.device


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m revstep",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--size", type=_at_least(1), default=64, help="cells along each side of the grid")
    add("--steps", type=_at_least(0), default=229, help="time steps")
    add("--dtype", choices=("float32", "float64"), default="float64", help="precision")
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    add("--device", default=default_device, help="a PyTorch device")
    add("--backend", choices=backends.BACKENDS, default="auto", help="kernels to run")
    add(
        "--check",
        action="store_true",
        help="instead, hold each kind of kernel to eager autograd on --device with --backend, and "
        "print a report for a bug tracker",
    )
    return parser


def _best_time(compute: Callable[[], object]) -> float:
    """The shortest of several calls, in seconds."""
    times: list[float] = []
    while len(times) < _WARM_RUNS and sum(times) < _WARM_SECONDS:
        start = time.perf_counter()
        compute()
        times.append(time.perf_counter() - start)
    return min(times)


def _demonstrate(args: argparse.Namespace) -> dict[str, str]:
    """Solve and time the demonstration problem. Returns the lines to print, by their labels."""
    c0, speed, kappa = workload.inputs(args.size, getattr(torch, args.dtype), args.device)
    solve = functools.partial(advection_diffusion, backend=args.backend)

    def compute() -> tuple[float, ...]:
        return workload.value_and_gradient(solve, c0, speed, kappa, args.steps).summary()

    start = time.perf_counter()
    figures = compute()
    first = time.perf_counter() - start
    best = _best_time(compute)

    # The same choice as the call's own, which has been made and built by now.
    problem = Problem(c0.shape, c0.dtype, ParamFlags(u=True, kappa=True))
    chosen = backends.select(
        args.backend, c0.device, functools.partial(load_implementation, problem)
    )
    with torch.no_grad():
        work = chosen.stepper((c0, kappa, kappa), workload.COUPLING).work()
    digits = 15 if c0.dtype == torch.float64 else 7
    return {
        "problem": f"{args.size} x {args.size}, {args.steps} steps, {args.dtype}, {c0.device}",
        "back end": chosen.name,
        **{label: f"{value:.{digits}g}" for label, value in zip(_LABELS, figures, strict=True)},
        "time": f"{best * 1e3:.2f} ms (first call {first * 1e3:.0f} ms)",
        "tape": format_bytes(plan.make(Tape(), (Spec.of(c0),), args.steps, work=work).nbytes),
    }


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command with these arguments, or else with the process's own."""
    parser = _parser()
    args = parser.parse_args(argv)
    if args.check:  # it leaves the device to a child process, as a GPU may admit only one
        if not report.run(args.device, args.backend):
            sys.exit(1)
        return
    args.device = _device(parser, args.device)
    try:
        lines = _demonstrate(args)
    except (RuntimeError, ValueError) as error:
        sys.exit(f"python -m revstep: {error}")
    for label, text in lines.items():
        print(f"{label:<12}{text}")


if __name__ == "__main__":
    main()
