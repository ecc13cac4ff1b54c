"""`find_fault` names the part of the compiler that a fault is planted in."""

import pytest
import torch

from revstep.compiler import pipeline
from revstep.compiler.codegen.c_stage import CStage
from revstep.compiler.debug import dump_passes, find_fault
from revstep.compiler.frontend import calls, primitives
from revstep.compiler.frontend.rules import movement as movement_rules
from revstep.compiler.frontend.rules import pointwise as pointwise_rules
from revstep.compiler.ir import index_map
from revstep.compiler.ir.graph import Graph, rebuilt
from revstep.compiler.ir.node import OPERATIONS, apply
from revstep.compiler.passes import buffers, jvp, lower
from revstep.core import cache
from tests.loop.support import leaf


def step(u, k):
    flux = (k * u).tanh()
    inner = (flux.roll(1) * flux).sin()
    new = u.clone()
    new[1:] += inner[:-1].cos() + inner[1:] * flux[1:]
    return torch.add(new, u, alpha=k[0].detach())


def partly_fused(u, k):
    return step(step(u, k).cumprod(0), k)


@pytest.fixture
def plant(monkeypatch):
    """Replaces a field of a row, for the length of a test."""
    originals = []

    def plant(name, field, value):
        originals.append((OPERATIONS[name], field, getattr(OPERATIONS[name], field)))
        object.__setattr__(OPERATIONS[name], field, value)

    yield plant
    for row, field, value in originals:
        object.__setattr__(row, field, value)
    cache.clear()


def fault_in(function=step, **options):
    return str(find_fault(function, leaf(7), leaf(7), **options))


@pytest.mark.parametrize("function", [step, partly_fused])
def test_a_sound_compiler_has_none(function):
    assert find_fault(function, leaf(7), leaf(7)) is None


def test_in_the_tracer(monkeypatch):
    monkeypatch.setattr(primitives, "_copy_with_layout", lambda tensor, strides: 2 * tensor)
    assert fault_in().startswith("the tracer: state is ")


def test_in_the_gradient_of_a_hoisted_call(monkeypatch):
    run = calls.TorchCall.run
    monkeypatch.setattr(
        calls.TorchCall, "run", lambda c: run(c).detach() if c.name == "exp" else run(c)
    )
    found = fault_in(lambda u, k: u + k.exp() * u.roll(1))
    assert found.startswith("the tracer: the gradient of tensor 0 of the arguments is 0 ")


def test_in_a_tangent(monkeypatch):
    monkeypatch.setattr(jvp, "_accumulate", lambda total, term: term)
    assert fault_in(run_kernels=False).startswith("the pass `jvp`: next0 is ")


def test_in_a_batching_rule(plant):
    batch = OPERATIONS["reindex"].batch
    plant("reindex", "batch", lambda *arguments: -batch(*arguments))
    assert fault_in(run_kernels=False).startswith("the pass `vmap`: next0 is ")


@pytest.mark.parametrize("tool", [find_fault, dump_passes])
def test_a_back_end_without_generated_code_is_refused(tool):
    with pytest.raises(ValueError, match="backend must be one of"):
        tool(step, leaf(7), leaf(7), backend="auto")


def test_in_the_value_of_a_rule(monkeypatch):
    monkeypatch.setattr(movement_rules, "integers", lambda shifts: [-shifts])
    found = fault_in()
    assert found.startswith(f"the rule of `roll`, at {__file__}:")
    assert "its result is " in found


def test_in_the_gradient_of_a_rule(monkeypatch):
    monkeypatch.setattr(pointwise_rules, "_scaled", lambda value, alpha: apply("detach", value))
    assert "the gradient of its operand" in fault_in()


@pytest.mark.parametrize("function", [step, partly_fused])
def test_in_a_derivative(plant, function):
    plant("sin", "derivative", lambda g, r, a: [g * r])
    found = fault_in(function)
    assert found.startswith("the derivative of `sin`, for test_debug.py:")
    assert "inner = (flux.roll(1) * flux).sin()" in found


def test_in_a_transpose(monkeypatch):
    monkeypatch.setattr(index_map, "inverses", lambda mapping: [mapping])
    found = fault_in(lambda u, k: (u * k).roll(2))
    assert found.startswith("the derivative of `reindex`")


def test_in_a_new_pass(monkeypatch):
    def sloppy(graph):
        return graph.rewrite(
            lambda n, args: apply("sin", *args) if n.op == "cos" else rebuilt(n, args)
        )

    monkeypatch.setattr(pipeline, "GRAPH_PASSES", (*pipeline.GRAPH_PASSES, sloppy))
    assert fault_in().startswith("the pass `sloppy`, in the forward step: u_next is ")


def test_in_a_pass_whose_result_is_malformed(monkeypatch):
    def twice(graph):
        return Graph(2 * graph.outputs)

    monkeypatch.setattr(pipeline, "GRAPH_PASSES", (twice,))
    assert fault_in() == "the pass `twice`: each cell of next0 must be written once"


def test_in_the_buffers(monkeypatch):
    original = buffers._Scratch.new
    monkeypatch.setattr(buffers._Scratch, "new", lambda *a: original(*a)._replace(number=0))
    assert fault_in().startswith("the pass `allocate_buffers`: scratch0 is overwritten")


def test_in_lowering(monkeypatch):
    monkeypatch.setattr(lower, "_is_zero_where_masked", lambda node, zeros: True)
    found = fault_in(lambda u, k: torch.nn.functional.pad(u[1:] * k[1:] + 1, (1, 0)))
    assert found.startswith("the pass `lower`, in the forward step: u_next is 1 at [0]")


def test_in_a_spelling_that_only_the_reverse_step_uses(plant):
    plant("fma", "c", "mul_add({0}, {1}, -{2})")
    assert fault_in().startswith("the c code of the reverse step: ")
    assert fault_in(run_kernels=False) == "None"


def test_in_the_emitter(monkeypatch):
    monkeypatch.setattr(CStage, "_in_bounds", lambda self, mapping: "uniform_mask(1)")
    assert fault_in().startswith("the c code of the forward step: u_next is ")


def test_the_dump_has_every_part_of_a_partly_fused_step():
    text = dump_passes(partly_fused, leaf(7), leaf(7), backend="triton")
    headings = [line for line in text.splitlines() if line.startswith("== ")]
    assert headings.count("== reverse code") == 2
    assert headings.count("== in PyTorch") == 1
    assert "u_ptr" in text
