"""Walls, stacks, sums, points, meshes and calls left to PyTorch, against eager autograd."""

import contextlib
import random
import re

import pytest
import torch

import revstep
from revstep.kernels.c import toolchain
from tests.compiler.moves import FOREIGN, MOVES, patterns
from tests.compiler.support import assert_fused_matches
from tests.loop.support import leaf, loop, scan
from tests.support import slow_are_long

pytestmark = pytest.mark.filterwarnings("ignore:.*(encountered in|padding='same')")


def stencil(u):
    return (u.roll(1, -1) * u - 0.5 * u.roll(1, 1)).tanh()


MARKS = {"moving index": [pytest.mark.atomics]}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, [])) for name in (*MOVES, *FOREIGN)]
)
def test_each_move(fused, name):
    n, move = 7 if fused.interpreted else 37, (MOVES | FOREIGN)[name]
    u, p = leaf(2, 5, n, device=fused.device), leaf(5, n, device=fused.device)
    patterns(n, u.device)  # made during a step, they would count as a change in its behaviour
    step = lambda u, p: stencil(move(stencil(u), p))  # noqa: E731
    step = step if name in FOREIGN else move
    report = revstep.explain(step, u, p, steps=2, backend=fused.backend)
    assert (report.unfused is None) == (name in MOVES)
    assert_fused_matches(
        lambda solve: solve(step, u, p, steps=2), (u, p), fused, whole=name in MOVES
    )


def random_case(seed, device, widths):
    rng = random.Random(seed)
    like = {"device": device, "dtype": torch.float32 if seed % 5 == 4 else torch.float64}
    shape = (rng.choice([1, 2, 3]), 5, rng.choice(widths))
    u, v, p, xs = (leaf(*s, **like) for s in (shape, shape[::2], shape[1:], (4, shape[0])))
    patterns(shape[-1], u.device)
    moves = [*MOVES.values(), *(FOREIGN.values() if seed % 3 == 2 else ())]
    chosen = [(rng.choice(moves), rng.random() < 0.5) for _ in range(rng.choice([2, 3, 5]))]

    def step(state, x):
        u, v = state
        w = u + v[:, None] * x[:, None, None]
        for move, again in chosen:
            w = (move(w, p) * 0.3).tanh() + (0.5 * u if again else 0)
        return (w, 0.5 * v + w[:, 2]), {"loss": w.square().mean(), "probe": w[:, [1, 1], [0, 3]]}

    every = rng.choice([1, 1, 2])
    whole = all(move in MOVES.values() for move, _ in chosen)
    return lambda solve: solve(step, (u, v), xs, every=every), (u, v, p, xs), whole


@pytest.mark.parametrize("seed", slow_are_long(range(12), {5, 6, 7, 9, 11}))
@pytest.mark.omit(
    when=lambda fused, seed: fused.backend == "triton" and seed >= 5,
    because="each takes seconds on Triton",
)
def test_random_programs(fused, seed):
    torch.set_num_threads(1 + seed % 3)
    run, inputs, whole = random_case(
        seed, fused.device, [7] if fused.interpreted else [7, 16, 53, 701]
    )
    tape = revstep.Tape(slots=2) if seed % 2 else None
    pick = [lambda r: r, lambda r: r[1], lambda r: r[0][1]][seed // 2 % 3]
    assert_fused_matches(run, inputs, fused, scan, pick, whole, tape=tape)


def run_everything():
    u, p = leaf(2, 5, 70), leaf(5, 70)
    patterns(70, u.device)
    names = ["reflect pad", "interior", "sums", "sources", "mesh"]
    step = lambda u, k: sum(MOVES[name](u, p) for name in names) * k  # noqa: E731
    revstep.loop(step, u, leaf(), steps=1, backend="triton").sum().backward()


@pytest.mark.compiles
def test_every_kind_of_access_compiles_for_every_target():
    from tests.harness.compiled import TARGETS, compile_launches

    assert {binary.target for binary in compile_launches(run_everything)} == set(TARGETS)


@pytest.mark.parametrize("shape", [(1031,), (67, 131), (3, 600, 19)], ids=str)
@pytest.mark.omit(
    when=lambda fused, shape: fused.interpreted and len(shape) > 1,
    because="too many programs to interpret",
)
def test_long_sums(fused, shape):
    u, xs = leaf(*shape, device=fused.device), leaf(3, device=fused.device)
    step = lambda u, x: ((u * x - u.mean(-1, True)).sin(), (u.sum(), u.sum(0)))  # noqa: E731
    assert_fused_matches(lambda solve: solve(step, u, xs), (u, xs), fused, scan)


def test_leaves_of_other_kinds_ride_along(fused):
    u, z = leaf(2, 5, 7, device=fused.device), leaf(7, dtype=torch.cdouble, device=fused.device)
    count = torch.tensor(0, dtype=torch.int16, device=fused.device)

    def step(s):
        u, z, count, hot = s
        u = stencil(u.where(hot, z.abs())) * (count + 1)
        return u, z * 1j + u[0, 0], count + 1, u > 0

    assert_fused_matches(
        lambda solve: solve(step, (u, z, count, u > 0), steps=3), (u, z), fused, whole=False
    )


def test_a_wide_network_stays_in_pytorch_with_one_warning_and_explain_shows_the_split():
    net = torch.nn.Sequential(
        torch.nn.Linear(7, 311), torch.nn.ReLU(inplace=True), torch.nn.Linear(311, 7)
    ).double()
    u, step = leaf(2, 5, 7), lambda u: stencil(u + net(stencil(u)))
    with pytest.warns(RuntimeWarning, match=r"`linear`, at .*test_structures.py") as caught:
        revstep.loop(step, revstep.loop(step, u, steps=3), steps=3)
    assert len(caught) == 1
    expected = r"fused \(.*\), then PyTorch \(linear, relu\), then fused \(.*\)"
    assert re.fullmatch(expected, revstep.explain(step, u, steps=3).kernels)


def test_new_points_compile_nothing_and_bad_ones_are_refused(monkeypatch):
    u = leaf(5, 7)
    step = lambda u, i: u.index_put((i, i), u[i, 0], accumulate=True) * 0.5  # noqa: E731
    loop(step, u, torch.tensor([0, 1, 2]), steps=2, backend="c")
    monkeypatch.setattr(toolchain.Compilation, "_start", lambda *_: pytest.fail("compiled"))
    i = torch.tensor([4, -1, 3])
    torch.testing.assert_close(loop(step, u, i, steps=2, backend="c"), step(step(u, i), i))
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        loop(step, u, torch.tensor([0, 1, 5]), steps=2, backend="c")


def buffer_kept():
    buffer = torch.zeros(2, 5, 7, dtype=torch.float64)

    def step(u):
        buffer[:, 1:] += u[:, 1:]
        return stencil(buffer)

    return step


def through_numpy():
    def step(u):
        new = torch.zeros(2, 5, 7, dtype=torch.float64)
        new.numpy()[0] = 1
        new[1] = u[0]
        return stencil(new)

    return step


def through_detach():
    def step(u):
        new = torch.zeros(2, 5, 7, dtype=torch.float64)
        other = new.detach()
        new[1] = u[0]
        return stencil(other)

    return step


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "make",
    [
        buffer_kept,
        through_numpy,
        through_detach,
        lambda: lambda u: stencil(u) + u[u > 0].prod(),
        lambda: lambda u: stencil(u) + u[:, : (u[0, 0] > 0).sum() % 5 + 1].sum(),
    ],
)
def test_what_a_trace_cannot_follow_gives_the_plain_loops_values(make, mode):
    with mode():
        u, step = leaf(2, 5, 7).detach(), make()
        expected = step(step(step(u.clone())))
        with pytest.warns(RuntimeWarning, match="running in plain PyTorch"):
            torch.testing.assert_close(revstep.loop(make(), u, steps=3), expected)


def filled(u):
    new = stencil(u)
    new[:1].fill_(value=5.0)
    return new


def own_autocast(u):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        y = u @ torch.eye(7)
    return stencil(y.float())


@pytest.mark.parametrize(
    ("step", "warning"),
    [
        (filled, None),
        (own_autocast, "running in plain PyTorch"),
        (lambda u: stencil(u) + torch.diff(u > 0, 2, 0, u[:1] > 0, u[:1] > 1), "part of .*`diff`"),
        (lambda u: torch.lerp(u + 1e9, u, 1.0), None),
        (
            lambda u: stencil((u + 1e8).sub_(torch.full((7,), 1e8 + 1, dtype=torch.float64))),
            "part of .*`sub`",
        ),
    ],
)
def test_forms_that_look_like_others(step, warning):
    u = torch.randn(2, 5, 7)
    with pytest.warns(RuntimeWarning, match=warning) if warning else contextlib.nullcontext():
        torch.testing.assert_close(revstep.loop(step, u, steps=1), step(u))
