"""A call of `while_loop`, as the step of a scan whose y says whether to go on.

    state = step(state, *args);  y = cond(state, *args)

The first condition is the caller's to evaluate. So the calls come in the plain loop's order.

Under `vmap` the loop runs until every member has stopped. One that has stopped keeps its result
apart, and goes on taking its last step again, with a cotangent of zero. So it meets no state that
its own loop would not have stepped from, where it could find a NaN or a bad index.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from revstep.core import functorch
from revstep.core.specs import Leaves
from revstep.core.tensors import is_differentiable, version
from revstep.runtime.call import Call, CallInputs, Promise, ResultForm, Tree
from revstep.runtime.ending import Ending, any_true
from revstep.runtime.kept import ALL, NONE


def as_condition(value: object) -> Tensor:
    """What `cond` has returned, as a boolean with no axes. Any number but zero is true."""
    if not isinstance(value, Tensor):
        if value is None:
            raise TypeError("cond returned None; return a boolean tensor, as in state[0] < end")
        return torch.tensor(bool(value), device="cpu")
    if value.numel() != 1:
        raise ValueError(
            f"cond must return one value, got shape {list(value.shape)}; reduce it with any() or "
            "all(), or use torch.vmap for members that stop apart"
        )
    if value.ndim:
        value = value.reshape(())
    return value if value.dtype == torch.bool else value != 0


def evaluate(cond: Callable[..., Any], form: Tree, state: object, args: Iterable[object]) -> Any:
    """`cond(state, *args)`, or an error if that changes the state.

    Outside kernels it is no part of the step, so a change would reach neither tape nor gradient.
    """
    leaves = form.flatten(state)
    versions = _versions(leaves)
    value = cond(state, *args)
    if _versions(leaves) != versions or (form.is_nested and not _has_leaves(form, state, leaves)):
        raise RuntimeError("cond changes the state in place; do that in the step instead")
    return value


def _versions(leaves: Leaves) -> list[int]:
    return [version(tensor) for leaf in leaves for tensor in functorch.wrapper_chain(leaf)]


def _has_leaves(form: Tree, state: object, leaves: Leaves) -> bool:
    try:
        return all(map(operator.is_, form.flatten(state), leaves))
    except ValueError:  # it has another form now
        return False


class WhileCall(Call):
    """The user's `cond` is the last of its args, so that all that it reaches is traced too."""

    def __init__(self, step: Callable[..., Any], promise: Promise | None) -> None:
        super().__init__(step, scanning=True, kept=ALL, promise=promise)
        self.ending = Ending()

    def loop_settings(self) -> dict[str, Any]:
        """Kernels write every y, and the loop returns none."""
        return super().loop_settings() | {"kept": NONE}

    def result(self, outputs: Leaves) -> Any:
        """The last state."""
        return self._unflatten_state(1, outputs[: len(self.state.specs)])

    def for_eager(self, inputs: CallInputs) -> CallInputs:
        """What a fused run has noted in the ending does not hold for the step itself."""
        assert self.ending is not None
        self.ending = Ending(self.ending.is_per_member)
        return inputs

    def stepwise(self, inputs: CallInputs) -> Call:
        """The step alone. Its condition is evaluated once for each state, and never replayed."""
        *args, cond = self.args
        assert callable(cond)
        call = Call(self.step, scanning=False, kept=NONE)
        call.bind(self.state.unflatten(inputs.state), None, tuple(args), self.steps)
        call.set_result_form(ResultForm(None, self._reordered))
        call.ending = self.ending
        call.condition = functools.partial(self._holds, call, cond)
        return call

    def _holds(self, stepwise: Call, cond: Callable[..., Any], state: Leaves) -> bool:
        self._reordered = stepwise.result_form().reordered
        value = evaluate(cond, self.state, self._unflatten_state(1, state), stepwise.args)
        return any_true(as_condition(value))

    def _invoke(self, state: Any, *rest: object) -> Any:
        _, *args, cond = rest
        assert callable(cond)
        state = self.step(state, *args)
        return state, as_condition(cond(state, *args))


class MemberCall(WhileCall):
    """The same under `vmap`. Its state is a member's last input, its result, and if it goes on.

    Attributes:
        own: The form of the user's state.
    """

    def __init__(self, step: Callable[..., Any], own: Tree, starts: Tensor) -> None:
        super().__init__(step, None)
        self.own = own
        self.ending = Ending(is_per_member=True)
        self._starts = starts if any_true(~starts) else None

    def guarded(self, inputs: Leaves, state_count: int) -> Leaves:
        """A member that takes no step has none to repeat. So nothing flows back from its steps."""
        return inputs[:state_count] + tuple(map(self.only_if_started, inputs[state_count:]))

    def only_if_started(self, tensor: Tensor) -> Tensor:
        """`tensor`, with no gradient from the members whose first condition has failed."""
        if (
            self._starts is None
            or not is_differentiable(tensor)
            or not functorch.needs_grad(tensor)
        ):
            return tensor
        return torch.where(self._starts.to(tensor.device), tensor, tensor.detach())

    def result(self, outputs: Leaves) -> Any:
        """Each member's own last state."""
        count = len(self.own.specs)
        return self.own.unflatten(outputs[count : 2 * count])

    def stepwise(self, inputs: CallInputs) -> Call:
        """The state says whether to go on."""
        self.kept = NONE
        self.condition = lambda state: any_true(state[-1])
        return self

    def _invoke(self, state: Any, *rest: object) -> Any:
        count = len(self.own.specs)
        given, results, is_going = state[:count], state[count:-1], state[-1]
        copies = self.own.unflatten(tuple(leaf.clone() for leaf in given))  # the step may write
        stepped, holds = super()._invoke(copies, *rest)
        leaves = self.own.flatten(stepped)
        goes_on = is_going & holds.to(is_going.device)
        chosen = _chosen(goes_on, leaves, given) + _chosen(is_going, leaves, results)
        return (*chosen, goes_on), goes_on


def _chosen(condition: Tensor, if_true: Leaves, if_false: Leaves) -> Leaves:
    pairs = zip(if_true, if_false, strict=True)
    return tuple(torch.where(condition.to(a.device), a, b) for a, b in pairs)
