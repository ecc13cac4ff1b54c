"""`repeat` leaves a model as the plain loop does, or says what it cannot follow."""

import collections
import dataclasses
import functools
import itertools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

import revstep
from tests.loop.support import TAPES, leaf
from tests.support import slow_are_long

FIELD = None


def plain_repeat(step, *args, steps=None, xs=None, every=1):
    ys = []
    for x in [()] * steps if xs is None else zip(xs):
        ys.append(pytree.tree_map_only(torch.Tensor, torch.clone, step(*x, *args)))
    if ys[0] is None:
        return None
    return pytree.tree_map(lambda *y: torch.stack(y), *ys[every - 1 :: every])


def move(u, k):
    return u + k * (u.roll(1) - u).tanh()


@dataclasses.dataclass(frozen=True)
class Pair:
    a: torch.Tensor
    b: torch.Tensor
    dt: float = 0.5


class Slotted:
    __slots__ = ("u",)


class Model(nn.Module):
    """Its state is in every kind of place."""

    def __init__(self, u, k):
        super().__init__()
        self.k = k
        self.rebound = self.first = u
        self.register_buffer("buffer", u * 2)
        self.grid = types.SimpleNamespace(e=u * 3, inner=Slotted())
        self.grid.inner.u = u * 4
        self.source = types.SimpleNamespace(e=self.grid.e)
        self.levels = [u * 5, {"v": u * 6, "name": "v"}, (u * 7, 1)]
        self.pair = Pair(u, u)
        self.unused = itertools.count()

    def forward(self, x, dt):
        self.rebound = move(self.rebound, self.k) + dt * self.first
        self.buffer += dt * self.rebound
        self.grid.e[1:] -= (dt * self.buffer[:-1]).sin()
        self.source.e[2] += x
        self.grid.inner.u = self.grid.inner.u.cos() + self.grid.e
        self.levels[0] = self.levels[1]["v"] + self.grid.inner.u
        self.levels[1]["v"] = self.levels[0].sin()
        self.levels[2][0].add_(self.levels[0])
        self.pair = Pair(self.pair.b + self.levels[2][0], self.pair.a * self.pair.dt)
        return {"probe": self.grid.e[3]}

    def tensors(self):
        assert self.source.e is self.grid.e
        levels = (self.levels[0], self.levels[1]["v"], self.levels[2][0])
        grid = (self.grid.e, self.grid.inner.u)
        return self.rebound, self.first, self.buffer, *grid, *levels, self.pair.a, self.pair.b


def assert_same_run(run, inputs, **options):
    """`run(repeat)` gives the plain loop's tensors, gradients and random state."""
    found = []
    for repeat in (functools.partial(revstep.repeat, **options), plain_repeat):
        torch.manual_seed(0)
        outputs = [t for t in pytree.tree_leaves(run(repeat)) if t is not None]
        noise = torch.Generator().manual_seed(1)
        seeds = [torch.randn(t.shape, dtype=torch.float64, generator=noise) for t in outputs]
        loss = sum((t * seed).sum() for t, seed in zip(outputs, seeds, strict=True))
        found.append((outputs, torch.autograd.grad(loss, inputs), torch.rand(1)))
    torch.testing.assert_close(*found, rtol=1e-10, atol=1e-10)


@TAPES
@pytest.mark.parametrize("backend", slow_are_long(["c", "torch"], ["c"]))
def test_state_in_every_kind_of_place(backend, tape):
    u, k, xs = leaf(5), leaf(), leaf(7)

    def run(repeat):
        model = Model(u, k)
        kept = model.buffer, model.grid.e, model.levels
        ys = [repeat(model, 0.1, xs=xs), repeat(model, 0.2, xs=xs, every=3)]
        assert all(a is b for a, b in zip(kept, (model.buffer, model.grid.e, model.levels)))  # noqa: B905
        return ys, model.tensors()

    # strong_zero is refused unless the whole step is fused.
    assert_same_run(run, (u, k, xs), backend=backend, tape=tape, strong_zero=backend == "c")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("backend", slow_are_long(["c", "torch"], ["c"]))
def test_without_a_gradient(backend, mode):
    u, k, xs = leaf(5), leaf(), leaf(7)
    with mode():
        ours, plain = Model(u, k), Model(u, k)
        ys = revstep.repeat(ours, 0.1, xs=xs, backend=backend), plain_repeat(plain, 0.1, xs=xs)
    torch.testing.assert_close((ys[0], ours.tensors()), (ys[1], plain.tensors()))


@pytest.mark.parametrize("backend", slow_are_long(["c", "torch"], ["c"]))
@pytest.mark.parametrize("transform", ["grad", "jvp", "vmap of grad"])
def test_under_a_transform(transform, backend):
    u, k, xs = (leaf(*shape).detach() for shape in ([5], [], [3]))

    def run(repeat):
        def loss(u, k):
            model = Model(u, k)
            ys = repeat(model, 0.1, xs=xs)
            return ys["probe"].sum() + sum(t.square().sum() for t in model.tensors())

        gradient = torch.func.grad(loss, (0, 1))
        return {
            "grad": lambda: gradient(u, k),
            "jvp": lambda: torch.func.jvp(loss, (u, k), (u.cos(), k)),
            "vmap of grad": lambda: torch.vmap(gradient, (0, None))(torch.stack([u, -u]), k),
        }[transform]()

    ours = run(functools.partial(revstep.repeat, backend=backend))
    torch.testing.assert_close(ours, run(plain_repeat))


def in_a_closure(u, k):
    before = u

    def step():
        nonlocal u, before
        before, u = u, move(u, k) - 0.1 * before

    return step, (), lambda: (u, before)


def in_a_global(u, k):
    def step():
        global FIELD
        FIELD = move(FIELD, k)

    globals()["FIELD"] = u
    return step, (), lambda: FIELD


def in_arguments(u, k):
    def step(v, fields):
        v += fields["u"]
        fields["u"] = move(fields["u"], k) - 0.1 * v

    args = (u.clone(), {"u": u})
    return step, args, lambda: args


def in_a_partial(u, k):
    step, args, read = in_a_closure(u, k)
    return functools.partial(lambda f: f(), step), args, read


def in_swapped_buffers(u, k):
    m = types.SimpleNamespace(now={"u": u * 1}, later={"u": u * 2})

    def step():
        m.later["u"] += k * m.now["u"].roll(1).tanh()
        m.now, m.later = m.later, m.now

    return step, (), lambda: (m.now, m.later)


def in_a_history_that_fills(u, k):
    history = collections.deque([u], maxlen=3)

    def step():
        history.append(move(history[-1], k) - 0.1 * sum(history))
        return history[-1]

    return step, (), lambda: list(history)


def set_up_by_the_first_step(u, k):
    m = types.SimpleNamespace(u=u, rate=None, started=False)

    def step():
        rate = k * m.u.sin()
        m.flux = rate if m.rate is None else 1.5 * rate - 0.5 * m.rate
        m.u, m.rate, m.started = m.u + m.flux, rate, True
        return m.flux

    return step, (), lambda: (m.u, m.rate, m.flux)


def shared_at_first(u, k):
    m = types.SimpleNamespace()
    m.u = m.before = u * 1

    def step():
        change = k * (m.u - 0.5 * m.before).sin()
        m.before = m.u.clone()
        m.u += change

    return step, (), lambda: (m.u, m.before)


def with_noise_and_a_counter(u, k):
    m = types.SimpleNamespace(u=u, n=torch.tensor(0), own=torch.Generator().manual_seed(3))

    def step():
        m.n += 1
        m.u = move(m.u, k) * torch.rand(5) + torch.rand(5, generator=m.own) * m.n

    return step, (), lambda: (m.u, m.n, torch.rand(1, generator=m.own))


def with_writes_that_leave_no_version(u, k):
    m = types.SimpleNamespace(u=u, norm=nn.BatchNorm1d(1).double(), total=torch.zeros(5).double())

    def step():
        m.total.data.add_(m.u.detach() - u.detach())
        m.u = k * m.norm(m.u[:, None] + m.total[:, None])[:, 0] + m.u

    return step, (), lambda: (m.u, m.total, *m.norm.buffers())


@pytest.mark.filterwarnings("ignore:revstep. (running in plain|part of this step)")
@pytest.mark.parametrize("backend", slow_are_long(["auto", "torch"], ["auto"]))
@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize(
    "make",
    [
        in_a_closure,
        in_a_global,
        in_arguments,
        in_a_partial,
        in_swapped_buffers,
        in_a_history_that_fills,
        set_up_by_the_first_step,
        shared_at_first,
        with_noise_and_a_counter,
        with_writes_that_leave_no_version,
    ],
)
def test_other_homes_of_the_state(make, every, backend):
    u, k = leaf(5), leaf()

    def run(repeat):
        step, args, read = make(u, k)
        return repeat(step, *args, steps=7, every=every), read()

    assert_same_run(run, (u, k), backend=backend, tape=revstep.Tape(slots=2))


@pytest.mark.parametrize("make", [in_a_closure, in_arguments])
def test_it_fuses_whole_also_when_it_is_known(make):
    u, k = leaf(5), leaf()

    def run(repeat):
        step, args, read = make(u, k)
        for _ in range(2):
            repeat(step, *args, steps=3)
        return read()

    assert_same_run(run, (u, k), backend="c", strong_zero=True)


def test_no_steps_and_no_state():
    assert revstep.repeat(lambda: 1 / 0, steps=0) is None
    xs = leaf(3)
    ys = revstep.repeat(torch.sin, xs=xs, backend="torch")
    torch.testing.assert_close(torch.autograd.grad(ys.sum(), xs)[0], xs.cos())


@pytest.mark.parametrize("backend", ["c", "torch"])
@pytest.mark.parametrize("every", [1, 3])
def test_a_list_gets_what_each_step_appends(backend, every):
    u, k, results = leaf(5), leaf(), []
    for repeat in (plain_repeat, functools.partial(revstep.repeat, backend=backend)):
        m = types.SimpleNamespace(u=u, n=0, seen=[u], pairs=[])

        def step(m=m):
            m.u = move(m.u, k) + m.n
            m.seen.append(m.u)
            m.pairs.append({"ends": (m.u[0], m.u[-1])})
            m.seen.append(m.u * 2)
            m.n += 1
            return m.u.sum()

        seen = m.seen
        ys = repeat(step, steps=7, every=every)
        assert m.seen is seen
        total = (torch.stack(seen).cumsum(0).sin().sum() + ys.sum()) * m.pairs[2]["ends"][1]
        results.append((ys, seen, m.pairs, torch.autograd.grad(total, (u, k))))
    torch.testing.assert_close(*results)


class Faulty:
    shared = 0

    def __init__(self, fault):
        self.fault = fault
        self.u, self.late, self.n, self.t = torch.ones(3), torch.ones(3), 0, torch.tensor(0)
        self.view, self.array, self.history = self.u[1:], np.zeros(1), []
        self.leaf, self.count = leaf(3), itertools.count()

    def advance(self):
        self.t += 1
        self.fault(self)


def counts_later(self):
    self.u += 1
    if self.t > 2:
        self.n += 1


def counts_in_its_class(self):
    Faulty.shared += 1


def rebinds_later(self):
    if self.t > 2:
        self.late = self.late + 1


def replaces_an_object(self):
    self.other = types.SimpleNamespace(u=self.u + 1)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (counts_later, r"changes `self\.n` from 0 to 1, but not at its first call"),
        (counts_in_its_class, r"changes `Faulty\.shared`"),
        (lambda m: m.array.__iadd__(1), "changes `array`"),
        (lambda m: next(m.count), "uses up `count`"),
        (lambda m: random.random(), "changes `random`"),
        (lambda m: m.history.append(float(m.t)), r"still changes `self\.history\[4\]`"),
        (lambda m: m.history.append(m.u * len(m.history)), r"still reads `self\.history` as it"),
        (lambda m: m.history.append(m.u.add_(1)[1:]), r"`self\.u`|`self\.history` cells"),
        (lambda m: m.t < 7 and m.history.append(m.u), "appends unlike things"),
        (replaces_an_object, r"still changes `self\.other` from a SimpleNamespace"),
        (rebinds_later, r"changes `self\.late`.*not at its first call.*torch\.where"),
        (lambda m: m.t > 2 and m.late.add_(1), r"into `self\.late`, but not at its first"),
        (lambda m: m.u.add_(m.view.sum()), r"`self\.u`, whose memory `self\.view` shares"),
        (lambda m: m.leaf.add_(1), r"`self\.leaf`, a leaf that requires a gradient"),
        (lambda m, total=torch.zeros(()): total.add_(1), "as a default"),  # noqa: B008
    ],
)
def test_what_cannot_be_followed_is_named(fault, message):
    with pytest.raises(RuntimeError, match=f"^repeat cannot run a step that.*{message}"):
        revstep.repeat(Faulty(fault).advance, steps=9, backend="torch")


def test_an_error_leaves_the_model_as_it_was():
    for fault in (counts_later, lambda m: (m.u.add_(1), 1 / 0)):
        model = Faulty(fault)
        u = model.u
        with pytest.raises((RuntimeError, ZeroDivisionError)):
            revstep.repeat(model.advance, steps=9, backend="torch")
        assert (model.u is u, model.u.tolist(), model.n, model.t) == (True, [1] * 3, 0, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "steps is needed"),
        ({"steps": 2, "xs": torch.ones(3)}, "xs has 3 entries"),
        ({"steps": 2, "every": 0}, "every must be from 1"),
        ({"steps": 0, "backend": "gpu"}, "backend must be one of"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        revstep.repeat(lambda *x: None, **options)


def test_under_fake_tensors():
    def run(repeat, u, k):
        fields = {"u": u}
        repeat(lambda: fields.update(u=fields["u"].sin() * k))
        return fields["u"]

    u, k = torch.rand(5), torch.rand(())
    ours = functools.partial(revstep.repeat, steps=3, backend="torch")
    graph = make_fx(lambda u, k: run(ours, u, k), tracing_mode="fake")(u, k)
    assert torch.equal(graph(u, k), run(lambda step: [step() for _ in range(3)], u, k))
