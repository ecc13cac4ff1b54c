"""The `Loop` interface: a whole time loop, as a function of flat tuples of tensors.

    state[t + 1], y[t] = step(state[t], xs[t], params)        for 0 <= t < steps

Its inputs are the leaves of the first state, then those of xs, then the parameters. Its outputs are
the leaves of the last state, then a stack for each leaf of y. A stepper, which is handed the state
run by run, knows xs and the parameters together as its `params`.

Each executor has one implementation: compiled, partial, eager, and the hand-written advection op.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

from revstep.core.specs import Cotangents, Leaves
from revstep.runtime.compile_error import CompileError
from revstep.runtime.ending import Ending
from revstep.runtime.kept import Kept
from revstep.runtime.stepper import Stepper
from revstep.runtime.watch import Probe, Watch
from revstep.tape.options import Tape

# A flag for each input of a loop.
Mask: TypeAlias = tuple[bool, ...]

_T = TypeVar("_T")


class Inputs(NamedTuple, Generic[_T]):
    """A loop's inputs, or one item for each, grouped by kind."""

    state: tuple[_T, ...]
    xs: tuple[_T, ...]
    params: tuple[_T, ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class Loop(ABC):
    """An immutable description of a loop. It can be run many times, and transformed into others.

    Attributes:
        state_count: How many leaves the state has.
        xs_count: How many leaves xs has.
        steps: How many steps it takes, or at most if it has an `ending`.
        kept: The steps whose y is among its outputs.
        tape: How its states are stored for the reverse pass.
        progress: Whether each pass shows a bar.
        ending: If it is open, and so stops when its condition fails.
        watch: If it is monitored.
        name: What a profile calls it.
        vmap_may_fail: Whether `vmap` puts PyTorch calls under `torch.vmap`, which refuses some
            when the batched loop runs.
        detects_changed_params: Whether its reverse pass notices by itself that a parameter's
            memory has been written since the forward pass.
    """

    state_count: int
    xs_count: int
    steps: int
    kept: Kept
    tape: Tape
    progress: bool
    ending: Ending | None = None
    watch: Watch | None = None
    name: str = "step"

    vmap_may_fail: ClassVar[bool] = False
    detects_changed_params: ClassVar[bool] = False

    @abstractmethod
    def run(self, inputs: Leaves) -> Leaves:
        """The outputs for plain tensors, with an autograd graph if any needs a gradient.

        It prepares what its executor needs, and hands over to `runtime.function`. Tensors that
        `torch.func` has wrapped, or that carry tangents, go through `transforms.run` instead.
        """

    @abstractmethod
    def forward(self, inputs: Leaves, needs_grad: Mask) -> Stepper:
        """A stepper for a forward pass, after which the inputs in `needs_grad` get gradients."""

    @abstractmethod
    def reverse(
        self, params: Leaves, needs_grad: Mask, residuals: Leaves, y_cotangents: Cotangents
    ) -> Stepper:
        """A stepper for a reverse pass. Each pass has its own, whose sums start from zero.

        Args:
            params: The inputs after the state, as the forward pass had them.
            needs_grad: As it was for the forward pass.
            residuals: Those of the forward pass's `Outcome`.
            y_cotangents: Those of the outputs after the state.
        """

    @abstractmethod
    def jvp(self, has_tangent: Mask) -> "Loop":
        """The tangent loop, which also carries a tangent of each leaf of the state and of y.

        All of the state is in `has_tangent`. `jvp_inputs` and `jvp_outputs` give the order of the
        tangent loop's own inputs and outputs.
        """

    @abstractmethod
    def vmap(self, is_batched: Mask, size: int) -> "Loop":
        """The loop over a batch of `size`: along axis 1 of xs and ys, and axis 0 of the rest.

        All of the state is in `is_batched`, and all outputs are batched.
        """

    def as_run_by(self, stepper: Stepper) -> "Loop":
        """The loop to reverse and transform, once the forward pass of `stepper` has finished.

        It differs from this one if some of it is known only by running it. Its inputs end with the
        outcome's captured tensors.
        """
        return self

    @property
    def probe(self) -> Probe | None:
        """What is to see its forward pass."""
        return None if self.watch is None else self.watch.forward

    def steps_taken(self) -> int:
        """How many steps it took, once it has run."""
        if self.ending is None:
            return self.steps
        assert self.ending.count is not None
        return self.ending.count

    def closed(self) -> "Loop":
        """An open loop that has run, as the ordinary loop of the steps that it took."""
        return replace(self, steps=self.steps_taken(), ending=None)

    def reopened(self) -> "Loop":
        """The loop to run again for a probe, which ends the pass within the steps already taken."""
        return self if self.ending is None else replace(self, ending=Ending())

    def settled(self) -> "Loop":
        """The loop to run for a derivative. It takes the steps of any earlier run of its call."""
        ending = self.ending
        if ending is None or ending.count is None or ending.is_per_member:
            return self
        return self.closed()

    def replay_key(self) -> Hashable | None:
        """What decides the work of its passes, besides its settings, its inputs and `numbers`.

        None unless they do nothing but PyTorch's calls and step tables in C.
        """
        return None

    def numbers(self) -> Sequence[float]:
        """Python numbers that its steppers hand to PyTorch as this very list, and do not read."""
        return []

    def fall_back(self, error: CompileError) -> "Loop":
        """The same loop with no generated code, after one warning. Raises if that is ruled out."""
        raise error.cause from None

    def settings(self) -> dict[str, Any]:
        """The fields that every loop has, to describe the same one to another executor."""
        return {field.name: getattr(self, field.name) for field in fields(Loop)}

    def by_kind(self, inputs: Sequence[_T]) -> Inputs[_T]:
        """Group one item for each input."""
        xs_end = self.state_count + self.xs_count
        return Inputs(
            state=tuple(inputs[: self.state_count]),
            xs=tuple(inputs[self.state_count : xs_end]),
            params=tuple(inputs[xs_end:]),
        )

    def jvp_inputs(
        self, primals: Sequence[_T], tangents: Sequence[_T], has_tangent: Mask
    ) -> tuple[_T, ...]:
        """The tangent loop's inputs: each kind of input, followed by the tangents that it has."""
        joined: list[_T] = []
        groups = self.by_kind(primals), self.by_kind(tangents), self.by_kind(has_tangent)
        for kind_primals, kind_tangents, flags in zip(*groups, strict=True):
            joined += kind_primals
            joined += itertools.compress(kind_tangents, flags)
        return tuple(joined)

    def jvp_xs_count(self, has_tangent: Mask) -> int:
        """The tangent loop's `xs_count`."""
        return self.xs_count + sum(self.by_kind(has_tangent).xs)

    def jvp_outputs(self, primals: Sequence[_T], tangents: Sequence[_T]) -> tuple[_T, ...]:
        """The tangent loop's outputs: the state, its tangents, the ys, and their tangents."""
        count = self.state_count
        return (*primals[:count], *tangents[:count], *primals[count:], *tangents[count:])

    def split_jvp_outputs(self, joined: Sequence[_T]) -> tuple[tuple[_T, ...], tuple[_T, ...]]:
        """The inverse of `jvp_outputs`: the primals, and their tangents."""
        count = self.state_count
        y_tangents_start = count + len(joined) // 2
        primals = (*joined[:count], *joined[2 * count : y_tangents_start])
        tangents = (*joined[count : 2 * count], *joined[y_tangents_start:])
        return primals, tangents


class Watcher:
    """Stands between a call and whichever loop is to run it. This base watches nothing."""

    def run(
        self,
        loop: Loop,
        inputs: Leaves,
        run: Callable[[Loop, Leaves], Leaves],
        shown: Callable[[Cotangents], Cotangents] = lambda leaves: leaves,
    ) -> Leaves:
        """`run(loop, inputs)`. `shown` gives the user's form of the outputs, or of a state."""
        return run(loop, inputs)


UNWATCHED = Watcher()
