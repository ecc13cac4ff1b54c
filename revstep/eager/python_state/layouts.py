"""How to read the state of an object of any class, or that it cannot be read.

An object's state is its `__dict__`, its slots, and whatever its C base classes keep. The size of
its struct shows whether there is any of the last kind. If so, either `READERS` has a row for that
base class, or the object is opaque.
"""

import _thread
import dataclasses
import io
import logging
import struct
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from revstep.core import cache
from revstep.eager.python_state.libraries import is_trusted, is_trusted_class
from revstep.eager.python_state.readers import READERS, Reader, read_positions

# Special methods that do not read or change what an opaque object holds.
_INERT = frozenset(vars(object)) | {"__module__", "__dict__", "__weakref__", "__del__"}

# What depends on a file's contents or position. Writing alone is output.
FILE_READS = frozenset(
    {"read", "read1", "readall", "readinto", "readline", "readlines", "peek", "seek", "tell"}
    | {"getvalue", "getbuffer"}
)

# PyTorch's private classes hold nothing that a step computes with, except these.
_STATEFUL_TORCH_CLASSES = ("Script", "Storage", "Generator", "_Cuda", "Event")

_POINTER_BYTES = struct.calcsize("P")

# Two of CPython's flags on a class.
_MANAGED_DICT = 1 << 4  # its instances' dicts lie before their structs
_IMMUTABLE_TYPE = 1 << 8  # as classes written in C are


class Layout(NamedTuple):
    """Where the instances of a class keep their state.

    Attributes:
        readers: For the state that its C bases keep.
        get_dict: Gives an instance's `__dict__`, if it has one.
        slots: Member descriptors, by name.
        classes: The bases whose attributes and code are to be read.
        library: Whether it inherits trusted methods, which may use any of its attributes.
        opaque_names: The attributes that use state which cannot be read.
        opaque: Whether operators, calls or iteration use such state.
    """

    readers: tuple[Reader, ...]
    get_dict: Callable[[Any], dict[str, Any]] | None
    slots: dict[str, Any]
    classes: tuple[type, ...]
    library: bool
    opaque_names: frozenset[str]
    opaque: bool


_NO_STATE = Layout((), None, {}, (), library=False, opaque_names=frozenset(), opaque=False)


@cache.memoized(1024)
def layout(cls: type) -> Layout:
    """The layout of any class."""
    if _is_inert(cls):
        return _NO_STATE
    bases = cls.__mro__[:-1]
    readers = [READERS[base] for base in bases if base in READERS]
    known = {ancestor for base in bases if base in READERS for ancestor in base.__mro__}
    unknown = [base for base in bases if base not in known]
    hiding = list(filter(_has_hidden_state, unknown))
    opaque_names: set[str] = set()
    if hiding and issubclass(cls, io.IOBase):
        readers.append(read_positions)
        opaque_names.update(FILE_READS)
    else:
        for base in hiding:
            opaque_names.update(vars(base).keys() - _INERT)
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
        opaque=any(map(is_special, opaque_names)),
    )


def is_special(name: object) -> bool:
    """Whether `name` is like `__add__`."""
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


def _is_native(cls: type) -> bool:
    """Whether a class is written in C."""
    return bool(cls.__flags__ & _IMMUTABLE_TYPE) or _has_hidden_state(cls)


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
        return not cls.__name__.startswith(_STATEFUL_TORCH_CLASSES)
    return module == "typing" or cls is object


def _has_hidden_state(cls: type) -> bool:
    """Whether a class adds more to its base's struct than slots, a dict and weak references."""
    base = cls.__base__ or object
    pointers = sum(type(v) is types.MemberDescriptorType for v in vars(cls).values())
    if cls.__dictoffset__ != 0 and base.__dictoffset__ == 0 and not cls.__flags__ & _MANAGED_DICT:
        pointers += 1
    if cls.__weakrefoffset__ > 0 and base.__weakrefoffset__ == 0:
        pointers += 1
    if cls.__basicsize__ > base.__basicsize__ + _POINTER_BYTES * pointers:
        return True
    # An extension's methods can also keep state behind a base's pointer, or in C globals.
    members = vars(cls).values()
    if any(type(member).__name__ in ("instancemethod", "nb_method") for member in members):
        return True  # as pybind11 and nanobind make them
    native = (types.MethodDescriptorType, types.WrapperDescriptorType)
    has_methods = any(type(member) in native and member.__objclass__ is cls for member in members)
    return has_methods and not is_trusted(cls.__module__)


def _has_library_methods(cls: type) -> bool:
    """Whether `cls` has Python methods that are not read, and may use any attribute."""
    if not is_trusted_class(cls) or cls is torch.nn.Module:
        return False
    if cls.__module__.partition(".")[0] in ("typing", "logging"):
        return False
    return any(type(member) is types.FunctionType for member in vars(cls).values())


def _dict_getter(cls: type) -> Callable[[Any], dict[str, Any]] | None:
    """A way to an instance's `__dict__` that runs none of the class's own code."""
    if issubclass(cls, _thread._local):
        return lambda value: _thread._local.__getattribute__(value, "__dict__")
    for base in cls.__mro__:
        getter = vars(base).get("__dict__")
        if isinstance(getter, types.GetSetDescriptorType | types.MemberDescriptorType):
            return getter.__get__
    return None
