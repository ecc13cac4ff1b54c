"""The public calls that take functions, when they are made inside a step that is being traced.

Each function is called once, for the tracer to record, and the whole call becomes one instruction
(compiler/frontend/inner_calls.py). A step that sees real values is then given the call's real
results, since its traced call may come to count as the loop's first step.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from torch.overrides import handle_torch_function

from revstep.compiler.frontend import inner_tracing, interception
from revstep.compiler.frontend.inner_calls import Closure, InnerCall, PullBack, Run
from revstep.compiler.frontend.tracer import Tracer, open_tracers
from revstep.core import torch_private
from revstep.core.specs import Leaves, Spec
from revstep.eager.python_state.snapshot import Snapshot
from revstep.runtime import rng

__all__ = ["Closure", "PullBack", "call"]

_CARRY_HINT = "carry what changes in its state"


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
    if not is_in_step() or not has_recorder(public, operands):
        return run(functions, operands, options)
    generators = rng.Generators({leaf.device for leaf in operands})
    with outside_top_mode():
        before = generators.get_states()
    for closure, leaves in zip(functions, examples, strict=True):
        record_body(public, closure.__call__, [closure.function, *closure.args], leaves)
        if not interception.is_followed():  # the step has been refused
            with outside_top_mode():
                generators.set_states(before)
            return run(functions, operands, options)
    inner = InnerCall(public, run, options, tuple(map(Spec.of, like)), pull_back)
    return record_call(
        inner, len(functions), operands, lambda _: run(functions, operands, options), lambda: like
    )


def has_recorder(public: Callable[..., Any], tensors: Leaves) -> bool:
    """Whether the innermost mode would record a call. If not, any step around it is refused."""
    if interception.is_followed():
        return True
    for tracer in open_tracers():
        why = "it is inside a custom Function, or under a mode that the step has opened"
        tracer.note_inner_loop(public, tensors, why, "call it from the step itself")
    return False


def record_body(
    public: Callable[..., Any],
    function: Callable[[Leaves], Leaves],
    roots: Sequence[object],
    state: Leaves,
    xs: Leaves = (),
    *,
    stacks_all: bool = False,
) -> Leaves:
    """Call a function once, between its marks. If that cannot stand for all calls, refuse the step.

    A step that is only held to an earlier call was pure then, and can read just the same now.
    """
    mode = top_mode()
    leaves = handle_torch_function(inner_tracing.open_body, (), state, xs, stacks_all)
    if isinstance(mode, Tracer) and not mode.is_verifying:
        results = _call_watched(public, function, leaves, roots, mode)
    else:
        results = function(leaves)
    if isinstance(mode, Tracer) and mode.depends_on_layout():
        with outside_top_mode():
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
    with outside_top_mode():
        snapshot = Snapshot.of(roots)
    with snapshot.watching():
        results = function(leaves)
    with outside_top_mode():
        changed = snapshot.change(caches=False)
    if changed is not None:
        tracer.refuse_inner(public, f"its function changes `{changed}`", _CARRY_HINT)
    elif snapshot.opaque is not None:
        why = f"its function uses {snapshot.opaque}, whose state cannot be inspected"
        tracer.refuse_inner(public, why, "pass the values as arguments or xs")
    return results


def record_call(
    inner: InnerCall,
    bodies: int,
    operands: Leaves,
    real: Callable[[Tracer], Leaves],
    plausible: Callable[[], Leaves],
) -> Leaves:
    """Record a call that takes the last so many bodies. `real` gives its true results.

    A traced call that cannot count as a step may pair a state with an x that the loop never would.
    This call could then fail or never end, so it gives only `plausible` results.
    """
    mode = top_mode()
    values = None
    if isinstance(mode, Tracer) and mode.results_are_real:
        is_real = mode.may_count and mode.has_values
        with outside_top_mode():
            values = mode.bodies.values = real(mode) if is_real else plausible()
    results: Leaves = handle_torch_function(inner_tracing.results_of, (), inner, bodies, operands)
    return results if values is None or interception.is_followed() else values


def top_mode() -> Any:
    """The innermost function mode."""
    return torch_private.function_modes()[-1]


@contextlib.contextmanager
def outside_top_mode() -> Iterator[None]:
    """A context whose calls that mode does not see."""
    mode = torch_private.pop_function_mode()
    try:
        yield
    finally:
        torch_private.push_function_mode(mode)
