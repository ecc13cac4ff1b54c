"""The CSR gather and its adjoint, one entry at a time."""

from collections.abc import Iterator, Sequence

import numpy as np

from revstep.reference.advection import Array


def _entries(offsets: Sequence[int], indices: Sequence[int]) -> Iterator[tuple[int, int, int, int]]:
    for row in range(len(offsets) - 1):
        for j in range(offsets[row], offsets[row + 1]):
            yield (row, j, indices[j], 1) if indices[j] >= 0 else (row, j, -1 - indices[j], -1)


def forward(x: Array, offsets: Sequence[int], indices: Sequence[int], weights: Array) -> Array:
    y = np.zeros((*x.shape[:-1], len(offsets) - 1))
    for row, j, column, sign in _entries(offsets, indices):
        y[..., row] += sign * weights[j] * x[..., column]
    return y


def adjoint(
    cotangent: Array, x: Array, offsets: Sequence[int], indices: Sequence[int], weights: Array
) -> tuple[Array, Array]:
    """The gradients of sum(cotangent * y) with respect to x and the weights."""
    x_bar, weights_bar = np.zeros(x.shape), np.zeros(len(indices))
    for row, j, column, sign in _entries(offsets, indices):
        x_bar[..., column] += sign * weights[j] * cotangent[..., row]
        weights_bar[j] = sign * np.sum(cotangent[..., row] * x[..., column])
    return x_bar, weights_bar
