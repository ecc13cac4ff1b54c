"""The largest step that is fused. Past a limit, a step runs in PyTorch and the warning says why.

Time in the C compiler grows faster than a function's size, and so does time in our own passes with
the count of kernels. Each limit is near where building takes minutes. For scale, the compressible
example makes about 3,500 calls, which become 60 kernels of up to about 200 operations.
"""

from collections.abc import Sequence

from revstep.compiler.ir.graph import Node, topological
from revstep.compiler.passes.stages import Loop
from revstep.core.errors import Unsupported

MOST_LEAVES = 512  # tensors in the state and in xs
MOST_CALLS = 50_000  # instructions in a trace
MOST_KERNELS = 2000  # loops over the grid, in the forward step
MOST_OPERATIONS = 4000  # in any one of those
MOST_NESTED_VIEWS = 256  # in any one of those: lowering recurses, twice as deep in reverse
MOST_PARTS = 256  # fused parts of a partly fused step, each of which is built apart

_SHORTEN = "if it repeats a substep, make that the step"

TOO_DEEP = f"its views nest more than {MOST_NESTED_VIEWS} deep in one kernel; {_SHORTEN}"


def check_leaves(count: int) -> None:
    """Refuse a loop whose state and xs have `count` tensors, if that is too many."""
    if count > MOST_LEAVES:
        raise Unsupported(
            f"the state and xs have {count:,} tensors, and at most {MOST_LEAVES:,} are fused",
            "stack those of one shape",
        )


def check_calls(count: int) -> None:
    """Refuse a trace that has grown to `count` instructions, if that is too many."""
    if count > MOST_CALLS:
        raise Unsupported(
            f"it makes more than {MOST_CALLS:,} calls, the most that are fused", _SHORTEN
        )


def check_parts(count: int) -> None:
    """Refuse a partition that has `count` fused parts, if that is too many."""
    if count > MOST_PARTS:
        raise Unsupported(
            f"calls that do not fuse cut it into {count:,} parts, and at most {MOST_PARTS:,} "
            "are fused",
            _SHORTEN,
        )


def check_loops(loops: Sequence[Loop]) -> None:
    if len(loops) > MOST_KERNELS:
        raise Unsupported(
            f"it needs {len(loops):,} kernels, and at most {MOST_KERNELS:,} are built; {_SHORTEN}"
        )
    for loop in loops:
        stored = set(loop.reads)
        values = topological([*loop.stores, *(value for _, value in loop.results)], stored)
        if len(values) > MOST_OPERATIONS:
            raise Unsupported(
                f"it needs a kernel of {len(values):,} operations, and at most "
                f"{MOST_OPERATIONS:,} are built; {_SHORTEN}, and index by tensors in the place of "
                "loops over cells"
            )
        if _nesting(values, stored) > MOST_NESTED_VIEWS:
            raise Unsupported(TOO_DEEP)


def _nesting(values: list[Node], stored: set[Node]) -> int:
    """The most views on any path through `values`, which are in topological order."""
    depth: dict[Node, int] = {}
    for value in values:
        args = () if value in stored else value.args
        depth[value] = max((depth[arg] for arg in args), default=0) + (value.op == "remap")
    return max(depth.values(), default=0)
