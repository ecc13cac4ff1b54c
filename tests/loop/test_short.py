"""A short loop that comes again is replayed, and a known step only compared with its log."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import revstep
from revstep.compiler import pipeline
from revstep.compiler.frontend import recording
from revstep.compiler.passes.saved import NotSavedError
from revstep.kernels.c import tiered
from revstep.runtime import replay
from tests.loop.support import leaf, plain_loop, plain_scan
from tests.loop.test_compile import assert_same, check, diffuse, fused_loop, fused_scan
from tests.support import advection_arrays, check_advection
from tests.tape import test_cuts

WRAPPERS = pytest.mark.parametrize(
    "wrap", [lambda step: step, revstep.compile], ids=["", "compile"]
)


@pytest.fixture
def replays(monkeypatch):
    """A list with an item for each pass that has been replayed."""
    revstep.release_memory()
    seen, call = [], replay.Replay.__call__

    def counted(*args):
        seen.append(None)
        return call(*args)

    monkeypatch.setattr(replay.Replay, "__call__", counted)
    return seen


def warmed(step):
    for _ in range(4):
        check(step, diffuse, leaf(7), leaf(7))


@WRAPPERS
def test_replays_read_new_tensors_and_numbers(replays, wrap):
    def step(u, kappa, dt):
        return dt * diffuse(u, kappa)

    fast = wrap(step)
    for dt in (0.5, 0.5, 0.5, 0.7, 0.7, 0.9):
        check(fast, step, leaf(7), leaf(7), float(str(dt)))
    assert len(replays) == 8


@WRAPPERS
def test_inputs_and_cotangents_of_every_form(replays, wrap):
    def step(state, x, kappa, index):
        u, count = state
        u = diffuse(u, kappa) + x
        return (u, count + 1), u[index]

    fast, index = wrap(step), torch.tensor([5, 0, 5])
    count = torch.zeros((), dtype=torch.float64)
    forms = (lambda: leaf(7), lambda: leaf(14)[::2], lambda: leaf(8)[1:], lambda: leaf(1).expand(7))
    picks = (lambda state, ys: state[0].sum(), lambda state, ys: ys, lambda state, ys: (state, ys))
    for form, pick in zip(forms, picks + picks[:1], strict=True):
        for _ in range(4):
            u, xs, kappa = inputs = [form(), leaf(4, 7), form()]

            def run(scan, step, u=u, xs=xs, kappa=kappa, pick=pick):
                state, ys = scan(step, (u, count), xs, kappa, index, every=2)
                assert not state[1].requires_grad
                return pick(state, ys)

            ours = functools.partial(run, fused_scan, fast)
            assert_same(ours, functools.partial(run, plain_scan, step), inputs)
    assert len(replays) >= 8


@WRAPPERS
def test_a_chain_of_replays_keeps_every_tape(replays, wrap):
    fast, u, kappa = wrap(diffuse), leaf(7), leaf(7)
    ours = functools.partial(plain_loop, lambda u: fused_loop(fast, u, kappa, steps=3), u, steps=6)
    assert_same(ours, functools.partial(plain_loop, diffuse, u, kappa, steps=18), [u, kappa])
    with torch.no_grad():
        torch.testing.assert_close(ours(), plain_loop(diffuse, u, kappa, steps=18))
    assert len(replays) >= 10


def test_one_tensor_may_be_two_inputs_at_the_capture(replays):
    for _ in range(2):
        u = leaf(7)
        check(diffuse, diffuse, u, u)
    check(diffuse, diffuse, leaf(7), leaf(7))
    assert len(replays) == 2


def test_backward_passes_of_every_kind(replays):
    warmed(diffuse)
    u, kappa, g = leaf(7), leaf(7), leaf(7)

    def derivatives(loop):
        result = loop(diffuse, u, kappa, steps=3)
        first = torch.autograd.grad(result, kappa, g, retain_graph=True)
        (again,) = torch.autograd.grad(result, kappa, g, create_graph=True)
        checkpointed = checkpoint(loop, diffuse, u, kappa, steps=3, use_reentrant=False)
        return first, torch.autograd.grad(again, (u, g), g), torch.autograd.grad(checkpointed, u, g)

    torch.testing.assert_close(derivatives(fused_loop), derivatives(plain_loop))


def test_a_changed_parameter_is_an_error_or_does_no_harm(replays):
    warmed(diffuse)
    u, kappa = leaf(7), leaf(7)
    expected = torch.autograd.grad(plain_loop(diffuse, u, kappa, steps=3).sum(), u)
    loss = fused_loop(diffuse, u, kappa, steps=3).sum()
    kappa.data += 1
    torch.testing.assert_close(torch.autograd.grad(loss, u, retain_graph=True), expected)
    with pytest.raises(RuntimeError, match="modified since the forward pass"):
        torch.autograd.grad(loss, u, create_graph=True)
    kappa.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def check_scan(fast, step, inputs, *arguments):
    ours = functools.partial(fused_scan, fast, *arguments)
    assert_same(ours, functools.partial(plain_scan, step, *arguments), inputs)


@pytest.mark.parametrize("is_enough", [True, False])
def test_a_tape_of_a_cut_is_replayed(replays, monkeypatch, is_enough):
    def fail(adjoint, cut):
        raise NotSavedError

    if not is_enough:
        monkeypatch.setattr(pipeline, "require_saved", fail)
    fast = revstep.compile(test_cuts.step)
    for _ in range(4):
        state, xs, k = test_cuts.problem()
        check_scan(fast, test_cuts.step, [*state, xs, k], state, xs, k)
    assert len(replays) >= 4


def test_a_replay_goes_from_interpreted_stages_to_built_ones(replays, monkeypatch):
    built = []
    monkeypatch.setattr(tiered, "most_functions", lambda: 0)
    monkeypatch.setattr(tiered.Costs, "of", lambda *_: tiered.Costs(1, 12, 0))
    use_functions = tiered.TieredRoutine.use_functions

    def noting(routine, program):
        if not program.bytecode:
            built.append(len(replays))
        use_functions(routine, program)

    monkeypatch.setattr(tiered.TieredRoutine, "use_functions", noting)
    for _ in range(6):
        check(diffuse, diffuse, leaf(37), leaf(37))
    revstep.release_memory()
    assert built
    assert 0 < min(built) <= max(built) < len(replays)


def test_the_hand_written_op_is_replayed(replays):
    target = type("Target", (), {"backend": "c", "device": "cpu"})
    for seed, coupling in enumerate((0.1, 0.1, 0.1, 0.1, 0.3)):
        check_advection(advection_arrays((5, 7), seed=seed), 3, target, coupling=coupling)
    assert len(replays) == 4


@pytest.mark.parametrize(
    "function",
    [
        lambda inputs: [inputs[0] * float(inputs[0].sum())],
        lambda inputs: [inputs[0] * int(inputs[0].sum())],
        lambda inputs: [inputs[0] + torch.from_numpy(inputs[0].numpy())],
        lambda inputs, outside=torch.ones(3): [inputs[0] + outside],  # noqa: B008
    ],
)
def test_a_pass_that_reads_values_or_outside_tensors_has_no_replay(function):
    assert replay.capture(function, [torch.ones(3)], [])[1] is None


def test_a_known_step_that_strays_from_its_log_is_traced(monkeypatch):
    def step(u, kappa, index, function):
        return diffuse(function(u), kappa) * u[index] * index.sum().item()

    tracers, tracer = [], recording.Tracer
    monkeypatch.setattr(
        recording,
        "Tracer",
        lambda *args, **options: tracers.append(None) or tracer(*args, **options),
    )
    index = torch.tensor([1])
    for value, function in ((1, torch.neg), (2, torch.neg), (2, torch.abs)):
        index.data.fill_(value)
        for _ in range(3):
            tracers.clear()
            check(step, step, leaf(7), leaf(7), index, function)
        assert not tracers
