"""Which of a step's PyTorch calls, or of their derivatives, first made a value that is not finite.

The step is called once under a function mode. A call whose result is not finite is its own origin,
unless an operand was not finite already, and then it has that one's. So a NaN that a later `where`
discards is never blamed. Hooks on the step's autograd nodes do the same for its gradient.
"""

import bisect
import linecache
import sys
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from revstep.compiler.frontend import sites
from revstep.compiler.frontend.sites import CallSite
from revstep.core import torch_private
from revstep.core.nested import tensors_in
from revstep.core.specs import Cotangents, Leaves
from revstep.core.tensors import version
from revstep.core.torch_private import Node
from revstep.eager import graph
from revstep.monitor.finite import are_finite, is_finite

_UNWRITTEN = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


class Origin(NamedTuple):
    """The call that made a bad value, or that first read one from the tensor `given`.

    With `is_kernel`, the call only allocated memory, which a kernel at that line then wrote.
    """

    site: CallSite
    given: Tensor | None = None
    is_kernel: bool = False

    def describe(self) -> str:
        """The call and its place, and then the text of that line."""
        file, line = self.site.code.co_filename, self.site.line
        place = f"a kernel, at {file}:{line}" if self.is_kernel else self.site.describe()
        text = linecache.getline(file, line).strip()
        return f"{place}:\n    {text}" if text else place


class OriginTracker(TorchFunctionMode):
    """Watches one call of a step. It keeps each bad tensor, so that its memory is not reused."""

    def __init__(self) -> None:
        super().__init__()
        self._origins: dict[int, tuple[Origin, Tensor]] = {}  # by the address of the storage
        # Kernels write memory out of sight. So these are kept too: where each unwritten tensor was
        # made, and by the user's instruction, the origin of a bad operand of any call under it.
        self._allocated: dict[int, tuple[CallSite, Tensor]] = {}
        self._read_at: dict[tuple[CodeType, int], Origin] = {}
        # Each call, and the sequence number that its first autograd node would have.
        self._sites: list[CallSite] = []
        self._numbers: list[int] = []
        self._first_number = torch_private.next_sequence_nr()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Make the call, and note the origin of each bad tensor that it makes or writes."""
        site = sites.find(func, sys._getframe())
        operands = tensors_in((args, tuple((kwargs or {}).values())))
        suspects = [(leaf, ~leaf.detach().isfinite()) for leaf in operands if not is_finite(leaf)]
        versions = list(map(version, operands))
        self._sites.append(site)
        self._numbers.append(torch_private.next_sequence_nr())
        result = func(*args, **(kwargs or {}))
        written = [
            leaf for leaf, old in zip(operands, versions, strict=True) if version(leaf) > old
        ]
        if getattr(func, "__name__", "") in _UNWRITTEN:
            result.detach().zero_()  # whatever its memory held is not the step's doing
            self._allocated[_address(result)] = site, result
        for operand, _ in suspects:
            self._read_at[site.code, site.offset] = self.origin_of(operand) or Origin(site, operand)
        for output in tensors_in(result) + written:
            if not is_finite(output):
                origin = self._inherited(site, output, suspects)
                self._origins[_address(output)] = origin, output
        return result

    def origin_of(self, tensor: Tensor) -> Origin | None:
        """That of a bad tensor, unless no call has touched it."""
        address = _address(tensor)
        if address in self._origins:
            return self._origins[address][0]
        if address not in self._allocated:
            return None
        site, _ = self._allocated[address]
        return self._read_at.get((site.code, site.offset)) or Origin(site, is_kernel=True)

    def differentiate(
        self, outputs: Leaves, seeds: Cotangents
    ) -> dict[graph.Edge, tuple[Tensor, Origin | None]]:
        """The bad gradients of what the step read, each with the call whose derivative is to blame.

        They come by the edge at which they leave the step's graph.
        """
        pairs = zip(outputs, seeds, strict=False)
        seeded = [(leaf, seed) for leaf, seed in pairs if seed is not None and leaf.requires_grad]
        if not seeded:
            return {}
        outputs, given = zip(*seeded, strict=True)
        nodes, exits = graph.step_graph(outputs, self._first_number, ())
        blamed: dict[int, Origin] = {}  # by the id of a node, for the cotangent that it is given
        for node in nodes:
            node.register_hook(self._hook(node, blamed))
        edges = list(exits)
        sources = [torch.autograd.graph.GradientEdge(*edge) for edge in edges]
        gradients = torch.autograd.grad(outputs, sources, given, allow_unused=True)
        return {
            edge: (gradient, blamed.get(id(edge[0])))
            for edge, gradient in zip(edges, gradients, strict=True)
            if not is_finite(gradient)
        }

    def _hook(
        self, node: Node, blamed: dict[int, Origin]
    ) -> Callable[[Cotangents, Cotangents], None]:
        place = bisect.bisect_right(self._numbers, torch_private.sequence_nr(node)) - 1
        own = Origin(self._sites[max(0, place)])
        key = id(node)  # the hook must not keep its own node
        targets = [id(target) for target, _ in node.next_functions]

        def hook(gradients: Cotangents, cotangents: Cotangents) -> None:
            origin = own if are_finite(cotangents) else blamed.get(key, own)
            for target, gradient in zip(targets, gradients, strict=True):
                if not is_finite(gradient):
                    blamed.setdefault(target, origin)

        return hook

    def _inherited(
        self, site: CallSite, output: Tensor, suspects: list[tuple[Tensor, Tensor]]
    ) -> Origin:
        """The origin of a bad result, given each bad operand with its bad cells before the call."""
        if not suspects:
            return Origin(site)
        bad = ~output.detach().isfinite()

        def agreement(suspect: tuple[Tensor, Tensor]) -> tuple[bool, float]:
            """One that the step has made comes first, as a constant may be infinite on purpose."""
            operand, cells = suspect
            origin = self.origin_of(operand)
            is_made = origin is not None and origin.given is None
            is_alike = cells.shape == bad.shape and cells.device == bad.device
            return is_made, float((cells == bad).float().mean()) if is_alike else 1.0

        operand, _ = max(suspects, key=agreement)
        return self.origin_of(operand) or Origin(site, operand)


def is_tracking() -> bool:
    """Whether a tracker is open, which must see each call of any loop inside its step."""
    if not torch_private.function_mode_count():
        return False
    return any(isinstance(mode, OriginTracker) for mode in torch_private.function_modes())


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
