"""Collects all the reasons why a step has no trace, so that the user can mend them at once.

The first one ends the recording. The rest of the call is then only observed, but it is still known
which tensors vary, and so which further calls would have been refused.
"""

import weakref
from collections.abc import Iterable, Sequence

from torch import Tensor

from revstep.compiler.frontend.sites import CallSite
from revstep.core.errors import Unsupported

# More than this would bury the first.
_MOST_LISTED = 16


class Obstacles:
    """The refusals of one call of a step, at most one for each line.

    Attributes:
        wants_more: Whether later calls are still worth checking.
    """

    def __init__(self) -> None:
        self.wants_more = True
        self._by_line: dict[object, Unsupported] = {}
        self._varying: dict[int, weakref.ref[Tensor]] = {}  # made since the first, by id
        self._calls: set[object] = set()

    def __bool__(self) -> bool:
        """Whether there are any."""
        return bool(self._by_line)

    def add(self, refusal: Unsupported, site: CallSite | None = None) -> None:
        """Note a refusal, of the call at `site` if there is one."""
        if not self.wants_more:
            return
        line = refusal.reason if site is None else (id(site.code), site.line)
        self._by_line.setdefault(line, refusal.copy())
        if len(self._by_line) == _MOST_LISTED:
            self.wants_more = False

    def note_varying(self, tensors: Iterable[Tensor]) -> None:
        """Note the results of a call that depends on the state or x, and was not recorded."""
        self._varying |= {id(tensor): weakref.ref(tensor) for tensor in tensors}

    def varies(self, tensor: Tensor) -> bool:
        """Whether `tensor` is one of those."""
        found = self._varying.get(id(tensor))
        return found is not None and found() is tensor

    def is_first_such_call(self, site: CallSite, result: object) -> bool:
        """Whether no call at `site` has had such a result yet. A network's layers share a site."""
        key = (id(site.code), site.offset, site.func, getattr(result, "shape", None))
        is_first = key not in self._calls
        self._calls.add(key)
        return is_first

    def refusal(self) -> Unsupported:
        """All of them as one."""
        return joined(list(self._by_line.values()))


def joined(refusals: Sequence[Unsupported]) -> Unsupported:
    """Several refusals as one, which has a line for each."""
    *others, last = refusals
    return Unsupported(".\nAlso, ".join([*map(str, others), last.reason]), last.hint)
