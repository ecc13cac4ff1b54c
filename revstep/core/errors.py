"""The package's own exceptions, its one way to warn, and its one way to report its own bugs."""

import functools
import os
import sys
import traceback
import warnings
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]

# With this environment variable set to 1, a bug in revstep raises and nothing falls back.
STRICT_VARIABLE = "REVSTEP_STRICT"


class Unsupported(Exception):
    """A step, or one call in it, cannot be fused. Any other exception in the compiler is a bug.

    Attributes:
        reason: What stands in the way, as a clause: "it draws random numbers".
        hint: What the user can do about it, as an imperative clause. It may be empty.
    """

    def __init__(self, reason: str, hint: str = "") -> None:
        super().__init__(reason, hint)
        self.reason = reason
        self.hint = hint

    def __str__(self) -> str:
        """The reason, and then the hint."""
        return f"{self.reason}; {self.hint}" if self.hint else self.reason

    def copy(self) -> "Unsupported":
        """The same refusal without a traceback, whose frames would keep their tensors alive."""
        return Unsupported(self.reason, self.hint)


class BackendUnavailableError(RuntimeError):
    """A back end cannot run here. The message gives the reason and the cure."""


class InvalidTraceError(RuntimeError):
    """A later step has done what its trace cannot follow: changed a shape, or begun to draw."""


class InternalError(BaseException):
    """A bug in revstep, met in strict mode. Its cause is the exception that the bug raised.

    It is no `Exception`, so that no handler, and no test that expects an error, can absorb it.
    """


@functools.cache
def warn_once(message: str) -> None:
    """Warn at the caller's own line, the first time the process meets this message."""
    files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(sys._getframe()))
    inside = next((n for n, file in enumerate(files) if _PACKAGE not in file.parents), 0)
    warnings.warn(f"revstep: {message}", RuntimeWarning, stacklevel=inside + 1)


def is_strict() -> bool:
    """Whether this process raises on our own bugs, and verifies the result of every pass."""
    return os.environ.get(STRICT_VARIABLE) == "1"


def report_internal_error(error: Exception, activity: str, backend: str = "auto") -> str:
    """Report an exception that is a bug in revstep. If this returns, run in plain PyTorch instead.

    Args:
        error: What our own code raised.
        activity: What that code was doing, as in "building the reverse kernels".
        backend: What the user asked for. Only "auto" permits a fallback, with one warning.

    Returns:
        Why plain PyTorch runs, as a clause.

    Raises:
        InternalError: In strict mode, which the tests run in.
        BackendUnavailableError: If the user named a back end.
    """
    reason = (
        f"revstep failed while {activity}, with {_describe(error)}. This is a bug in revstep: "
        f"please report it, with the traceback that {STRICT_VARIABLE}=1 gives"
    )
    if is_strict():
        raise InternalError(reason) from error
    if backend != "auto":
        raise BackendUnavailableError(f"backend={backend!r} cannot run: {reason}") from error
    warn_once(f"running in plain PyTorch, which is many times slower, because {reason}")
    return reason


def _describe(error: Exception) -> str:
    """An exception's class, the start of its message, and our innermost line that it passed."""
    description = f"{type(error).__name__}: {error!s:.200}"
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = Path(frame.f_code.co_filename)
        if _PACKAGE in file.parents:
            return f"{description} (at {file.relative_to(_PACKAGE.parent)}:{number})"
    return description
