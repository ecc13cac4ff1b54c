"""The operator −∇·(σ∇u) on cubic Lagrange elements, applied without assembling a matrix.

    A u = Rᵀ Gᵀ σ D G R u

R copies each unknown to the elements that share it, G takes reference gradients at the quadrature
points, and D holds each point's geometry. Rᵀ is a CSR gather with one row per unknown, and R is
one with a single entry in each row.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

import revstep
from fem.mesh import Array, Mesh, gradients, lattice, values

Gather: TypeAlias = Callable[[Tensor], Tensor]

NODES = np.array([0, (1 - 5**-0.5) / 2, (1 + 5**-0.5) / 2, 1])

# A CPU takes elements in chunks whose gradients stay in its cache. A GPU takes them all at once.
_CHUNK_BYTES = 2**20


def restriction_transpose(dofs: Array) -> tuple[Array, Array]:
    """The offsets and indices that sum element values back to the unknowns."""
    offsets = np.concatenate([[0], np.bincount(dofs.ravel()).cumsum()])
    return offsets.astype(np.int32), dofs.ravel().argsort(kind="stable").astype(np.int32)


class Laplacian:
    """With u = 0 on the whole boundary: `load` and every product are zero there."""

    def __init__(self, mesh: Mesh, device: torch.device | str = "cpu") -> None:
        d, dofs = mesh.dimension, mesh.number_points(len(NODES))
        tensor = functools.partial(torch.as_tensor, device=device)
        offsets, indices = restriction_transpose(dofs)
        self.elements, self.size = len(dofs), len(offsets) - 1
        self._assemble: Gather = revstep.CSR(offsets, indices, dofs.size).to(device)
        singles = np.arange(dofs.size + 1)
        self._restrict: Gather = revstep.CSR(singles, dofs.ravel(), self.size).to(device)
        self._interior = tensor(~_on_boundary(dofs, np.diff(offsets), d), dtype=torch.float64)

        points, weights = _gauss(len(NODES), d)
        volumes = _metric(tensor(mesh.jacobians(points)))[0] * tensor(weights)
        self.load = self._sum(volumes @ tensor(values(NODES, points, d)))

        points, weights = _gauss(d + 2, d)
        self._derivatives = tensor(gradients(NODES, points, d))
        volumes, inverse = _metric(tensor(mesh.jacobians(points)))
        geometry = (volumes * tensor(weights))[..., None, None] * inverse
        per_element = 8 * d * len(weights)
        self._chunk = _CHUNK_BYTES // per_element if geometry.is_cpu else self.elements
        # Each is [axis, element, axis, point].
        self._geometry = [g.permute(2, 0, 3, 1).contiguous() for g in geometry.split(self._chunk)]
        squares = torch.einsum("aqn,bqn->qabn", self._derivatives, self._derivatives)
        self._diagonals = geometry.flatten(1) @ squares.flatten(0, 2)

    def __call__(self, u: Tensor, conductivity: Tensor) -> Tensor:
        return self._sum(self._stiffness(u).mul_(conductivity[:, None]))

    def inverse_diagonal(self, conductivity: Tensor) -> Tensor:
        return self._interior / self._assemble((conductivity[:, None] * self._diagonals).ravel())

    def energies(self, u: Tensor, v: Tensor) -> Tensor:
        """∫∇u·∇v over each element: the derivative of v·Au by its conductivity."""
        return (self._stiffness(u) * self._restrict(v).view(self.elements, -1)).sum(1)

    def _sum(self, local: Tensor) -> Tensor:
        return self._assemble(local.ravel()).mul_(self._interior)

    def _stiffness(self, u: Tensor) -> Tensor:
        local = self._restrict(u).view(self.elements, -1)
        derivatives = self._derivatives.flatten(0, 1)
        for chunk, geometry in zip(local.split(self._chunk), self._geometry, strict=True):
            gradient = (chunk @ derivatives.T).view(len(chunk), len(geometry), 1, -1)
            flux = geometry[0] * gradient[:, 0]
            for axis in range(1, len(geometry)):
                flux.addcmul_(geometry[axis], gradient[:, axis])
            torch.mm(flux.flatten(1), derivatives, out=chunk)
        return local


def _gauss(per_axis: int, dimension: int) -> tuple[Array, Array]:
    """Points along one axis of the unit cell, and weights over the whole lattice."""
    points, weights = np.polynomial.legendre.leggauss(per_axis)
    return (points + 1) / 2, (weights / 2)[lattice(per_axis, dimension)].prod(1)


def _metric(jacobians: Tensor) -> tuple[Tensor, Tensor]:
    """√det g and g⁻¹ for g = JᵀJ, which holds for either orientation and for surfaces too."""
    g = torch.einsum("eqca,eqcb->eqab", jacobians, jacobians)
    if g.shape[-1] == 2:
        adjugate = g.flip(-1, -2) * g.new_tensor([[1, -1], [-1, 1]])
    else:
        adjugate = torch.linalg.cross(g.roll(-1, -2), g.roll(-2, -2))
    determinant = (adjugate[..., 0, :] * g[..., 0, :]).sum(-1)
    return determinant.sqrt(), adjugate / determinant[..., None, None]


def _on_boundary(dofs: Array, sharers: Array, dimension: int) -> Array:
    """A side is on the boundary if a node inside it belongs to one element alone."""
    positions, boundary = lattice(len(NODES), dimension), np.zeros(len(sharers), bool)
    for axis in range(dimension):
        for end in (0, len(NODES) - 1):
            side = positions[:, axis] == end
            inside = side & (np.delete(positions, axis, 1) == 1).all(1)
            boundary[dofs[sharers[dofs[:, inside.argmax()]] == 1][:, side]] = True
    if not boundary.any():
        raise ValueError("the mesh has no boundary, so the problem has no solution")
    return boundary
