"""Tools for those who work on the compiler. Both take a step as `revstep.explain` does, on a CPU.

print(dump_passes(step, state, *args))   # the trace, each pass's result, and the code
print(find_fault(step, state, *args))    # the first of those that computes something else
"""

from revstep.compiler.debug.faults import find_fault
from revstep.compiler.debug.listing import dump_passes

__all__ = ["dump_passes", "find_fault"]
