"""What a rule is, and the checks of a call's arguments that rules share."""

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from revstep.compiler.ir import index_map, movement
from revstep.compiler.ir.index_map import Shape
from revstep.compiler.ir.node import Node, constant
from revstep.core.errors import Unsupported


@dataclass(frozen=True)
class Rule:
    """Builds the graph of some PyTorch calls, or raises Unsupported for a form that it lacks.

    Attributes:
        build: Takes the call's arguments, under PyTorch's own names. For a pointwise rule they are
            nodes of the result's shape. Any other rule takes a `Result` first, and then a `Field`
            for each tensor. Either way, every node is in the dtype that the call computes in.
        calls: Names of functions and methods. Each covers its operator and in-place forms too.
        functions: Further functions, which cannot be found by name.
        pointwise: Whether it is a pointwise rule.
        may_alias: Whether the call can return a view of an argument.
        takes_empty: Whether it can be given a tensor with no cells. No rule is asked to make one.
        only_whole: Whether the call is worth fusing only in a step that then fuses whole.
    """

    build: Callable[..., Node]
    calls: tuple[str, ...] = ()
    functions: tuple[Callable[..., object], ...] = ()
    pointwise: bool = False
    may_alias: bool = True
    takes_empty: bool = False
    only_whole: bool = False

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        """The forms of the call that it takes."""
        return inspect.signature(self.build)

    def check_arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        """Raise Unsupported unless `build` takes these arguments."""
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError:
            unknown = [name for name in kwargs if name not in self.signature.parameters]
            form = f"with `{unknown[0]}=`" if unknown else "with this count of arguments"
            raise Unsupported(f"the form {form} is not fused") from None


@dataclass(frozen=True)
class Field:
    """A tensor of the step: its node, with the shape and dtype that PyTorch gives it."""

    node: Node
    shape: Shape
    dtype: torch.dtype | None = None  # None for a run-time number, or a rule's own intermediate
    source: Node | None = None  # its node in that dtype, for a rule that takes it as an index

    def window(self, ranges: Mapping[int, tuple[int, int]]) -> Node:
        """A slice, given a first index and a length along some axes. It is zero past the ends."""
        return movement.reindex(self.node, index_map.window(self.shape, ranges))

    def axes(self, dims: object) -> list[int]:
        """The axes that a `dim` argument names, counted from the first."""
        return [axis % len(self.shape) for axis in integers(dims)] if self.shape else []

    def reduced_axes(self, dims: object) -> list[int]:
        """The axes of a reduction: those that its `dim` names, or all if it names none."""
        named = [] if dims is None else self.axes(dims)
        return named or list(range(len(self.shape)))


class Result(NamedTuple):
    """The shape that PyTorch gives a call's result, and the dtype in which to compute it."""

    shape: Shape
    dtype: torch.dtype

    def broadcast(self, value: object) -> Node:
        """A tensor or a number, as a node of this shape."""
        if isinstance(value, Field) and (value.shape == self.shape or value.node.shape is None):
            return value.node
        if isinstance(value, Field):
            surplus = max(0, len(value.shape) - len(self.shape))  # an assignment drops such axes
            mapping = index_map.broadcast(value.shape[surplus:], self.shape)
            return movement.reindex(value.node, mapping)
        if not isinstance(value, numbers.Real):
            raise Unsupported(
                f"it has a {type(value).__name__} in the place of a tensor or a real number"
            )
        if self.dtype.is_floating_point:
            return constant(float(value), self.dtype)
        if not abs(float(value)) < torch.iinfo(self.dtype).max:
            raise Unsupported(f"the number {value} does not fit {self.dtype}")
        return constant(int(value), self.dtype)  # type: ignore[call-overload]


def integer(value: object) -> int:
    """An argument that is an axis, a size or a shift."""
    if not isinstance(value, int):
        raise Unsupported(
            "an axis, a size or a shift is not a Python integer", "pass it through int() first"
        )
    return value


def integers(value: object, count: int = 1) -> list[int]:
    """An argument that is a sequence of integers, or one that stands for `count` of itself."""
    items = list(value) if isinstance(value, tuple | list) else [value]
    checked = [integer(item) for item in items]
    return checked * count if len(checked) == 1 else checked
