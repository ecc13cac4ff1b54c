"""Finds how the floats in a step's calls follow from its float arguments, such as `0.5 * dt`.

Then one trace serves any values of those arguments. The step is called once more, against its log,
on symbols that can only do arithmetic and be handed to PyTorch. Whatever else it tries with one (a
comparison, `math.sqrt`, a hash) ends that call, and the trace serves only the values that it had.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from revstep.compiler.frontend import call_log
from revstep.compiler.frontend.call_log import CallLog, LoggedCall
from revstep.compiler.frontend.instruction_list import TraceMismatch
from revstep.compiler.frontend.log_follower import Follower

_BINARY = ("add", "sub", "mul", "truediv", "pow")
_UNARY = ("neg", "abs")

# The other ways in which Python can learn something about a number.
_READS = """bool int float complex index round trunc floor ceil hash repr str format eq ne lt le gt
    ge pos mod rmod floordiv rfloordiv divmod rdivmod getattr reduce_ex"""


class Formulas(NamedTuple):
    """A program on registers, the first of which hold the step's float arguments.

    Attributes:
        operations: For each further register, a function and the registers of its operands.
        outputs: By the id of a float in the log, the register that gives its value.
    """

    operations: list[tuple[Callable[..., Any], tuple[int, ...]]]
    outputs: dict[int, int]

    def evaluate(self, arguments: Sequence[float]) -> dict[int, float] | None:
        """The new values of the log's floats, by id. None if one fails, or comes out complex."""
        registers = list(arguments)
        try:
            for function, operands in self.operations:
                registers.append(function(*[registers[number] for number in operands]))
        except ArithmeticError:  # the step may catch it
            return None
        floats = {identity: registers[number] for identity, number in self.outputs.items()}
        return floats if all(type(value) is float for value in floats.values()) else None


class SymbolicFollower(Follower):
    """Follows a log with symbols in the place of these float arguments.

    Attributes:
        symbols: One for each argument.
        formulas: As far as they are known.
    """

    def __init__(self, log: CallLog, device_type: str, arguments: Sequence[float]) -> None:
        super().__init__(log, device_type)
        self.formulas = Formulas([], {})
        self._registers: list[Any] = list(arguments)
        self.symbols = [_Symbol(self, number) for number in range(len(arguments))]

    def computed(self, function: Callable[..., Any], *operands: Any) -> Any:
        """The symbol for an operation on symbols and numbers."""
        if any(isinstance(operand, Tensor) for operand in operands):
            return NotImplemented  # as a float gives, so the tensor's reflected method is called
        numbers = tuple(map(self._register_of, operands))
        self._registers.append(function(*[self._registers[number] for number in numbers]))
        self.formulas.operations.append((function, numbers))
        return _Symbol(self, len(self._registers) - 1)

    def _register_of(self, operand: Any) -> int:
        if type(operand) is _Symbol:
            return operand.register
        if type(operand) not in (int, float):
            raise TraceMismatch
        self._registers.append(operand)
        self.formulas.operations.append((lambda: operand, ()))
        return len(self._registers) - 1

    def _run(self, call: LoggedCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return call_log.run(call, self.values, {})

    def _is_same(self, given: Any, pattern: Any) -> bool:
        if type(given) is not _Symbol:
            return super()._is_same(given, pattern)
        if type(pattern) is not float or id(pattern) in self._log.fixed_floats:
            return False
        register = self.formulas.outputs.setdefault(id(pattern), given.register)
        value = self._registers[register]
        return register == given.register and call_log.is_same_value(value, pattern)


class _Symbol:
    """Stands for a float. It is no subclass, since C would read such a one's value unseen."""

    __slots__ = ("follower", "register")
    __array_ufunc__ = None

    def __init__(self, follower: SymbolicFollower, register: int) -> None:
        self.follower = follower
        self.register = register

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as for the number."""
        return float

    @classmethod
    def __torch_function__(cls, *call: Any, **keywords: Any) -> NoReturn:
        """Having this lets it into PyTorch's calls. The follower, as a mode, is asked first."""
        raise TraceMismatch


def _define_operators() -> None:
    def refuse(*args: object) -> NoReturn:
        raise TraceMismatch

    def define(name: str, function: Callable[..., Any], *, reflected: bool = False) -> None:
        def method(self: _Symbol, *others: object) -> Any:
            operands = (*others, self) if reflected else (self, *others)
            return self.follower.computed(function, *operands)

        setattr(_Symbol, f"__{name}__", method)

    for name in _READS.split():
        setattr(_Symbol, f"__{name}__", refuse)
    for name in _UNARY:
        define(name, getattr(operator, name))
    for name in _BINARY:
        define(name, getattr(operator, name))
        define(f"r{name}", getattr(operator, name), reflected=True)


_define_operators()
