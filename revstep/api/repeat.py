"""The public loop over a callable that keeps its state in variables."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from revstep.api import promises
from revstep.api.loop import run_call
from revstep.api.settings import Settings
from revstep.core import backends, checks, functorch, tracing
from revstep.core.backends import Backend, untraced
from revstep.core.errors import BackendUnavailableError
from revstep.eager.implicit_state import trial
from revstep.eager.implicit_state.call import ImplicitCall
from revstep.eager.implicit_state.counters import CarryingCall, ForcedCall
from revstep.eager.implicit_state.logs import LogInUse
from revstep.eager.implicit_state.tally import CounterInUse
from revstep.monitor.options import Monitor
from revstep.runtime.call import Call, Tree
from revstep.runtime.kept import Every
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
    monitor: Monitor | None = None,
) -> Any:
    """`for _ in range(steps): y = step(*args)`, for a model that keeps its state in attributes.

    The state is whatever tensors `step` rebinds or writes in place, in the objects that it reaches.
    Afterwards they hold the last values, differentiably. It may also change Python numbers, such as
    a count of steps, and append tensors to lists. Nothing else may change from one step to the
    next. To find the state, `step` is first called once on copies.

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
    settings = Settings(tape, backend, progress, strong_zero, monitor)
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
    step, _ = promises.unwrap(step)  # one that changes its variables must be watched
    whole = Call(step, scanning=True, kept=Every(every))
    all_xs = whole.bind((), xs, (), steps).xs
    settings.check()
    backends.check_name(settings.backend)

    if settings.monitor is not None and settings.monitor.forward is not None:
        once_each = _OnceEach(settings.monitor.forward)
        settings = settings._replace(monitor=replace(settings.monitor, forward=once_each))

    stacks = []
    t = 0
    while t < whole.steps:
        x = [] if xs is None else [whole.xs.unflatten(tuple(leaf[t] for leaf in all_xs))]
        found = trial.find_state(step, x, arguments)
        unsettled = found.unsettled
        if unsettled is None:
            # After plain steps, a first loop ends where a result is kept.
            period = every - t % every
            stop = whole.steps if period == every else min(t + period, whole.steps)
            part = all_xs if stop - t == whole.steps else tuple(leaf[t:stop] for leaf in all_xs)
            run = _Run(step, arguments, found, period, whole.xs.unflatten(part), range(t, stop))
            try:
                stacks.append(_take(run, settings))
                t = stop
                continue
            except LogInUse:
                names = " or ".join(f"`{log.variable.label}`" for log in found.logs)
                unsettled = f"reads {names} as it grows, or appends unlike things"

        _check_plain_step(unsettled, t, settings)
        y = step(*x, *arguments)
        t += 1
        if t % every == 0:
            form = Tree("y", y)
            stacks.append(form.unflatten(tuple(leaf[None].clone() for leaf in form.flatten(y))))
    return _joined(stacks)


class _OnceEach:
    """A monitor's forward callback, for steps that may have to be taken again."""

    def __init__(self, callback: Callable[[int, Any], object]) -> None:
        self._callback = callback
        self._latest = 0

    def __call__(self, t: int, state: object) -> None:
        if t > self._latest:
            self._latest = t
            self._callback(t, state)


class _Run(NamedTuple):
    """Consecutive steps that one loop takes."""

    step: Callable[..., Any]
    arguments: list[object]
    found: trial.ImplicitState
    every: int
    xs: object
    steps: range

    def by(self, kind: type[ImplicitCall], settings: Settings) -> Any:
        """Take them by this kind of call, and return their stacked results."""
        logs, generators = self.found.logs, self.found.generators
        call = kind(self.step, self.arguments, self.found, Every(1 if logs else self.every))
        call.earlier_steps = self.steps.start
        rng_states = generators.get_states()
        try:
            with call.started(self.xs, len(self.steps)) as inputs:
                state, ys = run_call(call, inputs, settings)
        except (CounterInUse, LogInUse):  # the steps will be taken again
            generators.set_states(rng_states)
            raise
        call.finish(state)
        if not logs:
            return ys
        ys, appended = ys
        for log, stacks in zip(logs, appended, strict=True):
            log.extend(stacks)
        form = Tree("y", ys)
        kept = slice(self.every - 1, None, self.every)
        return form.unflatten(tuple(stack[kept].contiguous() for stack in form.flatten(ys)))


def _take(run: _Run, settings: Settings) -> Any:
    """The stacked results of some steps. If they need a counter's own value, it starts again."""
    if not run.found.counters:
        return run.by(ImplicitCall, settings)
    try:
        return run.by(ForcedCall, settings)
    except CounterInUse as use:
        reason = str(use)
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
    monitor = settings.monitor
    if monitor and (monitor.forward or monitor.backward) and (t + 1) % monitor.every == 0:
        trial.refuse(
            f"{unsettled} at step {t}, whose state a monitor is to see",
            "give it that form before the loop, or take that step first",
        )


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
