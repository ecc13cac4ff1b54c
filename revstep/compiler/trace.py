"""Records one real call of a step as a flat list of instructions, which is also its cache key.

A call that involves neither the state nor x is the same at every step. It is not recorded: PyTorch
runs it once, whatever it is, and its result becomes a parameter with its own autograd history.
"""

import numbers
import sys
import types
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revstep._stepper import Leaves
from revstep.compiler import torch_calls
from revstep.general.spy import Sighting, Spy, version

_OURS = (str(Path(torch.__file__).parent), str(Path(__file__).parent.parent) + "/")


class NotFusedError(Exception):
    """Says what cannot be fused, and where."""


class Trace(NamedTuple):
    """Instructions are (name, positional, keyword, detail); operands are earlier ones' numbers."""

    instructions: tuple[tuple[Any, ...], ...]
    results: tuple[int, ...]  # the next state, then y
    leaves: int
    grid: tuple[int, ...]
    dtype: torch.dtype


class Recorder(Spy):
    """After the first call that it cannot fuse it only spies, and the step runs to its end."""

    def __init__(self, state: Leaves, x: Leaves, strong_zero: bool) -> None:
        super().__init__(state + x)
        self.failure: str | None = None
        self.params: list[Tensor] = []
        self.scalars: list[float] = []
        self.hoisted: list[int] = []  # digests of how the parameters were computed
        self.lines: dict[int, tuple[str, types.CodeType, int]] = {}
        self._like, self._strong_zero = state[0], strong_zero
        self._leaves, self._grid = len(state), tuple(state[0].shape)
        self._gradients = torch.is_grad_enabled()
        self._unversioned = torch.is_inference_mode_enabled()
        self._names = torch_calls.names()
        self._instructions: list[tuple[Any, ...]] = []
        self._varying: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._fixed: dict[int, tuple[object, int]] = {}
        self._shared = {id(leaf) for leaf in state + x}  # their memory has another name
        self._used: list[Sighting] = []
        for kind, leaves in (("state", state), ("x", x)):
            for i, leaf in enumerate(leaves):
                self._bind(leaf, self._emit(kind, detail=(i, tuple(leaf.shape))))

    def finish(self, results: Leaves) -> Trace:
        if self.failure is not None:
            raise NotFusedError(self.failure)
        if any((leaf.shape, leaf.dtype) != (self._grid, self._like.dtype) for leaf in results):
            raise NotFusedError("y does not have the state's shape and dtype")
        numbers = tuple(self._operand(leaf, None) for leaf in results)
        if self.effect or any(seen.changed() is not None for seen in self._used + self.sightings):
            raise NotFusedError("it changes a tensor in place that is not its own")
        return Trace(tuple(self._instructions), numbers, self._leaves, self._grid, self._like.dtype)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if self.failure is not None:
            return super().__torch_function__(func, types, args, kwargs)
        name = self._names.get(func)
        if name is None and func in torch_calls.METADATA:
            return func(*args, **kwargs)
        if self._unversioned and _in_place(getattr(func, "__name__", ""), kwargs):
            self.failure = "it works in place under inference_mode, which hides what that changes"
            return func(*args, **kwargs)
        varies = self._varies(args) or bool(kwargs and self._varies(tuple(kwargs.values())))
        if not varies and not (self._strong_zero and name != "view" and _differentiable(args)):
            return super().__torch_function__(func, types, args, kwargs)
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith(_OURS):
            frame = frame.f_back
        line = (getattr(func, "__name__", "a call"), frame.f_code, frame.f_lineno)
        if line[0] == "__get__":
            line = (func.__self__.__name__, *line[1:])  # type: ignore[attr-defined]
        try:
            if name is None or "out" in kwargs:
                raise NotFusedError
            if self._gradients != torch.is_grad_enabled():
                raise NotFusedError(" under no_grad or in a custom Function")
            first = args[0] if args and isinstance(args[0], Tensor) else None
            before = None if first is None else version(first)
            result = func(*args, **kwargs)
        except NotFusedError as error:
            self.failure = describe(line, str(error))
            return super().__torch_function__(func, types, args, kwargs)
        try:
            if first is not None and version(first) != before:
                self._require_own(first, before)
            number = self._record(name, args, kwargs, result, frame.f_code)
            self.lines.setdefault(number, line)
            self._bind(result, number)
        except NotFusedError as error:
            self.failure = describe(line, str(error))
        return result

    def _require_own(self, changed: Tensor, before: int | None) -> None:
        if id(changed) in self._shared or not self._varies((changed,)):
            self.sightings.append(Sighting(weakref.ref(changed), before or 0))
            raise NotFusedError(" in place on an input, or on a tensor that outlives the step")

    def _record(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, code: Any
    ) -> int:
        like = self._like
        if not isinstance(result, Tensor) or not args:
            raise NotFusedError
        if result.dtype not in (like.dtype, torch.bool) or result.device != like.device:
            raise NotFusedError(f" with a {result.dtype} result on {result.device}")
        shape, boolean = tuple(result.shape), result.dtype == torch.bool
        if shape != self._grid and not fits(shape, self._grid):
            raise NotFusedError(f" with a result of shape {shape}")
        if name in ("detach", "view"):
            self._shared |= {id(args[0]), id(result)}
        if name == "roll":
            return self._roll(*args, **kwargs)
        if name == "view":
            return self._view(args, shape)
        if name == "convert":
            return self._emit("boolean" if boolean else "real", (self._operand(args[0], code),))
        if name in ("zeros", "ones", "full"):
            value = kwargs.get("fill_value", args[-1]) if name == "full" else float(name == "ones")
            if not isinstance(value, numbers.Real) or result.requires_grad:
                raise NotFusedError
            return self._emit("boolean" if boolean else "real", (self._operand(value, code),))
        if boolean and any(isinstance(a, Tensor) and _wider(a, like) for a in args):
            raise NotFusedError(" on a wider dtype than the state's")
        operands = [None if arg is None else self._operand(arg, code) for arg in args]
        if name == "pow" and isinstance(args[-1], int):  # it decides which kernel is needed
            operands[-1] = self._emit("constant", detail=repr(float(args[-1])))
        named = tuple((k, self._operand(v, code)) for k, v in kwargs.items() if v is not None)
        return self._emit(name, tuple(operands), named, boolean)

    def _roll(self, input: Tensor, shifts: Any, dims: Any = ()) -> int:
        shifts, dims = ([v] if isinstance(v, numbers.Integral) else v for v in (shifts, dims))
        if isinstance(shifts, Tensor) or not (dims or input.ndim == 1):
            raise NotFusedError(" without dims, or by a tensor")
        offset = [0] * len(self._grid)
        for amount, axis in zip(shifts, dims or [0], strict=True):
            if not isinstance(amount, numbers.Integral):
                raise NotFusedError(" by a tensor")
            offset[axis % input.ndim - input.ndim] -= int(amount)
        return self._emit("roll", (self._operand(input, None),), detail=tuple(offset))

    def _view(self, args: tuple[Any, ...], shape: tuple[int, ...]) -> int:
        """Only x may be viewed, and only with axes of length one added or removed."""
        kind, _, _, detail = self._instructions[self._operand(args[0], None)]
        parts = args[1] if len(args) > 1 and isinstance(args[1], tuple) else args[1:]
        plain = all(p is None or p is ... or type(p) in (int, slice) for p in parts)
        lengths = [[n for n in s if n != 1] for s in (shape, args[0].shape)]
        if kind != "x" or not plain or lengths[0] != lengths[1]:
            raise NotFusedError
        return self._emit("x", detail=(detail[0], shape))

    def _varies(self, values: tuple[Any, ...] | list[Any]) -> bool:
        for value in values:
            known = self._varying.get(id(value))
            if known is not None and known[0]() is value:
                return True
            if isinstance(value, tuple | list) and self._varies(value):
                return True
        return False

    def _operand(self, value: object, code: types.CodeType | None) -> int:
        varying = self._varying.get(id(value))
        if varying is not None and varying[0]() is value:
            return varying[1]
        if isinstance(value, Tensor):
            if id(value) not in self._fixed:
                self._fixed[id(value)] = (value, self._parameter(value))
        elif not isinstance(value, numbers.Real):
            raise NotFusedError(f" with the argument {value!r:.30}")
        elif code is not None and any(value is literal for literal in code.co_consts):
            return self._emit("constant", detail=repr(float(value)))
        elif id(value) not in self._fixed:  # a run-time value, so that a new one compiles nothing
            self._fixed[id(value)] = (value, self._emit("scalar", detail=len(self.scalars)))
            self.scalars.append(float(value))
        return self._fixed[id(value)][1]

    def _parameter(self, tensor: Tensor) -> int:
        plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        if not plain or tensor.layout != torch.strided or tensor.is_complex():
            raise NotFusedError(" on a tensor that is not dense and real")
        if not fits(tuple(tensor.shape), self._grid):
            raise NotFusedError(f" on a tensor of shape {tuple(tensor.shape)}")
        self.hoisted.append(self.digest(tensor))
        self._used.append(Sighting(weakref.ref(tensor), version(tensor)))
        self.params.append(tensor)
        return self._emit("param", detail=(len(self.params) - 1, tuple(tensor.shape)))

    def _emit(self, name: str, args: Any = (), named: Any = (), detail: object = None) -> int:
        self._instructions.append((name, args, named, detail))
        return len(self._instructions) - 1

    def _bind(self, tensor: Tensor, number: int) -> None:
        self._varying[id(tensor)] = (weakref.ref(tensor), number)


def describe(line: tuple[str, types.CodeType, int], how: str = "") -> str:
    name, code, number = line
    return f"`{name.strip('_')}`{how}, at {code.co_filename}:{number}, cannot be fused"


def fits(shape: tuple[int, ...], grid: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(grid), strict=False)
    return len(shape) <= len(grid) and all(n in (1, whole) for n, whole in pairs)


def _in_place(name: str, kwargs: dict[str, Any]) -> bool:
    if name.endswith("__"):
        return name.startswith(("__set", "__i")) and name not in ("__int__", "__invert__")
    return name.endswith("_") or "out" in kwargs or bool(kwargs.get("inplace"))


def _wider(tensor: Tensor, like: Tensor) -> bool:
    return tensor.dtype != torch.bool and torch.result_type(tensor, like) != like.dtype


def _differentiable(args: tuple[Any, ...] | list[Any]) -> bool:
    return any(
        _differentiable(a) if isinstance(a, tuple | list) else getattr(a, "requires_grad", False)
        for a in args
    )
