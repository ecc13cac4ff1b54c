"""Whole steps, random and chosen, against eager autograd."""

import random
import re

import pytest
import torch

import revstep
from revstep.check import workload
from tests.compiler.support import assert_fused_matches
from tests.loop.support import leaf, loop, scan
from tests.support import slow_are_long

MOVES = [
    lambda a, b, c: a * b,
    lambda a, b, c: a - 0.5 * b,
    lambda a, b, c: a / (1 + b * b),
    lambda a, b, c: torch.where(a > 0.1, b, c),
    lambda a, b, c: torch.maximum(a, b * 0.9) + c.abs(),
    lambda a, b, c: a.tanh() + b,
    lambda a, b, c: (a + b).clamp(-0.7, 0.6),
    lambda a, b, c: a * c.detach(),
]


def random_case(seed, device, most):
    """A step of several stages, its state, xs and parameters."""
    rng = random.Random(seed)
    grid = [
        rng.choice([n for n in (1, 2, 3, 5, 8, 13, 16, 37) if n <= most])
        for _ in range(1 + seed % 4)
    ]
    like = {"device": device, "dtype": torch.float32 if seed % 5 == 4 else torch.float64}
    state = tuple(
        leaf(*grid, **like, requires_grad=rng.random() < 0.8) for _ in range(rng.randint(1, 3))
    )

    def partial_shape():
        return [rng.choice([1, n]) for n in grid][rng.randint(0, len(grid)) :]

    passed, captured, xs = (
        leaf(*partial_shape(), **like),
        leaf(*grid, **like),
        leaf(4, *partial_shape(), **like),
    )
    program = [rng.random() for _ in range(rng.choice([4, 15, 40]))]

    def step(state, x, passed):
        values = [*(u + x for u in state), state[0] * passed, state[-1] + captured]
        for key in program:
            draw = random.Random(key)
            a, b, c = (draw.choice(values[-6:] + values[:1]) for _ in range(3))
            axes = draw.sample(range(len(grid)), draw.randint(1, len(grid)))
            shifted = a.roll([draw.choice([-7, -2, -1, 1, 1, 3]) for _ in axes], axes)
            values.append(draw.choice(MOVES)(shifted if draw.random() < 0.6 else a, b, c))
        return tuple(0.5 * u + v.tanh() for u, v in zip(state, values[::-1], strict=False)), values[
            -2
        ]

    every, inputs = (
        rng.choice([1, 1, 2, 3]),
        [t for t in (xs, passed, captured, *state) if t.requires_grad],
    )
    return lambda solve: solve(step, state, xs, passed, every=every), inputs


@pytest.mark.parametrize("seed", slow_are_long(range(16), {3, 6, 11}))
@pytest.mark.omit(
    when=lambda fused, seed: fused.backend == "triton" and seed >= (10 if fused.interpreted else 5),
    because="each takes seconds on Triton",
)
def test_random_programs(fused, seed):
    torch.set_num_threads(1 + seed % 3)
    run, inputs = random_case(seed, fused.device, 5 if fused.interpreted else 37)
    pick = [lambda r: r, lambda r: r[0][0], lambda r: r[1]][seed // 2 % 3]
    assert_fused_matches(run, inputs, fused, scan, pick)


def run_random(seed):
    run, inputs = random_case(seed, "cpu", 37)
    state, ys = run(lambda *args, **options: revstep.scan(*args, backend="triton", **options))
    torch.autograd.grad(state[0].sum() + ys.sum(), inputs, allow_unused=True)


@pytest.mark.compiles
@pytest.mark.parametrize("seed", slow_are_long([1, 2, 4], {2, 4}))
def test_random_programs_compile_for_every_target(seed):
    from tests.harness.compiled import TARGETS, compile_launches

    assert {binary.target for binary in compile_launches(run_random, seed)} == set(TARGETS)


def test_the_advection_step_fuses_and_gives_the_known_values(fused):
    c, speed, kappa = workload.inputs(64, torch.float64, fused.device)
    options = {"backend": fused.backend}
    report = revstep.explain(workload.plain_step, c, c * speed, kappa, 0.1, steps=9, **options)
    count = 2 if fused.backend == "c" else 1  # a CPU stores the fluxes, and a GPU recomputes them
    assert report.unfused is None
    assert re.match(f"{count} forward.*, {count} reverse per step", report.kernels)
    assert "The reverse step" in report.source
    if not fused.interpreted:
        solve = lambda *a: revstep.loop(workload.plain_step, *a[:4], steps=a[4], **options)  # noqa: E731
        result = workload.value_and_gradient(solve, c, speed, kappa, 229, -0.2).summary()
        assert result == pytest.approx(workload.EXPECTED[64, 229, -0.2], rel=1e-11)


@pytest.mark.parametrize("shape", [(97, 89), (20_011,), (3, 9001)], ids=str)
def test_the_same_bits_on_any_tape_and_thread_count(fused, shape, tmp_path):
    shape = (3, 5) if fused.interpreted else shape
    u, v, xs = (leaf(*s, device=fused.device) for s in (shape, shape, (7,)))

    def step(s, x):
        flux = (s[0] * s[0].roll(1, -1)).tanh()
        return (s[0] + flux.roll(-1, 0) * x, 0.5 * s[1] + flux), flux

    def result(threads, **tape):
        torch.set_num_threads(threads)
        options = {"tape": revstep.Tape(**tape), "backend": fused.backend, "every": 3}
        state, ys = revstep.scan(step, (u, v), xs, **options)
        return ys, *torch.autograd.grad((*state, ys), (u, v, xs), (*state, ys))

    expected = result(2)
    assert all(map(torch.equal, result(2, slots=2), expected))
    assert all(map(torch.equal, result(2, offload=tmp_path), expected))
    assert all(map(torch.equal, result(3)[:3], expected))
    torch.testing.assert_close(result(1, dtype=torch.float32), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("shape", [(67, 37), (3, 23, 32)], ids=str)
@pytest.mark.omit(when=lambda fused: fused.interpreted, because="only C sums by rows")
def test_gradients_that_are_summed_by_rows(fused, shape):
    u, a, b = (leaf(*s, device=fused.device) for s in (shape, (), (shape[-2], 1)))
    step = lambda u: (a * u.roll(1, -1) + b / (u * u)).tanh() + 2  # noqa: E731
    assert_fused_matches(lambda solve: solve(step, u, steps=3), (u, a, b), fused)


def test_the_tape_holds_only_what_is_read(fused):
    u, a = leaf(3, 5, device=fused.device), leaf(device=fused.device)
    step = lambda s, a: (2 * s[0] - s[1] + a * s[0].roll(1, 0), s[0])  # noqa: E731
    for speed, states in ((a, 6), (a.detach(), 0)):
        report = revstep.explain(step, (u, u), speed, steps=6, backend=fused.backend)
        assert report.tape_bytes == states * u.nbytes
        inputs = (u, a) if states else (u,)
        assert_fused_matches(lambda s, k=speed: s(step, (u, u), k, steps=6), inputs, fused)


def test_constant_work_is_hoisted_whatever_it_is(fused):
    u, xs = leaf(2, 3, 5, device=fused.device), leaf(4, 2, device=fused.device)
    net = torch.nn.Linear(5, 5).to(u)
    net.bias.register_hook(lambda g: 2 * g)

    def step(s, x):
        speed = net(torch.linspace(0, 1, 5).to(net.bias)).cumsum(0)
        return {"b": s["a"], "a": s["b"] * speed + x[:, None, None] * s["a"].sin()}, None

    run = lambda solve: solve(step, {"a": u, "b": u.detach()}, xs)  # noqa: E731
    assert_fused_matches(run, (u, xs, *net.parameters()), fused, scan)


@pytest.mark.filterwarnings("ignore:.*encountered in")
def test_strong_zero(fused):
    u = torch.tensor([-1.0, 0, 4], device=fused.device, requires_grad=True)
    root = lambda u: torch.where(u > 0, u.sqrt(), u)  # noqa: E731
    assert_fused_matches(lambda solve: solve(root, u, steps=1), (u,), fused)
    for step in (root, lambda _: root(u)):
        last = loop(step, u, steps=1, backend=fused.backend, strong_zero=True)
        assert torch.autograd.grad(last.sum(), u)[0].tolist() == [1, 1, 0.25]
    with pytest.raises(RuntimeError, match=r"strong_zero.*cumprod"):
        loop(lambda v: v * u.cumprod(0), u, steps=1, backend=fused.backend, strong_zero=True)


@pytest.mark.parametrize("cells", [1, 2, 5])
def test_exact_scalars_and_shifts_of_any_amount(fused, cells):
    u = torch.arange(1.0, cells + 1, dtype=torch.float64, device=fused.device)
    step = lambda u, dt: u.roll(-1) * dt + u.roll(-7, 0) * 0.1  # noqa: E731
    assert torch.equal(loop(step, u, 0.1, steps=1, backend=fused.backend), step(u, 0.1))
