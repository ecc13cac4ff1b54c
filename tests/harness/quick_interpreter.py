"""Spares Triton's interpreter the work that changes nothing, which is two thirds of its time.

- At each call of a device function it patches the language again, which the launch has done.
- It tests each operation on integers for overflow, and asserts the result only in debug mode.
- For each value it builds a table of dtypes, and wraps and validates the shape anew.
"""

import contextlib
import dataclasses
import functools
from unittest import mock

import triton.language as tl
from triton.runtime import interpreter

_launch = interpreter.GridExecutor.__call__
_patch_language = interpreter._patch_lang
_numpy_dtype = interpreter._get_np_dtype
_init_block_type = tl.block_type.__init__
_init_tensor = tl.tensor.__init__

# What `_languages` gave for the functions that the present launch has called.
_patched = set()

# By the name of a type: its NumPy dtype, and the attributes of a block type or tensor that has it.
_numpy_dtypes, _block_types, _tensors = {}, {}, {}


@contextlib.contextmanager
def enabled():
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    with (
        mock.patch.object(builder, "options", options),
        mock.patch.object(interpreter.GridExecutor, "__call__", _launch_unpatched),
        mock.patch.multiple(interpreter, _patch_lang=_patch_once, _get_np_dtype=_cached_dtype),
        mock.patch.object(tl.block_type, "__init__", _copy_block_type),
        mock.patch.object(tl.tensor, "__init__", _copy_tensor),
    ):
        yield


def _launch_unpatched(self, *args, **kwargs):
    _patched.clear()  # the last launch undid its patches as it ended
    return _launch(self, *args, **kwargs)


@functools.cache
def _languages(function):
    return frozenset(v for v in function.__globals__.values() if v is tl or v is tl.core)


def _patch_once(function):
    if _languages(function) in _patched:
        return None
    _patched.add(_languages(function))
    return _patch_language(function)


def _cached_dtype(kind):
    name = kind.scalar.name
    if name not in _numpy_dtypes:
        _numpy_dtypes[name] = _numpy_dtype(kind)
    return _numpy_dtypes[name]


def _copy_block_type(self, element_ty, shape):
    key = element_ty.name, *(getattr(size, "value", size) for size in shape)
    if key not in _block_types:
        _init_block_type(self, element_ty, shape)
        _block_types[key] = dict(vars(self))
    vars(self).update(_block_types[key], element_ty=element_ty)


def _copy_tensor(self, handle, type):
    if type.name not in _tensors:
        _init_tensor(self, handle, type)
        _tensors[type.name] = {**vars(self), "handle": None}
    vars(self).update(_tensors[type.name], handle=handle, type=type, dtype=type.scalar)
