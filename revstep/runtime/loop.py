"""A loop as a function of flat tensors, from which its tangent and batched loops can be derived."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, TypeAlias, TypeVar

from revstep.core.specs import Leaves
from revstep.tape.options import Tape

Mask: TypeAlias = tuple[bool, ...]

_T = TypeVar("_T")


@dataclass(frozen=True, kw_only=True)
class System(ABC):
    """Its inputs are the state, then xs, then parameters. Its outputs are the state, then ys."""

    leaves: int  # of the state
    inputs: int  # leaves of xs
    steps: int
    every: int
    tape: Tape
    progress: bool

    # False where `batched` puts the user's own calls under vmap, which can refuse them.
    always_batches: ClassVar[bool] = True

    @abstractmethod
    def run(self, inputs: Leaves) -> Leaves:
        """On plain tensors, for plain autograd to differentiate."""

    @abstractmethod
    def tangent(self, moving: Mask) -> "System":
        """The loop that also carries a tangent of each leaf of the state and of y.

        Each kind of input and output is followed by its tangents: see `paired`.
        """

    @abstractmethod
    def batched(self, mapped: Mask, size: int) -> "System":
        """The loop over a batch: along axis 1 of xs and ys, and axis 0 of the rest.

        All of the state is `mapped`, and all outputs are.
        """

    def settings(self) -> dict[str, Any]:
        """For the same loop as another kind of System."""
        return {field.name: getattr(self, field.name) for field in fields(System)}

    def kinds(self, inputs: Sequence[_T]) -> tuple[Sequence[_T], Sequence[_T], Sequence[_T]]:
        end = self.leaves + self.inputs
        return inputs[: self.leaves], inputs[self.leaves : end], inputs[end:]

    def paired(self, inputs: Sequence[_T], tangents: Sequence[_T], moving: Mask) -> tuple[_T, ...]:
        """The tangent loop's inputs. All of the state is `moving`."""
        parts = zip(*map(self.kinds, (inputs, tangents)), self.kinds(moving), strict=True)
        return tuple(
            item
            for values, slopes, flags in parts
            for item in (*values, *(s for s, flag in zip(slopes, flags, strict=True) if flag))
        )

    def tangent_counts(self, moving: Mask) -> tuple[int, int]:
        """The tangent loop's `leaves` and `inputs`."""
        return 2 * self.leaves, self.inputs + sum(self.kinds(moving)[1])

    def paired_outputs(self, outputs: Sequence[_T], tangents: Sequence[_T]) -> tuple[_T, ...]:
        n = self.leaves
        return (*outputs[:n], *tangents[:n], *outputs[n:], *tangents[n:])

    def tangent_outputs(self, paired: Sequence[_T]) -> tuple[_T, ...]:
        n = self.leaves
        return (*paired[n : 2 * n], *paired[n + len(paired) // 2 :])
