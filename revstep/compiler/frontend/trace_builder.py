"""Turns the arguments of a step's calls into instructions, and collects the inputs that they need.

A number that is written in the step's text is a constant of the trace. Any other float is a
run-time scalar, so that a new `dt` meets the same kernels. So is each part of any other complex
number, and any other integer that a pointwise call computes with. Integers elsewhere are sizes,
axes and offsets, which decide the kernel.
"""

import numbers
import re
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revstep.compiler.frontend import overrides
from revstep.compiler.frontend.aliases import AliasTracker
from revstep.compiler.frontend.calls import TorchCall
from revstep.compiler.frontend.hoisting import UnversionedWrites
from revstep.compiler.frontend.instruction_list import (
    Allocation,
    CachedTrace,
    InstructionList,
    TraceMismatch,
)
from revstep.compiler.frontend.instructions import (
    INTEGER,
    Argument,
    Constant,
    Container,
    Input,
    Instruction,
    Keywords,
)
from revstep.compiler.frontend.rules import decomposed
from revstep.compiler.frontend.sites import CallSite
from revstep.core.errors import Unsupported
from revstep.core.nested import tensors_in
from revstep.core.specs import Spec
from revstep.eager.observer import CallObserver, TensorVersion
from revstep.kernels.csr.pattern import Pattern

_ALWAYS_CONSTANT = (
    bool,
    str,
    types.NoneType,
    types.EllipsisType,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
    type(torch.FloatTensor),
)

# A power decides which kernel is needed, and a divisor whether one can be used.
_DECIDED_BY_INTEGERS = re.compile("pow|floor_?div|mod_|remainder")

# Their order decides which kernel is needed. It is their second argument.
_NORMS = frozenset({"norm", "normalize", "linalg_norm", "linalg_vector_norm"})
_ORDER_KEYWORDS = ("p", "ord")


class _KnownInput(NamedTuple):
    value: object  # held, so that its id is not reused
    number: int  # of its instruction


class TraceBuilder:
    """The trace of one call of a step, while it is being recorded.

    Attributes:
        code: The instructions so far.
        aliases: Which of them each tensor stands for.
        params: The inputs of kind "param", by number.
        scalars: Those of kind "scalar", as the step gave them.
        objects: Those of kind "object".
        indices: The tensors that `objects` were made from.
        digests: Of how each of `params` and `indices` was computed.
        versions: Of each of `params` and `indices`, when it was first used.
        unversioned: Watches for writes to outside tensors that no version would show.
        strides: By instruction, the strides of each result that is a new tensor.
        reads: As in `CachedTrace`.
        has_bodies: Whether an instruction is a custom Function's or a script's.
        fixed_calls: The names of calls whose floats are all constants.
        copied: By the id of a parameter that `copy_as_parameter` made, its original.
    """

    def __init__(self, observer: CallObserver, cached: CachedTrace | None) -> None:
        self._observer: CallObserver = weakref.proxy(observer)  # which owns this builder
        self.code = InstructionList(cached)
        self.aliases = AliasTracker(self.code)
        self.params: list[Tensor] = []
        self.scalars: list[Any] = []
        self.objects: list[object] = []
        self.indices: list[Tensor] = []
        self.digests: list[int] = []
        self.versions: list[TensorVersion] = []
        self.unversioned = UnversionedWrites()
        self.strides: dict[int, tuple[int, ...]] = {}
        self.reads: list[int] = []
        self.has_bodies = False
        self.fixed_calls = frozenset({"interpolate"})
        self.copied: dict[int, Tensor] = {}
        self._allocations = cached.allocations if cached else {}
        self._inputs: dict[int, _KnownInput] = {}  # by the id of the value
        self._literals_of: types.CodeType | None = None
        self._literals: set[int] = set()  # the ids of that code's constants

    def emit(self, func: Callable[..., Tensor], spec: Spec, *args: Argument) -> int:
        """Add a call of one of `primitives`, and return its number."""
        return self.code.append(Instruction(func, args, spec=spec))

    def unsupported(self, circumstance: str = "", *, why: str = "", hint: str = "") -> Unsupported:
        """The refusal of the call that is being recorded."""
        assert self.code.site is not None
        return self.code.site.unsupported(circumstance, why=why, hint=hint)

    def scalar_values(self) -> list[float]:
        """`scalars`, as Python's own ints and floats."""
        return [
            int(value) if isinstance(value, numbers.Integral) else float(value)
            for value in self.scalars
        ]

    def write(self, target: Tensor, number: int) -> None:
        """Note that the current call has overwritten `target` with the instruction `number`."""
        if self.aliases.has_moved(target):
            raise self.unsupported(
                why="it changes a shape in place", hint="use the form that returns a view"
            )
        self.aliases.write(target, number)

    def note_read(self, value: object) -> None:
        """Note a value that the step has read from a constant tensor into Python.

        On another value than the cached one, the step could branch and then have side effects.
        """
        digest = self._observer.digest(value)
        if (cached := self.code.cached) is not None:
            position = len(self.reads)
            if position == len(cached.reads) or cached.reads[position] != digest:
                raise TraceMismatch
        self.reads.append(digest)

    def arguments(
        self, call: TorchCall, *, pointwise: bool
    ) -> tuple[tuple[Argument, ...], Keywords]:
        """The args and kwargs of an instruction for `call`."""
        if call.name in _NORMS:
            return self._norm_arguments(call)
        if call.name in self.fixed_calls or call.func in decomposed.CALLS:
            named = tuple((key, self._fixed_argument(value)) for key, value in call.kwargs.items())
            return tuple(map(self._fixed_argument, call.args)), named
        arithmetic = pointwise and not _DECIDED_BY_INTEGERS.search(call.name)
        args = [self.argument(value, arithmetic=arithmetic) for value in call.args]
        if not call.kwargs:
            return tuple(args), ()
        kwargs = [(k, self.argument(v, arithmetic=arithmetic)) for k, v in call.kwargs.items()]
        return tuple(args), tuple(kwargs)

    def argument(self, value: object, *, arithmetic: bool = False) -> Argument:
        """How an instruction names `value`. In `arithmetic`, an integer can be a run-time value."""
        if isinstance(value, Tensor):
            return self.tensor(value)
        if isinstance(value, _ALWAYS_CONSTANT):
            return Constant(type(value), value)
        if isinstance(value, (float, int, numbers.Complex)):
            return self._number(value, arithmetic=arithmetic)
        if isinstance(value, (tuple, list)):
            kind = list if isinstance(value, list) else tuple
            return Container(kind, tuple(map(self.argument, value)))
        if isinstance(value, slice):
            return self._slice(value)
        if isinstance(value, Pattern):
            return self._input(value, self.add_object)
        raise self.unsupported(
            f"with the argument {value!r:.30}", hint="pass a tensor or a number in its place"
        )

    def tensor(self, tensor: Tensor) -> int:
        """The instruction for the present values of `tensor`. A constant becomes a parameter."""
        number = self.aliases.read(tensor)
        return self._input(tensor, self._add_parameter) if number is None else number

    def scalar(self, value: object) -> int:
        """The instruction for a number that is to be read at run time."""
        return self._input(value, self._add_scalar)

    def copy_as_parameter(self, tensor: Tensor) -> int:
        """A parameter that keeps the values of a constant which the step is about to overwrite."""
        copy = tensor.clone()
        self._observer.equate(copy, tensor)
        self.copied[id(copy)] = tensor
        return self.tensor(copy)

    def input_number(self, identity: int) -> int | None:
        """The instruction of the input whose value has this id, if there is one."""
        known = self._inputs.get(identity)
        return None if known is None else known.number

    def add_object(self, data: object, made_from: object = ()) -> int:
        """Add an input that is no tensor. `made_from` holds the constants that decided it."""
        for tensor in tensors_in(made_from):
            self._use_constant(tensor)
            self.indices.append(tensor)
        self.objects.append(data)
        return self.code.append(Instruction(Input("object", len(self.objects) - 1)))

    def placeholder(self, call: TorchCall, *, pointwise: bool) -> Tensor:
        """The unwritten result of `call`, which must be the cached trace's next instruction."""
        args, kwargs = self.arguments(call, pointwise=pointwise)
        expected = self._allocations.get(len(self.code.instructions))
        if expected is None or expected.instruction[:3] != (call.func, args, kwargs):
            raise TraceMismatch
        return self._allocate(expected, self.code.site)

    def quick_placeholder(
        self, func: Callable[..., Any], args: tuple[object, ...]
    ) -> Tensor | None:
        """`placeholder` for the commonest call: on whole fields, numbers and known inputs.

        It notes no site, which would add a tenth to its cost. None means only that this short cut
        does not apply.
        """
        expected = self._allocations.get(len(self.code.instructions))
        if expected is None:
            return None
        instruction = expected.instruction
        if instruction.func is not func or instruction.kwargs or len(args) != len(instruction.args):
            return None
        for value, argument in zip(args, instruction.args, strict=False):
            if type(value) is int:
                same = argument == (int, value)
            elif type(value) is float and type(argument) is Constant:
                same = argument == (float, repr(value))
            elif (number := self.aliases.base_number(value)) is not None:
                same = argument == number
            else:
                known = self._inputs.get(id(value))
                same = known is not None and argument == known.number
            if not same:
                return None
        return self._allocate(expected, None)

    def _allocate(self, expected: Allocation, site: CallSite | None) -> Tensor:
        instruction, spec, strides, allocate = expected
        result = allocate()
        code = self.code
        self.aliases.bind_new(result, len(code.instructions), spec, strides)
        code.instructions.append(instruction)  # it needs no second comparison
        code.sites.append(site)
        return result

    def _norm_arguments(self, call: TorchCall) -> tuple[tuple[Argument, ...], Keywords]:
        def argument(value: object, *, is_order: bool) -> Argument:
            return Constant.of(value) if is_order and type(value) is float else self.argument(value)

        args = [argument(value, is_order=i == 1) for i, value in enumerate(call.args)]
        kwargs = [(k, argument(v, is_order=k in _ORDER_KEYWORDS)) for k, v in call.kwargs.items()]
        return tuple(args), tuple(kwargs)

    def _fixed_argument(self, value: object) -> Argument:
        """Floats are constants here: a scale factor or a decomposition's branch depends on them."""
        if isinstance(value, float):
            return Constant.of(float(value))
        if isinstance(value, complex):
            return Constant.of(complex(value))
        if isinstance(value, (tuple, list)):
            kind = list if isinstance(value, list) else tuple
            return Container(kind, tuple(map(self._fixed_argument, value)))
        return self.argument(value)

    def _number(self, value: Any, *, arithmetic: bool) -> Argument:
        if type(value) is float:
            if self._is_literal(value):
                return Constant(float, repr(value))
        elif isinstance(value, (int, numbers.Integral)):
            if not arithmetic or self._is_literal(value):
                return Constant(int, int(value))
        elif not isinstance(value, numbers.Real):
            return self._complex_number(value)
        return self.scalar(value)

    def _complex_number(self, value: Any) -> Argument:
        if self._is_literal(value):
            return Constant.of(value)
        return Container(complex, (self._add_scalar(value.real), self._add_scalar(value.imag)))

    def _is_literal(self, value: object) -> bool:
        """Whether `value` is one of the constants of the function that makes the current call."""
        assert self.code.site is not None
        code = self.code.site.code
        if code is not self._literals_of:
            self._literals = set(map(id, code.co_consts))
            self._literals_of = code
        return id(value) in self._literals

    def _slice(self, value: slice) -> Container:
        parts = (value.start, value.stop, value.step)
        if any(tensor in self.aliases for tensor in tensors_in(parts)):
            raise self.unsupported(
                "with a slice that depends on the state", hint="select with torch.where instead"
            )
        return Container(slice, tuple(map(self.argument, parts)))

    def _input(self, value: Any, add: Callable[[Any], int]) -> int:
        """The instruction of the input `value`, which `add` makes at its first use."""
        known = self._inputs.get(id(value))
        if known is None:
            known = self._inputs[id(value)] = _KnownInput(value, add(value))
        return known.number

    def _add_scalar(self, value: object) -> int:
        self.scalars.append(value)
        source = Input("scalar", len(self.scalars) - 1)
        args = INTEGER if isinstance(value, numbers.Integral) else ()
        return self.code.append(Instruction(source, args))

    def _add_parameter(self, tensor: Tensor) -> int:
        self._check_parameter(tensor)
        self._use_constant(tensor)
        if self.code.cached is None:
            self.unversioned.watch_if_shared(tensor)
        self.params.append(tensor)
        source = Input("param", len(self.params) - 1)
        return self.code.append(Instruction(source, spec=Spec.of(tensor)))

    def _check_parameter(self, tensor: Tensor) -> None:
        if not overrides.is_dense(tensor):
            what = "a tensor that is not dense"
            hint = "pass a dense tensor, or a sparse matrix as a revstep.CSR"
        elif overrides.overrides_calls(type(tensor)):
            what = f"a {type(tensor).__name__}, which has a __torch_function__"
            hint = overrides.PLAIN_TENSORS_HINT
        else:
            return
        if self.code.site is None:
            raise Unsupported(f"it returns {what}", hint)
        raise self.unsupported(f"on {what}", hint=hint)

    def _use_constant(self, tensor: Tensor) -> None:
        self.aliases.pin(tensor)
        self.digests.append(self._observer.digest(tensor))
        self.versions.append(TensorVersion.of(tensor))
