"""Matrices for the gather benchmarks, and each system's product with them."""

import functools
import time
import warnings
from typing import NamedTuple

import numpy as np
import torch

import revstep
from fem import mesh
from fem.laplacian import restriction_transpose


class Matrix(NamedTuple):
    offsets: np.ndarray
    indices: np.ndarray
    size: int
    values: np.ndarray | None = None

    def entry_rows(self):
        return np.repeat(np.arange(len(self.offsets) - 1, dtype=np.int32), np.diff(self.offsets))

    def transpose(self):
        order = self.indices.argsort(kind="stable")
        offsets = _offsets(np.bincount(self.indices, minlength=self.size))
        values = None if self.values is None else self.values[order]
        return Matrix(offsets, self.entry_rows()[order], len(self.offsets) - 1, values)

    def sparse(self, device):
        values = np.ones(len(self.indices)) if self.values is None else self.values
        arrays = (torch.tensor(a, device=device) for a in (self.offsets, self.indices, values))
        with warnings.catch_warnings(action="ignore"):
            return torch.sparse_csr_tensor(*arrays, (len(self.offsets) - 1, self.size))


def _offsets(lengths):
    return np.concatenate([[0], lengths.cumsum()]).astype(np.int32)


def _random(lengths, size, rng):
    """Weighted, with each row's columns distinct and sorted, as torch.sparse requires."""
    rows = np.repeat(np.arange(len(lengths)), lengths)
    rows, columns = np.divmod(np.unique(rows * size + rng.integers(0, size, len(rows))), size)
    offsets = _offsets(np.bincount(rows, minlength=len(lengths)))
    return Matrix(offsets, columns.astype(np.int32), size, rng.normal(size=len(rows)))


@functools.cache
def matrix(name):
    rng = np.random.default_rng(0)
    if name == "power law":
        return _random(rng.zipf(2.0, 200_000).clip(max=50_000), 200_000, rng)
    if name == "one long row":
        lengths = rng.integers(0, 6, 200_000)
        lengths[70_001] = 1_390_000  # a million are left once repeats are dropped
        return _random(lengths, 2_000_000, rng)
    dofs = mesh.fichera().refined(4).number_points(4)
    if name == "restriction by entity":  # as MFEM numbers: vertices, then edges, faces and cells
        kinds = np.empty(dofs.max() + 1, int)
        kinds[dofs] = np.isin(mesh.lattice(4, 3), (1, 2)).sum(1)
        dofs = kinds.argsort(kind="stable").argsort()[dofs]
    return Matrix(*restriction_transpose(dofs), dofs.size)


def prepare(system, m, backward, device):
    """A call that takes [batch, size] or [size] to the product; with `backward`, the transpose's.

    revstep's backward goes through autograd. The peers get the transposed matrix ready-made, which
    is faster than their own autograd.
    """
    if system == "revstep":
        if m.values is None:
            gather = revstep.CSR(m.offsets, m.indices, m.size).to(device)
        else:
            gather = revstep.CSR.from_matrix(m.sparse(device))
        return _through_autograd(gather, m.size) if backward else gather
    return PEERS[system](m.transpose() if backward else m, device)


def _through_autograd(gather, size):
    graph = []

    def run(g):
        if not graph:
            x = g.new_zeros(size, *g.shape[:-1]).movedim(0, -1).requires_grad_()
            graph.extend([gather(x), x])
        return torch.autograd.grad(*graph, g, retain_graph=True)[0]

    return run


def _scipy(m, device):
    from scipy.sparse import csr_array

    values = np.ones(len(m.indices)) if m.values is None else m.values
    a = csr_array((values, m.indices, m.offsets), shape=(len(m.offsets) - 1, m.size))
    return lambda x: torch.from_numpy((a @ x.numpy().T).T)


def _sparse(m, device):
    a = m.sparse(device)
    return lambda x: (a @ x.t()).t()


def _index_add(m, device):
    rows, indices = (torch.tensor(a, device=device).long() for a in (m.entry_rows(), m.indices))
    values = None if m.values is None else torch.tensor(m.values, device=device)

    def run(x):
        flip = not x.is_contiguous()  # work along whichever axis is laid out for it
        x, axis = (x.T, 0) if flip else (x, x.ndim - 1)
        terms = x.index_select(axis, indices)
        if values is not None:
            terms *= values[:, None] if flip else values
        shape = (*x.shape[:axis], len(m.offsets) - 1, *x.shape[axis + 1 :])
        y = x.new_zeros(shape).index_add_(axis, rows, terms)
        return y.T if flip else y

    return run


def _embedding_bag(m, device):
    offsets, indices = (torch.tensor(a, device=device) for a in (m.offsets, m.indices))
    values = None if m.values is None else torch.tensor(m.values, device=device)
    options = {"mode": "sum", "per_sample_weights": values, "include_last_offset": True}

    def run(x):
        table = x.view(-1, m.size).T.contiguous()
        y = torch.nn.functional.embedding_bag(indices, table, offsets, **options)
        return y.T.view(*x.shape[:-1], -1)

    return run


PEERS = {
    "scipy": _scipy,
    "torch.sparse": _sparse,
    "index_add": _index_add,
    "embedding_bag": _embedding_bag,
}

# Matrix, batch, and whether the batch is innermost in memory.
CASES = [
    *((name, 1, False) for name in ("restriction", "restriction by entity")),
    *((name, 1, False) for name in ("power law", "one long row")),
    *(
        (name, batch, innermost)
        for name in ("restriction", "power law")
        for batch in (3, 64)
        for innermost in (False, True)
    ),
]


def title(name, batch, innermost, backward):
    layout = "" if batch == 1 else f", batch {batch} {'innermost' if innermost else 'outermost'}"
    return f"gather, {name}{layout}, {'backward' if backward else 'forward'}"


def operand(m, batch, innermost, backward, device):
    size = len(m.offsets) - 1 if backward else m.size
    shape = (size,) if batch == 1 else (size, batch) if innermost else (batch, size)
    x = torch.rand(shape, dtype=torch.float64, device=device)
    return x.T if innermost else x


def check(y, m, x, backward):
    """The first and last batch entries, against NumPy."""
    m = m.transpose() if backward else m
    for b in (0, -1):
        terms = torch.atleast_2d(x)[b].cpu().numpy()[m.indices]
        terms = terms if m.values is None else terms * m.values
        expected = np.bincount(m.entry_rows(), terms, len(m.offsets) - 1)
        np.testing.assert_allclose(torch.atleast_2d(y)[b].cpu(), expected, rtol=1e-9, atol=1e-9)


def measure(compare, case, backward, system, device, finished=lambda work: work):
    """Preparation is the set-up and the first call, with kernels already built."""
    name, batch, innermost = case
    m = matrix(name)
    x = operand(m, batch, innermost, backward, device)
    if system == "revstep":
        prepare(system, m, backward, device)(x)
    start = time.perf_counter()
    product = prepare(system, m, backward, device)
    run = finished(lambda: product(x))
    y = run()
    figures = {"prepare s": time.perf_counter() - start}
    check(y, m, x, backward)
    del y
    rounds = 8 if batch > 3 else None  # on a virtual machine, fresh pages can slow several in a row
    compare(f"{title(*case, backward)} ({device})", system, run, rounds, **figures)
