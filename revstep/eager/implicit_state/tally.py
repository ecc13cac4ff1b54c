"""Stand-ins for the Python numbers that a step changes, which record what it computes from them.

One call of the step gives a `Program`. That has the numbers' next values, and the *forcing*: those
values that went into PyTorch's arithmetic or indexing. There a tensor takes the number's place, so
the step makes the same calls whatever the numbers are. Any other use raises `CounterInUse`.
"""

import math
import operator
import re
import sys
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from revstep.core import checks

NUMBERS = (int, float, np.float64)

# In these a Python number is converted to the dtype of the float tensor beside it.
_ARITHMETIC = re.compile("[ri]?(add|sub|mul|div|truediv)|[gl][te]")

_LIBRARIES = ("revstep", "torch", "numpy")

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_UNARY = ("neg", "pos", "abs")
_MATH = """sin cos tan asin acos atan atan2 sinh cosh tanh exp expm1 log log2 log10 log1p sqrt pow
    erf erfc fabs fmod hypot floor ceil radians"""

# The other methods by which Python can learn something about a number.
_READS = """bool int float complex index round trunc floor ceil hash repr str format eq ne lt le gt
    ge invert divmod rdivmod lshift rlshift rshift rrshift and rand or ror xor rxor"""


class CounterInUse(BaseException):
    """Ends a loop whose step needs its numbers themselves. Its argument says why, as a clause.

    It is no `Exception`, so that it gets past any handler in the step.
    """


class Operation(NamedTuple):
    """Gives the next register: `function` of some earlier ones, or if that is None, a constant."""

    function: Callable[..., Any] | None
    operands: Any


class Program(NamedTuple):
    """What a step computes from its counters, which are the first registers.

    Attributes:
        operations: One for each further register.
        updates: The register of each counter's next value.
        forcing: The registers whose values PyTorch is given.
    """

    operations: list[Operation]
    updates: list[int]
    forcing: list[int]

    def run(self, counters: list[Any], steps: int) -> tuple[list[Any], list[list[Any]]]:
        """The counters after some steps, and for each register of `forcing` its value at each."""
        series: list[list[Any]] = [[] for _ in self.forcing]
        for _ in range(steps):
            registers = list(counters)
            for function, operands in self.operations:
                if function is None:
                    registers.append(operands)
                else:
                    registers.append(function(*[registers[i] for i in operands]))
            for values, register in zip(series, self.forcing, strict=True):
                values.append(registers[register])
            counters = [registers[register] for register in self.updates]
        return counters, series


class Recording:
    """The arithmetic of one call of a step, on counters that are called `labels`.

    Args:
        labels: What messages call the counters.
        values: Their values at the first step, which tell each register's type.
        forcing: By register, this step's tensors. Without it they are made from `values`.
    """

    def __init__(
        self, labels: Sequence[str], values: Sequence[Any], forcing: Mapping[int, Tensor] | None
    ) -> None:
        self._made: list[weakref.ref[Tally]] = []
        self._labels = list(labels)  # by register, of a counter that it comes from
        self._values = list(values)
        self._given = forcing
        self._operations: list[Operation] = []
        self._forcing: list[int] = []
        self._has_ended = False
        self._uses: dict[tuple[types.CodeType, int], str] = {}  # by the user's instruction

    def tally(self, register: int) -> "Tally":
        """A new stand-in for a register. The first registers are the counters."""
        made = Tally(self, register)
        self._made.append(weakref.ref(made))
        return made

    def check_released(self) -> None:
        """Raise if a tally has outlived the call, as one that a hook or a Function keeps does."""
        for reference in self._made:
            if (kept := reference()) is not None:
                label = self._labels[_contents(kept)[1]]
                raise CounterInUse(f"it keeps the Python number `{label}` for its backward pass")

    def program(self, results: Sequence[object]) -> Program:
        """That of the call which has ended, and left `results` in the counters."""
        self._has_ended = True
        updates = []
        for label, result in zip(self._labels, results, strict=False):
            if type(result) is not Tally:
                raise CounterInUse(f"it gives the Python number `{label}` a value from elsewhere")
            updates.append(_contents(result)[1])
        return Program(self._operations, updates, self._forcing)

    def check_unused(self) -> None:
        """Raise for any use of a value, even if compiled code has dropped the first exception."""
        for use in self._uses.values():
            raise CounterInUse(use)

    def note_use(self, register: int) -> str:
        """Note that the user's present instruction needs a register's value, and describe that."""
        frame = _users_frame()
        use = self._uses[frame.f_code, frame.f_lasti] = (
            f"it needs the value of `{self._labels[register]}`, a Python number that changes from "
            f"step to step, at {frame.f_code.co_filename}:{frame.f_lineno}"
        )
        return use

    def refuse(self, register: int) -> NoReturn:
        """End the call, which needs the value of a register."""
        use = self.note_use(register)
        if self._has_ended:
            raise RuntimeError(
                f"repeat cannot run a step if, after it has returned, {use}, as a backward hook "
                "does; start that number as a tensor"
            )
        raise CounterInUse(use)

    def apply(self, function: Callable[..., Any], operands: Sequence[object], source: int) -> Any:
        """The tally of a function of numbers and tallies, of which one is the register `source`."""
        registers = []
        for operand in operands:
            if type(operand) is Tally and _contents(operand)[0] is self:
                registers.append(_contents(operand)[1])
            elif type(operand) in NUMBERS:
                registers.append(self._append(Operation(None, operand), operand, source))
            else:
                self.refuse(source)
        try:
            value = function(*[self._values[register] for register in registers])
        except (ArithmeticError, ValueError):  # it may be on a branch that the first step skips
            self.refuse(source)
        if type(value) not in NUMBERS:
            self.refuse(source)
        return self.tally(self._append(Operation(function, registers), value, source))

    def tensor(self, register: int, beside: object, *, is_index: bool = False) -> Tensor:
        """What stands for a register in a call that is on the tensor `beside`."""
        value = self._values[register]
        if not isinstance(beside, Tensor):
            self.refuse(register)
        if not (isinstance(value, int) if is_index else beside.dtype in checks.FLOATS):
            self.refuse(register)
        if self._given is not None and register not in self._given:
            self.refuse(register)
        if register not in self._forcing:
            self._forcing.append(register)
        frame = _users_frame()
        self._uses.pop((frame.f_code, frame.f_lasti), None)  # PyTorch has asked for its class
        given = as_tensor(value) if self._given is None else self._given[register]
        # A scalar on the host goes to a GPU's kernel as an argument, where a copy would wait.
        device = given.device if given.is_cpu else beside.device
        return given.to(device, torch.int64 if is_index else beside.dtype)

    def _append(self, operation: Operation, value: object, source: int) -> int:
        self._operations.append(operation)
        self._values.append(value)
        self._labels.append(self._labels[source])
        return len(self._values) - 1


class Tally:
    """Stands for the number in one register of a recording."""

    def __init__(self, recording: Recording, register: int) -> None:
        self.contents = recording, register

    def __getattribute__(self, name: str) -> Any:
        """Even `isinstance` is a use, unless it is PyTorch's, on its way to taking a tensor."""
        recording, register = _contents(self)
        if name not in ("__class__", "__torch_function__"):
            recording.refuse(register)
        recording.note_use(register)
        return object.__getattribute__(self, name)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: object, **options: object) -> Any:
        """NumPy's functions are recorded as Python's operators are."""
        if method != "__call__" or options:
            _refuse(self)
        return _apply(ufunc, self, operands)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """Make a call with tensors in the place of its tallies, if it then means the same."""
        name = getattr(func, "__name__", "").strip("_")
        if name in ("getitem", "setitem"):
            field, key, *value = args
            if type(key) is tuple:
                key = tuple(_as_operand(part, field, is_index=True) for part in key)
            key = _as_operand(key, field, is_index=True)
            args = (field, key, *(_as_operand(part, field) for part in value))
        elif _ARITHMETIC.fullmatch(name) and len(args) == 2 and not kwargs:
            args = (_as_operand(args[0], args[1]), _as_operand(args[1], args[0]))
        pending = [*args, *(kwargs or {}).values()]
        while pending:
            item = pending.pop()
            if type(item) is Tally:
                _refuse(item)
            if isinstance(item, tuple | list):
                pending += item
            elif type(item) is slice:
                pending += [item.start, item.stop, item.step]
        return func(*args, **(kwargs or {}))


def as_tensor(values: Any) -> Tensor:
    """A number, or a list of numbers of one type, on the CPU and with no rounding."""
    first = values[0] if isinstance(values, list) else values
    dtype = torch.int64 if isinstance(first, int) else torch.float64
    return torch.tensor(values, dtype=dtype, device="cpu")


def recording_math(value: object) -> object | None:
    """For the module `math` or one of its functions, one like it that takes tallies too."""
    if value is math:
        return _RECORDING_MATH
    if type(value) is types.BuiltinFunctionType and value.__self__ is math:
        return _RECORDING_FUNCTIONS.get(value.__name__)
    return None


def _contents(tally: Tally) -> tuple[Recording, int]:
    contents: tuple[Recording, int] = object.__getattribute__(tally, "contents")
    return contents


def _refuse(tally: Tally, *args: object) -> NoReturn:
    recording, register = _contents(tally)
    recording.refuse(register)


def _apply(function: Callable[..., Any], tally: Tally, operands: Sequence[object]) -> Any:
    recording, register = _contents(tally)
    return recording.apply(function, operands, register)


def _as_operand(value: object, beside: object, *, is_index: bool = False) -> Any:
    if type(value) is not Tally:
        return value
    recording, register = _contents(value)
    return recording.tensor(register, beside, is_index=is_index)


def _method(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(tally: Tally, *others: object) -> Any:
        if others and issubclass(type(others[0]), Tensor):
            return NotImplemented  # the tensor's own method comes to `__torch_function__`
        return _apply(function, tally, (*others, tally) if reflected else (tally, *others))

    return method


def _taking_tallies(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*operands: object) -> Any:
        for operand in operands:
            if type(operand) is Tally:
                return _apply(function, operand, operands)
        return function(*operands)

    return call


def _users_frame() -> types.FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return frame


def _define_methods() -> None:
    for name in _READS.split():
        setattr(Tally, f"__{name}__", _refuse)
    for name in _BINARY + _UNARY:
        setattr(Tally, f"__{name}__", _method(getattr(operator, name)))
    for name in _BINARY:
        setattr(Tally, f"__r{name}__", _method(getattr(operator, name), reflected=True))


_define_methods()
_RECORDING_FUNCTIONS = {name: _taking_tallies(getattr(math, name)) for name in _MATH.split()}
_RECORDING_MATH = types.SimpleNamespace(**vars(math) | _RECORDING_FUNCTIONS)
