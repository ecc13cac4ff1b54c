"""The operator −∇·(σ∇u) on cubic Lagrange elements, applied without assembling a matrix.

    A u = Rᵀ Gᵀ σ D G R u

R copies each unknown to the elements that share it, G takes reference gradients at the quadrature
points, and D holds each point's geometry. R and Rᵀ are CSR gathers. G acts along one axis at a
time, as a small matrix, so the whole operator fuses.

Values on elements are laid out as [block, z, y, x, element in the block], and kernels vectorise
over the last axis. One kernel does all the work within the planes of constant z.
"""

import functools
import math
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import revstep
from fem.mesh import Array, Mesh, gradients, lattice, values

NODES = np.array([0, (1 - 5**-0.5) / 2, (1 + 5**-0.5) / 2, 1])

# The elements in a block, by device: a cache line of them, or enough for a warp's loads.
_BLOCK = {"cpu": 8, "cuda": 32}

# D is symmetric, and this is where each of its entries is among those that are stored.
_PAIRS = [[0, 1, 3], [1, 2, 4], [3, 4, 5]]

# A CPU takes elements in chunks of about so many nodes, whose intermediates stay in its cache.
_CHUNK_NODES = 2**14

# Unknowns are sorted within the runs that so many elements use first.
_SORTED_ELEMENTS = 256


def restriction_transpose(dofs: Array) -> tuple[Array, Array]:
    """The offsets and indices that sum element values back to the unknowns."""
    offsets = np.concatenate([[0], np.bincount(dofs.ravel()).cumsum()])
    return offsets.astype(np.int32), dofs.ravel().argsort(kind="stable").astype(np.int32)


class Laplacian:
    """With u = 0 on the whole boundary: `load` is zero there, and the operator is the identity."""

    def __init__(self, mesh: Mesh, device: torch.device | str = "cpu") -> None:
        d, dofs = mesh.dimension, _sorted_by_sharers(mesh.number_points(len(NODES)))
        tensor = functools.partial(torch.as_tensor, device=device)
        offsets, indices = restriction_transpose(dofs)
        self.dimension, self.elements, self.size = d, len(dofs), len(offsets) - 1
        kind = torch.device(device).type
        self._block = _BLOCK[kind]
        self._chunks = math.ceil(dofs.size / _CHUNK_NODES) if kind == "cpu" else 1
        interior = ~_on_boundary(dofs, np.diff(offsets), d)
        self._interior = tensor(interior)

        # For each place in the blocks, its entry of `dofs`, or −1 past the last element.
        entries = self._in_blocks(1 + torch.arange(dofs.size).view(dofs.shape)).ravel().numpy() - 1
        places = entries.argsort()[-dofs.size :]
        self._assemble = revstep.CSR(offsets, places[indices], len(entries)).to(device)
        is_read = (entries >= 0) & interior[dofs.ravel()[entries]]
        singles = np.concatenate([[0], is_read.cumsum()])
        self._restrict = revstep.CSR(singles, dofs.ravel()[entries[is_read]], self.size).to(device)

        points, weights = _gauss(len(NODES), d)
        volumes = _metric(tensor(mesh.jacobians(points)))[0] * tensor(weights)
        self.load = self._to_unknowns(volumes @ tensor(values(NODES, points, d))) * self._interior

        points, weights = _gauss(d + 2, d)
        self._values = tensor(values(NODES, points, 1))
        self._slopes = tensor(gradients(NODES, points, 1)[0])
        volumes, inverse = _metric(tensor(mesh.jacobians(points)))
        geometry = (volumes * tensor(weights))[..., None, None] * inverse
        planes = (self._chunks, -1, len(points), len(points), self._block)
        pairs = ((a, b) for b in range(d) for a in range(b + 1))
        self._geometry = [self._in_blocks(geometry[..., a, b]).view(planes) for a, b in pairs]
        derivatives = tensor(gradients(NODES, points, d))
        squares = torch.einsum("aqn,bqn->qabn", derivatives, derivatives)
        self._diagonals = geometry.flatten(1) @ squares.flatten(0, 2)

    def __call__(self, u: Tensor, conductivity: Tensor) -> Tensor:
        planes = len(self._values) ** (self.dimension - 2)
        sigma = self._in_blocks(conductivity[:, None].expand(-1, planes))
        local = self._restrict(u)
        if self._chunks == 1:
            local = self._stiffness(sigma, local, [part[0] for part in self._geometry])
        else:
            chunks = (self._in_chunks(sigma), self._in_chunks(local), self._geometry)
            _, local = revstep.scan(lambda s, x: (s, self._stiffness(*x)), u.new_zeros(()), chunks)
        return torch.where(self._interior, self._assemble(local.ravel()), u)

    def _stiffness(self, sigma: Tensor, local: Tensor, geometry: list[Tensor]) -> Tensor:
        """Gᵀ σ D G on the elements of one chunk."""
        values, slopes = self._values, self._slopes
        if self.dimension == 2:
            (nodes,) = self._within_planes(sigma, geometry, local)
            return torch.stack(nodes, -2)
        lines = local.view(len(sigma), len(NODES), -1)
        along_z = _along_z(values, lines), _along_z(slopes, lines)
        nodes = [
            _along_z(values.T, a.view(sigma.shape)) + _along_z(slopes.T, b.view(sigma.shape))
            for a, b in zip(*self._within_planes(sigma, geometry, *along_z), strict=True)
        ]
        return torch.stack(nodes, -2)

    def diagonal(self, conductivity: Tensor) -> Tensor:
        assembled = self._to_unknowns(conductivity[:, None] * self._diagonals)
        return torch.where(self._interior, assembled, 1)

    def _within_planes(
        self, sigma: Tensor, geometry: list[Tensor], u: Tensor, *slope: Tensor
    ) -> list[list[Tensor]]:
        """Gᵀ σ D G along x and y, for the values of u and any slope along z in each plane.

        Returns the terms that go back through each of those, as a field for each node of a plane.
        """
        values, slopes = self._values, self._slopes
        u, *others = (v.view(-1, len(NODES), len(NODES), self._block) for v in (u, *slope))
        gradient = [
            _along_y(values, _along_x(slopes, u)),
            _along_y(slopes, _along_x(values, u)),
            *(_along_y(values, _along_x(values, v)) for v in others),
        ]
        sigma = sigma.view(-1, 1, 1, self._block)
        flux_x, flux_y, *flux_z = (
            sigma * _sum(geometry[_PAIRS[a][b]] * part for b, part in enumerate(gradient))
            for a in range(self.dimension)
        )
        terms = [
            _along_y(values.T, _along_x(slopes.T, flux_x))
            + _along_y(slopes.T, _along_x(values.T, flux_y)),
            *(_along_y(values.T, _along_x(values.T, flux)) for flux in flux_z),
        ]
        return [
            [node.contiguous() for row in term.unbind(1) for node in row.unbind(1)]
            for term in terms
        ]

    def _to_unknowns(self, local: Tensor) -> Tensor:
        """Sum [element, node] over the elements that share each unknown."""
        sums: Tensor = self._assemble(self._in_blocks(local).ravel())
        return sums

    def _in_chunks(self, blocks: Tensor) -> Tensor:
        return blocks.view(self._chunks, -1, *blocks.shape[1:])

    def _in_blocks(self, local: Tensor) -> Tensor:
        """From [element, point] to [block, point, element], with zeros to fill the last chunk."""
        padded = F.pad(local, (0, 0, 0, -self.elements % (self._chunks * self._block)))
        return padded.reshape(-1, self._block, local.shape[1]).transpose(1, 2).contiguous()


def _along_x(matrix: Tensor, planes: Tensor) -> Tensor:
    return torch.einsum("qx,pyxe->pyqe", matrix, planes)


def _along_y(matrix: Tensor, planes: Tensor) -> Tensor:
    return torch.einsum("qy,pyxe->pqxe", matrix, planes)


def _along_z(matrix: Tensor, blocks: Tensor) -> Tensor:
    return torch.einsum("qz,bze->bqe", matrix, blocks).contiguous()


def _sum(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.add, terms)


def _sorted_by_sharers(dofs: Array) -> Array:
    """Renumber the unknowns, so that rows of Rᵀ which are summed abreast have equal lengths."""
    _, first, sharers = np.unique(dofs, return_index=True, return_counts=True)
    order = np.lexsort((sharers, first // (_SORTED_ELEMENTS * dofs.shape[1])))
    numbers: Array = order.argsort()[dofs]
    return numbers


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
