"""Random steps, as users write them, through every pass and through the kernels."""

from dataclasses import replace

import pytest
import torch

import revstep
from revstep.compiler import pipeline
from revstep.compiler.debug import find_fault
from revstep.compiler.frontend import tracing
from revstep.compiler.frontend.partition import partition
from revstep.compiler.ir.evaluate import evaluate
from revstep.compiler.ir.layout import Layout
from revstep.compiler.passes import saved
from revstep.compiler.passes.layout import transpose
from revstep.compiler.pipeline import CompiledStep
from revstep.compiler.targets import TARGETS
from tests.compiler import races
from tests.compiler.graphs import by_name, random_inputs
from tests.compiler.strategies import for_examples, programs, quick_and_long
from tests.compiler.support import assert_fused_matches
from tests.loop.inner_steps import PLAIN
from tests.loop.support import plain_scan, scan


@quick_and_long(12, 3000, parts=12)
def test_every_pass_keeps_the_value_and_the_gradient(seed, examples):
    """It needs no compiler: `find_fault` evaluates what each pass makes."""

    def check(program):
        step, state, xs, args, _ = program.build(steps=2)
        for backend in TARGETS:
            assert find_fault(step, state, *args, xs=xs, backend=backend, run_kernels=False) is None

    for_examples(programs(), seed, examples, check)


@pytest.mark.parametrize("layout", [Layout(short=3), Layout(short=13), Layout(rank=2)], ids=str)
@quick_and_long(2, 600, parts=4)
def test_any_layout_keeps_them_too(layout, seed, examples, monkeypatch):
    monkeypatch.setattr(pipeline, "choose_layout", lambda step: transpose(step, layout))

    def check(program):
        step, state, xs, args, _ = program.build(steps=2)
        assert find_fault(step, state, *args, xs=xs, run_kernels=False) is None

    for_examples(programs(), seed, examples, check)


@quick_and_long(12, 2000, parts=8)
def test_no_schedule_races(seed, examples):
    def check(program):
        step, state, xs, args, _ = program.build(steps=2)
        graph = partition(tracing.trace(step, state, *args, xs=xs).trace, strong_zero=False).whole
        for backend in TARGETS:
            code = CompiledStep(graph, torch.float64, backend, strong_zero=False)
            needs_grad = code.active(frozenset(array.name for array in graph.inputs()))
            reverse = code.reverse(needs_grad, needs_grad.intersection(code.results))
            for kernel in (code.forward(with_y=True), reverse.kernel):
                races.assert_no_races(kernel.schedule, backend)

    for_examples(programs(lengths=(1, 2, 3, 5, 13, 19), most_lines=30), seed, examples, check)


@quick_and_long(3, 400, parts=8)
def test_kernels_give_the_plain_loops_gradients(fused, seed, examples):
    def check(program):
        step, state, xs, args, wanted = program.build(steps=3, device=fused.device)
        assert_fused_matches(lambda solve: solve(step, state, xs, *args), wanted, fused, scan)

    if fused.backend == "triton":  # each takes seconds
        for_examples(programs(lengths=(1, 2, 3, 5), most_lines=6), seed, 1 + examples // 3, check)
    else:
        for_examples(programs(), seed, examples, check)


@quick_and_long(4, 1000, parts=4)
def test_a_cut_changes_no_bit_of_the_gradient(seed, examples, monkeypatch):
    """Each program gets its smallest cut, even one that is no smaller than its state."""
    monkeypatch.setattr(saved, "_LARGEST_SHARE", 2)

    def check(program):
        step, state, xs, args, _ = program.build(steps=2)
        traced = tracing.trace(step, state, *args, xs=xs)
        graph = partition(traced.trace, strong_zero=False).whole
        code = CompiledStep(graph, torch.float64, "c", strong_zero=False)
        needs_grad = code.active(frozenset(array.name for array in graph.inputs()))
        cut = code.cut(needs_grad)
        if cut is None:
            return
        results = needs_grad.intersection(code.results)
        constants = {"scalars": traced.scalars, "objects": traced.objects}
        inputs = random_inputs(code.graph, code.adjoint(needs_grad, results), **constants)
        taped = by_name(evaluate(code.forward(True, cut).schedule, inputs))
        with_cut = replace(inputs, tensors=inputs.tensors | taped)
        for seeded in {results, frozenset(sorted(results)[-1:])}:
            if reverse := code.reverse(needs_grad, seeded):
                actual = evaluate(code.reverse(needs_grad, seeded, cut).kernel.schedule, with_cut)
                expected = evaluate(reverse.kernel.schedule, inputs)
                torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)

    for_examples(programs(), seed, examples, check)


@quick_and_long(3, 400, parts=8)
@pytest.mark.omit(when=lambda fused, examples: fused.backend == "triton" and examples < 10)
def test_any_step_can_be_the_body_of_an_inner_scan(fused, seed, examples):
    def check(program):
        step, state, xs, args, wanted = program.build(steps=3, device=fused.device)
        options = {"reverse": bool(len(wanted) % 2)}

        def run(solve):
            inner = PLAIN.scan if solve is plain_scan else revstep.scan
            return solve(
                lambda state, _: inner(step, state, xs, *args, **options), state, None, steps=2
            )

        assert_fused_matches(run, wanted, fused, scan)

    if fused.backend == "triton":
        for_examples(programs(lengths=(1, 2, 3, 5), most_lines=6), seed, 1 + examples // 3, check)
    else:
        for_examples(programs(), seed, examples, check)
