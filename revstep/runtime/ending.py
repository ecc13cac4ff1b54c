"""The end of a loop whose count of steps is not known beforehand.

Such a loop is *open*. The first leaf of its step's y is the condition, evaluated on the next state,
and it stops after the first step at which no cell of that is true. Its `steps` is only a limit, and
it keeps no y. Once it has run, it is differentiated as an ordinary loop of as many steps.
"""

from dataclasses import dataclass
from typing import NoReturn

from torch import Tensor

from revstep.core import checks, functorch


class FailedCheck(Exception):
    """One of the step's checks, such as an `assert`, has failed at some step."""


class StepLimitError(RuntimeError):
    """An open loop's condition still holds after its last permitted step."""


@dataclass(eq=False)
class Ending:
    """Is shared by one call's open loop, and by those that transforms derive from it.

    Attributes:
        is_per_member: Whether each member of a batch stops by itself. A transform may then run the
            members one at a time, so one run's count says nothing of the next.
        checks_leaf: The place in the state of a leaf that turns false if an `assert` has failed.
        count: The steps that the latest run took.
    """

    is_per_member: bool = False
    checks_leaf: int | None = None
    count: int | None = None


def any_true(condition: Tensor) -> bool:
    """Whether a condition holds, for any member of any batch that it may stand for."""
    *_, plain = functorch.wrapper_chain(condition)
    with functorch.outside_transforms():
        return bool(plain.any())


def refuse_to_go_on(limit: int) -> NoReturn:
    """Raise for a loop whose condition is still true after its last permitted step."""
    cure = "raise max_steps" if limit < checks.MAX_STEPS else "split the loop"
    raise StepLimitError(
        f"while_loop reached max_steps={limit}: cond is still true after step {limit}; {cure}, "
        "or check that the step brings cond to an end"
    )
