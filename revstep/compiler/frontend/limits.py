"""The largest step that is fused. Past a limit, a step runs in PyTorch and the warning says why.

Each limit is near where compiling takes minutes. For scale, the compressible example makes about
3,500 calls. passes/limits.py has the limits on the kernels themselves.
"""

from revstep.core.errors import Unsupported

MOST_LEAVES = 512  # tensors in the state and in xs
MOST_CALLS = 50_000  # instructions in a trace
MOST_PARTS = 256  # fused parts of a partly fused step, each of which is built apart

_SHORTEN = "if it repeats a substep, do that with revstep.loop"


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
