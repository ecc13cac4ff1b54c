"""Leaves that pass through a step are left where they are, and nothing is copied between runs."""

import functools
import random
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import revstep
from revstep import Tape
from revstep.runtime.stepper import Stepper
from revstep.tape import plan
from tests.compiler.support import assert_fused_matches
from tests.harness.launch_plans import planned_as
from tests.loop.support import leaf, plain_loop, plain_scan, scan, value_and_gradients

pytest.importorskip("triton")

from revstep.kernels.triton.routine import Launcher
from tests.harness.compiled import compile_launches
from tests.harness.interpreted import watch

ON_TRITON = pytest.mark.omit(when=lambda fused: fused.backend == "c", because="C stores every leaf")


def runs_of(steps):
    """No stepper takes more steps in one run."""
    fixed = property(lambda self: steps, lambda self, value: None)
    return mock.patch.object(Stepper, "run_length", fixed, create=True)


def bend(u):
    return (u.roll(1, -1) - u).tanh()


def wave(state, k):
    u, before = state
    return 2 * u - before + k * bend(u), u


def linear_wave(state, k):
    u, before = state
    return 2 * u - before + k * (u.roll(1, -1) - u), u


def leapfrog(state, k):
    u, before = state
    return before + k * u * u.roll(1, -1), u


def medium(state, k):
    u, speed = state
    return u + k * speed * bend(u), speed


def history(state, k):
    u, f, older = state
    new = bend(u)
    return u + k * (23 * new - 16 * f + 5 * older), new, f


def swap(state, k):
    u, a, b = state
    return u + k * bend(u) + a, b, a


def masked(state, k):
    u, wet, count, frozen = state
    return torch.where(wet, k * bend(u), u) + count + frozen, wet, count, frozen.detach()


def state_for(step, shape=(8, 32), device="cpu"):
    u, a, b = (leaf(*shape, device=device) for _ in range(3))
    if step is masked:
        return u, a > 0, (3 * a).long(), b
    return (u, a) if step in (wave, linear_wave, leapfrog, medium) else (u, a, b)


def stored_fields(launch, cells=8 * 32):
    return sum(access.addresses.size for access in launch.accesses if access.store) / cells


@pytest.mark.interpreter
@pytest.mark.parametrize("taped", [False, True])
@pytest.mark.parametrize(
    ("step", "fields"), [(wave, 1), (medium, 1), (history, 2), (swap, 1), (masked, 1)]
)
def test_a_step_stores_only_the_leaves_that_it_computes(step, fields, taped):
    with watch() as launches, torch.set_grad_enabled(taped):
        revstep.loop(step, state_for(step), 0.1, steps=2, backend="triton")
    assert sum(map(stored_fields, launches)) == fields * 2


@pytest.mark.interpreter
@pytest.mark.parametrize("slots", [None, 1])
@pytest.mark.parametrize("step", [linear_wave, leapfrog])
def test_a_reverse_step_stores_only_the_cotangents_that_it_computes(step, slots):
    state, tape = state_for(step), Tape(slots=slots)
    with planned_as("small"), watch() as launches:
        revstep.loop(step, state, 0.1, steps=3, tape=tape, backend="triton")[0].sum().backward()
    assert stored_fields(launches[-1]) == 1


@pytest.mark.interpreter
def test_complex_leaves_pass_through():
    state = tuple(leaf(8, 32, dtype=torch.complex128) for _ in range(2))
    step = lambda s: (s[0].roll(1, 0) * s[0] - s[1], s[0])  # noqa: E731
    with watch() as launches, torch.no_grad():
        found = revstep.loop(step, state, steps=3, backend="triton")
    torch.testing.assert_close(found, plain_loop(step, state, steps=3))
    assert sum(map(stored_fields, launches)) == 3 * 2


@ON_TRITON
@pytest.mark.parametrize("steps", [1, 6])
@pytest.mark.parametrize("step", [wave, leapfrog, swap])
def test_gradients_in_short_runs(fused, step, steps):
    state, k = state_for(step, (3, 7), fused.device), leaf(device=fused.device)
    run = lambda solve: solve(step, state, 0.1 * k, steps=steps)  # noqa: E731
    whole = assert_fused_matches(run, (*state, k), fused)
    with runs_of(2):
        for tape in (Tape(), Tape(slots=2)):
            found = assert_fused_matches(run, (*state, k), fused, tape=tape)
            torch.testing.assert_close(found, whole, rtol=0, atol=0)


@ON_TRITON
def test_a_coefficient_is_not_taped_and_may_change_before_the_reverse_pass(fused):
    u, speed = state_for(medium, (3, 7), fused.device)
    report = revstep.explain(medium, (u, speed), 0.1, steps=5, backend="triton")
    assert report.tape_bytes == 5 * u.nbytes + speed.nbytes
    expected = torch.autograd.grad(plain_loop(medium, (u, speed), 0.1, steps=5)[0].sum(), u)
    last, same = revstep.loop(medium, (u, speed), 0.1, steps=5, backend="triton")
    speed.detach().zero_()
    same.detach().zero_()
    torch.testing.assert_close(torch.autograd.grad(last.sum(), u), expected)


@ON_TRITON
@pytest.mark.parametrize(("slots", "held"), [(None, "each of 9 steps"), (3, "steps at a time")])
def test_a_cut_beside_a_coefficient(fused, slots, held, monkeypatch):
    monkeypatch.setattr(plan, "_LEAST_BLOCK_BYTES", 1)

    def step(state):
        u, before, speed = state
        return u + 0.1 * speed * (u.roll(1) - before), u, speed

    state, tape = tuple(leaf(7, device=fused.device) for _ in range(3)), Tape(slots=slots)
    assert held in revstep.explain(step, state, steps=9, tape=tape, backend="triton").tape
    with runs_of(2):
        assert_fused_matches(lambda solve: solve(step, state, steps=9), state, fused, tape=tape)


@pytest.mark.interpreter
def test_no_cut_is_taped_that_only_spares_coefficients():
    def step(state):
        u, a, b, c = state
        return a * b * c * u.roll(1).square(), a, b, c

    state = tuple(leaf(7) for _ in range(4))
    assert revstep.explain(step, state, steps=5, backend="triton").tape_bytes == (5 + 3) * 7 * 8


@ON_TRITON
def test_a_leaf_passes_to_one_with_other_axes_of_length_one(fused):
    state = leaf(1, 7, device=fused.device), leaf(7, 1, device=fused.device)
    step = lambda s: (bend(s[0]) - s[1].T, s[0].T)  # noqa: E731
    for tape in (Tape(), Tape(slots=2)):
        assert_fused_matches(lambda solve: solve(step, state, steps=7), state, fused, tape=tape)


@ON_TRITON
@pytest.mark.parametrize("step", [wave, medium, swap])
def test_under_jvp_and_vmap(fused, step):
    state = tuple(u.detach() for u in state_for(step, (2, 7), fused.device))
    tangents = tuple(map(torch.randn_like, state))

    def results(solve):
        run = lambda *state: solve(step, state, 0.1, steps=4)  # noqa: E731
        gradient = torch.func.grad(lambda *s: sum(u.square().sum() for u in run(*s)), (0, 1))
        return torch.func.jvp(run, state, tangents), torch.vmap(gradient)(*state)

    ours = results(functools.partial(revstep.loop, backend="triton"))
    torch.testing.assert_close(ours, results(plain_loop))


class RandomStep:
    """Each leaf of its state is computed, or is a copy of any leaf of its dtype."""

    def __init__(self, choose, device):
        self.floats = choose.randint(2, 5)
        integers = choose.choice([0, 0, 1, 2])
        floats, counts = range(self.floats), range(self.floats, self.floats + integers)
        self.sources = [choose.choice([None, *floats, max(0, i - 1), i]) for i in floats]
        self.sources += [choose.choice([None, *counts]) for _ in counts]
        if choose.random() < 0.9:
            self.sources[choose.choice(floats)] = None
        # By leaf: one that it reads linearly, with its factor, and two that the adjoint may read.
        self.operands = [
            (choose.choice(floats), choose.choice([1, -1, 0.5]), *choose.choices(floats, k=2))
            for _ in floats
        ]
        self.shift = choose.choice([0, 1, 1, 1])
        self.form = choose.choice(["linear", "product", "product", "cut", "cut"])
        self.y = choose.choice(floats)
        shape = choose.choice([(7,), (3, 5), (2, 4)])
        self.state = [leaf(*shape, device=device) for _ in floats]
        self.state += [torch.randint(3, shape, device=device) for _ in counts]
        self.k = leaf(*shape, device=device)
        self.inputs = [u for u in (*self.state[: self.floats], self.k) if choose.random() < 0.8]
        self.inputs = self.inputs or [self.state[0]]
        for u in (*self.state[: self.floats], self.k):
            u.requires_grad_(any(u is other for other in self.inputs))

    def function(self):
        sources, operands, floats = self.sources, self.operands, self.floats
        shift, form, y = self.shift, self.form, self.y

        def computed(state, x, k, i):
            if i >= floats:
                return state[i].roll(shift, -1) + 1
            linear, factor, a, b = operands[i]
            moved = state[a].roll(shift, -1)
            if form == "linear":
                force = k * moved
            elif form == "product":
                force = k * (moved * state[b]).sin()
            else:  # the adjoint needs one leaf, and the sum of them all
                force = k * (0.5 * state[y]) * sum(u.roll(shift, -1) for u in state[:floats]).sin()
            return factor * state[linear] + 0.1 * force + 0.1 * x * sum(state[floats:], 1)

        def step(state, x, k):
            new = [
                computed(state, x, k, i) if j is None else state[j] for i, j in enumerate(sources)
            ]
            return tuple(new), state[y]

        return step


def check_random_step(seed, target, folder, most_steps, tape_count):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    case = RandomStep(choose, target.device)
    step, steps = case.function(), choose.randint(1, most_steps)
    every = min(steps, choose.choice([1, 1, 2, 3]))
    xs = torch.randn(steps, dtype=torch.float64, device=target.device)
    given = [u.detach().clone() for u in case.state]
    run = lambda solve: solve(step, tuple(case.state), xs, case.k, every=every)  # noqa: E731

    # The loss uses some of the results that have a gradient.
    results = tree_leaves(run(plain_scan))
    used = [i for i, result in enumerate(results) if result.requires_grad]
    if not used:
        case.inputs = [u.requires_grad_() for u in case.state[: case.floats]]
        used = list(range(case.floats))
    used = choose.sample(used, choose.randint(1, len(used)))
    pick = lambda result: [tree_leaves(result)[i] for i in used]  # noqa: E731

    def solved(tape):
        solve = functools.partial(revstep.scan, backend="triton", tape=tape)
        with runs_of(choose.randint(1, 5)), mock.patch.object(plan, "_LEAST_BLOCK_BYTES", 1):
            result, gradients, _ = value_and_gradients(run, solve, case.inputs, pick)
        tensors = [*tree_leaves(result), *case.state, *(g for g in gradients if g is not None)]
        assert len({t.untyped_storage().data_ptr() for t in tensors}) == len(tensors)
        return result, zeros_for_none(gradients, case.inputs)

    result, gradients = assert_fused_matches(run, case.inputs, target, scan, pick)
    expected = result, zeros_for_none(gradients, case.inputs)
    tapes = [Tape(slots=choose.randint(1, 7)), Tape(offload=folder), Tape(slots=2, offload=folder)]
    for tape in (Tape(), *choose.sample(tapes, tape_count)):
        torch.testing.assert_close(solved(tape), expected, rtol=0, atol=0)
    if tape_count == len(tapes):
        rounded = solved(Tape(dtype=torch.float32, slots=choose.choice([None, 3])))
        torch.testing.assert_close(rounded[0], result, rtol=0, atol=0)
        torch.testing.assert_close(rounded[1], expected[1], rtol=1e-3, atol=1e-3)
    with torch.no_grad(), runs_of(choose.randint(1, 5)):
        untaped = run(functools.partial(revstep.scan, backend="triton"))
    torch.testing.assert_close((untaped, case.state), (result, given), rtol=0, atol=0)


def zeros_for_none(gradients, inputs):
    return [torch.zeros_like(u) if g is None else g for g, u in zip(gradients, inputs, strict=True)]


@ON_TRITON
@pytest.mark.parametrize("seed", [0, 3])
def test_a_few_random_steps(fused, seed, tmp_path):
    check_random_step(seed, fused, tmp_path, most_steps=8, tape_count=1)


@ON_TRITON
@pytest.mark.long
@pytest.mark.parametrize("seed", range(100, 160))
def test_many_random_steps(fused, seed, tmp_path):
    check_random_step(seed, fused, tmp_path, most_steps=14, tape_count=3)


class FieldOperators(TorchDispatchMode):
    """Counts the operators that read or write a field of so many cells, or a stack of them."""

    def __init__(self, cells):
        super().__init__()
        self.cells = cells
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        sizes = [t.numel() for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor)]
        has_field = any(size and size % self.cells == 0 for size in sizes)
        if has_field and not operator.is_view and "empty" not in str(operator):
            self.counts[operator] += 1
        return result


def generated(step):
    def solve(steps, tape):
        state = state_for(step, (4, 101))
        return revstep.loop(step, state, leaf(), steps=steps, tape=tape, backend="triton")[0]

    return solve


def scanned(steps, tape):
    step = lambda state, x: (wave(state, x), state[0])  # noqa: E731
    state = state_for(wave, (4, 101))
    return revstep.scan(step, state, leaf(steps), every=3, tape=tape, backend="triton")[1]


def advection(steps, tape):
    inputs = leaf(4, 101), leaf(4, 101), leaf(), leaf()
    return revstep.advection_diffusion(*inputs, steps, tape=tape, backend="triton")


SOLVERS = {step.__name__: generated(step) for step in (wave, medium, history)}
SOLVERS |= {"scan": scanned, "advection": advection}


@pytest.mark.interpreter
@pytest.mark.parametrize("slots", [0, None, 3, 20], ids=["untaped", "full", "binomial", "even"])
@pytest.mark.parametrize("name", SOLVERS)
def test_operators_on_fields_do_not_grow_with_the_runs(name, slots):
    def count(run_length):
        with runs_of(run_length), FieldOperators(4 * 101) as operators:
            with torch.set_grad_enabled(slots != 0):
                result = SOLVERS[name](96, Tape(slots=slots or None))
            if slots != 0:
                result.backward(torch.ones_like(result))
        return operators.counts, launcher.call_count

    with mock.patch.object(Launcher, "__call__") as launcher:  # no kernel need run
        _, before = count(96)  # which traces the step
        few, middle = count(96)
        many, after = count(12)
    assert after - middle > middle - before
    assert many == few


def run_wave(slots, taped):
    with torch.set_grad_enabled(taped), runs_of(4):
        tape = Tape(slots=slots)
        state = state_for(wave, (64, 64))
        last, _ = revstep.loop(linear_wave, state, leaf(), steps=9, tape=tape, backend="triton")
    if taped:
        last.sum().backward()


@pytest.mark.compiles
@pytest.mark.parametrize(("slots", "taped"), [(None, False), (None, True), (6, True)])
def test_a_call_compiles_one_kernel_each_way(slots, taped):
    assert len(compile_launches(run_wave, slots, taped, targets=["sm_90"])) == 1 + taped
