"""Solve −∇·(σ∇u) = 1 with u = 0 on the boundary, matrix-free, on cubic finite elements.

Prints the integral b·u, and its gradient with respect to each element's conductivity σ = 1.
"""

import argparse
import contextlib
import logging
import sys
import time
from collections.abc import Iterator, Sequence
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import revstep
from fem import mesh, mfem_file
from fem.laplacian import Laplacian

MESHES = {"fichera": mesh.fichera, "star": mesh.star}


class Stop(NamedTuple):
    """Stop when r·z has fallen by this factor, or after this many updates."""

    tolerance: float = 1e-12
    iterations: int = 400


class Solution(NamedTuple):
    """If it has not `converged`, u is the last iterate, which has no gradient."""

    u: Tensor
    iterations: int
    converged: bool


def solve(operator: Laplacian, conductivity: Tensor, stop: Stop) -> Solution:
    """Conjugate gradients from zero, with a Jacobi preconditioner."""
    inverse_diagonal = 1 / operator.diagonal(conductivity.detach())
    with _logged_solves() as records:
        try:
            u = revstep.solve(
                operator,
                operator.load,
                conductivity,
                preconditioner=lambda r: inverse_diagonal * r,
                rtol=stop.tolerance**0.5,
                max_steps=stop.iterations,
            )
        except RuntimeError as error:
            figures = vars(error)
            if "solution" not in figures:
                raise
            return Solution(figures["solution"], figures["steps"], converged=False)
    return Solution(u, vars(records[-1])["steps"], converged=True)


@contextlib.contextmanager
def _logged_solves() -> Iterator[list[logging.LogRecord]]:
    logger, handler = logging.getLogger("revstep.solve"), BufferingHandler(sys.maxsize)
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--mesh", default="fichera", help="fichera, star, or an MFEM v1.0 mesh file")
    add("--level", type=int, default=2, choices=range(12), metavar="N", help="refinements")
    add("--tolerance", type=float, default=Stop().tolerance, help="fall in r.z at which to stop")
    add("--iterations", type=int, default=Stop().iterations, help="most updates")
    devices = ["cpu", *["cuda"] * torch.cuda.is_available()]
    add("--device", choices=devices, default=devices[-1], help="where to solve")
    args = parser.parse_args(argv)
    try:
        coarse = MESHES[args.mesh]() if args.mesh in MESHES else mfem_file.read(Path(args.mesh))
        operator = Laplacian(coarse.refined(args.level), args.device)
    except ValueError as error:
        sys.exit(f"poisson.py: {error}")
    print(f"elements    {operator.elements}\ndofs        {operator.size}", flush=True)

    conductivity = operator.load.new_ones(operator.elements, requires_grad=True)
    start = time.perf_counter()
    u, iterations, converged = solve(operator, conductivity, Stop(args.tolerance, args.iterations))
    seconds, integral = time.perf_counter() - start, operator.load @ u
    unfinished = "" if converged else " (not converged, so there is no gradient)"
    print(f"iterations  {iterations}{unfinished}\nsolve       {seconds:.3f} s")
    print(f"b.u         {integral.item():.15g}\nmax u       {u.max().item():.15g}", flush=True)
    if converged:
        (gradient,) = torch.autograd.grad(integral, conductivity)
        print(f"d(b.u)/d(conductivity): sum {gradient.sum():.12g}, least {gradient.min():.12g}")


if __name__ == "__main__":
    main()
