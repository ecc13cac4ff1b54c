"""The compiler's one immutable graph. Equal nodes are the same object.

A node is a field of some shape, or is uniform and has none. Leaves are `array` (a field in memory),
`scalar` (a run-time number), `constant` and `within` (where a view is not void). linear.py has the
operations that move cells about. The rest are those of operations.py, on arguments of one shape.
"""

import threading
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple, TypeAlias

from revstep.compiler.ir.views import Shape

Operand: TypeAlias = "Node | float"

# An array's kind and number.
Name: TypeAlias = tuple[str, int]

COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")
BOOLEAN = frozenset((*COMPARISONS, "and", "or", "xor", "not", "within"))


class Array(NamedTuple):
    """A contiguous field in memory."""

    kind: str
    number: int
    shape: Shape = ()

    @property
    def name(self) -> str:
        return f"{self.kind}{self.number}"


class Node:
    __slots__ = ("__weakref__", "args", "detail", "op", "shape")
    op: str
    args: tuple["Node", ...]
    detail: Any
    shape: Shape | None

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


def node(
    op: str, args: tuple[Node, ...] = (), detail: object = None, shape: Shape | None = None
) -> Node:
    """Without a `shape`, it has its arguments'."""
    if shape is None:
        shape = next((arg.shape for arg in args if arg.shape is not None), None)
    with _lock:
        found = _nodes.get((op, args, detail, shape))
        if found is None:
            found = _nodes[op, args, detail, shape] = Node()
            found.op, found.args, found.detail, found.shape = op, args, detail, shape
        return found


def array(kind: str, number: int, shape: Shape) -> Node:
    return node("array", detail=Array(kind, number, shape), shape=shape)


def constant(value: float) -> Node:
    """Its detail is text, which tells −0 from 0 and equals itself when NaN."""
    return node("constant", detail=repr(float(value)))


ZERO = constant(0)
TRUE, FALSE = node("eq", (ZERO, ZERO)), node("ne", (ZERO, ZERO))


def real(value: Operand) -> Node:
    if not isinstance(value, Node):
        return constant(value)
    return where(value, 1, 0) if value.op in BOOLEAN else value


def boolean(value: Node) -> Node:
    return value if value.op in BOOLEAN else apply("ne", value, 0)


def where(condition: Node, a: Operand, b: Operand) -> Node:
    return pointwise("where", (boolean(condition), real(a), real(b)))


def apply(op: str, *args: Any) -> Node:
    logical = op in BOOLEAN and op not in COMPARISONS
    return pointwise(op, tuple(map(boolean if logical else real, args)))


def pointwise(op: str, args: tuple[Node, ...]) -> Node:
    """Drops what picking one field out of a stack leaves behind."""
    if op in ("where", "overlay") and args[0] in (TRUE, FALSE):
        return args[1 if args[0] is TRUE else 2]
    if op in ("add", "join", "sub") and args[1] is ZERO:
        return args[0]
    if (op in ("add", "join") and args[0] is ZERO) or (op == "overlay" and args[2] is ZERO):
        return args[1]
    return node(op, args)


def rewrite(roots: Iterable[Node], rule: Callable[[Node, tuple[Node, ...]], Node]) -> list[Node]:
    """Rebuild a graph from its leaves up. `rule` takes an old node and its new arguments."""
    roots, done = list(roots), dict[Node, Node]()
    for value in topological(roots):
        done[value] = rule(value, tuple(done[arg] for arg in value.args))
    return [done[root] for root in roots]


class Where:
    """The nodes that pass a test, as a container."""

    def __init__(self, test: Callable[[Node], bool]) -> None:
        self._test = test

    def __contains__(self, value: Any) -> bool:
        return self._test(value)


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
