"""Records one real call of a step as a Trace.

A call that involves neither the state nor x is the same at every step. It is not recorded: PyTorch
runs it once, whatever it is, and its result becomes a parameter with its own autograd history.
"""

import functools
import numbers
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from revstep._stepper import Leaves
from revstep.compiler import indexing, instructions, torch_calls
from revstep.compiler.instructions import Frozen, Instruction, Line, NotFusedError, Trace, describe
from revstep.compiler.values import Values, tensors_in
from revstep.general.spy import Sighting, Spy, version
from revstep.kernels.csr.pattern import Pattern
from revstep.tape.store import Spec

_OURS = (str(Path(torch.__file__).parent), str(Path(__file__).parent.parent) + "/")
_CONSTANTS = (bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)
_CONSTANTS += (torch.layout,)  # type: ignore[assignment]

# Their results' shapes depend on values, or they reach into autograd or a tensor's memory.
_UNTRACEABLE = frozenset(
    {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount", "one_hot"}
    | {"repeat_interleave", "grad", "backward", "requires_grad_", "detach_", "set_", "resize_"}
    | {"resize_as_", "as_strided", "__deepcopy__"}
)
_NEVER_VIEWS = frozenset({"roll", "pad", "cat", "stack", "conv1d", "conv2d", "conv3d", "csr"})
_VIEWS = frozenset({"view", "reshape", "unsqueeze", "__getitem__", "expand", "unbind"})


class Script(NamedTuple):
    """What a step did before."""

    instructions: tuple[Instruction, ...]
    layouts: dict[int, tuple[int, ...]]  # of the results that were new tensors


class OffScript(BaseException):
    """Ends a call whose results mean nothing, past any handler in the step."""


class Recorder(Spy):
    """After the first call that it cannot record it only spies, and the step runs to its end.

    With a `script` it rehearses: as long as the step follows that, results are left unwritten.
    """

    def __init__(
        self, state: Leaves, x: Leaves, like: Tensor, strong_zero: bool, script: Script | None
    ) -> None:
        super().__init__(state + x)
        self.layouts: dict[int, tuple[int, ...]] = {}
        self._script = script
        self.failure: str | None = None
        self.params: list[Tensor] = []
        self.scalars: list[float] = []
        self.objects: list[object] = []
        self.hoisted: list[int] = []  # digests of how the parameters and indices were computed
        self.lines: list[Line | None] = []  # by instruction
        self._like, self._leaves, self.strong_zero = like, len(state), strong_zero
        self._autograd = _autograd_modes()
        self._unversioned = torch.is_inference_mode_enabled()
        self._names = torch_calls.names()
        self._instructions: list[Instruction] = []
        self._values = Values(self._emit)
        self._fixed: dict[int, tuple[object, int]] = {}
        self._used: list[Sighting] = []
        self._line: Line | None = None
        self._literals: set[int] = set()  # the ids of the constants in that line's function
        for kind, leaves in (("state", state), ("x", x)):
            for i, leaf in enumerate(leaves):
                number = self._emit(Instruction(kind, (i,), spec=Spec.of(leaf)))
                self._values.bind(leaf, number, own=False)

    def finish(self, results: Leaves) -> Trace:
        if self.failure is not None:
            raise NotFusedError(self.failure)
        numbers = tuple(map(self.freeze, results))
        if self.effect or any(seen.changed() is not None for seen in self._used + self.sightings):
            raise NotFusedError("it changes a tensor in place that is not its own")
        like = self._like
        return Trace(tuple(self._instructions), numbers, self._leaves, like.dtype, like.device)

    def parameters(self) -> list[Tensor]:
        return self.params

    def digest(self, value: object) -> int:
        return 0 if isinstance(value, Tensor) and value in self._values else super().digest(value)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in torch_calls.METADATA:
            return func(*args, **kwargs)
        if self.failure is not None:
            if self._script:
                raise OffScript
            return super().__torch_function__(func, types, args, kwargs)
        name = getattr(func, "__name__", "a call")
        name = func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]
        tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        tensors = tensors[1:] if name == "new_tensor" else tensors  # which takes only its dtype
        in_place = _in_place(name) or "out" in kwargs or bool(kwargs.get("inplace"))
        watched = self.strong_zero and name not in _VIEWS and any(t.requires_grad for t in tensors)
        if not watched and not any(map(self._values.__contains__, tensors)):
            if self._unversioned and in_place:
                self.failure = "it works in place under inference_mode, which hides what changes"
            result = super().__torch_function__(func, types, args, kwargs)
            return self._values.hoisted(name, tensors, result)

        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith(_OURS):
            frame = frame.f_back
        if self._line is None or self._line[1] is not frame.f_code:
            self._literals = set(map(id, frame.f_code.co_consts))
        line = self._line = (name, frame.f_code, frame.f_lineno)
        kind = self._names.get(func)
        pointwise = kind in torch_calls.BUILDERS and kind != "detach"
        try:
            self._admit(name, args, kwargs, in_place)
            if self._script and not in_place and (pointwise or kind in _NEVER_VIEWS):
                return self._rehearse(
                    self._script, func, *self._frozen(name, args, kwargs, pointwise)
                )
        except NotFusedError as error:
            self.failure = f"{describe(line, str(error))}, cannot be fused"
            return self.__torch_function__(func, types, args, kwargs)
        before = [] if pointwise else [Sighting(weakref.ref(t), version(t)) for t in tensors]
        if pointwise:
            result = func(*args, **kwargs)
        else:
            result = super().__torch_function__(func, types, args, kwargs)
        try:
            if not in_place and any(seen.changed() is not None for seen in before):
                raise NotFusedError(" in place")
            if pointwise or not indexing.record(self, name, args, kwargs, result):
                self._record(func, name, args, kwargs, result, pointwise, in_place)
        except NotFusedError as error:
            self.failure = f"{describe(line, str(error))}, cannot be fused"
        return result

    def _rehearse(self, script: Script, *call: Any) -> Tensor:
        number = len(self._instructions)
        if number not in script.layouts or (expected := script.instructions[number])[:3] != call:
            raise OffScript
        self._instructions.append(expected)
        self.lines.append(self._line)
        spec, layout = cast(Spec, expected.spec), script.layouts[number]
        result = torch.empty_strided(spec.shape, layout, dtype=spec.dtype, device=spec.device)
        self._values.bind(result, number, spec)
        return result

    def _frozen(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], pointwise: bool
    ) -> tuple[tuple[Frozen, ...], tuple[tuple[str, Frozen], ...]]:
        integers = pointwise and "pow" not in name  # a power decides which kernel is needed
        frozen = tuple([self.freeze(arg, integers) for arg in args])
        return frozen, tuple([(key, self.freeze(value, integers)) for key, value in kwargs.items()])

    def _admit(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], in_place: bool
    ) -> None:
        lone_where = name == "where" and len(args) + len(kwargs) == 1
        if name in _UNTRACEABLE or lone_where or "out" in kwargs or name.startswith("_foreach"):
            raise NotFusedError
        if self._autograd != _autograd_modes():
            raise NotFusedError(" under no_grad or in a custom Function")
        if in_place and not (args and self._values.claim(args[0], self._freeze_copy)):
            self.effect = self.effect or ("a tensor" if self._unversioned else None)
            raise NotFusedError(" in place on an input, or on a tensor that outlives the step")

    def _record(
        self,
        func: Callable[..., Any],
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        pointwise: bool,
        in_place: bool,
    ) -> None:
        result = args[0] if in_place else result
        several = isinstance(result, tuple | list)
        made = list(result) if several else [result]
        if not all(isinstance(t, Tensor) and _plain(t) for t in made):
            raise NotFusedError
        tensors = tensors_in((*args, *kwargs.values()))
        if not (pointwise or in_place) and self._values.viewed(name, tensors, made):
            return
        frozen, named = self._frozen(name, args, kwargs, pointwise)
        spec = None if several else Spec.of(result)
        number = self._emit(Instruction(func, frozen, named, spec, in_place))
        if in_place:
            self._values.write(result, number)
            return
        shared = not pointwise and self._values.sharing(tensors, made)
        for i, tensor in enumerate(made):
            item = Instruction(instructions.item, (number, (int, i)), spec=Spec.of(tensor))
            self._values.bind(tensor, self._emit(item) if several else number, own=not shared)
        if not several:
            self.layouts[number] = result.stride()

    def varies(self, tensor: Tensor) -> bool:
        return tensor in self._values

    def call(self, func: Callable[..., Tensor], spec: Spec, *args: Frozen) -> int:
        """Record a function of instructions.py."""
        return self._emit(Instruction(func, args, spec=spec))

    def give(self, tensor: Tensor, number: int, in_place: bool) -> None:
        if in_place:
            self._values.write(tensor, number)
        else:
            self._values.bind(tensor, number)

    def assign(self, whole: Tensor, index: object, value: object) -> None:
        part = whole[index]  # type: ignore[index]
        self._values.viewed("__getitem__", [whole], [part])
        if not self._values.same(part, value):  # as it is after whole[index] += ...
            spec = Spec.of(part)
            frozen = (self.freeze(value, integers=True), (Spec, spec))
            self._values.write(part, self.call(instructions.converted, spec, *frozen))

    def keep(self, data: object, made_from: object = ()) -> int:
        """The number of run-time data that is no tensor."""
        for tensor in tensors_in((made_from,)):
            self._use(tensor)
        self.objects.append(data)
        return self._emit(Instruction("object", (len(self.objects) - 1,)))

    def freeze(self, value: Any, integers: bool = False) -> Frozen:
        """Floats not written in the step's text are run-time values, and so may `integers` be."""
        if isinstance(value, Tensor):
            if (number := self._values.read(value)) is not None:
                return number
        elif isinstance(value, _CONSTANTS):
            return type(value), value
        elif isinstance(value, tuple | list | slice):
            if isinstance(value, slice):
                parts = (value.start, value.stop, value.step)
                if any(map(self.varies, tensors_in(parts))):
                    raise NotFusedError(" with a slice that depends on the state")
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
            raise NotFusedError(f" with the argument {value!r:.30}")
        if id(value) not in self._fixed:
            self._fixed[id(value)] = (value, self._input(value))
        return self._fixed[id(value)][1]

    def _freeze_copy(self, tensor: Tensor) -> Frozen:
        copy = tensor.clone()
        self._digests[id(copy)] = (weakref.ref(copy), self.digest(tensor))
        return self.freeze(copy)

    def _input(self, value: Any) -> int:
        if isinstance(value, Pattern):
            return self.keep(value)
        if not isinstance(value, Tensor):
            self.scalars.append(int(value) if isinstance(value, numbers.Integral) else float(value))
            return self._emit(Instruction("scalar", (len(self.scalars) - 1,)))
        if not _plain(value):
            raise NotFusedError(" on a tensor that is not dense")
        self._use(value)
        self.params.append(value)
        return self._emit(Instruction("param", (len(self.params) - 1,), spec=Spec.of(value)))

    def _use(self, tensor: Tensor) -> None:
        self._values.settle(tensor)
        self.hoisted.append(self.digest(tensor))
        self._used.append(Sighting(weakref.ref(tensor), version(tensor)))

    def _emit(self, instruction: Instruction) -> int:
        number = len(self._instructions)
        if self._script and self._script.instructions[number : number + 1] != (instruction,):
            raise OffScript
        self._instructions.append(instruction)
        self.lines.append(self._line)
        return number


def _autograd_modes() -> tuple[bool, bool]:
    return torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()


def _plain(tensor: Tensor) -> bool:
    subclass = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (subclass or tensor.is_nested) and tensor.layout == torch.strided


@functools.cache
def _in_place(name: str) -> bool:
    if name.endswith("__"):
        reads = ("__int__", "__invert__", "__index__", "__iter__")
        return name.startswith(("__set", "__i")) and name not in reads
    return name.endswith("_")
