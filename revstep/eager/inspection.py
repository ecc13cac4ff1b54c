"""How to read the state of an object of any class, or that it cannot be read.

An object's state is its `__dict__`, its slots, and whatever its C base classes keep. The size of
its struct shows whether there is any of the last kind. If so, either `_READERS` has a row for that
base class, or the object is opaque.
"""

import _random
import _thread
import array
import collections
import contextvars
import dataclasses
import datetime
import decimal
import enum
import functools
import io
import itertools
import logging
import operator
import os
import pickle
import re
import struct
import sys
import types
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from gc import get_referents
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

# From objects of one class to all that they hold: other objects, or values that stand for bytes.
Reader: TypeAlias = Callable[[list[Any]], list[Any]]


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Immutable, and compared by value.
ATOMS = frozenset(
    {int, float, complex, bool, str, bytes, range, type(None), type(...), types.CodeType}
    | {torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format}
)

# These libraries keep no state that decides a result, outside the objects that they are given.
# So their code is not read. Printing, logging and warning count as output, not as state.
_TRUSTED = _words(
    """torch numpy scipy revstep builtins abc bisect cmath collections contextlib copy dataclasses
    enum fractions functools heapq importlib itertools json logging math numbers operator pprint re
    reprlib statistics string struct textwrap types typing warnings"""
)

# But these of their functions read files or run source text, as those of importlib do.
_IMPURE = _words(
    """open input eval exec __import__ breakpoint load loadtxt genfromtxt fromfile from_file memmap
    loadmat"""
)

# Called with no argument, these draw a seed from the system.
_SEEDED = _words("default_rng Random RandomState SeedSequence PCG64 MT19937 Philox SFC64")

# Functions of other libraries, written in C, whose results do not change between calls.
_PURE = {
    "posix": _words("fspath getpid cpu_count _path_normpath _path_splitroot_ex"),
    **dict.fromkeys(("io", "_io"), _words("text_encoding")),
    "sys": _words("intern exc_info getrecursionlimit getsizeof"),
    "time": _words("sleep"),
    "_thread": _words("get_ident"),
}

# These only print or read, though their code takes a lock or names `__globals__`.
_HARMLESS = frozenset({("tqdm.std", "tqdm.write"), ("inspect", "signature")})

# These reach attributes that no bytecode names.
_REFLECTIVE = _words(
    """getattr setattr delattr hasattr vars attrgetter methodcaller asdict astuple replace copy
    deepcopy"""
)

# Special methods that do not read or change what an opaque object holds.
_INERT = frozenset(vars(object)) | {"__module__", "__dict__", "__weakref__", "__del__"}

# What depends on a file's contents or position. Writing alone is output.
FILE_READS = _words(
    "read read1 readall readinto readline readlines peek seek tell getvalue getbuffer"
)

CACHED_FUNCTION = type(functools.cache(len))

_POINTER = struct.calcsize("P")
_UNSET = object()


class Layout(NamedTuple):
    """Where the instances of a class keep their state."""

    readers: tuple[Reader, ...]
    get_dict: Callable[[Any], dict[str, Any]] | None
    slots: dict[str, Any]  # member descriptors, by name
    classes: tuple[type, ...]  # the bases whose attributes and code are to be read
    library: bool  # it inherits trusted methods, which may use any of its attributes
    opaque_names: frozenset[str]  # attributes that use state which cannot be read
    opaque: bool  # operators, calls or iteration use such state


@functools.cache
def is_trusted(module: object) -> bool:
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names:
        package = package.lstrip("_")  # its part that is written in C
    return package in _TRUSTED


def is_trusted_class(cls: type) -> bool:
    if cls.__module__ in ("types", "abc"):  # a class made at run time can land in these
        return vars(sys.modules[cls.__module__]).get(cls.__name__) is cls
    return is_trusted(cls.__module__)


def takes_a_seed(function: object) -> bool:
    return getattr(function, "__name__", None) in _SEEDED


def is_pure(function: object, module: object) -> bool:
    """Of a function or class whose code is not read."""
    if is_trusted(module) and not str(module).startswith("importlib"):
        return getattr(function, "__name__", None) not in _IMPURE
    return getattr(function, "__name__", None) in _PURE.get(str(module), ())


def may_draw(module: object) -> bool:
    """Whether a trusted module's functions can use NumPy's global generator."""
    return str(module).startswith(("numpy.random", "scipy"))


def is_harmless(function: types.FunctionType) -> bool:
    return (function.__module__, function.__qualname__) in _HARMLESS


def is_progress_bar(cls: type) -> bool:
    """A computed name is not taken to reach its clock or its lock. Its count is still compared."""
    return str(cls.__module__).partition(".")[0] == "tqdm"


def is_reflective(function: object) -> bool:
    standard = getattr(function, "__module__", None) not in ("torch", "numpy")
    return standard and getattr(function, "__name__", type(function).__name__) in _REFLECTIVE


def is_opaque_file(file: Any) -> bool:
    """A pipe, a terminal, or a text file that is being iterated over."""
    return _position(file) is _UNSET


@functools.lru_cache(1024)
def layout(cls: type) -> Layout:
    bases = cls.__mro__[:-1]
    if _is_inert(cls):
        return Layout((), None, {}, (), False, frozenset(), False)
    readers = [_READERS[base] for base in bases if base in _READERS]
    known = {ancestor for base in bases if base in _READERS for ancestor in base.__mro__}
    unknown = [base for base in bases if base not in known]
    opaque_names: set[str] = set()
    if issubclass(cls, io.IOBase) and any(map(_has_hidden_state, unknown)):
        readers.append(_each(_position))
        opaque_names.update(FILE_READS)
    else:
        for base in filter(_has_hidden_state, unknown):
            opaque_names.update(vars(base).keys() - _INERT)
    special = any(name.startswith("__") and name.endswith("__") for name in opaque_names)
    slots = {
        name: member
        for base in unknown
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType and name not in ("__dict__", "__weakref__")
    }
    return Layout(
        readers=tuple(filter(None, readers)),
        get_dict=_dict_getter(cls),
        slots=slots,
        classes=tuple(b for b in unknown if not is_trusted_class(b) and not _is_native(b)),
        library=any(map(_has_library_methods, unknown)),
        opaque_names=frozenset(opaque_names),
        opaque=special,
    )


def _is_native(cls: type) -> bool:
    """Whether a class is written in C."""
    immutable = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
    return bool(cls.__flags__ & immutable) or _has_hidden_state(cls)


def is_readable(cls: type) -> bool:
    return cls in _READERS


def slot(member: Any, owner: object) -> object:
    try:
        return member.__get__(owner)
    except AttributeError:
        return _UNSET


def cell(holder: types.CellType) -> object:
    try:
        return holder.cell_contents
    except ValueError:
        return _UNSET


def _is_inert(cls: type) -> bool:
    """Whether nothing in its instances can change what a step computes."""
    if issubclass(cls, logging.Filterer | logging.LoggerAdapter):
        return is_trusted_class(cls)
    if issubclass(cls, np.dtype | dataclasses.Field):
        return True
    if issubclass(cls, np.generic):
        return not issubclass(cls, np.void)
    module = str(cls.__module__)
    if module.startswith("torch._") and not issubclass(cls, torch.nn.Module | Iterator):
        return not cls.__name__.startswith(("Script", "Storage", "Generator", "_Cuda", "Event"))
    return module == "typing" or cls is object


def _has_hidden_state(cls: type) -> bool:
    """Whether a class adds more to its base's struct than slots, a dict and weak references."""
    base = cls.__base__ or object
    pointers = sum(type(v) is types.MemberDescriptorType for v in vars(cls).values())
    pointers += cls.__dictoffset__ != 0 and base.__dictoffset__ == 0 and not _managed_dict(cls)
    pointers += cls.__weakrefoffset__ > 0 and base.__weakrefoffset__ == 0
    if cls.__basicsize__ > base.__basicsize__ + _POINTER * pointers:
        return True
    # An extension's methods can also keep state behind a base's pointer, or in C globals.
    members = vars(cls).values()
    if any(type(member).__name__ in ("instancemethod", "nb_method") for member in members):
        return True  # as pybind11 and nanobind make them
    native = (types.MethodDescriptorType, types.WrapperDescriptorType)
    has_methods = any(type(member) in native and member.__objclass__ is cls for member in members)
    return has_methods and not is_trusted(cls.__module__)


def _managed_dict(cls: type) -> bool:
    return bool(cls.__flags__ & 1 << 4)  # Py_TPFLAGS_MANAGED_DICT: it lies before the struct


def _has_library_methods(cls: type) -> bool:
    if not is_trusted_class(cls) or cls is torch.nn.Module:
        return False
    if cls.__module__.partition(".")[0] in ("typing", "logging"):
        return False
    return any(type(member) is types.FunctionType for member in vars(cls).values())


def _dict_getter(cls: type) -> Callable[[Any], dict[str, Any]] | None:
    """It runs none of the class's own code."""
    if issubclass(cls, _thread._local):
        return lambda value: _thread._local.__getattribute__(value, "__dict__")
    for base in cls.__mro__:
        getter = vars(base).get("__dict__")
        if isinstance(getter, types.GetSetDescriptorType | types.MemberDescriptorType):
            return getter.__get__
    return None


def _each(read: Callable[[Any], object]) -> Reader:
    return lambda values: list(map(read, values))


def _all_of(*parts: Callable[[Any], Iterable[object]]) -> Reader:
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
    value = np.ndarray.view(value, np.ndarray)
    form = (str(value.shape), value.dtype.str)
    if value.dtype.hasobject:
        fields = [value[name] for name in value.dtype.names or ()] or [value]
        return (*form, *itertools.chain.from_iterable(f.ravel().tolist() for f in fields))
    if value.dtype.kind == "T":  # strings that lie outside the array
        return (*form, *value.ravel().tolist())
    unrepeated = value[(..., *(slice(None if stride else 1) for stride in value.strides))]
    return (*form, _digest(unrepeated.ravel("K").view(np.uint8)))


def _position(file: Any) -> object:
    try:
        if file is sys.stdout or file is sys.stderr or file.closed or not file.readable():
            return None
        return file.tell()
    except (OSError, ValueError):
        return _UNSET


def _context_value(variable: contextvars.ContextVar[Any]) -> object:
    try:
        return variable.get()
    except LookupError:
        return _UNSET


def _proxied(proxy: Any) -> object:
    try:
        return proxy.__getattribute__.__self__
    except ReferenceError:
        return _UNSET
    except AttributeError:  # it stands for a class
        return object()  # which equals nothing, and so counts as changed


def _referents(values: list[Any]) -> list[Any]:
    return [part for part in get_referents(*values) if not isinstance(part, type)]


def _python_functions(ufuncs: list[Any]) -> list[Any]:
    """Those that `np.frompyfunc` has wrapped."""
    return list(filter(callable, _referents(ufuncs)))


def _attributes(*names: str) -> Reader:
    return lambda values: [getattr(value, name) for value in values for name in names]


_IMMUTABLE = (
    *ATOMS,
    *(
        re.Pattern,
        struct.Struct,
        decimal.Decimal,
        enum.Enum,
        os.stat_result,
        type(sys.version_info),
    ),
    *(type(sys.float_info), datetime.timedelta, datetime.date, datetime.datetime, datetime.time),
    *(torch.finfo, torch.iinfo, type(NotImplemented), types.GenericAlias),
    *(types.UnionType, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(types.SimpleNamespace, _thread._local, BaseException),  # all is in their __dict__
)

# By C base class. A subclass has the readers of all its bases.
_READERS: dict[type, Any] = {
    **dict.fromkeys(_IMMUTABLE),
    **{cls: _container(cls) for cls in (list, tuple, set, frozenset, collections.deque)},
    dict: _container(dict, dict.values),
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
    types.CellType: _each(cell),
    types.MethodType: _attributes("__func__", "__self__"),
    functools.partial: _attributes("func", "args", "keywords"),
    property: _attributes("fget", "fset", "fdel"),
    staticmethod: _attributes("__func__"),
    classmethod: _attributes("__func__"),
    slice: _attributes("start", "stop", "step"),
    **dict.fromkeys((CACHED_FUNCTION, types.MappingProxyType, operator.itemgetter), _referents),
    **dict.fromkeys((type({}.keys()), type({}.values()), type({}.items())), _referents),
    type(vars(collections.namedtuple("Pair", "a"))["a"]): None,
}
