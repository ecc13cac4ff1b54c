"""Partly fused steps: their gradients, what they tape and repeat, and their transforms."""

import collections
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import revstep
from revstep.compiler.executor.partial import joint_graph, plan
from revstep.compiler.executor.partial.runners import FusedRunner
from revstep.eager.loop import EagerLoop
from tests.compiler.support import assert_fused_matches
from tests.loop.support import TAPES, assert_drop_in, leaf, plain_scan, scan
from tests.support import applying


def smooth(u):
    return (u + 0.1 * (u.roll(1, -1) - u)).sin()


def filtered(u):
    return torch.fft.irfft(torch.fft.rfft(u), u.shape[-1])


def mixed(state, x, weight):
    """One call of each kind: captured, with a residual, left to autograd, and only for y."""
    u, count = state
    u = smooth(u @ weight + x).sort().values
    u = smooth(0.5 * u.cumprod(0))
    return (u, count + 1), torch.fft.fft(u).abs().sum()


def mixed_inputs():
    return leaf(3, 5), leaf(7, 5), leaf(5, 5)


def solve_mixed(solve, u, xs, weight, **options):
    (u, _), ys = solve(mixed, (u, torch.tensor(0)), xs, weight, **options)
    return u, ys


def fused_scan(*args, **options):
    return revstep.scan(*args, backend="c", **options)


CALLS = {
    "matmul": (lambda u, w: u @ w, (7, 7)),
    "a vector times a matrix": (lambda u, w: u[0] @ w, (7, 7)),
    "linear on a transpose": (lambda u, w: F.linear(u.T[None], w, w[:, 0]), (11, 5)),
    "conv": (lambda u, w: F.conv1d(u, w, padding=1, stride=2), (11, 5, 3)),
    "solve": (lambda u, w: torch.linalg.solve(w, u), (5, 5)),
    "rfft2": (lambda u, w: torch.fft.rfft2(u * w), (5, 7)),
    "irfft2": (lambda u, w: torch.fft.irfft2(u * w * (1 + 2j)), (5, 7)),
    "topk": (lambda u, w: (u + w).topk(3).values, (7,)),
    "median": (lambda u, w: (u + w).median(0).values, (7,)),
    "an offset view": (lambda u, w: u.as_strided((2, 3), (7, 1), u.storage_offset() + 9) * w, ()),
    "an unused input": (lambda u, w: u.exp(), (2,)),
    "interpolate": (lambda u, w: F.interpolate((u * w)[None], 11, mode="linear"), ()),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_joint_graph_holds_for_other_values_in_other_memory(name):
    call, shape = CALLS[name]
    first = (leaf(5, 7).detach(), leaf(*shape).detach())
    joint = joint_graph.capture(lambda given: (call(*given),), first, [True, True])
    inputs = (leaf(3, 5, 7)[2], leaf(3, *shape)[1])
    expected = call(*inputs)
    cotangent = torch.randn(expected.shape, dtype=expected.dtype)
    with torch.no_grad():
        made = joint.forward(*inputs)
        taped = [torch.stack([value, value])[1] for value in (*inputs, *made)]
        gradients = joint.backward(cotangent, *(taped[place] for place in joint.reads))
    torch.testing.assert_close(made[0], expected)
    wanted = torch.autograd.grad(expected, inputs, cotangent, allow_unused=True)
    torch.testing.assert_close(gradients, wanted)


@pytest.mark.parametrize(
    "call",
    [
        lambda u: (u * u.sum().item(),),
        lambda u: (u[u > 0].sum(),),
        lambda u: (u.sin(), u.cos()),
        lambda u: (u * torch.rand(5),),
    ],
)
def test_what_could_differ_at_another_step_is_not_captured(call):
    assert joint_graph.capture(lambda given: call(*given), (torch.rand(5),), [True]) is None


@TAPES
@pytest.mark.parametrize("every", [1, 3])
def test_gradients(tape, every, fused):
    inputs = mixed_inputs()
    run = lambda solve: solve_mixed(solve, *inputs, every=every)  # noqa: E731
    assert_fused_matches(run, inputs, fused, scan, whole=False, tape=tape)


@pytest.mark.parametrize("output", [0, 1])
def test_a_loss_of_one_output(output):
    inputs = mixed_inputs()
    gradients = [
        torch.autograd.grad(solve_mixed(solve, *inputs)[output].square().sum(), inputs)
        for solve in (fused_scan, plain_scan)
    ]
    torch.testing.assert_close(*gradients)


def tangents(solve, *inputs):
    directions = tuple(tensor.detach().cos() for tensor in inputs)
    return torch.func.jvp(lambda *given: solve_mixed(solve, *given), inputs, directions)


def batched_gradients(solve, u, xs, weight):
    def loss(u, weight):
        return sum(output.square().sum() for output in solve_mixed(solve, u, xs, weight))

    return torch.vmap(torch.func.grad(loss, (0, 1)), (None, 0))(u, torch.stack([weight, -weight]))


def second_derivatives(solve, *inputs):
    first = torch.autograd.grad(solve_mixed(solve, *inputs)[0].sum(), inputs, create_graph=True)
    return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), inputs)


@pytest.mark.parametrize("transform", [tangents, batched_gradients, second_derivatives])
def test_transforms_keep_the_kernels(transform, monkeypatch):
    inputs = mixed_inputs()
    expected = transform(plain_scan, *inputs)
    launches = []
    forward = FusedRunner.forward
    monkeypatch.setattr(FusedRunner, "forward", lambda *args: launches.append(forward(*args)))
    monkeypatch.setattr(EagerLoop, "run", lambda *_: pytest.fail("it fell back"))
    torch.testing.assert_close(transform(fused_scan, *inputs), expected)
    assert len(launches) >= 7


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.__name__.partition(".")[0]] += 1
        return func(*args, **(kwargs or {}))


def calls_in_reverse(step, state, **options):
    result = revstep.loop(step, state, steps=7, backend="c", **options)
    with Counting() as mode:
        torch.autograd.grad(result, state, torch.ones_like(result))
    return mode.counts


def test_a_call_whose_result_no_derivative_reads_is_not_repeated():
    step = lambda u: filtered(smooth(u))  # noqa: E731
    report = revstep.explain(step, leaf(3, 5), steps=7)
    assert report.tape_bytes == 7 * 15 * 8
    counts = calls_in_reverse(step, leaf(3, 5))
    assert (counts["_fft_r2c"], counts["_fft_c2r"]) == (7, 0)  # the first is irfft's transpose


def test_a_costly_result_is_taped_if_there_is_room(monkeypatch):
    def step(u):
        return smooth(filtered(u)) * u

    state_bytes = 7 * 15 * 8
    assert revstep.explain(step, leaf(3, 5), steps=7).tape_bytes == 2 * state_bytes
    assert calls_in_reverse(step, leaf(3, 5))["_fft_c2r"] == 0

    tape = revstep.Tape(memory=state_bytes)
    assert revstep.explain(step, leaf(3, 5), steps=7, tape=tape).tape_bytes == state_bytes
    assert calls_in_reverse(step, leaf(3, 5), tape=tape)["_fft_c2r"] == 7

    def widening(u):
        return smooth(filtered(u.expand(3, 3, 5))).sum(0) * u

    monkeypatch.setattr(plan, "_MOST_KEPT_BYTES", 0)
    assert revstep.explain(widening, leaf(3, 5), steps=7).tape_bytes == state_bytes


def test_a_leaf_that_nothing_reads_is_not_taped():
    def step(state):
        u, total = state
        return filtered(smooth(u)), 0.5 * total + 2 * u - u.roll(1, 0)

    assert revstep.explain(step, (leaf(3, 5), leaf(3, 5)), steps=7).tape_bytes == 7 * 15 * 8


def test_a_call_that_only_y_needs_is_made_where_y_is_kept():
    def step(u, _):
        return smooth(u), u.detach().sort().values

    fused_scan(step, leaf(3, 5), None, steps=2)
    with torch.profiler.profile() as profile:
        fused_scan(step, leaf(3, 5), None, steps=40, every=10)
    sorts = [event for event in profile.events() if event.name == "aten::sort"]
    assert 4 <= len(sorts) <= 6  # tracing makes the others


def test_a_new_number_reaches_a_captured_call():
    u = leaf(3, 5)
    for power in (1.5, 2.5):

        def step(u, _, power=power):
            return smooth(u) + torch.cdist(u, u + 1, power).mean(), None

        gradients = [
            torch.autograd.grad(solve(step, u, None, steps=3)[0].sum(), u)
            for solve in (fused_scan, plain_scan)
        ]
        torch.testing.assert_close(*gradients)


def test_float32_sums_are_flushed():
    rate = torch.tensor(0.1, requires_grad=True)

    def step(u):
        return (u + rate * 0.1 + 0 * u.sin()).sort().values

    revstep.loop(step, torch.zeros(1), steps=5000, backend="c").sum().backward()
    torch.testing.assert_close(rate.grad, torch.tensor(500.0), rtol=4e-6, atol=0)


class Scaled(torch.autograd.Function):
    """It goes through NumPy, so it is not traced."""

    factor = 2.0

    @staticmethod
    def forward(ctx, u):
        return torch.from_numpy(u.detach().numpy() * Scaled.factor)

    @staticmethod
    def backward(ctx, g):
        return 2 * g


@pytest.mark.parametrize("tape", [None, revstep.Tape(slots=2), revstep.Tape(dtype=torch.float16)])
def test_a_function_that_changes_before_backward_is_an_error(tape, monkeypatch):
    u = leaf(3, 5)
    result = revstep.loop(lambda u: smooth(Scaled.apply(u)), u, steps=7, tape=tape, backend="c")
    torch.autograd.grad(result.sum(), u, retain_graph=True)
    monkeypatch.setattr(Scaled, "factor", 2.001)
    with pytest.raises(RuntimeError, match="gave another result"):
        torch.autograd.grad(result.sum(), u)


def spectral(w, k):
    a, b, again, c = (torch.fft.irfft2(f, (3, 5)) for f in (w * k, w * 1j, w, w))
    along = [torch.fft.fft(f, dim=0).imag for f in (a + 1, b + 2)]
    return 0.5 * w + 0.1 * torch.fft.rfft2(a * b + c * again + along[0] * along[1])


@TAPES
def test_batched_ffts(tape):
    w, k = leaf(3, 3, dtype=torch.complex128), leaf(3, 3)

    def run(solve):
        return solve(lambda w, _: (spectral(w, k), None), w, None, steps=7)[0]

    cotangent = torch.randn_like(w)
    expected = torch.autograd.grad(run(plain_scan), (w, k), cotangent)
    result = run(functools.partial(fused_scan, tape=tape))
    torch.testing.assert_close(torch.autograd.grad(result, (w, k), cotangent), expected)


def test_equal_ffts_are_one_call():
    def step(u):
        a, b, c = (torch.fft.irfft(f, 5) for f in (u.sin(), u.cos(), u.exp()))
        return a * b + c * u

    assert calls_in_reverse(step, leaf(3, 5))["_fft_r2c"] == 7


class Positives(torch.autograd.Function):
    @staticmethod
    def forward(ctx, u):
        values = u.detach().numpy()
        ctx.chosen = values > 0
        return torch.from_numpy(values[ctx.chosen])

    @staticmethod
    def backward(ctx, g):
        return g.new_zeros(len(ctx.chosen)).masked_scatter(torch.from_numpy(ctx.chosen), g)


def test_a_shape_that_changes_at_a_later_step_restarts_the_loop_in_pytorch():
    u = torch.linspace(0.1, 1, 7, dtype=torch.float64, requires_grad=True)

    def step(u):
        return u + 0.01 * Positives.apply(u).mean() - 0.1 * u.cos()

    with pytest.warns(RuntimeWarning) as caught:
        assert_drop_in(lambda solve: solve(step, u, steps=9), (u,), backend="auto")
    assert "depends on the state" in str(caught[-1].message)
    with pytest.raises(RuntimeError, match="depends on the state"):
        revstep.loop(step, u, steps=9, backend="c")


def noisy_if_negative(u):
    return u + torch.rand_like(u) if u.min() < 0 else u * 1


class NoisyIfNegative(torch.autograd.Function):
    @staticmethod
    def forward(ctx, u):
        return noisy_if_negative(u)

    @staticmethod
    def backward(ctx, g):
        return g


@torch.library.custom_op("revstep_tests::noisy_if_negative", mutates_args=())
def noisy_operator(u: torch.Tensor) -> torch.Tensor:
    return noisy_if_negative(u)


noisy_operator.register_autograd(lambda ctx, g: g)

LATE_DRAWS = {
    "rrelu": lambda: functools.partial(F.rrelu, training=True),
    "a Function": lambda: applying(NoisyIfNegative),
    "a script": lambda: torch.jit.script(noisy_if_negative),
    "an operator": lambda: noisy_operator,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", LATE_DRAWS)
def test_a_draw_at_a_later_step_only_restarts_the_loop_in_pytorch(name):
    call, u = LATE_DRAWS[name](), leaf(3, 5)
    xs = torch.tensor([9.0, 9, 9, -1, 0, 9, -1])

    def step(u, x):
        return smooth(call(u + x)), None

    with pytest.warns(RuntimeWarning) as caught:
        assert_drop_in(lambda solve: solve(step, u, xs)[0], (u,), scan, backend="auto")
    assert "at some steps only" in str(caught[-1].message)


def test_a_call_that_leaves_out_residuals_without_autograd_is_not_captured():
    layer = torch.nn.LSTM(5, 5).float()

    def call(given):
        u, *weights = given
        zeros = u.new_zeros(1, 1, 5)
        return torch.lstm(u, (zeros, zeros), weights, True, 1, 0.0, True, False, False)[:1]

    inputs = (torch.rand(3, 1, 5, dtype=torch.float32), *(p.detach() for p in layer.parameters()))
    joint = joint_graph.capture(call, inputs, [True] * len(inputs))
    if joint is not None:  # PyTorch has no oneDNN
        with torch.no_grad():
            assert all(torch.is_tensor(made) for made in joint.forward(*inputs))


def test_a_split_follows_indices_that_vary(fused):
    def step(u, start):
        window = u.tensor_split(torch.stack([start, start + 2]), 1)[1]
        return smooth(u + window.sum(1, keepdim=True)), None

    u, starts = leaf(3, 5), torch.tensor([1, 1, 2, 3, 0])
    assert_fused_matches(lambda solve: solve(step, u, starts)[0], (u,), fused, scan, whole=False)


@pytest.mark.parametrize(
    "norm",
    [
        lambda u, mean, var: F.batch_norm(u, mean, var, training=True),
        lambda u, mean, var: torch.batch_norm(u, None, None, mean, var, True, 0.1, 1e-5, False),
    ],
)
def test_running_statistics_that_the_step_makes_are_updated(norm):
    def step(u):
        mean, var = u.new_zeros(5), u.new_ones(5)
        return smooth(norm(u, mean, var) + mean)

    u = leaf(3, 5)
    with pytest.warns(RuntimeWarning, match="running statistics"):
        assert_drop_in(lambda solve: solve(step, u, steps=5), (u,), backend="auto")
