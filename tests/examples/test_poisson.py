"""The Poisson example against MFEM 4.10's figures and finite differences."""

import numpy as np
import pytest
import torch

import poisson
from fem import laplacian, mesh, mfem_file
from fem.laplacian import Laplacian
from tests.harness.allocations import Allocations
from tests.support import mfem_file as data

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
EXACT = poisson.Stop(1e-28, 10_000)

# Mesh, level: dofs, iterations, b·u, max u.
TABLE = {
    ("star", 0): (211, 19, 0.689419156948398, 0.322324424481433),
    ("star", 1): (781, 44, 0.689893885383249, 0.322525737417287),
    ("star", 2): (3001, 89, 0.690044563819838, 0.322569376489103),
    ("star", 3): (11761, 183, 0.690092115954761, 0.322583298583868),
    ("star", 5): (185281, 400, 0.690111825348992, 0.322589076316510),
    ("fichera", 0): (316, 12, 0.392491539002183, 0.151100138128549),
    ("fichera", 1): (1981, 30, 0.396436706970401, 0.150068849501675),
    ("fichera", 2): (13897, 63, 0.397401498310592, 0.153734170922286),
    ("fichera", 4): (802081, 270, 0.397881601803415, 0.154129156037057),
}
CASES = [
    pytest.param(*case, marks=[pytest.mark.long] if dofs > 100_000 else [])
    for case, (dofs, *_) in TABLE.items()
]


def solve(grid, stop=EXACT, device="cpu"):
    operator = grid if isinstance(grid, Laplacian) else Laplacian(grid, device)
    u, updates, _ = poisson.solve(operator, operator.load.new_ones(operator.elements), stop)
    return len(u), updates, float(operator.load @ u), float(u.max())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "level"), CASES)
def test_mfems_figures(name, level, device):
    coarse = mesh.fichera() if name == "fichera" else mfem_file.read(data("star.mesh"))
    operator = Laplacian(coarse.refined(level), device)
    dofs, iterations, *values = TABLE[name, level]
    assert solve(operator, poisson.Stop())[:2] == (dofs, pytest.approx(iterations, abs=2))
    assert solve(operator)[2:] == pytest.approx(values, rel=1e-10)


def test_the_built_in_meshes_are_mfems():
    from_file = solve(mfem_file.read(data("fichera.mesh")))
    assert solve(mesh.fichera())[2:] == pytest.approx(from_file[2:], rel=1e-12)
    assert solve(mesh.star())[2:] == pytest.approx(TABLE["star", 0][2:], rel=1e-5)


@pytest.mark.parametrize("make", [mesh.fichera, mesh.star])
def test_elements_may_be_turned_and_mirrored_and_lie_in_space(make):
    grid, rng = make(), np.random.default_rng(0)
    d, corners = grid.dimension, mesh.lattice(2, grid.dimension)
    turns = ((corners[:, rng.permutation(d)] ^ rng.integers(0, 2, d)) for _ in grid.elements)
    elements = [e[turn @ 2 ** np.arange(d)] for e, turn in zip(grid.elements, turns, strict=True)]
    rotation = np.linalg.qr(rng.normal(size=(3, 3)))[0][:d]
    turned = mesh.Mesh(grid.vertices @ rotation, np.array(elements))
    actual, expected = solve(turned.refined()), solve(grid.refined())
    assert actual[0] == expected[0]
    assert actual[2:] == pytest.approx(expected[2:], rel=1e-11)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("make", [mesh.fichera, mesh.star])
def test_the_gradient_against_finite_differences(make, device, monkeypatch):
    monkeypatch.setattr(laplacian, "_CHUNK_NODES", 448 if make is mesh.fichera else 120)
    operator = Laplacian(make(), device)
    conductivity = (0.5 + torch.rand(operator.elements)).to(operator.load).requires_grad_()
    probe = torch.randn(operator.size).to(operator.load)

    def functionals(conductivity):
        return torch.stack([operator.load, probe]) @ poisson.solve(operator, conductivity, EXACT).u

    assert torch.autograd.gradcheck(functionals, conductivity, eps=1e-5, atol=1e-9, rtol=1e-6)


def test_memory_does_not_grow_with_the_iterations():
    operator = Laplacian(mesh.fichera().refined())

    def peak(tolerance):
        conductivity = operator.load.new_ones(operator.elements, requires_grad=True)
        with Allocations() as seen:
            u, updates, _ = poisson.solve(operator, conductivity, poisson.Stop(tolerance))
            (operator.load @ u).backward()
        return updates, seen.peak

    peak(1e-4)
    (few, first), (many, second) = peak(1e-4), peak(1e-20)
    assert many > 2 * few
    assert first == second


def test_the_script(capsys):
    poisson.main(["--level", "1", "--device", "cpu"])
    assert "dofs        1981\niterations  30\n" in capsys.readouterr().out
    poisson.main(["--mesh", "star", "--iterations", "3"])
    assert "3 (not converged" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"absent\.mesh: No such file"):
        poisson.main(["--mesh", "absent.mesh"])
