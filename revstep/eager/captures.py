"""The tensors that a step captures, as its autograd graph shows them.

An exit of the graph that ends at a leaf of autograd names its tensor. Any other names only a node,
so the tensor has to be found: among those that an observed step used, or else in the whole process.
"""

import gc
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from revstep.core import autograd_nodes, torch_private
from revstep.core.specs import Leaves
from revstep.core.tensors import version
from revstep.eager import graph
from revstep.eager.escapes import EscapeGuard
from revstep.eager.graph import Edge
from revstep.eager.log import ForwardLog
from revstep.eager.observer import TensorVersion


class CaptureFinder:
    """Fills `ForwardLog.captured` during one forward pass.

    Attributes:
        indices: For each tensor found so far, by its edge, its place in that list.
    """

    def __init__(self, log: ForwardLog, guard: EscapeGuard) -> None:
        self.indices: dict[Edge, int] = {}
        self._log = log
        self._guard = guard
        self._first_number = torch_private.next_sequence_nr()
        self._candidates: dict[Edge, Tensor] = {}
        self._has_searched = False
        self._needs_substitutes = False

    def add_candidates(self, tensors: Iterable[Tensor | None]) -> None:
        """Note outside tensors that the step was seen to use, which spares a search for them."""
        self._candidates |= graph.by_edge(tensors)

    def index_of(self, tensor: Tensor) -> int:
        """The place of a captured tensor, which is added if it is new."""
        edge = graph.edge_of(tensor)
        if edge not in self.indices:
            self.indices[edge] = len(self._log.captured)
            self._log.captured.append(tensor)
            self._log.captured_versions.append(TensorVersion(weakref.ref(tensor), version(tensor)))
            self._guard.add_inputs((tensor,))
        return self.indices[edge]

    def complete(self, reachable: Leaves) -> bool:
        """Take all of `reachable` as captured, so that no more graphs need be read, if that can be.

        One that no step has used yet must be a leaf, or a backward pass would go on through its
        history. And none may need a substitute, whose use is checked in each graph.
        """
        captured = set(map(id, self._log.captured))
        unused = tuple(tensor for tensor in reachable if id(tensor) not in captured)
        if len(captured) + len(unused) > len(reachable) or not all(map(_is_plain_leaf, unused)):
            return False
        self._needs_substitutes = self._needs_substitutes or bool(needing_substitutes(reachable))
        if self._needs_substitutes:
            return False
        self._log.captured += unused
        self._guard.add_inputs(unused)
        return True

    def tensor_at(self, edge: Edge) -> Tensor:
        """The captured tensor at an exit that does not end at a leaf."""
        if edge in self.indices:
            return self._log.captured[self.indices[edge]]
        if not self._is_from_earlier_step(edge):
            if edge not in self._candidates:
                self._search()
            if edge in self._candidates:
                return self._candidates[edge]
        raise RuntimeError(
            f"step uses a result of {edge[0].name()} that it kept from an earlier step, or "
            "that no Python tensor holds, so its gradient would be lost; carry it in the "
            "state, or compute it before the loop (fill any lazy cache) and pass it in"
        )

    def _is_from_earlier_step(self, edge: Edge) -> bool:
        number = torch_private.sequence_nr(edge[0])
        if not self._first_number <= number < torch_private.next_sequence_nr():
            return False
        # A number from this pass proves nothing by itself, since each thread counts for itself.
        if self._guard.is_upstream_of(edge[0]):
            return True
        return self._has_searched and edge not in self._candidates  # it was made since

    def _search(self) -> None:
        """Take every tensor in the process that is no leaf as a candidate. It takes about 0.1 s."""
        with torch_private.disable_torch_function():
            self._candidates = graph.by_edge(gc.get_objects())
        self._has_searched = True


def _is_plain_leaf(tensor: Tensor) -> bool:
    """A view that was taken under `no_grad` passes for a leaf, but autograd has no edge to it."""
    if not tensor.is_leaf or tensor.is_inference() or is_lazy(tensor):
        return False
    if tensor.layout != torch.strided or tensor.is_nested:
        return False
    view_node = tensor.view_as(tensor).grad_fn
    return view_node is not None and view_node.next_functions[0][0] is not None


def needing_substitutes(captured: Leaves) -> set[int]:
    """The indices of the tensors whose gradient autograd cannot be asked for at every step.

    A hook would run at each step as well as on the total. And if one captured tensor was computed
    from another, that other would get its share twice: at the step, and again from the total.
    """
    found = set()
    for i, tensor in enumerate(captured):
        if tensor.requires_grad and (
            torch_private.has_backward_hooks(tensor) or tensor.retains_grad
        ):
            found.add(i)
    # One may have been frozen since the forward pass.
    indices = {graph.edge_of(t): i for i, t in enumerate(captured) if t.requires_grad}
    if len(indices) == 1:
        return found
    for (root, _), i in indices.items():
        ancestors = autograd_nodes.upstream([root])
        if any(edge in indices for node in ancestors for edge in node.next_functions):
            found.add(i)
    return found
