"""The public loop whose count of steps depends on its state."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from revstep.api import inner, inner_loops, promises, sharded
from revstep.api.loop import run_call
from revstep.api.settings import Settings
from revstep.compiler.executor.express import Request
from revstep.core import backends, checks, devices, functorch, tracing
from revstep.core.backends import Backend, untraced
from revstep.core.errors import BackendUnavailableError
from revstep.monitor.options import Monitor
from revstep.monitor.watcher import check_without_steps
from revstep.runtime import shape_inference
from revstep.runtime.call import Call, CallInputs, Promise
from revstep.runtime.ending import any_true, refuse_to_go_on
from revstep.runtime.while_call import MemberCall, WhileCall, as_condition, evaluate
from revstep.tape.options import Tape

_State = TypeVar("_State")

_PYTHON_CONDITION = (
    "cond returns a Python {}, which kernels cannot evaluate; return a tensor, joining tests with "
    "& and | in the place of `and` and `or`"
)


def while_loop(
    cond: Callable[..., Any],
    step: Callable[..., _State],
    state: _State,
    *args: Any,
    max_steps: int | None = None,
    tape: Tape | None = None,
    backend: Backend = "auto",
    progress: bool = False,
    strong_zero: bool = False,
    monitor: Monitor | None = None,
) -> _State:
    """`while cond(state, *args): state = step(state, *args)`, with a tape for its gradients.

    The gradient is that of the steps which were taken, as it is for the plain loop. Under
    `torch.vmap` each member stops at its own step.

    Args:
        cond: Returns a tensor with one value. It is fused with the step.
        step: As in `loop`, and so are `state` and `args`.
        max_steps: Raise RuntimeError if `cond` still holds after so many steps.
        tape: By default it grows as needed. With a budget, checkpoints are chosen as the loop runs.
        backend: As in `loop`, and so are the rest.
    """
    settings = Settings(tape, backend, progress, strong_zero, monitor)
    result: _State = untraced(_run)(cond, step, state, args, settings, max_steps)
    return result


def _run(
    cond: Callable[..., Any],
    step: Callable[..., Any],
    state: object,
    args: tuple[object, ...],
    settings: Settings,
    max_steps: int | None,
) -> Any:
    if not callable(cond):
        raise TypeError(f"cond must be callable, got {type(cond).__name__}; it comes first")
    if not callable(step):
        raise TypeError(f"step must be callable, got {type(step).__name__}; it comes after cond")
    limit = checks.MAX_STEPS
    if max_steps is not None:
        limit = min(limit, checks.integer("max_steps", max_steps))
    step, step_promise = promises.unwrap(step)
    cond, cond_promise = promises.unwrap(cond)
    promise = _joint(step_promise, cond_promise)
    settings.check()
    backends.check_name(settings.backend)
    if sharded.is_sharded(state):
        return sharded.run_while(cond, step, state, args, settings, limit)

    call = WhileCall(step, promise)
    inputs = call.bind(state, None, (*args, cond), limit)
    if inner.is_in_step():
        found = inner_loops.run_while(while_loop, call, inputs, settings)
        if found is not None:
            return call.state.unflatten(found)
    if shape_inference.is_running():
        return call.state.unflatten(inputs.state)
    _check_context(call)

    first = evaluate(cond, call.state, state, args)
    starts = as_condition(first)
    if not any_true(starts):
        backends.select(settings.backend, call.device, lambda name: None)
        check_without_steps(settings.monitor, call, inputs)
        return call.state.unflatten(inputs.state)
    if not limit:
        refuse_to_go_on(limit)
    if not isinstance(first, Tensor):
        settings = _in_pytorch(settings, _PYTHON_CONDITION.format(type(first).__name__))
    if functorch.in_vmap():
        return _run_members(call, inputs, starts, settings)

    request = None
    if promise is not None and settings.are_defaults():
        request = Request.of(promise, state, None, settings.backend, (limit, None))
        if request is not None and (found := request.run(step, promise.instance, call.args)):
            return found[0]
    return run_call(call, inputs, settings, request)


def _run_members(whole: WhileCall, inputs: CallInputs, starts: Tensor, settings: Settings) -> Any:
    """The loop under `vmap`, of whose members those in `starts` take a first step."""
    call = MemberCall(whole.step, whole.state, starts)
    arguments = whole.arguments(tuple(map(call.only_if_started, inputs.args)))
    members = (*map(call.only_if_started, inputs.state), *inputs.state, starts.to(whole.device))
    return run_call(call, call.bind(members, None, tuple(arguments), whole.steps), settings)


def _joint(step: Promise | None, cond: Promise | None) -> Promise | None:
    """A trace has both functions in it, so it can be reused only if both are promised."""
    if step is None or cond is None:
        return None
    return step._replace(variant=(step.variant, cond.owner, id(cond.instance), cond.variant))


def _check_context(call: Call) -> None:
    """Raise if the caller is recording a fixed list of operations."""
    if tracing.is_recording():
        raise NotImplementedError(
            "a tracer such as make_fx, export or linearize cannot follow while_loop, whose count "
            "of steps depends on values; decorate the function that calls it with revstep.custom_op"
        )
    if devices.is_capturing(call.device):
        devices.refuse_capture(
            "the host must read its condition", "use revstep.loop, with a count of steps"
        )


def _in_pytorch(settings: Settings, reason: str) -> Settings:
    """The settings for a loop that cannot be fused, after a warning or an error."""
    if settings.strong_zero:
        raise BackendUnavailableError(f"strong_zero=True needs a fused step, and {reason}")
    if settings.backend != "torch":
        backends.fall_back(settings.backend, reason)
    return settings._replace(backend="torch")
