"""Solves under the transforms, and with the rest of PyTorch."""

import functools

import pytest
import torch
from torch.func import grad, hessian, jacrev, jvp, vmap
from torch.utils.checkpoint import checkpoint

import revstep
from tests.api.solves.support import (
    SHAPE,
    assert_same_with_gradients,
    dense,
    inputs,
    not_interpreted,
    only_native,
    solve_transport,
    transport,
)
from tests.support import assert_matches, slow_are_long

TRANSFORMS = {
    "grad": lambda f, b, k: grad(f, 1)(b, k),
    "jvp": lambda f, b, k: jvp(f, (b, k), (k, b))[1],
    "vmap of grad": lambda f, b, k: vmap(grad(f, 1), (0, None))(torch.stack([b, k, 0 * b]), k),
    "grad of vmap": lambda f, b, k: grad(
        lambda k: vmap(f, (None, 1))(b, torch.stack([k, 2 * k, k * k], 1)).sum()
    )(k),
    "vmap of vmap": lambda f, b, k: vmap(vmap(f, (0, None)), (None, 0))(
        torch.stack([b, k, -b]), torch.stack([k, 2 * k])
    ),
    "grad of grad": lambda f, b, k: grad(lambda k: (grad(f, 1)(b, k) * b).sum())(k),
    "hessian": lambda f, b, k: hessian(lambda s: f(s[0] * b, s[1] * k))(b.new_ones(2)),
    "jacrev": lambda f, b, k: jacrev(f)(b, k),
}
SLOW = {"grad of vmap", "vmap of vmap", "hessian", "jacrev"}


@not_interpreted
@pytest.mark.parametrize("name", slow_are_long(TRANSFORMS, SLOW))
def test_a_transform_of_a_captured_tensor(target, name):
    b, k, wind = (tensor.detach() for tensor in inputs(target.device, wind=0.8))

    def loss(solve, b, k):
        return solve(lambda x: transport(x, k, wind), b).sin().sum()

    ours = functools.partial(revstep.solve, method="bicgstab", backend=target.backend)
    with only_native(target):
        actual = TRANSFORMS[name](functools.partial(loss, ours), b, k)
    assert_matches(actual, TRANSFORMS[name](functools.partial(loss, dense), b, k), 1e-7)


@not_interpreted
def test_each_member_of_a_batch_stops_on_its_own(target):
    """A loose tolerance shows any further step. One member is zero, and one is tiny."""
    b, k, wind = (tensor.detach() for tensor in inputs(target.device))
    bs, ks = torch.stack([b, 0 * b, 1e-30 * b]), torch.stack([0.01 * k, k, 30 * k])
    options = {"method": "cg", "rtol": 1e-2, "backend": target.backend}

    def solved(b, k):
        return solve_transport(b, k, wind, **options)

    for member, b, k in zip(vmap(solved)(bs, ks), bs, ks, strict=True):
        assert_matches(member, solved(b, k), 1e-9)
    options["max_steps"] = 3
    with pytest.raises(RuntimeError, match=r"1 of 3 members, the first at \[2\]: at step 3"):
        vmap(solved)(bs, ks)


@not_interpreted
def test_each_fixed_point_of_a_batch_stops_on_its_own(target):
    def solved(rate):
        x0 = rate.new_zeros(5)
        return revstep.fixed_point(lambda x: rate * x + 1, x0, rtol=1e-2, backend=target.backend)

    rates = torch.tensor([0.1, 0.9, 0.5], dtype=torch.float64, device=target.device)
    assert_matches(vmap(solved)(rates), torch.stack(list(map(solved, rates))))


def test_create_graph():
    b, k, wind = sources = inputs(wind=0.8)
    pair = [
        torch.autograd.grad(x.sin().sum(), k, create_graph=True)[0]
        for x in (solve_transport(*sources), dense(transport, b, k, wind))
    ]
    assert_same_with_gradients(*pair, sources, 1e-7)


def test_an_empty_batch():
    _, k, wind = inputs()
    b = torch.zeros(0, *SHAPE, dtype=k.dtype, requires_grad=True)
    x = vmap(lambda b: solve_transport(b, k, wind))(b)
    of_b, of_k = torch.autograd.grad(x.sum(), (b, k))
    assert x.shape == of_b.shape == b.shape
    assert not of_k.any()


@pytest.mark.parametrize("backend", ["c", "torch"])
def test_checkpoints_autocast_and_inference_mode(backend):
    b, k, wind = sources = inputs(wind=0.8)
    expected = dense(transport, b, k, wind)
    solved = functools.partial(solve_transport, backend=backend)
    assert_same_with_gradients(checkpoint(solved, *sources, use_reentrant=False), expected, sources)
    with torch.inference_mode():
        assert_matches(solved(*sources), expected, 1e-8)
    a = 3 * torch.eye(7) + 0.1
    with torch.autocast("cpu"):
        x = revstep.solve(lambda x: a @ x, torch.ones(7), backend=backend)
    assert_matches(a @ x, torch.ones(7))


@revstep.custom_op("revstep_tests::implicit_step")
def implicit_step(b, k, wind):
    return solve_transport(b, k, wind)


@pytest.mark.parametrize("fullgraph", [pytest.param(False, marks=pytest.mark.long), True])
def test_torch_compile(fullgraph):
    b, k, wind = sources = inputs(wind=0.8)
    solved = implicit_step if fullgraph else solve_transport

    @torch.compile(fullgraph=fullgraph, backend="aot_eager")
    def model(b, k, wind):
        return solved(b.sin(), k, wind) + 1

    x = model(*sources)
    assert x.shape == SHAPE
    assert_same_with_gradients(x, dense(transport, b.sin(), k, wind) + 1, sources)
