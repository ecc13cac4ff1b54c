"""Finds where a wrong value or gradient comes from: the tracer, a rule, a pass or the emitter."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from revstep.compiler.debug.compare import difference, first_difference, random_like, vjp
from revstep.compiler.debug.layout import check_layout, laid_out_inputs
from revstep.compiler.debug.passes import Fault, check_passes, check_target
from revstep.compiler.debug.transforms import check_transforms
from revstep.compiler.frontend import primitives, tracing
from revstep.compiler.frontend.builder import GraphBuilder
from revstep.compiler.frontend.labels import of_part
from revstep.compiler.frontend.partition import FusedPart, partition
from revstep.compiler.frontend.tracing import TraceResult
from revstep.compiler.ir.arrays import Kind, Name
from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.evaluate import evaluate
from revstep.compiler.pipeline import lay_out
from revstep.core.backends import Backend
from revstep.core.nested import tensors_in
from revstep.core.specs import Leaves
from revstep.core.tensors import is_differentiable


def find_fault(
    step: Callable[..., Any],
    state: object,
    *args: object,
    xs: object = None,
    backend: Backend = "c",
    run_kernels: bool = True,
) -> Fault | None:
    """Hold one step's value and derivatives to PyTorch's, at each stage of the compiler in turn.

    Give it a state on which the step goes wrong. If it finds nothing there, the fault is in what
    joins the steps: the stepper, the tape, or threads that race. Triton's kernels can run only
    under TRITON_INTERPRET=1, so otherwise turn `run_kernels` off for that back end.
    """
    check_target(backend)
    with torch.enable_grad():
        traced = tracing.trace(step, state, *args, xs=xs)
        call = traced.call
        leaves = _as_sources(call.state.flatten(state))
        x = _as_sources(tuple(leaf[0] for leaf in call.xs.flatten(xs)))
        values = _run(traced, (*traced.with_checks(leaves), *traced.rng_states.values()), x)
        fault = _check_trace(traced, leaves, x, values) or _check_rules(traced, values)
    return fault or _check_graphs(traced, values, backend, run_kernels)


def _as_sources(tensors: Leaves) -> Leaves:
    """Copies at which autograd's graph starts."""
    copies = (tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors)
    return tuple(copy.requires_grad_(is_differentiable(copy)) for copy in copies)


def _run(traced: TraceResult, state: Leaves, x: Leaves) -> list[Any]:
    """The value of each instruction, from PyTorch."""
    given: dict[str, Any] = {"state": state, "x": x, "param": traced.params}
    given |= {"scalar": traced.scalars, "object": traced.objects}
    values: list[Any] = []
    for instruction in traced.trace.instructions:
        source = instruction.input
        if source is None:
            values.append(instruction.run(values.__getitem__))
        else:
            values.append(given[source.kind][source.number])
    return values


def _check_trace(traced: TraceResult, state: Leaves, x: Leaves, values: list[Any]) -> Fault | None:
    """The trace, run in PyTorch, against the step itself."""
    call = traced.call
    for generator, first_state in traced.rng_states.items():
        generator.set_state(first_state)
    after, y = call(0, state, x, call.args, keep=True)
    actual = [values[number] for number in traced.trace.results]
    del actual[len(state) : traced.trace.leaves]  # for checks and generators
    names = [*call.state.names, *(call.y.names if call.y else ())]
    named = zip([*call.state.names, *call.xs.names], state + x, strict=True)
    sources = {f"the gradient of {name}": leaf for name, leaf in named if leaf.requires_grad}
    for number, tensor in enumerate(tensors_in(call.args)):
        if tensor.requires_grad:
            sources[f"the gradient of tensor {number} of the arguments"] = tensor

    def outcome(results: list[Tensor]) -> dict[str, Tensor]:
        gradients = vjp(results, sources, list(map(random_like, results)))
        return dict(zip(names, results, strict=True)) | gradients

    found = first_difference(outcome(actual), outcome([*after, *y]))
    return None if found is None else Fault("the tracer", " ".join(found))


def _check_rules(traced: TraceResult, values: list[Any]) -> Fault | None:
    """Each call's graph on its own, against that call."""
    for number, instruction in enumerate(traced.trace.instructions):
        found = _check_rule(traced, number, values) if instruction.input is None else None
        if found is not None:
            site = traced.sites[number]
            where = f", at {site.code.co_filename}:{site.line}" if site else ""
            return Fault(f"the rule of `{instruction.name}`{where}", found)
    return None


def _check_rule(traced: TraceResult, number: int, values: list[Any]) -> str | None:
    instruction = traced.trace.instructions[number]
    if instruction.spec is None:
        return None  # its results are checked where they are picked
    calls = [number]
    if instruction.func is primitives.item:
        calls.insert(0, next(instruction.operands()))
    operands = sorted(set(traced.trace.instructions[calls[0]].operands()))
    tensors = {n: values[n].detach() for n in operands if isinstance(values[n], Tensor)}
    if 0 in instruction.spec.shape:
        return None  # no rule builds an empty result
    given = {n: (Kind.X, n) for n in tensors}
    builder = GraphBuilder(traced.trace, operands + calls, given, strong_zero=False)
    if builder.unfused:
        return None
    sources = {n: t.requires_grad_() for n, t in tensors.items() if values[n].requires_grad}
    inputs = _environment(traced, {given[n]: tensor for n, tensor in tensors.items()})
    (actual,) = evaluate(builder.graph({(Kind.Y, 0): number}), inputs).values()
    known = {n: tensors.get(n, values[n]) for n in operands}
    for call in calls:
        known[call] = traced.trace.instructions[call].run(known.__getitem__)
    expected = known[number]
    if found := difference(actual, expected):
        return f"its result {found}"
    gradients = (vjp([result], sources, [random_like(result)]) for result in (actual, expected))
    wrong = first_difference(*gradients)
    return None if wrong is None else f"the gradient of its operand %{wrong[0]} {wrong[1]}"


def _check_graphs(
    traced: TraceResult, values: list[Any], backend: Backend, run_kernels: bool
) -> Fault | None:
    """The passes and kernels of the whole step, or of each fused part."""
    trace = traced.trace
    labels = traced.labels()
    found = partition(trace, strong_zero=False)
    graphs = []
    if found.whole is not None:
        sources = [(i.input, value) for i, value in zip(trace.instructions, values, strict=True)]
        tensors = {
            (Kind(source.kind), source.number): value
            for source, value in sources
            if source is not None and source.kind in ("state", "x")
        }
        inputs = _environment(traced, tensors)
        laid = lay_out(found.whole, backend)
        if fault := check_layout(found.whole, laid, inputs):
            return fault
        graphs.append((laid.graph, laid_out_inputs(found.whole, laid, inputs), labels))
    for part in found.parts:
        if isinstance(part, FusedPart):
            tensors = {(Kind.X, number): values[number] for number in part.inputs}
            inputs = _environment(traced, tensors)
            graphs.append((part.step, inputs, of_part(labels, trace)))
    device = trace.device if run_kernels else None
    for graph, inputs, names in graphs:
        if fault := check_passes(graph, inputs, trace.dtype, backend, labels=names, device=device):
            return fault
        if fault := check_transforms(graph, inputs):
            return fault
    return None


def _environment(traced: TraceResult, tensors: Mapping[Name, Tensor]) -> Environment:
    params = {(Kind.PARAM, number): param for number, param in enumerate(traced.params)}
    return Environment({**params, **tensors}, traced.scalars, traced.objects)
