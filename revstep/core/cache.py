"""The process's one cache: of traces, graphs, generated code, loaded kernels and launch tables.

It has a table for each kind of entry, which drops its least recently used entry when it is full.
Every entry can be made again, so `clear` may be called at any time, from any thread. A graph that
still awaits its backward pass holds what it needs itself.
"""

import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar, cast

_F = TypeVar("_F", bound=Callable[..., object])
_V = TypeVar("_V")

_clearers: list[Callable[[], None]] = []


class Table(Generic[_V]):
    """A table of the cache, for entries that are not one function's results."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[Hashable, _V] = OrderedDict()
        self._lock = threading.RLock()
        _clearers.append(self.clear)

    def get(self, key: Hashable) -> _V | None:
        """The entry under `key`, which now counts as the most recently used."""
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: Hashable, value: _V) -> _V:
        """Store `value` under `key`, and return it."""
        with self._lock:
            self._entries[key] = value
            self._entries.move_to_end(key)
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
        return value

    def values(self) -> list[_V]:
        """The entries, the most recently used first."""
        with self._lock:
            return list(reversed(self._entries.values()))

    def clear(self) -> None:
        """Drop every entry."""
        with self._lock:
            self._entries.clear()


def memoized(capacity: int) -> Callable[[_F], _F]:
    """Decorate a function of hashable arguments, to keep its results in a table of the cache."""

    def decorate(function: _F) -> _F:
        cached = functools.lru_cache(capacity)(function)
        _clearers.append(cached.cache_clear)
        return cast(_F, cached)

    return decorate


def weak_table() -> "weakref.WeakKeyDictionary[Any, Any]":
    """A table of the cache with no limit, whose entries go with the objects that are their keys."""
    table: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
    _clearers.append(table.clear)
    return table


def clear() -> None:
    """Empty every table."""
    for clear_table in _clearers:
        clear_table()
