"""The names that a function's bytecode uses, and how much of each value it can get at.

`config["dt"]` and `rows[i]` read one item, and `len(rows)` none. Any use that is not
recognised gives away the whole value, so an unknown opcode costs time and never hides a change.
"""

import dis
import enum
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import NamedTuple, TypeAlias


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
    """Of a module, `np.sin` uses no other attribute, even if the code also has `self.load`."""

    name: str


# The subscripts and attributes that follow a name. With none, the whole value is used.
Path: TypeAlias = tuple[object, ...]
Paths: TypeAlias = dict[str, set[Path]]


class Uses(NamedTuple):
    globals: Paths
    cells: Paths
    attributes: Paths  # a call with no arguments also gives "name()"
    imports: set[str]
    subscripts: set[str]  # the names of the variables in the paths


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


@functools.lru_cache(1024)
def uses(code: CodeType) -> Uses:
    """Of a whole function, with those nested in it."""
    found = _no_uses()
    for part in nested(code):
        for line in uses_by_line(part).values():
            for merged, more in zip(found[:3], line[:3], strict=True):
                for name, paths in more.items():
                    merged.setdefault(name, set()).update(paths)
            found.imports.update(line.imports)
    return found


@functools.lru_cache(1024)
def uses_by_line(code: CodeType) -> dict[int, Uses]:
    lines: dict[int, Uses] = defaultdict(_no_uses)
    listing = [i for i in dis.get_instructions(code) if i.opname not in _FILLER]
    for at, instruction in enumerate(listing):
        op, name = instruction.opname, instruction.argval
        found = lines[_line(instruction)]
        if op == "IMPORT_NAME":
            found.imports.add("." * listing[at - 2].argval + name)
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
    """With these values in the place of the variables in its paths."""
    if not values:
        return found

    def resolve(path: Path) -> Path:
        return tuple(values.get(key.name, key) if type(key) is Variable else key for key in path)

    tables = ({name: set(map(resolve, paths)) for name, paths in t.items()} for t in found[:3])
    globals_, cells, attributes = tables
    return found._replace(globals=globals_, cells=cells, attributes=attributes)


def _add_path(found: Uses, names: Paths, listing: list[dis.Instruction], at: int) -> None:
    name, path = listing[at].argval, _path(listing, at)
    names.setdefault(name, set()).add(path)
    found.subscripts.update(key.name for key in path if type(key) is Variable)
    if _is_call(listing[at + 1], 0):
        found.attributes[f"{name}()"] = {()}


def _line(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0


def _no_uses() -> Uses:
    return Uses({}, {}, {}, set(), set())


def _path(listing: list[dis.Instruction], at: int) -> Path:
    if listing[at].opname.startswith(("STORE", "DELETE")):
        return (End.REBOUND,)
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
    start = at
    while listing[start].opname == "LOAD_ATTR":
        start -= 1
    after_len = listing[start].opname in _VARIABLES and _is_global(listing[start - 1], "len")
    following = listing[end]
    if after_len and _is_call(following, 1):
        path.append(End.SIZE)
    if following.opname == "LOAD_ATTR" and following.argval in _SIZES:
        path.append(End.SIZE)
    return tuple(path)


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
    has_default = listing[at + 1].opname in _CONSTANTS | _VARIABLES
    return name.argval if _is_call(listing[at + 1 + has_default], 2 + has_default) else None


def _is_subscript(instruction: dis.Instruction) -> bool:
    op = instruction.opname
    return op == "BINARY_SUBSCR" or (op == "BINARY_OP" and instruction.argrepr == "[]")


def _is_global(instruction: dis.Instruction, *names: str) -> bool:
    return instruction.opname == "LOAD_GLOBAL" and instruction.argval in names


def _is_call(instruction: dis.Instruction, arguments: int) -> bool:
    return instruction.opname == "CALL" and instruction.arg == arguments
