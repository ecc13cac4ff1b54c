"""Says where a NaN or an infinity came from: the step, the leaf, the cell and the user's line."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor

from revstep.core import functorch, torch_private
from revstep.core.specs import Cotangents, Leaves
from revstep.core.tensors import is_differentiable
from revstep.eager import graph
from revstep.eager.log import describe_capture
from revstep.eager.observer import uncompiled
from revstep.monitor import search
from revstep.monitor.finite import are_finite, first_bad
from revstep.monitor.origins import Origin, OriginTracker
from revstep.runtime import context, rng
from revstep.runtime.bindings import Bindings
from revstep.runtime.call import Call, CallInputs
from revstep.runtime.gradients import y_cotangents_at
from revstep.runtime.watch import Probe, ReversePass

_NO_LINE = "Repeating that step in PyTorch did not show the line."
_MASKED_HINT = (
    "If that value is masked out later, guard the operation's input instead, as in "
    "torch.where(u > 0, u, 1).sqrt(), or pass strong_zero=True."
)


class Run(NamedTuple):
    """The loop that has run a call.

    Attributes:
        replay: Takes its forward pass again, for a probe.
        shown: As in `Watcher.run`.
    """

    replay: Callable[[Probe], object]
    shown: Callable[[Cotangents], Cotangents]


class _Step(NamedTuple):
    """One step, as PyTorch has repeated it."""

    tracker: OriginTracker
    inputs: Leaves  # the state, x and args
    edges: list[graph.Edge | None]  # where their gradients go
    outputs: Leaves  # the next state and y


class Diagnosis:
    """Holds what it takes to repeat any step of a call. It must be made before the first is."""

    def __init__(self, call: Call, inputs: CallInputs) -> None:
        self._call = call
        self._inputs = inputs
        devices = inputs.devices()
        self._generators = rng.Generators(devices)
        self._rng_states = self._generators.get_states()
        self._autocast = context.current_autocast({"cpu", *(device.type for device in devices)})
        self._builds_graphs = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        self._bindings: Bindings | None = None

    def keep_variables(self) -> None:
        """Note the values of the step's variables, which may be rebound before a reverse pass."""
        self._bindings = Bindings(self._call.roots())

    def is_finite_after(self, run: Run, steps: int) -> bool:
        """Whether the state after so many steps is, as a second run finds it."""
        seen = search.copies_at(self._replay(run), range(steps, steps + 1))
        return all(map(are_finite, seen))

    def of_forward(self, run: Run, bad: int, ys: Leaves) -> str:
        """The message for a pass that has a bad state after `bad` steps, or a bad y at the last."""
        t = search.first_bad_step(self._replay(run), bad)
        state, after = self._states(run, t, 2)
        y = self._entries(t, ys)
        found = first_bad(self._output_names(), after + y)
        if found is None:
            return f"a NaN or an infinity arose by step {self._number(t)}, and not in a second run"
        place, cell = found
        message = f"step {self._number(t)} gave {cell}."
        step = self._repeat(t, state)
        if step is None or (origin := step.tracker.origin_of(step.outputs[place])) is None:
            given = first_bad(self._call.state.names, state)
            return f"{message} It was given {given[1]}." if given else f"{message} {_NO_LINE}"
        if origin.given is None:
            return f"{message} It first appears in {origin.describe()}"
        source = self._name_of(origin.given, step.inputs)
        return f"{message} It was already in {source}, which is read by {origin.describe()}"

    def of_reverse(self, run: Run, reverse: ReversePass) -> str:
        """The message for a reverse pass that has given a bad gradient."""
        seeds = run.shown(reverse.cotangents)
        if found := first_bad(self._output_names(), seeds):
            return f"the loop was given a cotangent with {found[1]}; the cause is after the loop"
        t = search.last_bad_step(reverse)
        count = len(self._call.state.specs)
        times = range(max(t, reverse.steps.start + 1), t + 2)
        seen = search.copies_at(lambda probe: reverse.run(lambda progress: probe), times)
        after, *before = (run.shown(leaves)[:count] for leaves in seen)
        (state,) = self._states(run, t, 1)
        seeds = after + y_cotangents_at(t, seeds[count:], self._call.kept)
        start = f"the gradient of step {self._number(t)} gave"
        if message := self._blame_derivative(t, state, seeds):
            return f"{start} {message}"
        names = [f"the cotangent of {name}" for name in self._call.state.names]
        found = first_bad(names, before[0]) if before else None
        return f"{start} {found[1] if found else 'a NaN or an infinity'}. {_NO_LINE}"

    def of_hoisted(self, steps: int) -> str:
        """The message for a bad derivative of work that was taken out of the loop."""
        state = self._first_state()
        specs = self._call.state.specs + (self._call.y.specs if self._call.y else ())
        seeds = tuple(
            torch.ones(shape, dtype=dtype, device=device) for shape, dtype, device in specs
        )
        found = self._blame_derivative(0, state, seeds) or f"a NaN or an infinity. {_NO_LINE}"
        return f"the gradient of step {self._number(steps - 1)}, as of every step, gave {found}"

    def _blame_derivative(self, t: int, state: Leaves, seeds: Cotangents) -> str | None:
        """The first bad gradient of step t, with its origin."""
        step = self._repeat(t, state)
        if step is None:
            return None
        gradients = step.tracker.differentiate(step.outputs, seeds)
        names = dict(zip(step.edges, self._input_names(), strict=True))
        for edge in (*names, *gradients):
            if edge is not None and edge in gradients:
                gradient, origin = gradients[edge]
                name = names.get(edge) or describe_capture(gradient)
                found = first_bad([f"the gradient of {name}"], [gradient])
                assert found is not None
                return f"{found[1]}. {_describe_derivative(origin)}"
        return None

    def _replay(self, run: Run) -> Callable[[Probe], None]:
        def replay(probe: Probe) -> None:
            with self._as_at_first(), torch.no_grad():
                run.replay(probe)

        return replay

    def _states(self, run: Run, t: int, count: int) -> list[Leaves]:
        """The user's form of `count` states, from that before step t on."""
        times = range(max(t, 1), t + count)
        seen = search.copies_at(self._replay(run), times) if times else []
        states = [cast(Leaves, run.shown(state)[: len(self._inputs.state)]) for state in seen]
        if t == 0:
            states.insert(0, self._first_state())
        return states + states[-1:] * (count - len(states))

    def _repeat(self, t: int, state: Leaves) -> _Step | None:
        """Take step t under a tracker. None if it raises, as the message is of use without it."""
        with contextlib.suppress(Exception), self._as_at_first(), uncompiled:
            self._call_step(0, self._first_state())
            draws = self._generators.drew_since(self._rng_states)
            self._generators.set_states(self._rng_states)
            if draws:  # the earlier steps bring the generators to where they were
                earlier = self._first_state()
                for number in range(t):
                    earlier = self._call_step(number, earlier).outputs[: len(state)]
            return self._call_step(t, state, is_tracked=True)
        return None

    def _call_step(self, t: int, state: Leaves, *, is_tracked: bool = False) -> _Step:
        _, xs, args = self._inputs
        values = (*state, *(functorch.example_value(leaf)[t] for leaf in xs), *args)
        flags = [is_differentiable(leaf) for leaf in state]
        flags += [leaf.requires_grad for leaf in xs + args]
        x_end = len(state) + len(xs)
        with (
            torch.inference_mode(False),  # where a write would leave no version
            context.for_steps(self._autocast),
            torch.set_grad_enabled(is_tracked and self._builds_graphs),
        ):
            # The second clone is no leaf of autograd, so the step may write it.
            inputs = tuple(
                functorch.example_value(leaf).clone().requires_grad_(flag).clone()
                for leaf, flag in zip(values, flags, strict=True)
            )
            given, x = inputs[: len(state)], inputs[len(state) : x_end]
            edges = [graph.edge_of(leaf) if leaf.requires_grad else None for leaf in inputs]
            arguments = self._call.arguments(inputs[x_end:])
            tracker = OriginTracker()
            with tracker if is_tracked else contextlib.nullcontext():
                after, y = self._call(t, given, x, arguments, keep=True)
        return _Step(tracker, inputs, edges, after + y)

    @contextlib.contextmanager
    def _as_at_first(self) -> Iterator[None]:
        """A context with the call's first variables and generators, and no transform."""
        variables = self._bindings.restored() if self._bindings else contextlib.nullcontext()
        with functorch.outside_transforms(), self._generators.preserved(), variables:
            self._generators.set_states(self._rng_states)
            with context.autocast_as(self._autocast):
                yield

    def _first_state(self) -> Leaves:
        return tuple(map(functorch.example_value, self._inputs.state))

    def _entries(self, t: int, ys: Leaves) -> Leaves:
        kept = self._call.kept
        return tuple(stack[kept.before(t)] for stack in ys if len(stack)) if t in kept else ()

    def _number(self, t: int) -> int:
        """That of a step, as the user's xs count."""
        return self._call.steps - 1 - t if self._call.is_reversed else self._call.earlier_steps + t

    def _input_names(self) -> list[str]:
        return self._call.state.names + self._call.xs.names + self._call.arg_names

    def _output_names(self) -> list[str]:
        return self._call.state.names + (self._call.y.names if self._call.y else [])

    def _name_of(self, tensor: Tensor, inputs: Leaves) -> str:
        pairs = zip(self._input_names(), inputs, strict=True)
        names = (name for name, leaf in pairs if torch_private.is_alias(leaf, tensor))
        return next(names, describe_capture(tensor))


def _describe_derivative(origin: Origin | None) -> str:
    if origin is None:
        return "Its terms are finite, and their sum is not."
    return f"It first appears in the derivative of {origin.describe()}\n{_MASKED_HINT}"
