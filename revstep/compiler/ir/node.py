"""The nodes of the compiler's graphs, and the table of the operations that they apply.

A node is a typed value: a field of some shape, or a uniform value, which has no shape and is the
same in every cell. Nodes are immutable and check their types when they are made. Equal nodes are
the same object, so common subexpressions need no pass of their own.

One row of `OPERATIONS` holds all that the passes ask about an operation. The rows are in:

    leaves.py           arrays, run-time numbers and masks
    pointwise.py        arithmetic, comparisons and casts
    clamps.py           pointwise maxima, minima and clamps
    rounding.py         rounding and remainders
    elementary.py       powers, roots and elementary functions
    movement.py         index maps and reshapes
    sums.py        sums along axes
    blocks.py           sums and maxima over the threads of a GPU program
    gathers.py          gathers and scatters of listed points, and CSR patterns
    maxima.py           maxima along axes
    cumulative.py       cumulative sums
    indexed.py          gathers and scatters at computed indices
    inner_loops.py      loops inside a step
    stacks.py           fields that are stored side by side
    custom_gradient.py  the values and gradients of custom Functions
    loads.py            the reads of memory that lowering turns those into
"""

import threading
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.index_map import Shape
from revstep.core import cache

_A = TypeVar("_A")

# A Python number takes the dtype of the operands beside it.
Operand: TypeAlias = "Node | float"


class InvalidGraphError(Exception):
    """A node, graph or schedule breaks a rule of the IR. It is always a bug in whatever made it."""


def require(condition: object, rule: str) -> None:
    """Raise InvalidGraphError with the words `rule`, unless `condition` holds."""
    if not condition:
        raise InvalidGraphError(rule)


class Type(NamedTuple):
    """A node's dtype and shape. The shape has no axis of length one, and is None if uniform."""

    dtype: torch.dtype
    shape: Shape | None

    def __str__(self) -> str:
        """As in `float64[3,5]`."""
        name = str(self.dtype).removeprefix("torch.")
        return name if self.shape is None else f"{name}[{','.join(map(str, self.shape))}]"


@dataclass(frozen=True, kw_only=True)
class Operation:
    """A row of the table.

    Attributes:
        attributes: The class of a node's `attrs`.
        infer: From the attributes and the operands' types to the result's type. It calls `require`
            on all that the operation assumes.
        evaluate: From the attributes, an Environment and the operands' tensors to the result, in
            plain PyTorch. This defines the operation's meaning.
        cost: The work for one cell, in additions.
        any_dtype: Kernels have it in each dtype that it takes, and not only in the state's.
    """

    name: str
    attributes: type = NoneType
    infer: Callable[..., Type]
    evaluate: Callable[..., Tensor]
    cost: int = 1
    any_dtype: bool = False


OPERATIONS: dict[str, Operation] = {}


def define(operation: Operation) -> None:
    """Add a row to the table."""
    require(operation.name not in OPERATIONS, f"{operation.name} is defined twice")
    OPERATIONS[operation.name] = operation


class Node:
    """The result of one operation. `make` and `apply` make one, and so does Python's arithmetic.

    `==` is identity. `apply("eq", a, b)` compares values.
    """

    __slots__ = (
        "__weakref__",
        "args",
        "attrs",
        "dtype",
        "op",
        "operation",
        "shape",
        "split_from",
        "type",
    )

    op: str  # the operation's name
    operation: Operation
    args: tuple["Node", ...]
    attrs: Hashable
    dtype: torch.dtype
    shape: Shape | None
    type: Type  # its dtype and shape

    # If it is one field of a node that computes a whole stack, that node. Only `Origins` reads it.
    split_from: "weakref.ref[Node] | None"

    @property
    def field_shape(self) -> Shape:
        """The shape of a node that is known not to be uniform."""
        assert self.shape is not None, f"{self} is uniform"
        return self.shape

    def attribute(self, cls: "Callable[..., _A]") -> _A:
        """Its `attrs`, which must be of this class."""
        assert self.operation.attributes is cls, f"{self} has no {cls}"
        return self.attrs  # type: ignore[return-value]

    def __repr__(self) -> str:
        return f"<{self.op} {self.type}>"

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
        return apply("neg", self)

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


@dataclass(frozen=True, kw_only=True)
class Pointwise(Operation):
    """An operation that computes each cell from the same cell of its operands.

    Attributes:
        conditions: How many of its operands are booleans. They come first.
        arity: How many operands it has in all.
        dtypes: Those that the other operands can have.
        derivative: From the result's cotangent, the result and the operands to a cotangent for each
            operand, or None for one that gets none. The field is None if no operand gets any.
        c, triton: Its spellings, as format strings of the operands. In C, `{t}` is the suffix of
            the last operand's dtype and `{result}` that of the result's. In Triton, `{result}` is
            the result's type.
        c_declaration: What its C spelling needs at the top of the file.
        calls: The names of the PyTorch functions and methods that are just this operation.
        simplify: From the operands to a simpler node of the same value, or None.
        routes_cotangent: Its derivative multiplies by nothing that may be infinite or NaN.
        singular: Its derivative can be infinite where its value is finite.
        keeps_zero: It gives +0 if all its operands are +0.
    """

    conditions: int
    arity: int
    dtypes: frozenset[torch.dtype]
    derivative: Callable[..., Sequence[Node | None]] | None
    c: str
    triton: str
    c_declaration: str = ""
    calls: tuple[str, ...] = ()
    simplify: Callable[..., Node | None] | None = None
    routes_cotangent: bool = False
    singular: bool = False
    keeps_zero: bool = False


@dataclass(frozen=True, kw_only=True)
class Movement(Operation):
    """An operation that moves or combines cells. It is linear in each operand, unless `Nonlinear`.

    Attributes:
        transpose: From a node, its cotangent and an operand's position to that operand's cotangent.
        batch: From a node, its operands and the batch's size to the same node over a batch. Each
            operand either has the batch axis first or is the node's own. Both rules are None for
            operations that are only introduced after differentiating and batching.
        indirect: Which cells it reads is not an index map. So it cannot itself be computed through
            one, and must be stored to be read that way.
        reads_memory: Its operands must be stored, as it cannot compute them where it reads them.
        own_cell_operands: How many of its last operands are exempt from that, as a stage reads them
            only at its own cell.
        ignores_shape: Whether a node reads its first operand as flat memory, so that it needs no
            copy of one that is only another shape of a stored value.
    """

    transpose: Callable[[Node, Node, int], Node] | None = None
    batch: Callable[[Node, Sequence[Node], int], Node] | None = None
    indirect: bool = True
    reads_memory: bool = True
    own_cell_operands: int = 0
    ignores_shape: Callable[[Node], bool] | None = None

    def operands_in_memory(self, node: Node) -> tuple[Node, ...]:
        """The values that must be stored for a node's operands."""
        if not self.reads_memory:
            return ()
        operands = node.args[: len(node.args) - self.own_cell_operands]
        if self.ignores_shape is not None and self.ignores_shape(node):
            return (behind_views(operands[0]), *operands[1:])
        return operands


def behind_views(value: Node, stored: Container[Node] = ()) -> Node:
    """The value in whose memory `value` lies, if it only reads another's and is not `stored`."""
    while value.op in ("reshape", "read_back") and value not in stored:
        value = value.args[0]
    return value


@dataclass(frozen=True, kw_only=True)
class Nonlinear(Movement):
    """A movement of one operand that is not linear, and so has these in the place of a transpose.

    Attributes:
        pull_back: From a node, its cotangent and `strong_zero` to the operand's cotangent.
        push_forward: From a node, its operand's tangent and `strong_zero` to the node's tangent.
    """

    pull_back: Callable[[Node, Node, bool], Node]
    push_forward: Callable[[Node, Node, bool], Node]


class Constant(NamedTuple):
    """The attributes of a `constant`. As text, −0 differs from 0 and NaN equals itself."""

    text: str
    dtype: torch.dtype

    @property
    def value(self) -> float:
        """As a Python float, int or bool."""
        if self.dtype == torch.bool:
            return self.text == "True"
        return float(self.text) if self.dtype.is_floating_point else int(self.text)


define(
    Operation(
        name="constant",
        attributes=Constant,
        infer=lambda attrs: Type(attrs.dtype, None),
        evaluate=lambda attrs, _: torch.tensor(attrs.value, dtype=attrs.dtype, device="cpu"),
        any_dtype=True,
    )
)

_nodes: weakref.WeakValueDictionary[object, Node] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def make(op: str, args: tuple[Node, ...] = (), attrs: Hashable = None) -> Node:
    """The node that applies an operation, with no simplification. Raises InvalidGraphError."""
    key = (op, args, attrs)
    with _lock:
        node = _nodes.get(key)
        if node is None:
            node = Node()
            node.dtype, node.shape = node.type = infer(op, args, attrs)
            node.op, node.args, node.attrs = key
            node.operation = OPERATIONS[op]
            node.split_from = None
            _nodes[key] = node
        return node


def infer(op: str, args: Sequence[Node], attrs: Hashable) -> Type:
    """The type of an operation's result. Raises InvalidGraphError if it has none."""
    types = [arg.type for arg in args]
    if attrs is None:
        return _infer_without_attributes(op, *types)
    return _infer(op, types, attrs)


@cache.memoized(4096)
def _infer_without_attributes(op: str, *types: Type) -> Type:
    return _infer(op, types, None)


def _infer(op: str, types: Sequence[Type], attrs: Hashable) -> Type:
    try:
        require(op in OPERATIONS, "there is no such operation")
        operation = OPERATIONS[op]
        if not isinstance(attrs, operation.attributes):
            raise InvalidGraphError(f"its attributes must be {operation.attributes.__name__}")
        result = operation.infer(attrs, *types)
        require(1 not in (result.shape or ()), "a field has no axis of length one")
    except InvalidGraphError as error:
        raise InvalidGraphError(f"{op}({', '.join(map(str, types))}): {error}") from None
    return result


def constant(value: float, dtype: torch.dtype) -> Node:
    """A number that is written into the code."""
    if dtype == torch.bool:
        return make("constant", attrs=Constant(repr(bool(value)), dtype))
    if dtype.is_floating_point:
        return make("constant", attrs=Constant(repr(float(value)), dtype))
    require(value == int(value), "an integer constant must be whole")
    return make("constant", attrs=Constant(repr(int(value)), dtype))


TRUE = constant(True, torch.bool)
FALSE = constant(False, torch.bool)


def is_zero(node: Node) -> bool:
    """Whether it is the constant +0, which is what a masked cell reads."""
    return node.op == "constant" and node.attribute(Constant).text in ("0.0", "0", "False")


def apply(op: str, *operands: Operand, attrs: Hashable = None) -> Node:
    """A pointwise operation's node, simplified where its row says how."""
    operation = OPERATIONS[op]
    assert isinstance(operation, Pointwise), f"{op} is not pointwise"
    args = []
    for operand in operands:
        if not isinstance(operand, Node):
            peers = [peer for peer in operands[operation.conditions :] if isinstance(peer, Node)]
            require(peers, "a number needs a node beside it, to take its dtype from")
            operand = constant(operand, peers[0].dtype)
        args.append(operand)
    simpler = operation.simplify(*args) if operation.simplify else None
    return simpler or make(op, tuple(args), attrs)


def topological(
    roots: Iterable[Node], leaves: Container[Node] | Callable[[Node], bool] = ()
) -> list[Node]:
    """All that `roots` are computed from, operands before their users, depth first.

    It lists `leaves`, which are given as nodes or as a test, but does not look behind them.
    """
    is_leaf = leaves if callable(leaves) else leaves.__contains__
    order: list[Node] = []
    seen: set[Node] = set()
    # Each entry is a node, with its operands that are still to be visited.
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        user, operands = stack[-1]
        for node in operands:
            if node in seen:
                continue
            seen.add(node)
            if node.args and not is_leaf(node):
                stack.append((node, iter(node.args)))
                break
            order.append(node)
        else:
            stack.pop()
            if user is not None:
                order.append(user)
    return order


def evaluate_nodes(
    roots: Iterable[Node], environment: Environment, known: Mapping[Node, Tensor] | None = None
) -> dict[Node, Tensor]:
    """The values of `roots` and of all that is behind them, given those of some `known` nodes."""
    values = dict(known or {})
    for node in topological(roots, known or ()):
        if node not in values:
            operands = (values[arg] for arg in node.args)
            value = node.operation.evaluate(node.attrs, environment, *operands)
            if (value.dtype, value.shape) != (node.dtype, node.shape or ()):
                raise InvalidGraphError(f"{node} evaluates to {Type(value.dtype, value.shape)}")
            values[node] = value
    return values
