"""Holds each pass, and then the kernels, to the meaning of the graph that they started from."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from revstep.compiler.debug.compare import difference, first_difference, random_like, vjp
from revstep.compiler.executor.workspace import Constants, Workspace
from revstep.compiler.ir import leaves
from revstep.compiler.ir.arrays import GRAD_KINDS, Array, Kind, Name
from revstep.compiler.ir.custom_gradient import is_custom
from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.evaluate import evaluate
from revstep.compiler.ir.graph import Graph
from revstep.compiler.ir.labels import Labels
from revstep.compiler.ir.namer import Namer
from revstep.compiler.ir.node import InvalidGraphError, Node, evaluate_nodes
from revstep.compiler.ir.verify import verify
from revstep.compiler.passes.activity import active_nodes
from revstep.compiler.passes.differentiate import pull_back
from revstep.compiler.pipeline import IR, CompiledStep, Kernel
from revstep.compiler.targets import TARGETS
from revstep.core.backends import Backend

_WRITTEN_KINDS = (Kind.NEXT, Kind.Y, Kind.STATE_GRAD, Kind.X_GRAD)


class Fault(NamedTuple):
    """The first part of the compiler whose result is wrong, and how it is."""

    where: str
    what: str

    def __str__(self) -> str:
        """As one line."""
        return f"{self.where}: {self.what}"


def check_target(backend: Backend) -> None:
    """Raise ValueError unless the compiler generates code for this back end."""
    if backend not in TARGETS:
        raise ValueError(f"backend must be one of {list(TARGETS)}, not {backend!r}")


def check_passes(
    step: Graph,
    inputs: Environment,
    dtype: torch.dtype,
    backend: Backend,
    *,
    labels: Labels | None = None,
    device: torch.device | None = None,
) -> Fault | None:
    """Compile a step forward and in reverse, and evaluate every pass's result on these inputs.

    The forward step must give what `step` does, and the reverse step what autograd makes of that,
    for every input of floats. With a `device`, the kernels are built and run there too.
    """
    sources = {
        array.name: inputs.array(array).detach().requires_grad_()
        for array in step.inputs()
        if array.dtype.is_floating_point
    }
    inputs = replace(inputs, tensors={**inputs.tensors, **sources})
    with torch.enable_grad():
        results = {array.name: value for array, value in evaluate(step, inputs).items()}
    floats = {name: value for name, value in results.items() if value.is_floating_point()}
    cotangents = {_grad_name(name): random_like(value) for name, value in floats.items()}
    gradients = vjp(list(floats.values()), sources, list(cotangents.values()))

    checker = _Checker(step, replace(inputs, tensors={**inputs.tensors, **cotangents}), labels)
    try:
        code = checker.code = CompiledStep(step, dtype, backend, False, checker.observe)
        kernel = code.forward(with_y=True)
        if fault := checker.check("forward", results, kernel, device):
            return fault
        needs_grad = code.active(frozenset(sources))
        if not any(kind is Kind.Y for kind, _ in needs_grad):  # the adjoint then leaves y out
            code.stages(with_y=False)
            state = {name: value for name, value in results.items() if name[0] is Kind.NEXT}
            if fault := checker.check("forward", state, None, None):
                return fault
        reverse = code.reverse(needs_grad, needs_grad.intersection(code.results))
    except InvalidGraphError as error:
        return Fault(f"the pass after `{checker.last_pass}`", str(error))
    except _MalformedError as error:
        return Fault(f"the pass `{checker.last_pass}`", str(error))
    expected = {_grad_name(name): gradient for name, gradient in gradients.items()}
    return checker.check("reverse", expected, reverse.kernel if reverse else None, device)


def run_kernel(
    code: CompiledStep, kernel: Kernel, inputs: Environment, device: torch.device
) -> dict[Name, Tensor]:
    """Take one step with a kernel. Returns what it writes, and each parameter's gradient."""
    params = {n: t.detach() for (kind, n), t in inputs.tensors.items() if kind is Kind.PARAM}
    in_order = tuple(params.get(n, torch.empty(0)) for n in range(max(params, default=-1) + 1))
    workspace = Workspace(code, in_order, Constants(inputs.scalars, inputs.objects), device)
    written: dict[Name, Tensor] = {}
    read: dict[Name, Tensor] = {}
    for array in kernel.arguments:
        if array.kind in _WRITTEN_KINDS:
            written[array.name] = workspace.empty(array.shape, array.dtype)
        elif array.name in inputs.tensors:
            read[array.name] = workspace.native(inputs.array(array).detach(), array.dtype)
    bound = read | written
    workspace.launcher(kernel, list(bound))(list(bound.values()))
    written |= {(Kind.PARAM_GRAD, n): gradient for n, gradient in workspace.gradients().items()}
    return {name: tensor.cpu() for name, tensor in written.items()}


def _grad_name(name: Name) -> Name:
    return GRAD_KINDS[name[0]], name[1]


def _is_unchanged(before: IR, after: IR) -> bool:
    if isinstance(before, Graph) and isinstance(after, Graph):
        return before.outputs == after.outputs
    return before is after


class _MalformedError(Exception):
    """The result of the last pass does not verify."""


class _Checker:
    """Collects the passes' results as they are made, and then compares them."""

    code: CompiledStep

    def __init__(self, step: Graph, inputs: Environment, labels: Labels | None) -> None:
        self.last_pass = "the rules"
        self._step = step
        self._inputs = inputs
        self._namer = Namer(labels)
        self._results: list[tuple[str, IR]] = []

    def observe(self, name: str, ir: IR) -> None:
        self.last_pass = name
        if self._results and _is_unchanged(self._results[-1][1], ir):
            return
        self._results.append((name, ir))
        try:
            verify(ir)
        except InvalidGraphError as error:
            raise _MalformedError(str(error)) from None

    def check(
        self,
        direction: str,
        expected: Mapping[Name, Tensor],
        kernel: Kernel | None,
        device: torch.device | None,
    ) -> Fault | None:
        """The first fault in the passes since the last call, or else in their kernel."""
        results, self._results = self._results, []
        for name, ir in results:
            found = self._difference(self._evaluate(ir), expected)
            if found is not None:
                cause = self._wrong_derivative() if name == "differentiate" else None
                return cause or Fault(f"the pass `{name}`, in the {direction} step", found)
        if kernel is not None and device is not None:
            found = self._difference(run_kernel(self.code, kernel, self._inputs, device), expected)
            if found is not None:
                return Fault(f"the {self.code.backend} code of the {direction} step", found)
        return None

    def _evaluate(self, ir: IR) -> dict[Name, Tensor]:
        """What it writes, with each parameter's accumulators turned into its gradient."""
        with torch.no_grad():
            written = evaluate(ir, self._inputs)
        results = {a.name: value for a, value in written.items() if a.kind is not Kind.PARAM_GRAD}
        for accumulator in self.code.accumulators.values():
            array = accumulator.array
            if array in written:
                results[array.name] = accumulator.gradient(written[array]) + results.get(
                    array.name, 0
                )
        return results

    def _difference(
        self, actual: Mapping[Name, Tensor], expected: Mapping[Name, Tensor]
    ) -> str | None:
        found = first_difference(actual, expected)
        if found is None:
            return None
        name, how = found
        return f"{self._namer.array(Array(*name, (), self.code.dtype))} {how}"

    def _wrong_derivative(self) -> Fault | None:
        """The first operation whose row's derivative is not autograd's of the row's meaning."""
        graph = self.code.graph
        nodes = graph.nodes()
        active = active_nodes(nodes, {array.name for array in graph.inputs()})
        with torch.no_grad():
            values = evaluate_nodes(nodes, self._inputs)
        for node in (node for node in nodes if node in active and not is_custom(node)):
            for position, arg in enumerate(node.args):
                found = self._check_derivative(node, position, values) if arg in active else None
                if found is not None:
                    line = self._namer.comment(node, graph.origins)
                    where = f"the derivative of `{node.op}`" + (f", for {line}" if line else "")
                    return Fault(where, f"the cotangent of operand {position} {found}")
        return None

    def _check_derivative(
        self, node: Node, position: int, values: Mapping[Node, Tensor]
    ) -> str | None:
        operands = [values[arg] for arg in node.args]
        source = operands[position] = operands[position].detach().requires_grad_()
        with torch.enable_grad():
            result = node.operation.evaluate(node.attrs, self._inputs, *operands)
        cotangent = random_like(result)
        expected = vjp([result], {position: source}, [cotangent])[position]

        seed = leaves.array(Array(Kind.Y_GRAD, 0, node.field_shape, node.dtype))
        term = pull_back(node, seed, position, strong_zero=False)
        actual = torch.zeros_like(expected)
        if term is not None:
            actual = evaluate_nodes([term], self._inputs, {**values, seed: cotangent})[term]
        if node.op == "update_slice":  # where its part is masked, any cotangent will do
            actual = actual.where(source != 0, expected)
        return difference(actual.expand_as(expected), expected)
