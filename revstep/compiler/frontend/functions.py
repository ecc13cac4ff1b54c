"""Records an application of a custom autograd Function as one instruction, `apply_function`.

PyTorch can run that instruction at any step, as long as the Function's results follow from its
arguments and from constants. So its `forward` is watched as it runs: it must write nothing outside,
and reach no tensor that varies, except as an argument.
"""

import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from revstep.compiler.frontend import emission, hoisting
from revstep.compiler.frontend.call_checks import checked_results, has_dynamic_shape
from revstep.compiler.frontend.calls import TorchCall
from revstep.compiler.frontend.instructions import Argument
from revstep.compiler.frontend.trace_builder import TraceBuilder
from revstep.core import functorch, torch_private
from revstep.core.errors import Unsupported
from revstep.eager.observer import CallObserver
from revstep.eager.python_state.snapshot import Snapshot

# An instruction gives these back as they were. Any other argument is a run-time object.
_VALUES = (int, float, bool, str, types.NoneType, torch.dtype, torch.device)

_ARGUMENT_HINT = "pass that tensor to it as an argument"


def is_users(function: type) -> bool:
    """Whether a class is a Function, and neither ours nor one of PyTorch's own."""
    if not issubclass(function, torch.autograd.Function):
        return False
    return hoisting.is_custom(function) and not function.__module__.startswith("torch.")


class Functions:
    """The Functions that one call of a step applies. `snapshot` is of the step's Python state.

    Attributes:
        given: The ids of their classes and of objects among their arguments, unless the step made
            those.
    """

    def __init__(self, observer: CallObserver, builder: TraceBuilder, snapshot: Snapshot) -> None:
        self._observer: CallObserver = weakref.proxy(observer)  # which owns this
        self.given: list[int] = []
        self._builder = builder
        self._snapshot = snapshot
        self._in_vmap = functorch.in_vmap()
        self._in_forward_mode = torch_private.in_dual_level()
        self._made: list[Snapshot] = []  # of the classes and arguments that the step made itself
        self._altered: list[Snapshot] = []  # of the others, if it had changed anything by then
        self._watcher = _Watcher(())  # of the last `run`

    def run(self, call: TorchCall) -> Any:
        """Apply a Function, and tell the observer what that did to anything outside."""
        watcher = self._watcher = _Watcher((*call.tensors, *call.stand_ins.values()))
        with watcher:
            result = call.run()
        for generator, state in watcher.generators.items():
            self._observer.generators.setdefault(generator, state)
        self._observer.effect = self._observer.effect or watcher.effect
        if watcher.wrote_outside(self._is_outside):
            self._observer.effect = self._observer.effect or "a tensor"
        return result

    def record(self, call: TorchCall, run: Callable[[TorchCall], object]) -> None:
        """Record an application, which `run` makes."""
        self._check_transforms(call.args[0])
        for value in (*call.args, *call.kwargs.values()):
            self._note_argument(value)
        run(call)
        builder = self._builder
        results = checked_results(builder, call)
        shapes = {(), *(tensor.shape for tensor in call.tensors)}
        if self._watcher.saw_dynamic_shape and any(r.shape not in shapes for r in results):
            raise builder.unsupported(
                why="the shape of its result may depend on values",
                hint="keep shapes fixed, and select with torch.where(mask, a, b)",
            )
        for tensor in filter(self._is_outside, self._watcher.captured()):
            self._note_captured(tensor, results)
        args = tuple(map(self._argument, call.args))
        kwargs = tuple((name, self._argument(value)) for name, value in call.kwargs.items())
        builder.has_bodies = True
        emission.emit(builder, call, results, (args, kwargs))

    def are_all_known(self) -> bool:
        """Whether the step found their classes and objects outside itself, and left those alone."""
        return not self._made and not self._altered

    def check_finished(self) -> None:
        """Once the step has returned, refuse it unless its Functions would do the same again."""
        # What it has changed for good, as by filling a cache, is judged by its next call.
        is_restored = self._altered and self._snapshot.change() is None
        for snapshot in self._made + self._altered if is_restored else self._made:
            if (changed := snapshot.change()) is not None:
                raise Unsupported(
                    f"it changes `{changed}` in or around a custom Function",
                    "pass the Function numbers and tensors, and have it return what it finds",
                )

    def _check_transforms(self, function: Any) -> None:
        """The plain loop would use rules of the Function's own, which a trace does not have."""
        if self._in_forward_mode:
            raise self._builder.unsupported("in forward mode")
        if self._in_vmap and not function.generate_vmap_rule:
            raise self._builder.unsupported("under vmap", hint="set its generate_vmap_rule")

    def _note_argument(self, value: object) -> None:
        """Note a class or an object, which two calls of the step must agree in."""
        if isinstance(value, Tensor) or _is_value(value):
            return
        builder = self._builder
        if id(value) in self._snapshot.reached:
            self.given.append(id(value))
            if self._snapshot.change() is not None:
                self._altered.append(Snapshot([value]))
            return
        made = Snapshot([value])
        if not made.is_whole():
            raise builder.unsupported(
                f"with a {type(value).__name__} whose state cannot be inspected",
                hint="pass it tensors and numbers",
            )
        if any(tensor in builder.aliases for tensor in made.tensors()):
            raise builder.unsupported(
                why=f"a {type(value).__name__} brings it a tensor that varies", hint=_ARGUMENT_HINT
            )
        self._made.append(made)
        builder.digests.append(hash(repr(made.guard_values)))
        builder.digests += map(self._observer.digest, made.tensors())

    def _note_captured(self, tensor: Tensor, results: list[Tensor]) -> None:
        """As a parameter, it is checked for changes before the backward pass."""
        builder = self._builder
        has_derivative = functorch.needs_grad(tensor) or torch_private.is_wrapped(tensor)
        if has_derivative or tensor in builder.aliases:
            raise builder.unsupported(
                why="it uses an outside tensor that varies or needs a gradient", hint=_ARGUMENT_HINT
            )
        if any(torch_private.is_alias(result, tensor) for result in results):
            raise builder.unsupported(why="it returns an outside tensor", hint="return a clone()")
        builder.tensor(tensor)

    def _is_outside(self, tensor: Tensor) -> bool:
        """If not, the Function made it by a call that no mode sees, such as `from_numpy`."""
        if tensor in self._builder.aliases:
            return True
        return any(id(tensor) in snapshot.reached for snapshot in (self._snapshot, *self._made))

    def _argument(self, value: object) -> Argument:
        if isinstance(value, Tensor) or _is_value(value):
            return self._builder.argument(value)
        return self._builder.add_object(value)


def _is_value(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_value, value))
    return type(value) in _VALUES


class _Watcher(CallObserver):
    """Observes the calls of a Function that is given the tensors `arguments`.

    Attributes:
        saw_dynamic_shape: Whether one of them made a shape from values.
    """

    def __init__(self, arguments: tuple[Tensor, ...]) -> None:
        super().__init__(arguments)
        self.saw_dynamic_shape = False
        self._arguments = arguments
        self._unversioned: dict[Tensor, hoisting.UnversionedWrites] = {}  # by the tensor at risk

    def after_call(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, digest: int
    ) -> None:
        """Also watch any memory that the call has made writable behind a version's back."""
        super().after_call(func, args, kwargs, result, digest)
        call = TorchCall(func, args, kwargs)
        self.saw_dynamic_shape |= has_dynamic_shape(call) or call.reads_by_mask()
        name = call.name
        if name not in hoisting.UNVERSIONED_ACCESS or not args or not isinstance(args[0], Tensor):
            return
        for tensor in (*self._arguments, *self.captured()):
            if not torch_private.is_alias(args[0], tensor):
                continue
            writes = self._unversioned.setdefault(tensor, hoisting.UnversionedWrites())
            if name in hoisting.EXPORTS:
                writes.watch_memory(tensor)
            elif isinstance(result, Tensor):
                writes.watch_alias(result)
            elif name == "__set__" and tensor is args[0]:  # as in `tensor.data = ...`
                self.effect = "a tensor"

    def captured(self) -> list[Tensor]:
        """The tensors that it used, and neither made nor was given."""
        found = (seen.tensor() for seen in self.captured_versions)
        return [tensor for tensor in found if tensor is not None]

    def wrote_outside(self, is_outside: Callable[[Tensor], bool]) -> bool:
        """Whether it wrote to an outside tensor, or to an argument and left no version."""
        changed = (seen.changed() for seen in self.captured_versions)
        if any(tensor is not None and is_outside(tensor) for tensor in changed):
            return True
        return any(
            writes.happened() and (is_outside(tensor) or _is_among(tensor, self._arguments))
            for tensor, writes in self._unversioned.items()
        )


def _is_among(tensor: Tensor, others: Iterable[Tensor]) -> bool:
    return any(tensor is other for other in others)
