"""The ways in which Triton saves launches: time loops, joined phases, inlining and overlap."""

import math

import pytest
import torch
import torch.nn.functional as F

import revstep
from revstep import Tape
from revstep.compiler.frontend import tracing
from revstep.compiler.frontend.partition import partition
from revstep.compiler.pipeline import CompiledStep
from tests.compiler.moves import MOVES
from tests.compiler.strategies import for_examples, programs, quick_and_long
from tests.compiler.support import assert_fused_matches
from tests.harness.compiled import TARGETS, compile_launches
from tests.harness.launch_plans import planned_as
from tests.loop.support import leaf, plain_loop, scan
from tests.support import slow_are_long

pytest.importorskip("triton")

from revstep.kernels.triton import routine
from tests.harness.interpreted import watch

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in")

ON_TRITON = pytest.mark.omit(when=lambda fused: fused.backend != "triton", because="C has none")


def schedules(step, state, *args):
    """Forward and reverse. The 0-d leaves of the state need no gradient."""
    graph = partition(tracing.trace(step, state, *args).trace, strong_zero=False).whole
    code = CompiledStep(graph, torch.float64, "triton", strong_zero=False)
    active = code.active(frozenset(array.name for array in graph.inputs() if array.shape))
    reverse = code.reverse(active, active.intersection(code.results))
    return code.forward(True).schedule, reverse.kernel.schedule


def launches(step, state, *args):
    return revstep.explain(step, state, *args, steps=2, backend="triton").kernels


def runge_kutta(rate):
    def step(x):
        first = rate(x)
        second = rate(x + 0.005 * first)
        third = rate(x + 0.005 * second)
        return x + (first + 2 * second + 2 * third + rate(x + 0.01 * third)) / 600

    return step


def lorenz(axis):
    def rate(state):
        x, y, z = state.unbind(axis)
        return torch.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], axis)

    return runge_kutta(rate)


def ring(x):
    return (x.roll(-1, -1) - x.roll(2, -1)) * x.roll(1, -1) - x + 8


GRAPH = revstep.CSR([0, 2, 3, 3, 6, 6, 6, 7, 7, 7, 7, 9], [0, 3, 3, 10, 6, 1, 2, 4, 4], 11)


def on_a_graph(x):
    return x + GRAPH.to(x.device)(x.sin())


# By name: the step, and its state's shape for so many members.
ENSEMBLES = {
    "components last": (lorenz(-1), lambda n: (n, 3)),
    "components first": (lorenz(0), lambda n: (3, n)),
    "a norm": (lambda x: x + 0.1 * x.flip(1) / x.norm(dim=1, keepdim=True), lambda n: (n, 3)),
    "a ring each": (runge_kutta(ring), lambda n: (n, 13)),
    "a mean each": (lambda x: (x - x.sin().mean(1, keepdim=True)).roll(1, 1), lambda n: (n, 37)),
    "a grid each": (lambda x: F.pad(x[:, 1:].tanh(), (0, 0, 0, 1)) * x, lambda n: (n, 5, 7)),
    "members between": (lambda x: x.roll((1, 2), (0, 2)).sin() * x, lambda n: (5, n, 7)),
    "a reshape each": (lambda x: x.sin().view(-1, 3, 5).flip(1).flatten(1), lambda n: (n, 15)),
    "a graph each": (on_a_graph, lambda n: (n, 11)),
}


@pytest.mark.interpreter
@pytest.mark.parametrize("name", ENSEMBLES)
def test_an_ensemble_takes_one_launch_for_a_run(name):
    step, shape = ENSEMBLES[name]
    assert launches(step, leaf(*shape(10_007))) == "1 forward, 1 reverse per run of steps"


@ON_TRITON
@pytest.mark.long
@pytest.mark.parametrize("name", ENSEMBLES)
def test_a_large_ensemble(fused, name):
    step, shape = ENSEMBLES[name]
    x = leaf(*shape(10_007 if fused.device == "cuda" else 131), device=fused.device)
    assert_fused_matches(lambda solve: solve(step, x, steps=3), (x,), fused)


@ON_TRITON
@pytest.mark.parametrize("name", ENSEMBLES)
def test_each_program_takes_its_own_members(fused, name):
    step, shape = ENSEMBLES[name]
    members = 11 if math.prod(shape(1)) == 3 else 2
    x = leaf(*shape(members), device=fused.device)
    with planned_as("batches"):
        assert all(s.carried or s.joined[0].programs > 1 for s in schedules(step, x))
        assert_fused_matches(lambda solve: solve(step, x, steps=2), (x,), fused)


COUPLED = {
    "a roll of the members": lambda x: x.sin().roll(1, 0) * x,
    "a flip": lambda x: x.flip(0).sin() * x,
    "one member to all": lambda x: x[:1] * x.sin().roll(1, 1),
    "their mean": lambda x: x.mean(0) * x,
    "a transpose": lambda x: x.T * x,
    "a reshape across them": lambda x: x.sin().view(-1, 2, 96).transpose(0, 1).reshape(96, 96) * x,
    "another axis as long": lambda x: x.sin().view(2, 96, -1).flip(0).view(96, 96).roll(1, 1) * x,
    "listed members": lambda x: x[torch.arange(96).roll(5)].roll(1, 1) * x,
}


@pytest.mark.parametrize("name", COUPLED)
def test_members_that_meet_are_not_given_to_programs(name):
    def step(x):
        return COUPLED[name](x).roll(1, 1)

    for schedule in schedules(step, leaf(96, 96)):
        assert not schedule.carried
        assert all(joined.programs == 1 for joined in schedule.joined)


def forced(state, k):
    x, t, n = state
    return x + k * (t + 0.1 * n).sin() * x.cos(), t + 0.25, n + 1


def forced_rings(state, k):
    x, t, before = state
    return x + 0.01 * k * ring(x) * (t - 2 * before), t + 0.25 * t * t, t


@ON_TRITON
@pytest.mark.parametrize("tape", [Tape(), Tape(slots=2)], ids=["full", "checkpoints"])
@pytest.mark.parametrize("step", [forced, forced_rings])
def test_counters_run_ahead_of_the_fields(fused, step, tape, monkeypatch):
    monkeypatch.setattr(routine, "MOST_STEPS", 3)
    x, k = (leaf(2, 67, device=fused.device) for _ in range(2))
    t = x.new_tensor(0.3)
    state = (x, t, t.long() if step is forced else 2 * t)
    with planned_as("batches"):
        forward, reverse = schedules(step, state, k)
        assert len(forward.counters) == 2
        assert reverse.has_time_loop
        assert_fused_matches(lambda solve: solve(step, state, k, steps=4), (x, k), fused, tape=tape)


def test_a_leaf_that_depends_on_a_field_is_no_counter():
    forward, _ = schedules(lambda s: (s[0] * s[1], s[1] + s[0][3]), (leaf(50_021), leaf()))
    assert not forward.has_time_loop


def adaptive(state):
    u, time = state
    dt = 0.1 / (1 + u.abs().max())
    flux = (u * u.roll(1, 0)).tanh()
    return u + dt * (flux.roll(-1, 0) - flux + u.roll(1, 1) - u.mean()), time + dt


@pytest.mark.interpreter
def test_a_small_grid_is_one_launch_each_way():
    u = leaf(23, 29)
    with watch() as seen:
        revstep.loop(adaptive, (u, leaf()), steps=3, backend="triton")[0].sum().backward()
    assert len(seen) == 2


@pytest.mark.interpreter
@pytest.mark.parametrize(("size", "count"), [(256, 2), (1024, 3), (4096, 4)])
def test_a_mean_adds_few_launches(size, count):
    u = torch.empty(size, size)
    assert launches(lambda u: u - u.square().mean(), u).startswith(f"{count} forward")


@ON_TRITON
@pytest.mark.parametrize("plan", ["tiny", "small", "large"])
def test_sums_and_maxima(fused, plan):
    state = leaf(13, 23, device=fused.device), leaf(device=fused.device)
    with planned_as(plan):
        assert_fused_matches(lambda solve: solve(adaptive, state, steps=2), state, fused)


def totals(u, _):
    negative = -1 - u * u
    return u, (negative.sum(), negative.max(), negative.sum(0), negative.amax(-1))


@ON_TRITON
@pytest.mark.parametrize("shape", [(5, 3), (37, 7)], ids=str)
def test_a_sum_has_the_same_bits_in_every_kernel(fused, shape):
    u = leaf(*shape, dtype=torch.float32, device=fused.device).detach()
    found = []
    for plan in ("tiny", "small"):
        with planned_as(plan):
            found.append(revstep.scan(totals, u, None, steps=1, backend="triton")[1])
    torch.testing.assert_close(*found, rtol=0, atol=0)
    torch.testing.assert_close([y[0] for y in found[0]], list(totals(u, None)[1]))


@ON_TRITON
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_total_keeps_what_is_not_finite(fused, bad):
    u = leaf(37, 7, device=fused.device).detach()
    u[36, 5] = bad
    _, ys = revstep.scan(totals, u, None, steps=1, backend="triton")
    torch.testing.assert_close([y[0] for y in ys], list(totals(u, None)[1]), equal_nan=True)


@ON_TRITON
@pytest.mark.long
@pytest.mark.parametrize("shape", [(2, 64, 66), (65_539,)], ids=str)
def test_totals_of_large_fields(fused, shape):
    axes = (-2, -1)[-len(shape) :]
    u = leaf(*shape, device=fused.device)
    step = lambda u: u / u.abs().amax(axes, True) + u.sin().mean(axes, True)  # noqa: E731
    assert_fused_matches(lambda solve: solve(step, u, steps=1), (u,), fused)


def sweeps(u, count):
    for _ in range(count):
        u = (u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1)).tanh()
    return u


def test_stages_are_inlined_only_where_a_launch_takes_longer():
    small, large = (schedules(sweeps, torch.empty(n, n).double(), 3)[0] for n in (128, 2048))
    assert len(small.phases) == 1
    assert len(large.phases) == 3


def layered(u, x, k):
    for _ in range(3):
        u = u + k * (u * x).sin().flatten().roll(1).view(u.shape)
    return u, u[1]


@ON_TRITON
@pytest.mark.parametrize(("every", "slots"), [(1, None), (2, None), (1, 2)])
def test_reverse_steps_overlap(fused, every, slots):
    u, xs, k = inputs = [leaf(*s, device=fused.device) for s in ((11, 5), (3, 5), ())]
    with planned_as("small"):
        assert schedules(lambda u: layered(u, xs[0], k)[0], u)[1].early_phases
        run = lambda solve: solve(layered, u, xs, 0.1 * k, every=every)  # noqa: E731
        assert_fused_matches(run, inputs, fused, scan, tape=Tape(slots=slots))


def walls(u):
    new = F.pad(u[..., 2:].sin(), (0, 2)) + u.roll(-1, 0) * u.roll(3, -1)
    new[0] = 2 * u[1]
    return new


@ON_TRITON
@pytest.mark.parametrize("shape", [(64, 32), (24, 83), (2053,)], ids=str)
def test_interior_tiles_have_no_masks(fused, shape):
    u = leaf(*shape, device=fused.device)
    with planned_as("large"):
        source = revstep.explain(walls, u, steps=1, backend="triton").source
        interior = [line for line in source.splitlines() if "_in = " in line]
        assert any("tl.load" in line for line in interior)
        if len(shape) == 1:
            assert not any(" < " in line or " >= " in line for line in interior)
        assert_fused_matches(lambda solve: solve(walls, u, steps=1), (u,), fused)


@ON_TRITON
@pytest.mark.long
@pytest.mark.parametrize("plan", ["batches", "small", "large"])
@pytest.mark.parametrize("name", MOVES)
def test_each_move(fused, name, plan):
    u, p = leaf(2, 5, 7, device=fused.device), leaf(5, 7, device=fused.device)
    MOVES[name](u, p)  # the mesh builds its patterns at its first call
    with planned_as(plan):
        assert_fused_matches(lambda solve: solve(MOVES[name], u, p, steps=2), (u, p), fused)


@ON_TRITON
@pytest.mark.parametrize("plan", ["batches", "small", "large"])
@quick_and_long(1, 120, parts=4)
def test_random_steps(fused, plan, seed, examples):
    def check(program):
        step, state, xs, args, wanted = program.build(steps=3, device=fused.device)
        assert_fused_matches(lambda solve: solve(step, state, xs, *args), wanted, fused, scan)

    with planned_as(plan):
        for_examples(programs(lengths=(1, 2, 3, 5), most_lines=8), seed, examples, check)


def run_each_kind():
    t, u = torch.tensor(0.0), torch.empty(1000, 40, requires_grad=True)
    revstep.loop(forced_rings, (u, t, t), 0.5, steps=9, backend="triton")[0].sum().backward()
    for size in (16, 256):
        revstep.loop(adaptive, (torch.empty(size, size), t), steps=9, backend="triton")


@pytest.mark.compiles
@pytest.mark.parametrize("gpu", slow_are_long(TARGETS, set(TARGETS) - {"sm_90"}))
def test_each_kind_of_kernel_compiles(gpu):
    binaries = compile_launches(run_each_kind, targets=[gpu])
    assert sorted(binary.launches for binary in binaries) == [1, 1, 1, 1, 9, 9]
    # A load through the read-only cache would miss what the program itself has stored.
    assert not any("ld.global.nc" in binary.assembly for binary in binaries)


def run_many_stages():
    x = torch.empty(1000, 100, dtype=torch.float64, requires_grad=True)
    revstep.loop(lambda x: x + x * x.cumsum(1), x, steps=9, backend="triton").sum().backward()


@pytest.mark.long
@pytest.mark.compiles
def test_a_time_loop_over_many_stages_does_not_spill():
    assert {binary.launches for binary in compile_launches(run_many_stages)} == {1}


@ON_TRITON
def test_a_search_for_tiles_changes_no_result(fused, monkeypatch):
    from revstep.kernels.triton import tuning

    times = iter(range(0, -1000, -1))  # so that it takes the last candidate
    monkeypatch.setenv("REVSTEP_TUNE", "1")
    monkeypatch.setattr(tuning, "_STEPS", 1)
    monkeypatch.setattr(tuning, "_ROUNDS", 1)
    seconds = tuning.seconds
    monkeypatch.setattr(tuning, "seconds", lambda *args: 0 * seconds(*args) + next(times))
    u, field, k = (leaf(*shape, device=fused.device) for shape in ((8, 64), (8, 64), ()))
    step = lambda u: u + k * field * u.roll((1, 1), (0, 1))  # noqa: E731
    with planned_as("large"):
        assert_fused_matches(lambda solve: solve(step, u, steps=2), (u, field, k), fused)
        searched = -next(times)
        assert searched >= 8
        last = revstep.loop(step, u, steps=3, backend="triton")
    torch.testing.assert_close(last, plain_loop(step, u, steps=3))
    assert -next(times) == searched + 1  # a routine is searched once
