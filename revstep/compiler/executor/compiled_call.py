"""One call of a loop whose step has been traced and compiled, from which its `Loop` is made."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from revstep.compiler.executor.adapters import (
    Adapter,
    ChecksLeaf,
    GeneratorLeaves,
    NoiseAhead,
    Side,
)
from revstep.compiler.executor.compiled import CompiledLoop
from revstep.compiler.executor.complex_leaves import ComplexLeaves, real_specs
from revstep.compiler.executor.fallback import Fallback, run_trace
from revstep.compiler.executor.noise import Noise, refuse_to_draw_again
from revstep.compiler.executor.open_steppers import OpenPartialLoop
from revstep.compiler.executor.partial.loop import PartialLoop
from revstep.compiler.executor.parts import CompiledTrace, compile_trace
from revstep.compiler.executor.transposed import Transposer
from revstep.compiler.executor.workspace import Constants
from revstep.compiler.frontend import obstacles, rewrites
from revstep.compiler.frontend.instructions import Trace
from revstep.compiler.frontend.tracing import TraceResult
from revstep.compiler.pipeline import CompiledStep
from revstep.core import devices, functorch
from revstep.core.backends import Backend
from revstep.core.errors import Unsupported
from revstep.core.specs import Cotangents, Leaves, Spec
from revstep.eager.loop import EagerLoop
from revstep.runtime import context, transforms
from revstep.runtime.loop import UNWATCHED, Watcher
from revstep.tape.options import Tape


class CompiledCall(NamedTuple):
    """A traced call, with its forward kernels generated.

    Attributes:
        traced: The trace, and the values that this call gives its inputs.
        code: The trace as one compiled step, or as parts.
        backend: The one that the kernels are for.
        inputs: The loop's.
        adapters: What took the user's state and xs, and the trace's parameters, to those.
        unfused: The user's calls that stay in PyTorch, if any do.
        no_kernels: Why all of the step runs in PyTorch, if it does.
    """

    traced: TraceResult
    code: CompiledTrace
    backend: Backend
    inputs: Leaves
    adapters: list[Adapter]
    unfused: str | None
    no_kernels: str | None

    def loop(self, requested: Backend, *, tape: Tape, progress: bool) -> CompiledLoop | PartialLoop:
        """The loop to run on `inputs`, for a user who asked for the back end `requested`."""
        traced, code = self.traced, self.code
        call, trace = traced.call, traced.trace
        xs_count = len(call.xs.specs)
        constants = Constants(traced.scalars, traced.objects)
        step = functools.partial(run_trace, trace, constants, xs_count)
        side = Side(call.state.specs, call.y.specs if call.y else (), constants, step)
        for adapter in self.adapters:
            side = adapter.inner(side)
        settings: dict[str, Any] = {
            "state_count": len(side.state),
            "xs_count": xs_count,
            **call.loop_settings(),
            "tape": tape,
            "progress": progress,
        }
        if call.ending is not None and traced.has_checks:
            call.ending.checks_leaf = len(call.state.specs)
        autocast = context.current_autocast({"cpu", trace.device.type})
        in_pytorch = functools.partial(EagerLoop, **settings, step=side.step, autocast=autocast)
        noise = None
        if code.split is not None:
            states = traced.rng_states
            noise = Noise(trace, code.split, constants, states, steps=call.steps, tape=tape)
            in_pytorch = functools.partial(in_pytorch, rng_replay=noise.replay(trace.device))
        # Only kernels implement strong_zero, so it binds as a named back end does.
        required = self.backend if traced.strong_zero else requested
        settings["fallback"] = Fallback(in_pytorch, required)
        settings["constants"] = side.constants
        settings["y_specs"] = side.y
        if code.whole is not None:
            return CompiledLoop(**settings, code=code.whole, state_specs=side.state, noise=noise)
        assert code.program is not None
        kind = PartialLoop if call.ending is None else OpenPartialLoop
        return kind(**settings, program=code.program, autocast=autocast)

    def run(
        self, requested: Backend, *, tape: Tape, progress: bool, watcher: Watcher = UNWATCHED
    ) -> Leaves:
        """The last state and the ys. The generators are left as the plain loop leaves them.

        If one of the step's checks has failed it raises FailedCheck, and leaves them as they were.
        """
        if devices.is_capturing(self.traced.trace.device):
            self._check_capture()
        loop = self.loop(requested, tape=tape, progress=progress)
        inputs = self.traced.call.guarded(self.inputs, loop.state_count)
        outputs = watcher.run(
            loop, inputs, transforms.run, functools.partial(_shown, self.adapters)
        )
        for adapter in reversed(self.adapters):
            outputs = adapter.outputs(outputs, loop)
        return outputs

    def _check_capture(self) -> None:
        """Refuse a call whose reverse pass could not go into the caller's CUDA graph."""
        differentiated = list(filter(functorch.needs_grad, self.inputs))
        if not all(devices.is_asynchronous(leaf.device) for leaf in differentiated):
            devices.refuse_capture(
                "a tensor on the CPU needs a gradient", "move it to the GPU, or detach it"
            )
        if differentiated and self.traced.rng_states and self.code.split is None:
            refuse_to_draw_again()


def _shown(adapters: list[Adapter], leaves: Cotangents) -> Cotangents:
    for adapter in reversed(adapters):
        leaves = adapter.shown(leaves)
    return leaves


def compile_call(
    traced: TraceResult, state: Leaves, xs: Leaves, backend: Backend, *, may_transpose: bool
) -> CompiledCall:
    """Compile a trace, and generate the kernels that most of its forward steps will run.

    Raises Unsupported if no part of the step is worth a kernel, unless a transform is open. Any
    trace is of use to one of those, since it knows all that the step captures.
    """
    code = compile_trace(traced.trace, backend, traced.strong_zero, may_transpose)
    trace = code.split.rest if code.split else traced.trace
    unfused = _describe_unfused(traced, code.unfused) if code.unfused else None
    fused_parts = code.program.compiled_parts() if code.program else []
    _check_determinism([code.whole] if code.whole else [p.code for p in fused_parts], trace)
    no_kernels = None
    if code.whole is not None:
        every_step_has_y = traced.call.kept.is_all and len(trace.results) > trace.leaves
        code.whole.forward(every_step_has_y).check()
    elif traced.strong_zero:
        raise Unsupported(_why_not_whole(code, unfused))
    elif code.program is None or not code.program.has_kernels():
        no_kernels = _why_not_whole(code, unfused)
        if not functorch.in_transform_or_forward_ad():
            raise Unsupported(no_kernels)
    for part in fused_parts:
        part.code.forward(True).check()

    inputs = (*state, *xs, *traced.params)
    adapters = list(_adapters(traced, code, trace, inputs))
    for adapter in adapters:
        inputs = adapter.inputs(inputs)
    return CompiledCall(traced, code, backend, inputs, adapters, unfused, no_kernels)


def _adapters(
    traced: TraceResult, code: CompiledTrace, trace: Trace, inputs: Leaves
) -> Iterator[Adapter]:
    """Generators come before checks, so that a failed check leaves them alone."""
    own = len(traced.call.state.specs)
    if code.split is not None:
        yield NoiseAhead(trace.leaves, tuple(traced.rng_states))
    elif traced.rng_states:
        yield GeneratorLeaves(own, traced.rng_states)
    if traced.has_checks:
        yield (checks := ChecksLeaf(own, trace.device))
        inputs = checks.inputs(inputs)
    if code.whole is not None and (complex_leaves := ComplexLeaves.of(trace, inputs)):
        yield complex_leaves
    if code.transposition is not None:
        state = real_specs(traced.state_specs())
        params = real_specs(tuple(map(Spec.of, traced.params)))
        yield Transposer(code.transposition, state, len(traced.call.xs.specs), params)


def _check_determinism(steps: list[CompiledStep], trace: Trace) -> None:
    uses_atomics = trace.device.type == "cuda" and any(step.computes_indices for step in steps)
    if uses_atomics and torch.are_deterministic_algorithms_enabled():
        raise Unsupported(
            "it computes indices, where a GPU's kernels add in no fixed order",
            "turn off torch.use_deterministic_algorithms",
        )


def _why_not_whole(code: CompiledTrace, unfused: str | None) -> str:
    """The reason for a message. `unfused` omits the calls that have kernels of their own."""
    if unfused:
        return unfused
    if code.unfused:
        return "it has a solve, or an inner loop that runs as a call of its own"
    return "a leaf of the state or y is empty, or has a device or dtype that kernels lack"


def _describe_unfused(traced: TraceResult, unfused: dict[int, Unsupported]) -> str | None:
    """A line for each of the user's calls behind the instructions that cannot be fused."""
    refusals = rewrites.for_calls(traced.trace, traced.sites, unfused)
    return str(obstacles.joined(refusals)) if refusals else None
