"""Which instruction each tensor of a traced step stands for, through views and writes in place.

This is functionalization. Tensors that share memory have one base. A view is read afresh from its
base whenever that has changed, and a write to a view replaces the whole base. Any view is known by
its strides, so the call that made it does not matter.

A tensor *varies* if it depends on the state or on x. Any other is a constant. A constant that the
step has just made, such as `torch.zeros(n)`, is *fresh*: nothing else can see its memory, so the
step may write into it, and from then on it varies.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from revstep.compiler.frontend import primitives
from revstep.compiler.frontend.instruction_list import InstructionList
from revstep.compiler.frontend.instructions import Constant, Instruction
from revstep.compiler.frontend.primitives import Window
from revstep.compiler.frontend.sites import CallSite
from revstep.core import functorch, torch_private
from revstep.core.errors import Unsupported
from revstep.core.nested import tensors_in
from revstep.core.specs import Spec
from revstep.core.tensors import is_differentiable, version

# Their results may be taken to be zeros, and then need not be parameters.
_ZEROS = frozenset({"zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty"})

# Their results may use memory that none of their tensor operands has.
_BORROWING = frozenset(
    {"as_tensor", "asarray", "frombuffer", "from_dlpack", "grad", "_base", "call_script"}
)

_DETACHING = frozenset({"detach", "data"})

# The number of a base whose memory has been written through another.
_STALE = -2

# The number of cells that a varying mask has selected. No instruction has their shape.
_SELECTED = -3


@dataclass(slots=True, eq=False)
class _Base:
    """The memory of a varying tensor and its views."""

    number: int  # the instruction that gives its present contents
    spec: Spec
    strides: tuple[int, ...]
    born: int  # how many instructions there were when it was made
    offset: int = 0
    writable: bool = True  # by the step: every tensor that shares this memory is known
    aliased_by: CallSite | None = None  # a call that views or copies it, depending on the layout
    reinterpreted: bool = False  # other bases read its memory, as `z.real` and `z.conj()` do
    version: int | None = None  # after the last recorded call, if that has been noted


@dataclass(slots=True)
class _Varying:
    """A varying tensor: all of its base, or the part in `window`."""

    tensor: weakref.ref[Tensor]
    base: _Base
    window: Window | None = None
    detached: object = None  # if it was detached from its base, a token of the call that did so
    site: CallSite | None = None  # where the view was made
    read_from: int = -1  # the base's number when this was last read
    read_as: int = -1  # the instruction that it then stood for


@dataclass
class _Fresh:
    """A fresh constant."""

    members: list[Tensor]  # itself, then its views; emptied once its memory may be shared
    zero_at: int | None  # the version at which it is all zeros
    born: int  # as for a base
    undetached: list[Tensor] = field(default_factory=list)  # the members before a `detach`


class AliasTracker:
    """Knows the tensors that vary. `tensor in tracker` says whether one does.

    Attributes:
        layout_dependence: A call that gives a view for some layouts and a copy for others, if a
            write in place has followed that could tell which.
        sealed: Nothing that was made before this instruction may be written. It opens the body of
            an inner loop, whose one call stands for many.
    """

    def __init__(self, code: InstructionList) -> None:
        self._code = code
        self._varying: dict[int, _Varying] = {}  # by id
        self._fresh: dict[int, _Fresh] = {}  # by the id of each member
        self.layout_dependence: CallSite | None = None
        self.sealed = -1

    def __contains__(self, tensor: Tensor) -> bool:
        """Whether `tensor` varies."""
        found = self._varying.get(id(tensor))
        return found is not None and found.tensor() is tensor

    def bind(self, tensor: Tensor, number: int, *, writable: bool = True) -> None:
        """Make `tensor` a base of its own, that stands for the instruction `number`."""
        offset = int(tensor.storage_offset())
        born = len(self._code.instructions)
        base = _Base(number, Spec.of(tensor), tensor.stride(), born, offset, writable)
        self._varying[id(tensor)] = _Varying(weakref.ref(tensor), base)

    def bind_new(self, tensor: Tensor, number: int, spec: Spec, strides: tuple[int, ...]) -> None:
        """A quicker `bind`, for a tensor that has just been allocated with these strides."""
        base = _Base(number, spec, strides, number)
        self._varying[id(tensor)] = _Varying(weakref.ref(tensor), base)

    def bind_selection(self, tensor: Tensor) -> None:
        """Note that `tensor` varies even in its length, so that `read` must refuse it."""
        self.bind(tensor, _SELECTED)

    def base_number(self, value: object) -> int | None:
        """A quicker `read`, which gives None for anything but all of a varying base."""
        found = self._varying.get(id(value))
        if found is None or found.tensor() is not value or found.window or found.detached:
            return None
        return found.base.number

    def read(self, tensor: Tensor) -> int | None:
        """The instruction that gives the present values of `tensor`. None for a parameter."""
        found = self._varying.get(id(tensor))
        if found is None or found.tensor() is not tensor:
            return self._read_zeros(tensor)
        if found.read_from != found.base.number:
            number = found.base.number
            if number == _STALE:
                raise Unsupported(
                    "it reads a part or the conjugate of a complex tensor that it has since "
                    "written in place",
                    "take that view again after the write, or write into a clone()",
                )
            if number == _SELECTED:
                raise Unsupported(
                    "it returns or passes on cells that a varying mask selects",
                    "keep shapes fixed, and select with torch.where(mask, a, b)",
                )
            if found.window is not None:
                args = (number, Constant(Window, found.window))
                view = Instruction(primitives.view, args, spec=Spec.of(tensor))
                number = self._code.append(view, found.site)
            if found.detached:
                detach = Instruction(Tensor.detach, (number,), spec=Spec.of(tensor))
                number = self._code.append(detach, found.site)
            found.read_from = found.base.number
            found.read_as = number
        return found.read_as

    def write(self, tensor: Tensor, number: int) -> None:
        """Note that the varying `tensor` has been overwritten by the instruction `number`."""
        found = self._varying[id(tensor)]
        base = found.base
        if found.window is not None:
            args = (base.number, number, Constant(Window, found.window))
            number = self._code.append(Instruction(primitives.assign, args, spec=base.spec))
        base.number = number
        if base.reinterpreted:
            self._mark_stale(tensor, base)
        self.layout_dependence = self.layout_dependence or base.aliased_by

    def has_moved(self, tensor: Tensor) -> bool:
        """Whether a call in place has changed the shape or strides of the varying `tensor`."""
        found = self._varying[id(tensor)]
        return _window(found.base, tensor) != found.window

    def note_versions(self, tensors: Iterable[Tensor]) -> None:
        """Note that the trace has all the writes so far to those of `tensors` that vary."""
        for tensor in tensors:
            if tensor in self and not (found := self._varying[id(tensor)]).detached:
                found.base.version = version(tensor)

    def has_unseen_write(self, tensor: Tensor) -> bool:
        """Whether `tensor` has been written since then, as by a scripted module, unseen."""
        if tensor not in self or (found := self._varying[id(tensor)]).detached:
            return False
        return found.base.version not in (None, version(tensor))

    def is_same_view(self, tensor: Tensor, other: object) -> bool:
        """Whether `other` is the same part of the same base as the varying `tensor`."""
        if not isinstance(other, Tensor) or other not in self:
            return False
        a = self._varying[id(tensor)]
        b = self._varying[id(other)]
        return a.base is b.base and a.window == b.window and a.detached == b.detached

    def is_detached(self, tensor: Tensor) -> bool:
        """Whether `tensor` varies, and has been detached from its base."""
        return tensor in self and self._varying[id(tensor)].detached is not None

    def detach(self, tensor: Tensor, *, with_aliases: bool) -> None:
        """Note that the varying `tensor` has no history, and perhaps nor has any of its base's."""
        found = self._varying[id(tensor)]
        token = object()
        for other in self._alive_on(found.base) if with_aliases else [found]:
            other.detached = token
            other.site = self._code.site
            other.read_from = -1

    def is_fresh(self, tensor: Tensor) -> bool:
        """Whether the step made `tensor` from constants, and nothing else can share its memory."""
        return self._fresh_of(tensor) is not None

    def prepare_write(self, target: object, as_parameter: Callable[[Tensor], int]) -> bool:
        """Whether the step may change `target`.

        A fresh constant starts to vary here. Unless it is all zeros, `as_parameter` is asked for
        an instruction that keeps its present values.
        """
        if not isinstance(target, Tensor):
            return False
        if target not in self:
            fresh = self._fresh_of(target)
            if fresh is None or fresh.born <= self.sealed:
                return False
            base, *views = fresh.members
            number = self.read(base)
            self.bind(base, as_parameter(base) if number is None else number)
            self.note_views("view", [base], views)
            self.note_views("detach", [base], fresh.undetached)
            if target not in self:
                return False
        found = self._varying[id(target)]
        if found.base.born <= self.sealed:
            return False
        if found.base.writable and found.detached:
            self._detach_base(found)
        return found.base.writable and not found.detached

    def are_writable_apart(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the step could write each of these, and change no cell twice and no other."""
        if not all(tensor in self and 0 not in tensor.stride() for tensor in tensors):
            return False
        bases = {self._varying[id(tensor)].base for tensor in tensors}
        return len(bases) == len(tensors) and all(
            b.writable and b.born > self.sealed for b in bases
        )

    def note_views(self, name: str, operands: list[Tensor], results: list[Tensor]) -> bool:
        """If a call's results are plain views of its first operand, note that and return True."""
        first, *others = operands
        if any(other in self and not is_differentiable(other) for other in others):
            return False  # an index that varies picks another view at each step
        if not all(_is_plain_view(result, first) for result in results):
            return False
        if first not in self:
            self.pin(first)
            return True
        found = self._varying[id(first)]
        if 0 in found.base.strides and first.numel():
            return False  # its cells overlap, so strides do not tell them apart
        detached = object() if name in _DETACHING else found.detached
        for result in results:
            window = _window(found.base, result)
            self._varying[id(result)] = _Varying(
                weakref.ref(result), found.base, window, detached, self._code.site
            )
        return True

    def note_sharing(self, operands: list[Tensor], results: list[Tensor]) -> bool:
        """Whether results that are no plain views share memory. Then none of it may be written.

        The exception is a complex operand. Its results just cannot be read after such a write.
        """
        shared = False
        for i, result in enumerate(results):
            for other in operands + results[:i]:
                if torch_private.is_alias(result, other):
                    shared = True
                    self.pin(other)
                    if other in self and other.is_complex():
                        self._varying[id(other)].base.reinterpreted = True
                    elif other in self:
                        self._varying[id(other)].base.writable = False
        return shared

    def note_aliasing_by_layout(self, *tensors: Tensor) -> None:
        """Note that the current call makes these share memory in some layouts, and not in all."""
        for tensor in tensors:
            if tensor in self:
                self._varying[id(tensor)].base.aliased_by = self._code.site

    def note_hoisted(self, name: str, operands: list[Tensor], result: object) -> None:
        """Note a call on constants, in case the step goes on to write into its result."""
        made = tensors_in(result)
        if not made:
            for operand in operands:
                self.pin(operand)  # it may have gone to NumPy
        for tensor in made:
            shared = [operand for operand in operands if torch_private.is_alias(tensor, operand)]
            if shared:
                self._note_constant_alias(name, tensor, shared)
            elif name not in _BORROWING and len(made) == 1:
                zeros = name in _ZEROS and not tensor.requires_grad
                zero_at = version(tensor) if zeros else None
                self._fresh[id(tensor)] = _Fresh([tensor], zero_at, len(self._code.instructions))

    def pin(self, tensor: Tensor) -> None:
        """`tensor` is in use as a constant, and must stay one: it is no longer fresh."""
        if (fresh := self._fresh_of(tensor)) is not None:
            fresh.members.clear()
            fresh.undetached.clear()

    def _detach_base(self, found: _Varying) -> None:
        """Make a detached tensor writable, if no other with a history of its own is left."""
        base = found.base
        alive = self._alive_on(base)
        if all(other.detached is found.detached for other in alive):
            detach = Instruction(Tensor.detach, (base.number,), spec=base.spec)
            base.number = self._code.append(detach, found.site)
            for other in alive:
                other.detached = None

    def _mark_stale(self, written: Tensor, base: _Base) -> None:
        """Mark each other base that shares the memory of a tensor that has been written."""
        for found in self._varying.values():
            tensor = None if found.base is base else found.tensor()
            if tensor is not None and torch_private.is_alias(tensor, written):
                found.base.number = _STALE
                found.base.version = None
        base.reinterpreted = False

    def _alive_on(self, base: _Base) -> list[_Varying]:
        return [v for v in self._varying.values() if v.base is base and v.tensor() is not None]

    def _note_constant_alias(self, name: str, tensor: Tensor, shared: list[Tensor]) -> None:
        """A plain view of a fresh constant is fresh too. Any other sharing ends the freshness.

        If the constant has no history, a `detach` of it takes its place as the one to be written.
        """
        source = shared[0]
        fresh = self._fresh_of(source)
        if fresh is not None and _is_among(source, fresh.members):
            if name == "detach" and source is fresh.members[0] and not _has_history(source):
                self._fresh[id(tensor)] = fresh
                fresh.undetached += fresh.members
                fresh.members = [tensor]
                return
            if name not in _DETACHING and _is_plain_view(tensor, source):
                if tensor is not source:
                    self._fresh[id(tensor)] = fresh
                    fresh.members.append(tensor)
                return
        for other in shared:
            self.pin(other)

    def _read_zeros(self, tensor: Tensor) -> int | None:
        fresh = self._fresh_of(tensor)
        if fresh is None or fresh.zero_at != version(tensor):
            return None
        spec = Spec.of(tensor)
        args = (Constant(Spec, spec), Constant(int, 0))
        return self._code.append(Instruction(primitives.full, args, spec=spec))

    def _fresh_of(self, tensor: Tensor) -> _Fresh | None:
        fresh = self._fresh.get(id(tensor))
        if fresh is not None and _is_among(tensor, fresh.members + fresh.undetached):
            return fresh
        return None


def _is_among(tensor: Tensor, others: list[Tensor]) -> bool:
    return any(tensor is other for other in others)


def _has_history(tensor: Tensor) -> bool:
    return tensor.requires_grad or functorch.has_tangent(tensor)


def _window(base: _Base, tensor: Tensor) -> Window | None:
    """Where `tensor` lies in `base`. None if it is all of it, in the same order."""
    shape = tuple(tensor.shape)
    strides = tensor.stride()
    offset = int(tensor.storage_offset()) - base.offset
    if offset == 0 and shape == base.spec.shape and strides == base.strides:
        return None
    return Window(base.strides, shape, strides, offset)


def _is_plain_view(tensor: Tensor, of: Tensor) -> bool:
    """Whether `tensor` shares the memory of `of`, and reads the same numbers from it."""
    if tensor.dtype != of.dtype:
        return False
    if tensor.is_conj() != of.is_conj() or tensor.is_neg() != of.is_neg():
        return False
    return torch_private.is_alias(tensor, of)
