"""Takes a call's tensors to the layout of its kernels, and the last state back.

So the tape holds the kernels' layout.
"""

import functools
from dataclasses import dataclass

from revstep.compiler.executor.adapters import Adapter, Side, Step
from revstep.compiler.ir.arrays import Kind
from revstep.compiler.passes.layout import Transposition
from revstep.core import functorch
from revstep.core.specs import Cotangents, Leaves, Specs
from revstep.runtime.loop import Loop


@dataclass(frozen=True)
class Transposer(Adapter):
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

    def inner(self, outer: Side) -> Side:
        """The state is transposed, and so are lists of points."""
        layout = self.transposition.layout
        state = tuple(spec._replace(shape=layout.shape(spec.shape)) for spec in self.state)
        with functorch.outside_transforms():
            objects = self.transposition.objects(outer.constants.objects)
        constants = outer.constants._replace(objects=objects)
        return Side(state, outer.y, constants, functools.partial(self._step, outer.step))

    def inputs(self, inputs: Leaves) -> Leaves:
        """The kernels' state, xs and parameters, as views of the user's."""
        leaves = list(inputs)
        for place in self._input_shapes():
            leaves[place] = self.transposition.layout.applied(leaves[place])
        return tuple(leaves)

    def outputs(self, outputs: Leaves, loop: Loop) -> Leaves:
        """The user's state and ys, from the kernels'."""
        shapes = (spec.shape for spec in self.state)
        state = map(self.transposition.layout.undone, outputs, shapes)
        return (*state, *outputs[len(self.state) :])

    def shown(self, leaves: Cotangents) -> Cotangents:
        """As `outputs`."""
        undone = self.transposition.layout.undone
        pairs = zip(leaves, self.state, strict=False)
        state = (None if leaf is None else undone(leaf, spec.shape) for leaf, spec in pairs)
        return (*state, *leaves[len(self.state) :])

    def _step(self, step: Step, inputs: Leaves) -> Leaves:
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
