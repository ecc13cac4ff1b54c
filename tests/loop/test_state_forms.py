"""A state may be updated in place, and may be held in dataclasses and tuple subclasses."""

import dataclasses
import functools
import warnings

import pytest
import torch
from torch.utils import _pytree as pytree

import revstep
from revstep.core.overlap import overlap
from tests.loop.support import TAPES, assert_drop_in, leaf, loop, plain_loop, plain_scan, scan

pytestmark = pytest.mark.filterwarnings("ignore:revstep. (running in plain|part of this step)")

EXECUTORS = {
    "compiled": lambda e: e,
    "partial": lambda e: e.sort().values,
    "eager": lambda e: e * float(e.isfinite().all()),
}


def yee(state, pulse, k, through=EXECUTORS["compiled"]):
    e, h = state
    e[1:] += k * (h[1:] - h[:-1]).tanh()
    e.view(-1)[2] += pulse
    h -= 0.5 * (through(e.roll(-1) - e)).sin()
    return (e, h), e[1:4]


def plain_on_copies(step, state, xs, *args, **options):
    """The plain loop, where each y is copied as it is returned."""

    def copying(*inputs):
        state, y = step(*inputs)
        return state, y.clone()

    return plain_scan(copying, pytree.tree_map(torch.clone, state), xs, *args, **options)


def outputs_and_gradients(solve, step, state, xs, k, **options):
    outputs = pytree.tree_leaves(solve(step, state, xs, k, **options))
    noise = torch.Generator().manual_seed(0)
    seeds = [torch.randn(t.shape, dtype=t.dtype, generator=noise) for t in outputs]
    return outputs, torch.autograd.grad(outputs, (*state, xs, k), seeds)


@TAPES
@pytest.mark.parametrize("executor", [*EXECUTORS, "torch"])
def test_a_state_that_is_written_in_place(executor, tape):
    step = functools.partial(yee, through=EXECUTORS.get(executor, EXECUTORS["compiled"]))
    state, xs, k = (leaf(7), leaf(7)), leaf(5), leaf()
    before = [t.detach().clone() for t in state]
    backend = "torch" if executor == "torch" else "auto"
    report = revstep.explain(step, state, k, xs=xs, backend=backend)
    assert (report.backend == "c") == (executor in ("compiled", "partial"))
    assert (report.unfused is None) == (executor == "compiled")
    expected = outputs_and_gradients(plain_on_copies, step, state, xs, k)
    solve = functools.partial(revstep.scan, backend=backend, tape=tape)
    for _ in range(2):
        torch.testing.assert_close(outputs_and_gradients(solve, step, state, xs, k), expected)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(pytree.tree_leaves(solve(step, state, xs, k)), expected[0])
    assert all(map(torch.equal, state, before))


@pytest.mark.parametrize("backend", [pytest.param("c", marks=pytest.mark.long), "torch"])
@pytest.mark.parametrize("transform", ["grad", "jvp", "vmap of grad", "hessian"])
def test_writes_in_place_under_a_transform(transform, backend):
    e, h, xs, k = (leaf(*shape).detach() for shape in ([7], [7], [4], []))
    before = e.clone(), h.clone()

    def run(solve):
        def loss(e):
            state, ys = solve(yee, (e, h + 0 * e), xs, k)
            return state[1].square().sum() + ys.sum()

        return {
            "grad": lambda: torch.func.grad(loss)(e),
            "jvp": lambda: torch.func.jvp(loss, (e,), (h,)),
            "vmap of grad": lambda: torch.vmap(torch.func.grad(loss))(torch.stack([e, h])),
            "hessian": lambda: torch.func.hessian(loss)(e),
        }[transform]()

    ours = run(functools.partial(revstep.scan, backend=backend))
    torch.testing.assert_close(ours, run(plain_on_copies))
    assert all(map(torch.equal, (e, h), before))


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_leaves_may_be_separate_views_of_one_tensor(backend):
    both, xs, k = leaf(7, 2), leaf(5), leaf()
    ours, plain = (
        outputs_and_gradients(solve, yee, both.unbind(1), xs, k)
        for solve in (functools.partial(revstep.scan, backend=backend), plain_on_copies)
    )
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_writing_a_leaf_that_shares_cells_is_an_error(backend, mode):
    both, xs, k = leaf(9), leaf(5), leaf()
    for state in ((both[:7],) * 2, (both[:7], both[2:])):
        with mode(), pytest.raises(RuntimeError, match=r"state\[0\] in place, and state\[1\] sh"):
            revstep.scan(yee, state, xs, k, backend=backend)


@pytest.mark.parametrize("shared", ["another leaf", "a captured tensor"])
def test_a_returned_leaf_that_shares_cells_is_never_taken_for_a_copy(shared):
    def run(solve, u):
        outside = torch.ones(3, dtype=u.dtype)

        def step(state):
            u, v = state
            u += v
            return (u, u) if shared == "another leaf" else (outside, u + outside)

        return solve(step, (u.clone(), u.cos()), steps=4)

    u = leaf(3)
    with torch.no_grad():
        torch.testing.assert_close(run(revstep.loop, u), run(plain_loop, u))
    with pytest.raises(RuntimeError, match="in place"):
        run(revstep.loop, u)
    with pytest.raises(RuntimeError, match="shares its memory"):
        torch.func.grad(lambda u: run(revstep.loop, u)[0].sum())(u)


@TAPES
def test_writes_at_some_steps_and_before_the_tape_starts(tape):
    u, k = leaf(5).detach(), leaf()

    def step(state):
        u, n = state
        if n != 4:
            u += 1
        n += 1
        return (u.roll(1) + k if n > 2 else u), n

    def run(solve):
        return solve(step, (u.clone(), torch.tensor(0)), steps=8)

    assert_drop_in(run, (k,), tape=tape)


def test_overlap_is_exact():
    both = torch.zeros(5, 4)
    assert not overlap(both[:, 0], both[:, 1])
    assert not overlap(both[:2], both[2:])
    assert not overlap(both, both.clone())
    assert overlap(both[:, 1], both[3])
    assert overlap(both[1], both.view(torch.uint8)[1, 3])


@dataclasses.dataclass(frozen=True, slots=True)
class Wave:
    u: torch.Tensor
    others: dict
    dt: float = 0.1

    def force(self):
        return self.u.roll(1) - self.u


@dataclasses.dataclass
class Mutable:
    u: torch.Tensor
    t: float = 0.0

    def __post_init__(self):
        self.doubled = 2 * self.u


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


def wave_step(state, x, parameters):
    wave, (w, _) = state
    v = wave.others["v"] + wave.dt * parameters.u * wave.force() + x[0] * x[1]
    new = dataclasses.replace(wave, u=wave.u + wave.dt * v, others={"v": v})
    return [new, Pair(w.sin() + v, "name")], Pair(v.sum(), Mutable(v))


@TAPES
@pytest.mark.parametrize("backend", ["c", "torch"])
def test_records_serve_as_state_xs_y_and_args(backend, tape):
    inputs = u, v, w, a, b, k = leaf(5), leaf(5), leaf(5), leaf(4), leaf(4, 5), leaf()
    start = [Wave(u, {"v": v}), Pair(w, "name")]
    (wave, pair), ys = revstep.scan(
        wave_step, start, Pair(a, b), Mutable(k), backend=backend, tape=tape
    )
    assert (type(wave), type(pair), type(ys), type(ys[1])) == (Wave, Pair, Pair, Mutable)
    ours = (wave.u, wave.others["v"], pair[0], ys[0], ys[1].doubled)

    state, sums, doubled = start, [], []
    for x in zip(a, b, strict=True):
        state, y = wave_step(state, x, Mutable(k))
        sums.append(y[0])
        doubled.append(y[1].doubled)
    plain = (state[0].u, state[0].others["v"], state[1][0], torch.stack(sums), torch.stack(doubled))
    seeds = [torch.randn_like(t) for t in plain]
    torch.testing.assert_close(*((t, torch.autograd.grad(t, inputs, seeds)) for t in (ours, plain)))
    assert not {Wave, Mutable, Pair} & pytree.SUPPORTED_NODES.keys()


def test_a_record_that_the_step_changes_is_its_own():
    def step(state):
        state.u = state.u.sin()
        state.doubled += state.u
        return state

    u = leaf(3)
    start = Mutable(u)
    slope = torch.func.grad(lambda u: loop(step, Mutable(u), steps=2).doubled.sum())(u)
    last = loop(step, start, steps=2)
    torch.testing.assert_close(last.doubled, 2 * u + u.sin() + u.sin().sin())
    torch.testing.assert_close(slope, torch.autograd.grad(last.doubled.sum(), u)[0])
    assert start.u is u
    assert torch.equal(start.doubled, 2 * u)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s: Mutable(s.u, s.t + 0.5), r"Mutable\.t was 0\.0 and is 0\.5"),
        (lambda s: Wave(s.u, {}), "a Wave took the place of a Mutable"),
        (lambda s: Mutable(s.u[1:]), r"state\.u changed at step 0"),
    ],
)
def test_a_changed_record_is_named(step, message):
    with pytest.raises(ValueError, match=message):
        revstep.loop(step, Mutable(leaf(3)), steps=3)


def test_python_state_behind_a_record_is_not_frozen():
    @dataclasses.dataclass
    class Counting:
        u: torch.Tensor
        calls: list

        def advanced(self):
            self.calls.append(0)
            return Counting(self.u * len(self.calls), self.calls)

    with warnings.catch_warnings(action="ignore"):
        last = revstep.loop(lambda s: s.advanced(), Counting(torch.ones(3), []), steps=4)
    assert last.u.tolist() == [24] * 3
    assert scan(lambda u, _: (u, Pair(u, 1)), last.u, None, steps=2)[1][0].shape == (2, 3)
