"""The order in which a field's axes lie in memory, as a function of its shape alone.

So all the operands of a pointwise operation are laid out alike, and so are the state and the next
state. A layout only ever moves some trailing axes to the front, in their own order.
"""

from typing import NamedTuple

from torch import Tensor

from revstep.compiler.ir.index_map import Shape


class Layout(NamedTuple):
    """Which trailing axes go first. The default moves none.

    Attributes:
        short: Those of at most this length do, if a longer one comes before them.
        rank: Or else the last one does, in the fields that have this many axes.
    """

    short: int = 0
    rank: int | None = None

    def order(self, shape: Shape) -> tuple[int, ...]:
        """The axes, outermost first. `shape` may have axes of length one, which do not count."""
        long_axes = [axis for axis, length in enumerate(shape) if length != 1]
        if len(long_axes) == self.rank:
            staying = long_axes[:-1]
        else:
            staying = [axis for axis in long_axes if shape[axis] > self.short]
        if not staying or staying[-1] == long_axes[-1]:
            return tuple(range(len(shape)))
        first = staying[-1] + 1
        return (*range(first, len(shape)), *range(first))

    def moves(self, shape: Shape) -> bool:
        """Whether a field of this shape is transposed."""
        return self.order(shape)[:1] not in ((), (0,))

    def shape(self, shape: Shape) -> Shape:
        """The shape that such a field has in memory."""
        return tuple(shape[axis] for axis in self.order(shape))

    def applied(self, tensor: Tensor) -> Tensor:
        """A view of a tensor, with its axes in this order."""
        return tensor.permute(self.order(tensor.shape)) if self.moves(tensor.shape) else tensor

    def undone(self, tensor: Tensor, shape: Shape) -> Tensor:
        """The contiguous tensor of this shape, of which `tensor` is what `applied` makes."""
        if not self.moves(shape):
            return tensor
        return tensor.permute(inverse(self.order(shape))).contiguous()


def inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    """The permutation that undoes this one."""
    return tuple(map(order.index, range(len(order))))
