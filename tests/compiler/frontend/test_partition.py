"""Which calls of a trace go into kernels, and which values cross between the parts."""

import random

import pytest
import torch

from revstep.compiler.frontend import tracing
from revstep.compiler.frontend.partition import EagerPart, FusedPart, partition
from tests.loop.support import leaf


def partitioned(step, *args, **options):
    trace = tracing.trace(step, *args, **options).trace
    return trace, partition(trace, strong_zero=False)


def parts_of(step, *args, **options):
    """The calls of each eager part, and the names of what each fused part hands on."""
    trace, found = partitioned(step, *args, **options)
    assert found.whole is None
    return [
        ("fused", [trace.instructions[n].name for n in part.outputs])
        if isinstance(part, FusedPart)
        else ("eager", [trace.instructions[n].name for n in part.numbers])
        for part in found.parts
    ]


def four_calls(u):
    return u.sin().cos().exp().tanh()


def test_a_step_that_all_fuses_is_one_graph():
    _, found = partitioned(lambda u, x: (u + x, u.sin()), leaf(5), xs=leaf(3, 5))
    assert [array.name for array in found.whole.results()] == [("next", 0), ("y", 0)]
    assert not found.parts
    assert not found.unfused


def test_an_unfused_call_that_nothing_reads_is_dropped():
    _, found = partitioned(lambda u: (u.cumprod(0), u.sin())[1], leaf(5))
    assert found.whole is not None


def test_an_unfused_call_cuts_the_step():
    step = lambda u: four_calls(four_calls(u).cumprod(0))  # noqa: E731
    expected = [("fused", ["tanh"]), ("eager", ["cumprod"]), ("fused", ["tanh"])]
    assert parts_of(step, leaf(5)) == expected
    trace, found = partitioned(step, leaf(5))
    assert [trace.instructions[n].name for n in found.unfused] == ["cumprod"]


def test_too_few_calls_for_a_kernel_stay_in_pytorch():
    step = lambda u: four_calls(u.cumprod(0).sin().cos().cumprod(0))  # noqa: E731
    eager = [("eager", [name]) for name in ("cumprod", "sin", "cos", "cumprod")]
    assert parts_of(step, leaf(5)) == [*eager, ("fused", ["tanh"])]
    assert parts_of(step, leaf(2**14))[1] == ("fused", ["cos"])


def test_two_calls_fuse_if_nothing_else_does():
    step = lambda u: u.cumprod(0).sin().cos()  # noqa: E731
    assert parts_of(step, leaf(5)) == [("eager", ["cumprod"]), ("fused", ["cos"])]


def test_fused_work_waits_for_its_reader():
    step = lambda u: four_calls(u) + u.cumprod(0)  # noqa: E731
    assert parts_of(step, leaf(5)) == [("eager", ["cumprod"]), ("fused", ["add"])]


def test_independent_unfused_calls_follow_one_another():
    step = lambda u: four_calls(u.cumprod(0)) + u.logcumsumexp(0)  # noqa: E731
    expected = [("eager", ["cumprod"]), ("eager", ["logcumsumexp"]), ("fused", ["add"])]
    assert parts_of(step, leaf(5)) == expected


def test_a_view_is_repeated_and_never_handed_on():
    def step(u):
        row = four_calls(u)[0]
        return u + row.cumprod(0) * row.sin().cos()

    expected = [("fused", ["tanh"]), ("eager", ["view", "cumprod"]), ("fused", ["add"])]
    assert parts_of(step, leaf(3, 5)) == expected


def test_a_result_that_is_a_view_is_taken_last():
    step = lambda u: four_calls(u.cumprod(0)).T  # noqa: E731
    assert parts_of(step, leaf(3, 3))[-1] == ("eager", ["view"])


def test_a_state_with_a_dtype_that_kernels_lack_is_never_one_graph():
    step = lambda s: (four_calls(s[0]), s[1])  # noqa: E731
    assert parts_of(step, (leaf(5), torch.tensor(3).short())) == [("fused", ["tanh"])]


@pytest.mark.parametrize("seed", range(20))
def test_every_part_finds_its_inputs(seed):
    rng = random.Random(seed)
    kinds = (torch.add, torch.mul, torch.sub, lambda a, b: a.T, lambda a, b: a.cumprod(0))
    program = [(rng.choice(kinds), rng.randint(-3, -1), rng.randint(-3, -1)) for _ in range(40)]

    def step(u, kappa):
        values = [u, u * kappa, u.cumprod(1)]
        for call, a, b in program:
            values.append(call(values[a], values[b]))
        return sum(values)

    trace, found = partitioned(step, leaf(3, 3), leaf(3, 3))
    ready = {n for n, instruction in enumerate(trace.instructions) if instruction.input}
    eager = set()
    for part in found.parts:
        assert ready.issuperset(part.inputs)
        assert ready.isdisjoint(part.outputs)
        ready.update(part.outputs)
        if isinstance(part, EagerPart):
            eager.update(part.numbers)
    assert ready.issuperset(trace.results)
    assert eager.issuperset(found.unfused)
