"""What runs one part of a program for one pass, forward and in reverse.

Every value and cotangent that a runner hands on is dense and has its spec, so kernels can take its
address. None is ever written again.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from revstep.compiler.executor.fallback import forward_kernel, reverse_kernel
from revstep.compiler.executor.partial.joint_graph import JointGraph
from revstep.compiler.executor.partial.plan import Plan
from revstep.compiler.executor.partial.program import CompiledPart, Part, TorchPart
from revstep.compiler.executor.workspace import Constants, Workspace
from revstep.compiler.frontend import primitives
from revstep.compiler.ir.arrays import Kind, Name
from revstep.compiler.pipeline import Kernel
from revstep.core.errors import InvalidTraceError
from revstep.core.specs import Leaves, Spec
from revstep.core.tensors import dense
from revstep.kernels.routine import Launcher
from revstep.kernels.transfer import upload
from revstep.runtime import context

# Values, or their cotangents, by number.
Values: TypeAlias = dict[int, Tensor]

_SMALL_BYTES = 2**17


def accumulate(cotangents: Values, number: int, term: Tensor) -> None:
    """Add a term to a value's cotangent."""
    cotangents[number] = cotangents[number] + term if number in cotangents else term


class Runner(ABC):
    """Runs one part."""

    @abstractmethod
    def forward(self, values: Values) -> None:
        """Add what the part makes to `values`."""

    def repeat(self, values: Values) -> None:
        """`forward`, in a reverse step."""
        self.forward(values)

    @abstractmethod
    def reverse(self, values: Values, cotangents: Values) -> None:
        """Take its outputs' cotangents out of `cotangents`, and add to those of its inputs."""


def make_runner(
    plan: Plan, part: Part, params: Leaves, constants: Constants, autocast: context.Autocast
) -> Runner:
    """The runner that a plan calls for."""
    if isinstance(part, CompiledPart):
        return FusedRunner(plan, part, params, constants)
    derivative = plan.derivatives.get(part)
    if derivative is not None and derivative.joint is not None:
        return _JointRunner(plan, part, derivative.joint)
    if derivative is not None and derivative.needs_grad is not None:
        return _OwnRuleRunner(plan, part, constants, autocast)
    return _AutogradRunner(plan, part, constants, autocast)


class _Launch(NamedTuple):
    """A kernel, which takes some values, then some cotangents, then new tensors for its results.

    Attributes:
        values: Their numbers, each with the dtype to convert it to, or None.
        cotangents: Their numbers.
        results: Their numbers, each with a function that allocates it.
    """

    launch: Launcher
    values: list[tuple[int, torch.dtype | None]]
    cotangents: list[int]
    results: list[tuple[int, Callable[[], Tensor]]]


class FusedRunner(Runner):
    """Runs a part's kernels.

    Attributes:
        workspace: It sums the parameters' gradients.
    """

    def __init__(
        self, plan: Plan, part: CompiledPart, params: Leaves, constants: Constants
    ) -> None:
        self._device = plan.program.device
        self.workspace = Workspace(part.code, params, constants, self._device)
        self._part = part
        self._specs = plan.specs
        self._active = plan.activity.names[part]
        self._outputs = dict(zip(part.arrays, part.outputs, strict=True))
        self._forward: _Launch | None = None
        self._reverses: dict[tuple[int, ...], _Launch | None] = {}  # by the seeded arrays

    def forward(self, values: Values) -> None:
        """Launch the forward kernel."""
        if self._forward is None:
            self._forward = self._bind(forward_kernel(self._part.code, with_y=True))
        values.update(self._run(self._forward, values, {}))

    def reverse(self, values: Values, cotangents: Values) -> None:
        """Launch the kernel for the outputs that have a cotangent."""
        seeded = tuple([array for array, n in self._outputs.items() if n in cotangents])
        if seeded not in self._reverses:
            seeds = self._active.intersection((Kind.Y, array) for array in seeded)
            reverse = reverse_kernel(self._part.code, self._active, seeds)
            self._reverses[seeded] = reverse and self._bind(reverse.kernel)
        if (launch := self._reverses[seeded]) is not None:
            for number, term in self._run(launch, values, cotangents):
                spec = self._specs[number]
                if term.dtype != spec.dtype or term.device != spec.device:
                    term = term.to(spec.device, spec.dtype)
                accumulate(cotangents, number, term)
        for array in seeded:
            del cotangents[self._outputs[array]]

    def _run(self, launch: _Launch, values: Values, cotangents: Values) -> list[tuple[int, Tensor]]:
        tensors = [
            values[n] if dtype is None else upload(values[n], self._device).to(dtype)
            for n, dtype in launch.values
        ]
        tensors += [cotangents[number] for number in launch.cotangents]
        results = []
        for number, allocate in launch.results:
            result = allocate()
            tensors.append(result)
            results.append((number, result))
        launch.launch(tensors)
        return results

    def _bind(self, kernel: Kernel) -> _Launch:
        def numbers(kind: Kind) -> list[int]:
            return [array.number for array in kernel.arguments if array.kind is kind]

        kinds = (Kind.X, Kind.Y_GRAD, Kind.Y, Kind.X_GRAD)
        names: list[Name] = [(kind, number) for kind in kinds for number in numbers(kind)]
        values = []
        for number in numbers(Kind.X):
            bound = self._as_bound(number)
            values.append((number, None if bound == self._specs[number] else bound.dtype))
        results = [(n, self._specs[n]) for n in map(self._outputs.__getitem__, numbers(Kind.Y))]
        results += [(number, self._as_bound(number)) for number in numbers(Kind.X_GRAD)]
        cotangents = [self._outputs[array] for array in numbers(Kind.Y_GRAD)]
        allocators = [(number, _allocator(spec)) for number, spec in results]
        return _Launch(self.workspace.launcher(kernel, names), values, cotangents, allocators)

    def _as_bound(self, number: int) -> Spec:
        """An input's spec as kernels read it."""
        spec = self._specs[number]
        dtype = self._part.code.input_dtypes[Kind.X, number]
        return Spec(
            spec.shape, dtype.to_complex() if spec.dtype.is_complex else dtype, self._device
        )


def _allocator(spec: Spec) -> Callable[[], Tensor]:
    """`empty_like` takes a third of the time of `empty`, which matters for a small tensor."""
    empty = functools.partial(torch.empty, spec.shape, dtype=spec.dtype, device=spec.device)
    return functools.partial(torch.empty_like, empty()) if spec.nbytes <= _SMALL_BYTES else empty


class _JointRunner(Runner):
    """Runs a part's captured operators. Their results' shapes and dtypes cannot change."""

    def __init__(self, plan: Plan, part: TorchPart, joint: JointGraph) -> None:
        self._part = part
        self._joint = joint
        self._specs = plan.specs
        self._seeded = [part.outputs[place] for place in joint.seeded]
        self._made = plan.made_by(part)
        self._reads = plan.derivatives[part].reads
        self._active_inputs = [n for n in part.inputs if n in plan.activity.values]

    def forward(self, values: Values) -> None:
        results = self._joint.forward(*[values[number] for number in self._part.inputs])
        for number, result in zip(self._made, results, strict=True):
            values[number] = result.contiguous()

    def reverse(self, values: Values, cotangents: Values) -> None:
        if cotangents.keys().isdisjoint(self._seeded):
            return
        operands = [
            cotangents.pop(n) if n in cotangents else primitives.full(self._specs[n], 0)
            for n in self._seeded
        ]
        operands += [values[number] for number in self._reads]
        terms = self._joint.backward(*operands)
        for number, term in zip(self._active_inputs, terms, strict=True):
            if term is not None:
                accumulate(cotangents, number, term.contiguous())


class _AutogradRunner(Runner):
    """Makes a part's own calls. In a reverse step it makes them again, with an autograd graph."""

    def __init__(
        self, plan: Plan, part: TorchPart, constants: Constants, autocast: context.Autocast
    ) -> None:
        self._part = part
        self._specs = plan.specs
        self._constants = constants
        self._autocast = autocast
        has_derivative = part in plan.derivatives
        self._active = {n for n in part.inputs if has_derivative and n in plan.activity.values}
        self._leaves: Values = {}
        self._outputs: Leaves = ()

    def forward(self, values: Values) -> None:
        self._run(values, values.__getitem__)

    def repeat(self, values: Values) -> None:
        leaves = self._leaves = {n: values[n].detach().requires_grad_() for n in self._active}
        with torch.enable_grad():
            self._outputs = self._run(values, lambda number: leaves.get(number, values[number]))

    def reverse(self, values: Values, cotangents: Values) -> None:
        outputs, seeds = [], []
        for number, output in zip(self._part.outputs, self._outputs, strict=True):
            seed = cotangents.pop(number, None)
            if seed is not None and output.requires_grad:
                outputs.append(output)
                seeds.append(seed)
        leaves = self._leaves
        self._leaves, self._outputs = {}, ()
        if not outputs:
            return
        terms = torch.autograd.grad(outputs, list(leaves.values()), seeds, allow_unused=True)
        for number, term in zip(leaves, terms, strict=True):
            if term is not None:
                checked = _checked(term.to_dense(), self._specs[number], self._part)
                accumulate(cotangents, number, checked)

    def _run(self, values: Values, lookup: Callable[[int], Tensor]) -> Leaves:
        part = self._part
        inputs = tuple(map(lookup, part.inputs))
        if self._autocast:
            with context.autocast_as(self._autocast):
                outputs = part.function(self._constants, inputs)
        else:
            outputs = part.function(self._constants, inputs)
        for number, output in zip(part.outputs, outputs, strict=True):
            plain = output.detach() if output.requires_grad else output
            values[number] = _checked(plain, self._specs[number], part)
        return outputs


class _OwnRuleRunner(_AutogradRunner):
    """Makes a call that has a `pull_back`, and so needs no autograd graph."""

    def __init__(
        self, plan: Plan, part: TorchPart, constants: Constants, autocast: context.Autocast
    ) -> None:
        super().__init__(plan, part, constants, autocast)
        self._derivative = plan.derivatives[part]

    def repeat(self, values: Values) -> None:
        self.forward(values)

    def reverse(self, values: Values, cotangents: Values) -> None:
        own, needs_grad = self._part.own_derivative, self._derivative.needs_grad
        assert own is not None
        assert own.call.pull_back is not None
        seeds = tuple(cotangents.pop(number, None) for number in own.results)
        if all(seed is None for seed in seeds):
            return
        read = tuple(values[number] for number in self._derivative.reads)
        functions = own.closures(self._constants, read[: len(own.params)])
        results = read[len(own.params) :] or None
        terms = own.call.pull_back.gradients(
            functions, results, seeds, own.call.options, needs_grad
        )
        for number, term in zip(own.operands + own.params, terms, strict=True):
            if term is not None:
                accumulate(cotangents, number, _checked(term, self._specs[number], self._part))


def _checked(tensor: Tensor, spec: Spec, part: TorchPart) -> Tensor:
    """A tensor that PyTorch has made, in the form that kernels will assume."""
    if (tensor.shape, tensor.dtype, tensor.device) != spec:
        raise InvalidTraceError(
            f"the shape or dtype that `{part.name}` gives depends on the state, which a trace "
            "cannot follow; keep it fixed, or pass backend='torch'"
        )
    return dense(tensor)
