"""A PyTorch call and its backward, captured once as two lists of operators that need no autograd.

    outputs, residuals = forward(*inputs)
    gradients = backward(*cotangents, *those inputs, outputs and residuals that it reads)

That shows what the backward really reads: nothing for an FFT, the input for a convolution, the
indices for a sort. So a reverse step can often leave the call out.

Both are recorded under a dispatch mode, where PyTorch's formulas take the paths that hold for any
values. A call that reads a value all the same is not captured. The operators assume the strides
that they were recorded with, so every tensor that enters a graph must be contiguous.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from revstep.core import torch_private
from revstep.core.errors import Unsupported
from revstep.core.nested import map_call, tensors_in
from revstep.core.specs import Leaves, Spec, Specs
from revstep.core.tensors import dense

_ATEN: Any = torch.ops.aten

# Some formulas are a loop over cells when a mode watches, as that of `cumprod` is.
_MOST_BACKWARD_OPERATORS = 100

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_UNREPEATABLE = _READS_VALUES | {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view}

# They take an offset into the storage, or a tensor that Python has filled.
_UNPORTABLE = ("aten::as_strided_", "aten::lift_fresh", "aten::set", "aten::_efficientzerotensor")

# `matmul` changes its result's shape in place.
_OUT_OF_PLACE = {_ATEN.squeeze_.dim: _ATEN.squeeze.dim}


class JointGraph(NamedTuple):
    """A captured call.

    Attributes:
        forward: From its inputs to its outputs, then its residuals.
        backward: From the cotangents of some outputs, then what it `reads`, to a gradient or None
            for each input that needs one.
        seeded: The places of those outputs.
        residuals: Their specs.
        reads: Places among the inputs, then the outputs, then the residuals.
    """

    forward: Callable[..., Leaves]
    backward: Callable[..., tuple[Tensor | None, ...]]
    seeded: tuple[int, ...]
    residuals: Specs
    reads: tuple[int, ...]


def capture(
    function: Callable[[Leaves], Leaves],
    inputs: Leaves,
    needs_grad: Sequence[bool],
    *,
    is_linear: bool = False,
) -> JointGraph | None:
    """Run a function and its backward on contiguous inputs. None if they cannot be captured.

    Unless it `is_linear`, only one output may have a derivative: a cotangent of zeros in the place
    of none could give NaN.
    """
    with torch.enable_grad(), torch.autograd.set_detect_anomaly(False):
        pairs = zip(inputs, needs_grad, strict=True)
        leaves = tuple(tensor.detach().clone().requires_grad_(flag) for tensor, flag in pairs)
        try:
            joint = _capture(function, leaves, is_linear)
        except (Unsupported, RuntimeError):  # autograd raises again if that backward is needed
            return None
    return joint if _runs_without_autograd(joint, inputs) else None


def _runs_without_autograd(joint: JointGraph, inputs: Leaves) -> bool:
    """An operator may leave out its residuals when gradients are off, as oneDNN's LSTM does."""
    if not joint.residuals:
        return True
    with torch.no_grad():
        residuals = joint.forward(*inputs)[-len(joint.residuals) :]
    return tuple(map(Spec.of, tensors_in(residuals))) == joint.residuals


def _capture(function: Callable[[Leaves], Leaves], leaves: Leaves, is_linear: bool) -> JointGraph:
    forward = _Recorder()
    sources = list(map(forward.placeholder, leaves))
    with forward:
        outputs = tuple(map(dense, function(leaves)))
    seeded = {i: output for i, output in enumerate(outputs) if output.requires_grad}
    if not seeded or (len(seeded) > 1 and not is_linear):
        raise Unsupported("it has not just one result with a derivative")
    sources += map(forward.node_of, outputs)

    backward = _Recorder(forward, sources)
    cotangents = [output.new_ones(output.shape) for output in seeded.values()]
    for cotangent in cotangents:
        backward.placeholder(cotangent)
    with backward:
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        found = torch.autograd.grad(list(seeded.values()), wanted, cotangents, allow_unused=True)
        gradients = [g if g is None else dense(g.to_dense()) for g in found]
    if len(backward.graph.nodes) > _MOST_BACKWARD_OPERATORS:
        raise Unsupported("its backward is too long")
    return JointGraph(
        backward=backward.finish([g if g is None else backward.node_of(g) for g in gradients]),
        forward=forward.finish(sources[len(leaves) :]),
        seeded=tuple(seeded),
        residuals=tuple(backward.residuals),
        reads=tuple(backward.reads),
    )


class _Recorder(torch_private.OwnDispatchMode):
    """Records operators in a graph.

    The recorder of a backward is given that of its `forward`, and the nodes there that are inputs
    and outputs. It adds to those `sources` each residual that it finds.

    Attributes:
        reads: For each placeholder after the cotangents', its place among the sources.
        residuals: The specs of the sources that it has added.
    """

    def __init__(
        self, forward: "_Recorder | None" = None, sources: list[fx.Node] | None = None
    ) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.reads: list[int] = []
        self.residuals: list[Spec] = []
        self._forward = forward
        self._sources = sources or []
        # Autograd hands back a saved tensor as another object, so a tensor is known by its memory.
        self._nodes: dict[object, fx.Node] = {}
        self._tensors: dict[fx.Node, Tensor] = {}  # held, so that no address is used twice
        self._views: set[fx.Node] = set()
        self._imported: dict[fx.Node, fx.Node] = {}
        self._last_placeholder: fx.Node | None = None

    def placeholder(self, tensor: Tensor | None = None) -> fx.Node:
        """A new last argument of the graph, which stands for `tensor`."""
        with self.graph.inserting_after(self._last_placeholder):
            node = self._last_placeholder = self.graph.placeholder(f"a{len(self.graph.nodes)}")
        if tensor is not None:
            self._bind(tensor, node)
        return node

    def node_of(self, tensor: Tensor) -> fx.Node:
        """The node that gives a tensor."""
        if torch_private.is_zero_tensor(tensor):
            raise Unsupported("it uses zeros that have no memory")
        key = _identity(tensor)
        if key in self._nodes:
            return self._nodes[key]
        if self._forward is None:
            raise Unsupported("it uses a tensor that no operator made")
        return self._import(self._forward, self._forward.node_of(tensor))

    def finish(self, results: Sequence[fx.Node | None]) -> Any:
        """The graph as a function that returns `results`."""
        self.graph.output(tuple(results))
        for node in reversed(self.graph.nodes):
            if node in self._views and not node.users:  # as one that changes nothing is
                self.graph.erase_node(node)
        return fx.GraphModule(torch.nn.Module(), self.graph).forward

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _ATEN.detach.default:
            return func(*args)
        recorded = _OUT_OF_PLACE.get(func, func)
        name = recorded.name()
        if not _UNREPEATABLE.isdisjoint(recorded.tags) or name.startswith(_UNPORTABLE):
            raise Unsupported(f"it calls {name}")
        operands, named = map_call(self._operand, args, kwargs)
        result = func(*args, **kwargs)
        if func is _ATEN.as_strided.default:
            offset = result.storage_offset() - args[0].storage_offset()
            node = self.graph.call_function(_strided_view, (*operands[:3], offset))
        else:
            node = self.graph.call_function(recorded, operands, named)
        made = [(result, node)]
        if isinstance(result, tuple | list):
            made = [
                (item, self.graph.call_function(operator.getitem, (node, i)))
                for i, item in enumerate(result)
            ]
        if recorded.is_view:
            self._views.update([node, *(item for _, item in made)])
        for tensor, item in made:
            if tensors_in(tensor):
                self._bind(tensor, item)
        return result

    def _operand(self, value: object) -> object:
        return self.node_of(value) if isinstance(value, Tensor) else value

    def _bind(self, tensor: Tensor, node: fx.Node) -> None:
        """An operator that works in place leaves its tensor with the node that it had."""
        self._nodes.setdefault(_identity(tensor), node)
        self._tensors[node] = tensor.detach()

    def _import(self, forward: "_Recorder", node: fx.Node) -> fx.Node:
        """This graph's node for one of the forward graph. A view is taken again, from its base."""
        if node in self._imported:
            return self._imported[node]
        if node in self._sources:
            self.reads.append(self._sources.index(node))
            own = self.placeholder()
        elif node in forward._views:
            own = self.graph.node_copy(node, lambda operand: self._import(forward, operand))
        else:
            own = self._add_residual(forward, node)
        self._imported[node] = own
        return own

    def _add_residual(self, forward: "_Recorder", node: fx.Node) -> fx.Node:
        """It leaves the forward graph with its axes in the order of its memory."""
        tensor = forward._tensors[node]
        order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
        stored = tensor.permute(order)
        if not stored.is_contiguous() or stored.is_conj() or stored.is_neg():
            raise Unsupported("a residual is not dense")
        self.reads.append(len(self._sources))
        self._sources.append(
            forward.graph.call_method("permute", (node, order)) if order != sorted(order) else node
        )
        self.residuals.append(Spec.of(stored))
        if order == sorted(order):
            return self.placeholder()
        geometry = (tuple(tensor.shape), tensor.stride(), 0)
        return self.graph.call_function(_strided_view, (self.placeholder(), *geometry))


def _identity(tensor: Tensor) -> object:
    """Equal for two tensors that read the same memory in the same way."""
    place = (tensor.untyped_storage().data_ptr(), tensor.storage_offset(), tensor.device)
    return place, tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _strided_view(
    base: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int
) -> Tensor:
    """`as_strided` from the base's own first cell, since a slice of the tape starts anywhere."""
    return base.as_strided(shape, strides, base.storage_offset() + offset)
