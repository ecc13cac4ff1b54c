"""Turns the gradient of a tensor that has escaped from a step into an error.

The eager executor cuts each step's graph off from the one before. If the step keeps a result
somewhere, and the caller differentiates that, the gradient would end at the cut without a word.
"""

import itertools
from collections.abc import Sequence

import torch

from revstep.core import autograd_nodes, torch_private
from revstep.core.specs import Leaves
from revstep.core.torch_private import Node

_ESCAPED = (
    "a tensor made inside a revstep step was kept outside it (in a list or an attribute, say) and "
    "is now being differentiated. The same goes for while_loop's cond. Return it as part of the "
    "state, or as scan's y. (Or the step differentiates through earlier steps, which it cannot: "
    "detach the state for that.)"
)


class EscapeGuard:
    """Gives steps aliases of their inputs, whose nodes raise if a gradient ever arrives.

    Each such node leads to an anchor, and through that to every input of the loop. So whichever
    input's gradient is asked for, autograd cannot prune the way to the error.
    """

    def __init__(self, inputs: Leaves) -> None:
        self._anchor = torch.empty(0)
        self._anchor_nodes: set[Node] = set()
        self.add_inputs(inputs)

    def add_inputs(self, inputs: Leaves) -> None:
        """Make the anchor lead to `inputs` too."""
        self._anchor = torch_private.delayed_error(_ESCAPED, (self._anchor, *inputs))[0]
        self._anchor_nodes.add(self._anchor.grad_fn)

    def aliases(self, leaves: Leaves, needs_grad: Sequence[bool]) -> Leaves:
        """`leaves`, with a guarded alias in the place of each that needs a gradient."""
        chosen = tuple(itertools.compress(leaves, needs_grad))
        if not chosen:
            return leaves
        aliases = iter(torch_private.delayed_error(_ESCAPED, (*chosen, self._anchor)))
        pairs = zip(leaves, needs_grad, strict=True)
        return tuple(next(aliases) if flag else leaf for leaf, flag in pairs)

    def is_upstream_of(self, node: Node) -> bool:
        """Whether `node` was computed from a guarded alias, and so inside some step."""
        return not self._anchor_nodes.isdisjoint(autograd_nodes.upstream([node]))
