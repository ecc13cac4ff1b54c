"""What the gather's launch code compiles and launches."""

import numpy as np
import pytest
import torch

import revstep
from revstep.kernels.csr import checks
from tests.csr.support import random_rows
from tests.harness.allocations import Allocations

pytest.importorskip("triton")

from tests.harness.compiled import TARGETS, compile_launches
from tests.harness.interpreted import watch


def gradients(dtype, batch, innermost, wide):
    """Matrices of many sizes and row lengths, at several alignments."""
    limit, checks.INT32_LIMIT = checks.INT32_LIMIT, 0 if wide else checks.INT32_LIMIT
    rng = np.random.default_rng(0)
    for lengths, size in (([1], 2), ([2] * 16, 32), ([0, 5000, 3], 17), ([33] * 301, 999)):
        x = torch.ones(batch * size + size % 2, dtype=dtype)[size % 2 :]
        x = x.view(size, batch).T if innermost else x.view(batch, size)
        offsets, indices = random_rows(lengths, size, rng)
        weights = torch.ones(len(indices), dtype=dtype, requires_grad=True)
        y = revstep.csr_gather(x.requires_grad_(), offsets, indices, weights, backend="triton")
        y.backward(torch.ones_like(y))
    checks.INT32_LIMIT = limit


@pytest.mark.compiles
@pytest.mark.parametrize(
    "case",
    [
        (torch.float64, 1, False, False),
        (torch.float64, 64, True, True),
        (torch.float32, 3, True, False),
        (torch.float32, 64, False, False),
    ],
    ids=str,
)
def test_a_new_matrix_compiles_nothing(case):
    kernels = ("gather_rows", "gather_rows", "entry_products")  # the transpose permutes weights
    assert sorted((b.target, b.kernel) for b in compile_launches(gradients, *case)) == sorted(
        (target, kernel) for target in TARGETS for kernel in kernels
    )


@pytest.mark.interpreter
def test_a_long_row_is_spread_over_programs_and_no_count_visits_the_host():
    gather = revstep.CSR(*random_rows([1, 20_000, 2], 7, np.random.default_rng(0)), 7)
    gather(torch.ones(7), backend="triton")
    with watch() as launches, Allocations() as seen:
        assert gather(torch.ones(7), backend="triton").tolist() == [1, 20_000, 2]
    assert torch.ops.aten._local_scalar_dense.default not in seen.operations
    assert len(launches) == 3
    programs = [access.program for access in launches[0].accesses]
    assert len(set(programs)) == 3
    assert max(map(programs.count, set(programs))) < 80


@pytest.mark.interpreter
def test_an_offset_past_two_to_the_31():
    pages = torch.from_numpy(np.zeros(2**31 + 8, np.float32))  # untouched, so never backed
    x = pages.as_strided((2, 5), (1, 2**29))
    x[:, 4] = torch.tensor([3.0, 4.0])
    for backend in ("triton", "c"):
        weights = torch.ones(1, requires_grad=True)
        with watch():
            y = revstep.csr_gather(x, [0, 1], [4], weights, backend=backend)
            y.sum().backward()
        assert (y.tolist(), weights.grad.item()) == ([[3], [4]], 7)
