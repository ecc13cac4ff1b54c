"""Nested values, such as a loop's state: PyTorch's pytrees, with records among their containers.

A *record* is a dataclass or a tuple subclass that holds tensors, and that pytree takes for a leaf.
Registering its class would change pytree for the whole process, so records are opened here. One is
rebuilt without its constructor, which may check or derive fields. A field with no tensor in it is
*static*: it belongs to the structure.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from revstep.core import torch_private

# Static fields of these types are compared by value, and any other by identity.
_VALUES = (int, float, complex, str, bytes, range, slice, tuple, frozenset, list, dict)


def flatten(value: object) -> tuple[list[tuple[str, Any]], "Structure"]:
    """The leaves of `value`, each after its path, such as `[0].u`, and what can rebuild it."""
    if value is None or isinstance(value, Tensor):  # pytree takes as long as a small operation
        return [("", value)], _leaf()
    if type(value) is tuple and all(isinstance(item, Tensor) for item in value):
        return [(f"[{i}]", item) for i, item in enumerate(value)], _tuple_of_leaves(len(value))
    found, spec = torch_private.tree_flatten_with_path(value)
    leaves = []
    records = {}
    for place, (keys, leaf) in enumerate(found):
        path = torch_private.keystr(keys)
        opened = _open(leaf) if _may_be_record(leaf) else None
        if opened is None:
            leaves.append((path, leaf))
        else:
            inner, records[place] = opened
            leaves += [(path + rest, item) for rest, item in inner]
    return leaves, Structure(spec, records)


class Structure(NamedTuple):
    """A nested value without its leaves.

    Attributes:
        spec: Its containers, down to the first records.
        records: Those records, by their places among the leaves of `spec`.
    """

    spec: torch_private.TreeSpec
    records: dict[int, "_Record"]

    def unflatten(self, leaves: Iterable[object]) -> Any:
        """The value of this structure that has these leaves."""
        if not self.records:
            return self.spec.unflatten(leaves)
        return self.take(iter(leaves))

    def take(self, leaves: Iterator[object]) -> Any:
        """`unflatten`, with as many of `leaves` as that needs."""
        items = []
        for place in range(self.spec.num_leaves):
            record = self.records.get(place)
            items.append(next(leaves) if record is None else record.build(leaves))
        return self.spec.unflatten(items)

    def flatten_up_to(self, value: object) -> list[Any]:
        """The leaves of `value`, in this structure's order. Raises ValueError if it has another."""
        items = self.spec.flatten_up_to(value)
        if not self.records:
            return items
        leaves = []
        for place, item in enumerate(items):
            record = self.records.get(place)
            leaves += [item] if record is None else record.leaves_of(item)
        return leaves

    def outline(self) -> list[object]:
        """What another structure has too if only the values of their static fields differ."""
        found: list[object] = [self.spec]
        for place, record in self.records.items():
            found += (place, record.cls, record.keys, *record.nested)
            found += (structure.outline() for structure in record.nested.values())
        return found

    def statics(self) -> list[object]:
        """The classes of its records and their static fields, which a step's code can reach."""
        found: list[object] = []
        for record in self.records.values():
            found += (record.cls, *record.static.values())
            for structure in record.nested.values():
                found += structure.statics()
        return found


class _Record(NamedTuple):
    """A record without its leaves. A field's key is its attribute's name, or its item's index."""

    cls: type
    keys: tuple[str | int, ...]
    nested: dict[str | int, Structure]
    static: dict[str | int, object]

    def build(self, leaves: Iterator[object]) -> object:
        fields = self.static | {key: inner.take(leaves) for key, inner in self.nested.items()}
        if issubclass(self.cls, tuple):
            items = [fields[key] for key in self.keys if isinstance(key, int)]
            record: object = tuple.__new__(self.cls, items)
        else:
            record = object.__new__(self.cls)
        for key in self.keys:
            if isinstance(key, str):
                object.__setattr__(record, key, fields[key])  # it may be frozen
        return record

    def leaves_of(self, value: object) -> list[Any]:
        name = self.cls.__name__
        if type(value) is not self.cls:
            raise ValueError(f"a {type(value).__name__} took the place of a {name}")
        fields = _fields(value)
        if fields.keys() != set(self.keys):
            raise ValueError(f"a {name} has the fields {list(fields)}, and had {list(self.keys)}")
        for key, old in self.static.items():
            if not is_same(old, fields[key]):
                raise ValueError(
                    f"{name}{_path(key)} was {old!r:.30} and is {fields[key]!r:.30}, but only a "
                    "field that starts as a tensor may change"
                )
        leaves = []
        for key, structure in self.nested.items():
            leaves += structure.flatten_up_to(fields[key])
        return leaves


def is_same(old: object, new: object) -> bool:
    """Whether two Python values are one object, or are equal and made of Python's own types."""
    if old is new:
        return True
    if type(old) is not type(new) or not isinstance(old, _VALUES):
        return False
    if isinstance(old, tuple | list) and isinstance(new, tuple | list):
        return len(old) == len(new) and all(map(is_same, old, new))
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(is_same(old[key], new[key]) for key in old)
    return old == new


@functools.cache
def _leaf() -> Structure:
    return Structure(torch_private.tree_flatten_with_path(None)[1], {})


@functools.lru_cache(64)
def _tuple_of_leaves(count: int) -> Structure:
    return Structure(torch_private.tree_flatten_with_path((None,) * count)[1], {})


def _may_be_record(value: object) -> bool:
    if isinstance(value, Tensor):
        return False
    return isinstance(value, tuple) or dataclasses.is_dataclass(type(value))


def _open(value: object) -> tuple[list[tuple[str, Any]], _Record] | None:
    """`flatten` for a record. None if it holds no tensor, and so is a leaf."""
    fields = _fields(value)
    record = _Record(type(value), tuple(fields), {}, {})
    leaves = []
    for key, field in fields.items():
        inner, structure = flatten(field)
        if any(isinstance(leaf, Tensor) for _, leaf in inner):
            record.nested[key] = structure
            leaves += [(_path(key) + rest, leaf) for rest, leaf in inner]
        else:
            record.static[key] = field
    return (leaves, record) if leaves else None


def _fields(record: Any) -> dict[str | int, object]:
    """A record's items, its declared fields, and any other attributes that it has been given."""
    fields: dict[str | int, object] = {}
    if isinstance(record, tuple):
        fields.update(enumerate(tuple.__iter__(record)))
    else:
        for field in dataclasses.fields(record):
            if hasattr(record, field.name):
                fields[field.name] = getattr(record, field.name)
    fields.update(getattr(record, "__dict__", {}))
    return fields


def _path(key: str | int) -> str:
    return f".{key}" if isinstance(key, str) else f"[{key}]"
