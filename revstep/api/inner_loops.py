"""`loop`, `scan` and `while_loop`, when they are called inside a step that is being traced.

Each is recorded as inner.py records any such call. If it cannot become a region of the step's
graph, the partial executor calls the `run` that it is given here, which makes it a loop of its own.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from revstep.api import inner
from revstep.api.promises import Promised
from revstep.compiler.frontend import interception
from revstep.compiler.frontend.inner_calls import Closure, InnerCall, LoopOptions
from revstep.compiler.frontend.tracer import Tracer, open_tracers
from revstep.core import backends, cache
from revstep.core.errors import BackendUnavailableError
from revstep.core.specs import Leaves, total_bytes
from revstep.eager import loop as eager_loop
from revstep.eager import plain
from revstep.runtime import rng
from revstep.runtime.call import Call, CallInputs, Promise, Tree
from revstep.runtime.kept import NONE
from revstep.runtime.while_call import WhileCall, as_condition
from revstep.tape import options as tape_options

# A loop of up to this many calls gets its real results from PyTorch sooner than it could be built.
_MOST_EAGER_CALLS = 10_000

# These are `Settings` and `run_call` of loop.py, which imports this module.
_Settings: TypeAlias = Any
_RunCall: TypeAlias = Callable[[Call, CallInputs, _Settings], Any]

# Makes one call of a loop with these settings, and gives its outputs.
_Attempt: TypeAlias = Callable[[_Settings], Leaves]

# The bodies of loops of which no part is worth a kernel.
_unfused_bodies = cache.weak_table()


class _Launch(NamedTuple):
    """How to make a loop's call anew: by `run_call`, or else by the public `while_loop`."""

    function: Callable[..., Any]
    settings: _Settings


def run_loop(
    public: Callable[..., Any],
    call: Call,
    inputs: CallInputs,
    settings: _Settings,
    run_call: _RunCall,
) -> Leaves | None:
    """The outputs of a `loop` or `scan` inside a traced step. None if it is to run as usual."""
    if not _is_recordable(public, call, inputs, settings, is_plain=type(call) is Call):
        return None
    if call.steps <= 1:
        return tuple(leaf.clone() for leaf in plain.unrolled(call, inputs, show_progress=False))
    count = len(inputs.state)

    def step(leaves: Leaves) -> Leaves:
        state, y = call(0, leaves[:count], leaves[count:], call.args, keep=True)
        return state + y

    roots, stacks_all = call.snapshot_roots(), call.kept.is_all
    first = inner.record_body(public, step, roots, inputs.state, inputs.xs, stacks_all=stacks_all)
    if not interception.is_followed():  # the step has been refused, and that call counts
        taken = [(first[:count], first[count:])]
        tape = tape_options.checked(settings.tape)
        return eager_loop.run(call, inputs, taken, tape=tape, show_progress=False)

    entries = call.kept.before(call.steps)
    stacks = (y._replace(shape=(entries, *y.shape)) for y in (call.y.specs if call.y else ()))
    options = _options(call, _Launch(run_call, settings))
    recorded = InnerCall(public, _run_traced_loop, options, (*call.state.specs, *stacks))
    attempt = functools.partial(_outputs, run_call, call, inputs)
    real = functools.partial(_real_outputs, attempt, call, settings)

    def repeated() -> Leaves:
        return (*first[:count], *(y.expand(entries, *y.shape) for y in first[count:]))

    return inner.record_call(recorded, 1, inputs.state + inputs.xs, real, repeated)


def run_while(
    public: Callable[..., Any], call: WhileCall, inputs: CallInputs, settings: _Settings
) -> Leaves | None:
    """The same for a `while_loop`, whose bodies are its condition and then its step."""
    if not _is_recordable(public, call, inputs, settings, is_plain=True):
        return None
    *args, cond = call.args
    assert callable(cond)
    form, roots = call.state, call.snapshot_roots()

    def holds(leaves: Leaves) -> Leaves:
        return (as_condition(cond(form.unflatten(leaves), *args)),)

    def attempt(state: Leaves, limit: int, given: _Settings) -> Leaves:
        options = {"max_steps": limit, **given._asdict()}
        return form.flatten(public(cond, call.step, form.unflatten(state), *args, **options))

    (first,) = inner.record_body(public, holds, roots, inputs.state)
    if not interception.is_followed():
        return None
    taken = _record_while_step(public, call, inputs, first)
    if not interception.is_followed():
        return None if taken is None else attempt(taken, call.steps - 1, settings)

    options = _options(call, _Launch(public, settings))._replace(kept=NONE, stops=True)
    recorded = InnerCall(public, _run_traced_while, options, form.specs)
    whole = functools.partial(attempt, inputs.state, call.steps)
    real = functools.partial(_real_outputs, whole, call, settings)
    return inner.record_call(recorded, 2, inputs.state, real, lambda: inputs.state)


def _record_while_step(
    public: Callable[..., Any], call: WhileCall, inputs: CallInputs, first: Tensor
) -> Leaves | None:
    """Returns the next state, unless the loop takes no step and so this call must leave no mark."""
    form, (*args, _) = call.state, call.args
    mode = inner.top_mode()
    with inner.outside_top_mode():
        is_real = isinstance(mode, Tracer) and mode.results_are_real and mode.has_values
        is_extra = is_real and not (call.steps and first)
        generators = rng.Generators(inputs.devices() if is_extra else ())
        before = generators.get_states()

    def step(leaves: Leaves) -> Leaves:
        return form.flatten(call.step(form.unflatten(leaves), *args))

    try:
        taken = inner.record_body(public, step, call.snapshot_roots(), inputs.state)
    except Exception as error:
        if not is_extra:
            raise
        why = f"its step raises {type(error).__name__} on a state at which it stops"
        mode.refuse_inner(public, why, "make the step safe there, as by clamping an index")
    if not is_extra:
        return taken
    with inner.outside_top_mode():
        generators.set_states(before)
    return None


def _is_recordable(
    public: Callable[..., Any],
    call: Call,
    inputs: CallInputs,
    settings: _Settings,
    *,
    is_plain: bool,
) -> bool:
    """Whether a loop can be an instruction. If not, it may refuse the step."""
    if interception.is_followed() and settings.backend != "auto":
        backends.select(settings.backend, call.device, lambda name: None)
    mode = inner.top_mode()
    if not is_plain:
        why, hint = "it is a loop inside the step", "write it with revstep.loop"
    elif settings.monitor is not None:
        why, hint = "it has a monitor", "pass that to the outer loop"
    elif settings.strong_zero and isinstance(mode, Tracer) and not mode.strong_zero:
        why, hint = "it alone has strong_zero=True", "pass that to the outer loop too"
    else:
        return inner.has_recorder(public, inputs.flat())
    for tracer in open_tracers():
        tracer.note_inner_loop(public, inputs.flat(), why, hint)
    return False


def _options(call: Call, launch: _Launch) -> LoopOptions:
    settings = launch.settings
    tape = tape_options.checked(settings.tape)
    slots = None if tape.slots is None else tape.slots * total_bytes(call.state.specs)
    limits = [limit for limit in (tape_options.budget(tape), slots) if limit is not None]
    return LoopOptions(
        steps=call.steps,
        kept=call.kept,
        memory=min(limits, default=None),
        may_fuse=settings.backend != "torch",
        launch=launch._replace(settings=settings._replace(progress=False)),
    )


def _real_outputs(attempt: _Attempt, call: Call, settings: _Settings, tracer: Tracer) -> Leaves:
    settings = settings._replace(progress=False)
    if tracer.bodies.last_body_calls() * call.steps <= _MOST_EAGER_CALLS:
        return attempt(settings._replace(backend="torch", strong_zero=False))
    return _without_warning(attempt, settings, call.device, None)


def _without_warning(
    attempt: _Attempt, settings: _Settings, device: torch.device, body: object
) -> Leaves:
    """The outer loop warns of what does not fuse. Naming a back end spares a second warning."""
    if settings.backend != "auto":
        return attempt(settings)
    if body is None or body not in _unfused_bodies:
        try:
            return attempt(settings._replace(backend=backends.resolve("auto", device)))
        except BackendUnavailableError:
            if body is not None:
                _unfused_bodies[body] = True
    return attempt(settings._replace(backend="torch"))


def _outputs(run_call: _RunCall, call: Call, inputs: CallInputs, settings: _Settings) -> Leaves:
    result = run_call(call, inputs, settings)
    if not call.scanning:
        return call.state.flatten(result)
    state, ys = result
    return call.state.flatten(state) + Tree("y", ys).flatten(ys)


def _run_traced_loop(bodies: Sequence[Closure], operands: Leaves, options: LoopOptions) -> Leaves:
    (body,) = bodies
    launch, count = options.launch, body.traced()[0].leaves
    assert isinstance(launch, _Launch)
    step, promise = _pure(_scan_step, body.function, count).unwrapped()
    call = Call(step, scanning=True, kept=options.kept, promise=promise)
    inputs = call.bind(operands[:count], operands[count:], body.args, options.steps)
    attempt = functools.partial(_outputs, launch.function, call, inputs)
    return _without_warning(attempt, launch.settings, call.device, body.function)


def _run_traced_while(bodies: Sequence[Closure], operands: Leaves, options: LoopOptions) -> Leaves:
    """Both functions are given all that either closes over, the condition's first."""
    cond, step = bodies
    launch, count = options.launch, len(cond.args)
    assert isinstance(launch, _Launch)
    functions = _pure(_while_cond, cond.function, count), _pure(_while_step, step.function, count)

    def attempt(settings: _Settings) -> Leaves:
        given = {"max_steps": options.steps, **settings._asdict()}
        state: Leaves = launch.function(*functions, operands, *cond.args, *step.args, **given)
        return state

    last = _without_warning(attempt, launch.settings, step.traced()[0].device, step.function)
    if not options.is_checked:
        return last
    return *last, torch.ones((), dtype=torch.bool, device=step.traced()[0].device)


class _Pure(Promised):
    """One of the functions below, for a body. It is traced once, as a compiled step is."""

    def __init__(self, function: Callable[..., Any], body: object, count: int) -> None:
        self._step = functools.partial(function, body, count)

    def __call__(self, *args: object) -> Any:
        return self._step(*args)

    def unwrapped(self) -> tuple[Callable[..., Any], Promise]:
        return self._step, Promise(self)


_pure = cache.memoized(64)(_Pure)


def _scan_step(
    body: Callable[..., Leaves], count: int, state: Leaves, x: Leaves, *captured: object
) -> tuple[Leaves, Leaves]:
    results = body(state + x, *captured)
    return results[:count], results[count:]


def _while_cond(body: Callable[..., Leaves], count: int, state: Leaves, *args: object) -> Tensor:
    return body(state, *args[:count])[0]


def _while_step(body: Callable[..., Leaves], count: int, state: Leaves, *args: object) -> Leaves:
    return body(state, *args[count:])
