"""The package's own exceptions, and its one way to warn."""

import functools
import sys
import traceback
import warnings
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


class Unsupported(Exception):
    """A step, or one call in it, cannot be fused. Any other exception in the compiler is a bug.

    Attributes:
        reason: What stands in the way, as a clause: "it draws random numbers".
        hint: What the user can do about it, as an imperative clause. It may be empty.
    """

    def __init__(self, reason: str = "", hint: str = "") -> None:
        super().__init__(reason, hint)
        self.reason, self.hint = reason, hint

    def __str__(self) -> str:
        return f"{self.reason}; {self.hint}" if self.hint else self.reason


class BackendUnavailableError(RuntimeError):
    """A back end cannot run here. The message gives the reason and the cure."""


@functools.cache
def warn_once(message: str) -> None:
    """Warn at the caller's own line, the first time the process meets this message."""
    files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(sys._getframe()))
    inside = next((n for n, file in enumerate(files) if _PACKAGE not in file.parents), 0)
    warnings.warn(f"revstep: {message}", RuntimeWarning, stacklevel=inside + 1)
