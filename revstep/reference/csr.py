"""The CSR gather and its adjoint, as sums over the matrix's entries in their order.

    y[..., row[j]] += sign[j] · weights[j] · x[..., column[j]]

A negative index i stands for the column −1 − i, with the sign −1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from revstep.reference.advection import Array


class _Entries(NamedTuple):
    rows: NDArray[np.int64]
    columns: NDArray[np.int64]
    signs: NDArray[np.int64]


def _entries(offsets: Sequence[int], indices: Sequence[int]) -> _Entries:
    signed = np.asarray(indices, np.int64)
    rows = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    return _Entries(rows, np.where(signed < 0, -1 - signed, signed), np.where(signed < 0, -1, 1))


def forward(x: Array, offsets: Sequence[int], indices: Sequence[int], weights: Array) -> Array:
    """The gather y of x, along the last axis."""
    rows, columns, signs = _entries(offsets, indices)
    y = np.zeros((*x.shape[:-1], len(offsets) - 1))
    np.add.at(y.T, rows, (signs * weights * x[..., columns]).T)
    return y


def adjoint(
    cotangent: Array, x: Array, offsets: Sequence[int], indices: Sequence[int], weights: Array
) -> tuple[Array, Array]:
    """The gradients of sum(cotangent * y) with respect to x and the weights."""
    rows, columns, signs = _entries(offsets, indices)
    x_grad = np.zeros(x.shape)
    np.add.at(x_grad.T, columns, (signs * weights * cotangent[..., rows]).T)
    products = signs * cotangent[..., rows] * x[..., columns]
    return x_grad, products.sum(axis=tuple(range(x.ndim - 1)))
