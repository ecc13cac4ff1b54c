"""The public loop over a callable that keeps its state in variables."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from revstep.api.loop import Settings, run_call
from revstep.core import backends, checks, functorch, tracing
from revstep.core.backends import Backend, untraced
from revstep.core.errors import BackendUnavailableError
from revstep.eager.implicit_state import trial
from revstep.eager.implicit_state.call import ImplicitCall
from revstep.eager.implicit_state.counters import CarryingCall, ForcedCall
from revstep.eager.implicit_state.tally import CounterInUse
from revstep.runtime.call import Call, Tree
from revstep.tape import options
from revstep.tape.options import Tape

# A model may set itself up in its first steps, as a multistep method fills its history. So many run
# in plain PyTorch, each keeping its graph.
_MOST_PLAIN_STEPS = 4

_COUNTER_HINT = (
    "work out what depends on it before the loop and pass that as xs, or start it as a tensor and "
    "branch with torch.where"
)


def repeat(
    step: Callable[..., Any],
    *args: Any,
    steps: int | None = None,
    xs: Any = None,
    every: int = 1,
    tape: Tape | None = None,
    backend: Backend = "auto",
    progress: bool = False,
    strong_zero: bool = False,
) -> Any:
    """`for _ in range(steps): y = step(*args)`, for a model that keeps its state in attributes.

    The state is whatever tensors `step` rebinds or writes in place, in the objects that it reaches.
    Afterwards they hold the last values, differentiably. Nothing else but Python numbers, such as
    a count of steps, may change from one step to the next. To find the state, `step` is first
    called once on copies.

    Args:
        step: A method, a module or any other callable.
        args: Passed to every step.
        steps: How many steps to take. It may be left out if there are `xs`.
        xs: As in `scan`. If given, `xs[t]` is the first argument of step t.
        every: Keep the results of steps `every`, 2·`every`, ..., counting from 1.
        tape: As in `loop`, and so are the rest.

    Returns:
        The kept results, stacked along a new first axis. None if `step` returns None or there are
        no steps.
    """
    every = checks.integer("every", every, least=1)
    settings = Settings(tape, backend, progress, strong_zero)
    return untraced(_run)(step, list(args), xs, settings, steps=steps, every=every)


def _run(
    step: Callable[..., Any],
    arguments: list[object],
    xs: object,
    settings: Settings,
    *,
    steps: int | None,
    every: int,
) -> Any:
    whole = Call(step, scanning=True, every=every)
    all_xs = whole.bind((), xs, (), steps).xs
    options.checked(settings.tape)
    backends.check_name(settings.backend)
    checks.flag("progress", settings.progress)
    checks.flag("strong_zero", settings.strong_zero)

    stacks = []
    t = 0
    while t < whole.steps:
        x = [] if xs is None else [whole.xs.unflatten(tuple(leaf[t] for leaf in all_xs))]
        found = trial.find_state(step, x, arguments)
        if found.unsettled is not None:
            _check_plain_step(found.unsettled, t, settings)
            y = step(*x, *arguments)
            t += 1
            if t % every == 0:
                form = Tree("y", y)
                stacks.append(form.unflatten(tuple(leaf[None].clone() for leaf in form.flatten(y))))
            continue

        # After plain steps, a first loop ends where a result is kept.
        period = every - t % every
        stop = whole.steps if period == every else min(t + period, whole.steps)
        part = all_xs if stop - t == whole.steps else tuple(leaf[t:stop] for leaf in all_xs)
        run = _Run(step, arguments, found, period, whole.xs.unflatten(part), stop - t)
        stacks.append(
            _follow_counters(run, settings) if found.counters else run.by(ImplicitCall, settings)
        )
        t = stop
    return _joined(stacks)


class _Run(NamedTuple):
    """Consecutive steps that one loop takes."""

    step: Callable[..., Any]
    arguments: list[object]
    found: trial.ImplicitState
    every: int
    xs: object
    steps: int

    def by(self, kind: type[ImplicitCall], settings: Settings) -> Any:
        """Take them by this kind of call, and return their stacked results."""
        call = kind(self.step, self.arguments, self.found, self.every)
        with call.started(self.xs, self.steps) as inputs:
            state, ys = run_call(call, inputs, settings)
        call.finish(state)
        return ys


def _follow_counters(run: _Run, settings: Settings) -> Any:
    """Take steps that change Python numbers. If they need those themselves, start again."""
    rng_states = run.found.generators.get_states()
    try:
        return run.by(ForcedCall, settings)
    except CounterInUse as use:
        reason = str(use)
    run.found.generators.set_states(rng_states)
    if functorch.in_vmap() or tracing.is_recording():
        trial.refuse(f"is under vmap or a tracer, when {reason}", _COUNTER_HINT)
    if settings.strong_zero:
        raise BackendUnavailableError(f"strong_zero=True needs a fused step, and {reason}")
    if settings.backend != "torch":
        backends.fall_back(settings.backend, f"{reason}; {_COUNTER_HINT}")
    return run.by(CarryingCall, settings._replace(backend="torch"))


def _check_plain_step(unsettled: str, t: int, settings: Settings) -> None:
    """Raise unless step `t`, which does what `unsettled` says, may run in plain PyTorch."""
    if t >= _MOST_PLAIN_STEPS:
        trial.refuse(f"still {unsettled} after the {t} steps that have been taken")
    if settings.strong_zero:
        trial.refuse(f"{unsettled} under strong_zero=True", "give it that form before the loop")


def _joined(stacks: list[Any]) -> Any:
    """The stacked results of consecutive runs of steps, as those of one."""
    if len(stacks) <= 1:
        return stacks[0] if stacks else None
    form = Tree("y", stacks[-1])
    columns = zip(*(form.structure.flatten_up_to(ys) for ys in stacks), strict=True)
    joined = []
    for column in columns:
        if len({None if stack is None else (stack.shape[1:], stack.dtype) for stack in column}) > 1:
            raise ValueError("step must return the same shapes and dtypes at every step")
        joined.append(None if column[0] is None else torch.cat(column))
    return form.structure.unflatten(joined)
