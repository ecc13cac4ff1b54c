"""The largest step that is fused. Past a limit, compiling would take minutes, or fail."""

from revstep.compiler.instructions import NotFusedError

MOST_LEAVES = 512


def check_leaves(count: int) -> None:
    if count > MOST_LEAVES:
        raise NotFusedError(
            f"the state and xs have {count} tensors, and at most {MOST_LEAVES} are fused; stack "
            "those of one shape"
        )
