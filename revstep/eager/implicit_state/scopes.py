"""The variables that a callable can reach: attributes, items, closures' cells and globals.

The search need not be complete, since a change to anything that it missed is an error.
"""

import argparse
import contextlib
import types
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from revstep.core import torch_private
from revstep.eager.python_state import bytecode, layouts, libraries, readers
from revstep.eager.python_state.objects import module_internals
from revstep.eager.python_state.readers import UNSET

# A larger container is searched only if the code uses it whole.
_MOST_ITEMS = 1024

# Instances of a library's classes are searched only if they are one of these.
_ATTRIBUTE_HOLDERS = (torch.nn.Module, types.SimpleNamespace, argparse.Namespace)

Values: TypeAlias = dict[Any, Any]


class Scope(ABC):
    """Some variables that lie together, each under a key.

    Attributes:
        owner: The object that has them.
        name: What messages call it.
    """

    def __init__(self, owner: Any, name: str) -> None:
        self.owner = owner
        self.name = name

    @abstractmethod
    def read(self) -> Values:
        """The variables that have a value, with it."""

    @abstractmethod
    def set(self, key: Any, value: object) -> None:
        """Bind a variable, by none of the user's code. UNSET leaves it without a value."""

    def label(self, key: Any) -> str:
        """What messages call a variable."""
        return f"{self.name}[{key!r}]"

    def restore(self, values: Values) -> None:
        """Make the variables as `read` found them."""
        for key in rebound(values, self.read()):
            self.set(key, values.get(key, UNSET))


def rebound(before: Values, after: Values) -> list[Any]:
    """The keys whose values are other objects in two readings of a scope, or are in only one."""
    return [key for key in before | after if before.get(key, UNSET) is not after.get(key, UNSET)]


class _Entries(Scope):
    """Those of a dict, which is `owner` itself or holds its attributes."""

    def __init__(self, owner: Any, name: str, table: Values) -> None:
        super().__init__(owner, name)
        self._table = table

    def read(self) -> Values:
        return dict(self._table)

    def set(self, key: Any, value: object) -> None:
        if value is UNSET:
            del self._table[key]
        else:
            self._table[key] = value

    def label(self, key: Any) -> str:
        return super().label(key) if self._table is self.owner else f"{self.name}.{key}"


class _Globals(_Entries):
    """Those of a module's that have been found in use."""

    def __init__(self, table: Values) -> None:
        super().__init__(table, "", table)
        self.keys: list[str] = []

    def read(self) -> Values:
        return {key: self._table[key] for key in self.keys if key in self._table}

    def label(self, key: Any) -> str:
        return str(key)


class _Items(Scope):
    """Those of a list or a deque."""

    def read(self) -> Values:
        return dict(enumerate(self.owner))

    def set(self, key: Any, value: object) -> None:
        self.owner[key] = value

    def restore(self, values: Values) -> None:
        if len(values) == len(self.owner):
            super().restore(values)
        else:
            self.owner.clear()
            self.owner.extend(values.values())


class _Slots(Scope):
    """An object's slots, or the one variable of a closure's cell."""

    def __init__(self, owner: Any, name: str, descriptors: Mapping[str, Any]) -> None:
        super().__init__(owner, name)
        self._descriptors = descriptors

    def read(self) -> Values:
        values = {}
        for key, descriptor in self._descriptors.items():
            with contextlib.suppress(AttributeError, ValueError):  # it has no value
                values[key] = descriptor.__get__(self.owner)
        return values

    def set(self, key: Any, value: object) -> None:
        if value is UNSET:
            self._descriptors[key].__delete__(self.owner)
        else:
            self._descriptors[key].__set__(self.owner, value)

    def label(self, key: Any) -> str:
        return f"{self.name}.{key}" if self.name else str(key)


class Variable(NamedTuple):
    """The variable `key` of a scope, or the item at `path` in the nested tuples that it holds."""

    scope: Scope
    key: Any
    path: tuple[int, ...] = ()

    @property
    def label(self) -> str:
        """What messages call it."""
        return self.scope.label(self.key) + "".join(f"[{i}]" for i in self.path)

    def value_in(self, values: Values) -> Any:
        """Its value in a reading of its scope, or UNSET."""
        value = values.get(self.key, UNSET)
        for i in self.path:
            value = value[i]
        return value

    def get(self) -> Any:
        """Its present value, or UNSET."""
        return self.value_in(self.scope.read())

    def set(self, value: object) -> None:
        """Bind it. That replaces any tuples that it lies in."""
        if self.path:
            value = _replaced(self.scope.read()[self.key], self.path, value)
        self.scope.set(self.key, value)


def _replaced(value: Any, path: tuple[int, ...], item: object) -> object:
    if not path:
        return item
    items = list(value)
    items[path[0]] = _replaced(value[path[0]], path[1:], item)
    if hasattr(value, "n_fields"):  # a result of PyTorch's, such as that of `max`
        return type(value)(items)
    copy = tuple.__new__(type(value), items)
    if hasattr(value, "__dict__"):
        vars(copy).update(vars(value))
    return copy


def tensor_variables(scope: Scope, values: Values) -> Iterator[tuple[Variable, Tensor]]:
    """The variables that hold a tensor in a reading of `scope`."""
    pending = deque((Variable(scope, key), value) for key, value in values.items())
    while pending:
        variable, value = pending.popleft()
        if issubclass(type(value), Tensor):
            yield variable, value
        elif issubclass(type(value), tuple):
            for i, item in enumerate(value):
                pending.append((variable._replace(path=(*variable.path, i)), item))


class Scopes:
    """The scopes in reach of a callable and its arguments, found breadth first.

    Args:
        step: The callable.
        arguments: Its arguments. The list is a scope too.
        reached: The objects that its code can name, by id.

    Attributes:
        shared: The ids of the objects that were found in more than one variable.
    """

    def __init__(
        self, step: object, arguments: list[object], reached: Mapping[int, object]
    ) -> None:
        self.shared: set[int] = set()
        self._reached = reached
        self._scopes: list[Scope] = []
        self._globals: dict[int, _Globals] = {}  # by the id of the dict
        self._visited: set[int] = set()
        self._pending: deque[tuple[str, object]] = deque([("self", step), ("args", arguments)])
        self._search()
        # These are behind a class, a partial or a library's object.
        for value in reached.values():
            if id(value) not in self._visited and not _is_container(value):
                self._pending.append((type(value).__name__, value))
                self._search()

    def read(self) -> dict[Scope, Values]:
        """A reading of every scope."""
        return {scope: scope.read() for scope in self._scopes}

    @contextlib.contextmanager
    def preserved(self) -> Iterator[dict[Scope, Values]]:
        """A context that gives a reading, and leaves the variables as they were in that."""
        readings = self.read()
        try:
            yield readings
        finally:
            for scope, values in readings.items():
                scope.restore(values)

    def _search(self) -> None:
        while self._pending:
            name, value = self._pending.popleft()
            if id(value) in self._visited:
                self.shared.add(id(value))
            elif type(value) not in readers.ATOMS and not issubclass(type(value), Tensor):
                self._visited.add(id(value))
                self._visit(name, value)

    def _visit(self, name: str, value: Any) -> None:
        is_named = id(value) in self._reached
        if _is_container(value) and (is_named or len(value) <= _MOST_ITEMS):
            self._visit_container(name, value)
        if not is_named:
            return
        if type(value) is types.MethodType:
            self._pending += [(name, value.__self__), (name, value.__func__)]
        elif type(value) is types.FunctionType:
            self._visit_function(value)
        elif type(value) is types.ModuleType:
            if not libraries.is_trusted(value.__name__):
                members = vars(value).items()
                self._add_globals(vars(value), [k for k, v in members if type(v) is Tensor])
        elif _holds_attributes(type(value)):
            self._visit_instance(name, value)

    def _visit_container(self, name: str, value: Any) -> None:
        if isinstance(value, tuple):
            self._pending += [(f"{name}[{i}]", item) for i, item in enumerate(value)]
        elif isinstance(value, dict):
            self._add(_Entries(value, name, value))
        else:
            self._add(_Items(value, name))

    def _visit_function(self, function: types.FunctionType) -> None:
        if libraries.is_trusted(function.__globals__.get("__name__")):
            return
        code = function.__code__
        self._add_globals(function.__globals__, sorted(bytecode.uses(code).globals))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._visited:
                self._visited.add(id(cell))
                self._add(_Slots(cell, "", {name: vars(types.CellType)["cell_contents"]}))

    def _visit_instance(self, name: str, value: Any) -> None:
        layout = layouts.layout(type(value))
        if layout.slots:
            self._add(_Slots(value, name, layout.slots))
        if layout.get_dict is None:
            return
        attributes = layout.get_dict(value)
        tables = [attributes]
        if isinstance(value, torch.nn.Module):
            tables += [t for t in torch_private.module_tables(value) if isinstance(t, dict)]
        for table in tables:
            if id(table) not in self._visited:
                self._visited.add(id(table))
                self._add(_Entries(value, name, table))

    def _add_globals(self, table: Values, names: Sequence[str]) -> None:
        if id(table) not in self._globals:
            self._globals[id(table)] = _Globals(table)
            self._scopes.append(self._globals[id(table)])
        scope = self._globals[id(table)]
        new = [name for name in names if name not in scope.keys]
        scope.keys += new
        self._pending += [(name, table[name]) for name in new if name in table]

    def _add(self, scope: Scope) -> None:
        self._scopes.append(scope)
        for key, value in scope.read().items():
            is_internal = isinstance(scope.owner, torch.nn.Module) and key in module_internals()
            if type(value) not in readers.ATOMS and not is_internal:
                self._pending.append((scope.label(key), value))


def _is_container(value: object) -> bool:
    return issubclass(type(value), tuple | list | deque | dict)


def _holds_attributes(cls: type) -> bool:
    if issubclass(cls, type) or cls.__module__.startswith("revstep"):  # its caches decide nothing
        return False
    return issubclass(cls, _ATTRIBUTE_HOLDERS) or not libraries.is_trusted_class(cls)
