"""Sharded loops give the plain loop's values and gradients."""

from unittest import mock

import pytest
import torch
from hypothesis import strategies as st
from torch import distributed
from torch.distributed.tensor import DTensor, Shard

import revstep
from revstep.compiler.executor.forward_stepper import ForwardStepper
from revstep.compiler.executor.reverse_stepper import ReverseStepper
from revstep.core.errors import BackendUnavailableError
from revstep.distributed.mesh import Communicator
from tests.compiler.strategies import for_examples, programs
from tests.distributed import problems
from tests.distributed.problems import check
from tests.distributed.ranks import MESHES, Ranks
from tests.loop.support import plain_scan, plain_while

TAPES = (None, revstep.Tape(slots=2))


def cases(*quick):
    """Every problem on every mesh. Only these pairs are quick."""
    names = ("wave", "water", "adaptive", "walls", "thin", "ensemble", "mixed", "air")
    return [
        pytest.param(name, mesh, marks=() if (name, mesh) in quick else pytest.mark.long)
        for name in names
        for mesh in ("2", "3", "4", "2x2")
    ]


@pytest.mark.parametrize("period", [pytest.param(1, marks=pytest.mark.long), 3])
@pytest.mark.parametrize(("name", "mesh"), cases(("wave", "2x2"), ("adaptive", "2")))
def test_a_sharded_scan_matches_the_plain_loop(ranks, name, mesh, period):
    ranks.run(mesh, check, getattr(problems, name), period=period, tapes=TAPES)


@pytest.mark.omit(when=lambda name: name in ("adaptive", "air"), because="uncut, or slow to build")
@pytest.mark.parametrize(("name", "mesh"), cases(("wave", "2")))
def test_with_exchanges_that_overlap(ranks, name, mesh):
    ranks.run(mesh, check, getattr(problems, name), period=2, overlap=True, tapes=TAPES)


def events(mesh):
    """When messages are sent and awaited, and the rows of the blocks that take steps between."""
    seen = []
    start_swap = Communicator.start_swap

    def swapping(*args):
        seen.append("send")
        wait = start_swap(*args)
        return lambda: seen.append("wait") or wait()

    def noted(method):
        return lambda self, leaves, *rest: (
            seen.append(len(leaves[0])) or method(self, leaves, *rest)
        )

    u = problems.field(80, 3).on(mesh)
    with (
        problems.with_period(2, overlap=True),
        mock.patch.object(Communicator, "start_swap", swapping),
        mock.patch.object(ForwardStepper, "advance", noted(ForwardStepper.advance)),
        mock.patch.object(ReverseStepper, "reverse", noted(ReverseStepper.reverse)),
    ):
        last = revstep.loop(lambda u: (u.roll(1, 0) * u.roll(-1, 0)).sin(), u, steps=4)
        last.sum().full_tensor().backward()
    return [seen[i + 1 : seen.index("wait", i)] for i, event in enumerate(seen) if event == "send"]


def test_the_middle_of_a_shard_is_computed_while_messages_travel(ranks):
    """Once forward and twice in reverse. The middle holds all 40 rows, and each rim only 6."""
    for during_exchanges in ranks.run("2", events):
        assert [rows for rows in during_exchanges if rows] == [[40]] * 3


@pytest.mark.parametrize("options", [{"every": 3}, {"at": [5, 2, 5]}], ids=["every", "at"])
def test_only_some_ys_are_kept(ranks, options):
    ranks.run("3", check, problems.thin, **options)


@pytest.mark.long
def test_leaves_that_are_replaced_by_other_tensors(ranks):
    ranks.run("2", check, problems.replaced)


def scaled_by_a_plain_result(mesh):
    def step(state, _):
        u, time = state
        return (u.sin(), time + u.mean()), None

    given, found = problems.field(7, 5), []
    for scan, u in ((revstep.scan, given.on(mesh)), (plain_scan, given.whole("cpu"))):
        (last, time), _ = scan(step, (u, torch.zeros(())), None, steps=2)
        (gradient,) = torch.autograd.grad(problems.whole((last * time).sum()), u)
        found.append(problems.whole(gradient))
    torch.testing.assert_close(*found)


@pytest.mark.long
def test_a_loss_that_mixes_a_plain_scalar_with_a_sharded_field(ranks):
    ranks.run("2", scaled_by_a_plain_result)


def test_a_gather_along_an_axis_that_is_not_sharded(ranks):
    ranks.run("2", check, problems.on_a_mesh)


def reversed_scan(mesh):
    u, xs = problems.field(5, 3), problems.field(4, 5, 3, axes=(1,))
    step = lambda u, x: (u.roll(1, 0) * x, u)  # noqa: E731
    last, ys = revstep.scan(step, u.on(mesh), xs.on(mesh), reverse=True)
    expected, stack = plain_scan(step, u.values, xs.values.flip(0))
    torch.testing.assert_close((last.full_tensor(), ys.full_tensor()), (expected, stack.flip(0)))
    return ys.placements


def test_a_reversed_scan(ranks):
    assert ranks.run("2", reversed_scan) == [(Shard(1),)] * 2


def gathered(mesh):
    weights, u = problems.field(6, axes=(0,)), torch.rand(6)
    sharded = weights.on(mesh)
    last = revstep.loop(lambda u, w: u * w.full_tensor(), u, sharded, steps=3, backend="torch")
    (gradient,) = torch.autograd.grad(last.sum(), sharded)
    torch.testing.assert_close(gradient.full_tensor(), 3 * u * weights.values**2)


def test_a_plain_state_with_a_sharded_argument_runs_in_pytorch(ranks):
    ranks.run("2", gathered)


class Model(torch.nn.Module):
    def __init__(self, gain, scale):
        super().__init__()
        self.gain, self.scale = torch.nn.Parameter(gain), torch.nn.Parameter(scale)

    def forward(self, state):
        u, time = state
        dt = 0.3 / (1 + u.abs().max())
        return u + dt * self.scale.exp() * (self.gain.roll(1, 0) * u.roll(-1, 0) - u), time + dt


def until(mesh, end):
    """The step captures a sharded parameter and a plain one."""
    given = problems.field(11, 5), problems.field(11, 5), problems.Given(torch.tensor(0.1))
    found = []
    for while_loop, make in ((revstep.while_loop, "on"), (plain_while, "whole")):
        u, *params = (getattr(g, make)(mesh if make == "on" else "cpu") for g in given)
        model = Model(*params)
        last, time = while_loop(lambda state: state[1] < end, model, (u, torch.zeros(())))
        loss = problems.whole(last).sin().sum() + time
        gradients = torch.autograd.grad(loss, [u, *model.parameters()][: 3 if end else 1])
        found.append([problems.whole(tensor) for tensor in (last, time, *gradients)])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("end", [0.0, 0.5])
def test_while_loop(ranks, end):
    ranks.run("3", until, end)


def with_other_tapes(mesh, folder):
    """Rank 0 has room for every step, rank 1 for a few, and rank 2 offloads."""
    tapes = [revstep.Tape(), revstep.Tape(memory=600), revstep.Tape(offload=folder, slots=4)]
    check(mesh, problems.smoothing, period=2, tapes=(None, tapes[distributed.get_rank()]))


def test_ranks_with_different_tapes_follow_one_schedule(ranks, tmp_path):
    ranks.run("3", with_other_tapes, tmp_path)


def counted(mesh, build, period):
    problem = build()
    tensors = problems.made(problem, lambda given: given.on(mesh))
    counting = mock.patch.object(
        distributed, "batch_isend_irecv", wraps=distributed.batch_isend_irecv
    )
    with counting as swaps, problems.with_period(period):
        problems.results(revstep.scan, problem, tensors)
    return swaps.call_count


@pytest.mark.parametrize(
    ("name", "period", "swaps"), [("smoothing", 2, 2 * 6), ("ensemble", None, 0)]
)
def test_how_often_ranks_exchange(ranks, name, period, swaps):
    assert ranks.run("3", counted, getattr(problems, name), period) == [swaps] * 3


def largest_tensor(mesh, rows):
    """The most bytes in any real tensor that a call makes, as a share of a field's."""
    local = torch.rand(rows // mesh.size(), 64)
    u, speed = (DTensor.from_local(local, mesh, [Shard(0)]).requires_grad_() for _ in range(2))

    def step(u, _):
        pushed = (speed**2 * u.roll(1, 0)).index_put((torch.tensor([3]),) * 2, u.mean())
        return torch.zeros_like(u) + pushed, u[[1, rows - 1], [2, 3]]

    with torch.profiler.profile(profile_memory=True) as profile:
        last, ys = revstep.scan(step, u, None, steps=1)
        (last.sum().full_tensor() + ys.sum()).backward()
    return max(event.self_cpu_memory_usage for event in profile.events()) / (rows * 64 * 8)


def test_no_rank_holds_a_whole_field(ranks):
    """The largest is a workspace, for two values over a shard. A second call only verifies."""
    for _ in range(2):
        assert all(0.25 <= share < 0.6 for share in ranks.run("4", largest_tensor, 400))


def random_step(mesh, program, axes, period):
    def build():
        step, state, xs, (p, dt), _ = program.build(steps=4)
        state = tuple(problems.Given(leaf.detach(), *axes) for leaf in state)
        given = (problems.Given(t.detach(), grad=t.requires_grad) for t in (p, xs))
        return problems.Problem(step, state, (next(given), dt), next(given), steps=4)

    try:
        check(mesh, build, period=period, overlap=period == 2, tapes=TAPES)
    except BackendUnavailableError:
        return False
    return True


@pytest.mark.long
@pytest.mark.parametrize("mesh", MESHES)
def test_random_steps(ranks, mesh):
    checked = []

    def check_program(case):
        program, first, period = case
        rank = len(program.grid)
        axes = [(first + d) % rank for d in range(min(rank, 2))]
        checked.append(all(ranks.run(mesh, random_step, program, axes, period)))

    cases = st.tuples(programs((2, 5, 13, 37), 6), st.integers(0, 2), st.integers(1, 3))
    for_examples(cases, len(mesh) + int(mesh[0]), 12, check_program)
    assert sum(checked) > 3


@pytest.mark.interpreter
@pytest.mark.parametrize("overlap", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", ["thin", pytest.param("wave", marks=pytest.mark.long)])
def test_in_tritons_interpreter(ranks, name, overlap):
    options = {"period": 2, "overlap": overlap, "tapes": TAPES, "backend": "triton"}
    ranks.run("2", check, getattr(problems, name), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["wave", "adaptive"])
def test_on_two_gpus(name):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    ranks = Ranks(2, device="cuda")
    try:
        for overlap in (False, True):
            options = {"period": 2, "overlap": overlap, "tapes": TAPES, "backend": "triton"}
            ranks.run("2", check, getattr(problems, name), **options)
    finally:
        ranks.close()
