"""How many Triton kernels a step launches, and how many instructions they spend on a cell."""

import pytest
import torch

import revstep
import waves
from revstep.check import workload
from revstep.compiler.codegen import tiling
from revstep.compiler.passes import expand, launch_costs
from revstep.core import cache
from tests.compiler.moves import MOVES
from tests.compiler.support import assert_fused_matches
from tests.harness.launch_plans import planned_as
from tests.loop.support import leaf, scan

pytest.importorskip("triton")

from tests.harness.compiled import compile_launches

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in")


@pytest.fixture
def triton(fused):
    if fused.backend != "triton":
        pytest.skip("C has no launches")
    return fused


@pytest.fixture
def untraced():
    """For tests that change the compiler's constants, which its cache does not know of."""
    cache.clear()
    yield
    cache.clear()


def wave(state, pulse, scale, sources, receivers):
    u, before = state
    push = waves.laplacian(u, 1).index_put(sources, -pulse, accumulate=True)
    return (2 * u - before + scale * push, u), u[(slice(None), *receivers)]


def test_sources_and_receivers_ride_in_the_stencils_kernel(triton):
    u, scale, pulses = (leaf(*s, device=triton.device) for s in ((2, 7, 11), (7, 11), (4,)))
    cells = torch.tensor([[0, 1, 1], [2, 5, 5], [3, 9, 9]], device=triton.device)
    args = (0.1 * scale, tuple(cells), tuple(cells[1:]))
    run = lambda solve: solve(wave, (u, u), pulses, 0.1 * scale, *args[1:])  # noqa: E731
    with planned_as("small"):
        report = revstep.explain(wave, (u, u), *args, xs=pulses.detach(), backend="triton")
        assert report.kernels == "1 forward, 1 reverse per step"
        assert_fused_matches(run, (u, scale, pulses), triton, scan)


@pytest.mark.usefixtures("untraced")
@pytest.mark.parametrize("name", ["sources", "hard_sources"])
def test_points_on_a_large_grid_have_a_stage_of_their_own(triton, name, monkeypatch):
    monkeypatch.setattr(expand, "_MOST_INLINE_CELLS", 0)
    u, p = leaf(2, 5, 7, device=triton.device), leaf(5, 7, device=triton.device)
    assert "trips" not in revstep.explain(MOVES[name], u, p, steps=2, backend="triton").source
    assert_fused_matches(lambda solve: solve(MOVES[name], u, p, steps=2), (u, p), triton)


@pytest.mark.parametrize(("points", "inline"), [(3 * 32, True), (3 * 32 + 1, False)])
def test_many_points_to_a_cell_have_a_stage_of_their_own(triton, points, inline):
    u, amounts = leaf(3, device=triton.device), leaf(points, device=triton.device)
    cells = torch.arange(points, device=triton.device) % 3

    def step(u):
        return u.index_put((cells,), amounts, accumulate=True).sin()

    source = revstep.explain(step, u, steps=2, backend="triton").source
    assert ("trips" in source) == inline
    assert_fused_matches(lambda solve: solve(step, u, steps=2), (u, amounts), triton)


@pytest.mark.usefixtures("untraced")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(31, 64), (4, 8, 64), (23, 31), (1031,)], ids=str)
def test_the_tiles_of_large_grids(triton, shape, dtype, monkeypatch):
    monkeypatch.setattr(tiling, "_LARGE_CELLS", 512)
    monkeypatch.setattr(launch_costs, "MOST_JOINED_VALUES", 0)
    u, field, k = (leaf(*s, dtype=dtype, device=triton.device) for s in (shape, shape, ()))

    def step(u):
        new = 0.5 * u + 0.1 * k * field * (u.roll(1, 0) - u.roll(-2, -1))
        new[..., 1:-1] += 0.1 * u[..., 2:] * k
        return new

    assert_fused_matches(lambda solve: solve(step, u, steps=2), (u, field, k), triton)


def neurons(state, drive, rate, leak):
    v, w = state
    new = v + 0.1 * (v - v**3 / 3 - w + drive * rate.tanh())
    return (new, leak * w + 0.1 * v), torch.where(new > 0.2, new, 0.5 * w)


@pytest.mark.parametrize(("every", "slots"), [(1, None), (3, None), (2, 2)])
def test_a_recurrence_runs_inside_its_kernel(triton, every, slots):
    shapes = ((3, 47), (3, 47), (7, 3, 47), (47,), ())
    v, w, drive, rate, leak = inputs = [leaf(*shape, device=triton.device) for shape in shapes]
    report = revstep.explain(neurons, (v, w), rate, leak, xs=drive, backend="triton")
    assert report.source.count("(first, steps, width)") == 2
    run = lambda solve: solve(neurons, (v, w), drive, rate, leak, every=every)  # noqa: E731
    assert_fused_matches(run, inputs, triton, scan, tape=revstep.Tape(slots=slots))


@pytest.mark.parametrize(("steps", "every", "active"), [(15, 8, True), (12, 4, False)])
def test_a_recurrence_is_recomputed_past_steps_that_need_no_reverse(triton, steps, every, active):
    u, xs, k = (leaf(*shape, device=triton.device) for shape in ((5,), (steps, 5), (5,)))
    start = u if active else u.detach()
    step = lambda u, x: ((u + x).sin(), u * k)  # noqa: E731
    run = lambda solve: solve(step, start, xs.detach(), every=every)[1]  # noqa: E731
    assert_fused_matches(run, (k, u), triton, scan, tape=revstep.Tape(slots=2))


RECURRENCES = {
    "swap": lambda s: (s[1], s[0] * 0.9),
    "stacked": lambda s: (torch.stack([s[0][1].sin(), s[0][0] * s[0][1]]), s[1]),
    "unread leaf": lambda s: (s[0].cos(), 2 * s[0]),
    "transposed": lambda s: (s[0], s[1].T.sin().T * s[0]),
    "neighbours": lambda s: (s[0] * s[1].roll(1, 1), s[1].sin()),
    "one row to all": lambda s: (s[0] * s[1][:1], s[1].sin()),
}


@pytest.mark.parametrize("name", RECURRENCES)
def test_steps_that_are_or_nearly_are_recurrences(triton, name):
    state = tuple(leaf(2, 67, device=triton.device) for _ in range(2))
    assert_fused_matches(lambda solve: solve(RECURRENCES[name], state, steps=4), state, triton)


def run_neurons():
    inputs = [leaf(*shape) for shape in ((999,), (999,), (1000, 999), (999,), ())]
    _, ys = revstep.scan(neurons, tuple(inputs[:2]), *inputs[2:], backend="triton")
    ys.sum().backward()


@pytest.mark.compiles
def test_a_thousand_steps_of_a_recurrence_are_one_launch_each_way():
    assert {binary.launches for binary in compile_launches(run_neurons)} == {1}


def run_waves(shape, points):
    u, scale = (torch.empty(shape, requires_grad=True) for _ in range(2))
    cells = tuple(torch.ones(len(shape), 2, dtype=torch.int64))

    def step(state, pulse):
        if points:
            return wave(state, pulse, scale, cells, cells[1:])
        return (2 * state[0] - state[1] + scale * waves.laplacian(state[0], 1, 3), state[0]), None

    (last, _), ys = revstep.scan(step, (u, u), torch.ones(1), backend="triton")
    (ys if points else last).sum().backward()


@pytest.mark.compiles
def test_a_wave_with_points_compiles_for_every_target():
    binaries = compile_launches(run_waves, (2, 300, 300), True)
    assert [binary.launches for binary in binaries] == [1] * 8


@pytest.mark.compiles
def test_instructions_for_each_cell_of_a_wave():
    forward, reverse = compile_launches(run_waves, (128, 128, 128), False, targets=["sm_90"])
    cells_per_thread = 4
    assert max(forward.path_lengths()) <= 75 * cells_per_thread
    assert max(reverse.path_lengths()) <= 165 * cells_per_thread
    assert min(forward.loads[128], reverse.loads[128]) > 0


def run_advection(generated):
    def solve(*args):
        if generated:
            return revstep.loop(workload.plain_step, *args[:4], steps=1, backend="triton")
        return revstep.advection_diffusion(*args, backend="triton")

    workload.value_and_gradient(solve, *workload.inputs(1024, torch.float32, "cpu"), 1)


@pytest.mark.compiles
def test_generated_advection_is_as_short_as_the_hand_written():
    generated, by_hand = (
        sum(max(b.path_lengths()) for b in compile_launches(run_advection, flag, targets=["sm_90"]))
        for flag in (True, False)
    )
    assert generated <= 1.15 * by_hand


def run_functions():
    u = torch.ones(5)
    revstep.loop(lambda u: u.sqrt() + u.log() + u.tanh() + u**-0.5, u, steps=1, backend="triton")


@pytest.mark.compiles
def test_float32_roots_are_not_approximate():
    (binary,) = compile_launches(run_functions, targets=["sm_90"])
    assert "sqrt.rn.f32" in binary.assembly
    assert "sqrt.approx" not in binary.assembly
