"""Functions from a vector to another of its form, and their Jacobians, transposes and batches.

A map is y = F(x, params), where x and y are tuples of real tensors. PyTorch can always run it. If
it fuses whole, it is also a step with the state x, and the maps that are derived from it fuse too.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch

from revstep.compiler.executor.fallback import forward_kernel
from revstep.compiler.executor.workspace import Constants, Workspace
from revstep.compiler.ir import leaves
from revstep.compiler.ir.arrays import Access, Array, Kind, Name, Names
from revstep.compiler.ir.graph import Graph, Output, rebuilt
from revstep.compiler.ir.node import Node
from revstep.compiler.pipeline import CompiledStep
from revstep.core import backends, cache, errors, functorch
from revstep.core.backends import Backend
from revstep.core.errors import BackendUnavailableError, Unsupported
from revstep.core.specs import Leaves
from revstep.eager import flat_step
from revstep.kernels import step_table
from revstep.kernels.step_table import Binding
from revstep.runtime import context
from revstep.runtime.compile_error import CompileError, generating_code
from revstep.runtime.loop import Mask

# From x and the parameters to y. It reads no other tensor that carries a derivative.
Function: TypeAlias = Callable[[Leaves, Leaves], Leaves]


@dataclass(frozen=True)
class Map:
    """y = F(x, params).

    Attributes:
        function: F in PyTorch.
        code: F as a step, if it fuses whole.
        constants: The run-time numbers and objects of that step.
        leaves: How many tensors x has.
        param_count: How many parameters there are.
        backend: The one that the user asked for.
    """

    function: Function
    code: CompiledStep | None
    constants: Constants
    leaves: int
    param_count: int
    backend: Backend

    def jacobian(self) -> "Map":
        """v ↦ ∂F/∂x·v. The point x at which that is taken follows the parameters."""
        count = self.param_count

        def function(v: Leaves, params: Leaves) -> Leaves:
            at = tuple(leaf.contiguous() for leaf in params[count:])
            return flat_step.push_forward(
                lambda x: self.function(x, params[:count]), at, dict(enumerate(v))
            )[1]

        code = self._derived(_jacobian, self.leaves, count)
        return replace(self, function=function, code=code, param_count=count + self.leaves)

    def transpose(self) -> "Map":
        """v ↦ (∂F/∂x)ᵀ·v, with the parameters of `jacobian`."""
        count = self.param_count

        def function(v: Leaves, params: Leaves) -> Leaves:
            return pull_back(lambda x: self.function(x, params[:count]), params[count:], v)

        code = self._derived(_transpose, self.leaves, count)
        return replace(self, function=function, code=code, param_count=count + self.leaves)

    def batched(self, is_batched: Mask, size: int) -> "Map":
        """F over a new first axis of x, y and the parameters in `is_batched`."""
        axes = tuple(0 if flag else None for flag in is_batched)
        function = torch.vmap(self.function, in_dims=(0, axes if axes else None))
        params = itertools.compress(range(self.param_count), is_batched)
        names = _state(self.leaves).union((Kind.PARAM, number) for number in params)
        return replace(self, function=function, code=self._derived(CompiledStep.vmap, names, size))

    def is_differentiable(self) -> bool:
        """Whether the code's transpose reads all of its vector, as it does not after `detach`."""
        assert self.code is not None
        read = self.code.read_in_reverse(_state(self.leaves))
        return all((Kind.NEXT_GRAD, i) in read for i in range(self.leaves))

    def _derived(self, derive: Callable[..., CompiledStep], *args: object) -> CompiledStep | None:
        if self.code is None:
            return None
        try:
            with generating_code("deriving a solve's operator"):
                return derive(self.code, *args)
        except CompileError as error:
            announce_fallback(error, self.backend)
        return None


class Operator:
    """A map with its parameters, as a function of x alone. It is for plain tensors."""

    def __init__(self, map: Map, params: Leaves) -> None:
        self.map = map
        self.params = params
        self._workspace: Workspace | None = None

    def __call__(self, x: Leaves) -> Leaves:
        """F(x), in contiguous tensors."""
        code = self.map.code
        if code is None:
            return tuple(leaf.contiguous() for leaf in self.map.function(x, self.params))
        if self._workspace is None:
            self._workspace = Workspace(code, self.params, self.map.constants, x[0].device)
        y = tuple(self._workspace.empty(leaf.shape, leaf.dtype) for leaf in x)
        arrays = {}
        for i, (source, target) in enumerate(zip(x, y, strict=True)):
            arrays[Kind.STATE, i] = Binding(self._workspace.native(source, source.dtype))
            arrays[Kind.NEXT, i] = Binding(target)
        rows = step_table.forward(0, 1, recorded=False)
        kernels = {step_table.FORWARD: forward_kernel(code, with_y=False)}
        self._workspace.execute(kernels, arrays, rows, rows[:, step_table.CODE] != 0, {})
        return y


def announce_fallback(error: CompileError, backend: Backend) -> None:
    """Warn that PyTorch is to run in the place of kernels, or raise if those were named."""
    if isinstance(error.cause, BackendUnavailableError | Unsupported):
        backends.fall_back(backend, str(error.cause))
    else:
        errors.report_internal_error(error.cause, error.activity, backend)


def is_affine(code: CompiledStep, leaves: int) -> bool:
    """Whether the Jacobian of a map's code is the same at every x."""
    return _state(leaves).isdisjoint(code.read_in_reverse(_state(leaves)))


def pull_back(function: Callable[[Leaves], Leaves], inputs: Leaves, cotangents: Leaves) -> Leaves:
    """The gradients of a function's inputs. They can be differentiated and transformed."""
    if functorch.in_transform_or_forward_ad():
        gradients: Leaves = torch.func.vjp(function, inputs)[1](cotangents)[0]
        return gradients
    # Plain autograd also takes Functions without a `setup_context`, and saved-tensor hooks.
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad() if create_graph else context.for_steps({}):
        sources = tuple(
            leaf.view_as(leaf)
            if create_graph and leaf.requires_grad
            else leaf.detach().requires_grad_()
            for leaf in inputs
        )
        pairs = zip(function(sources), cotangents, strict=True)
        seeded = [(output, cotangent) for output, cotangent in pairs if output.requires_grad]
    if not seeded:
        return tuple(map(torch.zeros_like, inputs))
    outputs, seeds = zip(*seeded, strict=True)
    found = torch.autograd.grad(
        outputs, sources, seeds, create_graph=create_graph, allow_unused=True
    )
    return tuple(
        torch.zeros_like(leaf) if gradient is None else gradient
        for leaf, gradient in zip(inputs, found, strict=True)
    )


def _state(leaves: int) -> Names:
    return frozenset((Kind.STATE, i) for i in range(leaves))


@cache.memoized(64)
def _jacobian(code: CompiledStep, leaves: int, param_count: int) -> CompiledStep:
    tangent = code.jvp({(Kind.STATE, i): (Kind.STATE, leaves + i) for i in range(leaves)})
    names: dict[Name, Name] = {}
    for i in range(leaves):
        names[Kind.STATE, i] = (Kind.PARAM, param_count + i)
        names[Kind.STATE, leaves + i] = (Kind.STATE, i)
        names[Kind.NEXT, leaves + i] = (Kind.NEXT, i)
    graph = tangent.graph.only(lambda result: result.number >= leaves)
    return CompiledStep(_renamed(graph, names), code.dtype, code.backend, strong_zero=False)


@cache.memoized(64)
def _transpose(code: CompiledStep, leaves: int, param_count: int) -> CompiledStep:
    adjoint = code.adjoint(_state(leaves), _state(leaves))
    names: dict[Name, Name] = {}
    for i in range(leaves):
        names[Kind.STATE, i] = (Kind.PARAM, param_count + i)
        names[Kind.NEXT_GRAD, i] = (Kind.STATE, i)
        names[Kind.STATE_GRAD, i] = (Kind.NEXT, i)
    return CompiledStep(_renamed(adjoint, names), code.dtype, code.backend, strong_zero=False)


def _renamed(graph: Graph, names: Mapping[Name, Name]) -> Graph:
    """The graph with other names for some of the arrays that it reads and writes."""

    def renamed(array: Array) -> Array:
        kind, number = names.get(array.name, array.name)
        return array._replace(kind=kind, number=number)

    def rename(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "array":
            return leaves.array(renamed(node.attribute(Array)))
        return rebuilt(node, args)

    graph = graph.rewrite(rename)
    outputs = (
        Output(Access(renamed(array), mapping), value) for (array, mapping), value in graph.outputs
    )
    return Graph(tuple(outputs), graph.origins)
