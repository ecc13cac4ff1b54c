"""Calls that read no values, and constants made in passing, stop nothing."""

import numpy as np
import pytest
import torch

import revstep
from revstep.compiler.debug import find_fault
from revstep.compiler.frontend import tracing
from revstep.core.errors import Unsupported
from tests.compiler.frontend.test_assumptions import falls_back
from tests.loop.support import assert_drop_in, leaf, plain_loop, torchscript

ARRAY = np.linspace(1, 2, 5)


def answers(u):
    return [
        (torch.is_complex(u), torch.numel(u), torch.is_floating_point(u), u.is_signed()),
        (u == None, u != None, None == u, u == "periodic", u in (None, "none")),  # noqa: E711, SIM300
        (u.is_contiguous(), u.T.is_contiguous(), u[0].is_contiguous(), u.type()),
        (u.element_size(), u.itemsize, u.nbytes, u.nelement(), u.ndimension(), u.is_sparse),
        (torch.result_type(u, 1), u.is_same_size(u), u.get_device()),
    ]


def test_queries_get_pytorchs_answers_and_fuse():
    u = leaf(3, 5)
    expected = answers(u)

    def step(u):
        return u * (2 if answers(u) == answers(u + 1) == expected else 3)

    for _ in range(2):
        assert_drop_in(lambda solve: solve(step, u, steps=3), (u,), backend="c")
    assert torch.equal(step(u), 2 * u)


@pytest.mark.parametrize("source", ["state", "later state"])
def test_a_layout_that_changes_is_not_frozen(source):
    def step(u):
        v = u.contiguous() * (2 if u.is_contiguous() else 3)
        return v.T if source == "later state" else v

    u = leaf(3, 3)
    run = lambda solve: solve(step, u.T if source == "state" else u, steps=4)  # noqa: E731
    with falls_back(r"result of `is_contiguous`, at .*test_queries\.py:\d+"):
        assert_drop_in(run, (u,), backend="auto")


def test_a_known_step_sees_a_parameters_new_layout():
    def step(u, k):
        return u * (2 if (k * u).is_contiguous() else 3)

    u, k = leaf(3, 3).detach(), leaf(3, 3).detach()
    for given in (k, k, k.T):
        ours = revstep.loop(step, u, given, steps=2, backend="c")
        assert torch.equal(ours, plain_loop(step, u, given, steps=2))


def test_a_tensor_from_a_constant_array_fuses_and_is_read_at_each_call():
    u, array = leaf(5), ARRAY.copy()

    def step(u):
        return u * torch.from_numpy(array) + torch.from_numpy(np.sin(array))

    def slope(solve, **options):
        return torch.func.grad(lambda u: solve(step, u, steps=3, **options).sum())(u)

    for _ in range(3):
        assert_drop_in(lambda solve: solve(step, u, steps=3), (u,), backend="c")
        array += 1
    torch.testing.assert_close(slope(revstep.loop, backend="c"), slope(plain_loop))


@pytest.mark.parametrize(
    "step",
    [
        lambda u, array: u * torch.from_numpy(np.random.rand(5)),
        lambda u, array: u * torch.from_numpy(array).add_(1),
        lambda u, array: u * torch.from_dlpack(torch.utils.dlpack.to_dlpack(u)),
    ],
)
def test_an_array_that_varies_is_not_frozen(step):
    with pytest.raises(Unsupported):
        tracing.trace(step, leaf(5).detach(), ARRAY.copy())


def into_zeros(u, k):
    out = torch.zeros(u.shape, dtype=u.dtype).detach()
    out[1:] += k * u[:-1]
    return out


def into_zeros_like(u, k):
    out = torch.zeros_like(u).detach()
    out[1:] += k * u[:-1]
    return out


def into_a_detached_result(u, k):
    out = (k * u).detach()
    out[1:] += k * u[:-1]
    return out


def beside_the_original(u, k):
    original = torch.ones(5, dtype=u.dtype)
    tail = original[1:]
    out = original.detach()
    out += k * u
    return out * original * tail.sum()


@pytest.mark.parametrize(
    "step", [into_zeros, into_zeros_like, into_a_detached_result, beside_the_original]
)
def test_writes_into_a_detached_tensor_of_the_steps_own(step):
    u, k = leaf(5), leaf()
    assert find_fault(step, u, k, run_kernels=False) is None


@pytest.mark.parametrize("make", [lambda u, k: u * k, lambda u, k: k * 2])
def test_a_write_behind_a_history_is_not_fused(make):
    def step(u, k):
        original = make(u, k)
        original.detach().add_(u)
        return original * u

    with pytest.raises(Unsupported, match="in place"):
        tracing.trace(step, leaf(5), leaf(5))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("own", [False, True])
def test_a_write_that_no_mode_sees_is_not_left_out(own):
    double = torchscript(lambda u: u.mul_(2), torch.ones(5))

    def step(u):
        u = u + 1 if own else u.add_(1)
        double(u)
        return u * u

    with pytest.raises(Unsupported, match="`lambda` in place"):
        tracing.trace(step, torch.ones(5))
