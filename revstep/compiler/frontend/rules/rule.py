"""What a rule is, and the checks of a call's arguments that rules share."""

import enum
import functools
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from revstep.compiler.ir import index_map, movement
from revstep.compiler.ir.index_map import Shape
from revstep.compiler.ir.node import Node, constant
from revstep.core.errors import Unsupported

Part: TypeAlias = Literal["real", "imag"]

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


class OnComplex(enum.Enum):
    """How a rule for real values serves complex ones too."""

    BY_PARTS = enum.auto()  # the call only moves and adds, so each part is built on its own
    AS_PRODUCT = enum.auto()  # it is linear in each of its tensors
    BY_MAGNITUDE = enum.auto()  # it reads only absolute values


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
        on_integers: Whether it holds for a call that computes in an integer dtype.
        on_complex: How it is applied to complex values, if it can be.
    """

    build: Callable[..., Any]
    calls: tuple[str, ...] = ()
    functions: tuple[Callable[..., object], ...] = ()
    pointwise: bool = False
    may_alias: bool = True
    takes_empty: bool = False
    only_whole: bool = False
    on_integers: bool = False
    on_complex: OnComplex | None = None

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        """The forms of the call that it takes."""
        return inspect.signature(self.build)

    def with_own_keywords(self, kwargs: Mapping[str, object]) -> dict[str, Any]:
        """A call's kwargs, with PyTorch's names for any of NumPy's that it accepts."""
        known = self.signature.parameters if kwargs else {}
        names = {old: new for old, new in _NUMPY_NAMES.items() if old not in known and new in known}
        return {names.get(name, name): value for name, value in kwargs.items()}

    def check_arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        """Raise Unsupported unless `build` takes these arguments."""
        if not kwargs and len(args) in self._counts_taken:
            return
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError:
            unknown = [name for name in kwargs if name not in self.signature.parameters]
            form = f"with `{unknown[0]}=`" if unknown else "with this count of arguments"
            raise Unsupported(f"the form {form} is not fused") from None
        if not kwargs:
            self._counts_taken.add(len(args))

    @functools.cached_property
    def _counts_taken(self) -> set[int]:
        """The counts of positional arguments that are known to bind without any keyword."""
        return set()


@dataclass(frozen=True)
class Field:
    """A tensor of the step: its node, with the shape and dtype that PyTorch gives it."""

    node: Node
    shape: Shape
    dtype: torch.dtype | None = None  # None for a run-time number, or a rule's own intermediate
    source: Node | None = None  # its node in that dtype, for a rule that takes it as an index
    imag: Node | None = None  # if it is complex, its imaginary part; `node` is then the real one

    def nodes(self) -> list[Node]:
        """Its node, and then its imaginary part if it has one."""
        return [self.node] if self.imag is None else [self.node, self.imag]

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
    """The shape that PyTorch gives a call's result, and the dtype in which to compute it.

    `part` is set if only that part of a complex result is being built.
    """

    shape: Shape
    dtype: torch.dtype
    part: Part | None = None

    def broadcast(self, value: object) -> Node:
        """A tensor or a number, as a node of this shape."""
        if isinstance(value, Field) and (value.shape == self.shape or value.node.shape is None):
            return value.node
        if isinstance(value, Field):
            surplus = max(0, len(value.shape) - len(self.shape))  # an assignment drops such axes
            mapping = index_map.broadcast(value.shape[surplus:], self.shape)
            return movement.reindex(value.node, mapping)
        if self.part is not None and isinstance(value, numbers.Complex):
            value = value.real if self.part == "real" else value.imag
        if not isinstance(value, numbers.Real):
            raise Unsupported(
                f"it has a {type(value).__name__} in the place of a tensor or a real number"
            )
        if self.dtype.is_floating_point:
            return constant(float(value), self.dtype)
        if not abs(float(value)) < torch.iinfo(self.dtype).max:
            raise Unsupported(f"the number {value} does not fit {self.dtype}")
        return constant(int(value), self.dtype)  # type: ignore[call-overload]


def any_dtype_rule(build: Callable[..., Node], calls: tuple[str, ...] = (), **fields: Any) -> Rule:
    """The rule of a call that only moves, adds or makes cells, and so holds in any dtype."""
    return Rule(build, calls, on_integers=True, on_complex=OnComplex.BY_PARTS, **fields)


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
