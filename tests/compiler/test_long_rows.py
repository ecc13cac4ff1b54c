"""Long rows of a CSR inside a step, which a Triton program shares out among its lanes."""

import collections

import numpy as np
import pytest
import torch

import revstep
from tests.compiler.support import assert_fused_matches
from tests.csr.support import random_rows
from tests.loop.support import leaf, plain_loop

pytest.importorskip("triton")

import triton
import triton.language as tl

from revstep.kernels.triton import launch
from revstep.kernels.triton.segments import segment_sum
from tests.harness.compiled import compile_launches
from tests.harness.interpreted import watch

only_triton = pytest.mark.omit(
    when=lambda fused: fused.backend != "triton", because="C sums rows in slices"
)

# Both sides of each limit. Rows 2 and 10 fall to one team, and two long rows are equally long.
LENGTHS = [3, 0, 33, 32, 1025, 1, 1024, 0, 1025, 31, 70, 1601, 2]
SIZE = 37


@launch.jit_for_any_size
def sum_rows(x, offsets, indices, weights, order, y, rows, entries, cells, TILE: tl.constexpr):
    """As generated code calls it. Each entry of the batch has its own x and weights."""
    cell = tl.program_id(0) * TILE + tl.arange(0, TILE)
    inside = cell < cells
    start = tl.load(offsets + cell % rows, inside, other=0)
    end = tl.load(offsets + cell % rows + 1, inside, other=0)
    weights += cell // rows * entries
    total = segment_sum(x + cell // rows * 37, start, end, indices, weights, order)
    tl.store(y + cell, total, inside)


class Rows:
    def __init__(self, lengths, batch=1, dtype=np.float32, positions=np.int32):
        rng = np.random.default_rng(0)
        arrays = random_rows(lengths, SIZE, rng)
        self.offsets, self.indices = (array.astype(positions) for array in arrays)
        self.order = rng.permutation(len(self.indices)).astype(positions)
        self.x = rng.normal(size=(batch, SIZE)).astype(dtype)
        self.weights = rng.normal(size=(batch, len(self.indices))).astype(dtype)

    def by_kernel(self, device, tile, warps=4):
        arrays = (self.x, self.offsets, self.indices, self.weights, self.order)
        tensors = [torch.tensor(array, device=device) for array in arrays]
        y = tensors[0].new_empty(len(self.x), len(self.offsets) - 1)
        arguments = (*tensors, y, y.shape[1], len(self.indices), y.numel(), tile)
        launch.launch(sum_rows, triton.cdiv(y.numel(), tile), arguments, warps)
        return y.cpu().numpy()

    def in_the_promised_order(self):
        terms = self.x[:, self.indices] * self.weights[:, self.order]
        sums = []
        for row in np.split(terms, self.offsets[1:-1], axis=1):
            length = row.shape[1]
            width = 1 if length <= 32 else 32 if length <= 1024 else 256
            total = np.zeros((len(row), width), row.dtype)
            for start in range(0, length, width):
                part = row[:, start : start + width]
                total[:, : part.shape[1]] += part
            while total.shape[1] > 1:
                total = total[:, ::2] + total[:, 1::2]
            sums.append(total[:, 0])
        return np.stack(sums, 1)


@only_triton
@pytest.mark.parametrize(
    ("tile", "warps", "dtype", "positions"),
    [
        (16, 4, np.float32, np.int32),
        (512, 8, np.float32, np.int32),
        pytest.param(128, 4, np.float64, np.int64, marks=pytest.mark.long),
        pytest.param(512, 4, np.float64, np.int32, marks=pytest.mark.long),
    ],
)
def test_the_bits_of_a_sum_depend_only_on_its_row(fused, tile, warps, dtype, positions):
    rows = Rows(LENGTHS, 2, dtype, positions)
    assert np.array_equal(rows.by_kernel(fused.device, tile, warps), rows.in_the_promised_order())


@only_triton
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_or_an_infinity_stays_in_its_row(fused):
    rows = Rows([40, 1100, 41, 1030, 2, 35, 0])
    rows.indices[rows.indices == 0] = 1
    rows.x[0, 0] = np.nan  # which masked lanes point at
    rows.weights[0, rows.order[[0, 45, 1150]]] = np.nan, np.inf, -np.inf
    actual = rows.by_kernel(fused.device, 16)
    assert np.isfinite(actual[0]).tolist() == [False] * 3 + [True] * 4
    assert np.array_equal(actual, rows.in_the_promised_order(), equal_nan=True)


def most_accesses(launches):
    """By any one program of any launch."""
    counts = [collections.Counter(access.program for access in each.accesses) for each in launches]
    return max(max(count.values()) for count in counts)


@pytest.mark.interpreter
def test_rows_that_are_all_somewhat_long_are_summed_side_by_side():
    with watch() as launches:
        Rows([64] * 32).by_kernel("cpu", 32)
    loads_per_trip, rounds = 4, 32 // 8
    assert most_accesses(launches) <= 3 + loads_per_trip * 2 * rounds


def dense_row_and_column(entries, device="cpu"):
    """A CSR, its twin in plain PyTorch, and its count of entries."""
    lengths = [2, 0, entries, 1, 45] + [1] * (SIZE - 5)
    offsets, indices = random_rows(lengths, SIZE, np.random.default_rng(0))
    indices[10 : entries - 300] = 11
    rows = torch.tensor(np.repeat(np.arange(SIZE), lengths), device=device)
    columns = torch.tensor(indices, device=device)

    def plain(u, weights=1):
        return torch.zeros_like(u).index_add(-1, rows, weights * u[..., columns])

    return revstep.CSR(offsets, indices, SIZE).to(device), plain, len(indices)


def step(u, around, weights):
    return (0.01 * around(u, weights) + 0.001 * around(u * u)).sin()


@only_triton
def test_a_step_with_a_dense_row_and_a_dense_column(fused):
    gather, plain, entries = dense_row_and_column(1409, fused.device)
    u, weights = leaf(2, SIZE, device=fused.device), leaf(entries, device=fused.device)

    def run(solve):
        return solve(step, u, plain if solve is plain_loop else gather, weights, steps=1)

    assert_fused_matches(run, (u, weights), fused)


@pytest.mark.interpreter
def test_a_dense_row_or_column_takes_few_trips():
    gather, _, _ = dense_row_and_column(100 * 256)
    u = leaf(SIZE)
    with watch() as forward:
        last = revstep.loop(lambda u: gather(u), u, steps=1, backend="triton")
    with watch() as reverse:
        last.sum().backward()
    for launches in (forward, reverse):
        assert 2 * 98 < most_accesses(launches) < 2 * 150  # two loads a trip


def mesh_gradient(dtype, batch):
    gather, _, entries = dense_row_and_column(1409)
    u, weights = leaf(batch, SIZE, dtype=dtype), leaf(entries, dtype=dtype)
    last = revstep.loop(lambda u, w: u * gather(u, w), u, weights, steps=2, backend="triton")
    last.sum().backward()


@pytest.mark.long
@pytest.mark.compiles
@pytest.mark.parametrize(("dtype", "batch"), [(torch.float32, 1), (torch.float64, 30_011)], ids=str)
def test_the_workers_take_few_registers(dtype, batch):
    """A layout that puts the whole tile in each thread takes all 255."""
    assert max(binary.registers for binary in compile_launches(mesh_gradient, dtype, batch)) <= 96
