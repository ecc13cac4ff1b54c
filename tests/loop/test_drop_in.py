"""Replacing a Python loop changes neither values nor gradients."""

import collections
import functools

import pytest
import torch
from torch import nn

import revstep
from tests.loop.support import DEVICES, TAPES, assert_drop_in, leaf, loop, scan, torchscript

Pair = collections.namedtuple("Pair", "now before")


def diffuse(u, a):
    return torch.tanh(u + a * (u.roll(1, -1) - u))


class Scale(torch.autograd.Function):
    """Its arithmetic is invisible to PyTorch."""

    @staticmethod
    def forward(ctx, u, a):
        ctx.save_for_backward(u, a)
        return torch.from_numpy(u.numpy(force=True) * a.numpy(force=True))

    @staticmethod
    def backward(ctx, g):
        u, a = ctx.saved_tensors
        return g * a, g * u


@TAPES
@DEVICES
@pytest.mark.parametrize("steps", [1, 2, 7, 37])
@pytest.mark.parametrize("way", ["argument", "closure", "partial", "both"])
def test_ways_to_use_a_parameter(way, steps, device, tape):
    u, a = leaf(2, 5, device=device), leaf(5, device=device)
    step, args = {
        "argument": (diffuse, (a,)),
        "closure": (lambda u: diffuse(u, a), ()),
        "partial": (functools.partial(diffuse, a=a), ()),
        "both": (lambda u, b: diffuse(u, a * b), (a,)),
    }[way]
    assert_drop_in(lambda solve: solve(step, u, *args, steps=steps), (u, a), tape=tape)


@TAPES
def test_a_captured_parameter_and_a_state_that_needs_no_gradient(tape):
    a = torch.tensor(0.5, requires_grad=True)
    loop(lambda u: a * u + 1, torch.tensor(0.0), steps=3, tape=tape).backward()
    assert a.grad == 2


@TAPES
@pytest.mark.parametrize("passed", [False, True])
def test_a_module(passed, tape):
    layers = (
        nn.Linear(5, 7),
        nn.Tanh(),
        nn.Dropout(0.3),
        nn.BatchNorm1d(7).eval(),
        nn.Linear(7, 5),
    )
    net, u = nn.Sequential(*layers).double(), leaf(3, 5, requires_grad=False)
    nn.utils.parametrizations.weight_norm(net[0])
    step, args = ((lambda u, net, h: u + h * net(u)), (net, 0.1)) if passed else (net, ())
    assert_drop_in(lambda solve: solve(step, u, *args, steps=6), [*net.parameters()], tape=tape)


@TAPES
@pytest.mark.parametrize("early_gradient", [False, True])
def test_tensors_first_touched_at_a_later_step(early_gradient, tape):
    u, a, b = leaf(5, requires_grad=early_gradient), leaf(5), leaf(9, 5)

    def run(solve):
        rows = b.exp().unbind()
        step = lambda s: (diffuse(s[0], a * rows[s[1]] if 3 <= s[1] < 6 else 0.5), s[1] + 1)  # noqa: E731
        return solve(step, (u, torch.tensor(0)), steps=9)

    assert_drop_in(run, (a, b, u) if early_gradient else (a, b), tape=tape)


@TAPES
def test_captures_computed_from_one_another_or_with_hooks(tape):
    u, a = leaf(5), leaf(5)
    a.register_hook(lambda g: 3 * g)

    def run(solve):
        b = a.sin()
        c = b * u
        c.register_hook(lambda g: g.clamp(-0.1, 0.1))
        return solve(lambda u: diffuse(u, a) + torch.stack([b, c]).prod(0), u, steps=5)

    assert_drop_in(run, (u, a), tape=tape)


def test_a_capture_that_retains_its_gradient():
    u, b = leaf(5), leaf(5).sin()
    b.retain_grad()
    total = loop(lambda u: diffuse(u, b), u, steps=4).sum()
    total.backward()
    (expected,) = torch.autograd.grad(
        loop(diffuse, u, c := b.detach().requires_grad_(), steps=4).sum(), c
    )
    assert torch.equal(b.grad, expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "kind", ["Function", "TorchScript", "compiled", "CSR", "loop", "advection"]
)
def test_captures_that_pass_through_opaque_code(kind):
    u, a = leaf(3, 5), leaf(3, 5)
    gather = revstep.CSR(range(0, 16, 3), torch.randint(5, (15,)), 5)
    inner = {
        "Function": lambda: Scale.apply,
        "TorchScript": lambda: torchscript(diffuse, u, a),
        "compiled": lambda: torch.compile(diffuse, backend="aot_eager"),
        "CSR": lambda: lambda u, b: gather(u, b.view(-1)),
        "loop": lambda: lambda u, b: loop(lambda v: diffuse(v, b), u, steps=3),
        "advection": lambda: lambda u, b: revstep.advection_diffusion(u, b, 0.1, 0.1, 3),
    }[kind]()

    def run(solve):
        b = a.cos()
        return solve(lambda u: inner(u, b), u, steps=5)

    assert_drop_in(run, (u, a))


@TAPES
def test_nested_state_of_every_kind(tape):
    u, v, z, kept, a = (
        leaf(5),
        leaf(5, requires_grad=False),
        leaf(5, dtype=torch.cdouble),
        leaf(2),
        leaf(),
    )
    state = {
        "u": Pair(u, v),
        "more": [z, kept, None, torch.empty(0, 3)],
        "clock": (torch.tensor(0), torch.tensor(0.0), torch.ones(5, dtype=torch.bool)),
    }

    def step(s, options):
        (now, before), (z, *rest), (count, time, mask) = s["u"], s["more"], s["clock"]
        new = torch.where(mask, now.sin(), before * options["a"][0]) + z.abs() * float(time // 1)
        clock = (count + 1, time + options["dt"], new > 0)
        return {"clock": clock, "more": [z.conj() * (1j * now).exp(), *rest], "u": Pair(new, now)}

    run = lambda solve: solve(step, state, {"a": [a], "dt": 0.5}, steps=7)  # noqa: E731
    assert type(assert_drop_in(run, (u, z, kept, a), tape=tape)[0]["u"]) is Pair
    assert_drop_in(run, (u, z, kept, a), pick=lambda s: s["u"].before, tape=tape)


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_leaves_that_are_swapped_repeated_or_replaced(steps):
    u, v, a = leaf(3), leaf(3, requires_grad=False), leaf(3)
    for step in (lambda s: s[::-1], lambda s: (s[0], s[0]), lambda s: (a, s[0] * s[1])):
        assert_drop_in(lambda solve, step=step: solve(step, (u, v), steps=steps), (u, a))


@TAPES
@DEVICES
@pytest.mark.parametrize("every", [1, 3, 7])
@pytest.mark.parametrize(
    "pick",
    [lambda r: r, lambda r: r[0], lambda r: r[1]["a"], lambda r: r[1]["b"][0][0]],
    ids=range(4),
)
def test_scan(pick, every, device, tape):
    u, a, force = leaf(5, device=device), leaf(device=device), leaf(7, 5, device=device)
    xs = {"force": force, "at": torch.randint(5, (7,), device=device)}

    def step(u, x, a):
        u = diffuse(u, a) + x["force"]
        return u, {"a": u[x["at"]], "b": (u * a, None, u > 0)}

    run = lambda solve: solve(step, u, xs, a, every=every)  # noqa: E731
    assert_drop_in(run, (u, a, force), scan, pick, tape=tape)


def test_scan_without_inputs_outputs_or_state():
    u, a, xs = leaf(5), leaf(), leaf(4, 5)
    assert_drop_in(lambda s: s(lambda u, x: (diffuse(u, a), x), u, None, steps=4), (u, a), scan)
    assert_drop_in(lambda s: s(lambda none, x: (none, diffuse(x, a)), None, xs), (xs, a), scan)
    assert scan(lambda u, x: (u * x, u), u, xs, every=5)[1].shape == (0, 5)
    assert scan(lambda u, x: (u * x, u), u, xs[:0]) == (u, None)
    assert loop(diffuse, u, a, steps=0) is u


@TAPES
@DEVICES
def test_random_numbers_replay(device, tape):
    ones = torch.ones(5, device=device, requires_grad=True)
    last = loop(lambda u: u * torch.randn_like(u), ones, steps=6, tape=tape)
    torch.rand(3, device=device)
    source = torch.cuda if device == "cuda" else torch
    before = source.get_rng_state()
    last.sum().backward()
    torch.testing.assert_close(ones.grad, last)
    assert torch.equal(source.get_rng_state(), before)


@TAPES
@pytest.mark.parametrize("kind", ["late", "own generator", "transposed"])
def test_other_uses_of_random_numbers(kind, tape):
    u, generator = leaf(5, 7), torch.Generator()
    noise = {
        "late": lambda u, t: torch.rand_like(u) if t in (2, 5) else 1,
        "own generator": lambda u, t: torch.rand(7, generator=generator),
        "transposed": lambda u, t: torch.randn_like(u),
    }[kind]

    def run(solve):
        generator.manual_seed(3)
        step = lambda s: (s[0].sin() * noise(*s), s[1] + 1)  # noqa: E731
        return solve(step, (u.T.contiguous().T, torch.tensor(0)), steps=8)

    assert_drop_in(run, (u,), tape=tape)


@TAPES
@DEVICES
def test_autocast_replays(device, tape):
    net, u = nn.Linear(5, 5, device=device), leaf(3, 5, dtype=torch.float32, device=device)

    def run(solve, cache=False):
        with torch.autocast(device, torch.bfloat16, cache_enabled=cache):
            net(u)
            return solve(lambda u: u + net(u).tanh(), u, steps=5)

    _, gradients, _ = assert_drop_in(run, (u, net.weight), tolerance=1e-5, tape=tape)
    cached = run(functools.partial(loop, tape=tape), cache=True)
    assert torch.autograd.grad(cached.sum(), net.weight)[0].shape == gradients[1].shape


@TAPES
def test_a_step_that_takes_gradients_itself(tape):
    x, k = leaf(5), leaf()

    def step(x):
        (force,) = torch.autograd.grad((k * x.cos()).sum(), x, create_graph=True)
        probe = x.detach().requires_grad_()
        (derivative,) = torch.autograd.grad((k * probe.sin()).sum(), probe, create_graph=True)
        return x - 0.1 * force + 0.1 * derivative

    assert_drop_in(lambda solve: solve(step, x, steps=6), (x, k), tape=tape)


def test_a_step_that_makes_its_input_require_a_gradient():
    net = nn.Linear(5, 1).double()

    def step(x):
        energy = net(x.requires_grad_()).sin().sum()
        return x - torch.autograd.grad(energy, x, create_graph=True)[0]

    assert_drop_in(lambda s: s(step, torch.ones(5).double(), steps=4), (net.weight,))


def test_nans_sparse_gradients_and_lazy_constants_follow_eager():
    u = torch.tensor([-1.0, 0, 4], requires_grad=True)
    assert_drop_in(lambda s: s(lambda u: torch.where(u > 0, u.sqrt(), u), u, steps=2), (u,))
    table, rows = nn.Embedding(9, 3, sparse=True), torch.tensor([1, 4, 1])
    scan(lambda u, row: (u * table(row), None), u, rows)[0].sum().backward()
    (expected,) = torch.autograd.grad((u * table(rows).prod(0)).sum(), table.weight)
    torch.testing.assert_close(table.weight.grad.to_dense(), expected.to_dense())
    constant = functools.cache(lambda: torch.arange(3.0).cos())
    assert_drop_in(lambda s: s(lambda u: u * constant(), u, steps=3), (u,))


@pytest.mark.parametrize(
    "loss", [lambda u: u.sum(), lambda u: torch.cat([u, u**2]), lambda u: u.T.exp()], ids=range(3)
)
def test_cotangents_of_any_layout_and_results_changed_in_place(loss):
    u, a = leaf(2, 5), leaf()
    assert_drop_in(lambda s: loss(s(lambda u: diffuse(u, a) + 1, u, steps=3).mul_(2)), (u, a))
