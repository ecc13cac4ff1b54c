"""A step that can store nothing runs with few checks, and loses none of their guarantees."""

import enum
import functools
import heapq
import operator
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import revstep
from revstep.compiler.frontend.recording import Recorder
from revstep.core import torch_private
from revstep.eager import graph, log, purity
from revstep.eager.replay import ReplayStepper
from revstep.runtime.call import Call
from tests.loop.support import TAPES, assert_drop_in, leaf, loop, scan, value_and_gradients
from tests.loop.test_drop_in import diffuse

STEPS = 23
ZERO = torch.tensor(0)


@pytest.fixture(autouse=True)
def short_chains(monkeypatch):
    monkeypatch.setattr(log, "_MOST_LIGHT_STEPS", 5)


@pytest.fixture
def calls(monkeypatch):
    """`calls(owner, name)` is a list that gets the grad mode at each call of that function."""

    def watch(owner, name):
        seen, function = [], getattr(owner, name)

        def watched(*args, **kwargs):
            seen.append(torch.is_grad_enabled())
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, watched)
        return seen

    return watch


@pytest.fixture
def walks(monkeypatch):
    """A list that grows whenever a forward pass reads a step's graph."""
    seen, step_graph = [], graph.step_graph

    def watched(*args):
        if not torch_private.in_backward():
            seen.append(args[1])
        return step_graph(*args)

    monkeypatch.setattr(graph, "step_graph", watched)
    return seen


def counted(advance):
    """A step on `(u, t)`, where `advance(u, t)` is the next `u`."""
    return lambda state: (advance(*state), state[1] + 1)


def test_one_graph_is_read_in_each_pass_and_few_are_built(calls):
    u, a = leaf(5), leaf(5)
    walks, steps = calls(graph, "step_graph"), calls(Call, "_invoke")
    backward_passes = calls(ReplayStepper, "_differentiate")
    run = functools.partial(loop, lambda u: diffuse(u, a) if u.max() > 0 else -u, u, steps=20)
    revstep.release_memory()
    last = run()
    assert steps == [True, False, True] + [False] * 18
    last.sum().backward()
    assert (len(walks), len(steps), len(backward_passes)) == (2, 41, 4)
    steps.clear()
    run()
    assert steps == [True] + [False] * 19


# What a step does to `u` at steps 9 and 17 alone, given a tensor that it uses nowhere else.
LATE = {
    "captures": lambda u, b: u * b,
    "draws": lambda u, b: u * torch.rand_like(u) * b,
    "reads the grad mode": lambda u, b: u * b if torch.is_grad_enabled() else u,
    "reads requires_grad": lambda u, b: u * b if u.requires_grad else u,
    "writes its state": lambda u, b: u.mul_(b),
    "changes layout": lambda u, b: (u * b).T.contiguous().T,
    "takes a gradient": lambda u, b: torch.autograd.grad((b * u.sin()).sum(), u, create_graph=True)[
        0
    ],
    "returns a capture": lambda u, b: b,
    "detaches": lambda u, b: u.detach() + b,
    "gives NaN": lambda u, b: u * b + torch.tensor([0, 0, 0, 0, torch.nan]),
    "does far more": lambda u, b: functools.reduce(torch.add, [b / 300] * 300, u),
}


@TAPES
@pytest.mark.parametrize("clock", [torch.int64, torch.float64], ids=["no graph", "graph"])
@pytest.mark.parametrize("name", LATE)
def test_a_branch_that_is_first_taken_late(name, clock, tape, walks):
    u, a, b, late = leaf(3, 5), leaf(5), leaf(3, 5), LATE[name]
    step = counted(lambda u, t: late(u, b) if t in (9, 17) else u + 0.1 * diffuse(u, a))
    assert_drop_in(lambda s: s(step, (u, ZERO.to(clock)), steps=STEPS), (u, a, b), tape=tape)
    assert len(walks) == 1


@TAPES
@pytest.mark.parametrize("every", [1, 4, 7, 12])
def test_results_that_come_to_need_a_gradient(every, tape):
    u, a, xs = leaf(5), leaf(5), leaf(STEPS, 5)

    def step(state, x):
        u, total, t = state
        u = u + 0.1 * diffuse(u, a) * x
        part = u.sum() if t > 9 else u.detach().sum()
        return (u, total + part, t + 1), (part, u, u.detach(), u > 0)

    state = (u, torch.zeros((), dtype=u.dtype), ZERO)
    assert_drop_in(lambda s: s(step, state, xs, every=every), (u, a, xs), scan, tape=tape)


@TAPES
@pytest.mark.parametrize("kind", ["in place", "noise", "gradient"])
def test_what_every_step_does(kind, tape, walks):
    u, a, xs = leaf(5), leaf(5), leaf(STEPS, 5)
    advance = {
        "in place": lambda u: u.add_(0.1 * a),
        "noise": lambda u: u + a * torch.randn_like(u),
        "gradient": lambda u: u - torch.autograd.grad(u.cos() @ a, u, create_graph=True)[0] / 9,
    }[kind]

    def step(u, x):
        u = advance(u)
        return u, u * x.detach() + x if kind != "in place" else u + x

    assert_drop_in(lambda s: s(step, u * 1, xs), (u, a, xs), scan, tape=tape)
    assert len(walks) == 1


@pytest.mark.parametrize("slots", [1, 4])
def test_the_tape_decides_no_bit_of_a_gradient(slots):
    u, a, b, xs = leaf(31), leaf(31), leaf(31), leaf(STEPS, 31)

    def step(state, x, b):
        u, v, before, w = state
        new = diffuse(u, a) * v.cos() + a * b * before.sin() + x * w * b
        return (new, new, u, a), (new, new, u, a, new.square())

    def gradients(tape):
        run = lambda solve: solve(step, (u,) * 4, xs, b, tape=tape)  # noqa: E731
        return value_and_gradients(run, scan, (u, a, b, xs), lambda result: result)[1]

    assert all(map(torch.equal, gradients(None), gradients(revstep.Tape(slots=slots))))


def test_a_tensor_that_is_passed_and_also_captured_late():
    u, a = leaf(5), leaf(5)

    def step(state, b):
        u, t = state
        return u + 0.1 * diffuse(u, a if t == 9 else b), t + 1

    assert_drop_in(lambda solve: solve(step, (u, ZERO), a, steps=STEPS), (u, a))


def test_a_computed_tensor_is_no_input_until_it_is_used():
    u, a = leaf(5), leaf(5)
    b = a.exp()
    b.sum().backward()  # which frees its graph
    step = counted(lambda u, t: u * b if t < 0 else u.sin())
    assert_drop_in(lambda solve: solve(step, (u, ZERO), steps=5), (u, a))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Linear(5, 5).double(), nn.Linear(5, 5).double()

    def forward(self, u):
        return self.used(u).tanh()


def test_unused_parameters_get_no_gradient_and_may_change(walks):
    model, u = Model(), leaf(5)
    _, expected, _ = assert_drop_in(lambda s: s(model, u, steps=7).sum(), [*model.parameters()])
    assert len(walks) == 1
    assert [gradient is None for gradient in expected] == [False, False, True, True]
    total = loop(model, u, steps=7).sum()
    model.unused.weight.detach().zero_()
    model.unused.requires_grad_(False)
    model.eval()
    total.backward()
    assert model.unused.weight.grad is None


@pytest.mark.parametrize("change", ["in place", "NumPy", "unfrozen", "frozen"])
def test_a_change_between_the_passes_that_alters_no_value(change):
    u, late = torch.zeros(5, requires_grad=True), torch.ones(5)
    array, frozen = np.ones(5, np.float32), torch.ones(5)
    shared, trained = torch.from_numpy(array), torch.ones(5, requires_grad=True)
    step = counted(lambda u, t: u * shared * frozen * trained * (late if t == 3 else 1))
    total = loop(step, (u, ZERO), steps=7)[0].sum()
    {
        "in place": lambda: late.mul_(2),
        "NumPy": lambda: array.fill(2),
        "unfrozen": frozen.requires_grad_,
        "frozen": lambda: trained.requires_grad_(False),
    }[change]()
    with pytest.raises(RuntimeError, match="inplace" if change == "in place" else "run again"):
        total.backward()


def test_a_late_write_to_another_tensor():
    u, frames, xs = leaf(5), torch.zeros(5), torch.zeros(9)
    with pytest.raises(RuntimeError, match="changes a captured tensor"):
        loop(counted(lambda u, t: frames.copy_(u) * u if t == 5 else u.sin()), (u, ZERO), steps=9)
    with pytest.raises(RuntimeError, match="changes xs in place"):
        scan(lambda u, x: (u * (x.add_(1) if x == 5 else x), None), u, xs + torch.arange(9))


kept = None


@pytest.mark.parametrize("place", ["global", "cell", "attribute", "item", "cache"])
def test_a_tensor_that_escapes_late_cannot_lose_its_gradient(place):
    u, model, table, cell = leaf(5), Model(), {}, None
    cached = functools.cache(lambda: model.used.bias.sin())

    def to_global(u):
        global kept
        kept = u

    def to_cell(u):
        nonlocal cell
        cell = u

    def to_attribute(u):
        model.last = u

    def to_item(u):
        table["last"] = u

    keep, read = {
        "global": (to_global, lambda: kept),
        "cell": (to_cell, lambda: cell),
        "attribute": (to_attribute, lambda: model.last),
        "item": (to_item, lambda: table["last"]),
        "cache": (lambda u: cached(), cached),
    }[place]
    loop(counted(lambda u, t: (t == 5 and keep(u), u.sin())[1]), (u, ZERO), steps=9)
    assert read().requires_grad


def test_an_escape_that_the_code_does_not_show():
    heap, push = [], heapq.heappush
    step = counted(lambda u, t: (t == 5 and push(heap, u), u.sin())[1])
    with pytest.raises(RuntimeError, match="stored a tensor outside its state"):
        loop(step, (leaf(5), ZERO), steps=9)


def test_a_late_gradient_through_earlier_steps():
    p = leaf(5)

    def advance(u, t):
        return torch.autograd.grad(u.sum(), p, create_graph=True)[0] if t == 9 else u * p

    with pytest.raises(RuntimeError, match="through earlier steps"):
        loop(counted(advance), (leaf(5), ZERO), steps=STEPS)


def test_with_nothing_to_differentiate_no_graph_is_read_after_the_first(walks):
    u, xs = torch.rand(5), torch.rand(9)
    last, ys = scan(lambda u, x: (u.mul_(x), u), u, xs)
    torch.testing.assert_close(ys, u * xs.cumprod(0)[:, None])
    assert torch.equal(last, ys[-1])
    assert len(walks) == 1


def test_a_refusal_is_remembered_unless_values_led_to_it(calls):
    switch = torch.tensor(True)

    def always(u):
        return u.sin() * u.max().item()

    def sometimes(u):
        return always(u) if switch else u.sin()

    traced = calls(Recorder, "record")
    with warnings.catch_warnings(action="ignore"):
        u = leaf(5)
        for step, count in ((always, 1), (sometimes, 3)):
            traced.clear()
            for _ in range(3):
                assert_drop_in(lambda s, step=step: s(step, u, steps=4), (u,), backend="auto")
            assert len(traced) == count
        traced.clear()
        revstep.loop(always, leaf(7), steps=4)
        assert len(traced) == 1


def by_method_wrapper(b, monkeypatch):
    get = (b,).__getitem__
    return lambda u: u * get(0)


def by_methodcaller(b, monkeypatch):
    multiply = operator.methodcaller("mul", b)
    return lambda u: multiply(u)


def by_enum(b, monkeypatch):
    kinds = enum.Enum("Kinds", "FIRST")
    kinds.FIRST.rate = b
    return lambda u: u * kinds(1).rate


def by_exception(b, monkeypatch):
    error = ValueError(b)
    return lambda u: u * error.args[0]


def by_grad(b, monkeypatch):
    holder = torch.zeros_like(b)
    holder.grad = b
    return lambda u: u * holder.grad


def by_base(b, monkeypatch):
    with torch.no_grad():
        view = b[:]
    return lambda u: u * view._base


def by_patched_method(b, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "scaled", lambda self: self * b, raising=False)
    return lambda u: u.scaled()


def by_operator(b, monkeypatch):
    library = torch.library.Library("revstep_tests", "FRAGMENT")
    library.define("scaled(Tensor u) -> Tensor")
    library.impl("scaled", lambda u: u * b, "CompositeImplicitAutograd")
    monkeypatch.setattr(by_operator, "library", library, raising=False)
    scaled = torch.ops.revstep_tests.scaled
    return lambda u: scaled(u)


def by_tree(b, monkeypatch):
    class Box:
        pass

    pytree.register_pytree_node(Box, lambda box: ([b], None), lambda leaves, _: Box())
    box = Box()
    return lambda u: u * pytree.tree_leaves(box)[0]


@pytest.mark.parametrize(
    "way",
    [
        *(by_method_wrapper, by_methodcaller, by_enum, by_exception, by_grad, by_base),
        *(by_patched_method, by_operator, by_tree),
    ],
)
def test_a_late_tensor_that_no_variable_names_gets_its_gradient(way, monkeypatch):
    u, b = leaf(5), leaf(5)
    scale = way(b, monkeypatch)
    step = counted(lambda u, t: (scale(u) if t == 9 else u).sin())
    assert_drop_in(lambda solve: solve(step, (u, ZERO), steps=STEPS)[0], (u, b))


@pytest.mark.parametrize("computed", [False, True])
def test_a_late_tensor_that_the_search_misses_is_an_error(computed, monkeypatch):
    monkeypatch.setattr(purity.Purity, "_requiring_grad", lambda self: [])
    b = 2 * leaf(5) if computed else leaf(5)
    step = counted(lambda u, t: (u * b if t == 9 else u).sin())
    result, _ = revstep.loop(step, (leaf(5), ZERO), steps=STEPS, backend="torch")
    with pytest.raises(RuntimeError, match="gradient would be"):
        result.sum().backward()


def view_under_no_grad():
    base = leaf(5)
    with torch.no_grad():
        return base[:]


@pytest.mark.parametrize("make", [view_under_no_grad, nn.UninitializedParameter])
def test_a_tensor_in_reach_may_have_no_edge_in_autograd(make):
    u, unused = leaf(5), make()
    step = counted(lambda u, t: u * unused if t < 0 else u.sin())
    assert_drop_in(lambda solve: solve(step, (u, ZERO), steps=STEPS)[0], (u,))
