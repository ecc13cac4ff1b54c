"""What the eager forward pass keeps of its steps' results, apart from the tape."""

from revstep.core.specs import Leaves, Specs
from revstep.eager.plain import OutputStacks
from revstep.runtime.call import Call
from revstep.runtime.loop import Mask


class Results:
    """The ys so far, and which results need a gradient.

    Attributes:
        ys: The kept ones.
        last_y: A copy of the last of those, once it has come.
        ys_needing_grad: The leaves of y that have required a gradient at any kept step.
        state_needs_grad: For each leaf of the present state, whether it does.
    """

    def __init__(self, call: Call, state: Leaves) -> None:
        self.ys = OutputStacks(call)
        self.last_y: Leaves = ()
        self.ys_needing_grad: set[int] = set()
        self.state_needs_grad: Mask = tuple(leaf.requires_grad for leaf in state)
        self._call = call
        self._differentiable = _differentiable(call.state.specs)

    def keep_y(self, t: int, y: Leaves) -> None:
        """Take in what `Call` gave as step t's y."""
        values = []
        for i, leaf in enumerate(y):
            if leaf.requires_grad:
                self.ys_needing_grad.add(i)
            values.append(leaf.detach() if leaf.requires_grad else leaf)
        self.ys.put(t, tuple(values))
        if y and self._call.kept.is_last(t, self._call.steps):
            self.last_y = tuple(leaf.clone() for leaf in values)

    def are_settled(self, steps: range) -> bool:
        """Whether every result of `steps` that can need a gradient already counts as such."""
        call = self._call
        if self.state_needs_grad != self._differentiable:
            return False
        entries = call.kept.entries(steps.start, steps.stop)
        if call.y is None or entries.start == entries.stop:
            return True
        has_first_y = entries.start == 0  # which decides the form of y
        return not has_first_y and len(self.ys_needing_grad) == sum(_differentiable(call.y.specs))


def _differentiable(specs: Specs) -> Mask:
    return tuple(spec.dtype.is_floating_point or spec.dtype.is_complex for spec in specs)
