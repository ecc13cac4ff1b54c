"""How a failure in code that is generated on first use reaches the runtime, which can recover."""

import contextlib
from collections.abc import Iterator

import torch

from revstep.core.lookup import MissingTorchNameError

# Our code can raise these through no fault of its own. A warning is raised if a filter says so.
NOT_BUGS = (Warning, MemoryError, torch.OutOfMemoryError, MissingTorchNameError)


class CompileError(Exception):
    """Code that a loop needs could not be generated or built.

    A loop or its stepper may raise it at any call. The runtime then asks for `Loop.fall_back`.

    Attributes:
        activity: What was being done, as in "building the reverse kernels".
        cause: What that raised.
    """

    def __init__(self, activity: str, cause: Exception) -> None:
        super().__init__(activity, cause)
        self.activity = activity
        self.cause = cause


@contextlib.contextmanager
def generating_code(activity: str) -> Iterator[None]:
    """A context whose failure is a `CompileError`. No kernel, and no user's code, may run in it."""
    try:
        yield
    except NOT_BUGS:
        raise
    except Exception as error:
        raise CompileError(activity, error) from error
