"""The names that a function's bytecode uses, and how much of each value it can get at.

`config["dt"]` and `rows[i]` read one item, and `len(rows)` none. Any use that is not
recognised gives away the whole value, so an unknown opcode costs time and never hides a change.
"""

import dis
import enum
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import NamedTuple, TypeAlias

from revstep.core import cache


class End(enum.Enum):
    """The last step of a path that stops short of a value's contents."""

    SIZE = enum.auto()  # len(value), value.shape and the like
    REBOUND = enum.auto()  # the name is assigned or deleted, and the value is not read


@dataclass(frozen=True)
class Variable:
    """A subscript that is a variable, which keeps its value from the start of the line."""

    name: str


@dataclass(frozen=True)
class Attribute:
    """An attribute in a path. `np.sin` uses nothing else of `np`, though `self.load` is named."""

    name: str


# The subscripts and attributes that follow a name. With none, the whole value is used.
Path: TypeAlias = tuple[object, ...]
Paths: TypeAlias = dict[str, set[Path]]


WHOLE: frozenset[Path] = frozenset({()})
ASSIGNED: Path = (End.REBOUND,)


class Uses(NamedTuple):
    """The names that some code uses, each with the paths that follow it.

    Attributes:
        globals: Its global and built-in names.
        cells: The variables that it shares with another function.
        attributes: Of any object. A call with no arguments also gives "name()".
        imports: The modules that it imports.
        subscripts: The names of the variables in the paths.
    """

    globals: Paths
    cells: Paths
    attributes: Paths
    imports: set[str]
    subscripts: set[str]


_FILLER = frozenset({"EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOP"})
_CONSTANTS = frozenset({"LOAD_CONST", "LOAD_SMALL_INT"})
_VARIABLES = frozenset(
    {"LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_GLOBAL"}
)
_ATTRIBUTES = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
_SIZES = frozenset({"shape", "ndim", "size", "dtype"})


def nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@cache.memoized(1024)
def uses(code: CodeType) -> Uses:
    """What a whole function uses, with those nested in it."""
    found = _no_uses()
    for part in nested(code):
        for line in uses_by_line(part).values():
            _merge(found.globals, line.globals)
            _merge(found.cells, line.cells)
            _merge(found.attributes, line.attributes)
            found.imports.update(line.imports)
    return found


@cache.memoized(1024)
def uses_by_line(code: CodeType) -> dict[int, Uses]:
    """What each line of `code` uses, without the functions that are nested in it."""
    lines: dict[int, Uses] = defaultdict(_no_uses)
    listing = [i for i in dis.get_instructions(code) if i.opname not in _FILLER]
    for at, instruction in enumerate(listing):
        op = instruction.opname
        found = lines[_line(instruction)]
        if op == "IMPORT_NAME":
            level = listing[at - 2].argval  # of a relative import
            found.imports.add("." * level + instruction.argval)
        elif op == "MATCH_CLASS":  # it reads attributes that the class chooses
            found.attributes["__dict__"] = {()}
        elif (attribute := _constant_getattr(listing, at)) is not None:
            found.attributes.setdefault(attribute, set()).add(())
        elif "DEREF" in op:
            _add_path(found, found.cells, listing, at)
        elif instruction.opcode in dis.hasname:
            is_global = "GLOBAL" in op or op.endswith("_NAME")
            _add_path(found, found.globals if is_global else found.attributes, listing, at)
    return dict(lines)


def resolved(found: Uses, values: Mapping[str, object]) -> Uses:
    """`found`, with these values in the place of the variables in its paths."""
    if not values:
        return found

    def resolve(path: Path) -> Path:
        return tuple(values.get(key.name, key) if type(key) is Variable else key for key in path)

    def resolve_all(names: Paths) -> Paths:
        return {name: set(map(resolve, paths)) for name, paths in names.items()}

    return found._replace(
        globals=resolve_all(found.globals),
        cells=resolve_all(found.cells),
        attributes=resolve_all(found.attributes),
    )


def _merge(into: Paths, more: Paths) -> None:
    for name, paths in more.items():
        into.setdefault(name, set()).update(paths)


def _add_path(found: Uses, names: Paths, listing: list[dis.Instruction], at: int) -> None:
    """Add to `names` the one that the instruction `at` loads or stores."""
    name = listing[at].argval
    path = _path(listing, at)
    names.setdefault(name, set()).add(path)
    found.subscripts.update(key.name for key in path if type(key) is Variable)
    if _is_call(listing[at + 1], 0):
        found.attributes[f"{name}()"] = {()}


def _line(instruction: dis.Instruction) -> int:
    if instruction.positions is None:
        return 0
    return instruction.positions.lineno or 0


def _no_uses() -> Uses:
    return Uses({}, {}, {}, set(), set())


def _path(listing: list[dis.Instruction], at: int) -> Path:
    """The subscripts and attributes that follow the name at the instruction `at`."""
    if listing[at].opname.startswith(("STORE", "DELETE")):
        return ASSIGNED
    path: list[object] = []
    end = at + 1
    while end + 1 < len(listing):
        if listing[end].opname in _ATTRIBUTES and listing[end].argval not in _SIZES:
            path.append(Attribute(listing[end].argval))
            end += 1
            continue
        if not _is_subscript(listing[end + 1]):
            break
        if listing[end].opname in _CONSTANTS:
            path.append(listing[end].argval)
        elif _line(listing[end]) == _line(listing[at]) and _is_steady(listing, end):
            path.append(Variable(listing[end].argval))
        else:
            break
        end += 2
    if _takes_only_size(listing, at, end):
        path.append(End.SIZE)
    return tuple(path)


def _takes_only_size(listing: list[dis.Instruction], at: int, end: int) -> bool:
    """Whether the path from `at` up to `end` is inside `len(...)`, or before `.shape` or such."""
    following = listing[end]
    if following.opname == "LOAD_ATTR":
        return following.argval in _SIZES
    start = at
    while listing[start].opname == "LOAD_ATTR":
        start -= 1
    after_len = listing[start].opname in _VARIABLES and _is_global(listing[start - 1], "len")
    return after_len and _is_call(following, 1)


def _is_steady(listing: list[dis.Instruction], at: int) -> bool:
    """Whether this loads a variable that nothing on its line can have rebound."""
    load = listing[at]
    if load.opname not in _VARIABLES:
        return False
    for index, other in enumerate(listing):
        if _line(other) != _line(load):
            continue
        names = other.argval if isinstance(other.argval, tuple) else (other.argval,)
        if ("STORE" in other.opname or "CLEAR" in other.opname) and load.argval in names:
            return False
        if other.opname.startswith("CALL") and index < at and "FAST" not in load.opname:
            return False
    return True


def _constant_getattr(listing: list[dis.Instruction], at: int) -> str | None:
    """The name in `getattr(a.b, "name", default)` or `hasattr`, if such a call starts here."""
    if not _is_global(listing[at], "getattr", "hasattr"):
        return None
    if listing[at + 1].opname not in _VARIABLES:
        return None
    at += 2
    while listing[at].opname == "LOAD_ATTR":
        at += 1
    name = listing[at]
    if name.opname != "LOAD_CONST" or not isinstance(name.argval, str):
        return None
    if listing[at + 1].opname in _CONSTANTS | _VARIABLES:  # a default
        return name.argval if _is_call(listing[at + 2], 3) else None
    return name.argval if _is_call(listing[at + 1], 2) else None


def _is_subscript(instruction: dis.Instruction) -> bool:
    op = instruction.opname
    return op == "BINARY_SUBSCR" or (op == "BINARY_OP" and instruction.argrepr == "[]")


def _is_global(instruction: dis.Instruction, *names: str) -> bool:
    return instruction.opname == "LOAD_GLOBAL" and instruction.argval in names


def _is_call(instruction: dis.Instruction, arguments: int) -> bool:
    return instruction.opname == "CALL" and instruction.arg == arguments
