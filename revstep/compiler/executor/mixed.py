"""The stepper of a partly fused step: kernels and PyTorch calls take turns, one step at a time.

Forward, no graph is built. In reverse the step is taken again, with a graph for each part of
PyTorch calls, and the parts are differentiated from last to first.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from revstep.compiler.executor.parts import CompiledPart
from revstep.compiler.executor.workspace import Constants, Workspace
from revstep.compiler.frontend.instructions import Trace
from revstep.compiler.frontend.partition import EagerPart
from revstep.compiler.ir.graph import Name
from revstep.compiler.pipeline import Names
from revstep.core.specs import Cotangents, Leaves
from revstep.kernels.step_table import Binding
from revstep.runtime import context
from revstep.runtime.stepper import Outcome, Program

# Cotangents, by instruction.
_Pairs: TypeAlias = Iterable[tuple[int, Tensor | None]]


def active_values(trace: Trace, wanted: Names) -> frozenset[int]:
    """The instructions whose results may depend on `wanted`, at some step."""
    active: set[int] = set()
    while True:
        for n, instruction in enumerate(trace.instructions):
            spec, func = instruction.spec, instruction.func
            smooth = spec is None or spec.dtype.is_floating_point or spec.dtype.is_complex
            source = instruction.is_input and (func, instruction.args[0]) in wanted
            passes_on = smooth and func is not Tensor.detach
            if source or (passes_on and not active.isdisjoint(instruction.operands())):
                active.add(n)
        carried = enumerate(trace.results[: trace.leaves])
        more = wanted.union(("state", i) for i, n in carried if n in active)
        if more == wanted:
            return frozenset(active)
        wanted = more


@dataclass
class MixedProgram(Program):
    """Its parameters are the leaves of xs, then the trace's own."""

    trace: Trace
    parts: list[CompiledPart | EagerPart]
    constants: Constants
    inputs: int  # leaves of xs
    every: int
    active: frozenset[int]
    autocast: context.Autocast
    ys: Leaves

    def forward_pass(self, params: Leaves, lossy: bool) -> "MixedStepper":
        return MixedStepper(self, params, self.ys, ())

    def outcome(self, state: Leaves) -> Outcome:
        outputs = (*(leaf.clone() for leaf in state), *self.ys)  # a step may pass a leaf through
        self.ys = ()  # the graph keeps this program
        pairs = zip(outputs, self.trace.results, strict=True)
        return Outcome(outputs, tuple(leaf for leaf, n in pairs if n not in self.active))

    def reverse_pass(
        self, params: Leaves, saved: Leaves, outputs_bar: Cotangents
    ) -> "MixedStepper":
        return MixedStepper(self, params, (), outputs_bar)

    def wanted_by(self, kernel: CompiledPart) -> Names:
        code = self.trace.instructions
        params = (code[n].args[0] for n in self.active if code[n].func == "param")
        names = [("x", n) for n in kernel.inputs if n in self.active]
        return kernel.code.active(frozenset([*names, *(("param", i) for i in params)]))


class MixedStepper:
    run_length = 16

    def __init__(
        self, program: MixedProgram, params: Leaves, ys: Leaves, ys_bar: Cotangents
    ) -> None:
        self._program, self._trace, self._ys, self._ys_bar = program, program.trace, ys, ys_bar
        params = tuple(param.detach() for param in params)
        self._xs, own = params[: program.inputs], params[program.inputs :]
        sources = {"param": own, "scalar": program.constants.scalars}
        sources["object"] = program.constants.objects
        inputs = [(n, i) for n, i in enumerate(self._trace.instructions) if i.is_input]
        self._fixed = {n: sources[i.func][i.args[0]] for n, i in inputs if i.func in sources}
        self._params = {n: program.inputs + i.args[0] for n, i in inputs if i.func == "param"}
        self._kernels = {
            id(k): (
                Workspace(k.code, own, program.constants, self._trace.device),
                program.wanted_by(k),
            )
            for k in program.parts
            if isinstance(k, CompiledPart)
        }
        self._totals: list[Tensor | None] = [None] * len(params)

    def advance(self, state: Leaves, start: int, steps: int, record: Leaves | None) -> Leaves:
        leaves, every = self._trace.leaves, self._program.every
        with context.for_steps(self._program.autocast), torch.no_grad():
            for t in range(start, start + steps):
                for stack, leaf in zip(record or (), state, strict=False):
                    stack[t - start] = leaf
                values = self._inputs(t, state)
                for part in self._program.parts:
                    self._forward(part, values)
                results = [values[n] for n in self._trace.results]
                for stack, y in zip(self._ys, results[leaves:], strict=False):
                    if (t + 1) % every == 0:
                        stack[t // every] = y
                state = tuple(results[:leaves])
        return state

    def reverse(self, cotangent: Cotangents, start: int, record: Leaves) -> Cotangents:
        for offset in reversed(range(len(record[0]))):
            state = tuple(stack[offset] for stack in record)
            cotangent = self._reverse_step(start + offset, state, cotangent)
        return cotangent

    def gradients(self) -> Cotangents:
        for runner, _ in self._kernels.values():
            for i, gradient in runner.gradients().items():
                self._add(len(self._xs) + i, gradient)
        return tuple(self._totals)

    def _inputs(self, t: int, state: Leaves) -> dict[int, Any]:
        """The state and x are a trace's first instructions."""
        return self._fixed | dict(enumerate((*state, *(x[t] for x in self._xs))))

    def _forward(self, part: CompiledPart | EagerPart, values: dict[int, Any]) -> None:
        code = self._trace.instructions
        if isinstance(part, EagerPart):
            values |= self._call(part, {n: values[n] for n in part.inputs})
            return
        runner, _ = self._kernels[id(part)]
        arrays = _bound(runner, "x", {n: values[n] for n in part.inputs})
        for n in part.outputs:
            spec = code[n].spec
            assert spec is not None
            values[n] = runner.empty(*spec.shape)
            arrays["y", n] = Binding(values[n][None])
        runner.step(part.code.forward(True), arrays)
        for n in part.outputs:
            if (spec := code[n].spec) and spec.dtype == torch.bool:
                values[n] = values[n].bool()

    def _call(self, calls: EagerPart, values: dict[int, Any]) -> dict[int, Any]:
        for n in calls.numbers:
            instruction = self._trace.instructions[n]
            result = values[n] = instruction.run(values.__getitem__)
            if instruction.spec and result.shape != instruction.spec.shape:
                raise RuntimeError(
                    f"the shape that {instruction.func.__name__} gives in this step depends on the "
                    "state, which a traced step cannot follow; pass backend='torch'"
                )
        return {n: values[n] for n in calls.outputs}

    def _reverse_step(self, t: int, state: Leaves, cotangent: Cotangents) -> Cotangents:
        program, values, graphs = self._program, self._inputs(t, state), {}
        with context.for_steps(program.autocast):
            for part in program.parts:
                if isinstance(part, EagerPart):
                    leaves = {n: values[n] for n in part.inputs}
                    wanted = [n for n in leaves if n in program.active]
                    leaves |= {n: leaves[n].detach().requires_grad_() for n in wanted}
                    outputs = self._call(part, leaves)
                    graphs[id(part)] = ({n: leaves[n] for n in wanted}, outputs)
                    values |= {n: output.detach() for n, output in outputs.items()}
                elif part is not program.parts[-1]:
                    self._forward(part, values)
        kept = (t + 1) % program.every == 0
        ys_bar = (
            bar[t // program.every] if kept and bar is not None else None for bar in self._ys_bar
        )
        bars: dict[int, Tensor] = {}
        _merge(bars, zip(self._trace.results, (*cotangent, *ys_bar), strict=True))
        for part in reversed(program.parts):
            seeds = {n: bars.pop(n) for n in part.outputs if n in bars and n in program.active}
            if isinstance(part, EagerPart):
                _merge(bars, _differentiate(*graphs.pop(id(part)), seeds))
            else:
                _merge(bars, self._reverse_kernel(part, values, seeds))
        for n, bar in bars.items():
            if n in self._params:
                self._add(self._params[n], bar)
            elif 0 <= (i := n - len(state)) < len(self._xs):
                total = self._totals[i]
                total = self._totals[i] = torch.zeros_like(self._xs[i]) if total is None else total
                total[t] = bar
        return tuple(map(bars.get, range(len(state))))

    def _reverse_kernel(
        self, kernel: CompiledPart, values: dict[int, Any], seeds: dict[int, Tensor]
    ) -> _Pairs:
        runner, active = self._kernels[id(kernel)]
        reverse = kernel.code.reverse(active, active.intersection(("y", n) for n in seeds))
        if reverse is None:
            return []
        bars = {n: runner.empty(*values[n].shape) for kind, n in reverse.gives if kind == "x"}
        arrays = _bound(runner, "x", {n: values[n] for n in kernel.inputs})
        arrays |= _bound(runner, "y_seed", seeds) | _bound(runner, "x_bar", bars)
        runner.step(reverse.code, arrays)
        return [(n, bar.to(values[n])) for n, bar in bars.items()]

    def _add(self, index: int, gradient: Tensor) -> None:
        total = self._totals[index]
        self._totals[index] = gradient.clone() if total is None else total.add_(gradient)


def _bound(runner: Workspace, kind: str, tensors: dict[int, Tensor]) -> dict[Name, Binding]:
    return {(kind, n): Binding(runner.native(tensor)[None]) for n, tensor in tensors.items()}


def _differentiate(
    leaves: dict[int, Tensor], outputs: dict[int, Tensor], seeds: dict[int, Tensor]
) -> _Pairs:
    seeded = [n for n in seeds if outputs[n].requires_grad]
    if not seeded:
        return []
    ends, bars = [outputs[n] for n in seeded], [seeds[n] for n in seeded]
    found = torch.autograd.grad(ends, list(leaves.values()), bars, allow_unused=True)
    return [
        (n, bar if bar is None else bar.to_dense()) for n, bar in zip(leaves, found, strict=True)
    ]


def _merge(bars: dict[int, Tensor], terms: _Pairs) -> None:
    for n, term in terms:
        if term is not None:
            bars[n] = bars[n] + term if n in bars else term
