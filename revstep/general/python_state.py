"""A snapshot of the Python state that a step can reach, to tell whether calling it changed any.

A fused step is called once or twice, not once per step. A counter that only matters at step 100
does not show in those calls' operations, but its increment shows here.
"""

import contextlib
import functools
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np
import torch

_ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None), torch.dtype, torch.device})
_LIBRARIES = frozenset({"torch", "numpy", "revstep", "scipy", *sys.stdlib_module_names})

# Long containers are data. Their lengths and this many of their items are compared.
_MOST_ITEMS, _MOST_OBJECTS = 256, 20_000


class Snapshot:
    def __init__(self, roots: Iterable[object]) -> None:
        self.opaque: str | None = None  # something with state that cannot be read
        self.reached: dict[int, object] = {}
        self._marks: list[object] = []
        self.outline: list[object] = []  # the same, but for which objects they are
        pending = deque(roots)
        while pending and len(self.reached) < _MOST_OBJECTS:
            value = pending.popleft()
            atom = type(value) in _ATOMS
            self._marks.append(value if atom else id(value))
            self.outline.append(value if atom or type(value) is types.CodeType else type(value))
            if not atom and id(value) not in self.reached:
                self.reached[id(value)] = value
                pending += self._parts(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._marks == other._marks

    def _parts(self, value: object) -> list[object]:
        if isinstance(value, torch.Tensor | types.CodeType):
            return []
        if isinstance(value, np.ndarray):
            return [value.flat[:_MOST_ITEMS].tobytes()]
        if isinstance(value, dict):
            return [len(value), *list(value.values())[:_MOST_ITEMS]]
        if isinstance(value, list | tuple | set | deque):
            return [len(value), *list(value)[:_MOST_ITEMS]]
        if isinstance(value, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
            return [value.__self__, getattr(value, "__func__", None)]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.ModuleType | type):
            return self._namespace(value)
        if type(value) is random.Random:
            return [hash(value.getstate())]
        if isinstance(value, np.random.Generator | np.random.RandomState):
            return [pickle.dumps(value)]
        if isinstance(value, Iterator):
            if not hasattr(value, "write"):  # a log file decides nothing
                self.opaque = f"a {type(value).__name__} object"
            return []
        slots = (getattr(value, name, None) for name in getattr(type(value), "__slots__", ()))
        return [type(value), *getattr(value, "__dict__", {}).values(), *slots]

    def _function(self, function: types.FunctionType) -> list[object]:
        parts: list[object] = [function.__code__, function.__defaults__, function.__kwdefaults__]
        parts += vars(function).values()
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # not yet bound
                parts.append(cell.cell_contents)
        if not _is_library(function.__module__):
            mentioned = _mentioned(function.__code__)
            found = [function.__globals__[n] for n in mentioned if n in function.__globals__]
            for value in found:  # it grows: module.module.name
                if isinstance(value, types.ModuleType) and len(found) < _MOST_ITEMS:
                    inner = (vars(value).get(name) for name in mentioned)
                    found += [item for item in inner if not any(item is seen for seen in found)]
            parts += found
        return parts

    def _namespace(self, value: types.ModuleType | type) -> list[object]:
        if not isinstance(value, type) or _is_library(value.__module__):
            return []
        members = (getattr(v, "__func__", getattr(v, "fget", v)) for v in vars(value).values())
        return [*value.__bases__, *members]


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


@functools.lru_cache(1024)
def _mentioned(code: types.CodeType) -> tuple[str, ...]:
    inner = (_mentioned(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return tuple(dict.fromkeys(sum(inner, code.co_names)))
