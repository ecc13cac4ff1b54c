"""Steps with integers, booleans and a second float dtype, in their state and on the way."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F

import revstep
from revstep.compiler.debug import dump_passes
from tests.compiler.support import assert_fused_matches
from tests.loop.support import plain_loop, plain_scan, scan, value_and_gradients

F32, F64, I32, I64 = torch.float32, torch.float64, torch.int32, torch.int64

# Of two integer fields `n` and `k`, and a float field `u`.
INTEGER_FORMS = {
    "arithmetic": lambda n, k, u: 3 * n - k * n + (-k).abs() + n**2 + (2 - n).square(),
    "wrapping": lambda n, k, u: (n + 2**30) * 2**30 * 2**30 + k * 2**30 * 2**30 * 7,
    "division": lambda n, k, u: n // 3 + 100 * (n % 5) + 1000 * (k // 1),
    "bits": lambda n, k, u: (n & k) + (n | 5) * 3 + (~n ^ k),
    "extremes": lambda n, k, u: n.maximum(k) + 7 * n.clamp(-2, 3) + n.relu() * k.clamp_max(1),
    "comparisons": lambda n, k, u: (n > k) ^ (n == 2) | (k <= 0.5) & (n != u.long()),
    "choices": lambda n, k, u: torch.where(u > 0, n, k).masked_fill(n < -4, 9),
    "counting": lambda n, k, u: n + (u > 0) + (u < 0.5).sum(0) + (n > 0).sum(),
    "movement": lambda n, k, u: torch.cat([n.roll(1, 1), F.pad(k[1:, :-2], (1, 1))]).flip(0).T,
    "sums": lambda n, k, u: n.sum(1)[:, None] + k.sum(),
    "truncation": lambda n, k, u: (3 * u).long() + (-5 * u).int(),
    "to floats": lambda n, k, u: u * n + torch.sin(k.to(u.dtype)) + n / (u * u + 1),
    "true division": lambda n, k, u: u + n / 4,
    "to booleans": lambda n, k, u: n.bool() & torch.logical_or(k, u > 1),
    "assignment": lambda n, k, u: assigned(n, k, u),
}


def assigned(n, k, u):
    n = n.clone()
    n[1:, ::1][:, :3] = k[:-1, 2:5]
    n[0] += 1
    n[u > 0.5] = -3
    return n


def fields(fused, dtype=F64):
    return torch.randn(3, 19, dtype=dtype).to(fused.device).requires_grad_()


@pytest.mark.parametrize(("dtype", "integer"), [(F64, I64), (F32, I64), (F64, I32)], ids=str)
def test_integer_calls(fused, dtype, integer):
    u = fields(fused, dtype)
    n, k = torch.randint(-9, 9, (2, 3, 19), dtype=integer).to(fused.device)

    def step(state, _):
        return state, {name: form(*state) for name, form in INTEGER_FORMS.items()}

    def run(solve):
        return solve(step, (n, k, u), None, steps=1)

    (_, ys), _ = assert_fused_matches(run, [u], fused, scan, pick=lambda result: result[1])
    for name, expected in step((n, k, u), None)[1].items():
        assert ys[name].dtype == expected.dtype, name
        assert expected.is_floating_point() or torch.equal(ys[name][0], expected), name


def counted(state, gain):
    """A counter, a count for each cell, and a latch."""
    u, step, count, latched = state
    u = u + 0.1 * gain * torch.sin(u.roll(1, 1) + step.to(u.dtype))
    u = torch.where(latched | (count % 3 == 1), 0.9 * u, u * (1 + 0.01 * count.to(u.dtype)))
    return u, step + 1, count + (u > 0), latched.roll(1, 0) ^ (u > 0.5)


def counted_state(u):
    zeros = torch.zeros(u.shape, dtype=I64, device=u.device)
    return u, torch.tensor(2, device=u.device), zeros, zeros.bool()


@pytest.mark.parametrize(
    "tape",
    [None, revstep.Tape(slots=2), revstep.Tape(offload="cpu")],
    ids=["whole", "few slots", "offloaded"],
)
def test_integer_and_boolean_state(fused, tape):
    u, gain = fields(fused), fields(fused)

    def run(solve):
        return solve(lambda state: counted(state, gain), counted_state(u), steps=5)

    assert_fused_matches(run, [u, gain], fused, **({"tape": tape} if tape else {}))


@pytest.mark.parametrize("tape", [None, revstep.Tape(dtype=F32)], ids=["exact", "rounded"])
def test_integers_stay_exact_in_a_threaded_wavefront(tape):
    torch.set_num_threads(3)
    u = torch.randn(211, 136, dtype=F64, requires_grad=True)
    start = (u, torch.randint(2**40, u.shape), u > 0)

    def step(state):
        u, count, flag = state
        gain = torch.where(flag, 0.5, 0.25) * (count & 1)
        return u.roll(1, 0) * gain + 0.5 * u, count.roll(1, 0) + flag, ~flag

    ours, plain = (
        revstep.loop(step, start, steps=23, backend="c", tape=tape),
        plain_loop(step, start, steps=23),
    )
    assert ", across steps" in dump_passes(step, start)
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)
    cotangent = torch.randn_like(u)
    torch.testing.assert_close(*(torch.autograd.grad(r[0], u, cotangent) for r in (ours, plain)))


def test_integer_state_under_jvp_and_vmap(fused):
    u, gain = fields(fused).detach(), fields(fused).detach()

    def results(solve):
        def last(u):
            return solve(lambda state: counted(state, gain), counted_state(u), steps=3)

        tangent = torch.func.jvp(lambda u: last(u)[0], (u,), (gain,))
        return tangent, torch.func.vmap(last)(torch.stack([u, -gain]))

    ours = results(functools.partial(revstep.loop, backend=fused.backend))
    torch.testing.assert_close(ours, results(plain_loop))


def test_a_counter_stays_exact_beyond_the_floats(fused):
    start = torch.tensor([2**62 + 1, -(2**53) - 1], device=fused.device)
    u = torch.ones(2, device=fused.device)

    def step(state):
        u, n = state
        return u + n % 2, n + 3

    assert revstep.explain(step, (u, start), steps=1, backend=fused.backend).unfused is None
    u, n = revstep.loop(step, (u, start), steps=3, backend=fused.backend)
    assert (u.tolist(), n.tolist()) == ([3, 3], [2**62 + 10, -(2**53) + 8])


def test_a_python_integer_that_changes_is_read_again(fused):
    state = torch.ones(3, device=fused.device), torch.tensor(0, device=fused.device)
    for stride in (2, 2**60 + 1, -5):
        step = lambda state: (state[0] * 2, state[1] + stride)  # noqa: B023, E731
        assert revstep.loop(step, state, steps=2, backend=fused.backend)[1] == 2 * stride


def test_a_float32_state_with_a_float64_clock_and_sum(fused):
    u = fields(fused, F32)
    dt = torch.tensor(1e-9, dtype=F64, device=fused.device, requires_grad=True)

    def step(state):
        u, time, energy = state
        return u + 0.1 * u.roll(1, 1) * time.float(), time + dt, energy + (u.double() ** 2).sum()

    def run(solve):
        return solve(step, (u, 1 + 0 * dt, 0 * dt), steps=4)

    (_, time, _), _ = assert_fused_matches(run, [u, dt], fused)
    assert time.item() == pytest.approx(1 + 4e-9, rel=1e-15)


def test_float32_work_in_a_float64_step_rounds_as_pytorch_does(fused):
    u, weights = fields(fused), fields(fused, F32)

    def step(u):
        return u + (u.float() * weights + 0.1).roll(1, 1) * 0.3

    assert revstep.explain(step, u, steps=1, backend=fused.backend).unfused is None
    ours, plain = (
        revstep.loop(step, u, steps=3, backend=fused.backend),
        plain_loop(step, u, steps=3),
    )
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-15)
    cotangent = torch.randn_like(u)
    actual, expected = (torch.autograd.grad(r, (u, weights), cotangent) for r in (ours, plain))
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def test_integers_and_masks_cross_an_unfused_call(fused):
    u, gain = fields(fused), fields(fused)

    def step(state):
        u, step, count, latched = counted(state, gain)
        ordered, rank = u.sort(1)
        return counted((ordered + 0.01 * rank, step, count + rank % 2, latched), gain)

    def run(solve):
        return solve(step, counted_state(u), steps=3)

    assert_fused_matches(run, [u, gain], fused, whole=False)


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        (lambda n, u: n // (n * n + 1), "could be zero"),
        (lambda n, u: n**3, "other than a square"),
        (lambda n, u: n + (n > 0.1), "compares integers with a float"),
        (lambda n, u: (n.short() + 1).long(), "int16"),
        (lambda n, u: n + u.double().sin().long(), "`sin` in the state's"),
    ],
)
def test_what_kernels_lack_is_named(form, reason):
    state = torch.randn(5), torch.arange(5)
    step = lambda state: (2 * state[0], form(state[1], state[0]))  # noqa: E731
    assert reason in revstep.explain(step, state, steps=1).unfused


CALLS = [
    torch.add,
    torch.mul,
    torch.maximum,
    lambda a, b: a * 1 - b * 1,
    lambda a, b: a / (b * b + 1),
    lambda a, b: a > b,
    lambda a, b: a == b,
    lambda a, b: torch.where(b > 0, a, b),
    lambda a, b: a + 2,
    lambda a, b: a * 0.75,
    lambda a, b: a.to(b.dtype),
    lambda a, b: a.tanh(),
    lambda a, b: a.sum(),
    lambda a, b: a.roll(1, -1) if a.ndim else a,
    lambda a, b: a.detach().clone().copy_(b) if a.ndim >= b.ndim else b,
]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 150))]
)
def test_random_mixtures_of_dtypes(fused, seed):
    """Inputs are small multiples of a quarter, so that comparisons have ties."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtypes = [F32, F64, I32, I64, torch.bool]
    shapes = [(), (19,), (3, 19)]
    kinds = [(rng.choice([F32, F64]), (3, 19))]
    kinds += [(rng.choice(dtypes), rng.choice(shapes)) for _ in range(7)]
    tensors = [(torch.randint(-9, 9, shape) / 4).to(fused.device, dtype) for dtype, shape in kinds]
    inputs = [tensor.requires_grad_() for tensor in tensors if tensor.is_floating_point()]
    program = [(rng.choice(CALLS), rng.random(), rng.random()) for _ in range(16)]

    def step(state, _):
        values = [*state, *tensors[5:]]
        for call, *places in program:
            values.append(call(*(values[int(place * len(values))] for place in places)))
        return (state[0] * 0.5 + 1, *state[1:]), values[len(tensors) :]

    def run(solve):
        return solve(step, tuple(tensors[:5]), None, steps=2)

    plan = revstep.explain(step, tuple(tensors[:5]), xs=None, steps=2)
    if plan.backend == "torch":
        pytest.skip("too little of it fuses")
    ours = functools.partial(scan, backend=fused.backend)
    actual, expected = (
        value_and_gradients(run, solve, inputs, tuple)[:2] for solve in (ours, plain_scan)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
