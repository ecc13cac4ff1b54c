"""Tells from bytecode whether functions may change Python state, without calling them.

A snapshot shows a change only once it has happened. This errs on the safe side beforehand, for the
usual ways to keep a count, a history or a running average.
"""

import collections
import dis
import random
import types
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from revstep.core import cache
from revstep.eager.python_state import bytecode, libraries

_CONTAINERS = (list, dict, set, collections.deque, bytearray, np.ndarray)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)

_MUTATORS = frozenset(
    {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "fill"}
    | {"pop", "popleft", "clear", "remove", "discard"}
)


class _Writes(NamedTuple):
    """What some code may write, beside its own variables and the attributes of a `ctx`."""

    names: bool  # variables and attributes
    items: bool  # of a container


def may_write(reached: Collection[object], known_pure: Collection[object]) -> bool:
    """Whether the functions among these objects, but for `known_pure`, may change any of them."""
    classes = set(map(type, reached))
    if any(issubclass(cls, _GENERATORS) for cls in classes):
        return True
    has_container = any(issubclass(cls, _CONTAINERS) for cls in classes)
    for value in reached:
        if type(value) is not types.FunctionType or value in known_pure or not _is_users(value):
            continue
        writes = _writes(value.__code__)
        if writes.names or (writes.items and has_container):
            return True
    return False


def find_line(label: str, reached: Iterable[object]) -> str | None:
    """As "model.py:12", where the functions among `reached` change what a snapshot calls `label`.

    That is the first line that assigns to its last name, or else the first that uses the name.
    """
    name = label.partition("[")[0] if label.endswith("]") else label
    name = name.rpartition(".")[2]
    places = []
    for value in reached:
        if type(value) is types.FunctionType and _is_users(value):
            for code in bytecode.nested(value.__code__):
                for line, uses in bytecode.uses_by_line(code).items():
                    scopes = (uses.attributes, uses.cells, uses.globals)
                    paths = {path for scope in scopes for path in scope.get(name, ())}
                    if line and paths:
                        is_read = (bytecode.End.REBOUND,) not in paths
                        places.append((is_read, f"{code.co_filename}:{line}"))
    return min(places, key=lambda place: place[0])[1] if places else None


def _is_users(function: types.FunctionType) -> bool:
    """Whether it is the user's own, and does more than set up a new object."""
    module = function.__globals__.get("__name__")
    return function.__name__ != "__init__" and not libraries.is_trusted(module)


@cache.memoized(256)
def _writes(code: types.CodeType) -> _Writes:
    names = "setattr" in code.co_names
    items = not _MUTATORS.isdisjoint(code.co_names)
    loaded = None  # the last variable that the instruction before has named
    for instruction in dis.get_instructions(code):
        action, _, target = instruction.opname.partition("_")
        if action in ("STORE", "DELETE"):
            names |= target == "GLOBAL" or (target == "ATTR" and loaded != "ctx")
            names |= target == "DEREF" and instruction.argval in code.co_freevars
            items |= target in ("SUBSCR", "SLICE")
        elif instruction.opname == "BINARY_OP":
            items |= instruction.argrepr.endswith("=")
        argument = instruction.argval
        loaded = argument[-1] if isinstance(argument, tuple) and argument else argument
    inner = [_writes(const) for const in code.co_consts if isinstance(const, types.CodeType)]
    return _Writes(names or any(w.names for w in inner), items or any(w.items for w in inner))
