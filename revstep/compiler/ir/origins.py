"""Which call of the user's step each node comes from.

Equal nodes are shared between steps, so this is kept beside a graph and not in its nodes. A node
that several calls would make belongs to the first.
"""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from revstep.compiler.ir.node import Node


class Role(enum.Enum):
    """What a node computes for the call that it comes from."""

    VALUE = enum.auto()
    TANGENT = enum.auto()
    COTANGENT = enum.auto()


class Origin(NamedTuple):
    """A call, by the number of its instruction in the trace, or a derivative of that call."""

    instruction: int
    role: Role = Role.VALUE


@dataclass(frozen=True)
class Origins:
    """A pass copies its input's, and adds the nodes that it makes.

    Attributes:
        calls: By node, the call whose work it is part of.
        results: For a node that is a call's result, or that result's derivative, the call.
    """

    calls: dict[Node, Origin] = field(default_factory=dict)
    results: dict[Node, Origin] = field(default_factory=dict)

    def copy(self) -> "Origins":
        """A copy that can be added to."""
        return Origins(self.calls.copy(), self.results.copy())

    def assign(self, root: Node, origin: Origin | None) -> None:
        """Give an origin to `root` and to the nodes behind it, as far as they have none."""
        if origin is None:
            return
        pending = [root]
        while pending:
            node = pending.pop()
            if node not in self.calls:
                self.calls[node] = self._of_stack(node) or origin
                pending += node.args

    def replace(self, old: Node, new: Node, source: "Origins | None" = None) -> None:
        """Note that `new` computes what `old` did, in these origins or in those of `source`."""
        source = source or self
        self.assign(new, source.calls.get(old))
        if old in source.results:
            self.results.setdefault(new, source.results[old])

    def assign_derivative(self, root: Node, of: Node, role: Role) -> None:
        """Note that the new nodes behind `root` differentiate the operation of the node `of`."""
        if of in self.calls:
            self.assign(root, Origin(self.calls[of].instruction, role))

    def name_derivative(self, derivative: Node, of: Node, role: Role) -> None:
        """Note that `derivative` is the whole tangent or cotangent of the node `of`."""
        result = self.results.get(of)
        if result is not None and result.role is Role.VALUE:
            self.results.setdefault(derivative, Origin(result.instruction, role))

    def _of_stack(self, node: Node) -> Origin | None:
        """One field of a stack comes from the call that computed the stack, not from its reader."""
        stack = node.split_from and node.split_from()
        return self.calls.get(stack) if stack else None
