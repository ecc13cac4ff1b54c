"""Solve −∇·(σ∇u) = 1 with u = 0 on the boundary, matrix-free, on cubic finite elements.

Prints the integral b·u, and its gradient with respect to each element's conductivity σ = 1.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fem import mesh, mfem_file
from fem.laplacian import Laplacian

MESHES = {"fichera": mesh.fichera, "star": mesh.star}


class Stop(NamedTuple):
    """Stop when r·z has fallen by this factor, or after this many updates."""

    tolerance: float = 1e-12
    iterations: int = 400


def conjugate_gradients(
    operator: Laplacian, conductivity: Tensor, b: Tensor, stop: Stop
) -> tuple[Tensor, int, float]:
    """The solution, the count of updates, and the factor by which r·z fell."""
    preconditioner = operator.inverse_diagonal(conductivity)
    u, r, z = torch.zeros_like(b), b.clone(), preconditioner * b
    p = z.clone()
    initial = rz = float(r @ z)
    updates = 0
    while rz > stop.tolerance * initial and updates < stop.iterations:
        product = operator(p, conductivity)
        step = rz / (p @ product)
        u.addcmul_(p, step)
        r.addcmul_(product, step, value=-1)
        torch.mul(preconditioner, r, out=z)
        rz, previous = float(r @ z), rz
        torch.add(z, p, alpha=rz / previous, out=p)
        updates += 1
    return u, updates, rz / initial if initial else 0.0


class Solve(torch.autograd.Function):
    """u(σ), differentiated by one more solve: Aλ = ū, then σ̄ = −λ·(∂A/∂σ)u. No iterate is kept."""

    @staticmethod
    def forward(ctx: Any, conductivity: Tensor, operator: Laplacian, stop: Stop) -> Any:
        u, updates, fall = conjugate_gradients(operator, conductivity, operator.load, stop)
        ctx.save_for_backward(conductivity, u)
        ctx.operator, ctx.stop = operator, stop
        return u, updates, fall

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, u_bar: Tensor, *_: None) -> tuple[Tensor, None, None]:
        conductivity, u = ctx.saved_tensors
        adjoint = conjugate_gradients(ctx.operator, conductivity, u_bar, ctx.stop)[0]
        return -ctx.operator.energies(u, adjoint), None, None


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
    u, updates, fall = Solve.apply(conductivity, operator, Stop(args.tolerance, args.iterations))
    seconds, integral = time.perf_counter() - start, operator.load @ u
    unfinished = "" if fall <= args.tolerance else f" (not converged: residual {fall**0.5:.2g})"
    print(f"iterations  {updates}{unfinished}\nsolve       {seconds:.3f} s")
    print(f"b.u         {integral.item():.15g}\nmax u       {u.max().item():.15g}", flush=True)
    (gradient,) = torch.autograd.grad(integral, conductivity)
    print(f"d(b.u)/d(conductivity): sum {gradient.sum():.12g}, least {gradient.min():.12g}")


if __name__ == "__main__":
    main()
