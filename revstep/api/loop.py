"""The public loops over a user's own step."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from revstep.api import inner, inner_loops, promises, selection, sharded
from revstep.api.settings import Settings
from revstep.compiler.executor.compiled_call import CompiledCall
from revstep.compiler.executor.compiling import try_compile
from revstep.compiler.executor.express import Request
from revstep.compiler.executor.solves.failures import ConvergenceError
from revstep.core import backends, checks, errors, functorch, profiling, tracing
from revstep.core.backends import Backend, untraced
from revstep.core.errors import BackendUnavailableError, InvalidTraceError
from revstep.core.specs import Leaves
from revstep.eager import loop as eager_loop
from revstep.eager import observer, plain, transformed
from revstep.eager.substitution import Substitution
from revstep.monitor import origins
from revstep.monitor.options import Monitor
from revstep.monitor.watcher import watcher_for
from revstep.runtime import shape_inference
from revstep.runtime.call import Call, CallInputs, Tree
from revstep.runtime.ending import FailedCheck
from revstep.runtime.kept import ALL
from revstep.runtime.loop import Watcher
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
    monitor: Monitor | None = None,
) -> _State:
    """`for _ in range(steps): state = step(state, *args)`, with a compact tape for its gradients.

    Everything that `step` uses and that requires a gradient gets one, whether it is passed or
    captured. `step` runs again in the backward pass, so it must have no side effects, apart from
    drawing PyTorch's random numbers. It may update its state in place, which starts as a copy.

    Args:
        step: A function, closure, partial or module.
        state: A tensor, or nested tuples, lists, dicts and dataclasses of tensors. `step` must
            keep its structure, shapes and dtypes.
        args: Passed to every step. They may nest, and hold plain Python values.
        steps: How many steps to take.
        tape: How much to store, where, and how precisely. By default, what fits.
        backend: "triton", "c" or "torch" runs that back end or raises. "auto" warns once if it
            must use PyTorch.
        progress: Show a bar for each pass.
        strong_zero: Keep a zero cotangent zero through an infinite or NaN partial derivative.
            Only fused steps can; for any other it is an error.
        monitor: Callbacks on the state and its cotangent, or a check for NaNs.
    """
    settings = Settings(tape, backend, progress, strong_zero, monitor)
    result: _State = untraced(_run)(step, state, None, args, settings, steps)
    return result


def scan(
    step: Callable[..., tuple[_State, Any]],
    state: _State,
    xs: Any,
    *args: Any,
    steps: int | None = None,
    every: int = 1,
    at: Iterable[int] | None = None,
    reverse: bool = False,
    tape: Tape | None = None,
    backend: Backend = "auto",
    progress: bool = False,
    strong_zero: bool = False,
    monitor: Monitor | None = None,
) -> tuple[_State, Any]:
    """`loop` with an input and an output at each step: `state, y = step(state, xs[t], *args)`.

    Args:
        xs: Tensors, nested as `state` may be, with one entry per step along their first axis.
            Or None, with `steps`.
        every: Keep the outputs of steps `every`, 2·`every`, ..., counting from 1.
        at: Or keep those of these steps, which count likewise, and stack them in this order.
        reverse: Take `xs` from last to first, and stack the outputs so that each lines up with its
            x, as `jax.lax.scan` does. `every` and `at` still count the steps as they are taken.

    Returns:
        The last state, and the kept outputs stacked along a new first axis. Those are None if `y`
        is None or there are no steps.
    """
    every = checks.integer("every", every, least=1)
    settings = Settings(tape, backend, progress, strong_zero, monitor)
    run = untraced(_run_reversed if checks.flag("reverse", reverse) else _run)
    result: tuple[_State, Any] = run(step, state, xs, args, settings, steps, every=every, at=at)
    return result


def _run(
    step: Callable[..., Any],
    state: object,
    xs: object,
    args: tuple[object, ...],
    settings: Settings,
    steps: int | None,
    *,
    every: int | None = None,
    at: Iterable[int] | None = None,
    is_reversed: bool = False,
) -> Any:
    """`scan`, or `loop` if `every` is None."""
    ys = None if every is None else selection.checked(every, at)
    step, promise = promises.unwrap(step)
    if sharded.is_sharded(state):
        return sharded.run(step, state, xs, args, settings, steps, ys, is_reversed=is_reversed)
    request = None
    if promise is not None and settings.are_defaults() and (ys is None or ys.order is None):
        counts = (steps, None if ys is None else ys.kept)
        request = Request.of(promise, state, xs, settings.backend, counts)
        if request is not None and (found := request.run(step, promise.instance, args)):
            return found[0]
    call = Call(step, scanning=ys is not None, kept=ALL if ys is None else ys.kept, promise=promise)
    call.is_reversed = is_reversed
    inputs = call.bind(state, xs, args, steps)
    if ys is None:
        return run_call(call, inputs, settings, request)
    ys.check_count(call.steps)
    last, stacks = run_call(call, inputs, settings, request)
    return last, ys.arranged(stacks)


def _run_reversed(
    step: Callable[..., Any],
    state: object,
    xs: object,
    *rest: Any,
    every: int,
    at: Iterable[int] | None,
) -> tuple[Any, Any]:
    """`scan` from the last x to the first. Outputs that `at` lists stay in its order."""
    if sharded.is_sharded(state):  # each rank turns its own shards around
        last, ys = _run(step, state, xs, *rest, every=every, at=at, is_reversed=True)
        return last, ys
    last, ys = _run(step, state, _flipped("xs", xs), *rest, every=every, at=at, is_reversed=True)
    return last, _flipped("y", ys) if at is None else ys


def _flipped(name: str, stacks: object) -> Any:
    """A leaf with no axes is left for the scan to refuse."""
    form = Tree(name, stacks)
    return form.unflatten(tuple(x.flip(0) if x.ndim else x for x in form.flatten(stacks)))


def run_call(
    call: Call, inputs: CallInputs, settings: Settings, request: Request | None = None
) -> Any:
    """What the user gets from a call that has been bound to `inputs`.

    If it came as a `request`, the next one like it may be spared this.
    """
    settings.check()
    tape = options.checked(settings.tape)
    if inner.is_in_step():
        public = scan if call.scanning else loop
        found = inner_loops.run_loop(public, call, inputs, settings, run_call)
        if found is not None:
            return call.result(found)
    if shape_inference.is_running():
        outputs = plain.example_outputs(call, inputs.state, inputs.xs)
        return call.result(outputs)
    watcher = watcher_for(settings.monitor, call, inputs)
    if _must_unroll(call, settings):
        outputs = plain.unrolled(call, inputs, show_progress=settings.progress)
    else:
        with tracing.outside_selective_checkpoints():
            outputs = _execute(call, inputs, tape, settings, request, watcher)
    return call.result(outputs)


def _must_unroll(call: Call, settings: Settings) -> bool:
    """Whether the caller has to see every PyTorch call. It warns or raises as a fallback does."""
    if tracing.is_recording():
        if settings.strong_zero:
            raise BackendUnavailableError(
                "strong_zero=True needs a fused step, and a tracer cannot see kernels; decorate "
                "the function that calls the loop with revstep.custom_op"
            )
        backends.unroll(settings.backend, call.device)
        return True
    if origins.is_tracking():
        return True
    # If this loop is inside a step that is being transformed, only PyTorch's own calls get the
    # substitutes for that step's captured tensors.
    return Substitution.is_lifting() and not settings.strong_zero


def _execute(
    call: Call,
    inputs: CallInputs,
    tape: Tape,
    settings: Settings,
    request: Request | None,
    watcher: Watcher,
) -> Leaves:
    """The loop's outputs, from the fastest executor that can give them."""
    backend, progress, strong_zero = settings.backend, settings.progress, settings.strong_zero
    in_pytorch: dict[str, Any] = {"tape": tape, "show_progress": progress, "watcher": watcher}
    eager_loop.keep_heap_between_steps()
    with tracing.outside_saved_tensor_hooks(), profiling.span("trace", call.name()):
        compilation = try_compile(call, inputs, backend, strong_zero=strong_zero)
    fused = compilation.fused
    if fused is not None:
        _announce_unfused(fused, backend)
        if request is not None and compilation.reuse is not None:
            request.remember(fused, compilation.reuse)
        has_failed_check = False
        try:
            outputs = fused.run(backend, tape=tape, progress=progress, watcher=watcher)
            observer.digest_as_one_call(outputs, inputs.flat(), call.steps)
            return outputs
        except InvalidTraceError as error:  # a traced step has no side effects, so it can restart
            backends.fall_back(backend, str(error))
        except FailedCheck:
            has_failed_check = True
        except ConvergenceError:
            if not fused.traced.has_checks:
                raise
            # Checks are read when the loop ends, so one that guards the solve may have failed.
            has_failed_check = True
        if has_failed_check:  # the step itself should raise
            inputs = call.for_eager(inputs)
            outputs = eager_loop.run(call, inputs, (), **in_pytorch)
            required = fused.backend if strong_zero else backend
            backends.fall_back(required, "one of the step's checks failed, and it went on")
            return outputs
    inputs = call.for_eager(inputs)
    if not functorch.in_transform_or_forward_ad():
        return eager_loop.run(call, inputs, compilation.taken, **in_pytorch)
    if compilation.side_effect:
        transformed.refuse_side_effect(compilation.side_effect)
    return transformed.run(call, inputs, **in_pytorch)


def _announce_unfused(fused: CompiledCall, backend: Backend) -> None:
    """Warn of what stays in PyTorch. For a named back end, it is an error if everything does."""
    if fused.no_kernels:
        backends.fall_back(backend, fused.no_kernels)
    elif fused.unfused and backend == "auto":
        errors.warn_once(
            f"part of this step runs in plain PyTorch, and the rest is fused (naming the back end "
            f"asks for that without this warning): {fused.unfused}"
        )
