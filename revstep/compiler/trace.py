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

from revstep._stepper import Leaves
from revstep._tensors import version
from revstep.compiler import indexing, instructions, torch_calls
from revstep.compiler.instructions import Instruction, NotFusedError, Trace, describe
from revstep.compiler.ledger import Ledger, OffScript, Script, is_plain
from revstep.compiler.values import tensors_in
from revstep.general.spy import Sighting, Spy
from revstep.tape.store import Spec

_OURS = (str(Path(torch.__file__).parent), str(Path(__file__).parent.parent) + "/")

# Their results' shapes depend on values, or they reach into autograd or a tensor's memory.
_UNTRACEABLE = frozenset(
    {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount", "one_hot"}
    | {"repeat_interleave", "grad", "backward", "requires_grad_", "detach_", "set_", "resize_"}
    | {"resize_as_", "as_strided", "__deepcopy__", "custom_function_call"}
    | {"_make_dual", "_unpack_dual"}
)
_NEVER_VIEWS = frozenset({"roll", "pad", "cat", "stack", "conv1d", "conv2d", "conv3d", "csr"})
_VIEWS = frozenset({"view", "reshape", "unsqueeze", "__getitem__", "expand", "unbind"})


class Recorder(Spy):
    """After the first call that it cannot record it only spies, and the step runs to its end.

    With a `script` it rehearses: as long as the step follows that, results are left unwritten.
    """

    def __init__(
        self, state: Leaves, x: Leaves, like: Tensor, strong_zero: bool, script: Script | None
    ) -> None:
        super().__init__(state + x)
        self.failure: str | None = None
        self.ledger = Ledger(self, script)
        self._values, self._names = self.ledger.values, torch_calls.names()
        self._like, self._leaves, self.strong_zero = like, len(state), strong_zero
        self._device = like.device.type
        self._modes = _modes(self._device)
        self._unversioned = torch.is_inference_mode_enabled()
        for kind, leaves in (("state", state), ("x", x)):
            for i, leaf in enumerate(leaves):
                number = self.ledger.emit(Instruction(kind, (i,), spec=Spec.of(leaf)))
                self._values.bind(leaf, number, own=False)

    def finish(self, results: Leaves) -> Trace:
        if self.failure is not None:
            raise NotFusedError(self.failure)
        numbers = tuple(map(self.ledger.freeze, results))
        if self.effect or any(
            seen.changed() is not None for seen in self.ledger.used + self.sightings
        ):
            raise NotFusedError("it changes a tensor in place that is not its own")
        like = self._like
        return Trace(
            tuple(self.ledger.instructions), numbers, self._leaves, like.dtype, like.device
        )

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
            return super().__torch_function__(func, types, args, kwargs)
        if self.ledger.script and not kwargs and self._modes == _modes(self._device):
            arithmetic = self._names.get(func) in torch_calls.BUILDERS
            if arithmetic and (blank := self.ledger.follows(func, args)) is not None:
                return blank
        name = getattr(func, "__name__", "a call")
        name = func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]
        tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        tensors = tensors[1:] if name == "new_tensor" else tensors  # which takes only its dtype
        in_place = _in_place(name) or kwargs.get("out") is not None or bool(kwargs.get("inplace"))
        watched = self.strong_zero and name not in _VIEWS and any(t.requires_grad for t in tensors)
        if not watched and not any(map(self._values.__contains__, tensors)):
            if self._unversioned and in_place:
                self.failure = "it works in place under inference_mode, which hides what changes"
            result = super().__torch_function__(func, types, args, kwargs)
            return self._values.hoisted(name, tensors, result)

        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith(_OURS):
            frame = frame.f_back
        self.ledger.move_to(line := (name, frame.f_code, frame.f_lineno))
        kind = self._names.get(func)
        pointwise = kind in torch_calls.BUILDERS and kind != "detach"
        try:
            self._admit(name, args, kwargs, in_place)
            if self.ledger.script and not in_place and (pointwise or kind in _NEVER_VIEWS):
                return self.ledger.blank(func, *self.ledger.frozen(name, args, kwargs, pointwise))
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
            if pointwise or not indexing.record(self.ledger, name, args, kwargs, result):
                self._record(func, name, args, kwargs, result, pointwise, in_place)
        except NotFusedError as error:
            self.failure = f"{describe(line, str(error))}, cannot be fused"
        return result

    def _admit(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], in_place: bool
    ) -> None:
        lone_where = name == "where" and len(args) + len(kwargs) == 1
        writes = kwargs.get("out") is not None or name.startswith("_foreach")
        if name in _UNTRACEABLE or lone_where or writes:
            raise NotFusedError
        if self._modes != _modes(self._device):
            raise NotFusedError(" under no_grad, its own autocast or a custom Function")
        if in_place and not (args and self._values.claim(args[0], self.ledger.freeze_copy)):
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
        if not all(isinstance(t, Tensor) and is_plain(t) for t in made):
            raise NotFusedError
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


def _modes(device: str) -> tuple[object, ...]:
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    return torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled(), autocast


@functools.cache
def _in_place(name: str) -> bool:
    if name.endswith("__"):
        reads = ("__int__", "__invert__", "__index__", "__iter__")
        return name.startswith(("__set", "__i")) and name not in reads
    return name.endswith("_")
