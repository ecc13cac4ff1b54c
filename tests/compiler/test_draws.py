"""Random numbers in a step: PyTorch draws them in the plain loop's order, and the rest fuses."""

import functools

import pytest
import torch
import torch.nn.functional as F

import revstep
from tests.compiler.support import assert_fused_matches
from tests.loop.support import TAPES, leaf, plain_loop, value_and_gradients

fused_loop = functools.partial(revstep.loop, backend="c")


def noisy(draw):
    def step(u, rate):
        return (u + rate * (u.roll(1, 0) - u) * draw(u)).sin()

    return step


def with_an_unused_draw(u):
    torch.rand(3)
    return torch.randn_like(u) + 0 * torch.rand(7, dtype=u.dtype).sort().values[0]


DRAWS = {
    "randn_like": torch.randn_like,
    "by a shape": lambda u: torch.randn(u.shape, dtype=u.dtype),
    "in place": lambda u: torch.empty(5, 7, dtype=u.dtype).uniform_(-1, 2),
    "by the state": lambda u: torch.poisson(u.detach().abs()),
    "normal": lambda u: torch.normal(u, 0.5),
    "dropout": lambda u: F.dropout(u, 0.3),
    "dropout in place": lambda u: F.dropout1d(u.clone(), 0.3, inplace=True),
    "with a derivative": lambda u: F.gumbel_softmax(u),
    "a distribution": lambda u: torch.distributions.Normal(u, 0.5, validate_args=False).rsample(),
    "unused": with_an_unused_draw,
}
LONG = {"normal", "dropout in place", "a distribution"}


def assert_as_plain(run, inputs, **options):
    """The values, the gradients, and the generator afterwards."""
    solvers = (functools.partial(fused_loop, **options), plain_loop)
    ours, theirs = (value_and_gradients(run, solve, inputs, lambda r: r) for solve in solvers)
    torch.testing.assert_close(ours, theirs)


@TAPES
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.long if name in LONG else ()) for name in DRAWS]
)
def test_it_draws_as_the_plain_loop_does(name, tape):
    u, rate = leaf(5, 7), leaf()
    step = noisy(DRAWS[name])
    assert "fused" in revstep.explain(step, u, rate, steps=7).kernels
    assert_as_plain(lambda solve: solve(step, u, rate, steps=7), (u, rate), tape=tape)


def test_on_each_back_end(target):
    u, rate = leaf(5, 7), leaf()
    run = lambda solve: solve(noisy(torch.randn_like), u, rate, steps=3)  # noqa: E731
    assert_fused_matches(run, (u, rate), target, whole=False)


@TAPES
def test_a_generator_of_its_own(tape):
    u, rate, generator = leaf(5, 7), leaf(), torch.Generator()
    step = noisy(lambda u: torch.randn(5, 7, generator=generator, dtype=u.dtype))

    def run(solve):
        generator.manual_seed(3)
        return solve(step, u, rate, steps=7), torch.rand(3, generator=generator)

    assert_as_plain(run, (u, rate), tape=tape)
    before = generator.get_state()
    revstep.explain(step, u, rate, steps=7)
    assert torch.equal(generator.get_state(), before)


def test_the_noise_is_drawn_once_unless_steps_are_recomputed():
    report = functools.partial(
        revstep.explain, noisy(torch.randn_like), leaf(5, 7), leaf(), steps=7
    )
    assert report().tape_bytes == 7 * 2 * 35 * 8
    assert "random generators" in report(tape=revstep.Tape(slots=2)).tape


def second_derivative(solve, u, rate):
    result = solve(noisy(torch.randn_like), u, rate, steps=3)
    (first,) = torch.autograd.grad(result.sum(), rate, create_graph=True)
    return torch.autograd.grad(first, (u, rate))


def batched_gradient(solve, u, rate):
    def loss(rate):
        return solve(noisy(torch.randn_like), u.detach(), rate, steps=3).sum()

    return torch.vmap(torch.func.grad(loss), randomness="same")(torch.stack([rate, -rate]))


@pytest.mark.parametrize("transform", [second_derivative, batched_gradient])
def test_transforms_see_the_same_numbers(transform):
    inputs = leaf(5, 7), leaf()
    outcomes = []
    for solve in (fused_loop, plain_loop):
        torch.manual_seed(1)
        outcomes.append((transform(solve, *inputs), torch.rand(3)))
    torch.testing.assert_close(*outcomes)


def seeding(u):
    torch.manual_seed(1)
    return torch.randn_like(u)


def forking(u):
    with torch.random.fork_rng(devices=[]):
        return torch.randn_like(u)


@pytest.mark.parametrize(
    "draw",
    [
        seeding,
        forking,
        lambda u: torch.randn(5, 7, generator=torch.Generator().manual_seed(3)),
        lambda u: F.rrelu(u, training=True) + torch.randn_like(u),
        lambda u: torch.randn_like(u.T).T,
        lambda u: float(torch.rand(()) > 0.5),
    ],
)
def test_any_other_use_of_a_generator_stays_in_pytorch(draw):
    u, rate = leaf(5, 7), leaf()
    run = lambda solve: solve(noisy(draw), u, rate, steps=5)  # noqa: E731
    with pytest.warns(RuntimeWarning, match="plain PyTorch"):
        assert_as_plain(run, (u, rate), backend="auto")
    assert revstep.explain(noisy(draw), u, rate, steps=5).backend == "torch"


def test_noise_like_a_state_that_is_not_contiguous():
    u, rate = leaf(7, 5), leaf()
    run = lambda solve: solve(noisy(torch.randn_like), u.T, rate, steps=5)  # noqa: E731
    with pytest.warns(RuntimeWarning, match="contiguous"):
        assert_as_plain(run, (u, rate), backend="auto")
