"""How to read the state that objects of classes written in C keep outside their `__dict__`."""

import _random
import _thread
import array
import collections
import contextvars
import datetime
import decimal
import enum
import functools
import itertools
import operator
import os
import pickle
import re
import struct
import sys
import types
import weakref
import zlib
from collections.abc import Callable, Iterable
from gc import get_referents
from typing import Any, TypeAlias

import numpy as np
import torch

# From objects of one class to all that they hold: other objects, or values that stand for bytes.
Reader: TypeAlias = Callable[[list[Any]], list[Any]]

# Immutable, and compared by value.
ATOMS = frozenset(
    {int, float, complex, bool, str, bytes, range, type(None), type(...), types.CodeType}
    | {torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format}
)

# Stands for the value of a variable, slot or item that has none.
UNSET = object()

CACHED_FUNCTION = type(functools.cache(len))


def slot_value(member: Any, owner: object) -> object:
    """What `owner` has in the slot that the descriptor `member` stands for."""
    try:
        return member.__get__(owner)
    except AttributeError:
        return UNSET


def cell_contents(cell: types.CellType) -> object:
    """The value of a closure's variable."""
    try:
        return cell.cell_contents
    except ValueError:
        return UNSET


def is_stream(file: Any) -> bool:
    """Whether a file has no position to read: a pipe, a terminal, or text being iterated over."""
    return _position(file) is UNSET


def _each(read: Callable[[Any], object]) -> Reader:
    """One value for each object."""
    return lambda values: list(map(read, values))


def _all_of(*parts: Callable[[Any], Iterable[object]]) -> Reader:
    """All that each of `parts` gives for each object."""

    def read(values: list[Any]) -> list[Any]:
        found: list[Any] = []
        for part in parts:
            found += itertools.chain.from_iterable(map(part, values))
        return found

    return read


def _container(cls: Any, *parts: Callable[[Any], Iterable[object]]) -> Reader:
    """The items, then the lengths. A million take no Python bytecode to read."""
    contents = _all_of(cls.__iter__, *parts)

    def read(values: list[Any]) -> list[Any]:
        found = contents(values)
        found += map(cls.__len__, values)
        return found

    return read


def _digest(data: Any) -> int:
    return zlib.crc32(data)


def _array(value: np.ndarray[Any, Any]) -> Iterable[object]:
    """Its shape and dtype, and then the objects that it holds or a checksum of its bytes."""
    value = np.ndarray.view(value, np.ndarray)
    form = (str(value.shape), value.dtype.str)
    if value.dtype.hasobject:
        fields = [value[name] for name in value.dtype.names or ()] or [value]
        return (*form, *itertools.chain.from_iterable(f.ravel().tolist() for f in fields))
    if value.dtype.kind == "T":  # strings that lie outside the array
        return (*form, *value.ravel().tolist())
    once = [slice(None) if stride else slice(1) for stride in value.strides]  # of a broadcast
    unrepeated = value[(..., *once)]
    return (*form, _digest(unrepeated.ravel("K").view(np.uint8)))


def _position(file: Any) -> object:
    """None for a file that is only written, since that is output."""
    try:
        if file is sys.stdout or file is sys.stderr or file.closed or not file.readable():
            return None
        return file.tell()
    except (OSError, ValueError):
        return UNSET


def _context_value(variable: contextvars.ContextVar[Any]) -> object:
    try:
        return variable.get()
    except LookupError:
        return UNSET


def _proxied(proxy: Any) -> object:
    try:
        return proxy.__getattribute__.__self__
    except ReferenceError:
        return UNSET
    except AttributeError:  # it stands for a class
        return object()  # which equals nothing, and so counts as changed


def _referents(values: list[Any]) -> list[Any]:
    """What the garbage collector sees in objects that show it in no other way."""
    return [part for part in get_referents(*values) if not isinstance(part, type)]


def _python_functions(ufuncs: list[Any]) -> list[Any]:
    """Those that `np.frompyfunc` has wrapped."""
    return list(filter(callable, _referents(ufuncs)))


def _attributes(*names: str) -> Reader:
    return lambda values: [getattr(value, name) for value in values for name in names]


read_dicts = _container(dict, dict.values)
read_positions = _each(_position)

# These need no reader: they are immutable, or keep all that they have in their `__dict__`.
_STATELESS = (
    *ATOMS,
    _thread._local,
    datetime.date,
    datetime.datetime,
    datetime.time,
    datetime.timedelta,
    decimal.Decimal,
    enum.Enum,
    os.stat_result,
    re.Pattern,
    struct.Struct,
    torch.finfo,
    torch.iinfo,
    type(NotImplemented),
    type(sys.float_info),
    type(sys.version_info),
    type(vars(collections.namedtuple("Pair", "a"))["a"]),  # the descriptor of a field
    types.GenericAlias,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.SimpleNamespace,
    types.UnionType,
)

# By C base class. A subclass has the readers of all its bases.
READERS: dict[type, Reader | None] = {
    **dict.fromkeys(_STATELESS),
    **{cls: _container(cls) for cls in (list, tuple, set, frozenset, collections.deque)},
    dict: read_dicts,
    collections.OrderedDict: _all_of(collections.OrderedDict.__iter__),
    collections.defaultdict: _attributes("default_factory"),
    bytearray: _each(_digest),
    array.array: _each(_digest),
    memoryview: _attributes("obj"),
    np.ndarray: _all_of(_array),
    np.void: _attributes("base"),
    np.ufunc: _python_functions,
    torch.Tensor: None,  # the tracer sees what is done to its memory
    torch.Generator: _each(torch.Generator.initial_seed),  # the tracer sees its draws
    _random.Random: _each(lambda value: hash(_random.Random.getstate(value))),
    np.random.Generator: _each(pickle.dumps),
    np.random.RandomState: _each(pickle.dumps),
    np.random.BitGenerator: _each(pickle.dumps),
    _thread.LockType: _each(repr),
    _thread.RLock: _each(repr),
    contextvars.ContextVar: _each(_context_value),
    weakref.ref: _each(weakref.ref.__call__),
    weakref.ProxyType: _each(_proxied),
    weakref.CallableProxyType: _each(_proxied),
    types.CellType: _each(cell_contents),
    types.MethodType: _attributes("__func__", "__self__"),
    functools.partial: _attributes("func", "args", "keywords"),
    property: _attributes("fget", "fset", "fdel"),
    staticmethod: _attributes("__func__"),
    classmethod: _attributes("__func__"),
    BaseException: _all_of(operator.attrgetter("args")),
    slice: _attributes("start", "stop", "step"),
    **dict.fromkeys((CACHED_FUNCTION, types.MappingProxyType, operator.itemgetter), _referents),
    **dict.fromkeys((type({}.keys()), type({}.values()), type({}.items())), _referents),
}
