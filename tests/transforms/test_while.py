"""`while_loop` under the transforms and the compiler, against the plain loop of each member."""

import functools

import pytest
import torch
from torch import func
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import revstep
from revstep import Tape
from tests.loop.support import leaf, plain_while
from tests.support import slow_are_long


def is_positive(state, rate):
    return state[1] > 0


def drain(state, rate):
    """One more step than the loop's own would take the root of a negative number."""
    u, level = state
    u = u + 0.1 * level.sqrt() * (rate * u.roll(1)).tanh()
    return u, level - 0.2 - 0.1 * u.square().mean().tanh()


def partly_fused(state, rate):
    u, level = drain(state, rate)
    return u.sort().values, level


EXECUTORS = {"compiled": (drain, "c"), "partial": (partly_fused, "c"), "eager": (drain, "torch")}


def simulate(solver, step, u, level, rate):
    u, level = solver(is_positive, step, (u, level), rate)
    return u.sin() * (1 + level)


def ours_and_plain(step, backend, **options):
    solver = functools.partial(revstep.while_loop, backend=backend, **options)
    return (functools.partial(simulate, each, step) for each in (solver, plain_while))


def problem(level, device="cpu"):
    level = torch.tensor(level, dtype=torch.float64, device=device)
    return leaf(*level.shape, 7, device=device).detach(), level, leaf(7, device=device).detach()


def total(f):
    return lambda *inputs: f(*inputs).square().sum()


def by_member(f, axes):
    """`vmap` as a Python loop."""

    def mapped(*inputs):
        size = len(inputs[axes.index(0)])
        pairs = list(zip(inputs, axes, strict=True))
        rows = [f(*(x if axis is None else x[i] for x, axis in pairs)) for i in range(size)]
        if isinstance(rows[0], tuple):
            return tuple(map(torch.stack, zip(*rows, strict=True)))
        return torch.stack(rows)

    return mapped


def along_cosines(f):
    return lambda *inputs: func.jvp(f, inputs, tuple(x.cos() for x in inputs))


def through_autograd(f, order=1):
    def gradients(*inputs):
        inputs = [x.clone().requires_grad_() for x in inputs]
        value = total(f)(*inputs)
        for _ in range(order):
            found = torch.autograd.grad(value, inputs, create_graph=order > 1)
            value = sum(gradient.sin().sum() for gradient in found)
        return found

    return gradients


def grad(f):
    return func.grad(total(f), (0, 1, 2))


TRANSFORMS = {
    "grad": grad,
    "jvp": along_cosines,
    "jacrev": lambda f: func.jacrev(f, 2),
    "jacfwd": lambda f: func.jacfwd(f, 2),
    "jvp of grad": lambda f: along_cosines(grad(f)),
    "create_graph": lambda f: through_autograd(f, 2),
    "checkpoint": lambda f: through_autograd(functools.partial(checkpoint, f, use_reentrant=False)),
}


@pytest.mark.parametrize("executor", slow_are_long(EXECUTORS, ["partial"]))
@pytest.mark.parametrize("name", slow_are_long(TRANSFORMS, ["jacfwd", "jvp of grad"]))
def test_derivatives(name, executor):
    ours, plain = map(TRANSFORMS[name], ours_and_plain(*EXECUTORS[executor], tape=Tape(slots=2)))
    inputs = problem(1.3)
    torch.testing.assert_close(ours(*inputs), plain(*inputs))


AXES = (0, 0, None)
BATCHED = {
    "vmap": lambda vmap, f: vmap(f, AXES),
    "vmap of grad": lambda vmap, f: vmap(grad(f), AXES),
    "grad of vmap": lambda vmap, f: grad(vmap(f, AXES)),
    "backward of vmap": lambda vmap, f: through_autograd(vmap(f, AXES)),
    "jvp of vmap": lambda vmap, f: along_cosines(vmap(f, AXES)),
}


@pytest.mark.filterwarnings("error:revstep")
@pytest.mark.parametrize("levels", [[0.9, 0.1, 1.4], [0.5, -1.0, 1.1]], ids=["some", "zero"])
@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", BATCHED)
def test_each_member_stops_at_its_own_step(name, executor, levels):
    ours, plain = ours_and_plain(*EXECUTORS[executor])
    inputs = problem(levels)
    expected = BATCHED[name](by_member, plain)(*inputs)
    torch.testing.assert_close(BATCHED[name](torch.vmap, ours)(*inputs), expected)


@pytest.mark.parametrize("tape", [None, Tape(slots=2)], ids=["growing", "2 slots"])
def test_members_on_each_back_end(target, tape):
    ours, plain = ours_and_plain(drain, target.backend, tape=tape)
    inputs = problem([0.5, -1.0, 1.1], target.device)
    expected = grad(by_member(plain, AXES))(*inputs)
    torch.testing.assert_close(grad(torch.vmap(ours, AXES))(*inputs), expected)


@pytest.mark.parametrize("backend", ["c", "torch"])
def test_nested_batches_over_a_captured_tensor(backend):
    def simulate(solver, u, decay):
        return solver(lambda u: u.norm() > 0.5, lambda u: decay.sqrt() * u.roll(1), u)

    def run(vmap, solver):
        f = functools.partial(simulate, solver)
        return func.grad_and_value(total(vmap(vmap(f, (0, None)), (None, 0))), (0, 1))(u, decays)

    u = leaf(3, 5).detach() * torch.tensor([[1.0], [0.01], [3.0]])
    decays = torch.tensor([0.3, 0.6], dtype=torch.float64)
    ours = run(torch.vmap, functools.partial(revstep.while_loop, backend=backend))
    torch.testing.assert_close(ours, run(by_member, plain_while))


@pytest.mark.parametrize("backend", ["c", "torch"])
def test_one_member_past_max_steps_is_an_error(backend):
    ours, _ = ours_and_plain(drain, backend, max_steps=3)
    with pytest.raises(RuntimeError, match="max_steps=3"):
        torch.vmap(ours, AXES)(*problem([0.1, 1.9, 0.3]))


@revstep.custom_op("revstep_tests::drained")
def drained(u, level, rate):
    return simulate(revstep.while_loop, drain, u, level, rate)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_under_the_compiler_each_call_has_its_own_count(fullgraph):
    ours, plain = ours_and_plain(drain, "c")
    f = drained if fullgraph else ours
    compiled = torch.compile(lambda *inputs: f(*inputs), fullgraph=fullgraph, backend="aot_eager")
    for level in (0.7, 1.5):
        inputs = problem(level)
        actual, expected = (through_autograd(each)(*inputs) for each in (compiled, plain))
        torch.testing.assert_close(actual, expected)


def test_a_tracer_is_refused():
    ours, _ = ours_and_plain(drain, "auto")
    with pytest.raises(NotImplementedError, match=r"depends on values; .*custom_op"):
        make_fx(lambda *inputs: ours(*inputs))(*problem(0.7))
