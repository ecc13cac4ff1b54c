"""What transforms keep in memory, what they refuse, and steps that cannot be traced."""

import functools

import pytest
import torch
from torch.func import functional_call, grad, hessian, jacrev, jvp, vmap

import revstep
from tests.harness.allocations import Allocations
from tests.loop.support import leaf, plain_loop, plain_scan
from tests.transforms.test_transforms import TRANSFORMS

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

# For steps that are meant not to fuse, or not to batch. Any other test fails on these warnings.
FALLS_BACK = pytest.mark.filterwarnings("ignore:revstep. (running in plain|part of this step)")
ONE_BY_ONE = pytest.mark.filterwarnings("ignore:revstep. taking a batch one by one")


def diffuse(u, p):
    return u + 0.1 * p * (u.roll(1, 0) - u).tanh()


@pytest.mark.parametrize("backend", ["c", "torch"])
@pytest.mark.parametrize(
    ("name", "states"),
    [("jvp", 0), ("grad", 1), ("vmap of grad", 3), ("jvp of grad", 3), ("second", 3)],
)
def test_only_tapes_grow(name, states, backend):
    u, p = leaf(11, 7).detach(), leaf(11, 7).detach()

    def peak(steps):
        f = lambda u, p: revstep.loop(diffuse, u, p, steps=steps, backend=backend)  # noqa: E731
        TRANSFORMS[name](f, u, p)
        with Allocations(u, p) as seen:
            TRANSFORMS[name](f, u, p)
        return seen.peak / u.nbytes

    assert peak(60) - peak(40) == pytest.approx(20 * states, abs=1)


def same(run):
    results = []
    for loop, scan in ((revstep.loop, revstep.scan), (plain_loop, plain_scan)):
        torch.manual_seed(3)
        results.append((run(loop, scan), torch.rand(2)))
    torch.testing.assert_close(*results)


@FALLS_BACK
@ONE_BY_ONE
@pytest.mark.parametrize("name", ["grad", "jacrev", "jvp", "jvp of grad", "second"])
@pytest.mark.parametrize(
    "step",
    [
        lambda u, p: u.sin() * p * torch.rand(5),
        lambda u, p: (u * p).cos() if u.sum() > 0 else u + p,
    ],
    ids=["random", "branch"],
)
def test_steps_that_cannot_be_traced(step, name):
    u, p = leaf(3, 5).detach(), leaf(3, 5).detach()
    same(
        lambda loop, _: TRANSFORMS[name](lambda u, p: loop(lambda v: step(v, p), u, steps=4), u, p)
    )


class Reversed(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.view_as(x))
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = jvp = staticmethod(lambda ctx, g: -g)


def into_a_buffer(u, p):
    z, more = u.new_zeros(3, 5), torch.zeros(5, dtype=u.dtype)
    z[1:] = p[1:] * u.cumprod(0)[1:]
    z[z > 0.5] = 0.1
    more += 1
    return (z + 0.5 * u * more).sin()


AWKWARD = {
    "a Function that returns its input": lambda u, p: (Reversed.apply(u) * p).sin(),
    "jvp inside": lambda u, p: u - 0.1 * p * jvp(torch.sin, (u,), (torch.ones_like(u),))[1],
    "grad inside": lambda u, p: u - 0.1 * p * grad(lambda v: v.sin().square().sum())(u),
    "dropped derivatives": lambda u, p: (
        u * p + u.new_tensor(u) + torch.full_like(u, u[0, 0].detach())
    ),
    "a buffer": into_a_buffer,
}


@FALLS_BACK
@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("name", ["grad", "jvp", "hessian"])
@pytest.mark.parametrize("step", AWKWARD)
def test_awkward_steps(step, name):
    u, p = leaf(3, 5).detach(), leaf(3, 5).detach()
    same(lambda loop, _: TRANSFORMS[name](lambda u, p: loop(AWKWARD[step], u, p, steps=2), u, p))


def writes_into_zeros(u, p):
    v = torch.zeros(3, 5, dtype=u.dtype)
    v[0] = 1
    v[1:] = u[:2] * p[1:]
    return (u + v.cumprod(0)).sin()


def branches(u, p):
    return (u * p).cos() if u.sum() > 0 else u + p


@FALLS_BACK
@pytest.mark.parametrize("step", [writes_into_zeros, branches])
def test_a_step_that_vmap_refuses_has_a_hessian(step):
    u, p = leaf(3, 5).detach(), leaf(3, 5).detach()

    def run(loop, _):
        return hessian(lambda c: loop(step, c[0] * u, c[1] * p, steps=2).square().sum())(u[0, :2])

    with pytest.warns(RuntimeWarning, match="one by one"):
        same(run)


@FALLS_BACK
@pytest.mark.parametrize("name", ["second", "jvp of grad", "vmap of grad", "grad of jvp"])
@pytest.mark.parametrize("way", ["passed", "captured", "computed"])
def test_a_loop_in_a_loop(way, name):
    u, p = leaf(3, 5).detach(), leaf(3, 5).detach()

    def run(loop, _):
        def f(u, p):
            step = {
                "passed": lambda u: loop(diffuse, u, p, steps=2),
                "captured": lambda u: loop(lambda v: diffuse(v, p), u, steps=2),
                "computed": lambda u: loop(diffuse, p, u * p.cos(), steps=2),
            }[way]
            return loop(step, u, steps=2)

        return TRANSFORMS[name](f, u, p)

    same(run)


@FALLS_BACK
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_the_tangent_of_a_float32_scalar_leaf(backend):
    def derivative(loop):
        def f(s):
            return loop(lambda s: (s[0].cumprod(0), 0.5 * s[1]), (torch.ones(3), s), steps=2)[1]

        s = torch.tensor(3.0, requires_grad=True)
        return jvp(f, (s,), (s,))[1].float()

    ours = functools.partial(revstep.loop, backend=backend)
    assert derivative(ours) == derivative(plain_loop) == 0.75


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("backend", ["c", "torch"])
def test_a_gather_that_is_first_used_under_a_transform(backend, steps):
    u, matrix = leaf(3).detach(), torch.tensor([[1, 0, 1], [0, 1, 0], [0, 0, 0]]).double()
    gather = revstep.CSR([0, 2, 3, 3], [0, 2, 1], 3)
    actual = jacrev(lambda u: revstep.loop(gather, u, steps=steps, backend=backend))(u)
    torch.testing.assert_close(actual, matrix.matrix_power(steps))


@pytest.mark.parametrize("strong_zero", [False, True])
@pytest.mark.parametrize("name", ["jvp", "hessian"])
def test_tangents_that_are_zero(name, strong_zero):
    """They meet an infinite derivative at the first step, and a finite one at the second."""
    p, step = leaf(3, 5).detach().abs(), lambda u, q: u + q * (2 - u.sqrt())
    p[0, 0] = 0.5
    u = torch.zeros_like(p).index_fill(1, torch.tensor([0]), 1)

    def run(loop, _):
        options = {"strong_zero": strong_zero} if loop is revstep.loop else {}

        def f(_, p):
            return loop(step, u, (p.clamp(0.3, 0.9) - 0.5) ** 2 + (u == 0), steps=3, **options)

        return TRANSFORMS[name](f, p.cos(), p)

    same(run)


@FALLS_BACK
def test_a_gradient_that_starts_late_has_a_second_derivative():
    u, p, xs = leaf(5).detach(), leaf(5), torch.arange(5)

    def run(_, scan):
        step = lambda u, t: ((u * p).sin() if t > 2 else u.cos(),) * 2  # noqa: E731
        (first,) = torch.autograd.grad(
            scan(step, u, xs, every=2)[1].square().sum(), p, create_graph=True
        )
        return torch.autograd.grad(first.square().sum(), p)

    same(run)


@FALLS_BACK
def test_an_ensemble_of_modules():
    class Model(torch.nn.Module):
        def __init__(self, loop):
            super().__init__()
            self.layer, self.loop = torch.nn.Linear(5, 5), loop

        def forward(self, u):
            return self.loop(lambda u: self.layer(u).tanh(), u, steps=3).square().sum()

    def run(loop, _):
        models = [Model(loop) for _ in range(3)]
        gradient = grad(lambda params: functional_call(models[0], params, torch.ones(5)))
        return vmap(gradient)(torch.func.stack_module_state(models)[0])

    same(run)


@FALLS_BACK
def test_a_batch_of_source_cells():
    u, cells = leaf(7).detach(), torch.tensor([[1], [4]])

    def run(loop, _):
        def loss(u, i):
            step = lambda u: diffuse(u, 1).index_add(0, i, u[:1])  # noqa: E731
            return loop(step, u, steps=3).square().sum()

        return vmap(grad(loss), (None, 0))(u, cells)

    same(run)


@FALLS_BACK
def test_what_cannot_work_says_so():
    u, p = leaf(3, 5), leaf(5).detach()
    last = revstep.loop(diffuse, u, p, steps=2)
    with pytest.raises(NotImplementedError, match="jacrev"):
        torch.autograd.grad(last, u, last.expand(2, 3, 5), retain_graph=True, is_grads_batched=True)
    u.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(last.sum(), u, create_graph=True)

    noisy = lambda u: revstep.loop(lambda u: u * torch.rand(5), u, steps=2).sum()  # noqa: E731
    with pytest.raises(NotImplementedError, match="randomness='same'"):
        vmap(grad(noisy), randomness="different")(u)

    calls = []
    counting = lambda u: calls.append(0) or u * len(calls)  # noqa: E731
    with pytest.raises(NotImplementedError, match="Python state"):
        jvp(lambda u: revstep.loop(counting, u, steps=3), (u,), (u,))

    def hidden_until_later(p):
        find = iter([p]).__reduce__  # no snapshot of the step can see through this

        def step(u, t):
            if t:
                u = u * find()[1][0][0]
            return u, None

        return revstep.scan(step, u, torch.arange(2))[0].sum()

    with pytest.raises(NotImplementedError, match="as an argument"):
        jacrev(hidden_until_later)(p)
    with pytest.raises(NotImplementedError, match="cannot map over indices"):
        vmap(lambda i: revstep.csr_gather(p, [0, 1], i))(torch.tensor([[0], [1]]))


def test_the_slow_ways_are_announced():
    u = leaf(5).detach()

    def unfused(u, backend):
        return revstep.loop(lambda u: u.cumprod(0), u, steps=2, backend=backend).sum()

    with pytest.warns(RuntimeWarning, match="running in plain PyTorch.*cumprod"):
        grad(unfused)(u, "auto")
    with pytest.raises(RuntimeError, match=r"backend='c' cannot run.*cumprod"):
        grad(unfused)(u, "c")
    step = lambda u: u.sin() if u.sum() > 0 else u.cos()  # noqa: E731
    with pytest.warns(RuntimeWarning, match="one by one"):
        jacrev(lambda u: revstep.loop(step, u, steps=2, backend="torch"))(u)


EMPTY_BATCH_CALLS = {
    "fused": lambda u, p: revstep.loop(diffuse, u, p, steps=5, backend="c"),
    "partly fused": lambda u, p: revstep.loop(
        lambda u: diffuse(u, p).sort().values, u, steps=5, backend="c"
    ),
    "hand-written": lambda u, p: revstep.advection_diffusion(u, 0.1, p, 0.01, 5),
}


@pytest.mark.parametrize("name", EMPTY_BATCH_CALLS)
def test_an_empty_batch(name):
    p = leaf(3, 7)
    last = vmap(EMPTY_BATCH_CALLS[name], (0, None))(leaf(0, 3, 7), p)
    assert last.shape == (0, 3, 7)
    assert torch.equal(torch.autograd.grad(last.sum(), p)[0], torch.zeros_like(p))
