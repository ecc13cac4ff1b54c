"""One call of a loop whose step has been traced and compiled, from which its `Loop` is made."""

import functools
from typing import Any, NamedTuple

import torch

from revstep.compiler.executor.compiled import CompiledLoop
from revstep.compiler.executor.complex_leaves import ComplexLeaves, real_specs
from revstep.compiler.executor.fallback import Fallback, run_trace
from revstep.compiler.executor.noise import Noise, drawing_step
from revstep.compiler.executor.partial.loop import PartialLoop
from revstep.compiler.executor.parts import CompiledTrace, compile_trace
from revstep.compiler.executor.transposed import Transposer
from revstep.compiler.executor.workspace import Constants
from revstep.compiler.frontend import obstacles, rewrites
from revstep.compiler.frontend.instructions import Trace
from revstep.compiler.frontend.tracing import TraceResult
from revstep.compiler.pipeline import CompiledStep
from revstep.core import functorch
from revstep.core.backends import Backend
from revstep.core.errors import Unsupported
from revstep.core.specs import Leaves, Spec
from revstep.core.tensors import as_real
from revstep.eager.loop import EagerLoop
from revstep.runtime import context, transforms
from revstep.tape.options import Tape


class CompiledCall(NamedTuple):
    """A traced call, with its forward kernels generated.

    Attributes:
        traced: The trace, and the values that this call gives its inputs.
        code: The trace as one compiled step, or as parts.
        backend: The one that the kernels are for.
        inputs: The loop's: the state, the generators' states if the step draws between its parts,
            xs, and the trace's parameters.
        complex_leaves: Which of those, and of its outputs, are real views of the user's, if any.
        transposer: What took those to the kernels' layout, if that is not the user's.
        unfused: The user's calls that stay in PyTorch, if any do.
        no_kernels: Why all of the step runs in PyTorch, if it does.
    """

    traced: TraceResult
    code: CompiledTrace
    backend: Backend
    inputs: Leaves
    complex_leaves: ComplexLeaves | None
    transposer: Transposer | None
    unfused: str | None
    no_kernels: str | None

    def loop(self, requested: Backend, *, tape: Tape, progress: bool) -> CompiledLoop | PartialLoop:
        """The loop to run on `inputs`, for a user who asked for the back end `requested`."""
        call = self.traced.call
        trace = self.traced.trace
        xs_count = len(call.xs.specs)
        split = self.code.split
        constants = Constants(self.traced.scalars, self.traced.objects)
        autocast = context.current_autocast({"cpu", trace.device.type})
        settings: dict[str, Any] = {
            "state_count": (split.rest if split else trace).leaves,
            "xs_count": xs_count,
            "steps": call.steps,
            "every": call.every,
            "tape": tape,
            "progress": progress,
        }
        step = functools.partial(run_trace, trace, constants, xs_count)
        noise = None
        if split is not None:
            states = self.traced.rng_states
            noise = Noise(trace, split, constants, states, steps=call.steps, tape=tape)
            step = functools.partial(drawing_step, step, split.rest.leaves, list(states))
        state_specs, y_specs = self.traced.state_specs(), call.y.specs if call.y else ()
        if self.complex_leaves is not None:
            step = functools.partial(self.complex_leaves.step, step)
            state_specs, y_specs = real_specs(state_specs), real_specs(y_specs)
        if self.transposer is not None:
            step = functools.partial(self.transposer.step, step)
            state_specs = self.transposer.state_specs()
            with functorch.outside_transforms():
                objects = self.transposer.transposition.objects(constants.objects)
            constants = constants._replace(objects=objects)
        in_pytorch = functools.partial(EagerLoop, **settings, step=step, autocast=autocast)
        if noise is not None:
            in_pytorch = functools.partial(in_pytorch, rng_replay=noise.replay(trace.device))
        # Only kernels implement strong_zero, so it binds as a named back end does.
        required = self.backend if self.traced.strong_zero else requested
        settings["fallback"] = Fallback(in_pytorch, required)
        settings["constants"] = constants
        settings["y_specs"] = y_specs
        if self.code.whole is not None:
            return CompiledLoop(
                **settings, code=self.code.whole, state_specs=state_specs, noise=noise
            )
        assert self.code.program is not None
        return PartialLoop(**settings, program=self.code.program, autocast=autocast)

    def run(self, requested: Backend, *, tape: Tape, progress: bool) -> Leaves | None:
        """The last state and the ys. The generators are left as the plain loop leaves them.

        If one of the step's checks has failed it gives None, and leaves them as they were.
        """
        loop = self.loop(requested, tape=tape, progress=progress)
        outputs = transforms.run(loop, self.inputs)
        if self.transposer is not None:
            outputs = self.transposer.outputs(outputs)
        if self.complex_leaves is not None:
            outputs = self.complex_leaves.restored(outputs)
        own = len(self.traced.call.state.specs)
        if self.traced.has_checks:
            if not outputs[own]:
                return None
            outputs = outputs[:own] + outputs[own + 1 :]
        if isinstance(loop, CompiledLoop):
            if loop.noise is not None:
                loop.noise.advance_generators()
            return outputs
        generators = self.traced.rng_states
        end = own + len(generators)
        with functorch.outside_transforms():
            for generator, state in zip(generators, outputs[own:end], strict=True):
                generator.set_state(functorch.example_value(state).clone())
        return outputs[:own] + outputs[end:]


def compile_call(
    traced: TraceResult, state: Leaves, xs: Leaves, backend: Backend, *, may_transpose: bool
) -> CompiledCall:
    """Compile a trace, and generate the kernels that most of its forward steps will run.

    Raises Unsupported if no part of the step is worth a kernel, unless a transform is open. Any
    trace is of use to one of those, since it knows all that the step captures.
    """
    trace = traced.trace
    code = compile_trace(trace, backend, traced.strong_zero, may_transpose)
    if code.split is not None:
        trace = code.split.rest
    unfused = _describe_unfused(traced, code.unfused)
    fused_parts = code.program.compiled_parts() if code.program else []
    _check_determinism([code.whole] if code.whole else [p.code for p in fused_parts], trace)
    no_kernels = None
    if code.whole is not None:
        every_step_has_y = traced.call.every == 1 and len(trace.results) > trace.leaves
        code.whole.forward(every_step_has_y).check()
    elif traced.strong_zero:
        raise Unsupported(_why_not_whole(unfused))
    elif not fused_parts:
        no_kernels = _why_not_whole(unfused)
        if not functorch.in_transform_or_forward_ad():
            raise Unsupported(no_kernels)
    for part in fused_parts:
        part.code.forward(True).check()
    rng_states = () if code.split else traced.rng_states.values()
    inputs = (*traced.with_checks(state), *rng_states, *xs, *traced.params)
    complex_leaves = None if code.whole is None else ComplexLeaves.of(trace, inputs)
    if complex_leaves is not None:
        inputs = tuple(map(as_real, inputs))
    transposer = None
    if code.transposition is not None:
        state_specs = real_specs(traced.state_specs())
        params = real_specs(tuple(map(Spec.of, traced.params)))
        transposer = Transposer(code.transposition, state_specs, len(xs), params)
        inputs = transposer.inputs(inputs)
    return CompiledCall(
        traced, code, backend, inputs, complex_leaves, transposer, unfused, no_kernels
    )


def _check_determinism(steps: list[CompiledStep], trace: Trace) -> None:
    uses_atomics = trace.device.type == "cuda" and any(step.computes_indices for step in steps)
    if uses_atomics and torch.are_deterministic_algorithms_enabled():
        raise Unsupported(
            "it computes indices, where a GPU's kernels add in no fixed order",
            "turn off torch.use_deterministic_algorithms",
        )


def _why_not_whole(unfused: str | None) -> str:
    return (
        unfused or "a leaf of the state or y is empty, or has a device or dtype that kernels lack"
    )


def _describe_unfused(traced: TraceResult, unfused: dict[int, Unsupported]) -> str | None:
    """A line for each of the user's calls behind the instructions that cannot be fused."""
    refusals = rewrites.for_calls(traced.trace, traced.sites, unfused)
    return str(obstacles.joined(refusals)) if refusals else None
