"""`revstep.compile`: a step is traced once, and nothing that it reads goes stale."""

import copy
import dataclasses
import functools
import gc
import math
import pickle
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import revstep
from revstep.compiler.frontend import tracing
from tests.loop.support import leaf, plain_loop, plain_scan, value_and_gradients

fused_loop = functools.partial(revstep.loop, backend="c")
fused_scan = functools.partial(revstep.scan, backend="c")


@pytest.fixture
def traces(monkeypatch):
    """A list with an item for each call of a loop that has traced its step."""
    seen, trace_step = [], tracing.trace_step

    def counted(*args, **options):
        seen.append(None)
        return trace_step(*args, **options)

    monkeypatch.setattr(tracing, "trace_step", counted)
    return seen


def assert_same(ours, theirs, inputs):
    """Two functions of no arguments agree in values, gradients and the random state."""
    found, expected = (
        value_and_gradients(lambda _, run=run: run(), None, inputs, lambda result: result)
        for run in (ours, theirs)
    )
    torch.testing.assert_close(found, expected, rtol=1e-11, atol=1e-11)


def check(fast, step, u, *args, wrt=(), loop=fused_loop, steps=3):
    tensors = [u, *wrt, *(a for a in args if isinstance(a, torch.Tensor) and a.requires_grad)]
    assert_same(
        lambda: loop(fast, u, *args, steps=steps),
        lambda: plain_loop(step, u, *args, steps=steps),
        tensors,
    )


def diffuse(u, kappa):
    """Most steps here end in this, and so share two kernels."""
    return u + kappa * (u.roll(1) - u).tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(leaf(7).detach())
        self.register_buffer("scale", leaf(7).detach())
        self.register_parameter("bias", None)

    def forward(self, u):
        kappa = self.rate.sigmoid() * self.scale
        if self.bias is not None:
            kappa = kappa + self.bias
        return diffuse(u, kappa if self.training else 2 * kappa)


class Decorated(Model):
    @revstep.compile
    def forward(self, u):
        return Model.forward(self, u)


class Holder(Model):
    def __init__(self):
        super().__init__()
        self.fast = revstep.compile(self.forward)


@revstep.compile
def decorated(u, kappa):
    return diffuse(u, kappa)


def test_a_step_is_traced_once_for_each_form(traces):
    fast = revstep.compile(diffuse)
    for steps in (3, 3, 5, 2):
        check(fast, diffuse, leaf(7), leaf(7), steps=steps)
    assert len(traces) == 1
    for _ in range(2):
        check(fast, diffuse, leaf(7), leaf(7, requires_grad=False))
        check(fast, diffuse, leaf(14)[::2], leaf(7))
        check(fast, diffuse, leaf(7), leaf())
        with torch.no_grad():
            assert not fused_loop(fast, leaf(7), leaf(7), steps=2).requires_grad
    assert len(traces) == 5


def test_a_step_may_count_its_calls():
    calls = []

    def step(u, kappa):
        calls.append(u.shape)
        return diffuse(u, kappa)

    fast = revstep.compile(step)
    for steps in (1, 3):
        for _ in range(2):
            check(fast, diffuse, leaf(7), leaf(7), steps=steps)
        calls.clear()
        check(fast, diffuse, leaf(7), leaf(7), steps=steps)
        assert not calls


@pytest.mark.parametrize("change", [1, 0.5])
def test_a_step_that_computes_with_what_it_changes_is_still_refused(change):
    t = 0

    def step(u):
        nonlocal t
        t += change
        return u * t

    with pytest.raises(RuntimeError, match="changes from one call to the next"):
        fused_loop(revstep.compile(step), leaf(7), steps=3)


class Clocked:
    def __init__(self):
        self.n, self.generator = 0, torch.Generator()

    def counting(self, u, kappa):
        self.n += 1
        return diffuse(u, kappa * self.n)

    def seeding(self, u, kappa):
        self.generator.manual_seed(3)
        return diffuse(u, kappa * torch.rand(7, generator=self.generator))


@pytest.mark.filterwarnings("ignore:revstep")
@pytest.mark.parametrize("name", ["counting", "seeding"])
def test_a_single_step_that_computes_with_what_it_changes_is_not_reused(name):
    fast, step = revstep.compile(getattr(Clocked(), name)), getattr(Clocked(), name)
    for _ in range(3):
        check(fast, step, leaf(7), leaf(7), steps=1, loop=revstep.loop)


class Cached:
    def __init__(self):
        self.dt, self.cache = None, {}

    def in_attributes(self, u, kappa, dt):
        if self.dt != dt:
            self.dt, self.decay = dt, torch.ones(7) * dt
        return diffuse(u, kappa * self.decay)

    def in_a_dict(self, u, kappa, dt):
        if self.cache.get("dt") != dt:
            self.cache.update(dt=dt, decay=torch.ones(7) * dt)
        return diffuse(u, kappa * self.cache["decay"])


@pytest.mark.filterwarnings("ignore:revstep")
@pytest.mark.parametrize("name", ["in_attributes", "in_a_dict"])
def test_a_step_may_keep_a_cache_for_its_last_arguments(traces, name):
    fast, step = revstep.compile(getattr(Cached(), name)), getattr(Cached(), name)
    for dt in (0.5, 0.5, 0.5, 0.25, 0.5, 0.5):
        check(fast, step, leaf(7), leaf(7), dt, loop=revstep.loop)
    traces.clear()
    check(fast, step, leaf(7), leaf(7), 0.5)
    assert not traces


@pytest.mark.filterwarnings("ignore:revstep")
def test_a_plain_call_may_refill_a_compiled_steps_cache():
    step = Cached().in_attributes
    fast = revstep.compile(step)
    for dt in (0.5, 0.5, 0.25):
        step(leaf(7), leaf(7), dt)
        check(fast, step, leaf(7), leaf(7), 0.5, loop=revstep.loop)


def test_captured_python_values_are_fixed():
    scale, options = 0.5, {"power": 2}
    kappa = leaf(7)
    fast = revstep.compile(lambda u: diffuse(u, scale * kappa ** options["power"]))
    for scale, options["power"] in ((0.5, 2), (3.0, 4)):  # noqa: B007
        check(fast, lambda u: diffuse(u, 0.5 * kappa**2), leaf(7), wrt=[kappa])


def test_parameters_are_read_at_every_call(traces):
    model = Model()
    fast = revstep.compile(model)
    changes = (
        lambda: None,
        lambda: model.load_state_dict(Model().state_dict()),
        lambda: model.rate.data.mul_(2),
        lambda: setattr(model.rate, "data", leaf(7).detach()),
        lambda: setattr(model, "rate", nn.Parameter(leaf(7))),
        lambda: model.load_state_dict(Model().state_dict(), assign=True),
        lambda: model.float().double(),
    )
    for change in changes:
        change()
        check(fast, model, leaf(7), wrt=[model.rate])
    optimiser = torch.optim.SGD(fast.parameters(), lr=0.1)
    for _ in range(2):
        fused_loop(fast, leaf(7), steps=3).square().sum().backward()
        optimiser.step()
        check(fast, model, leaf(7), wrt=[model.rate])
    assert len(traces) == 1


def test_what_else_changes_a_module_has_it_traced_again():
    model = Model()
    fast = revstep.compile(model)
    changes = (
        lambda: None,
        model.eval,
        model.train,
        lambda: model.rate.requires_grad_(False),
        lambda: model.rate.requires_grad_(True),
        lambda: setattr(model, "bias", nn.Parameter(leaf(7))),
        lambda: model.register_forward_pre_hook(lambda module, args: (2 * args[0],)),
        lambda: nn.utils.parametrize.register_parametrization(model, "rate", nn.Softplus()),
    )
    for change in changes:
        change()
        check(fast, model, leaf(7), wrt=[p for p in model.parameters() if p.requires_grad])


def test_functional_call(traces):
    model = Model()
    fast = revstep.compile(model)

    class Rollout(nn.Module):
        def __init__(self, run, step):
            super().__init__()
            self.run, self.model, self.step = run, model, [step]

        def forward(self, u):
            return self.run(self.step[0], u, steps=3)

    u = leaf(7)
    for _ in range(3):
        base = leaf(7)
        ours, theirs = (
            lambda run=run, step=step, base=base: torch.func.functional_call(
                Rollout(run, step), {"model.rate": 2 * base}, u
            )
            for run, step in ((fused_loop, fast), (plain_loop, model))
        )
        assert_same(ours, theirs, [u, base])
    assert len(traces) == 1


def test_rebound_variables_are_followed(traces):
    a = b = leaf(7)
    held = {"list": [leaf(7)]}

    def step(u):
        return diffuse(u, a * b.cos() + sum(held["list"]))

    fast = revstep.compile(step)
    for expected, length in ((1, 1), (2, 1), (2, 1), (3, 2)):
        held = {"list": [leaf(7) for _ in range(length)]}
        check(fast, step, leaf(7), wrt=[a, b, *held["list"]])
        assert len(traces) == expected
        a, b = leaf(7), leaf(7)  # they are no longer one tensor


def test_parameters_may_be_tied_later():
    pair = nn.ParameterList([leaf(7), leaf(7)])

    def step(u):
        return diffuse(u, sum(pair.parameters()))

    fast = revstep.compile(step)
    check(fast, step, leaf(7), wrt=list(pair))
    pair[1] = pair[0]
    check(fast, step, leaf(7), wrt=[pair[0]])


def test_a_tensor_in_the_place_of_a_captured_number_gets_its_gradient():
    kappa, field = 0.1, leaf(7)

    def step(u):
        return diffuse(u, kappa * field)

    fast = revstep.compile(step)
    check(fast, step, leaf(7), wrt=[field])
    kappa = leaf()
    check(fast, step, leaf(7), wrt=[field, kappa])


class Defaults:
    scale = 0.5


def with_scale(value, scale):
    value.scale = scale
    return value


def assign(options, tensor):
    options.scale = tensor


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: with_scale(Defaults(), 0.2), lambda o: o.scale, assign),
        (Defaults, lambda o: o.scale, assign),
        (lambda: with_scale(Defaults(), np.ones(7)), lambda o: torch.as_tensor(o.scale), assign),
        (lambda: with_scale(Defaults(), 0.2), lambda o, name="scale": getattr(o, name), assign),
        (lambda: {"scale": 0.2}, lambda o: o["scale"], lambda o, t: o.update(scale=t)),
        (lambda: {"n": 1}, lambda o: o.get("scale", 0.2), lambda o, t: o.update(scale=t)),
        (lambda: [0.2], lambda o: o[0], lambda o, t: o.__setitem__(0, t)),
        (lambda: [lambda: 0.2], lambda o: o[-1](), lambda o, t: o.append(lambda: t)),
    ],
    ids=["float", "default", "array", "computed name", "entry", "new entry", "item", "term"],
)
def test_a_tensor_may_come_into_an_object_that_held_none(traces, make, read, change):
    options, scale = make(), leaf(7)

    def step(u, kappa):
        return diffuse(u, kappa * read(options))

    fast = revstep.compile(step)
    for _ in range(2):
        check(fast, step, leaf(7), leaf(7))
    change(options, scale)
    check(fast, step, leaf(7), leaf(7), wrt=[scale])
    assert len(traces) == 2


class Trained(Model):
    def __init__(self):
        super().__init__()
        self.losses, self.metrics = [0.5], {0: [0.5]}

    def forward(self, u, name):
        return diffuse(u, getattr(self, name))  # this could reach anything, even `__init__`


def test_records_that_the_step_does_not_read_need_no_new_trace(traces):
    model = Trained()
    fast = revstep.compile(model)
    for model.epoch in range(3):
        check(fast, model, leaf(7), "rate", wrt=[model.rate])
        model.losses.append(0.5)
        model.metrics[model.epoch + 1] = [0.5]
    assert len(traces) == 1


def test_a_tensor_may_come_where_there_was_none(traces):
    options = Defaults()
    options.forcing, options.sources = None, []

    def step(u, kappa):
        if options.forcing is not None:
            kappa = kappa * options.forcing
        return diffuse(u, sum(options.sources, kappa))

    fast, source = revstep.compile(step), leaf(7)
    check(fast, step, leaf(7), leaf(7))
    options.sources.append(source)
    check(fast, step, leaf(7), leaf(7), wrt=[source])
    options.forcing, options.sources = source, []
    for _ in range(2):
        check(fast, step, leaf(7), leaf(7), wrt=[source])
    assert len(traces) == 3


def test_float_arguments_need_no_new_trace(traces):
    kappa = leaf(7)

    def step(u, dt, dx):
        return (0.5 * dt) * diffuse(u, kappa * (dt / dx**2)) - dx

    fast = revstep.compile(step)
    for dt, dx in ((0.5, 0.5), (0.2, 1.5), (0.0, -2.0), (0.2, 0.2)):
        check(fast, step, leaf(7), dt, dx, wrt=[kappa])
    assert len(traces) == 1


@pytest.mark.parametrize(
    "factor",
    [
        lambda dt: 1.0 if dt > 0.3 else 2.0,
        lambda dt: 1.0 if isinstance(dt, float) and dt > 0.3 else 2.0,
        lambda dt: 1.0 if type(dt) is float and dt > 0.3 else 2.0,
        lambda dt: math.sqrt(dt),
        lambda dt: float(np.sin(dt)),
        lambda dt: len(torch.arange(0, 1, dt)),
        lambda dt: torch.tensor(dt).item(),
    ],
)
def test_any_other_use_of_a_float_is_traced_again(factor):
    def step(u, kappa, dt):
        return diffuse(u, kappa * factor(dt))

    fast = revstep.compile(step)
    for dt in (0.2, 0.4, 0.2):
        check(fast, step, leaf(7), leaf(7), dt)


def test_a_float_that_decides_the_kernel_is_not_taken_for_a_scalar():
    def step(u, p):
        return u / u.norm(p)

    fast = revstep.compile(step)
    for p in (2.0, 1.0):
        check(fast, step, leaf(7), p)


@pytest.mark.filterwarnings("ignore:revstep")
@pytest.mark.parametrize(
    "step",
    [
        lambda u, k, p: diffuse(u, nn.functional.dropout(k, p)),
        lambda u, k, p: diffuse(torch.alpha_dropout(u, p, True), k),
    ],
    ids=["hoisted", "varying"],
)
def test_a_dropout_may_start_from_zero(step):
    fast = revstep.compile(step)
    for p in (0.0, 0.5):
        check(fast, step, leaf(7), leaf(7), p, loop=revstep.loop)


def test_no_symbol_is_left_in_the_users_objects():
    model = Model()
    model.dt = 0.5

    def step(u, dt):
        model.dt = dt
        return diffuse(u, model.rate * dt)

    check(revstep.compile(step), step, leaf(7), 0.5, wrt=[model.rate])
    assert type(model.dt) is float


@dataclasses.dataclass
class Options:
    kappa: torch.Tensor
    scale: float
    table: np.ndarray


def test_all_that_is_in_an_argument_is_read_at_every_call(traces):
    def step(u, options, more, function):
        table = torch.from_numpy(options.table)
        return diffuse(u, function(options.kappa * options.scale + table) * more["n"][0])

    fast = revstep.compile(step)
    table = np.ones(7)
    cases = [(1.0, 1, 1, 1), (1.0, 1, 1, 1), (2.0, 1, 1, 1), (1.0, 2, 1, 1), (1.0, 1, 2, 1)]
    for scale, entry, n, c in [*cases, (1.0, 1, 1, 2)]:
        table[3] = entry
        options = Options(leaf(7), scale, table)
        check(fast, step, leaf(7), options, {"n": [n]}, lambda k, c=c: k + c, wrt=[options.kappa])
    assert len(traces) == 5


MATRIX = np.arange(49.0).reshape(7, 7) / 49
RECORDS = np.array([(0.1,), (0.2,)], dtype=[("scale", "f8")])


@pytest.mark.parametrize(
    ("read", "first", "second"),
    [
        (lambda a: a.scale, Defaults(), with_scale(Defaults(), 0.2)),
        (lambda a: a.scale, with_scale(torch.ones(1), 0.1), with_scale(torch.ones(1), 0.2)),
        (lambda a: float(a[0, 1]), MATRIX, MATRIX.T),
        (lambda a: float(a["scale"]), RECORDS[0], RECORDS[1]),
    ],
    ids=["default", "tensor", "transpose", "record"],
)
def test_arguments_that_hardly_differ_are_told_apart(traces, read, first, second):
    def step(u, kappa, options):
        return diffuse(u, kappa * read(options))

    fast = revstep.compile(step)
    for options in (first, first, first, second, second):
        check(fast, step, leaf(7), leaf(7), options)
    assert len(traces) == 2


@pytest.mark.parametrize(
    "step",
    [
        lambda u, k, i: diffuse(u, k * i.item()),
        lambda u, k, i: diffuse(u, k if i > 1 else -k),
        lambda u, k, i: diffuse(u, k) * u[i],
        lambda u, k, i: diffuse(u, k) * u[i[None]],
    ],
)
def test_values_that_went_into_the_trace_are_compared(step):
    fast, index = revstep.compile(step), torch.tensor(1)
    for value in (1, 2, 1):
        index.data.fill_(value)
        check(fast, step, leaf(7), leaf(7), index)


def test_hoisted_work_of_every_kind_is_done_again(traces):
    def step(u, kappa):
        with torch.no_grad():
            weight = kappa.abs()
        source = kappa * weight
        source[1:] += u[:-1]
        first, _ = kappa.unbind()[:2]
        return diffuse(source, kappa.expand_as(u) * u.new_tensor(2.0)) * first.to(u)

    fast = revstep.compile(step)
    for _ in range(3):
        check(fast, step, leaf(7), leaf(7))
    assert len(traces) == 1


def scaled_in_place(kappa, dt):
    return kappa * torch.as_tensor(np.ones(7)).mul_(dt)


def filled_later(convert, kappa, dt):
    array = np.ones(7)
    shared = convert(array)
    before = shared * kappa
    array[:] = 0.5
    return before * shared * dt


@pytest.mark.parametrize(
    "factor",
    [
        scaled_in_place,
        functools.partial(filled_later, torch.as_tensor),
        functools.partial(filled_later, torch.from_numpy),
    ],
)
def test_memory_that_an_array_and_a_tensor_share_may_be_written(factor):
    def step(u, kappa, dt):
        return diffuse(u, factor(kappa, dt))

    fast = revstep.compile(step)
    for dt in (1.0, 0.5, 0.5):
        check(fast, step, leaf(7), leaf(7), dt)


def test_the_step_may_catch_an_error_that_later_values_cause():
    def step(u, kappa, tau):
        try:
            kappa = torch.linalg.cholesky(kappa.diag()).diag() * (1 / tau)
        except (torch.linalg.LinAlgError, ZeroDivisionError):
            kappa = 2 * kappa
        return diffuse(u, kappa)

    fast = revstep.compile(step)
    for sign, tau in ((1, 0.5), (1, 0.5), (-1, 0.5), (1, 0.0)):
        check(fast, step, leaf(7), sign * leaf(7).exp(), tau)


def test_scan_with_nested_values_and_checks(traces):
    def step(state, x, kappa):
        assert (state["v"] < 50).all()
        u = diffuse(state["u"], kappa)
        return {"v": state["v"] + x, "u": u}, {"last": u[0]}

    fast = revstep.compile(step)
    for count, every in ((4, 1), (6, 2)):
        u, v, xs, kappa = inputs = [leaf(7), leaf(7), leaf(count, 7), leaf(7)]
        ours, theirs = (
            functools.partial(scan, f, {"u": u, "v": v}, xs, kappa, every=every)
            for scan, f in ((fused_scan, fast), (plain_scan, step))
        )
        assert_same(ours, theirs, inputs)
        assert list(ours()[0]) == ["v", "u"]
    assert len(traces) == 1
    with pytest.raises(AssertionError):
        fused_scan(fast, {"u": u, "v": v}, xs + 100, kappa)


def test_leaves_that_share_memory_are_still_refused():
    def step(state):
        state[0].mul_(2)
        return state

    fast, u = revstep.compile(step), torch.ones(7)
    fused_loop(fast, (u, u.clone()), steps=2)
    with pytest.raises(RuntimeError, match="shares its memory"):
        fused_loop(fast, (u, u), steps=2)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, u, k):
        ctx.k = float(k)
        return u * ctx.k

    @staticmethod
    def backward(ctx, g):
        return g * ctx.k * 2, None


@pytest.mark.filterwarnings("ignore:revstep")
@pytest.mark.parametrize(
    ("step", "count"),
    [
        (lambda u, k: diffuse(u.sort().values, k), 1),
        (lambda u, k: diffuse(u, k) + torch.randn_like(u), 1),
        (lambda u, k: Scaled.apply(diffuse(u, k), k.detach()[0]), 1),
        (lambda u, k: diffuse(u, k) if u.sum() > 0 else -u * k, 3),
    ],
    ids=["partial", "noise", "function", "unfused"],
)
def test_other_executors(traces, step, count):
    fast = revstep.compile(step)
    for _ in range(3):
        check(fast, step, leaf(7), leaf(7), loop=revstep.loop)
    assert len(traces) == count


@pytest.mark.parametrize(
    "step",
    [
        diffuse,
        lambda u, kappa: (diffuse(u, kappa), u[0]),
        lambda u, kappa: {"sum": diffuse(u, kappa).sum()},
    ],
)
def test_called_directly_it_is_one_step(traces, step):
    fast = revstep.compile(step)
    for _ in range(2):
        u, kappa = leaf(7), leaf(7)
        ours, theirs = (functools.partial(f, u, kappa=kappa) for f in (fast, step))
        assert_same(ours, theirs, [u, kappa])
    assert len(traces) == 1


@pytest.mark.parametrize("backend", ["c", "torch"])
def test_inside_another_step_it_is_part_of_that(traces, backend):
    loop = functools.partial(revstep.loop, backend=backend)
    check(lambda u, k: decorated(u, k), diffuse, leaf(7), leaf(7), loop=loop)
    assert len(traces) == (backend == "c")


def test_methods_keep_their_objects_apart(traces):
    models = [Decorated(), Decorated().eval()]
    for model in models * 2:
        plain = functools.partial(Model.forward, model)
        check(model, plain, leaf(7), wrt=[model.rate])
        check(model.forward, plain, leaf(7), wrt=[model.rate])
        u = leaf(7)
        assert_same(functools.partial(model, u), functools.partial(plain, u), [u, model.rate])
    assert len(traces) == 6


@dataclasses.dataclass(slots=True)
class SlottedOptions:
    scale: float
    calls: int


@pytest.mark.parametrize("cls", [SlottedOptions, types.SimpleNamespace])
def test_a_captured_object_does_not_inherit_the_traces_of_its_address(traces, cls):
    options = cls(scale=0.0, calls=0)

    def step(u, kappa):
        options.calls += 1
        return diffuse(u, options.scale * kappa)

    fast = revstep.compile(step)
    for scale in (0.1, 0.1, 0.2):
        options.scale = scale  # which is all that shows of a new object in the old one's memory
        check(fast, step, leaf(7), leaf(7))
    assert len(traces) == 2


def test_an_object_with_slots_does_not_inherit_the_traces_of_its_address():
    @dataclasses.dataclass(slots=True)
    class Slotted:
        scale: float

        @revstep.compile
        def step(self, u, kappa):
            return diffuse(u, self.scale * kappa)

    model = Slotted(0.0)
    for scale in (0.1, 0.2):
        model.scale = scale  # which is all that shows of a new object in the old one's memory
        check(model.step, lambda u, k, scale=scale: diffuse(u, scale * k), leaf(7), leaf(7))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_uses_its_own_parameters(duplicate):
    holder = Holder()
    check(holder.fast, holder, leaf(7), wrt=[holder.rate])
    other = duplicate(holder)
    other.rate.data += 1
    check(other.fast, other, leaf(7), wrt=[other.rate])
    fast = duplicate(revstep.compile(Model()))
    check(fast, fast.module, leaf(7), wrt=[fast.module.rate])
    assert duplicate(decorated) is decorated
    method = duplicate(Decorated().forward)
    assert method(leaf(7)).requires_grad


@pytest.mark.long
def test_transforms_and_second_derivatives(traces):
    model = Model()
    fast = revstep.compile(model)
    u, tangent = leaf(7).detach(), leaf(7).detach()

    def derivatives(run, step, rate):
        def loss(rate):
            with nn.utils.stateless._reparametrize_module(model, {"rate": rate}):
                return run(step, u, steps=3).square().sum()

        rate = rate.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(loss(rate), rate, create_graph=True)
        return (
            torch.autograd.grad(gradient, rate, tangent),
            torch.func.grad(loss)(rate),
            torch.func.jvp(loss, (rate,), (tangent,)),
            torch.vmap(loss)(torch.stack([rate, tangent])),
        )

    for _ in range(2):
        rate = leaf(7).detach()
        ours, theirs = derivatives(fused_loop, fast, rate), derivatives(plain_loop, model, rate)
        torch.testing.assert_close(ours, theirs)
    assert len(traces) == 4


@pytest.mark.long
def test_under_torch_compile():
    def run(u, kappa):
        return decorated(fused_loop(decorated, u, kappa, steps=3), kappa)

    compiled = torch.compile(run, backend="aot_eager")
    for _ in range(2):
        u, kappa = leaf(7), leaf(7)
        ours = functools.partial(compiled, u, kappa)
        assert_same(ours, functools.partial(plain_loop, diffuse, u, kappa, steps=4), [u, kappa])


def test_threads_share_a_step():
    def error(seed):
        noise = torch.Generator().manual_seed(seed)
        u, kappa = (leaf(7, generator=noise) for _ in range(2))
        ours, theirs = (
            torch.autograd.grad(run(step, u, kappa, steps=3).sum(), kappa)[0]
            for run, step in ((fused_loop, decorated), (plain_loop, diffuse))
        )
        return float((ours - theirs).abs().max())

    with ThreadPoolExecutor(4) as threads:
        assert max(threads.map(error, range(100))) < 1e-11


def test_no_tensor_is_kept_alive():
    holder = Holder()
    u = leaf(7)
    for _ in range(4):
        result = fused_loop(holder.fast, u, steps=3)
        result.sum().backward()
    old = [weakref.ref(tensor) for tensor in (u, result, holder.rate)]
    holder.rate = nn.Parameter(leaf(7))
    del u, result
    assert [tensor() for tensor in old] == [None] * 3
    module = weakref.ref(holder)
    del holder
    gc.collect()
    assert module() is None


def test_the_other_calls_take_it(traces):
    u, kappa = leaf(7), leaf(7)
    assert repr(revstep.explain(decorated, u, kappa, steps=3)) == repr(
        revstep.explain(diffuse, u, kappa, steps=3)
    )
    check(decorated, diffuse, u, kappa)
    revstep.release_memory()
    check(decorated, diffuse, u, kappa)

    state = {"u": u}

    def advance():
        state["u"] = diffuse(state["u"], kappa)

    revstep.repeat(revstep.compile(advance), steps=3, backend="c")
    torch.testing.assert_close(state["u"], plain_loop(diffuse, u, kappa, steps=3))


def test_what_is_no_step_is_refused():
    for value in (3, Model):
        with pytest.raises(TypeError, match="a function or a module"):
            revstep.compile(value)
    assert revstep.compile(decorated) is decorated
