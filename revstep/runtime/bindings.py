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

from revstep.core import torch_private

_LIBRARIES = frozenset({"torch", "numpy", "scipy", "revstep", *sys.stdlib_module_names})

# A larger container is data. These bound the cost of the search and of each check.
_MOST_ITEMS, _MOST_VISITS = 256, 2048

_ATOMS = (Tensor, int, float, str, types.NoneType)
_CELL, _UNBOUND = object(), object()

# Held while any variable has an old value, so that two threads cannot restore each other's.
_lock = threading.RLock()


class _Binding(NamedTuple):
    """A closure's cell, or an entry of a list or a dict, which may be a namespace."""

    owner: Any
    key: object
    value: object

    def get(self) -> object:
        try:
            return self.owner.cell_contents if self.key is _CELL else self.owner[self.key]
        except (ValueError, LookupError):
            return _UNBOUND

    def set(self, value: object) -> None:
        if self.key is _CELL and value is _UNBOUND:
            del self.owner.cell_contents
        elif self.key is _CELL:
            self.owner.cell_contents = value
        elif value is _UNBOUND:
            del self.owner[self.key]
        else:
            self.owner[self.key] = value

    def can_be_set(self) -> bool:
        return not isinstance(self.owner, list) or self.get() is not _UNBOUND


class Bindings:
    """What can be reached from `roots` through closures, globals, attributes and containers."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._bindings = _Search(roots).bindings

    def settle(self, used: Container[int]) -> None:
        """End the forward pass, which `used` the tensors with these ids.

        What the step has rebound itself is its own affair. And an unused result of an earlier loop
        must not be kept, or each iteration of an optimiser would keep the one before.
        """

        def is_needed(binding: _Binding) -> bool:
            value = binding.value
            unused = isinstance(value, Tensor) and id(value) not in used and not value.is_leaf
            return binding.get() is value and not unused

        self._bindings = list(filter(is_needed, self._bindings))

    def tensors(self) -> list[Tensor]:
        return [binding.value for binding in self._bindings if isinstance(binding.value, Tensor)]

    def are_current(self) -> bool:
        return all(binding.get() is binding.value for binding in self._bindings)

    def restored(self) -> contextlib.AbstractContextManager[None]:
        """In this context the variables have their values of the forward pass."""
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
        self.bindings: list[_Binding] = []
        self._pending = deque(roots)
        self._names: set[str] = set()
        self._namespaces: list[dict[Any, Any]] = []
        self._classes: list[Mapping[str, Any]] = []
        self._bound: set[tuple[int, object]] = set()
        self._seen: dict[int, object] = {}
        while self._pending and len(self.bindings) + len(self._seen) < _MOST_VISITS:
            value = self._pending.popleft()
            if id(value) not in self._seen and not isinstance(value, _ATOMS):
                self._seen[id(value)] = value
                self._visit(value)
            if not self._pending:
                self._follow_names()

    def _follow_names(self) -> None:
        for namespace in self._namespaces:
            self._bind_all(namespace, sorted(namespace.keys() & self._names))
        for members in self._classes:
            for name in sorted(members.keys() & self._names):
                method = getattr(members[name], "fget", members[name])
                if isinstance(method, types.FunctionType) and id(method) not in self._seen:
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
            self._bind_all(value, range(len(value) if len(value) <= _MOST_ITEMS else 0))
        elif type(value) in (dict, OrderedDict):
            self._namespaces.append(value)
            if len(value) <= _MOST_ITEMS:
                self._bind_all(value, [k for k, v in value.items() if isinstance(v, Tensor)])
        elif isinstance(value, types.ModuleType):
            if not _is_library(value.__name__):
                self._namespaces.append(vars(value))
        elif not isinstance(value, type):
            self._visit_instance(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        if _is_library(function.__globals__.get("__name__")):
            self._pending.append(vars(function).get("__wrapped__"))
            return
        names = _names(function.__code__)
        self._names |= names
        self._pending.append(function.__defaults__)
        self._bind_all(function.__globals__, sorted(function.__globals__.keys() & names))
        for cell in function.__closure__ or ():
            self._bind_all(cell, [_CELL])

    def _visit_instance(self, value: object) -> None:
        own = [vars(cls) for cls in type(value).__mro__ if not _is_library(cls.__module__)]
        is_module = isinstance(value, torch.nn.Module)
        if not (own or is_module or isinstance(value, types.SimpleNamespace | argparse.Namespace)):
            return
        attributes = getattr(value, "__dict__", {})
        self._namespaces.append(attributes)
        for members in own:
            self._pending += (members.get("__call__"), members.get("forward"))
            self._classes.append(members)
        if is_module:
            for table in torch_private.module_tables(value):
                if isinstance(table, dict):
                    self._bind_all(table, list(table))

    def _bind_all(self, owner: Any, keys: Iterable[object]) -> None:
        for key in keys:
            if (id(owner), key) not in self._bound:
                self._bound.add((id(owner), key))
                value = _Binding(owner, key, None).get()
                if value is not _UNBOUND:
                    self.bindings.append(_Binding(owner, key, value))
                    self._pending.append(value)


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


@functools.lru_cache(1024)
def _names(code: types.CodeType) -> frozenset[str]:
    """The globals, attributes and string keys that `code` mentions."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= _names(constant)
        elif isinstance(constant, str):
            names.add(constant)
    return frozenset(names)
