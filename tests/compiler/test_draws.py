"""Random numbers in a step: PyTorch draws them in the plain loop's order, and the rest fuses."""

import functools

import pytest
import torch
import torch.nn.functional as F

import revstep
from revstep.compiler.executor import noise
from revstep.compiler.pipeline import CompiledStep
from revstep.core.errors import BackendUnavailableError
from tests.compiler.support import assert_fused_matches
from tests.loop.support import TAPES, leaf, plain_loop, value_and_gradients

fused_loop = functools.partial(revstep.loop, backend="c")


def noisy(draw):
    def step(u, rate):
        return (u + rate * (u.roll(1, 0) - u) * draw(u)).sin()

    return step


def with_an_unused_draw(u):
    torch.rand(3)
    return torch.randn_like(u) + torch.rand(7, dtype=u.dtype)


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
    "integers": lambda u: torch.randint(3, (7,)) * (torch.rand(5, 1) > 0.5),
    "beside a sort": lambda u: with_an_unused_draw(u).sort().values,
}
AHEAD = {
    "randn_like",
    "by a shape",
    "in place",
    "dropout",
    "dropout in place",
    "a distribution",
    "unused",
    "integers",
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
    report = revstep.explain(step, u, rate, steps=7)
    assert report.backend == "c"
    assert (report.unfused is None) == (name in AHEAD)
    assert_as_plain(lambda solve: solve(step, u, rate, steps=7), (u, rate), tape=tape)


@pytest.fixture
def small_blocks(monkeypatch):
    """Three steps' noise, of which two blocks are kept."""
    monkeypatch.setattr(noise, "_MOST_BLOCK_STEPS", 3)
    monkeypatch.setattr(noise, "_MOST_KEPT_BYTES", 2 * 3 * 35 * 8)


BOTH_WAYS = pytest.mark.parametrize("name", ["randn_like", "beside a sort"])


@BOTH_WAYS
@pytest.mark.usefixtures("small_blocks")
def test_on_each_back_end(name, fused):
    u, rate = leaf(5, 7), leaf()
    run = lambda solve: solve(noisy(DRAWS[name]), u, rate, steps=5)  # noqa: E731
    assert_fused_matches(run, (u, rate), fused, whole=name in AHEAD)


@BOTH_WAYS
@pytest.mark.usefixtures("small_blocks")
def test_every_tape_gives_the_same_bits_every_time(name):
    u, rate = leaf(5, 7), leaf()
    found = []
    for tape in (None, revstep.Tape(slots=1), revstep.Tape(slots=4), revstep.Tape(offload="cpu")):
        torch.manual_seed(1)
        result = fused_loop(noisy(DRAWS[name]), u, rate, steps=23, tape=tape).sum()
        after = torch.get_rng_state()
        found += [torch.autograd.grad(result, (u, rate), retain_graph=True) for _ in range(2)]
        assert torch.equal(torch.get_rng_state(), after)
    torch.testing.assert_close(found, found[:1] * 8, rtol=0, atol=0)
    run = lambda solve: solve(noisy(DRAWS[name]), u, rate, steps=23)  # noqa: E731
    assert_as_plain(run, (u, rate))


@pytest.mark.usefixtures("small_blocks")
def test_noise_that_nothing_reads_still_moves_the_generator():
    u = leaf(5)
    step = lambda u: (torch.rand(3), u.sin().cos())[1]  # noqa: E731
    assert_as_plain(lambda solve: solve(step, u, steps=7), (u,))


def test_complex_noise_on_a_short_last_axis():
    u = leaf(67, 2, dtype=torch.complex128)
    step = lambda u: 0.5 * u * torch.randn_like(u) + u.roll(1, 0)  # noqa: E731
    assert revstep.explain(step, u, steps=5).unfused is None
    assert_as_plain(lambda solve: solve(step, u, steps=5), (u,))


def test_pytorch_draws_alike_if_the_reverse_kernel_fails(monkeypatch):
    def fault(*args):
        raise BackendUnavailableError("injected")

    u, rate = leaf(5, 7), leaf()
    run = lambda solve: solve(noisy(torch.rand_like), u, rate, steps=5)  # noqa: E731
    monkeypatch.setattr(CompiledStep, "reverse", fault)
    with pytest.warns(RuntimeWarning, match="injected"):
        assert_as_plain(run, (u, rate), backend="auto")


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


@pytest.mark.parametrize("draw", [torch.randn_like, lambda u: torch.poisson(u.detach().abs())])
def test_the_default_tape_holds_the_noise(draw):
    report = functools.partial(revstep.explain, noisy(draw), leaf(5, 7), leaf(), steps=7)
    assert report().tape_bytes == 7 * 2 * 35 * 8
    generator_bytes = 0 if draw is torch.randn_like else len(torch.get_rng_state())
    assert report(tape=revstep.Tape(slots=2)).tape_bytes == 3 * (35 * 8 + generator_bytes)


def second_derivative(solve, step, u, rate):
    result = solve(step, u, rate, steps=3)
    (first,) = torch.autograd.grad(result.sum(), rate, create_graph=True)
    return torch.autograd.grad(first, (u, rate))


def batched_gradient(solve, step, u, rate):
    def loss(rate):
        return solve(step, u.detach(), rate, steps=3).sum()

    return torch.vmap(torch.func.grad(loss), randomness="same")(torch.stack([rate, -rate]))


@BOTH_WAYS
@pytest.mark.parametrize("transform", [second_derivative, batched_gradient])
def test_transforms_see_the_same_numbers(transform, name):
    inputs = noisy(DRAWS[name]), leaf(5, 7), leaf()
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
