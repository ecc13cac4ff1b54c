"""Lists that a callable only appends tensors to, as a detector does.

What it appends is a further output of the loop. So the step is given a stand-in for the list, which
cannot be read, and the list itself is extended afterwards.
"""

from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from revstep.core.specs import Leaves
from revstep.eager.implicit_state.fields import Contents
from revstep.eager.implicit_state.scopes import Variable

# The methods that Python looks up on a class, and not through `__getattribute__`.
_SPECIAL = """len iter reversed contains getitem setitem delitem eq ne lt le gt ge repr add radd
    iadd mul rmul imul"""


class LogInUse(BaseException):
    """Ends a loop whose step reads such a list, or appends other things than it first did.

    It is no `Exception`, so that it gets past any handler in the step.
    """


class Log(NamedTuple):
    """A list, the one variable that holds it, and what one call appends to it."""

    items: list[object]
    variable: Variable
    appended: Contents

    def tensors(self, stand_in: "Appender") -> list[Tensor]:
        """Those that a call has appended to `stand_in`."""
        tensors = self.appended.tensors_of(_attributes(stand_in)["items"])
        if tensors is None or self.variable.get() is not stand_in:
            raise LogInUse
        return tensors

    def extend(self, stacks: Leaves) -> None:
        """Append to the list what each step did, given a stack for each of its tensors."""
        for tensors in zip(*map(Tensor.unbind, stacks), strict=True):
            self.items.extend(self.appended.filled(iter(tensors)))  # type: ignore[arg-type]


class Appender:
    """Stands for a list in one call of a step. It has `append`, and nothing else."""

    def __init__(self) -> None:
        _attributes(self).update(items=[], was_read=False)

    def __getattribute__(self, name: str) -> Any:
        """Any attribute but `append` is a read."""
        if name != "append":
            _read(self)
        return _attributes(self)["items"].append


def check_unread(stand_in: Appender) -> None:
    """Raise again for any read, as compiled code may have dropped the first exception."""
    if _attributes(stand_in)["was_read"]:
        raise LogInUse


def _attributes(stand_in: Appender) -> dict[str, Any]:
    attributes: dict[str, Any] = object.__getattribute__(stand_in, "__dict__")
    return attributes


def _read(stand_in: Appender, *args: object) -> NoReturn:
    _attributes(stand_in)["was_read"] = True
    raise LogInUse


for _name in _SPECIAL.split():
    setattr(Appender, f"__{_name}__", _read)
