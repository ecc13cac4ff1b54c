"""Every back end against the NumPy reference, eager autograd, gradcheck and the known values."""

import functools
import itertools

import numpy as np
import pytest
import torch

import revstep
from revstep.check import workload
from tests.support import advection_arrays, assert_matches, check_advection, leaves

DTYPES = pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["f64", "f32"])


def solver(target):
    return functools.partial(revstep.advection_diffusion, backend=target.backend)


@pytest.mark.parametrize("row", workload.EXPECTED, ids=str)
@pytest.mark.omit(when=lambda target: target.interpreted, because="thousands of programs")
def test_the_known_values(target, row):
    n, steps, s = row
    inputs = workload.inputs(n, torch.float64, target.device)
    result = workload.value_and_gradient(solver(target), *inputs, steps, s)
    assert result.summary() == pytest.approx(workload.EXPECTED[row], rel=1e-11)


@DTYPES
@pytest.mark.parametrize("fields", [False, True], ids=["uniform", "fields"])
@pytest.mark.parametrize(
    "grid", [(1, 1), (1, 5), (5, 1), (2, 2), (2, 5), (3, 8), (7, 17), (11, 67), (37, 16)], ids=str
)
def test_grid_sizes(target, grid, fields, dtype):
    coefficient = grid if fields else ()
    arrays = advection_arrays(grid, grid, coefficient, coefficient)
    check_advection(arrays, 3, target, dtype, coupling=0.7)


@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 3, 5), (), (), ()),
        ((2, 3, 5), (3, 5), (2, 1, 1), ()),
        ((2, 3, 5), (2, 1, 5), (), (2, 1, 1)),
        ((3, 5), (2, 3, 5), (), ()),
        ((3, 5), (5,), (2, 1, 1), (3, 1)),
        ((3, 1, 3, 5), (2, 3, 1), (3, 1, 1, 1), (2, 1, 1)),
        ((2, 1, 3, 5), (3, 5), (3, 3, 5), (1, 1)),
        ((3, 5), (1, 1, 3, 5), (1,), (1, 1, 1)),
    ],
    ids=str,
)
def test_batches_and_broadcasting(target, shapes):
    check_advection(advection_arrays(*shapes), 2, target)


@pytest.mark.parametrize("coefficient", [(), (3, 5)], ids=["uniform", "fields"])
def test_each_subset_of_gradients(target, coefficient):
    arrays = advection_arrays((3, 5), (3, 5), coefficient, coefficient)
    for needs_grad in itertools.product([False, True], repeat=4):
        if any(needs_grad):
            check_advection(arrays, 2, target, needs_grad=needs_grad)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.omit(
    when=lambda target, seed: target.interpreted and seed >= 4,
    because="a few are enough in the interpreter",
)
def test_random_problems(target, seed):
    rng = np.random.default_rng(seed)
    most = 12 if target.interpreted else 150
    shape = (*rng.integers(1, 4, rng.integers(0, 3)), *rng.integers(1, most, 2))
    shapes = [tuple(n if rng.random() < p else 1 for n in shape) for p in (0.8, 0.3, 0.3)]
    torch.set_num_threads(int(rng.integers(1, 6)))
    steps = int(rng.integers(1, 4 if target.interpreted else 30))
    check_advection(advection_arrays(shape, *shapes, seed=seed), steps, target)


@pytest.mark.parametrize("coefficient", [(), (2, 3)], ids=["uniform", "fields"])
def test_gradcheck(target, coefficient):
    inputs = leaves(advection_arrays((2, 3), (2, 3), coefficient, coefficient), target.device)
    solve = functools.partial(solver(target), steps=2)
    assert torch.autograd.gradcheck(solve, inputs, fast_mode=target.interpreted)


@pytest.mark.parametrize(
    "loss",
    [
        lambda c: c.sum(),
        lambda c: torch.cat([c, c.flip(0) ** 2], 1).sin().sum(),
        lambda c: (c.T * torch.arange(10.0).view(5, 2).to(c)).contiguous().sum(),
        lambda c: c[:, ::2].exp().sum(),
        lambda c: c.sgn().sum(),
        lambda c: (c * 1j).conj().imag.exp().sum(),
    ],
    ids=["sum", "cat", "transpose", "slice", "zero tensor", "negated view"],
)
def test_cotangents_of_any_layout(target, loss):
    inputs = leaves(advection_arrays((2, 5)), target.device)
    ours = torch.autograd.grad(loss(solver(target)(*inputs, 3)), inputs)
    eager = torch.autograd.grad(loss(workload.plain_loop(*inputs, 3)), inputs)
    for actual, expected in zip(ours, eager, strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-13)


def test_inputs_of_any_layout(target):
    bases = leaves(advection_arrays((7, 2, 11), (7, 5), (15,), (3,)), target.device)
    c, u, kappa, dt = bases
    views = (c.permute(1, 2, 0)[:, 1::2], u.T, kappa[1::2].expand(5, 7), dt[1])
    cotangent = torch.randn(2, 5, 7).to(c)
    ours = torch.autograd.grad(solver(target)(*views, 2), bases, cotangent, retain_graph=True)
    eager = torch.autograd.grad(workload.plain_loop(*views, 2), bases, cotangent)
    for actual, expected in zip(ours, eager, strict=True):
        assert_matches(actual, expected)


def test_ties_take_the_branch_that_eager_takes(target):
    c, u, kappa, dt = advection_arrays((5, 7))
    u[::2], c[1, ::2] = 0, -10  # v = 0, by either factor
    inputs = leaves((c, u, kappa, dt), target.device)
    cotangent = torch.randn(5, 7).to(inputs[0])
    ours = torch.autograd.grad(solver(target)(*inputs, 2), inputs, cotangent)
    eager = torch.autograd.grad(workload.plain_loop(*inputs, 2), inputs, cotangent)
    for actual, expected in zip(ours, eager, strict=True):
        assert_matches(actual, expected)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_spreads_as_in_eager_and_stays_in_its_batch_entry(target):
    arrays = advection_arrays((2, 11, 13), kappa=(2, 1, 1), dt=(2, 1, 1))
    arrays[0][0, 10, 12] = np.nan
    inputs = leaves(arrays, target.device)
    ours, eager = solver(target)(*inputs, 2), workload.plain_loop(*inputs, 2)
    torch.testing.assert_close(ours, eager, equal_nan=True)
    gradients = (torch.autograd.grad(c.square().sum(), inputs) for c in (ours, eager))
    for actual, expected in zip(*gradients, strict=True):
        torch.testing.assert_close(actual, expected, equal_nan=True)


def test_zero_steps_give_a_copy(target):
    arrays = advection_arrays((3, 5))
    check_advection(arrays, 0, target)
    c = torch.ones(3, 5, device=target.device)
    assert solver(target)(c, 1, 1, 1, 0).data_ptr() != c.data_ptr()


def test_an_empty_batch(target):
    inputs = leaves(advection_arrays((0, 3, 5), (3, 5)), target.device)
    result = solver(target)(*inputs, 4)
    assert result.shape == (0, 3, 5)
    for gradient, tensor in zip(torch.autograd.grad(result.sum(), inputs), inputs, strict=True):
        assert torch.equal(gradient, torch.zeros_like(tensor))


def test_python_numbers_keep_all_their_digits(target):
    c = torch.zeros(3, 5, dtype=torch.float64, device=target.device)
    c[1, 2] = 1
    assert solver(target)(c, 0, 1, 0.1, 1)[1, 3].item() == 0.1
    assert solver(target)(c, 0, 0.1, 1, 1)[1, 3].item() == 0.1
    assert solver(target)(c, 1, 0, 1, 1, coupling=0.1)[1, 3].item() == 1.1


@DTYPES
def test_the_same_bits_on_every_run_and_thread_count(target, dtype):
    arrays = advection_arrays((5, 7) if target.interpreted else (211, 193))
    runs = []
    for threads in (2, 2) if target.backend == "torch" else (1, 2, 2, 5):
        torch.set_num_threads(threads)
        runs.append(check_advection(arrays, 2 if target.interpreted else 14, target, dtype))
    for run in runs[1:]:
        assert all(map(torch.equal, run, runs[0]))
