"""The two large Poisson solves on the CPU, beside PyMFEM's partial assembly. Set-up is apart."""

import time
from unittest import mock

import numpy as np
import pytest
import torch

import poisson
from bench import measure
from fem import laplacian, mfem_file
from fem.laplacian import Laplacian

# Levels, iterations, and b·u where the solve stops. The star's is still rising in its sixth digit.
SOLVES = {"star": (5, 400, 0.6901), "fichera": (4, 270, 0.3978816018)}
PLAIN_ITERATIONS = 8


def ours(name, device="cpu"):
    operator = Laplacian(poisson.MESHES[name]().refined(SOLVES[name][0]), device)
    conductivity = operator.load.new_ones(operator.elements)

    def solve():
        u, updates, _ = poisson.solve(operator, conductivity, poisson.Stop())
        return updates, float(operator.load @ u)

    return solve


def plain_iterations(name):
    """The first iterations in PyTorch, but for the gathers. A scan over chunks would be fused."""
    with mock.patch.object(laplacian, "_CHUNK_NODES", 2**62):
        operator = Laplacian(poisson.MESHES[name]().refined(SOLVES[name][0]))
    conductivity = operator.load.new_ones(operator.elements)
    diagonal = operator.diagonal(conductivity)

    def iterate():
        u, r = torch.zeros_like(operator.load), operator.load
        p = z = r / diagonal
        for _ in range(PLAIN_ITERATIONS):
            q, rz = operator(p, conductivity), r @ z
            alpha = rz / (p @ q)
            u, r = u + alpha * p, r - alpha * q
            z = r / diagonal
            p = z + (r @ z) / rz * p
        return u

    return iterate


def pymfem(name):
    mfem = pytest.importorskip("mfem.ser")
    coarse = poisson.MESHES[name]()
    d = coarse.dimension
    grid = mfem.Mesh(d, len(coarse.vertices), len(coarse.elements))
    for vertex in coarse.vertices:
        grid.AddVertex(vertex.tolist())
    for element in coarse.elements[:, mfem_file.CORNERS[: 2**d]]:
        (grid.AddQuad if d == 2 else grid.AddHex)(element.tolist())
    grid.RemoveUnusedVertices()
    grid.FinalizeMesh()
    for _ in range(SOLVES[name][0]):
        grid.UniformRefinement()
    basis, one, boundary = mfem.H1_FECollection(3, d), mfem.ConstantCoefficient(1), mfem.intArray()
    space = mfem.FiniteElementSpace(grid, basis)
    space.GetBoundaryTrueDofs(boundary)
    load, form, u = mfem.LinearForm(space), mfem.BilinearForm(space), mfem.GridFunction(space)
    load.AddDomainIntegrator(mfem.DomainLFIntegrator(one))
    load.Assemble()
    form.SetAssemblyLevel(mfem.AssemblyLevel_PARTIAL)
    form.AddDomainIntegrator(mfem.DiffusionIntegrator(one))
    form.Assemble()
    u.Assign(0.0)
    a, x, b = mfem.OperatorPtr(), mfem.Vector(), mfem.Vector()
    form.FormLinearSystem(boundary, u, load, a, x, b)
    jacobi, cg = mfem.OperatorJacobiSmoother(form, boundary), mfem.CGSolver()
    cg.SetRelTol(1e-6)
    cg.SetMaxIter(400)
    cg.SetPrintLevel(-1)
    cg.SetOperator(a.Ptr())
    cg.SetPreconditioner(jacobi)

    def solve():
        x.Assign(0.0)
        cg.Mult(b, x)
        return cg.GetNumIterations(), float(np.dot(b.GetDataArray(), x.GetDataArray()))

    solve.keep_alive = (grid, basis, one, boundary, space, load, form, u, a, jacobi)
    return solve


def checked(name, prepare):
    """A solve that has given the right figures, and the time that it took to set up."""
    start = time.perf_counter()
    solve = prepare(name)
    figures = {"set-up s": time.perf_counter() - start}
    _, iterations, integral = SOLVES[name]
    digits = 1e-4 if name == "star" else 1e-9
    assert solve() == (pytest.approx(iterations, abs=2), pytest.approx(integral, rel=digits))
    return solve, figures


@pytest.mark.parametrize("name", SOLVES)
def test_solve(record, name):
    """Target: three times PyMFEM."""
    prepared = {"revstep": checked(name, ours), "PyMFEM": checked(name, pymfem)}
    times = measure.in_turns({system: solve for system, (solve, _) in prepared.items()}, 2)
    for system, (_, figures) in prepared.items():
        record(f"Poisson solve, {name}", system, times[system], **figures)
    (seconds,) = measure.in_turns({"plain": plain_iterations(name)}, 2).values()
    whole = seconds / PLAIN_ITERATIONS * SOLVES[name][1]
    record(f"Poisson solve, {name}", f"plain loop, from {PLAIN_ITERATIONS} iterations", whole)
