"""What the walk of a snapshot has read, and has yet to visit."""

import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from revstep.core import torch_private
from revstep.core.tensors import version
from revstep.eager.python_state.bytecode import Attribute, End, Path, Variable
from revstep.eager.python_state.readers import ATOMS, UNSET

# Reads some state afresh. Its items are compared by identity, and atoms by value.
Read: TypeAlias = Callable[[], list[Any]]

# What a subscript or `len` of these gets at is known without running the user's code.
_CONTAINERS = (list, tuple, dict, set, frozenset, np.ndarray)


class Findings:
    """Each value comes with a label: the name that a message would give it.

    Attributes:
        pending: Labels and values that have been reached and not yet visited.
        reached: The objects that have been visited, by id.
        guard_values: The values and types that were met, but not which objects they are.
        opaque: The first thing in use whose state cannot be read, as a noun phrase.
        consumes: Whether that is an iterator or a stream, which calling the step uses up.
        complete: False if a static snapshot has left out something large.
    """

    def __init__(self) -> None:
        self.pending: list[tuple[str, list[Any]]] = []
        self.reached: dict[int, object] = {}
        self.guard_values: list[object] = []
        self.opaque: str | None = None
        self.consumes = False
        self.complete = True
        self._readings: list[tuple[str, Read, list[Any]]] = []  # each label, and what it gave
        self._cache_readings: set[int] = set()  # the indices of those of caches
        self._version_readings: set[int] = set()  # and of those of tensors' versions
        self._attribute_readings: set[int] = set()  # and of attributes

    def read(self, label: str, read: Read, *, cache: bool = False) -> list[Any]:
        """Read something now, and in `changes`. A `cache` is `functools`' or `sys.modules`."""
        contents = read()
        if cache:
            self._cache_readings.add(len(self._readings))
        self._readings.append((label, read, contents))
        return contents

    def read_attributes(self, label: str, dicts: Iterable[Mapping[str, Any]]) -> None:
        """`read` for what each name is bound to, without looking into that."""
        chain = itertools.chain.from_iterable
        values = operator.methodcaller("values")
        self._attribute_readings.add(len(self._readings))
        self.read(label, lambda: [*chain(dicts), *chain(map(values, dicts))])

    def read_versions(self, label: str, tensors: list[Any]) -> None:
        """`read` for the counts of writes to some tensors."""
        self._version_readings.add(len(self._readings))
        self.read(label, lambda: list(map(version, tensors)))

    def read_item(self, label: str, container: Any, key: object, *, cache: bool = False) -> Any:
        """`read` for `container[key]`. It gives UNSET if there is none."""
        return self.read(label, functools.partial(_item, container, key), cache=cache)[0]

    def changes(self, *, caches: bool, tensors: bool) -> list[str]:
        """The labels of the readings that have changed, as `Snapshot.changes` gives them."""
        ignored: set[int] = set()
        if not caches:
            ignored |= self._cache_readings
        if not tensors:
            ignored |= self._version_readings
        labels = []
        with torch_private.disable_torch_function():
            for index, (label, read, before) in enumerate(self._readings):
                if index not in ignored and not _same(before, read()):
                    if index in self._attribute_readings:
                        labels += _changed_attributes(label, before, read())
                    else:
                        labels.append(label)
        return list(dict.fromkeys(labels))

    def new_values(self, *, unequal: bool) -> list[object]:
        """The objects that readings give now and did not before. Tensors' versions are left out.

        With `unequal`, only from the readings that `changes` would name.
        """
        found = []
        with torch_private.disable_torch_function():
            for index, (_, read, before) in enumerate(self._readings):
                now = read()
                if index not in self._version_readings and not (unequal and _same(before, now)):
                    old = set(map(id, before))
                    found += [value for value in now if id(value) not in old]
        return found

    def follow(self, label: str, values: list[Any], paths: Iterable[Path]) -> None:
        """Queue as much of `values` as code can get at along `paths`."""
        for path in paths:
            if not path:
                self.pending.append((label, values))
            elif path[0] is not End.REBOUND:
                for value in values:
                    self._follow_path(label, value, path)

    def _follow_path(self, label: str, value: Any, path: Path) -> None:
        """Go through modules and plain containers, and queue all of whatever comes after them."""
        for key in path:
            if type(value) is types.ModuleType and type(key) is Attribute:
                if key.name not in vars(value):
                    break
                label = key.name
                value = self.read_item(label, vars(value), key.name)
            elif type(value) not in _CONTAINERS or type(key) in (Variable, Attribute):
                break
            elif key is End.SIZE:
                self.guard_values += self.read(label, functools.partial(_size, value))
                return
            elif type(value) is np.ndarray:
                if type(key) is int and value.ndim and -len(value) <= key < len(value):
                    value = value[key, ...]
                break
            else:
                value = self.read_item(label, value, key)
                label = f"{label}[{key!r}]"
        self.pending.append((label, [value]))


def _item(container: Any, key: object) -> list[Any]:
    try:
        return [container[key]]
    except (LookupError, TypeError):
        return [UNSET]


def _size(container: Any) -> list[Any]:
    return list(container.shape) if type(container) is np.ndarray else [len(container)]


def _changed_attributes(label: str, before: list[Any], now: list[Any]) -> list[str]:
    """`label.name`, for each attribute that differs in two readings of names and then values."""
    old, new = _by_name(before), _by_name(now)
    names = [name for name in old | new if not _same(old.get(name, []), new.get(name, []))]
    return [f"{label}.{name}" for name in names] or [label]


def _by_name(reading: list[Any]) -> dict[str, list[Any]]:
    count = len(reading) // 2
    values: dict[str, list[Any]] = {}
    for name, value in zip(reading[:count], reading[count:], strict=True):
        values.setdefault(name, []).append(value)
    return values


def _same(before: list[Any], now: list[Any]) -> bool:
    """Items that are the same objects cost no Python bytecode."""
    if len(before) != len(now):
        return False
    different = itertools.compress(zip(before, now, strict=True), map(operator.is_not, before, now))
    return all(itertools.starmap(_equal_atoms, different))


def _equal_atoms(a: object, b: object) -> bool:
    if type(a) is not type(b) or type(a) not in ATOMS:
        return False
    if isinstance(a, float | complex):
        return repr(a) == repr(b)  # NaN is itself, and 0.0 is not -0.0
    return a == b
