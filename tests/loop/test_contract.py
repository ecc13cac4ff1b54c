"""What `Loop` and `Stepper` promise, asked of each executor directly."""

import itertools
from typing import NamedTuple

import pytest
import torch

import revstep
from revstep.check import workload
from revstep.compiler.executor.advection import AdvectionLoop
from revstep.compiler.executor.compiled import CompiledLoop
from revstep.compiler.executor.partial.loop import PartialLoop
from revstep.core.specs import Spec
from revstep.eager.loop import EagerLoop
from revstep.runtime import transforms
from revstep.runtime.compile_error import CompileError
from revstep.runtime.kept import Every
from revstep.runtime.loop import Loop
from revstep.tape import schedule
from tests.loop.support import leaf

STEPS, EVERY = 7, 2
SETTINGS = {"steps": STEPS, "tape": revstep.Tape(), "progress": False}


def stencil(u, x, k):
    new = (u + k * (u.roll(1, 0) - u) + x).sin()
    return new, new.square().sum(0)


def sorting(u, x, k):
    new, y = stencil(u, x, k)
    return new.sort().values, y


def advection(c, u, kappa, dt):
    return (workload.plain_step(c, u, kappa, dt),)


class Case(NamedTuple):
    loop: Loop
    inputs: tuple
    step: object  # from the state, x and the parameters to the next state and y

    def plain(self, *inputs):
        """The loop's outputs, from a Python loop."""
        (state,), xs, params = self.loop.by_kind(inputs)
        ys = []
        for t in range(STEPS):
            state, *y = self.step(state, *(x[t] for x in xs), *params)
            ys.append(y)
        every = self.loop.kept.period
        return (state, *map(torch.stack, zip(*ys[every - 1 :: every], strict=True)))

    @property
    def needs_grad(self):
        return (True,) * len(self.inputs)


def traced_case(step, kind):
    """The loop that `scan` builds for a step."""
    inputs = (leaf(3, 5), leaf(STEPS, 5), leaf())
    built = []
    run = transforms.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            transforms, "run", lambda loop, inputs: built.append(loop) or run(loop, inputs)
        )
        revstep.scan(step, *inputs, every=EVERY, backend="c")
    assert type(built[0]) is kind
    return Case(built[0], inputs, step)


def eager_case():
    counts = {"state_count": 1, "xs_count": 1, "kept": Every(EVERY)}
    loop = EagerLoop(**counts, **SETTINGS, step=lambda inputs: stencil(*inputs), autocast={})
    return Case(loop, (leaf(3, 5), leaf(STEPS, 5), leaf()), stencil)


def advection_case(backend):
    scales = {(3, 5): 1, (5,): 1, (1,): 0.1, (): 0.1}
    inputs = tuple(
        (scale * leaf(*shape)).detach().requires_grad_() for shape, scale in scales.items()
    )
    counts = {"state_count": 1, "xs_count": 0, "kept": Every(1)}
    specs = tuple(map(Spec.of, inputs))
    loop = AdvectionLoop(**counts, **SETTINGS, specs=specs, coupling=0.1, backend=backend)
    return Case(loop, inputs, advection)


CASES = {
    "compiled": lambda: traced_case(stencil, CompiledLoop),
    "partial": lambda: traced_case(sorting, PartialLoop),
    "eager": eager_case,
    "advection in C": lambda: advection_case("c"),
    "advection in PyTorch": lambda: advection_case("torch"),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]()


def assert_close(actual, expected):
    torch.testing.assert_close(tuple(actual), tuple(expected), rtol=1e-10, atol=1e-12)


def record_pass(case, cuts):
    """A forward pass in runs that start at `cuts`. Gives its loop, outcome and tape."""
    stepper = case.loop.forward(case.inputs, case.needs_grad)
    tape = Spec.of(case.inputs[0]).stack(STEPS)
    state = case.inputs[:1]
    with torch.no_grad():
        for start, stop in itertools.pairwise((*cuts, STEPS)):
            state = stepper.advance(state, start, stop - start, (tape[start:stop],))
        outcome = stepper.finish(state)
    return case.loop.as_run_by(stepper), outcome, tape


def expected_gradients(case):
    outputs = case.plain(*case.inputs)
    cotangents = tuple(map(torch.randn_like, outputs))
    return cotangents, torch.autograd.grad(outputs, case.inputs, cotangents)


@pytest.mark.parametrize("cuts", [(0,), (0, 1, 4)])
def test_runs_of_any_length_give_the_loops_outputs_and_states(case, cuts):
    given = [tensor.detach().clone() for tensor in case.inputs]
    _, outcome, tape = record_pass(case, cuts)
    assert_close(outcome.outputs, case.plain(*case.inputs))
    assert (outcome.constant, outcome.captured) == ((), ())
    assert_close(case.inputs, given)

    (state,), xs, params = case.loop.by_kind(given)
    for t in range(STEPS):
        assert_close([tape[t]], [state])
        state = case.step(state, *(x[t] for x in xs), *params)[0]


@pytest.mark.parametrize("cuts", [(0,), (0, 2, 3)])
def test_each_reverse_pass_starts_from_zero_and_leaves_its_arguments(case, cuts):
    cotangents, expected = expected_gradients(case)
    loop, outcome, tape = record_pass(case, (0,))
    given = (tape.clone(), cotangents[0].clone())
    for _ in range(2):
        with torch.no_grad():
            stepper = loop.reverse(
                case.inputs[1:], case.needs_grad, outcome.residuals, cotangents[1:]
            )
            cotangent = cotangents[:1]
            for start, stop in reversed(list(itertools.pairwise((*cuts, STEPS)))):
                cotangent = stepper.reverse(cotangent, start, (tape[start:stop],))
            assert_close((*cotangent, *stepper.gradients()), expected)
        assert_close((tape, cotangents[0]), given)


def test_a_reverse_stepper_recomputes_from_a_checkpoint(case):
    cotangents, expected = expected_gradients(case)
    loop, outcome, tape = record_pass(case, (0,))
    with torch.no_grad():
        stepper = loop.reverse(case.inputs[1:], case.needs_grad, outcome.residuals, cotangents[1:])
        assert_close(stepper.advance((tape[2],), 2, 3, None), [tape[5]])
        if stepper.can_revolve:
            slots = tape[:3].clone()
            cotangent = stepper.revolve(cotangents[:1], 0, schedule.runs(STEPS, 2), (slots,))
        else:
            cotangent = stepper.reverse(cotangents[:1], 0, (tape,))
        assert_close((*cotangent, *stepper.gradients()), expected)


def test_a_loop_can_be_run_again_on_other_inputs(case):
    for scale in (1, 0.5):
        inputs = tuple((scale * tensor).detach().requires_grad_() for tensor in case.inputs)
        cotangents, expected = expected_gradients(case._replace(inputs=inputs))
        assert_close(torch.autograd.grad(case.loop.run(inputs), inputs, cotangents), expected)
    with torch.no_grad():
        outputs = case.loop.run(case.inputs)
    assert_close(outputs, case.plain(*case.inputs))
    assert not any(output.requires_grad for output in outputs)


def test_the_tangent_loop(case):
    loop = case.loop
    inputs = tuple(tensor.detach() for tensor in case.inputs)
    has_tangent = (True, True, *[False] * (len(inputs) - 2))
    tangents = tuple(
        flag * torch.randn_like(t) for t, flag in zip(inputs, has_tangent, strict=True)
    )
    joined = loop.jvp(has_tangent).run(loop.jvp_inputs(inputs, tangents, has_tangent))
    assert_close(loop.split_jvp_outputs(joined), torch.func.jvp(case.plain, inputs, tangents))
    assert_close(loop.jvp_outputs(*loop.split_jvp_outputs(joined)), joined)


def test_the_batched_loop(case):
    loop = case.loop
    state, second, *rest = (tensor.detach() for tensor in case.inputs)
    axis = 1 if loop.xs_count else 0
    inputs = (torch.stack([state, -state]), torch.stack([second, 0.5 * second], axis), *rest)
    batched = loop.vmap((True, True, *[False] * len(rest)), 2)
    out_dims = (0, 1) if loop.xs_count else (0,)
    expected = torch.vmap(case.plain, (0, axis, *[None] * len(rest)), out_dims)(*inputs)
    assert_close(batched.run(inputs), expected)


def test_a_loop_is_immutable(case):
    with pytest.raises(AttributeError):
        case.loop.steps = 1


def test_a_loop_with_no_fallback_raises_the_cause():
    with pytest.raises(KeyError):
        eager_case().loop.fall_back(CompileError("testing", KeyError()))
