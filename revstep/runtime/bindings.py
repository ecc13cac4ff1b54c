"""The variables that a step reads, with the values that they had in the forward pass.

A closure reads a variable when it runs, not when it is made. In

    for p in ps:
        u = loop(lambda u: p * u, u, steps=3)

every step would see the last `p` in the backward pass. So a variable that has been rebound gets its
old value back for the length of each later call, as in `torch.func.functional_call`.

The search for variables need not be complete: the replay is still compared with the forward pass.
"""

import argparse
import contextlib
import functools
import sys
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revstep.core import cache, torch_private

# The search does not enter these packages' code.
_LIBRARIES = frozenset({"torch", "numpy", "scipy", "revstep", *sys.stdlib_module_names})

# These bound the cost of the search and of each check. A larger container is taken for data.
_MOST_ITEMS = 256
_MOST_VISITS = 2048

# Nothing is reached through these.
_ATOMS = (Tensor, int, float, str, types.NoneType)

# Instances of a library's classes are searched only if they are one of these.
_ATTRIBUTE_HOLDERS = (torch.nn.Module, types.SimpleNamespace, argparse.Namespace)

_CELL = object()  # the key of a closure's cell, which has just the one variable
_UNBOUND = object()  # the value of a variable that has none

# Held while any variable has an old value, so that two threads cannot restore each other's.
_lock = threading.RLock()


class _Binding(NamedTuple):
    """A variable with a value that it had.

    The variable is a closure's cell, or an entry of a list or a dict, which may be a namespace.
    """

    owner: Any
    key: object
    value: object

    def get(self) -> object:
        return _read(self.owner, self.key)

    def set(self, value: object) -> None:
        if self.key is _CELL:
            if value is _UNBOUND:
                del self.owner.cell_contents
            else:
                self.owner.cell_contents = value
        elif value is _UNBOUND:
            del self.owner[self.key]
        else:
            self.owner[self.key] = value

    def can_be_set(self) -> bool:
        """It cannot if it was an entry of a list that has since become too short."""
        return not isinstance(self.owner, list) or self.get() is not _UNBOUND


def _read(owner: Any, key: object) -> object:
    try:
        return owner.cell_contents if key is _CELL else owner[key]
    except (ValueError, LookupError):
        return _UNBOUND


class Bindings:
    """The variables that `roots` reach, through closures, globals, attributes and containers."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._bindings = _Search(roots).run()

    def settle(self, used: Container[int]) -> None:
        """End the forward pass, which `used` the tensors with these ids.

        A variable that the step has rebound itself is dropped. So is an unused result of an earlier
        loop, or each iteration of an optimiser would keep the one before.
        """

        def is_needed(binding: _Binding) -> bool:
            value = binding.value
            is_unused = isinstance(value, Tensor) and id(value) not in used and not value.is_leaf
            return binding.get() is value and not is_unused

        self._bindings = list(filter(is_needed, self._bindings))

    def tensors(self) -> list[Tensor]:
        """Those of the values that are tensors."""
        return [binding.value for binding in self._bindings if isinstance(binding.value, Tensor)]

    def are_current(self) -> bool:
        """Whether no variable has been rebound."""
        return all(binding.get() is binding.value for binding in self._bindings)

    def restored(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the variables have their values of the forward pass."""
        return contextlib.nullcontext() if self.are_current() else self._swapped()

    @contextlib.contextmanager
    def _swapped(self) -> Iterator[None]:
        with _lock, contextlib.ExitStack() as stack:
            for binding in self._bindings:
                current = binding.get()
                if current is not binding.value and binding.can_be_set():
                    binding.set(binding.value)
                    stack.callback(binding.set, current)
            yield


class _Search:
    """Breadth first. Attributes and keys are followed if the code found so far names them."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._bindings: list[_Binding] = []
        self._pending = deque(roots)
        self._names: set[str] = set()  # that the code mentions
        self._namespaces: list[dict[Any, Any]] = []  # whose entries those names may mean
        self._classes: list[Mapping[str, Any]] = []  # whose methods they may mean
        self._bound: set[tuple[int, object]] = set()  # the id of each binding's owner, and its key
        self._visited: dict[int, object] = {}  # held, so that no id is reused

    def run(self) -> list[_Binding]:
        while self._pending and len(self._bindings) + len(self._visited) < _MOST_VISITS:
            value = self._pending.popleft()
            if id(value) not in self._visited and not isinstance(value, _ATOMS):
                self._visited[id(value)] = value
                self._visit(value)
            if not self._pending:
                self._follow_names()
        return self._bindings

    def _follow_names(self) -> None:
        for namespace in self._namespaces:
            self._bind(namespace, sorted(namespace.keys() & self._names))
        for members in self._classes:
            for name in sorted(members.keys() & self._names):
                method = getattr(members[name], "fget", members[name])  # a property's getter
                if isinstance(method, types.FunctionType) and id(method) not in self._visited:
                    self._pending.append(method)

    def _visit(self, value: Any) -> None:
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType):
            self._pending += (value.__func__, value.__self__)
        elif isinstance(value, functools.partial):
            self._pending += (value.func, value.args, value.keywords)
        elif isinstance(value, tuple):
            self._pending += value[:_MOST_ITEMS]
        elif type(value) is list:
            if len(value) <= _MOST_ITEMS:
                self._bind(value, range(len(value)))
        elif type(value) in (dict, OrderedDict):
            self._namespaces.append(value)
            if len(value) <= _MOST_ITEMS:
                self._bind(value, [key for key, item in value.items() if isinstance(item, Tensor)])
        elif isinstance(value, types.ModuleType):
            if not _is_library(value.__name__):
                self._namespaces.append(vars(value))
        elif not isinstance(value, type):
            self._visit_instance(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        if _is_library(function.__globals__.get("__name__")):
            self._pending.append(vars(function).get("__wrapped__"))  # it may be a decorator's
            return
        names = _mentioned_names(function.__code__)
        self._names |= names
        self._pending.append(function.__defaults__)
        self._bind(function.__globals__, sorted(function.__globals__.keys() & names))
        for cell in function.__closure__ or ():
            self._bind(cell, [_CELL])

    def _visit_instance(self, value: object) -> None:
        user_classes = [cls for cls in type(value).__mro__ if not _is_library(cls.__module__)]
        if not user_classes and not isinstance(value, _ATTRIBUTE_HOLDERS):
            return
        self._namespaces.append(getattr(value, "__dict__", {}))
        for members in map(vars, user_classes):
            self._pending += (members.get("__call__"), members.get("forward"))
            self._classes.append(members)
        if isinstance(value, torch.nn.Module):
            for table in torch_private.module_tables(value):
                if isinstance(table, dict):
                    self._bind(table, list(table))

    def _bind(self, owner: Any, keys: Iterable[object]) -> None:
        for key in keys:
            if (id(owner), key) in self._bound:
                continue
            self._bound.add((id(owner), key))
            value = _read(owner, key)
            if value is not _UNBOUND:
                self._bindings.append(_Binding(owner, key, value))
                self._pending.append(value)


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


@cache.memoized(1024)
def _mentioned_names(code: types.CodeType) -> frozenset[str]:
    """The globals, attributes and string keys that `code` mentions."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= _mentioned_names(constant)
        elif isinstance(constant, str):
            names.add(constant)
    return frozenset(names)
