"""A user's step with its arguments, as a function of flat tuples of tensors."""

import copy
import functools
import itertools
import math
import sys
from collections.abc import Callable, Hashable, Iterator
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from revstep.core import checks, torch_private, trees
from revstep.core.specs import Cotangents, Leaves, Spec
from revstep.runtime.ending import Ending, refuse_to_go_on
from revstep.runtime.kept import Kept

# Marks the place of a tensor among an argument's leaves.
_TENSOR = object()


def describe(spec: Spec) -> str:
    """A spec as messages show it: `float32[3, 5] on cpu`."""
    return f"{str(spec.dtype).removeprefix('torch.')}{list(spec.shape)} on {spec.device}"


class Tree:
    """The form of a nested value whose leaves are tensors or None: the state, xs or y.

    Attributes:
        name: What messages call the value.
        structure: Its containers.
        names: What messages call each tensor, such as `state['u']`.
        specs: The shape, dtype and device of each tensor.
        is_nested: Whether it is anything but a tensor, a tuple of tensors or None.
    """

    def __init__(self, name: str, value: object) -> None:
        paths, self.structure = trees.flatten(value)
        self.name = name
        self.names = []
        specs = []
        for path, leaf in paths:
            if leaf is not None:
                self.names.append(name + path)
                specs.append(Spec.of(checks.dense_tensor(self.names[-1], leaf)))
        self.specs = tuple(specs)
        # The usual forms need no pytree, which takes as long as a small operation.
        self._is_tensor = isinstance(value, Tensor)
        self._is_none = value is None
        self._is_tuple = type(value) is tuple and all(isinstance(item, Tensor) for item in value)
        self.is_nested = not (self._is_tensor or self._is_none or self._is_tuple)
        self._present = [leaf is not None for _, leaf in paths]

    def unflatten(self, leaves: Leaves) -> Any:
        """The value of this form that has these tensors."""
        if self._is_tensor:
            return leaves[0]
        if self._is_none:
            return None
        if self._is_tuple:
            return tuple(leaves)
        tensors = iter(leaves)
        return self.structure.unflatten([next(tensors) if flag else None for flag in self._present])

    def unchecked(self, value: Any) -> Leaves:
        """The tensors of a value that is known to have this form, which is not nested."""
        return (value,) if self._is_tensor else value or ()

    def flatten(self, value: Any, step: int = 0) -> Leaves:
        """The tensors of a value, which must have this form. An error names `step`."""
        if self._is_tensor and _matches(value, self.specs[0]):
            return (value,)
        if self._is_none and value is None:
            return ()
        is_alike = self._is_tuple and type(value) is tuple and len(value) == len(self.specs)
        if is_alike and all(map(_matches, value, self.specs)):
            return tuple(value)
        try:
            found: list[Any] = [value] if self._is_tensor else self.structure.flatten_up_to(value)
            if [leaf is not None for leaf in found] != self._present:
                raise ValueError("None took a tensor's place, or a tensor None's")
        except ValueError as error:
            names = [self.name + path for path, _ in trees.flatten(value)[0]]
            raise ValueError(
                f"{self.name} changed structure at step {step}, from {self.names} to {names} "
                f"({error}); return the same containers and keys at every step"
            ) from None
        leaves = tuple(itertools.compress(found, self._present))
        for name, spec, leaf in zip(self.names, self.specs, leaves, strict=True):
            if not _matches(leaf, spec):
                checks.refuse_proxy(name, leaf)
                is_dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided
                now = describe(Spec.of(leaf)) if is_dense else f"a {type(leaf).__name__}"
                raise ValueError(
                    f"{name} changed at step {step}, from {describe(spec)} to {now}; give it "
                    "from the start the form that the step returns, or convert it in the step"
                )
        return leaves


def _matches(leaf: object, spec: Spec) -> bool:
    if not isinstance(leaf, Tensor) or leaf.layout != torch.strided:
        return False
    return (leaf.shape, leaf.dtype, leaf.device) == spec


class CallInputs(NamedTuple):
    """The tensors of a call's first state, of its xs, and of its args."""

    state: Leaves
    xs: Leaves
    args: Leaves

    def flat(self) -> Leaves:
        """All of them, in that order."""
        return self.state + self.xs + self.args

    def devices(self) -> set[torch.device]:
        """Where they are."""
        return {leaf.device for leaf in self.flat()}


class _Argument(NamedTuple):
    """One of args, without its tensors. One that has none is kept whole, as its only leaf.

    A dataclass is passed as it is, like any other object, and its tensors count as captured.
    """

    structure: torch_private.TreeSpec | None
    leaves: list[object]

    def filled(self, tensors: Iterator[Tensor]) -> object:
        if self.structure is None:
            return next(tensors) if self is _ONE_TENSOR else self.leaves[0]
        leaves = [next(tensors) if leaf is _TENSOR else leaf for leaf in self.leaves]
        return self.structure.unflatten(leaves)


_ONE_TENSOR = _Argument(None, [_TENSOR])


class Promise(NamedTuple):
    """The user's word that a step is pure, so that its traces may be reused without calling it.

    Attributes:
        owner: Its traces last as long as this object.
        instance: If the step is a method, its object.
        variant: Anything else that tells one use of the owner from another.
    """

    owner: object
    instance: object = None
    variant: Hashable = None


class ResultForm(NamedTuple):
    """What a call learns from its step's first result.

    Attributes:
        y: The form of y.
        reordered: The structure of the next state, if its dicts have their keys in another order.
    """

    y: Tree | None
    reordered: trees.Structure | None

    def is_reusable(self) -> bool:
        """Whether it has no Python values, which could be other ones at another call."""
        statics = self.y.structure.statics() if self.y else []
        statics += self.reordered.statics() if self.reordered else []
        return all(value is None or isinstance(value, type) for value in statics)


class Call:
    """One call of `loop` or `scan`: the step, and the form of all that it takes and returns.

    It keeps no tensor of the state or xs: `bind` hands those to the caller.

    Attributes:
        step: The user's function.
        scanning: Whether it takes x and returns y, as `scan`'s does.
        kept: The steps whose y it returns.
        promise: If the step comes from `revstep.compile`.
        ending: If it comes from `while_loop`.
        condition: If so, and the step does not give it as its y, whether to go on from a state.
        earlier_steps: How many the user's loop has taken before this call's first.
        is_reversed: Whether the user's xs were flipped for it.
        y: The form of y, once a step has been taken.
        state: The form of the state. `bind` sets this and the rest.
        xs: The form of xs.
        steps: How many steps to take. With a `condition`, the limit until that has failed.
        args: The step's further arguments.
        arg_names: What messages call each of their tensors.
    """

    def __init__(
        self,
        step: Callable[..., Any],
        *,
        scanning: bool,
        kept: Kept,
        promise: Promise | None = None,
    ) -> None:
        if not callable(step):
            raise TypeError(f"step must be callable, got {type(step).__name__}; it comes first")
        self.step = step
        self.scanning = scanning
        self.kept = kept
        self.promise = promise
        self.earlier_steps = 0
        self.is_reversed = False
        self.ending: Ending | None = None
        self.condition: Callable[[Leaves], bool] | None = None
        self.y: Tree | None = None
        # The structure that the step returns, if its dicts have their keys in another order.
        self._reordered: trees.Structure | None = None

    def bind(
        self, state: object, xs: object, args: tuple[object, ...], steps: int | None
    ) -> CallInputs:
        """Check and take in the rest of the call. Returns its tensors."""
        self.state = Tree("state", state)
        self.xs = Tree("xs", xs)
        self.steps = self._count_steps(steps)
        self.args = list(args)
        self.arg_names: list[str] = []
        self._arguments: list[_Argument] = []
        tensors: list[Tensor] = []
        for index, arg in enumerate(args):
            tensors += self._bind_argument(f"args[{index}]", arg)
        return CallInputs(self.state.flatten(state), self.xs.flatten(xs), tuple(tensors))

    @property
    def device(self) -> torch.device:
        """Where kernels run: with the state's largest float or complex leaf, as the trace has it.

        Other leaves, `xs` and `args` may be elsewhere. Kernels get copies of those that they read.
        """
        floats = [spec for spec in self.state.specs if spec.dtype in checks.FLOATS_AND_COMPLEX]
        candidates = floats or self.state.specs
        if not candidates:
            return torch.device("cpu")
        return max(candidates, key=lambda spec: math.prod(spec.shape)).device

    def emptied(self) -> "Call":
        """A copy for `result` alone, which holds neither the step nor its arguments."""
        other = copy.copy(self)
        vars(other).update(step=None, promise=None, args=[], _arguments=[])
        return other

    def outline(self) -> list[object]:
        """The containers of the state and xs, to compare with another call's."""
        return [
            self.state.structure.outline(),
            self.state.names,
            self.xs.structure.outline(),
            self.xs.names,
        ]

    def result_form(self) -> ResultForm:
        """As far as it is known."""
        return ResultForm(self.y, self._reordered)

    def set_result_form(self, form: ResultForm) -> None:
        """Take that of another call of the same step, in the place of calling it."""
        self.y, self._reordered = form

    def arguments(self, tensors: Leaves) -> list[object]:
        """`args`, with these tensors in the place of its own."""
        remaining = iter(tensors)
        return [argument.filled(remaining) for argument in self._arguments]

    def for_eager(self, inputs: CallInputs) -> CallInputs:
        """The tensors that `bind` gave, as they suit a step that is to run in PyTorch."""
        return inputs

    def stepwise(self, inputs: CallInputs) -> "Call":
        """The call for a time loop in Python, which asks `stops_after` at each step."""
        return self

    def stops_after(self, t: int, state: Leaves) -> bool:
        """Whether a `condition` ends the loop at this state, which step t has given."""
        if self.condition is None:
            return False
        self.take_condition(t, holds=self.condition(state))
        return t + 1 == self.steps

    def take_condition(self, t: int, *, holds: bool) -> None:
        """Take in the condition's value after step t. It must not hold after the last one."""
        assert self.ending is not None
        if not holds:
            self.steps = self.ending.count = t + 1
            self.condition = None
        elif t + 1 == self.steps:
            refuse_to_go_on(self.steps)

    def loop_settings(self) -> dict[str, Any]:
        """The fields of its `Loop` that follow from it alone."""
        return {"steps": self.steps, "kept": self.kept, "ending": self.ending, "name": self.name()}

    def name(self) -> str:
        """That of the step's function or class."""
        step = self.step
        while isinstance(step, functools.partial):
            step = step.func
        is_function = isinstance(step, FunctionType | MethodType | BuiltinFunctionType)
        return str(getattr(step, "__name__", "step")) if is_function else type(step).__name__

    def monitored(self, t: int, leaves: Cotangents) -> Any:
        """The state after t steps, or its cotangent, as a monitor is to see it."""
        return self._unflatten_state(t, cast(Leaves, leaves))

    def guarded(self, inputs: Leaves, state_count: int) -> Leaves:
        """The inputs of its `Loop`, as that is to differentiate them."""
        return inputs

    def roots(self) -> list[object]:
        """The step, and what it is given besides tensors: where its variables are reached from."""
        leaves = [leaf for argument in self._arguments for leaf in argument.leaves]
        return [self.step, *(leaf for leaf in leaves if leaf is not _TENSOR), *self._statics()]

    def snapshot_roots(self) -> list[object]:
        """The same with `args` whole: where its Python state is reached from."""
        return [self.step, *self.args, *self._statics()]

    def __call__(
        self, t: int, state: Leaves, x: Leaves, args: list[object], *, keep: bool = False
    ) -> tuple[Leaves, Leaves]:
        """Take step t. Returns the next state, and y if this step's is kept or `keep` is set."""
        if not self.scanning:
            return self._flatten_state(t, self._invoke(self._unflatten_state(t, state), *args)), ()
        result = self._invoke(self._unflatten_state(t, state), self.xs.unflatten(x), *args)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(
                f"step must return a pair (state, y), got {type(result).__name__}; return "
                "(state, None) for no output, or use revstep.loop"
            )
        is_kept = keep or t in self.kept
        # The first y that is kept has the last word on the form of y.
        if self.y is None or (is_kept and not self.kept.before(t)):
            self.y = Tree("y", result[1])
        next_state = self._flatten_state(t, result[0])
        return next_state, self.y.flatten(result[1], t) if is_kept else ()

    def again(self, t: int, state: Leaves, x: Leaves, args: list[object]) -> tuple[Leaves, Leaves]:
        """Repeat a step whose results are known to have the right form. That saves some time."""
        if self.state.is_nested or (self.y is not None and self.y.is_nested):
            return self(t, state, x, args)
        if self.y is None:
            return self.state.unchecked(self._invoke(self.state.unflatten(state), *args)), ()
        state, y = self._invoke(self.state.unflatten(state), self.xs.unflatten(x), *args)
        return self.state.unchecked(state), self.y.unchecked(y) if t in self.kept else ()

    def empty_outputs(self) -> Leaves:
        """An unwritten stack for each leaf of y, with an entry for each step that keeps it."""
        specs = self.y.specs if self.y else ()
        return tuple(spec.stack(self.kept.before(self.steps)) for spec in specs)

    def result(self, outputs: Leaves) -> Any:
        """What the user gets for a loop's outputs: the last state, and from `scan` the ys too."""
        count = len(self.state.specs)
        state = self._unflatten_state(self.steps, outputs[:count])
        if not self.scanning:
            return state
        return state, self.y.unflatten(outputs[count:]) if self.y else None

    def _invoke(self, state: Any, *rest: object) -> Any:
        return self.step(state, *rest)

    def _statics(self) -> list[object]:
        return self.state.structure.statics() + self.xs.structure.statics()

    def _bind_argument(self, name: str, arg: object) -> list[Tensor]:
        if isinstance(arg, Tensor):
            self.arg_names.append(name)
            self._arguments.append(_ONE_TENSOR)
            return [arg]
        if type(arg) in (int, float):
            self._arguments.append(_Argument(None, [arg]))
            return []
        paths, structure = torch_private.tree_flatten_with_path(arg)
        tensors = []
        leaves = []
        for path, leaf in paths:
            if isinstance(leaf, Tensor):
                self.arg_names.append(name + torch_private.keystr(path))
                tensors.append(leaf)
                leaves.append(_TENSOR)
            else:
                leaves.append(leaf)
        self._arguments.append(_Argument(structure, leaves) if tensors else _Argument(None, [arg]))
        return tensors

    def _flatten_state(self, t: int, state: object) -> Leaves:
        """The tensors of the state that step t returned."""
        leaves = self.state.flatten(state, t)
        if t == 0 and not isinstance(state, Tensor):
            _, structure = trees.flatten(state)
            if structure != self.state.structure:
                self._reordered = structure
        return leaves

    def _unflatten_state(self, t: int, leaves: Leaves) -> Any:
        """The state before step t. After a step, dicts have their keys in that step's order."""
        state = self.state.unflatten(leaves)
        if t == 0 or self._reordered is None:
            return state
        return self._reordered.unflatten(self._reordered.flatten_up_to(state))

    def _count_steps(self, steps: int | None) -> int:
        count = None if steps is None else checks.step_count(steps)
        source = "steps is"
        for name, spec in zip(self.xs.names, self.xs.specs, strict=True):
            if not spec.shape:
                raise ValueError(f"{name} has no axis of steps; pass what is constant after xs")
            if count is None:
                count = spec.shape[0]
                source = f"{name} has"
            if spec.shape[0] != count:
                raise ValueError(
                    f"{name} has {spec.shape[0]} entries along its first axis but {source} "
                    f"{count}; each leaf of xs needs one entry per step"
                )
        if count is None:
            raise ValueError("steps is needed when there is no xs to count; pass steps=")
        return count


def is_inside_step() -> bool:
    """Whether the caller was called, at any depth, by the step of a loop.

    The stack is searched, so that the steps of an eager loop pay nothing for this.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is Call.__call__.__code__ or frame.f_code is Call.again.__code__:
            return True
        frame = frame.f_back
    return False
