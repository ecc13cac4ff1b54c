"""The user's own names and lines, for the graph dumps and the generated code that people read.

Labels are no part of any cache key. The same step at another line, or with other names, meets the
same kernels.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class SourceLine(NamedTuple):
    """Where one call of a step is written."""

    file: str
    number: int
    text: str  # of that line, or empty if the source cannot be read
    variable: str | None = None  # that the call's result is assigned to


@dataclass(frozen=True)
class Labels:
    """Any text at all: whatever prints a label escapes it.

    Attributes:
        arrays: By the kind ("state", "x", "y", "param" or "scalar") and number of an input or a
            result, what the user calls it, as in "state['u']" or "kappa".
        lines: By the number of an instruction of the trace, where it is written.
    """

    arrays: Mapping[tuple[str, int], str] = field(default_factory=dict)
    lines: Mapping[int, SourceLine] = field(default_factory=dict)
