"""Gives stored values their memory, and turns each loop into straight-line code for one cell."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from revstep.compiler.ir import graph, linear, tables, views
from revstep.compiler.ir.graph import ZERO, Array, Node, node, topological
from revstep.compiler.ir.views import Shape, View
from revstep.compiler.passes.stages import Loop, Place

# Arrays of this kind are added to. Others are overwritten.
ACCUMULATED = "total"

# Arrays whose kind starts so hold 32-bit integers. The rest of it is a role of tables.py.
TABLE = "table_"

# Arrays whose kind is this and a pattern's number are a parameter, in its transpose's order.
ORDERED = "ordered"

# The kinds of array that a step reads, with those that the step before wrote them as.
CARRIED = {"state": "next", "state_seed": "state_bar"}


class Indirect(NamedTuple):
    """The detail of a lowered `take`, `spread` or `sum`, and the target of a `collect`."""

    arrays: dict[str, Array]  # by their part in it
    lead: int  # the loop's axes that the tables do not span

    def __hash__(self) -> int:
        return hash(tuple(self.arrays.items()))


class Inlined(NamedTuple):
    """The detail of a lowered `inline take` or `inline spread`."""

    tables: Indirect
    operand: Node  # lowered, for one cell of a field of this shape
    shape: Shape


class Body(NamedTuple):
    """The leaves of `values` are numbers, `within`, and operations that read memory."""

    shape: Shape
    values: list[Node]
    stores: list[tuple[Place | Indirect, Node]]

    def reads(self) -> list[Place | Indirect]:
        return _reads(self.values)

    def arrays(self) -> list[Array]:
        accesses = self.reads() + [target for target, _ in self.stores]
        return list(dict.fromkeys(array for access in accesses for array in arrays_of(access)))


def _reads(values: list[Node]) -> list[Place | Indirect]:
    reads: list[Place | Indirect] = []
    for value in values:
        detail = value.detail[0] if value.op == "fold" else value.detail
        if isinstance(detail, Place | Indirect):
            reads.append(detail)
        elif isinstance(detail, Inlined):
            reads += [detail.tables, *_reads(topological([detail.operand]))]
    return reads


def arrays_of(access: Place | Indirect) -> list[Array]:
    return [access.array] if isinstance(access, Place) else list(access.arrays.values())


def cells_from(shape: Shape, lead: int) -> int:
    return math.prod(shape[lead:])


class Memory:
    """A field of scratch is reused once its last reader's batch of loops is over."""

    def __init__(self, batches: list[list[Loop]], pitch: Callable[[int], int]) -> None:
        self.homes: dict[Node, Array] = {}
        self.offsets: dict[Array, int] = {}
        self.size = 0
        self.zeroed: list[Array] = []  # they must start as zeros, and keep their values
        last = {v: i for i, batch in enumerate(batches) for loop in batch for v in loop.reads}
        free: dict[Shape, list[Array]] = defaultdict(list)
        released: dict[int, list[Array]] = defaultdict(list)
        for i, batch in enumerate(batches):
            for loop in batch:
                whole = (pair for pair in loop.results if pair[0].view.is_identity())
                results = {v: p.array for p, v in whole if p.array.kind != ACCUMULATED}
                for value in loop.stores:
                    if value.op == "collect":
                        self.homes[value] = self._new(_kept_rows(value), pitch)
                        self.zeroed.append(self.homes[value])
                    elif value in results:
                        self.homes[value] = results[value]
                    else:
                        pool = free[loop.shape]
                        self.homes[value] = pool.pop() if pool else self._new(loop.shape, pitch)
                        released[last.get(value, i)].append(self.homes[value])
            for array in released[i]:
                free[array.shape].append(array)

    def _new(self, shape: Shape, pitch: Callable[[int], int]) -> Array:
        array = Array("scratch", len(self.offsets), shape)
        self.offsets[array], self.size = self.size, self.size + pitch(math.prod(shape))
        return array


def _kept_rows(collect: Node) -> Shape:
    (_, _, lead), target = collect.detail
    rows = tables.slots(cells_from(collect.shape or (), lead), target[lead:])
    return (*target[:lead], rows, target[-1])


def lower(loop: Loop, memory: Memory) -> Body:
    here, in_memory = views.identity(loop.shape), set(loop.reads)
    stops = graph.Where(lambda v: v in in_memory or v.op == "remap" or v.op in linear.INDIRECT)
    done: dict[View, dict[Node, Node]] = defaultdict(dict)

    def home(value: Node) -> Array:
        return memory.homes[value] if value in in_memory else value.detail

    def at(root: Node, view: View) -> Node:
        """Recursion goes only as deep as views nest within values that are not stored."""
        known = done[view]
        for value in topological([root], graph.Where(lambda v: v in known or v in stops)):
            if value in known:
                continue
            if value in in_memory or value.op == "array":
                known[value] = node("load", detail=Place(home(value), view))
            elif value.op == "within":
                known[value] = linear.within(views.compose(view, value.detail))
            elif value.op == "remap":
                inner = views.compose(view, value.detail)
                known[value] = ZERO if inner is None else _masked(at(value.args[0], inner), inner)
            elif value.op in linear.INLINE:
                shape = value.args[0].shape or ()
                operand = at(value.args[0], views.identity(shape))
                known[value] = node(value.op, detail=Inlined(_tables(value), operand, shape))
            elif value.op in linear.INDIRECT:
                known[value] = _indirect(value, [home(arg) for arg in value.args])
            else:
                known[value] = node(value.op, tuple(known[arg] for arg in value.args), value.detail)
        return known[root]

    stores: list[tuple[Place | Indirect, Node]] = []
    for value in loop.stores:
        if (array := memory.homes[value]).kind == "scratch":
            target: Place | Indirect = Place(array, here)
            if value.op == "collect":
                _, number, lead = value.detail[0]
                target = Indirect({"field": array, "places": Array(f"{TABLE}places", number)}, lead)
            stores.append((target, at(value, here)))
    stores += [(place, at(value, here)) for place, value in loop.results]
    return Body(loop.shape, topological(value for _, value in stores), stores)


def _tables(inline: Node) -> Indirect:
    role, number, lead = inline.detail
    roles = {"index": role}
    if inline.op == "inline spread":
        roles = {
            "slots": "slots",
            "starts": f"cell_{role}",
            "ends": "cell_ends",
            "members": "members",
        }
    return Indirect({part: Array(TABLE + name, number) for part, name in roles.items()}, lead)


def _indirect(value: Node, args: list[Array]) -> Node:
    if value.op == "fold":
        return node("fold", detail=(Place(args[0], value.detail[0]), *value.detail[1:]))
    role, number, lead = value.detail[0] if value.op == "collect" else value.detail
    if role == "columns" and args[1:] and args[1].kind == "param":
        args, ordered = [args[0], args[1]._replace(kind=f"{ORDERED}{number}_")], True
    else:
        ordered = role != "columns" or not args[1:]
    roles = {
        "take": {"index": role},
        "spread": {"slots": "slots"},
        "collect": {"starts": role, "ends": "ends", "indices": "members"},
        "gather": {
            "starts": f"{role}_offsets",
            "indices": f"{role}_indices",
            **({"order": "columns_order"} if not ordered else {}),
        },
    }[value.op]
    arrays = dict(zip(("field", "weights"), args, strict=False))
    arrays |= {part: Array(TABLE + name, number) for part, name in roles.items()}
    return node(
        value.op if value.op in ("take", "spread") else "sum", detail=Indirect(arrays, lead)
    )


def _masked(value: Node, view: View) -> Node:
    """`value`, made zero where `view` is void, if its void loads do not see to that."""
    if not view.has_voids():
        return value
    zeros: set[Node] = {ZERO}
    for inner in topological([value]):
        if _is_void_too(inner, zeros):
            zeros.add(inner)
    return value if value in zeros else graph.where(linear.within(view), value, 0)


def _is_void_too(value: Node, zeros: set[Node]) -> bool:
    """Whether `value` is +0 wherever loads are void, as the nodes in `zeros` are."""
    match value.op:
        case "load":
            return True
        case "add" | "strict add" | "join" | "sub" | "square" | "filled":
            return zeros.issuperset(value.args)
        case "where" if value.args[0].op == "within":
            return value.args[2] in zeros
        case "where" | "overlay":
            return zeros.issuperset(value.args[1:])
        case "mul" | "mul add":
            factors, terms = value.args[:2], value.args[2:]
            others = [factor for factor in factors if factor not in zeros]
            return len(others) < 2 and all(map(_is_positive, others)) and zeros.issuperset(terms)
    return False


def _is_positive(value: Node) -> bool:
    return value.op == "constant" and 0 < float(value.detail) < math.inf
