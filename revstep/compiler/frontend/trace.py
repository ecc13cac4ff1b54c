"""Records one real call of a step as a Trace.

A call that involves neither the state nor x is the same at every step. It is not recorded: PyTorch
runs it once, whatever it is, and its result becomes a parameter with its own autograd history.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from revstep.compiler.frontend import (
    hoisting,
    indexing,
    instructions,
    limits,
    overrides,
    torch_calls,
)
from revstep.compiler.frontend.instructions import Instruction, Trace, describe
from revstep.compiler.frontend.ledger import Ledger, OffScript, Script, is_plain
from revstep.compiler.frontend.values import tensors_in
from revstep.compiler.ir.views import squeezed
from revstep.core import functorch, torch_private
from revstep.core.errors import Unsupported
from revstep.core.specs import Leaves, Spec
from revstep.core.tensors import version
from revstep.eager.observer import CallObserver, TensorVersion

_OURS = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]) + "/")

# Their results' shapes depend on values, or they reach into autograd or a tensor's memory.
_UNTRACEABLE = frozenset(
    {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount", "one_hot"}
    | {"repeat_interleave", "grad", "backward", "requires_grad_", "detach_", "set_", "resize_"}
    | {"resize_as_", "as_strided", "__deepcopy__", "custom_function_call"}
    | {"_make_dual", "_unpack_dual"}
)
_NEVER_VIEWS = frozenset({"roll", "pad", "cat", "stack", "conv1d", "conv2d", "conv3d", "csr"})
_MAKE_NEW = _NEVER_VIEWS.union(torch_calls.BUILDERS)
_VIEWS = frozenset({"view", "reshape", "unsqueeze", "__getitem__", "expand", "unbind"})

# These return a view if the layout allows, and otherwise a copy.
_RESHAPES = frozenset({"reshape", "reshape_as", "flatten"})
_MAKE_CONTIGUOUS = frozenset({"contiguous", "ravel"})

_HOISTING_HAZARDS = hoisting.HOOKS | hoisting.ALIASES | hoisting.EXPORTS | {"__set__"}
_PYTHON_VALUES = (int, float, complex, list)


class Recorder(CallObserver):
    """After the first call that it cannot record it only spies, and the step runs to its end.

    With a `script` it rehearses: as long as the step follows that, results are left unwritten.
    """

    def __init__(
        self, state: Leaves, x: Leaves, like: Tensor, strong_zero: bool, script: Script | None
    ) -> None:
        super().__init__(state + x, grad_mode=True)
        self.failure: str | None = None
        self.ledger = Ledger(self, script)
        self._values, self._names = self.ledger.values, torch_calls.names()
        self._like, self._leaves, self.strong_zero = like, len(state), strong_zero
        self._device = like.device.type
        self._modes = _modes(self._device)
        self._unversioned = torch.is_inference_mode_enabled()
        self._first_node = torch_private.next_sequence_nr()
        for kind, leaves in (("state", state), ("x", x)):
            for i, leaf in enumerate(leaves):
                number = self.ledger.emit(Instruction(kind, (i,), spec=Spec.of(leaf)))
                self._values.bind(leaf, number, own=False)

    def finish(self, results: Leaves) -> Trace:
        if self.failure is not None:
            raise Unsupported(self.failure)
        numbers = tuple(map(self.ledger.freeze, results))
        if self.changed_outside() or any(seen.changed() is not None for seen in self.ledger.used):
            raise Unsupported(
                "it changes a tensor in place that is not its own; change a clone, or carry that "
                "tensor in the state"
            )
        made = range(self._first_node, torch_private.next_sequence_nr())
        if made and (function := hoisting.custom_function_behind(self.ledger.params, made)):
            raise Unsupported(_not_linear(f"the custom Function {function}"))
        like = self._like
        return Trace(
            tuple(self.ledger.instructions), numbers, self._leaves, like.dtype, like.device
        )

    def changed_outside(self) -> bool:
        """Whether the step has changed a tensor that it did not make."""
        if self.effect or any(seen.changed() is not None for seen in self.captured_versions):
            return True
        return self.ledger.unversioned.happened()

    def layout_dependence(self) -> str | None:
        """A call that aliases or copies by the layout, if a write in place could tell which."""
        return self._values.layout_dependence

    def parameters(self) -> list[Tensor]:
        return self.ledger.params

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
            if self.ledger.script:
                raise OffScript
            return self._hoist(func, call_name(func), types, args, kwargs)
        if self.ledger.script and not kwargs and self._names.get(func) in _MAKE_NEW:
            blank = self.ledger.follows(func, args) if self._modes == _modes(self._device) else None
            if blank is not None:
                return blank
        name = call_name(func)
        tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        tensors = tensors[1:] if name == "new_tensor" else tensors  # which takes only its dtype
        in_place = _in_place(name) or kwargs.get("out") is not None or bool(kwargs.get("inplace"))
        watched = self.strong_zero and name not in _VIEWS and any(t.requires_grad for t in tensors)
        if not watched and not any(map(self._values.__contains__, tensors)):
            if self._unversioned and in_place:
                self.failure = "it works in place under inference_mode, which hides what changes"
            result = self._hoist(func, name, types, args, kwargs)
            return self._values.hoisted(name, tensors, result)

        if len(self.ledger.instructions) >= limits.MOST_CALLS:
            self.failure = limits.TOO_MANY_CALLS
            return self.__torch_function__(func, types, args, kwargs)
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith(_OURS):
            frame = frame.f_back
        self.ledger.move_to(line := (name, frame.f_code, frame.f_lineno))
        kind = self._names.get(func)
        pointwise = kind in torch_calls.BUILDERS and kind != "detach"
        try:
            self._admit(name, args, kwargs, tensors, in_place)
            if self.ledger.script and not in_place and (pointwise or kind in _NEVER_VIEWS):
                return self.ledger.blank(func, *self.ledger.frozen(name, args, kwargs, pointwise))
        except Unsupported as error:
            self.failure = f"{describe(line, str(error))}, cannot be fused"
            return self.__torch_function__(func, types, args, kwargs)
        before = [] if pointwise else [TensorVersion(weakref.ref(t), version(t)) for t in tensors]
        if pointwise:
            result = func(*args, **kwargs)
        else:
            result = super().__torch_function__(func, types, args, kwargs)
        try:
            if not in_place and any(seen.changed() is not None for seen in before):
                raise Unsupported(" in place")
            if pointwise or not indexing.record(self.ledger, name, args, kwargs, result):
                self._record(func, name, args, kwargs, result, pointwise, in_place)
            if not pointwise and _may_alias(name, tensors[0], result, kwargs):
                self._values.may_alias(describe(line), tensors[0], result)
        except Unsupported as error:
            self.failure = f"{describe(line, str(error))}, cannot be fused"
        return result

    def _hoist(
        self,
        func: Callable[..., Any],
        name: str,
        types: object,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Run a call that is not recorded."""
        result = CallObserver.__torch_function__(self, func, types, args, kwargs)
        if name in _HOISTING_HAZARDS and args and isinstance(args[0], Tensor):
            self._note_hazard(name, args[0], result)
        custom = name == "custom_function_call" and hoisting.is_custom(args[0])  # under torch.func
        if custom and any(map(functorch.needs_grad, tensors_in(args))):
            self.failure = self.failure or _not_linear(f"the custom Function {args[0].__name__}")
        if isinstance(result, _PYTHON_VALUES) and not tensors_in((result,)):
            self.ledger.note_read(result)
        return result

    def _note_hazard(self, name: str, tensor: Tensor, result: object) -> None:
        if name in hoisting.HOOKS:
            if result is not None:
                self.failure = self.failure or _not_linear(f"`{name}`")
            if name != "grad_fn" and any(
                seen.tensor() is tensor for seen in self.captured_versions
            ):
                self.effect = "a tensor's hooks"
        elif self._values.is_fresh(tensor) or tensor in self._values:
            return
        elif name == "__set__":
            self.effect = "a tensor"
        elif name in hoisting.EXPORTS:
            self.ledger.unversioned.watch_memory(tensor)
        elif isinstance(result, Tensor):
            self.ledger.unversioned.watch_alias(result)

    def _admit(
        self,
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        in_place: bool,
    ) -> None:
        lone_where = name == "where" and len(args) + len(kwargs) == 1
        writes = kwargs.get("out") is not None or name.startswith("_foreach")
        if name in _UNTRACEABLE or lone_where or writes:
            raise Unsupported
        for cls in map(type, tensors):
            if cls is not Tensor and overrides.overrides_calls(cls):
                raise Unsupported(f" on a {cls.__name__}, which has its own __torch_function__")
        if self._modes != _modes(self._device):
            raise Unsupported(" under no_grad, its own autocast or a custom Function")
        if in_place and not (args and self._values.claim(args[0], self.ledger.freeze_copy)):
            self.effect = self.effect or ("a tensor" if self._unversioned else None)
            raise Unsupported(" in place on an input, or on a tensor that outlives the step")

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
        if not all(isinstance(t, Tensor) and is_plain(t) for t in made):
            raise Unsupported
        tensors = tensors_in((*args, *kwargs.values()))
        if not (pointwise or in_place) and self._values.viewed(name, tensors, made):
            return
        frozen, named = self.ledger.frozen(name, args, kwargs, pointwise)
        spec = None if several else Spec.of(result)
        number = self.ledger.emit(Instruction(func, frozen, named, spec, in_place))
        if in_place:
            self._values.write(result, number)
            return
        shared = not pointwise and self._values.sharing(tensors, made)
        for i, tensor in enumerate(made):
            item = Instruction(instructions.item, (number, (int, i)), spec=Spec.of(tensor))
            self._values.bind(tensor, self.ledger.emit(item) if several else number, own=not shared)
        if not several:
            self.ledger.layouts[number] = result.stride()


def call_name(func: Any) -> str:
    name: str = getattr(func, "__name__", "a call")
    return func.__self__.__name__ if name == "__get__" else name


def _may_alias(name: str, operand: Tensor, result: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the operand's layout decides if the result is a view of it."""
    if name in _RESHAPES:
        return squeezed(operand.shape) != squeezed(result.shape)
    if name in _MAKE_CONTIGUOUS:
        return True
    chosen = kwargs.get("memory_format", torch.preserve_format) != torch.preserve_format
    return chosen and name != "clone" and not name.endswith("_like")


def _not_linear(what: str) -> str:
    return (
        f"it applies {what} to parameters alone, and a fused loop would give it the sum of the "
        f"steps' gradients; {hoisting.CURE}"
    )


def _modes(device: str) -> tuple[object, ...]:
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    return torch.is_grad_enabled(), torch_private.is_forward_ad_enabled(), autocast


@functools.cache
def _in_place(name: str) -> bool:
    if name.endswith("__"):
        reads = ("__int__", "__invert__", "__index__", "__iter__")
        return name.startswith(("__set", "__i")) and name not in reads
    return name.endswith("_")
