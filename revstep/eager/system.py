"""The general stepper as a System: `torch.func` transforms the step, and the stepper runs that."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from revstep import eager
from revstep.core import functorch, progress, torch_private
from revstep.core.specs import Leaves
from revstep.core.tensors import is_differentiable
from revstep.runtime import context, rng
from revstep.runtime.bindings import Bindings
from revstep.runtime.call import Call
from revstep.runtime.loop import Mask, System

# From the state, x and the parameters to the next state and y. It reads no other differentiable
# tensor.
FlatStep: TypeAlias = Callable[[Leaves], Leaves]


@dataclass(frozen=True, kw_only=True)
class PlainSystem(System):
    step: FlatStep
    autocast: context.Autocast
    first: int = 0  # earlier steps have been taken, and their outputs are zero
    draws: tuple[rng.Generators, Leaves] | None = None  # the generators, as they start
    drawn: list[Leaves] | None = None  # gets their states at the end of each run

    always_batches = False

    def run(self, inputs: Leaves) -> Leaves:
        def step(state: Leaves, x: Leaves, params: Leaves) -> tuple[Leaves, Leaves]:
            outputs = self.step((*state, *x, *params))
            return outputs[: self.leaves], outputs[self.leaves :]

        state, xs, params = (tuple(t.contiguous() for t in kind) for kind in self.kinds(inputs))
        call, gradients = Call(step, scanning=True, every=self.every), torch.is_grad_enabled()
        bound = call.bind(state, xs, (params,), self.steps)
        with contextlib.ExitStack() as stack:
            if self.draws:
                stack.enter_context(self.draws[0].preserved())
            stack.enter_context(context.for_steps(self.autocast))
            stack.enter_context(torch.set_grad_enabled(gradients))
            if self.first:  # the form of y is otherwise learnt at the first step
                call(0, state, tuple(leaf[self.first] for leaf in xs), call.args, keep=True)
            if self.draws:
                self.draws[0].set_states(self.draws[1])
            tick = stack.enter_context(progress.bar(self.progress, "forward", self.steps))
            state, ys = eager.run_from(self.first, call, *bound, self.tape, self.progress, tick)
            if self.draws and self.drawn is not None:
                self.drawn[:] = [self.draws[0].get_states()]
        for stack_of_y in ys if self.first >= self.every else ():
            stack_of_y.data[: self.first // self.every] = 0
        return state + ys

    def tangent(self, moving: Mask) -> System:
        order = self.paired(range(len(moving)), [~i for i in range(len(moving))], moving)

        def step(paired: Leaves) -> Leaves:
            given = dict(zip(order, paired, strict=True))
            places = [i for i, flag in enumerate(moving) if flag and is_differentiable(given[i])]

            def smooth(*values: Tensor) -> tuple[Leaves, Leaves]:
                now = given | dict(zip(places, values, strict=True))
                outputs = self.step(tuple(now[i] for i in range(len(moving))))
                return tuple(filter(is_differentiable, outputs)), outputs

            primals, tangents = (tuple(given[i ^ flip] for i in places) for flip in (0, -1))
            _, found, outputs = functorch.nested_jvp(smooth, primals, tangents, has_aux=True)
            rest = iter(found)
            # PyTorch gives a float32 scalar times a Python number a float64 tangent.
            slopes = [
                next(rest).to(t.dtype) if is_differentiable(t) else torch.zeros_like(t)
                for t in outputs
            ]
            return self.paired_outputs(outputs, slopes)

        leaves, inputs = self.tangent_counts(moving)
        return replace(self, step=step, leaves=leaves, inputs=inputs)

    def batched(self, mapped: Mask, size: int) -> System:
        axes = (tuple(0 if flag else None for flag in mapped),)
        return replace(self, step=torch.vmap(self.step, axes, randomness="same"))


class _Lifting(torch.overrides.TorchFunctionMode):
    """Hands calls stand-ins for the captured tensors, and refuses any other with a derivative."""

    def __init__(self, inputs: Leaves, stand_ins: dict[int, Tensor]) -> None:
        super().__init__()
        self.stand_ins, self._known = stand_ins, {id(leaf): leaf for leaf in inputs}
        self._outside_functions = torch_private.is_forward_ad_enabled()
        self._level = functorch.current_level()

    def swap(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self.swap, value))
        if not isinstance(value, Tensor) or id(value) in self._known:
            return value
        inner = functorch.unwrap_to_level(value, self._level)
        if inner is not value:  # the step has opened a transform of its own
            if id(inner) in self._known or not (id(inner) in self.stand_ins or is_traced(inner)):
                return value
            _refuse()
        hidden = self._outside_functions and not torch_private.is_forward_ad_enabled()
        if id(value) in self.stand_ins and not hidden:
            return self.stand_ins[id(value)]
        if id(value) in self.stand_ins or is_traced(value):
            _refuse()
        return value

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*self.swap(args), **{k: self.swap(v) for k, v in (kwargs or {}).items()})
        for made in result if isinstance(result, tuple | list) else (result,):
            if isinstance(made, Tensor):
                self._known |= {id(layer): layer for layer in functorch.wrapper_chain(made)}
        return result


def _refuse() -> NoReturn:
    raise NotImplementedError(
        "this step cannot be transformed or differentiated twice: it uses a differentiable "
        "tensor that its first call did not, or that goes through a custom Function or "
        "TorchScript. Pass that tensor to the loop as an argument."
    )


def is_traced(tensor: Tensor) -> bool:
    return torch_private.is_wrapped(tensor) or tensor.requires_grad or functorch.has_tangent(tensor)


def is_lifting() -> bool:
    """Whether the caller is inside a step whose captured tensors have stand-ins."""
    if not torch_private.function_mode_count():
        return False
    modes = torch_private.function_modes()
    return any(isinstance(mode, _Lifting) and mode.stand_ins for mode in modes)


def flattened(
    call: Call, leaves: int, captured: Leaves, bindings: Bindings | None = None
) -> FlatStep:
    """Its parameters are the call's arguments, then `captured`.

    Beyond the call's own, the state's `leaves` are passed through. The step's variables have
    their values in `bindings`, or else their present ones.
    """
    if bindings is None:
        bindings = Bindings((call.step, *call.objects()))
        bindings.settle(set(map(id, captured)))
    own, xs = len(call.state.specs), len(call.xs.specs)
    bounds = (0, own, leaves, leaves + xs, leaves + xs + len(call.arg_names), None)

    def step(inputs: Leaves) -> Leaves:
        state, spare, x, args, lifted = (inputs[a:b] for a, b in itertools.pairwise(bounds))
        mode = _Lifting(inputs, dict(zip(map(id, captured), lifted, strict=True)))
        with bindings.restored(), mode:
            after, y = call(1, state, x, call.arguments(args), keep=True)
        return (*mode.swap(after), *spare, *mode.swap(y))

    return step
