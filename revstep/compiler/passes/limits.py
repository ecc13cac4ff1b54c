"""The largest schedule that is built. Past a limit, a step runs in PyTorch and a warning says why.

Time in the C compiler grows faster than a function's size, and so does time in our own passes with
the count of stages. Each limit is near where building takes minutes. For scale, the compressible
example has 60 stages of up to about 200 operations.
"""

from collections.abc import Callable, Iterable, Sequence

from revstep.compiler.ir.node import Node
from revstep.compiler.ir.schedule import Body, Stage
from revstep.core.errors import Unsupported

MOST_STAGES = 2000  # in the forward step
MOST_OPERATIONS = 4000  # in any one of those, once its loops are rolled up
MOST_NESTED_VIEWS = 256  # in any one of those: lowering recurses, twice as deep in reverse

_SHORTEN = "if it repeats a substep, do that with revstep.loop"


def check_limits(stages: Sequence[Stage], bodies: Callable[[], Iterable[Body]]) -> None:
    """Raise Unsupported if the stages of a forward step are too many, or one is too large.

    `bodies` gives what they are lowered to.
    """
    if len(stages) > MOST_STAGES:
        reason = f"it needs {len(stages):,} kernels, and at most {MOST_STAGES:,} are built"
        raise Unsupported(reason, _SHORTEN)
    largest = 0
    for stage in stages:
        nodes = stage.nodes()
        largest = max(largest, len(nodes))
        if _nesting(nodes, set(stage.reads)) > MOST_NESTED_VIEWS:
            raise _too_deep()
    if largest > MOST_OPERATIONS:
        largest = max(len(body.values) for body in bodies())
    if largest > MOST_OPERATIONS:
        raise Unsupported(
            f"it needs a kernel of {largest:,} operations, and at most "
            f"{MOST_OPERATIONS:,} are built",
            f"{_SHORTEN}, and index by tensors in the place of loops over cells",
        )


def _too_deep() -> Unsupported:
    """The refusal of a step whose index maps nest too deeply."""
    return Unsupported(f"its views nest more than {MOST_NESTED_VIEWS} deep in one kernel", _SHORTEN)


def _nesting(nodes: list[Node], reads: set[Node]) -> int:
    """The most index maps on any path through a stage's nodes, which are in order."""
    depths: dict[Node, int] = {}
    for node in nodes:
        below = 0 if node in reads else max((depths[arg] for arg in node.args), default=0)
        depths[node] = below + (node.op == "reindex")
    return max(depths.values(), default=0)
