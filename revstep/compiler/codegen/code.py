"""What an emitter makes of a schedule, and what the emitters share."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from revstep.kernels.routine import Routine


class Code(NamedTuple):
    """Generated source, and the calls that build it.

    Attributes:
        launches: Per step: calls of a stage in C, and of a kernel in Triton.
        check: Raises BackendUnavailableError if the back end can build nothing.
        start: Begins the build in the background, if it can. Returns whether one is under way.
        load: Builds it or finds it cached, or raises BackendUnavailableError.
    """

    source: str
    launches: int
    check: Callable[[], object]
    start: Callable[[], bool]
    load: Callable[[], Routine]


def indented(lines: Iterable[str]) -> list[str]:
    """Lines of code, one level deeper."""
    return [f"    {line}" for line in lines]


def times(expression: str, factor: int) -> str:
    """The text of a product. `expression` is a name, a quotient, or in brackets."""
    return expression if factor == 1 else f"{expression} * {factor}"


def plus(expression: str, term: int) -> str:
    """The text of a sum."""
    if term == 0:
        return expression
    return f"{expression} + {term}" if term > 0 else f"{expression} - {-term}"


def axis_index(number: str, shape: tuple[int, ...], axis: int, divide: str) -> str:
    """The text of the index along an axis of the cell with this row-major number."""
    stride = math.prod(shape[axis + 1 :])
    quotient = number if stride == 1 else f"{number} {divide} {stride}"
    return f"{quotient} % {shape[axis]}"
