"""The public loops over a user's own step."""

from collections.abc import Callable
from typing import Any, TypeVar

from revstep import compiler
from revstep.core import backends, checks, errors, functorch, tracing
from revstep.core.backends import Backend, untraced
from revstep.core.errors import BackendUnavailableError
from revstep.core.specs import Leaves
from revstep.eager import loop as eager
from revstep.eager import plain
from revstep.eager import transformed as general_transformed
from revstep.eager.substitution import Substitution
from revstep.runtime import shape_inference, transforms
from revstep.runtime.call import Call, CallInputs
from revstep.tape import options
from revstep.tape.options import Tape

_State = TypeVar("_State")


def loop(
    step: Callable[..., _State],
    state: _State,
    *args: Any,
    steps: int,
    tape: Tape | None = None,
    backend: Backend = "auto",
    progress: bool = False,
    strong_zero: bool = False,
) -> _State:
    """`for _ in range(steps): state = step(state, *args)`, with a compact tape for its gradients.

    Everything that `step` uses and that requires a gradient gets one, whether it is passed or
    captured. `step` runs again in the backward pass, so it must leave its inputs and the world
    unchanged, apart from drawing PyTorch's random numbers.

    Args:
        step: A function, closure, partial or module.
        state: A tensor, or nested tuples, lists, dicts and named tuples of tensors. `step` must
            keep its structure, shapes and dtypes.
        args: Passed to every step. They may nest, and hold plain Python values.
        steps: How many steps to take.
        tape: How much to store, where, and how precisely. By default, what fits.
        backend: "triton", "c" or "torch" runs that back end or raises. "auto" warns once if it
            must use PyTorch.
        progress: Show a bar for each pass.
        strong_zero: Keep a zero cotangent zero through an infinite or NaN partial derivative.
            Only fused steps can; for any other it is an error.
    """
    call = untraced(_run)
    result: _State = call(
        step, state, None, args, steps, None, tape, backend, progress, strong_zero
    )
    return result


def scan(
    step: Callable[..., tuple[_State, Any]],
    state: _State,
    xs: Any,
    *args: Any,
    steps: int | None = None,
    every: int = 1,
    tape: Tape | None = None,
    backend: Backend = "auto",
    progress: bool = False,
    strong_zero: bool = False,
) -> tuple[_State, Any]:
    """`loop` with an input and an output at each step: `state, y = step(state, xs[t], *args)`.

    Args:
        xs: Tensors, nested as `state` may be, with one entry per step along their first axis.
            Or None, with `steps`.
        every: Keep the outputs of steps `every`, 2·`every`, ..., counting from 1.

    Returns:
        The last state, and the kept outputs stacked along a new first axis. Those are None if `y`
        is None or there are no steps.
    """
    every = checks.integer("every", every, least=1)
    result: tuple[_State, Any] = untraced(_run)(
        step, state, xs, args, steps, every, tape, backend, progress, strong_zero
    )
    return result


def _run(
    step: Callable[..., Any],
    state: object,
    xs: object,
    args: tuple[object, ...],
    steps: int | None,
    every: int | None,
    tape: Tape | None,
    backend: Backend,
    progress: bool,
    strong_zero: bool,
) -> Any:
    call = Call(step, scanning=every is not None, every=every or 1)
    inputs = call.bind(state, xs, args, steps)
    tape, progress = options.checked(tape), checks.flag("progress", progress)
    strong_zero = checks.flag("strong_zero", strong_zero)
    if shape_inference.is_running():
        return call.result(plain.example_outputs(call, inputs.state, inputs.xs))
    if tracing.is_recording():
        if strong_zero:
            raise BackendUnavailableError(
                "strong_zero=True needs a fused step, and a tracer cannot see kernels; decorate "
                "the function that calls the loop with revstep.custom_op"
            )
        backends.unroll(backend, call.device)
        return call.result(plain.unrolled(call, inputs.state, inputs.xs, show_progress=progress))
    if Substitution.is_lifting() and not strong_zero:
        # The outer step is being transformed, and only PyTorch's own calls get its stand-ins.
        return call.result(plain.unrolled(call, inputs.state, inputs.xs, show_progress=progress))
    with tracing.outside_selective_checkpoints():
        return call.result(_execute(call, inputs, tape, backend, progress, strong_zero))


def _execute(
    call: Call,
    inputs: CallInputs,
    tape: Tape,
    backend: Backend,
    progress: bool,
    strong_zero: bool,
) -> Leaves:
    """The last state and the kept outputs, from the fastest stepper that can give them."""
    eager.keep_heap_between_steps()
    with tracing.outside_saved_tensor_hooks():
        compiled = compiler.try_compile(call, inputs, backend, strong_zero=strong_zero)
    fused = compiled.fused
    if fused is not None and fused.no_kernels:
        backends.fall_back(backend, fused.no_kernels)
    elif fused is not None and fused.unfused and backend == "auto":
        errors.warn_once(
            f"part of this step runs in plain PyTorch, and the rest is fused (naming the back end "
            f"asks for that without this warning): {fused.unfused}"
        )
    transformed = functorch.in_transform_or_forward_ad()
    if fused is not None:
        system = fused.loop(tape, progress, backend)
        return transforms.run(system, fused.inputs) if transformed else system.run(fused.inputs)
    if transformed:
        if compiled.side_effect:
            general_transformed.refuse_side_effect(compiled.side_effect)
        return general_transformed.run(call, inputs, tape=tape, show_progress=progress)
    return eager.run(call, inputs, compiled.taken, tape=tape, show_progress=progress)
