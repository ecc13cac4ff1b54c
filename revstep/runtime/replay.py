"""Captures one pass of a short loop on a CPU and repeats it on other tensors, like a CUDA graph.

A stepper works out the same tables, buffers and bindings at every call, which for a few steps of a
small grid takes far longer than the kernels. So one pass is watched by a function mode, and boiled
down to what it did: a few allocations, copies and native calls. Tensors that only kernels touch
become offsets into one block, and copies between them `memmove`s.

That is sound if the pass depends only on its inputs' `form`s and on the caller's key. So it is not
captured if it reads a value into Python, or uses a tensor that it was not given and did not make.
"""

import ctypes
import functools
import threading
from array import array
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from revstep.core import host_memory, nested, torch_private
from revstep.core.tensors import ALIGNMENT

# Tensors, with None for a missing one.
Values: TypeAlias = Sequence[Any]
Pass: TypeAlias = Callable[[Values], Values]

# An operation works on the values and on their addresses, both by number.
_Operation: TypeAlias = Callable[[list[Any], list[int]], object]

# Past these, a pass is slow or large enough for its Python not to matter.
_MOST_CALLS = 1024
_MOST_CONSTANT_BYTES = 4 * 2**20

# So much of a pass's scratch is kept from one replay to the next.
_MOST_KEPT_BYTES = 2**17

# A larger copy is quicker on PyTorch's threads.
_MOST_MOVED_BYTES = 2**18

# Their answers follow from the inputs' forms.
_QUERY_NAMES = """shape dtype device ndim nbytes itemsize layout is_cpu is_cuda is_meta size dim
    numel __len__ stride element_size data_ptr is_contiguous is_complex is_floating_point is_conj
    is_neg _is_zerotensor _set_grad_enabled"""
_QUERIES = frozenset(_QUERY_NAMES.split())
_EMPTY = frozenset({"empty", "empty_like", "new_empty"})
_ZEROS = frozenset({"zeros", "zeros_like", "new_zeros"})
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_AUGMENTED_ASSIGNMENTS = frozenset(f"__i{name}__" for name in _OPERATORS.split())


class NativeCall(NamedTuple):
    """A call of C whose structures are packed, and can be pointed at other memory.

    Attributes:
        run: Makes it. It is given what must outlive the call.
        pointers: For each tensor that it uses, the array and the index of a word that points there.
    """

    run: Callable[[object], None]
    pointers: list[tuple["array[int]", int, Tensor]]


def form(value: Tensor | None) -> Hashable:
    """All that a pass can learn about one of its inputs, short of reading it."""
    if value is None:
        return None
    try:
        address = value.data_ptr()
    except RuntimeError:  # it is sparse, or has outlived a transform
        return object()
    return (
        type(value),
        value.shape,
        value.stride(),
        value.dtype,
        value.is_cpu or value.device,
        value.requires_grad,
        value.is_neg(),
        value.is_conj(),
        address % ALIGNMENT if address else None,
    )


class Replay:
    """A captured pass. It holds no tensor, apart from constant tables and a little scratch."""

    def __init__(
        self, operations: list[_Operation], made: list[Any], addressed: list[int], results: Values
    ) -> None:
        self._operations = operations
        self._made = made  # the values after the inputs: those that it keeps, and None for the rest
        self._addresses = [0 if value is None else value.data_ptr() for value in made]
        self._addressed = addressed  # the inputs whose addresses are needed
        self._results = results
        self._lock = threading.Lock()  # of its scratch, and of its native calls' structures

    def __call__(self, inputs: Values, numbers: Sequence[float]) -> list[Any] | None:
        """The results for inputs of the same forms, or None if another thread is using it."""
        if not self._lock.acquire(blocking=False):
            return None
        values: list[Any] = [*inputs, numbers, *self._made]
        addresses = [0] * (len(inputs) + 1) + self._addresses
        for number in self._addressed:
            addresses[number] = values[number].data_ptr()
        for operation in self._operations:
            operation(values, addresses)
        self._lock.release()  # not after Ctrl-C: a second one can leave a native call running
        return [None if number is None else values[number] for number in self._results]


def capture(
    function: Pass, inputs: Values, numbers: Sequence[float]
) -> tuple[Values, Replay | None]:
    """`function(inputs)`, and its replay if it can have one. Gradients must be off.

    Where it hands PyTorch the list `numbers`, a replay hands it another.
    """
    # Each input is a tensor of its own, even if the caller has one of them twice.
    inputs = [value.detach() if isinstance(value, Tensor) else value for value in inputs]
    with Capture([*inputs, numbers]) as watcher:
        results = function(inputs)
    return results, watcher.replay(results)


def open_capture() -> "Capture | None":
    """The capture that the caller is inside, if any."""
    if not torch_private.function_mode_count():
        return None
    mode = torch_private.function_modes()[-1]
    return mode if isinstance(mode, Capture) else None


def constant(make: Callable[[], Tensor]) -> Tensor:
    """`make()`, for a tensor that is never written, and is alike in all passes of one key."""
    watcher = open_capture()
    if watcher is None:
        return make()
    with torch_private.disable_torch_function():
        return watcher.add_constant(make())


@dataclass(frozen=True)
class _Number:
    """Stands for a value among a call's arguments."""

    value: int


class _Place(NamedTuple):
    """An address, as so many bytes past that of the value `root`, which owns the memory."""

    root: int
    offset: int

    def moved(self, block: int, offsets: dict[int, int]) -> "_Place":
        """The same, once some owners have been given these offsets into the value `block`."""
        return _Place(block, offsets[self.root] + self.offset) if self.root in offsets else self


@dataclass
class _Call:
    """A call of PyTorch's, which gives the values `results`. One that `writes` is always made."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: list[int]
    results: list[int]
    writes: bool = False
    allocated_bytes: int | None = None  # if it only allocates

    def fits(self, room: int) -> bool:
        """Whether it only allocates, and no more than so many bytes."""
        return self.allocated_bytes is not None and self.allocated_bytes <= room


@dataclass
class _Access:
    """Work on bare addresses. `bind` makes its operation, given where `places` come to be."""

    places: list[_Place]
    bind: Callable[[list[_Place]], _Operation]


class Capture(TorchFunctionMode):
    """Lists what a pass does to the tensors that it is given or makes."""

    def __init__(self, inputs: Values) -> None:
        super().__init__()
        self._input_count = len(inputs)
        self._values: list[Any] = []  # held, so that neither ids nor addresses are reused
        self._numbers: dict[int, int] = {}  # by id
        self._roots: list[int] = []  # for each value, the one whose memory it is in
        self._constants: set[int] = set()
        self._steps: list[_Call | _Access] = []
        self._has_failed = False
        for value in inputs:
            self._add(value)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Container[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Make a call, and note it."""
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = _name_of(func)
        if name not in _QUERIES and not self._has_failed:
            self._note(func, name, args, kwargs, result)
        return result

    def add_constant(self, tensor: Tensor) -> Tensor:
        """Note a tensor that the replay is to keep."""
        if id(tensor) not in self._numbers:
            self._constants.add(self._add(tensor))
        return tensor

    def add_native(self, call: NativeCall | None) -> None:
        """Note a native call that has been made. None stands for one that cannot be repeated."""
        if call is None or not all(id(tensor) in self._numbers for *_, tensor in call.pointers):
            self._has_failed = True
            return
        with torch_private.disable_torch_function():
            places = [self._place(tensor, words[index]) for words, index, tensor in call.pointers]
        slots = [(words, index) for words, index, _ in call.pointers]
        self._steps.append(_Access(places, functools.partial(_native, call.run, slots)))

    def replay(self, results: Values) -> Replay | None:
        """That of the pass which gave `results`."""
        known = all(result is None or id(result) in self._numbers for result in results)
        constant_bytes = sum(self._values[number].nbytes for number in self._constants)
        too_large = len(self._steps) > _MOST_CALLS or constant_bytes > _MOST_CONSTANT_BYTES
        if self._has_failed or not known or too_large:
            return None
        numbers = [None if result is None else self._numbers[id(result)] for result in results]
        steps, as_tensors, addressed = _needed(self._steps, numbers)

        block = len(self._values)
        offsets, size = _pack(steps, as_tensors)
        allocate = functools.partial(torch.empty, size, dtype=torch.uint8, device="cpu")
        steps = [
            _Call(allocate, (), {}, [], [block], allocated_bytes=size),
            *(
                step
                for step in steps
                if isinstance(step, _Access) or not offsets.keys() & step.results
            ),
        ]
        returned = {self._roots[number] for number in numbers if number is not None}
        kept = {number: self._values[number] for number in self._constants}
        room = _MOST_KEPT_BYTES
        operations: list[_Operation] = []
        for step in steps:
            if isinstance(step, _Access):
                operations.append(step.bind([place.moved(block, offsets) for place in step.places]))
            elif step.fits(room) and step.results[0] not in returned:
                room -= step.allocated_bytes or 0
                with torch.inference_mode(False):
                    kept[step.results[0]] = step.func()
            else:
                operations.append(_calling(step, addressed | {block}))
        made = [kept.get(number) for number in range(self._input_count, block + 1)]
        given = [number for number in addressed if number < self._input_count]
        return Replay(operations, made, given, numbers)

    def _note(
        self,
        func: Callable[..., Any],
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
    ) -> None:
        tensors = nested.tensors_in((*args, *kwargs.values()))
        results = nested.tensors_in(result)
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        writes |= name in _AUGMENTED_ASSIGNMENTS or "out" in kwargs
        if not (results or writes) or not all(id(tensor) in self._numbers for tensor in tensors):
            self._has_failed = True
        elif name in _EMPTY | _ZEROS and result.is_cpu and result.is_contiguous():
            self._note_allocation(result, zeroed=name in _ZEROS)
        elif writes:
            if not self._note_plain_write(name, args, kwargs):
                self._note_call(func, args, kwargs, [], writes=True)
        elif id(result) not in self._numbers:  # as it is after a `to` that has nothing to do
            source = tensors[0] if tensors else None
            numbers = [self._add(tensor, source) for tensor in results]
            if len(numbers) > 1 or not self._note_view(numbers[0]):
                self._note_call(func, args, kwargs, numbers)

    def _note_view(self, number: int) -> bool:
        """Note a view of new memory as one call on its owner, in the place of a chain of them."""
        root = self._roots[number]
        view, owner = self._values[number], self._values[root]
        if root == number or root < self._input_count or view.dtype != owner.dtype:
            return False
        if view.is_neg() or view.is_conj() or not _is_plain(owner):
            return False
        window = (tuple(view.shape), view.stride(), view.storage_offset())
        self._steps.append(_Call(Tensor.as_strided, (_Number(root), *window), {}, [root], [number]))
        return True

    def _note_call(
        self,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        results: list[int],
        *,
        writes: bool = False,
    ) -> None:
        operands = []

        def numbered(value: Any) -> Any:
            if value is not None and id(value) in self._numbers:
                operands.append(self._numbers[id(value)])
                return _Number(operands[-1])
            if type(value) in (tuple, list):
                return type(value)(map(numbered, value))
            return value

        keywords = {key: numbered(value) for key, value in kwargs.items()}
        self._steps.append(_Call(func, numbered(args), keywords, operands, results, writes))

    def _note_allocation(self, tensor: Tensor, *, zeroed: bool) -> None:
        allocate = functools.partial(torch.empty, tensor.shape, dtype=tensor.dtype, device="cpu")
        call = _Call(allocate, (), {}, [], [self._add(tensor)], allocated_bytes=tensor.nbytes)
        self._steps.append(call)
        if zeroed and not self._note_plain_write("zero_", (tensor,), {}):
            self._note_call(Tensor.zero_, (tensor,), {}, [], writes=True)

    def _note_plain_write(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Note a call as a `memset` or a `memmove`, if it is one."""
        owner = target = args[0]
        if name == "__setitem__" and type(args[1]) is int:
            name, target, args = "copy_", owner[args[1]], (owner, args[2])
        if kwargs or not _is_plain(target) or target.nbytes > _MOST_MOVED_BYTES:
            return False
        place = self._place(owner, target.data_ptr())
        if name == "zero_":
            self._steps.append(_Access([place], functools.partial(_zeroing, target.nbytes)))
            return True
        source = args[-1]
        if name != "copy_" or not _is_plain(source):
            return False
        if (source.shape, source.dtype) != (target.shape, target.dtype):
            return False
        places = [place, self._place(source, source.data_ptr())]
        self._steps.append(_Access(places, functools.partial(_moving, target.nbytes)))
        return True

    def _add(self, value: Any, source: Tensor | None = None) -> int:
        """Number a new value, which may be a view of `source`."""
        number = root = len(self._values)
        if source is not None and torch_private.is_alias(value, source):
            root = self._roots[self._numbers[id(source)]]
        self._values.append(value)
        self._roots.append(root)
        self._numbers[id(value)] = number
        return number

    def _place(self, tensor: Tensor, address: int) -> _Place:
        """An address that was worked out from `tensor`'s."""
        root = self._roots[self._numbers[id(tensor)]]
        return _Place(root, address - self._values[root].data_ptr())


def _name_of(func: Any) -> str:
    name: str = func.__name__
    return func.__self__.__name__ if name == "__get__" else name


def _is_plain(value: object) -> bool:
    """Whether its bytes are its values, in order."""
    if not isinstance(value, Tensor) or not value.is_cpu or not value.is_contiguous():
        return False
    return bool(value.data_ptr()) and not value.is_neg() and not value.is_conj()


def _needed(
    steps: list[_Call | _Access], results: Sequence[int | None]
) -> tuple[list[_Call | _Access], set[int], set[int]]:
    """The steps that matter, and the values that they need: as tensors, and as addresses."""
    as_tensors = {number for number in results if number is not None}
    addressed: set[int] = set()
    kept: list[_Call | _Access] = []
    for step in reversed(steps):
        if isinstance(step, _Access):
            addressed.update(place.root for place in step.places)
        elif step.writes or any(n in as_tensors or n in addressed for n in step.results):
            as_tensors.update(step.operands)
        else:
            continue
        kept.append(step)
    return kept[::-1], as_tensors, addressed


def _pack(steps: list[_Call | _Access], as_tensors: set[int]) -> tuple[dict[int, int], int]:
    """An offset into one block for each allocation that need not be a tensor, and its size."""
    offsets, size = {}, 0
    for step in steps:
        if isinstance(step, _Access) or step.allocated_bytes is None:
            continue
        if step.results[0] not in as_tensors:
            offsets[step.results[0]] = size
            size += step.allocated_bytes + -step.allocated_bytes % host_memory.ALIGNMENT
    return offsets, size


def _calling(call: _Call, addressed: Container[int]) -> _Operation:
    func, results = call.func, call.results
    located = [number for number in results if number in addressed]

    def filled(value: Any, values: list[Any]) -> Any:
        if type(value) is _Number:
            return values[value.value]
        if type(value) in (tuple, list):
            return type(value)([filled(item, values) for item in value])
        return value

    # Most calls have no operand, or one that comes first.
    first = call.operands[0] if call.operands else None
    is_simple = first is None or (len(call.operands) == 1 and call.args[:1] == (_Number(first),))
    args, kwargs = call.args[len(call.operands) :] if is_simple else call.args, call.kwargs

    def operation(values: list[Any], addresses: list[int]) -> None:
        if not is_simple:
            keywords = {key: filled(value, values) for key, value in kwargs.items()}
            result = func(*filled(args, values), **keywords)
        elif first is None:
            result = func(*args, **kwargs)
        else:
            result = func(values[first], *args, **kwargs)
        if isinstance(result, Tensor) and results:
            values[results[0]] = result
        elif results:
            for number, tensor in zip(results, nested.tensors_in(result), strict=True):
                values[number] = tensor
        for number in located:
            addresses[number] = values[number].data_ptr()

    return operation


def _zeroing(size: int, places: list[_Place]) -> _Operation:
    ((root, offset),) = places
    return lambda values, addresses: ctypes.memset(addresses[root] + offset, 0, size)


def _moving(size: int, places: list[_Place]) -> _Operation:
    (target, target_offset), (source, source_offset) = places
    return lambda values, addresses: ctypes.memmove(
        addresses[target] + target_offset, addresses[source] + source_offset, size
    )


def _native(
    run: Callable[[object], None], slots: list[tuple["array[int]", int]], places: list[_Place]
) -> _Operation:
    patches = [(*slot, *place) for slot, place in zip(slots, places, strict=True)]

    def operation(values: list[Any], addresses: list[int]) -> None:
        for words, index, root, offset in patches:
            words[index] = addresses[root] + offset
        run(values)

    return operation
