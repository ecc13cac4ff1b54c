"""The partial executor, for a step that is fused in part: kernels and PyTorch calls take turns.

Its time loop is in Python. Forward, no autograd graph is built. In reverse the step is taken again,
with a graph for each eager part, and the parts are differentiated from last to first. Every value
is known by the number of the instruction that makes it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from revstep.compiler.executor.fallback import forward_kernel, reverse_kernel
from revstep.compiler.executor.parts import CompiledPart
from revstep.compiler.executor.traced import TracedLoop
from revstep.compiler.executor.workspace import Workspace
from revstep.compiler.frontend.instructions import Instruction, Trace
from revstep.compiler.frontend.partition import EagerPart
from revstep.compiler.ir.arrays import Kind, Name, Names
from revstep.core.specs import Cotangents, Leaves, Spec
from revstep.kernels.step_table import Binding
from revstep.runtime import context
from revstep.runtime.compile_error import generating_code
from revstep.runtime.gradients import GradientSums, y_cotangents_at
from revstep.runtime.loop import Loop, Mask
from revstep.runtime.stepper import Outcome, Stepper, advance_stepwise, reverse_stepwise

# By instruction: tensors, and the trace's run-time numbers and objects.
_Values: TypeAlias = dict[int, Any]
_Tensors: TypeAlias = dict[int, Tensor]


@dataclass(frozen=True, kw_only=True, eq=False)
class PartialLoop(TracedLoop):
    """A loop whose step is a sequence of fused and eager parts.

    Attributes:
        trace: The whole step.
        parts: In the order that they run.
        autocast: The settings that the eager parts run under.
    """

    trace: Trace
    parts: list[CompiledPart | EagerPart]
    autocast: context.Autocast

    vmap_may_fail = True

    def forward(self, inputs: Leaves, needs_grad: Mask) -> "PartialStepper":
        """Its stepper owns the stacks of ys."""
        params = inputs[self.state_count :]
        return PartialStepper(self, params, self.active(needs_grad), ys=self.empty_ys())

    def reverse(
        self, params: Leaves, needs_grad: Mask, residuals: Leaves, y_cotangents: Cotangents
    ) -> "PartialStepper":
        """Its stepper builds each reverse kernel when it first needs it."""
        return PartialStepper(self, params, self.active(needs_grad), y_cotangents=y_cotangents)

    def jvp(self, has_tangent: Mask) -> Loop:
        """The tangent loop runs all of the trace in PyTorch."""
        return self.fallback.build().jvp(has_tangent)

    def vmap(self, is_batched: Mask, size: int) -> Loop:
        """The batched loop runs all of the trace in PyTorch."""
        return self.fallback.build().vmap(is_batched, size)

    def active(self, needs_grad: Mask) -> frozenset[int]:
        """The values that may depend, at some step, on an input that needs a gradient."""
        sources = self.names_in(needs_grad)
        active: set[int] = set()
        while True:
            for number, instruction in enumerate(self.trace.instructions):
                if instruction.input is not None:
                    if instruction.input in sources:
                        active.add(number)
                elif _passes_gradients(instruction) and active.intersection(instruction.operands()):
                    active.add(number)
            next_state = self.trace.results[: self.state_count]
            carried = {(Kind.STATE, i) for i, number in enumerate(next_state) if number in active}
            if carried <= sources:
                return frozenset(active)
            sources |= carried

    def active_in(self, part: CompiledPart, active: frozenset[int]) -> Names:
        """The same for one part's own inputs and results, under the names that its kernels use."""
        sources = [(Kind.X, number) for number in part.inputs if number in active]
        for number in active:
            instruction = self.trace.instructions[number]
            if instruction.input is not None and instruction.input.kind == "param":
                sources.append((Kind.PARAM, instruction.input.number))
        with generating_code("differentiating the step"):
            return part.code.active(frozenset(sources))


def _passes_gradients(instruction: Instruction) -> bool:
    if instruction.func is Tensor.detach:
        return False
    spec = instruction.spec
    return spec is None or spec.dtype.is_floating_point or spec.dtype.is_complex


class PartialStepper(Stepper):
    """Takes one pass of a `PartialLoop`: a forward one fills `ys`, and a reverse one has none."""

    run_length = 16

    def __init__(
        self,
        loop: PartialLoop,
        params: Leaves,
        active: frozenset[int],
        *,
        ys: Leaves = (),
        y_cotangents: Cotangents = (),
    ) -> None:
        self._loop = loop
        self._trace = loop.trace
        self._active = active
        self._ys = ys
        self._y_cotangents = y_cotangents
        params = tuple(param.detach() for param in params)
        self._xs = params[: loop.xs_count]
        self._sums = GradientSums(self._xs, len(params))

        own = params[loop.xs_count :]
        sources = {"param": own, "scalar": loop.constants.scalars, "object": loop.constants.objects}
        self._fixed: _Values = {}  # the inputs that are the same at every step
        # The place among `params` of each value that is one. The state and x are the first values.
        self._param_places = {loop.state_count + i: i for i in range(loop.xs_count)}
        for number, instruction in enumerate(self._trace.instructions):
            source = instruction.input
            if source is not None and source.kind in sources:
                self._fixed[number] = sources[source.kind][source.number]
                if source.kind == "param":
                    self._param_places[number] = loop.xs_count + source.number

        self._runners: list[_FusedRunner | _EagerRunner] = []
        for part in loop.parts:
            if isinstance(part, CompiledPart):
                self._runners.append(_FusedRunner(loop, part, own, active))
            else:
                self._runners.append(_EagerRunner(self._trace, part, active))

    def advance(self, state: Leaves, start: int, steps: int, record: Leaves | None) -> Leaves:
        """Run each part of each step in turn."""
        with context.for_steps(self._loop.autocast), torch.no_grad():
            return advance_stepwise(self._step, state, start, steps, record)

    def finish(self, state: Leaves) -> Outcome:
        """The last state is copied, since a step may pass a leaf through."""
        outputs = (*(leaf.clone() for leaf in state), *self._ys)
        pairs = zip(outputs, self._trace.results, strict=True)
        return Outcome(outputs, tuple(leaf for leaf, number in pairs if number not in self._active))

    def reverse(self, cotangent: Cotangents, start: int, record: Leaves) -> Cotangents:
        """Take each step again, and differentiate its parts."""
        return reverse_stepwise(self._reverse_step, cotangent, start, record)

    def gradients(self) -> Cotangents:
        """The eager parts' sums, plus those that the kernels have kept."""
        for runner in self._runners:
            if isinstance(runner, _FusedRunner):
                for i, gradient in runner.workspace.gradients().items():
                    self._sums.add(len(self._xs) + i, gradient)
        return self._sums.totals()

    def _inputs(self, t: int, state: Leaves) -> _Values:
        x = [leaf[t] for leaf in self._xs]
        return self._fixed | dict(enumerate((*state, *x)))

    def _step(self, t: int, state: Leaves) -> Leaves:
        values = self._inputs(t, state)
        for runner in self._runners:
            runner.forward(values)
        results = [values[number] for number in self._trace.results]
        if self._ys and (t + 1) % self._loop.every == 0:
            for stack, leaf in zip(self._ys, results[len(state) :], strict=True):
                stack[t // self._loop.every] = leaf
        return tuple(results[: len(state)])

    def _reverse_step(self, t: int, state: Leaves, cotangent: Cotangents) -> Cotangents:
        values = self._inputs(t, state)
        with context.for_steps(self._loop.autocast):
            for runner in self._runners:
                if isinstance(runner, _EagerRunner):
                    runner.forward_with_graph(values)
                elif runner is not self._runners[-1]:  # nothing reads the last one's results
                    runner.forward(values)

        cotangent += y_cotangents_at(t, self._y_cotangents, self._loop.every)
        cotangents: _Tensors = {}
        _accumulate(cotangents, zip(self._trace.results, cotangent, strict=True))
        for runner in reversed(self._runners):
            seeds = {
                number: cotangents.pop(number)
                for number in runner.part.outputs
                if number in cotangents and number in self._active
            }
            _accumulate(cotangents, runner.reverse(values, seeds).items())

        for number, term in cotangents.items():
            if number in self._param_places:
                self._sums.add_from_step(self._param_places[number], t, term)
        return tuple(map(cotangents.get, range(len(state))))


def _accumulate(cotangents: _Tensors, terms: Iterable[tuple[int, Tensor | None]]) -> None:
    for number, term in terms:
        if term is not None:
            cotangents[number] = cotangents[number] + term if number in cotangents else term


class _FusedRunner:
    """Runs a fused part's kernels, for one pass."""

    def __init__(
        self, loop: PartialLoop, part: CompiledPart, params: Leaves, active: frozenset[int]
    ) -> None:
        self.part = part
        self.workspace = Workspace(part.code, params, loop.constants, loop.trace.device)
        self._active = loop.active_in(part, active)
        self._forward = forward_kernel(part.code, with_y=True)
        self._output_specs: dict[int, Spec] = {}
        for number in part.outputs:
            spec = loop.trace.instructions[number].spec
            assert spec is not None
            self._output_specs[number] = spec

    def forward(self, values: _Values) -> None:
        """Add the part's outputs to `values`."""
        arrays = self._bind_inputs(values)
        for number, spec in self._output_specs.items():
            values[number] = self.workspace.empty(spec.shape, spec.dtype)
            arrays[Kind.Y, number] = Binding(values[number][None])
        self.workspace.step(self._forward, arrays)

    def reverse(self, values: _Values, seeds: _Tensors) -> _Tensors:
        """The cotangents of the part's inputs, from those of its outputs."""
        seeded = self._active.intersection((Kind.Y, number) for number in seeds)
        reverse = reverse_kernel(self.part.code, self._active, seeded)
        if reverse is None:
            return {}
        arrays = self._bind_inputs(values)
        for number, seed in seeds.items():
            native = self.workspace.native(seed, self._output_specs[number].dtype)
            arrays[Kind.Y_GRAD, number] = Binding(native[None])
        cotangents = {}
        for kind, number in reverse.gives:
            if kind is Kind.X:
                dtype = self.part.code.input_dtypes[kind, number]
                cotangents[number] = self.workspace.empty(values[number].shape, dtype)
                arrays[Kind.X_GRAD, number] = Binding(cotangents[number][None])
        self.workspace.step(reverse.kernel, arrays)
        return {number: cotangent.to(values[number]) for number, cotangent in cotangents.items()}

    def _bind_inputs(self, values: _Values) -> dict[Name, Binding]:
        arrays = {}
        for number in self.part.inputs:
            name = (Kind.X, number)
            arrays[name] = Binding(self.workspace.native_input(name, values[number])[None])
        return arrays


class _PartGraph(NamedTuple):
    """The two ends of an eager part's autograd graph."""

    leaves: _Tensors
    outputs: _Tensors


class _EagerRunner:
    """Runs an eager part's PyTorch calls, for one pass."""

    def __init__(self, trace: Trace, part: EagerPart, active: frozenset[int]) -> None:
        self.part = part
        self._instructions = trace.instructions
        self._active_inputs = [number for number in part.inputs if number in active]
        self._graph = _PartGraph({}, {})

    def forward(self, values: _Values) -> None:
        """Add the part's outputs to `values`."""
        values |= self._run({number: values[number] for number in self.part.inputs})

    def forward_with_graph(self, values: _Values) -> None:
        """`forward`, which keeps an autograd graph for the next `reverse`."""
        leaves = {
            number: values[number].detach().requires_grad_() for number in self._active_inputs
        }
        outputs = self._run({number: values[number] for number in self.part.inputs} | leaves)
        self._graph = _PartGraph(leaves, outputs)
        values |= {number: output.detach() for number, output in outputs.items()}

    def reverse(self, values: _Values, seeds: _Tensors) -> _Tensors:
        """The cotangents of the part's inputs, from those of its outputs."""
        leaves, outputs = self._graph
        self._graph = _PartGraph({}, {})
        seeded = [number for number in seeds if outputs[number].requires_grad]
        if not seeded:
            return {}
        gradients = torch.autograd.grad(
            [outputs[number] for number in seeded],
            list(leaves.values()),
            [seeds[number] for number in seeded],
            allow_unused=True,
        )
        pairs = zip(leaves, gradients, strict=True)
        return {number: gradient.to_dense() for number, gradient in pairs if gradient is not None}

    def _run(self, values: _Values) -> _Values:
        """From the part's inputs to its outputs. The values in between go when it returns."""
        for number in self.part.numbers:
            instruction = self._instructions[number]
            values[number] = instruction.run(values.__getitem__)
            if instruction.spec and values[number].shape != instruction.spec.shape:
                raise RuntimeError(
                    f"the shape that {instruction.name} gives in this step depends on the "
                    "state, which a traced step cannot follow; pass backend='torch'"
                )
        return {number: values[number] for number in self.part.outputs}
