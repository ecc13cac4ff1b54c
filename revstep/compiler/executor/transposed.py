"""Takes a call's tensors to the layout of its kernels, and the last state back.

It is done in PyTorch, outside the loop, so autograd and `torch.func` follow by themselves and the
tape holds the kernels' layout.
"""

from collections.abc import Callable
from typing import NamedTuple

from revstep.compiler.ir.arrays import Kind
from revstep.compiler.passes.layout import Transposition
from revstep.core.specs import Leaves, Specs


class Transposer(NamedTuple):
    """Transposes the leaves of one call.

    Attributes:
        transposition: Which ones, and how.
        state: The state as the user has it.
        xs_count: How many leaves xs has.
        params: The parameters as the user has them.
    """

    transposition: Transposition
    state: Specs
    xs_count: int
    params: Specs

    def state_specs(self) -> Specs:
        """The state as the kernels have it."""
        layout = self.transposition.layout
        return tuple(spec._replace(shape=layout.shape(spec.shape)) for spec in self.state)

    def inputs(self, inputs: Leaves) -> Leaves:
        """The kernels' state, xs and parameters, as views of the user's."""
        leaves = list(inputs)
        for place in self._input_shapes():
            leaves[place] = self.transposition.layout.applied(leaves[place])
        return tuple(leaves)

    def outputs(self, outputs: Leaves) -> Leaves:
        """The user's state and ys, from the kernels'."""
        shapes = (spec.shape for spec in self.state)
        state = map(self.transposition.layout.undone, outputs, shapes)
        return (*state, *outputs[len(self.state) :])

    def step(self, step: Callable[[Leaves], Leaves], inputs: Leaves) -> Leaves:
        """Take a step that was written for the user's layout, on inputs in the kernels'."""
        layout = self.transposition.layout
        leaves = list(inputs)
        for place, shape in self._input_shapes().items():
            leaves[place] = layout.undone(leaves[place], shape)
        outputs = step(tuple(leaves))
        return (*map(layout.applied, outputs[: len(self.state)]), *outputs[len(self.state) :])

    def _input_shapes(self) -> dict[int, tuple[int, ...]]:
        """By their place among a loop's inputs, the user's shapes of those that are transposed."""
        shapes = {}
        for kind, number in sorted(self.transposition.arrays):
            if kind is Kind.STATE:
                shapes[number] = self.state[number].shape
            else:
                shapes[len(self.state) + self.xs_count + number] = self.params[number].shape
        return shapes
