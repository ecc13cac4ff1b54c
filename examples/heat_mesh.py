"""Fit the conductivities of an unstructured mesh to how heat spreads through it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.tri import Triangulation
from torch import Tensor

import fitting
import revstep

NODES, STEPS, EVERY, DT = 4000, 200, 20, 0.03


class Mesh(NamedTuple):
    points: Tensor  # [2, nodes]
    triangles: Triangulation
    node: Tensor  # for each edge, in each direction; sorted
    neighbour: Tensor
    around: revstep.CSR  # sums over each node's neighbours


def disc(nodes: int, device: str) -> Mesh:
    """Random points, sorted into bands so that neighbours lie near in memory."""
    turns, radius = np.random.default_rng(0).random((2, nodes))
    x, y = np.sqrt(radius) * [np.cos(2 * np.pi * turns), np.sin(2 * np.pi * turns)]
    order = np.lexsort((x, np.round(y * nodes**0.5 / 8)))
    triangles = Triangulation(x[order], y[order])
    edges = np.unique(np.concatenate([triangles.edges, triangles.edges[:, ::-1]]), axis=0)
    node, neighbour = torch.tensor(edges.T, dtype=torch.int64, device=device)
    around = revstep.CSR(F.pad(node.bincount().cumsum(0), (1, 0)), neighbour, nodes)
    points = torch.tensor(np.stack([x[order], y[order]]), dtype=torch.float32, device=device)
    return Mesh(points, triangles, node, neighbour, around)


def step(u: Tensor, around: revstep.CSR, conductance: Tensor, outward: Tensor) -> Tensor:
    """`outward` is each node's total conductance. The last term is radiation."""
    inward: Tensor = around(u, conductance)
    return u + DT * (inward - outward * u - 0.01 * u**4)


def temperatures(mesh: Mesh, start: Tensor, conductivity: Tensor) -> Tensor:
    conductance = (conductivity[mesh.node] + conductivity[mesh.neighbour]) / 2
    outward = mesh.around(torch.ones_like(conductivity), conductance)

    def observed(u: Tensor, _: None) -> tuple[Tensor, Tensor]:
        u = step(u, mesh.around, conductance, outward)
        return u, u

    later: Tensor = revstep.scan(observed, start, None, steps=STEPS, every=EVERY)[1]
    return later


def main(argv: Sequence[str] | None = None) -> None:
    args = fitting.arguments(__doc__, "heat_mesh.png", 400, argv)
    mesh = disc(NODES, args.device)
    x, y = mesh.points
    truth = 1 + 0.8 * ((x + 0.35).hypot(y - 0.2) < 0.3) - 0.7 * ((x - y - 0.6).abs() < 0.15)
    start = 1 + 0.5 * torch.stack([(9 * x).sin(), (9 * y).sin(), (7 * (x + y)).cos()])
    observed, logarithm = temperatures(mesh, start, truth), torch.zeros_like(truth).requires_grad_()

    def loss() -> Tensor:
        return F.mse_loss(temperatures(mesh, start, logarithm.exp()), observed)

    history = fitting.descend(loss, [logarithm], args.iterations, 0.05)
    print(f"error {(logarithm.exp() - truth).norm() / (1 - truth).norm():.6f} of the first")
    fields = {"True": truth, "Recovered": logarithm.exp()}
    fitting.save(args.picture, "conductivity", fields, history, triangles=mesh.triangles)


if __name__ == "__main__":
    main()
