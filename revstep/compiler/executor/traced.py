"""What the compiled and the partial executors' loops share, as both come from a trace."""

import itertools
from dataclasses import dataclass, replace

from revstep.compiler.executor.fallback import Fallback
from revstep.compiler.executor.workspace import Constants
from revstep.compiler.ir.arrays import Kind, Names
from revstep.core import cache
from revstep.core.specs import Leaves, Specs
from revstep.runtime import short
from revstep.runtime.compile_error import CompileError
from revstep.runtime.loop import Loop, Mask


@dataclass(frozen=True, kw_only=True, eq=False)
class TracedLoop(Loop):
    """A loop whose step has been traced. Its parameters are the trace's.

    Attributes:
        constants: The trace's run-time numbers and objects.
        y_specs: The leaves of one step's y.
        fallback: The same loop in PyTorch.
    """

    constants: Constants
    y_specs: Specs
    fallback: Fallback

    def run(self, inputs: Leaves) -> Leaves:
        """A trace knows all of its inputs, so there is nothing to prepare."""
        return short.run(self, inputs)

    def fall_back(self, error: CompileError) -> Loop:
        """PyTorch runs the trace, unless the user named a back end."""
        return replace(self.fallback.after(error), watch=self.watch)

    def names_in(self, mask: Mask) -> Names:
        """What the compiler calls the inputs that `mask` selects."""
        return _names_in(self.state_count, self.xs_count, mask)

    def empty_ys(self) -> Leaves:
        """An unwritten stack for each leaf of y."""
        return tuple(spec.stack(self.kept.before(self.steps)) for spec in self.y_specs)


@cache.memoized(128)
def _names_in(state_count: int, xs_count: int, mask: Mask) -> Names:
    names = [(Kind.STATE, i) for i in range(state_count)]
    names += [(Kind.X, i) for i in range(xs_count)]
    names += [(Kind.PARAM, i) for i in range(len(mask) - len(names))]
    return frozenset(itertools.compress(names, mask))
