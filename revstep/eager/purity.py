"""Shows from a step's code that it is a pure function of its inputs and of tensors known at once.

The eager executor reads each step's graph for the tensors that it captured, and guards against
results that escape. Neither is needed if a static snapshot has read all that any branch can reach,
and no branch has a way to store a value. Such a step is *pure*. Its replay then needs no check but
of the values that it gives, as long as it still reaches the same things.
"""

import collections
import contextvars
import functools
import operator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from revstep.core import torch_private
from revstep.core.specs import Leaves, Spec
from revstep.core.tensors import is_differentiable
from revstep.eager.observer import TensorVersion, digest_of_values
from revstep.eager.python_state import bytecode, libraries, writers
from revstep.eager.python_state.readers import CACHED_FUNCTION
from revstep.eager.python_state.snapshot import Snapshot, tensors_in_reach
from revstep.runtime.call import Call

# Merely using one of these can change it.
_STATEFUL = (
    CACHED_FUNCTION,
    functools.cached_property,
    contextvars.ContextVar,
    collections.defaultdict,
    torch.Generator,
)

# Code that names one of these may change an object or a tensor that it does not assign to. And one
# who prints expects a call for each step.
_EFFECTS = frozenset(
    {"__setattr__", "__dict__", "vars", "globals", "register_buffer"}
    | {"register_parameter", "data", "backward", "register_hook", "retain_grad", "print"}
)

# These lead to tensors or operators that a snapshot does not follow.
_HIDING_NAMES = frozenset({"ops", "_base", "grad_fn"})

# Code can tell by these whether it builds a graph, and these layers choose their kernels by that.
_GRAD_MODE_NAMES = frozenset({"is_grad_enabled", "requires_grad", "is_leaf"})
_GRAD_MODE_LAYERS = (torch.nn.LSTM, torch.nn.MultiheadAttention)


class Purity:
    """All that a pure step can reach, as it was before the forward pass.

    Attributes:
        differentiable: The tensors among that which require a gradient.
        reads_grad_mode: Whether some branch could give other values when it builds no graph.
        key: Equal for two calls whose steps run the same code on tensors of the same forms.
    """

    def __init__(self, call: Call, inputs: Leaves, snapshot: Snapshot, names: set[str]) -> None:
        # The snapshot is not kept, as it also holds attributes that the step does not name. One
        # may be the result of an earlier loop, which would keep the one before it, and so on.
        self._call = call
        self._reached = snapshot.reached
        self._guard_values = snapshot.guard_values
        self._tensors = snapshot.tensors()
        self._versions = list(map(TensorVersion.of, self._tensors))
        self._digests: list[tuple[Tensor, int]] = []
        self.differentiable = self._requiring_grad()
        has_layers = bool(_instances(self._reached, _GRAD_MODE_LAYERS))
        self.reads_grad_mode = has_layers or not _GRAD_MODE_NAMES.isdisjoint(names)
        self.key: list[object] = [self._guard_values, snapshot.library_calls()]
        self.key += [tensor.requires_grad for tensor in self._tensors]
        self.key += [(Spec.of(leaf), leaf.requires_grad) for leaf in inputs]

    @classmethod
    def of(cls, call: Call, inputs: Leaves) -> "Purity | None":
        """That of a call on `inputs`, or None if its step may not be pure."""
        if _has_modes() or any(type(leaf) not in (Tensor, torch.nn.Parameter) for leaf in inputs):
            return None
        snapshot = Snapshot(call.roots())
        if not snapshot.is_whole():
            return None
        names = _names_used(snapshot.reached)
        if _may_have_effects(snapshot.reached, names) or _may_hide_tensors(snapshot, names):
            return None
        return cls(call, inputs, snapshot, names)

    def note_values(self, used: list[TensorVersion]) -> None:
        """Note the values of the constants among `used`, as NumPy's writes leave no version."""
        tensors = [tensor for seen in used if (tensor := seen.tensor()) is not None]
        self._digests = [(tensor, digest_of_values(tensor)) for tensor in tensors]

    def written(self) -> list[Tensor]:
        """The tensors in reach that have been changed in place."""
        return [tensor for seen in self._versions if (tensor := seen.changed()) is not None]

    def holds(self) -> bool:
        """Whether the step would find everything as it was."""
        if _has_modes() or self.written() or self._flags_differ():
            return False
        now = Snapshot(self._call.roots())
        if list(now.reached) != list(self._reached) or now.guard_values != self._guard_values:
            return False
        return all(digest_of_values(tensor) == digest for tensor, digest in self._digests)

    def check_nothing_escaped(self) -> None:
        """Raise if the step has after all kept a tensor, or made one require a gradient."""
        reached = tensors_in_reach(*self._call.roots())
        new = (tensor for tensor in reached if id(tensor) not in self._reached)
        if self._flags_differ() or any(map(is_differentiable, new)):
            raise RuntimeError(
                "step stored a tensor outside its state, or changed one's requires_grad, at a "
                "later step only, so a gradient could be lost; return that tensor as part of the "
                "state or as scan's y, and set requires_grad before the loop"
            )

    def _requiring_grad(self) -> Leaves:
        return tuple(tensor for tensor in self._tensors if tensor.requires_grad)

    def _flags_differ(self) -> bool:
        return list(map(id, self._requiring_grad())) != list(map(id, self.differentiable))


def _has_modes() -> bool:
    """Whether a mode, whose code no snapshot has read, sees the step's calls."""
    if torch_private.dispatch_mode_count():
        return True
    if not torch_private.function_mode_count():
        return False
    # `torch.set_default_device` opens one of PyTorch's own.
    return not all(map(libraries.is_pytorch_class, map(type, torch_private.function_modes())))


def _instances(reached: dict[int, object], classes: Any) -> list[Any]:
    # `isinstance` would run a proxy's own code.
    return [value for value in reached.values() if issubclass(type(value), classes)]


def _names_used(reached: dict[int, object]) -> set[str]:
    """The attributes and globals that the user's functions among `reached` name."""
    names: set[str] = set()
    for function in _instances(reached, FunctionType):
        if not libraries.is_trusted(function.__globals__.get("__name__")):
            uses = bytecode.uses(function.__code__)
            names.update(uses.attributes, uses.globals)
    return names


def _may_hide_tensors(snapshot: Snapshot, names: set[str]) -> bool:
    """Whether code that uses these `names` could come by a tensor that the snapshot has missed."""
    if not _HIDING_NAMES.isdisjoint(names) or _instances(snapshot.reached, operator.methodcaller):
        return True
    # PyTorch's registries hold users' functions: those behind an operator, or a class of trees.
    modules = {type(value).__module__ for value in snapshot.reached.values()}
    modules.update(function.__module__ for function in _instances(snapshot.reached, FunctionType))
    if any(str(module).endswith(("._ops", "pytree")) for module in modules):
        return True
    if "grad" in names:
        gradients = (t.grad for t in snapshot.tensors() if t.is_leaf or t.retains_grad)
        if any(gradient is not None and gradient.requires_grad for gradient in gradients):
            return True
    methods = (vars(Tensor)[name] for name in names & vars(Tensor).keys())
    return any(
        type(method) is FunctionType and not libraries.is_trusted(method.__globals__["__name__"])
        for method in methods
    )


def _may_have_effects(reached: dict[int, object], names: set[str]) -> bool:
    """Whether any branch of the code among `reached`, which uses `names`, could change those."""
    if _instances(reached, _STATEFUL) or not _EFFECTS.isdisjoint(names):
        return True
    # Code changes a module's tables by assigning to attributes, and not to items.
    attributes = (*torch_private.MODULE_TABLES, *torch_private.MODULE_HOOK_TABLES)
    modules = _instances(reached, torch.nn.Module)
    tables = {id(vars(module).get(name)) for module in modules for name in attributes}
    return writers.may_write([value for key, value in reached.items() if key not in tables], ())
