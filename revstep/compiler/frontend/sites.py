"""Where in the user's code a PyTorch call is made.

The tracer notes a site for most calls, so a site holds only what costs nothing to get. Its line
and its variable are worked out from the bytecode when a message or a label needs them.
"""

import bisect
import contextlib
import dis
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

from revstep.compiler.frontend import interception
from revstep.compiler.frontend.instructions import function_name
from revstep.core import cache
from revstep.core.errors import Unsupported

_LIBRARY_FOLDERS = (
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{Path(__file__).parents[2]}{os.sep}",
)

_STORES = ("STORE_FAST", "STORE_DEREF", "STORE_GLOBAL", "STORE_NAME")


@dataclass(slots=True)
class CallSite:
    """A call of `func` by the bytecode instruction at `offset` in `code`."""

    func: Any
    code: CodeType
    offset: int

    @property
    def line(self) -> int:
        """Its line in the file `code.co_filename`."""
        found = listing(self.code)
        positions = found[index_at(found, self.offset)].positions
        if positions is None or positions.lineno is None:
            return self.code.co_firstlineno
        return positions.lineno

    @property
    def variable(self) -> str | None:
        """The variable that the call's result goes straight into, if there is one."""
        found = listing(self.code)
        index = index_at(found, self.offset)
        if found[index].opname == "PRECALL":  # Python 3.11 can make the call from there
            index += 1
        if index + 1 == len(found) or not found[index + 1].opname.startswith(_STORES):
            return None
        name: str | tuple[str, str] = found[index + 1].argval
        return name if isinstance(name, str) else name[0]  # Python 3.13 pairs instructions

    def describe(self, circumstance: str = "") -> str:
        """As in "`sin` under no_grad, at model.py:12", given "under no_grad"."""
        name = self.func.name if interception.is_script(self.func) else function_name(self.func)
        call = f"`{name.strip('_')}` {circumstance}".rstrip()
        return f"{call}, at {self.code.co_filename}:{self.line}"

    def unsupported(self, circumstance: str = "", *, why: str = "", hint: str = "") -> Unsupported:
        """The refusal of this call in some `circumstance`, or for the reason `why`, a clause."""
        reason = f"{self.describe(circumstance)}, cannot be fused"
        return Unsupported(f"{reason}, as {why}" if why else reason, hint)


def find(func: Callable[..., Any], frame: FrameType) -> CallSite:
    """The site in the innermost frame, from `frame` outwards, that is not PyTorch's or ours.

    A context manager that decorates one of our functions puts a frame of `contextlib` among them.
    """
    libraries = (*_LIBRARY_FOLDERS, contextlib.__file__)
    while frame.f_code.co_filename.startswith(libraries) and frame.f_back is not None:
        frame = frame.f_back
    return CallSite(func, frame.f_code, frame.f_lasti)


def listing(code: CodeType) -> list[dis.Instruction]:
    """Its instructions, without their prefixes."""
    return _disassembled(code, id(code))


def index_at(instructions: list[dis.Instruction], offset: int) -> int:
    """The index of the one at `offset`, which may point into the inline cache that follows it."""
    return bisect.bisect_right(instructions, offset, key=lambda found: found.offset) - 1


@cache.memoized(256)
def _disassembled(code: CodeType, identity: int) -> list[dis.Instruction]:
    """Keyed by `identity` too, as code objects can be equal and yet have other lines."""
    return [found for found in dis.get_instructions(code) if found.opname != "EXTENDED_ARG"]
