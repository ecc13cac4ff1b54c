"""Runs a short loop that has come before by replaying its two passes, with little else around them.

The first call takes the usual way, and builds the kernels. The second is captured (`replay.py`).
The tape and a copy of each parameter share one block, which is all that the reverse pass reads. So
no write to a parameter can reach it, as under a `ParamGuard`.
"""

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from revstep.core import cache, functorch, host_memory, profiling, torch_private, tracing
from revstep.core.specs import Cotangents, Leaves, Spec
from revstep.core.tensors import refuse_batched, version
from revstep.runtime import function, param_guard, replay, taping
from revstep.runtime.compile_error import CompileError
from revstep.runtime.loop import Loop, Mask
from revstep.runtime.replay import Pass, Replay, Values
from revstep.runtime.segments import Segment
from revstep.runtime.vjp import masked
from revstep.tape import options
from revstep.tape import plan as planning
from revstep.tape.memory import MemoryStore

# This bounds the step tables that a replay keeps.
_MOST_STEPS = 1024

# Larger parameters and xs are not worth a copy.
_MOST_COPIED_BYTES = 2**20

# The most passes of one loop that are captured. A reverse one is, for each form of its cotangents.
_MOST_PASSES = 8

_DEFAULT_TAPE = options.checked(None)

_shortcuts: cache.Table["Shortcut"] = cache.Table(64)


def run(loop: Loop, inputs: Leaves) -> Leaves:
    """`function.run`, by a shortcut if the loop has one."""
    shortcut = find(loop, inputs)
    return function.run(loop, inputs) if shortcut is None else shortcut.run(loop, inputs)


def find(loop: Loop, inputs: Leaves) -> "Shortcut | None":
    """That of a loop on such inputs, if it can be replayed and is short enough to gain."""
    if loop.steps > _MOST_STEPS or loop.ending or loop.watch or loop.progress or not is_possible():
        return None
    own = loop.replay_key()
    if own is None or (loop.tape is not _DEFAULT_TAPE and loop.tape != _DEFAULT_TAPE):
        return None
    context = (torch.is_grad_enabled(), torch.get_num_threads())
    key = (own, loop.steps, loop.kept, context, *map(replay.form, inputs))
    if (found := _shortcuts.get(key)) is not None:
        return found
    sizes = [leaf.nbytes for leaf in inputs]
    if sum(sizes[loop.state_count :]) > _MOST_COPIED_BYTES:
        return None
    if loop.steps * sum(sizes[: loop.state_count]) > planning.SURELY_FITS:
        return None  # its plan depends on how much memory is free
    return _shortcuts.put(key, Shortcut(tuple(map(functorch.needs_grad, inputs))))


def is_possible() -> bool:
    """Whether no mode or hook is open that would expect to see a pass's own calls and tensors."""
    if torch_private.function_mode_count() or torch_private.dispatch_mode_count():
        return False
    return not torch_private.has_saved_tensor_hooks()


class _Layout:
    """Where a plan's stacks, and then the copies of the parameters, lie in their block."""

    def __init__(self, plan: planning.Plan, params: Leaves) -> None:
        self.plan = plan
        stacks = [spec._replace(shape=(plan.capacity, *spec.shape)) for spec in plan.stored]
        self._specs = [*stacks, *map(Spec.of, params)]
        padded = (spec.nbytes + -spec.nbytes % host_memory.ALIGNMENT for spec in self._specs)
        *self._starts, self.size = itertools.accumulate(padded, initial=0)

    def views(self, block: Tensor) -> taping.Saved:
        views = []
        for start, spec in zip(self._starts, self._specs, strict=True):
            views.append(block[start : start + spec.nbytes].view(spec.dtype).view(spec.shape))
        count = len(self.plan.stored)
        return taping.Saved(tuple(views[:count]), tuple(views[count:]), ())


class Shortcut:
    """What is the same at every call of one short loop.

    Attributes:
        needs_grad: For each of its inputs.
        constant: The places of the outputs that depend on nothing that needs a gradient.
    """

    def __init__(self, needs_grad: Mask) -> None:
        self.needs_grad = needs_grad
        self.constant: list[int] = []
        self._is_taped = any(needs_grad)
        self._has_run = False
        self._layout: _Layout | None = None
        self._replays: dict[Hashable, Replay | None] = {}  # None for a pass that has none

    def run(self, loop: Loop, inputs: Leaves) -> Leaves:
        """The loop's outputs, with an autograd graph if any needs a gradient."""
        outputs: Leaves
        try:
            if self._layout is not None:
                outputs = _ReplayedLoop.apply(self, loop, *inputs)
                return outputs
            if self._has_run and not self._is_taped:
                return tuple(self._take(None, self._untaped, loop, inputs))
            if self._has_run and self._lay_out(loop, inputs):
                return self.run(loop, inputs)
        except CompileError:
            pass  # it comes again below, where there is a fallback
        outputs = function.run(loop, inputs)
        self._has_run = True
        return outputs

    def forward(self, loop: Loop, inputs: Leaves) -> tuple[Values, Tensor]:
        """The outputs, and the block for the reverse pass. Gradients must be off."""
        assert self._layout is not None
        block = host_memory.allocate(self._layout.size)
        return self._take(None, self._taped, loop, (*inputs, block)), block

    def reverse(self, loop: Loop, block: Tensor, cotangents: Cotangents) -> Values:
        """The gradients of the inputs. Gradients must be off."""
        name = (torch.get_num_threads(), *map(replay.form, cotangents))
        return self._take(name, self._reverse, loop, (block, *cotangents))

    def recorded(self, loop: Loop, block: Tensor) -> tuple[taping.Recording, taping.Saved]:
        """A forward pass as `function` would have left it."""
        assert self._layout is not None
        recording = taping.Recording(loop, self.needs_grad, [Segment(self._layout.plan, None, 0)])
        return recording, self._layout.views(block)

    def _lay_out(self, loop: Loop, inputs: Leaves) -> bool:
        """Plan the block, unless a reverse pass would write into the tape."""
        with torch.no_grad():
            stepper = loop.forward(inputs, self.needs_grad)
            plan = taping.plan_tape(loop, stepper, inputs[: loop.state_count])
        if plan.capacity == plan.steps:
            self._layout = _Layout(plan, inputs[loop.state_count :])
        return self._layout is not None

    def _take(
        self, name: Hashable, method: Callable[[Loop, Values], Values], loop: Loop, inputs: Values
    ) -> Values:
        """`method(loop, inputs)`, which is the pass of this name."""
        known = self._replays.get(name)
        if known is not None:
            with profiling.span("forward" if name is None else "backward", loop.name):
                replayed = known(inputs, loop.numbers())
            if replayed is not None:
                return replayed
        take: Pass = functools.partial(method, loop)
        with torch.no_grad():
            if name in self._replays or len(self._replays) >= _MOST_PASSES:
                return take(inputs)
            results, self._replays[name] = replay.capture(take, inputs, loop.numbers())
        return results

    def _untaped(self, loop: Loop, inputs: Values) -> Values:
        return function.run(loop, tuple(inputs))

    def _taped(self, loop: Loop, tensors: Values) -> Values:
        inputs = tuple(tensors[:-1])
        recording, (stacks, copies, _) = self.recorded(loop, tensors[-1])
        for copy, param in zip(copies, inputs[loop.state_count :], strict=True):
            copy.copy_(param)
        stepper = loop.forward(inputs, self.needs_grad)
        plan = recording.segments[0].plan
        with profiling.span("forward", loop.name):
            outcome = taping.record(stepper, plan, MemoryStore(stacks), 0, inputs)
        constant = set(map(id, outcome.constant))
        self.constant = [i for i, leaf in enumerate(outcome.outputs) if id(leaf) in constant]
        return outcome.outputs

    def _reverse(self, loop: Loop, tensors: Values) -> Values:
        gradients = taping.reverse(*self.recorded(loop, tensors[0]), tuple(tensors[1:]))
        return masked(gradients, self.needs_grad)


class _ReplayedLoop(torch.autograd.Function):
    """The graph's node for a loop that has a shortcut."""

    @staticmethod
    def forward(ctx: Any, shortcut: Shortcut, loop: Loop, *inputs: Tensor) -> Leaves:
        outputs, block = shortcut.forward(loop, inputs)
        ctx.call = shortcut, loop
        ctx.inputs = function.Inputs(inputs, list(map(version, inputs)))
        ctx.save_for_backward(block, *inputs[loop.state_count :])
        if shortcut.constant:
            ctx.mark_non_differentiable(*(outputs[place] for place in shortcut.constant))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @tracing.untraceable_backward
    def backward(ctx: Any, *cotangents: Tensor | None) -> Cotangents:
        shortcut, loop = ctx.call
        given = [cotangent for cotangent in cotangents if cotangent is not None]
        refuse_batched(*given)
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        block, *params = ctx.saved_tensors  # a parameter that has been changed is an error here
        inputs = ctx.inputs
        if not torch_private.backward_retains_graph():
            ctx.inputs = None
        transformed = function.is_backward_transformed()
        if not transformed and is_possible():
            try:
                return None, None, *shortcut.reverse(loop, block, cotangents)
            except CompileError:
                pass  # it comes again below, where there is a fallback
        with torch.no_grad(), functorch.outside_transforms():
            recording, saved = shortcut.recorded(loop, block)
            if transformed:
                for param, copy in zip(params, saved.params, strict=True):
                    param_guard.require_unchanged(param, copy)
        gradients = function.backward(recording, saved, inputs, cotangents, shortcut.needs_grad)
        return None, None, *gradients
