"""The compiler's one immutable graph. Equal nodes are the same object.

Every node is a field over the whole grid. Leaves are `array` (a named field), `scalar` (a run-time
number) and `constant`. `shift` reads its argument at an offset, periodically. The rest are the
pointwise operations of operations.py.
"""

import threading
import weakref
from collections.abc import Container, Iterable
from typing import Any, NamedTuple, TypeAlias

Offset: TypeAlias = tuple[int, ...]
Operand: TypeAlias = "Node | float"

COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")
BOOLEAN = frozenset((*COMPARISONS, "and", "or", "xor", "not"))


class Array(NamedTuple):
    """A field in memory. `shape` has 1 along the axes that it is broadcast over."""

    kind: str
    number: int
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"{self.kind}{self.number}"


class Node:
    __slots__ = ("__weakref__", "args", "detail", "op")
    op: str
    args: tuple["Node", ...]
    detail: Any

    def __add__(self, other: Operand) -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> "Node":
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> "Node":
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> "Node":
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> "Node":
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> "Node":
        return apply("div", other, self)

    def __neg__(self) -> "Node":
        return self.args[0] if self.op == "neg" else apply("neg", self)

    def __and__(self, other: "Node") -> "Node":
        return apply("and", self, other)

    def __or__(self, other: "Node") -> "Node":
        return apply("or", self, other)

    def __gt__(self, other: Operand) -> "Node":
        return apply("gt", self, other)

    def __ge__(self, other: Operand) -> "Node":
        return apply("ge", self, other)

    def __lt__(self, other: Operand) -> "Node":
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> "Node":
        return apply("le", self, other)


_nodes: weakref.WeakValueDictionary[object, Node] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def node(op: str, args: tuple[Node, ...] = (), detail: object = None) -> Node:
    with _lock:
        found = _nodes.get((op, args, detail))
        if found is None:
            found = _nodes[op, args, detail] = Node()
            found.op, found.args, found.detail = op, args, detail
        return found


def constant(value: float) -> Node:
    """Its detail is text, which tells −0 from 0 and equals itself when NaN."""
    return node("constant", detail=repr(float(value)))


def real(value: Operand) -> Node:
    if not isinstance(value, Node):
        return constant(value)
    return where(value, 1, 0) if value.op in BOOLEAN else value


def boolean(value: Node) -> Node:
    return value if value.op in BOOLEAN else apply("ne", value, 0)


def where(condition: Node, a: Operand, b: Operand) -> Node:
    return node("where", (boolean(condition), real(a), real(b)))


def apply(op: str, *args: Any) -> Node:
    logical = op in BOOLEAN and op not in COMPARISONS
    return node(op, tuple(map(boolean if logical else real, args)))


def added(a: Offset, b: Offset, grid: tuple[int, ...]) -> Offset:
    """a + b, wrapped to the nearest image."""
    return tuple((i + j + n // 2) % n - n // 2 for i, j, n in zip(a, b, grid, strict=True))


def shift(value: Node, offset: Offset, grid: tuple[int, ...]) -> Node:
    """The field whose cell i is `value`'s cell i + offset."""
    if value.op in BOOLEAN:  # only reals are ever stored
        return boolean(shift(real(value), offset, grid))
    inner = value.detail if value.op == "shift" else (0,) * len(grid)
    value, offset = value.args[0] if value.op == "shift" else value, added(inner, offset, grid)
    return node("shift", (value,), offset) if any(offset) else value


def topological(roots: Iterable[Node], leaves: Container[Node] = ()) -> list[Node]:
    """Arguments before their users, depth first, not looking behind `leaves`."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        top, finished = stack.pop()
        if finished:
            order.append(top)
        elif top not in seen:
            seen.add(top)
            stack.append((top, True))
            stack += [(arg, False) for arg in reversed(() if top in leaves else top.args)]
    return order
