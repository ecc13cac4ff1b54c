"""Values and gradients of the gathers, on every back end."""

import functools

import numpy as np
import pytest
import torch

import revstep
from revstep.kernels.csr import c_gather, checks
from tests.csr.support import check_gather, integers, random_rows
from tests.harness.allocations import Allocations
from tests.support import mfem_file

LAYOUTS = {
    "vector": ((23,), lambda x: x),
    "strided vector": ((47,), lambda x: x[1::2]),
    **{f"{n} planes": ((n, 23), lambda x: x) for n in (1, 2, 3, 7)},
    **{f"{n} innermost": ((23, n), lambda x: x.T) for n in (2, 3, 5, 16, 71)},
    "every other innermost": ((23, 10), lambda x: x.T[::2]),
    "middle axis": ((2, 23, 5), lambda x: x.mT),
    "two innermost": ((23, 2, 3), lambda x: x.permute(1, 2, 0)),
    "three batch axes": ((2, 3, 2, 23), lambda x: x.transpose(0, 1)),
    "broadcast batch": ((23,), lambda x: x.expand(3, 23)),
    "broadcast entries": ((3, 1), lambda x: x.expand(3, 23)),
    "empty batch": ((0, 23), lambda x: x),
}


@pytest.mark.parametrize("seed", range(48))
@pytest.mark.omit(
    when=lambda target, seed: target.interpreted and seed >= 12,
    because="a few are enough in the interpreter",
)
def test_random_matrices(target, seed):
    rng = np.random.default_rng(seed)
    rows, size = rng.integers(1, 90 if target.interpreted else 1500, 2)
    weighted, signed, prepared, int32, single = map(bool, rng.integers(0, 2, 5))
    lengths = [rng.integers(0, 4, rows), rng.zipf(1.8, rows).clip(max=300), np.ones(rows)][seed % 3]
    arrays = random_rows(lengths, size, rng, signed)
    arrays = [array.astype(np.int32) if int32 else array for array in arrays]
    dtype = torch.float32 if single else torch.float64
    x = integers(rng, *rng.integers(1, 4, seed % 4 // 2), size, dtype=dtype, device=target.device)
    check_gather(x, *arrays, target, weighted=weighted, signed=signed, prepared=prepared)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_of_the_batch(target, layout):
    rng, (shape, view) = np.random.default_rng(0), LAYOUTS[layout]
    lengths = [0, 35, 2, 1, 0] if target.interpreted else [0, 1, 2, 3, 300, 129] * 11
    x = view(integers(rng, *shape, device=target.device))
    for prepared in (True,) if target.interpreted else (True, False):
        arrays = random_rows(lengths, 23, rng)
        check_gather(x, *arrays, target, prepared=prepared)
        check_gather(x.float(), *arrays, target, prepared=prepared, weighted=False)


@pytest.mark.omit(when=lambda target: target.backend == "torch", because="the plain twin may copy")
def test_components_in_either_layout_are_not_copied(target):
    rng = np.random.default_rng(0)
    gather = revstep.CSR(*random_rows([2, 1, 4], 101, rng), 101).to(target.device)
    by_nodes = integers(rng, 3, 101, device=target.device)
    by_vdim = by_nodes.T.contiguous().T
    expected = gather(by_nodes, backend=target.backend)
    for x in (by_nodes, by_vdim):
        with Allocations(x) as seen:
            y = gather(x, backend=target.backend)
        assert torch.equal(y, expected)
        assert y.stride() == ((3, 1) if x is by_nodes else (1, 3))
        assert max(seen.sizes) == y.nbytes


def test_components_within_elements_through_an_overlapping_view(target):
    rng, (elements, components, nodes) = np.random.default_rng(0), (5, 3, 4)
    x = integers(rng, elements, components, nodes, device=target.device, requires_grad=True)
    offsets, indices = random_rows([3, 1, 4, 2], elements * nodes, rng)
    gather = functools.partial(revstep.csr_gather, offsets=offsets, backend=target.backend)
    view = x.as_strided((components, x.numel() - (components - 1) * nodes), (nodes, 1))
    y = gather(view, indices=indices // nodes * components * nodes + indices % nodes)
    expected = gather(x.transpose(0, 1).flatten(1), indices=indices)
    assert torch.equal(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(v.square().sum(), x) for v in (y, expected)))


@pytest.mark.parametrize("prepared", [True, False])
@pytest.mark.parametrize(
    ("offsets", "indices", "size"),
    [([0, 0, 2, 2, 2], [1, 1], 3), ([0, 0, 0], [], 3), ([0], [], 3), ([0, 0], [], 0)],
    ids=["empty rows", "no entries", "no rows", "no columns"],
)
def test_emptiness(target, offsets, indices, size, prepared):
    x = integers(np.random.default_rng(0), 2, size, device=target.device)
    check_gather(x, offsets, indices, target, prepared=prepared)


@pytest.mark.parametrize("wide", [False, True], ids=["32-bit", "64-bit"])
def test_a_very_long_row_and_column(target, wide, monkeypatch):
    if wide:
        monkeypatch.setattr(checks, "INT32_LIMIT", 0)
    rng, longest = np.random.default_rng(0), 1100 if target.interpreted else 40_001
    offsets, indices = random_rows([1, 0, longest, 2, 128, 129, 32, 33], 13, rng, signed=True)
    indices[:longest] = 5
    x = integers(rng, 2, 13, device=target.device)
    check_gather(x, offsets, indices, target, signed=True)
    check_gather(x[0], offsets, indices, target, signed=True, weighted=False, prepared=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_results_written_past_the_caches(monkeypatch, dtype):
    monkeypatch.setattr(c_gather, "_STREAMING_BYTES", 0)
    indices, x = torch.randint(101, (40_003,)), torch.randn(2, 101, dtype=dtype)
    gather, weights = revstep.CSR(torch.arange(40_004), indices, 101), torch.randn(40_003).to(x)
    assert torch.equal(gather(x), x[:, indices])
    assert torch.equal(gather(x, weights), weights * x[:, indices])


@pytest.mark.parametrize("name", ["star_l3", "fichera_l2", "fichera_l1_nedelec2_signed"])
def test_mfem_arrays(target, name):
    data = np.load(mfem_file(f"{name}.npz"))
    x = torch.arange(1, len(data["indices"]) + 1, dtype=torch.float64, device=target.device)
    gather = revstep.CSR(data["offsets"], data["indices"], len(x), "signed" in name).to(x.device)
    assert np.array_equal(gather(x, backend=target.backend).cpu(), data["expected"])


def test_the_adjoint_of_a_row_of_run_time_length(target):
    x = torch.tensor([1.0, 2.0, 3.0], device=target.device, requires_grad=True)
    revstep.csr_gather(x, [0, 3], [0, 1, 2], backend=target.backend).square().sum().backward()
    assert x.grad.tolist() == [12, 12, 12]


def test_first_second_and_third_derivatives(target):
    gather = revstep.CSR([0, 3, 3, 5], [2, -1, 2, -4, 1], 4, signed=True).to(target.device)
    like = {"dtype": torch.float64, "device": target.device, "requires_grad": True}
    inputs = (torch.randn(2, 4, **like), torch.randn(5, **like))
    product = functools.partial(gather, backend=target.backend)

    def gradient(*inputs):
        return torch.autograd.grad(product(*inputs).sin().sum(), inputs, create_graph=True)

    assert torch.autograd.gradcheck(product, inputs, fast_mode=target.interpreted)
    assert torch.autograd.gradgradcheck(product, inputs, fast_mode=target.interpreted)
    assert torch.autograd.gradgradcheck(gradient, inputs, fast_mode=True)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_reaches_only_the_rows_that_read_it(target):
    x = torch.tensor([torch.nan, 1, torch.inf], device=target.device)
    weights = torch.tensor([torch.nan, 1, 1, 1, 1], device=target.device)
    y = revstep.csr_gather(x, [0, 1, 1, 4, 5], [0, 1, 1, 1, 2], weights, backend=target.backend)
    assert y[0].isnan()
    assert y[1:].tolist() == [0, 3, torch.inf]


def test_the_same_bits_on_every_run_and_thread_count(target):
    rng, rows = np.random.default_rng(0), 30 if target.interpreted else 30_011
    arrays = random_rows(rng.zipf(1.8, rows).clip(max=999), 211, rng)
    gather = revstep.CSR(*arrays, 211).to(target.device)
    like = {"device": target.device, "requires_grad": True}
    inputs, runs = (torch.randn(3, 211, **like), torch.randn(len(arrays[1]), **like)), []
    for threads in (1, 2, 2, 5):
        torch.set_num_threads(threads)
        y = gather(*inputs, backend=target.backend)
        runs.append((y, *torch.autograd.grad(y, inputs, y)))
    for run in runs[1:]:
        assert all(map(torch.equal, run, runs[0]))


def test_no_temporary_has_an_entry_per_nonzero_per_batch(target):
    rng, scale = np.random.default_rng(0), 1 if target.interpreted else 300
    offsets, indices = random_rows([400 * scale] + [1] * 20, 13, rng)
    like = {"device": target.device, "requires_grad": True}
    inputs = (integers(rng, 16, 13, **like), integers(rng, len(indices), **like))
    with Allocations(*inputs) as seen:
        y = revstep.csr_gather(inputs[0], offsets, indices, inputs[1], backend=target.backend)
        y.sum().backward()
    assert max(seen.sizes) <= 3 * inputs[1].nbytes
