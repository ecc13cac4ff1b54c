"""Which instruction each tensor of a traced step stands for, through views and changes in place.

A view is read afresh from its whole whenever that has changed, and a write to it replaces the
whole. Any view is known by its strides, so the call that made it does not matter.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from revstep.compiler.frontend import instructions
from revstep.compiler.frontend.instructions import Instruction, Window
from revstep.core import torch_private
from revstep.core.errors import Unsupported
from revstep.core.specs import Spec
from revstep.core.tensors import version

_ZEROS = frozenset({"zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty"})
_BORROWING = frozenset({"as_tensor", "asarray", "frombuffer", "from_dlpack", "grad", "_base"})
_DETACHING = frozenset({"detach", "data"})


@dataclass(slots=True, eq=False)
class _Whole:
    number: int
    spec: Spec
    layout: tuple[int, ...]
    offset: int
    own: bool  # the step may change it: all names for its memory are known
    aliased_by: str | None = None  # a call on it, or that made it, which another layout may change


@dataclass(slots=True)
class _Value:
    tensor: weakref.ref[Tensor]
    whole: _Whole
    window: Window | None = None
    detached: bool = False
    last_read: tuple[int, int] = (-1, -1)  # the whole's number then, and its own


@dataclass
class _Fresh:
    """A tensor that the step made from constants, then its views. Emptied if it may be shared."""

    members: list[Tensor] = field(default_factory=list)
    zero_at: int | None = None  # the version at which it is all zeros


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += tensors_in(value)
        elif isinstance(value, slice):
            found += tensors_in((value.start, value.stop, value.step))
    return found


class Values:
    """Holds the tensors that vary from step to step."""

    def __init__(self, emit: Callable[[Instruction], int]) -> None:
        self._emit = emit
        self._values: dict[int, _Value] = {}
        self._fresh: dict[int, _Fresh] = {}
        self.layout_dependence: str | None = None  # such a call, if a write has followed it

    def __contains__(self, tensor: Tensor) -> bool:
        value = self._values.get(id(tensor))
        return value is not None and value.tensor() is tensor

    def bind(self, tensor: Tensor, number: int, own: bool = True) -> None:
        whole = _Whole(number, Spec.of(tensor), tensor.stride(), int(tensor.storage_offset()), own)
        self._values[id(tensor)] = _Value(weakref.ref(tensor), whole)

    def bind_new(self, tensor: Tensor, number: int, spec: Spec, layout: tuple[int, ...]) -> None:
        """`bind`, for a tensor that has just been allocated with this layout."""
        self._values[id(tensor)] = _Value(
            weakref.ref(tensor), _Whole(number, spec, layout, 0, True)
        )

    def whole_number(self, tensor: object) -> int | None:
        """`read`, for a tensor that is no view of another."""
        value = self._values.get(id(tensor))
        if value is None or value.tensor() is not tensor or value.window or value.detached:
            return None
        return value.whole.number

    def read(self, tensor: Tensor) -> int | None:
        """None for a parameter."""
        value = self._values.get(id(tensor))
        if value is None or value.tensor() is not tensor:
            fresh = self._family(tensor)
            if fresh is None or fresh.zero_at != version(tensor):
                return None
            spec = Spec.of(tensor)
            return self._emit(Instruction(instructions.full, ((Spec, spec), (int, 0)), spec=spec))
        number = value.whole.number
        if value.last_read[0] != number:
            if value.window is not None:
                view = (number, (Window, value.window))
                number = self._emit(Instruction(instructions.view, view, spec=Spec.of(tensor)))
            if value.detached:
                number = self._emit(Instruction(Tensor.detach, (number,), spec=Spec.of(tensor)))
            value.last_read = (value.whole.number, number)
        return value.last_read[1]

    def write(self, tensor: Tensor, number: int) -> None:
        value = self._values[id(tensor)]
        whole = value.whole
        if self._window(whole, tensor) != value.window:
            raise Unsupported(", which changes a shape in place")
        if value.window is not None:
            args = (whole.number, number, (Window, value.window))
            number = self._emit(Instruction(instructions.assign, args, spec=whole.spec))
        whole.number = number
        self.layout_dependence = self.layout_dependence or whole.aliased_by

    def may_alias(self, call: str, *tensors: Tensor) -> None:
        """Note a call that gives a view for some layouts, and a copy for others."""
        for tensor in tensors:
            if tensor in self:
                self._values[id(tensor)].whole.aliased_by = call

    def is_fresh(self, tensor: Tensor) -> bool:
        """Whether the step made it from constants, and nothing else can share its memory."""
        return self._family(tensor) is not None

    def same(self, tensor: Tensor, other: object) -> bool:
        if not isinstance(other, Tensor) or other not in self:
            return False
        a, b = self._values[id(tensor)], self._values[id(other)]
        return (a.whole, a.window, a.detached) == (b.whole, b.window, b.detached)

    def claim(self, tensor: object, freeze: Callable[[Tensor], int]) -> bool:
        """Whether the step may change `tensor`. One that it made from constants now varies."""
        if not isinstance(tensor, Tensor):
            return False
        if tensor not in self and (fresh := self._family(tensor)) is not None:
            base, *views = fresh.members
            number = self.read(base)
            self.bind(base, freeze(base) if number is None else number)
            self.viewed("view", [base], views)
        value = self._values[id(tensor)] if tensor in self else None
        return value is not None and value.whole.own and not value.detached

    def viewed(self, name: str, operands: list[Tensor], results: list[Tensor]) -> bool:
        """Note `results` if they are plain views of the first operand, and say whether they are."""
        first = operands[0]
        # An index that varies picks another view at each step.
        indexed = any(t in self and not t.is_floating_point() for t in operands[1:])
        if indexed or not all(_is_view(result, first) for result in results):
            return False
        if first not in self:
            self.settle(first)
            return True
        value = self._values[id(first)]
        if 0 in value.whole.layout and first.numel():
            return False
        for result in results:
            window, detached = self._window(value.whole, result), name in _DETACHING
            self._values[id(result)] = _Value(
                weakref.ref(result), value.whole, window, value.detached or detached
            )
        return True

    def sharing(self, operands: list[Tensor], results: list[Tensor]) -> bool:
        """Whether `results` share memory in some other way. Then none of it may be changed."""
        shared = False
        for i, result in enumerate(results):
            for other in operands + results[:i]:
                if torch_private.is_alias(result, other):
                    if result is other and other not in self:
                        raise Unsupported
                    shared = True
                    self.settle(other)
                    if other in self:
                        self._values[id(other)].whole.own = False
        return shared

    def hoisted(self, name: str, operands: list[Tensor], result: Any) -> Any:
        """Note a call on constants, in case the step goes on to write into its result."""
        made = tensors_in((result,))
        for operand in operands if not made else ():
            self.settle(operand)  # it may have gone to NumPy
        for tensor in made:
            shared = [other for other in operands if torch_private.is_alias(tensor, other)]
            fresh = self._family(shared[0]) if shared else None
            if not shared and name not in _BORROWING and len(made) == 1:
                zero = name in _ZEROS and not tensor.requires_grad
                self._fresh[id(tensor)] = _Fresh([tensor], version(tensor) if zero else None)
            elif fresh is not None and name not in _DETACHING and _is_view(tensor, shared[0]):
                self._fresh[id(tensor)] = fresh
                fresh.members += [tensor] * (tensor is not shared[0])
            else:
                for other in shared:
                    self.settle(other)
        return result

    def settle(self, tensor: Tensor) -> None:
        """`tensor` is in use as a constant, and must stay one."""
        if (fresh := self._family(tensor)) is not None:
            fresh.members.clear()

    def _family(self, tensor: Tensor) -> _Fresh | None:
        fresh = self._fresh.get(id(tensor))
        return fresh if fresh and any(tensor is member for member in fresh.members) else None

    @staticmethod
    def _window(whole: _Whole, tensor: Tensor) -> Window | None:
        place = (tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()) - whole.offset)
        return (
            None if place == (whole.spec.shape, whole.layout, 0) else Window(whole.layout, *place)
        )


def _is_view(tensor: Tensor, of: Tensor) -> bool:
    alike = (tensor.dtype, tensor.is_conj(), tensor.is_neg()) == (of.dtype, False, False)
    return alike and not of.is_conj() and not of.is_neg() and torch_private.is_alias(tensor, of)
