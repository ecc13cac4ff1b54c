"""The public calls that take functions, when they are made inside a step that is being traced.

Each function is called once, for the tracer to record, and the whole call becomes one instruction
(compiler/frontend/inner_calls.py). A step that sees real values is then given the call's real
results, since its traced call may come to count as the loop's first step.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch.overrides import handle_torch_function

from revstep.compiler.frontend import inner_tracing, interception
from revstep.compiler.frontend.inner_calls import Closure, InnerCall, LoopOptions, PullBack, Run
from revstep.compiler.frontend.tracer import Tracer, open_tracers
from revstep.core import backends, cache, torch_private
from revstep.core.errors import BackendUnavailableError
from revstep.core.specs import Leaves, Spec, total_bytes
from revstep.eager import loop as eager_loop
from revstep.eager import plain
from revstep.eager.python_state.snapshot import Snapshot
from revstep.runtime.call import Call, CallInputs, Promise, Tree
from revstep.tape import options as tape_options

__all__ = ["Closure", "PullBack", "call", "is_in_step", "run_loop"]

# A loop of up to this many calls gets its real results from PyTorch sooner than it could be built.
_MOST_EAGER_CALLS = 10_000

_CARRY_HINT = "carry what changes in its state"

# These are `Settings` and `run_call` of api/loop.py, which imports this module.
_Settings: TypeAlias = Any
_RunCall: TypeAlias = Callable[[Call, CallInputs, _Settings], Any]

# The bodies of loops of which no part is worth a kernel.
_unfused_bodies = cache.weak_table()


class _Launch(NamedTuple):
    """How to make a loop's call anew."""

    run_call: _RunCall
    settings: _Settings


def is_in_step() -> bool:
    """Whether a function mode is open, as one is while a step is traced."""
    return torch_private.function_mode_count() > 0


def call(
    public: Callable[..., Any],
    run: Run,
    *,
    functions: Sequence[Closure],
    examples: Sequence[Leaves],
    operands: Leaves,
    like: Leaves,
    options: Hashable,
    pull_back: PullBack | None = None,
) -> Leaves:
    """`run(functions, operands, options)`, as one instruction if a step is being traced.

    Args:
        public: The function that the user has called.
        run: Is called again at every step, with the functions' traces in their place.
        examples: For each function, leaves that it may be called on.
        like: Tensors with the specs of the results.
    """
    if not is_in_step() or not _has_recorder(public, operands):
        return run(functions, operands, options)
    for closure, leaves in zip(functions, examples, strict=True):
        _record_body(public, closure.__call__, [closure.function, *closure.args], leaves, ())
        if not interception.is_followed():  # the step has been refused
            return run(functions, operands, options)
    inner = InnerCall(public, run, options, tuple(map(Spec.of, like)), pull_back)
    return _record_call(inner, len(functions), operands, lambda: run(functions, operands, options))


def run_loop(
    public: Callable[..., Any],
    call: Call,
    inputs: CallInputs,
    settings: _Settings,
    run_call: _RunCall,
) -> Leaves | None:
    """The outputs of a `loop` or `scan` inside a traced step. None if it is to run as usual."""
    backends.check_name(settings.backend)
    if not _is_recordable(public, call, inputs, settings):
        return None
    if not _has_recorder(public, inputs.flat()):
        return None
    if call.steps <= 1:
        outputs = plain.unrolled(call, inputs, show_progress=False)
        return tuple(leaf.clone() for leaf in outputs)
    if settings.backend != "auto":
        backends.select(settings.backend, call.device, lambda name: None)

    count = len(inputs.state)

    def step(leaves: Leaves) -> Leaves:
        state, y = call(0, leaves[:count], leaves[count:], call.args, keep=True)
        return state + y

    first = _record_body(public, step, call.snapshot_roots(), inputs.state, inputs.xs)
    if not interception.is_followed():  # the step has been refused, and that call counts
        taken = [(first[:count], first[count:])]
        tape = tape_options.checked(settings.tape)
        return eager_loop.run(call, inputs, taken, tape=tape, show_progress=False)

    launch = _Launch(run_call, settings._replace(progress=False))
    memory = _tape_bytes(call, settings)
    options = LoopOptions(call.steps, call.kept, memory, settings.backend != "torch", launch)
    entries = call.kept.before(call.steps)
    stacks = (y._replace(shape=(entries, *y.shape)) for y in (call.y.specs if call.y else ()))
    inner = InnerCall(public, _run_traced_loop, options, (*call.state.specs, *stacks))
    real = functools.partial(_real_outputs, call, inputs, launch, _top_mode())
    return _record_call(inner, 1, inputs.state + inputs.xs, real)


def _is_recordable(
    public: Callable[..., Any], call: Call, inputs: CallInputs, settings: _Settings
) -> bool:
    """Whether a loop is of a kind that can be an instruction. If not, it may refuse the step."""
    mode = _top_mode()
    if type(call) is not Call or getattr(settings, "monitor", None) is not None:
        why, hint = "it is a loop inside the step", "write it with revstep.loop, and no monitor"
    elif settings.strong_zero and isinstance(mode, Tracer) and not mode.strong_zero:
        why, hint = "it alone has strong_zero=True", "pass that to the outer loop too"
    else:
        return True
    for tracer in open_tracers():
        tracer.note_inner_loop(public, inputs.flat(), why, hint)
    return False


def _has_recorder(public: Callable[..., Any], tensors: Leaves) -> bool:
    """Whether the innermost mode would record a call. If not, any step around it is refused."""
    if interception.is_followed():
        return True
    for tracer in open_tracers():
        why = "it is inside a custom Function, or under a mode that the step has opened"
        tracer.note_inner_loop(public, tensors, why, "call it from the step itself")
    return False


def _record_body(
    public: Callable[..., Any],
    function: Callable[[Leaves], Leaves],
    roots: Sequence[object],
    state: Leaves,
    xs: Leaves,
) -> Leaves:
    """Call a function once, between its marks. If that cannot stand for all calls, refuse the step.

    A step that is only held to an earlier call was pure then, and can read just the same now.
    """
    mode = _top_mode()
    leaves = handle_torch_function(inner_tracing.open_body, (), state, xs)
    if isinstance(mode, Tracer) and not mode.is_verifying:
        results = _call_watched(public, function, leaves, roots, mode)
    else:
        results = function(leaves)
    if isinstance(mode, Tracer) and mode.depends_on_layout():
        with _outside_top_mode():
            is_contiguous = all(leaf.is_contiguous() for leaf in (*state, *xs, *results))
        if not is_contiguous:
            why = "what it does depends on how tensors lie in memory"
            mode.refuse_inner(public, why, "make its state and xs contiguous at every step")
    if interception.is_followed():
        handle_torch_function(inner_tracing.close_body, (), results)
    if isinstance(mode, Tracer) and not mode.takes_bodies():
        mode.obstacles.wants_more = False  # the calls to come are ours, and not the user's
    return results


def _call_watched(
    public: Callable[..., Any],
    function: Callable[[Leaves], Leaves],
    leaves: Leaves,
    roots: Sequence[object],
    tracer: Tracer,
) -> Leaves:
    """The step's own snapshot would not see a change to one of its local variables."""
    with _outside_top_mode():
        snapshot = Snapshot.of(roots)
    with snapshot.watching():
        results = function(leaves)
    with _outside_top_mode():
        changed = snapshot.change(caches=False)
    if changed is not None:
        tracer.refuse_inner(public, f"its function changes `{changed}`", _CARRY_HINT)
    elif snapshot.opaque is not None:
        why = f"its function uses {snapshot.opaque}, whose state cannot be inspected"
        tracer.refuse_inner(public, why, "pass the values as arguments or xs")
    return results


def _record_call(
    inner: InnerCall, bodies: int, operands: Leaves, real: Callable[[], Leaves]
) -> Leaves:
    mode = _top_mode()
    values = None
    if isinstance(mode, Tracer) and mode.results_are_real:
        with _outside_top_mode():
            values = mode.bodies.values = real()
    results: Leaves = handle_torch_function(inner_tracing.results_of, (), inner, bodies, operands)
    return results if values is None or interception.is_followed() else values


def _real_outputs(call: Call, inputs: CallInputs, launch: _Launch, tracer: Tracer) -> Leaves:
    if tracer.bodies.last_body_calls() * call.steps <= _MOST_EAGER_CALLS:
        plainly = launch.settings._replace(backend="torch", strong_zero=False)
        return _outputs(call, inputs, _Launch(launch.run_call, plainly))
    try:
        return _outputs(call, inputs, _with_backend_named(launch, call))
    except BackendUnavailableError:
        return _outputs(call, inputs, _in_pytorch_if_allowed(launch))


def _run_traced_loop(bodies: Sequence[Closure], operands: Leaves, options: LoopOptions) -> Leaves:
    """A loop that is no node of the step's graph, as a native loop of its own if it can be one."""
    (body,) = bodies
    launch, count = options.launch, body.traced()[0].leaves
    assert isinstance(launch, _Launch)
    step = functools.partial(_replay_step, body.function)
    call = Call(step, scanning=True, kept=options.kept, promise=Promise(body.function))
    inputs = call.bind(operands[:count], operands[count:], body.args, options.steps)
    if body.function not in _unfused_bodies:
        try:
            return _outputs(call, inputs, _with_backend_named(launch, call))
        except BackendUnavailableError:
            _unfused_bodies[body.function] = True
    return _outputs(call, inputs, _in_pytorch_if_allowed(launch))


def _replay_step(
    body: Callable[..., Leaves], state: Leaves, x: Leaves, *captured: object
) -> tuple[Leaves, Leaves]:
    results = body(state + x, *captured)
    return results[: len(state)], results[len(state) :]


def _with_backend_named(launch: _Launch, call: Call) -> _Launch:
    """The outer loop warns of what does not fuse. Naming the back end spares a second warning."""
    backend = backends.resolve(launch.settings.backend, call.device)
    return launch._replace(settings=launch.settings._replace(backend=backend))


def _in_pytorch_if_allowed(launch: _Launch) -> _Launch:
    if launch.settings.backend != "auto":
        return launch
    return launch._replace(settings=launch.settings._replace(backend="torch"))


def _outputs(call: Call, inputs: CallInputs, launch: _Launch) -> Leaves:
    result = launch.run_call(call, inputs, launch.settings)
    if not call.scanning:
        return call.state.flatten(result)
    state, ys = result
    return call.state.flatten(state) + Tree("y", ys).flatten(ys)


def _tape_bytes(call: Call, settings: _Settings) -> int | None:
    """The most that the user's `tape` allows a loop's states."""
    tape = tape_options.checked(settings.tape)
    slots = None if tape.slots is None else tape.slots * total_bytes(call.state.specs)
    limits = [limit for limit in (tape_options.budget(tape), slots) if limit is not None]
    return min(limits, default=None)


def _top_mode() -> Any:
    return torch_private.function_modes()[-1]


@contextlib.contextmanager
def _outside_top_mode() -> Iterator[None]:
    mode = torch_private.pop_function_mode()
    try:
        yield
    finally:
        torch_private.push_function_mode(mode)
