"""Custom Functions whose forward and backward are traced into the step's kernels."""

import math

import numpy as np
import pytest
import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable

import revstep
from revstep.compiler.debug import dump_passes, find_fault
from revstep.compiler.frontend import tracing
from revstep.compiler.frontend.partition import partition
from tests.compiler.frontend.test_function_nodes import function
from tests.compiler.support import assert_fused_matches
from tests.loop.support import leaf, plain_loop, plain_scan, scan
from tests.support import applying


class FastSigmoid(Function):
    scale = 5.0

    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        out = torch.zeros_like(v)
        out[v > 0] = 1.0
        return out

    @staticmethod
    def backward(ctx, g):
        (v,) = ctx.saved_tensors
        return g.clone() / (FastSigmoid.scale * torch.abs(v) + 1.0) ** 2


class Boxcar(Function):
    @staticmethod
    def forward(ctx, v, width):
        if v.requires_grad:
            ctx.save_for_backward(v)
            ctx.width = width
        return v.gt(0).float()

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        grad_input = g.clone()
        grad_input[ctx.saved_tensors[0].abs() > float(ctx.width)] = 0
        return grad_input, None


class Clip(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, bound=0.2):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.bound = inputs[1]

    @staticmethod
    def backward(ctx, g):
        return g.clamp(-ctx.bound, ctx.bound), None

    @staticmethod
    def jvp(ctx, tangent, _):
        return tangent.view_as(tangent)


class Neuron(Function):
    """Its results are the spikes, the voltage after them, a mask and a monitor."""

    @staticmethod
    def forward(ctx, v, threshold):
        fired = v > threshold
        spikes, margin = fired.to(v.dtype), (v - threshold).abs()
        ctx.save_for_backward(margin, spikes)
        ctx.mark_non_differentiable(margin)
        return spikes, v * (1 - spikes), fired, margin

    @staticmethod
    def backward(ctx, by_spikes, by_voltage, by_mask, by_margin):
        margin, spikes = ctx.saved_tensors
        slope = (by_spikes + by_margin) * (-margin).exp()
        by_threshold = -slope if ctx.needs_input_grad[1] else None  # autograd sums it
        return (slope + by_voltage * (1 - spikes)).tanh(), by_threshold


class Prepared(Function):
    @classmethod
    def apply(cls, x):
        return super().apply(2 * x)

    forward = staticmethod(lambda ctx, x: Clip.apply(x).sin())
    vjp = staticmethod(lambda ctx, g: -g)


def keep(ctx, x, *others):
    ctx.x, ctx.others = x, others
    return x.round()


def by_norm(ctx, g):
    return g * (0.3 / (g.norm() + 1e-6)).clamp(max=1)


TABLE = torch.linspace(0.5, 1.5, 5, dtype=torch.float64)
WIDTH = torch.tensor(0.7)
spike = applying(FastSigmoid)
rounded = applying(function(keep))
with_slope = applying(function(keep, lambda ctx, g: (g * ctx.others[0](ctx.x), None)))
clip_norm = applying(function(lambda ctx, x: x, by_norm))
constant = applying(function(lambda ctx, x: torch.ones_like(x), lambda ctx, g: g.roll(1, 0)))
blocked = applying(function(lambda ctx, x, y: x * y, lambda ctx, g: (None, torch.zeros_like(g))))
tabled = applying(function(lambda ctx, x: x * TABLE, lambda ctx, g: g.mul_(TABLE.flip(0))))
picked = applying(
    function(
        lambda ctx, x, rows: keep(ctx, x[rows], rows),
        lambda ctx, g: (torch.zeros_like(g).index_add(0, ctx.others[0], g.sign()), None),
    )
)


def neuron(u, k):
    spikes, v, fired, margin = Neuron.apply(u, k[0, 0])
    return torch.where(fired, spikes * u, v) + margin


FORMS = {
    "class attribute": lambda u, k: u + k * spike(u),
    "float and float32": lambda u, k: u + k * Boxcar.apply(u, 0.5),
    "constant tensor": lambda u, k: u + k * Boxcar.apply(u, WIDTH),
    "callable": lambda u, k: k * with_slope(u, lambda x: 1 / (1 + (math.pi * x) ** 2)),
    "parameter alone": lambda u, k: u * rounded(4 * k).exp() + Clip.apply(k[0]),
    "equal applications": lambda u, k: Clip.apply(u) * k + Clip.apply(u),
    "one after another": lambda u, k: Clip.apply(spike(Clip.apply(u.roll(1, 1)).roll(1, 0)) * k),
    "norm": lambda u, k: clip_norm(u * k) + clip_norm(u.sum()),
    "several results": neuron,
    "unused results": lambda u, k: Neuron.apply(u, k)[1],
    "own apply, and nested": lambda u, k: Prepared.apply(u) * k,
    "uniform": lambda u, k: constant(u * k).roll(1, 1) + rounded(torch.zeros_like(u) + k),
    "no gradient": lambda u, k: blocked(u, k) + u,
    "captured table": lambda u, k: tabled(u * k),
    "indices": lambda u, k: picked(u * k, (u[:, 0] > 0).long()),
    "stack": lambda u, k: rounded(torch.stack([u * k, u.roll(1, 0)]))[1] + u,
}


def awkward_state():
    u = leaf(3, 5).detach()
    u[0, :2] = torch.tensor([0.0, 0.5])
    return u


@pytest.mark.parametrize("form", FORMS)
def test_forms(form):
    u, k = awkward_state(), leaf(3, 5)
    assert partition(tracing.trace(FORMS[form], u, k).trace, strong_zero=False).whole is not None
    assert find_fault(FORMS[form], u, k, run_kernels=False) is None


@pytest.mark.long
@pytest.mark.atomics
@pytest.mark.parametrize("form", FORMS)
def test_forms_in_kernels(form, fused):
    u, k = (t.to(fused.device).detach().requires_grad_() for t in (awkward_state(), leaf(3, 5)))
    if form == "captured table" and u.is_cuda:
        pytest.skip("its table is on the CPU")
    assert_fused_matches(lambda solve: solve(FORMS[form], u, k, steps=3), (u, k), fused)


def network(state, x, weights):
    v = 0.8 * state[0] + x + Clip.apply(weights) @ state[1]
    spikes = spike(v - 1)
    return (v - spikes, spikes), spikes


def test_a_spiking_network_follows_its_class_attribute(fused, monkeypatch):
    v, xs, weights = (leaf(*shape, device=fused.device) for shape in [(5,), (7, 5), (5, 5)])
    traces = set()
    for scale, tape in [(5.0, None), (2.5, revstep.Tape(slots=2))]:
        monkeypatch.setattr(FastSigmoid, "scale", scale)
        run = lambda solve: solve(network, (v, v), xs, weights)  # noqa: E731
        assert_fused_matches(run, (v, xs, weights), fused, solver=scan, tape=tape)
        traces.add(tracing.trace(network, (v, v), weights, xs=xs).trace)
    assert len(traces) == 1


def test_a_model_that_keeps_its_state_in_attributes():
    class Layer:
        def __init__(self):
            self.v = start

        def advance(self):
            spikes = spike(self.v)
            self.v = leak * self.v - spikes + 0.3
            return spikes

    start, leak = leaf(5), leaf(5)
    plain = Layer()
    expected = torch.stack([plain.advance() for _ in range(4)])
    actual = revstep.repeat(Layer().advance, steps=4, backend="c")
    seed = leaf(4, 5).detach()
    results = ((r, torch.autograd.grad(r, (start, leak), seed)) for r in (actual, expected))
    torch.testing.assert_close(*results)


def test_listings_show_the_body():
    listing = dump_passes(FORMS["class attribute"], leaf(3, 5), leaf(3, 5))
    assert "with the gradients" in listing
    assert "== drop_custom_gradients" in listing


def clipped(u, k):
    return Clip.apply(u).sin() * Clip.apply(k)


def loss(solve):
    return lambda u, k: solve(clipped, u, k, steps=3).square().sum()


def in_c(*args, **options):
    return revstep.loop(*args, **options, backend="c")


def test_each_entry_of_a_batch_has_its_own_backward():
    u, k = leaf(2, 5).detach(), leaf(5).detach()
    each = (torch.vmap(torch.func.grad(loss(s), (0, 1)), (0, None)) for s in (in_c, plain_loop))
    torch.testing.assert_close(*(gradients(u, k) for gradients in each))


@pytest.mark.long
def test_a_parameter_that_a_batch_shares_is_clipped_once():
    u, k = leaf(2, 5), leaf(5)
    totals = (torch.vmap(loss(solve), (0, None))(u, k).sum() for solve in (in_c, plain_loop))
    torch.testing.assert_close(*(torch.autograd.grad(total, (u, k)) for total in totals))


def test_second_derivatives_are_left_to_pytorch():
    u, k = leaf(5), leaf(5)
    wide = lambda u: Clip.apply(u, 1e9).sin() * k  # noqa: E731

    def curvature(solve):
        (gradient,) = torch.autograd.grad(solve(wide, u, steps=2).sum(), u, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), (u, k))

    with pytest.warns(RuntimeWarning, match="its own jvp"):
        torch.testing.assert_close(curvature(revstep.loop), curvature(plain_loop))


def test_strong_zero_is_refused():
    with pytest.raises(RuntimeError, match="strong_zero cannot guard"):
        revstep.loop(clipped, leaf(5), leaf(5), steps=2, strong_zero=True)


def untraceable():
    history, total, noise = [], torch.zeros((), dtype=torch.float64), np.random.default_rng(0)

    def averaging(ctx, g):
        Averaging.mean = 0.5 * Averaging.mean + g.abs().mean()
        return g / Averaging.mean

    def optional(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2, x * 3

    Averaging = function(keep, averaging)
    Averaging.mean = 1.0
    backwards = {
        "history": (lambda ctx, g: history.append(g) or g, "Python state"),
        "NumPy's generator": (lambda ctx, g: g * noise.random(), "Python state"),
        "total": (lambda ctx, g: g + 0 * total.add_(1), "a tensor outside"),
        "noise": (lambda ctx, g: g * torch.rand(5), "random"),
        "penalty": (lambda ctx, g: g + 0.1 * ctx.x.relu(), "zeros"),
        "floor": (lambda ctx, g: g.clamp(min=0.1), "zeros"),
        "normalised": (lambda ctx, g: g / g.norm(), "zeros"),
        "branch": (lambda ctx, g: g if g.sum() > 0 else -g, "gives Python"),
        "no rule": (lambda ctx, g: g.sort().values, "`sort`"),
        "raises": (lambda ctx, g: g.view(7), "RuntimeError"),
    }
    cases = {name: (function(keep, backward), why) for name, (backward, why) in backwards.items()}
    cases["average"] = (Averaging, "Python state")
    cases["optional"] = (function(optional, lambda ctx, g, h: g), "unused")
    cases["by flag"] = (function(lambda ctx, x: x * (2 if x.requires_grad else 3)), "need a grad")
    return cases, lambda: (len(history), float(total), noise.random(), Averaging.mean)


@pytest.mark.parametrize("kind", untraceable()[0])
def test_what_cannot_be_traced_is_left_to_pytorch_unnoticed(kind):
    cases, effects = untraceable()
    custom, reason = cases[kind]
    u = leaf(3, 5)
    random_state = torch.get_rng_state()
    traced = tracing.trace(lambda u: u + custom.apply(u)[0], u)
    assert reason in str(next(iter(partition(traced.trace, strong_zero=False).unfused.values())))
    assert effects() == untraceable()[1]()
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.filterwarnings("ignore:revstep")
def test_a_penalty_is_not_added_where_autograd_has_no_cotangent():
    penalised = applying(function(keep, lambda ctx, g: g + ctx.x))
    u, xs = leaf(5), leaf(4, 5)

    def step(state, x):
        v = (state[0] * x + state[1]).sin()
        return (v, penalised(v)), None

    results = (solve(step, (u, u), xs)[0][0] for solve in (revstep.scan, plain_scan))
    torch.testing.assert_close(*(torch.autograd.grad(v.sum(), (u, xs)) for v in results))


def test_in_a_partly_fused_step(fused):
    u, k = leaf(3, 5, device=fused.device), leaf(3, 5, device=fused.device)

    def step(u):
        return neuron(Clip.apply((u * k).sin() + spike(u)).sort().values, k)

    assert_fused_matches(lambda solve: solve(step, u, steps=3), (u, k), fused, whole=False)
