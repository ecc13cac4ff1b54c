"""The instructions of a step as they are recorded, and the inputs that they turn out to need."""

import functools
import numbers
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from revstep.compiler.frontend import instructions, overrides
from revstep.compiler.frontend.hoisting import UnversionedWrites
from revstep.compiler.frontend.instructions import Frozen, Instruction, Line
from revstep.compiler.frontend.values import Values, tensors_in
from revstep.core.errors import Unsupported
from revstep.core.specs import Spec
from revstep.core.tensors import version
from revstep.eager.observer import CallObserver, TensorVersion
from revstep.kernels.csr.pattern import Pattern

_CONSTANTS = (
    bool,
    str,
    types.NoneType,
    types.EllipsisType,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)


class Script(NamedTuple):
    """What a step did before."""

    instructions: tuple[Instruction, ...]
    layouts: dict[int, tuple[int, ...]]  # of the results that were new tensors
    reads: list[int]  # digests of the values that it read from constant tensors into Python


class OffScript(BaseException):
    """Ends a call whose results mean nothing, past any handler in the step."""


class Ledger:
    """With a `script`, any other instruction than its next raises OffScript."""

    def __init__(self, observer: CallObserver, script: Script | None) -> None:
        self.script, self._observer = script, weakref.proxy(observer)
        self.instructions: list[Instruction] = []
        self.lines: list[Line | None] = []  # by instruction
        self.layouts: dict[int, tuple[int, ...]] = {}
        self.values = Values(functools.partial(Ledger.emit, weakref.proxy(self)))
        self.params: list[Tensor] = []
        self.scalars: list[float] = []
        self.objects: list[object] = []
        self.indices: list[Tensor] = []  # that the objects were made from
        self.hoisted: list[int] = []  # digests of how the parameters and indices were computed
        self.used: list[TensorVersion] = []
        self.reads: list[int] = []
        self.unversioned = UnversionedWrites()
        self.line: Line | None = None
        self._literals: set[int] = set()  # the ids of the constants in that line's function
        self._fixed: dict[int, tuple[object, int]] = {}

    def move_to(self, line: Line) -> None:
        if self.line is None or self.line[1] is not line[1]:
            self._literals = set(map(id, line[1].co_consts))
        self.line = line

    def note_read(self, value: object) -> None:
        """The step could branch on another value than before, and then have side effects."""
        digest, number = self._observer.digest(value), len(self.reads)
        if self.script and self.script.reads[number : number + 1] != [digest]:
            raise OffScript
        self.reads.append(digest)

    def blank(self, *call: Any) -> Tensor:
        """The unwritten result of a call that the script has next."""
        script = cast(Script, self.script)
        number = len(self.instructions)
        if number not in script.layouts or (expected := script.instructions[number])[:3] != call:
            raise OffScript
        return self._next_blank(expected, script.layouts[number])

    def follows(self, func: object, args: tuple[Any, ...]) -> Tensor | None:
        """A quicker `blank` for the commonest call: on whole fields and numbers."""
        script, number = cast(Script, self.script), len(self.instructions)
        if (
            number not in script.layouts
            or (expected := script.instructions[number]).func is not func
        ):
            return None
        if expected.kwargs or len(args) != len(expected.args):
            return None
        for arg, frozen in zip(args, expected.args, strict=False):
            if type(arg) is int:
                same = frozen == (int, arg)
            elif type(arg) is float and type(frozen) is tuple:
                same = frozen == (float, repr(arg))
            elif (found := self.values.whole_number(arg)) is not None:
                same = frozen == found
            else:  # a parameter or a run-time number that has been met before
                same = id(arg) in self._fixed and frozen == self._fixed[id(arg)][1]
            if not same:
                return None
        return self._next_blank(expected, script.layouts[number])

    def _next_blank(self, expected: Instruction, layout: tuple[int, ...]) -> Tensor:
        spec = cast(Spec, expected.spec)
        result = torch.empty_strided(spec.shape, layout, dtype=spec.dtype, device=spec.device)
        self.values.bind_new(result, len(self.instructions), spec, layout)
        self.instructions.append(expected)
        self.lines.append(self.line)
        return result

    def frozen(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], pointwise: bool
    ) -> tuple[tuple[Frozen, ...], tuple[tuple[str, Frozen], ...]]:
        integers = pointwise and "pow" not in name  # a power decides which kernel is needed
        if name in ("norm", "normalize", "linalg_vector_norm"):  # as does a norm's order
            self._literals |= {id(kwargs.get("p")), id(kwargs.get("ord")), *map(id, args[1:2])}
        frozen = tuple([self.freeze(arg, integers) for arg in args])
        return frozen, tuple([(key, self.freeze(value, integers)) for key, value in kwargs.items()])

    def call(self, func: Callable[..., Tensor], spec: Spec, *args: Frozen) -> int:
        """Record a function of instructions.py."""
        return self.emit(Instruction(func, args, spec=spec))

    def give(self, tensor: Tensor, number: int, in_place: bool) -> None:
        if in_place:
            self.values.write(tensor, number)
        else:
            self.values.bind(tensor, number)

    def assign(self, whole: Tensor, index: object, value: object) -> None:
        part = whole[index]  # type: ignore[index]
        self.values.viewed("__getitem__", [whole], [part])
        if not self.values.same(part, value):  # as it is after whole[index] += ...
            spec = Spec.of(part)
            frozen = (self.freeze(value, integers=True), (Spec, spec))
            self.values.write(part, self.call(instructions.converted, spec, *frozen))

    def keep(self, data: object, made_from: object = ()) -> int:
        """The number of run-time data that is no tensor."""
        for tensor in tensors_in((made_from,)):
            self._use(tensor)
            self.indices.append(tensor)
        self.objects.append(data)
        return self.emit(Instruction("object", (len(self.objects) - 1,)))

    def freeze(self, value: Any, integers: bool = False) -> Frozen:
        """Floats not written in the step's text are run-time values, and so may `integers` be."""
        if isinstance(value, Tensor):
            if (number := self.values.read(value)) is not None:
                return number
        elif isinstance(value, _CONSTANTS):
            return type(value), value
        elif isinstance(value, tuple | list | slice):
            if isinstance(value, slice):
                parts = (value.start, value.stop, value.step)
                if any(map(self.values.__contains__, tensors_in(parts))):
                    raise Unsupported(" with a slice that depends on the state")
                return slice, tuple(map(self.freeze, parts))
            return list if isinstance(value, list) else tuple, tuple(map(self.freeze, value))
        elif type(value) is float:
            if id(value) in self._literals:
                return float, repr(value)
        elif isinstance(value, numbers.Complex):
            written = id(value) in self._literals
            if isinstance(value, numbers.Integral) and (written or not integers):
                return int, int(value)
            if not isinstance(value, numbers.Real):
                return complex, complex(value)
        elif not isinstance(value, Pattern):
            raise Unsupported(f" with the argument {value!r:.30}")
        if id(value) not in self._fixed:
            self._fixed[id(value)] = (value, self._input(value))
        return self._fixed[id(value)][1]

    def freeze_copy(self, tensor: Tensor) -> Frozen:
        copy = tensor.clone()
        self._observer.equate(copy, tensor)
        return self.freeze(copy)

    def _input(self, value: Any) -> int:
        if isinstance(value, Pattern):
            return self.keep(value)
        if not isinstance(value, Tensor):
            self.scalars.append(int(value) if isinstance(value, numbers.Integral) else float(value))
            return self.emit(Instruction("scalar", (len(self.scalars) - 1,)))
        if not is_plain(value):
            raise Unsupported(" on a tensor that is not dense")
        if overrides.overrides_calls(type(value)):
            raise Unsupported(f" on a {type(value).__name__}, which has a __torch_function__")
        self._use(value)
        if not self.script:
            self.unversioned.watch_if_shared(value)
        self.params.append(value)
        return self.emit(Instruction("param", (len(self.params) - 1,), spec=Spec.of(value)))

    def _use(self, tensor: Tensor) -> None:
        self.values.settle(tensor)
        self.hoisted.append(self._observer.digest(tensor))
        self.used.append(TensorVersion(weakref.ref(tensor), version(tensor)))

    def emit(self, instruction: Instruction) -> int:
        number = len(self.instructions)
        if self.script and self.script.instructions[number : number + 1] != (instruction,):
            raise OffScript
        self.instructions.append(instruction)
        self.lines.append(self.line)
        return number


def is_plain(tensor: Tensor) -> bool:
    subclass = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (subclass or tensor.is_nested) and tensor.layout == torch.strided
