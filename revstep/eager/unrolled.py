"""The plain Python loop, for a caller that has to see every operation of every step."""

import torch

from revstep.core import progress as _progress
from revstep.core.specs import Leaves
from revstep.runtime.call import Call


def run(call: Call, state: Leaves, xs: Leaves, progress: bool) -> tuple[Leaves, Leaves]:
    """The last state and the kept outputs. There is no tape: autograd keeps each step's graph."""
    kept = []
    with _progress.bar(progress, "forward", call.steps) as tick:
        for t in range(call.steps):
            state, y = call(t, state, tuple(leaf[t] for leaf in xs), call.args)
            if y:
                kept.append(y)
            tick(1)
    if not kept:
        return state, call.empty_outputs()
    return state, tuple(map(torch.stack, zip(*kept, strict=True)))
