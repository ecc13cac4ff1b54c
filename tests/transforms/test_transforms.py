"""Every transform of every kind of loop, against the same transform of the plain Python loop."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap

import revstep
from revstep.check import workload
from revstep.compiler.executor.partial.loop import PartialLoop
from revstep.eager.loop import EagerLoop
from tests.compiler.moves import MOVES
from tests.harness.compiled import TARGETS, compile_launches
from tests.loop.support import leaf, plain_loop, plain_scan
from tests.support import slow_are_long

pytestmark = pytest.mark.filterwarnings("ignore:.*(encountered in|torch.jit|performance drop)")

OFFSETS, INDICES = [0, 2, 2, 5], [0, 4, ~1, 1, 3]


def stencil(solve, u, p):
    def step(s, x):
        new = s["u"] * p.cos()
        new[1:] += (s["u"][:-1] * p.sin()[1:] + x * s["v"].roll(1, 0)).tanh()
        return {"u": new, "v": 0.5 * s["v"] + new.mean(0)}, new[[0, 2], [1, 1]] ** 2

    state, ys = solve.scan(step, {"u": u, "v": u.new_ones(5)}, p[0, :4].cos(), every=2)
    return torch.cat([state["u"].flatten(), ys.flatten()])


def network(solve, u, p):
    def step(s):
        u, count = s
        u = (u.roll(1, 0) * u - 0.5 * u.roll(1, 1)).tanh()
        return (u @ p.T).sin().sort().values @ p / count, count + 1

    return solve.loop(step, (u, torch.tensor(1, device=u.device)), steps=3)[0]


def advection(solve, u, p):
    return solve.advection_diffusion(u, p, p[0, 0] ** 2 * 0.1, 0.1 + 0.01 * p[1], 3)


def gathers(solve, u, p):
    return solve.csr_gather(u.sin(), OFFSETS, INDICES, p[0].cos(), signed=True) ** 2


class Plain:
    loop, scan = staticmethod(plain_loop), staticmethod(plain_scan)
    advection_diffusion = staticmethod(workload.plain_loop)

    @staticmethod
    def csr_gather(x, offsets, indices, weights, signed):
        terms = torch.stack([-x[..., ~i] if i < 0 else x[..., i] for i in indices], -1) * weights
        return torch.stack([part.sum(-1) for part in terms.tensor_split(offsets[1:-1], -1)], -1)


class Ours:
    def __init__(self, backend, tape=None):
        for name in ("loop", "scan", "advection_diffusion"):
            setattr(
                self, name, functools.partial(getattr(revstep, name), backend=backend, tape=tape)
            )
        self.csr_gather = functools.partial(revstep.csr_gather, backend=backend)


def scalar(f):
    def loss(u, p):
        y = f(u, p).flatten()
        return (y * torch.arange(len(y)).to(y.device).cos()).sum() + y.square().sum()

    return loss


def batch(t):
    return torch.stack([t, t.flip(0), 0.5 * t])


def duals(f, u, p):
    with forward_ad.dual_level():
        u, p = (forward_ad.make_dual(t, t.flip(1)) for t in (u, p))
        return tuple(forward_ad.unpack_dual(f(u, p)))


def duals_of_backward(f, u, p):
    def gradient(u, p):
        return torch.autograd.grad(scalar(f)(u, p), p, create_graph=True)[0]

    return duals(gradient, u, p.clone().requires_grad_())


def derivatives(order):
    def transform(f, u, p):
        inputs = (u.clone().requires_grad_(), p.clone().requires_grad_())
        value = scalar(f)(*inputs)
        for _ in range(order):
            found = torch.autograd.grad(value, inputs, create_graph=True)
            value = (found[0] * p).sum() + found[1].sin().sum()
        return found

    return transform


def backward_through(transform):
    def run(f, u, p):
        inputs = (u.clone().requires_grad_(), p.clone().requires_grad_())
        return torch.autograd.grad(transform(f, *inputs).sin().sum(), inputs)

    return run


def batched_cotangents(f, u, p):
    y = f(u := u.clone().requires_grad_(), p)
    return vmap(lambda g: torch.autograd.grad(y, u, g, retain_graph=True))(batch(y.detach()))


BOTH = (0, 1)
TRANSFORMS = {
    "grad": lambda f, u, p: grad(scalar(f), BOTH)(u, p),
    "vjp": lambda f, u, p: (pair := vjp(f, u, p))[1](pair[0].cos()),
    "jacrev": lambda f, u, p: jacrev(f, 1)(u, p),
    "vmap": lambda f, u, p: vmap(vmap(f, (None, 1)), (0, None))(batch(u), batch(p).movedim(0, 1)),
    "vmap of one": lambda f, u, p: vmap(f)(u[None], p[None]),
    "vmap of grad": lambda f, u, p: vmap(grad(scalar(f), BOTH), (0, None))(batch(u), p),
    "grad of vmap": lambda f, u, p: grad(scalar(vmap(f, (None, 0))), BOTH)(u, batch(p)),
    "backward of vmap": backward_through(lambda f, u, p: vmap(f, (0, None))(batch(u), p)),
    "vmap of backward": batched_cotangents,
    "jvp": lambda f, u, p: jvp(lambda p: f(u, p), (p,), (u,)),
    "jacfwd": lambda f, u, p: jacfwd(f, BOTH)(u, p),
    "duals": duals,
    "backward of duals": backward_through(lambda *args: duals(*args)[1]),
    "duals of backward": duals_of_backward,
    "jvp of jvp": lambda f, u, p: jvp(lambda u: jvp(f, (u, p), (p, u))[1], (u,), (p.cos(),)),
    "jvp of grad": lambda f, u, p: jvp(grad(scalar(f), BOTH), (u, p), (p, u)),
    "grad of jvp": lambda f, u, p: grad(scalar(lambda *a: jvp(f, a, a[::-1])[1]), BOTH)(u, p),
    "grad of grad": lambda f, u, p: grad(scalar(grad(scalar(f), 1)), BOTH)(u, p),
    "hessian": lambda f, u, p: hessian(scalar(f), 1)(u, p),
    "second": derivatives(2),
    "third": derivatives(3),
}


@pytest.fixture
def only_kernels(monkeypatch):
    """Fails a test in which a loop, or one derived from it, is not wholly fused."""

    def refuse(*args):
        pytest.fail("part of a step ran in PyTorch")

    monkeypatch.setattr(PartialLoop, "run", refuse)
    monkeypatch.setattr(EagerLoop, "run", refuse)


def assert_same(transform, f, ours, device, shapes=((3, 5), (3, 5))):
    u, p = (0.7 * leaf(*shape, device=device).detach() for shape in shapes)
    actual, expected = (transform(functools.partial(f, solve), u, p) for solve in (ours, Plain))
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("f", [stencil, network, advection, gathers])
@pytest.mark.omit(
    when=lambda target, name: (
        target.backend == "triton" and name not in ("vmap of grad", "jvp of grad")
    ),
    because="these two use every rule",
)
@pytest.mark.omit(
    when=lambda target, f, name: target.backend == "c" and name == "third" and f is not advection,
    because="slow to compile",
)
def test_every_transform(target, f, name, request):
    if target.backend != "torch" and f is not network:
        request.getfixturevalue("only_kernels")
    tape = revstep.Tape(slots=1) if len(name) % 2 else None
    assert_same(TRANSFORMS[name], f, Ours(target.backend, tape), target.device)


ACCESSES = ["reflect pad", "stacked", "hard_sources", "mesh", "convolved"]


@pytest.mark.parametrize("move", slow_are_long(ACCESSES, {"hard_sources", "mesh"}))
@pytest.mark.filterwarnings("ignore:.*padding='same'")
@pytest.mark.usefixtures("only_kernels")
def test_batches_and_tangents_of_each_kind_of_access(move):
    def f(solve, u, p):
        return solve.loop(lambda u: (0.3 * MOVES[move](u, p)).sin(), u, steps=2)

    def transform(f, u, p):
        def product(u, p):
            return jvp(grad(scalar(f), BOTH), (u, p), (u.cos(), p.cos()))[1]

        return vmap(product)(batch(u), batch(p)), vmap(f, (0, None))(batch(u), p)

    MOVES[move](leaf(2, 5, 7), leaf(5, 7))  # a mesh is made outside the transforms
    assert_same(transform, f, Ours("c"), "cpu", ((2, 5, 7), (5, 7)))


def run_batched_tangent():
    MOVES["mesh"](u := leaf(2, 5, 7).detach(), p := leaf(5, 7).detach())

    def f(u, p):
        step = lambda u: MOVES["mesh"](MOVES["sources"](u, p), p) * u.mean()  # noqa: E731
        return revstep.loop(step, u, steps=1, backend="triton")

    vmap(grad(lambda u, p: jvp(scalar(f), (u, p), (u, p))[1], BOTH))(batch(u), batch(p))


@pytest.mark.compiles
@pytest.mark.parametrize("gpu", slow_are_long(TARGETS, set(TARGETS) - {"sm_90"}))
def test_batched_and_tangent_kernels_compile(gpu):
    assert {b.target for b in compile_launches(run_batched_tangent, targets=[gpu])} == {gpu}


@pytest.mark.parametrize("backend", ["c", "torch"])
@pytest.mark.parametrize("f", [stencil, advection])
def test_gradgradcheck(f, backend):
    function, inputs = functools.partial(f, Ours(backend)), (leaf(3, 5), leaf(3, 5))
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)
