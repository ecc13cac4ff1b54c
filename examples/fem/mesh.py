"""Meshes of straight-sided quadrilaterals or hexahedra, and the numbering of points on them.

An element's points are listed as a lattice, first axis fastest. So corner k lies at the far end of
axis a if bit a of k is set.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True)
class Mesh:
    vertices: Array  # [vertex, coordinate]
    elements: Array  # [element, corner]

    @property
    def dimension(self) -> int:
        return int(self.elements.shape[1]).bit_length() - 1

    def jacobians(self, points: Array) -> Array:
        """[element, point, coordinate, axis], at the lattice with these `points` on each axis."""
        derivatives = gradients(np.array([0.0, 1.0]), points, self.dimension)
        result: Array = np.tensordot(self.vertices[self.elements], derivatives, (1, 2))
        return result.transpose(0, 3, 1, 2)

    def refined(self, levels: int = 1) -> "Mesh":
        """Halve every element along each axis, `levels` times."""
        mesh, d = self, self.dimension
        midpoints = values(np.array([0.0, 1.0]), np.array([0, 0.5, 1]), d)
        children = (lattice(2, d)[:, None] + lattice(2, d)) @ 3 ** np.arange(d)
        for _ in range(levels):
            numbers = mesh.number_points(3)
            vertices = np.empty((numbers.max() + 1, mesh.vertices.shape[1]))
            vertices[numbers] = midpoints @ mesh.vertices[mesh.elements]
            mesh = Mesh(vertices, numbers[:, children].reshape(-1, 2**d))
        return mesh

    def number_points(self, per_axis: int) -> Array:
        """[element, point]: number a lattice of 3 or 4 points per axis, shared points once.

        A point lies inside one vertex, edge, face or cell. The corner of it that is nearest the
        point and the corner opposite name the point, whichever way each element is turned. A
        midpoint has no nearest corner, and takes the lowest-numbered.
        """
        positions, bits = lattice(per_axis, self.dimension), 2 ** np.arange(self.dimension)
        nearest = (positions >= per_axis / 2) @ bits
        spanned = ((positions > 0) & (positions < per_axis - 1)) @ bits
        count, corners = len(self.vertices), self.elements.astype(np.int64)
        starts = range(2**self.dimension if per_axis == 3 else 1)
        names = functools.reduce(
            np.minimum,
            (
                corners[:, corner] * count + corners[:, corner ^ spanned]
                for corner in (nearest ^ (start & spanned) for start in starts)
            ),
        )
        # In order of first use, which keeps neighbours close in memory.
        _, first, numbers = np.unique(names, return_index=True, return_inverse=True)
        ranks: Array = first.argsort().argsort()
        return ranks[numbers].reshape(names.shape)


def lattice(per_axis: int, dimension: int) -> Array:
    """[point, axis]: integer positions, first axis fastest."""
    return np.array(list(itertools.product(range(per_axis), repeat=dimension)))[:, ::-1]


def values(nodes: Array, points: Array, dimension: int) -> Array:
    """[point, node]: the tensor-product Lagrange basis."""
    return functools.reduce(np.kron, [_lagrange(nodes, points, 0)] * dimension)


def gradients(nodes: Array, points: Array, dimension: int) -> Array:
    """[axis, point, node]: the derivatives of that basis."""
    orders = np.eye(dimension, dtype=int)[:, ::-1]
    factors = ([_lagrange(nodes, points, order) for order in row] for row in orders)
    return np.stack([functools.reduce(np.kron, row) for row in factors])


def _lagrange(nodes: Array, points: Array, derivative: int) -> Array:
    others = (np.delete(nodes, k) for k in range(len(nodes)))
    basis = [
        np.polynomial.Polynomial.fromroots(roots) / np.prod(node - roots)
        for node, roots in zip(nodes, others, strict=True)
    ]
    return np.stack([function.deriv(derivative)(points) for function in basis], axis=1)


def fichera() -> Mesh:
    """The cube [−1, 1]³ without the octant x, y, z < 0, as seven unit cubes."""
    cubes = Mesh(2.0 * lattice(2, 3) - 1, np.arange(8)[None]).refined()
    return Mesh(cubes.vertices, cubes.elements[1:])


def star() -> Mesh:
    """Five rhombi of unit side around the origin, each cut in four."""
    angles, k = 2 * np.pi * np.arange(5) / 5, np.arange(5)
    spokes = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    vertices = np.concatenate([np.zeros((1, 2)), spokes, spokes + np.roll(spokes, -1, 0)])
    return Mesh(vertices, np.stack([0 * k, 1 + k, 1 + (k + 1) % 5, 6 + k], axis=1)).refined()
