"""What stands between a call's own tensors and those of the loop that its kernels run.

A call has a list of adapters, from the user's side to the kernels'. Each works in PyTorch, outside
the loop, so autograd and `torch.func` follow by themselves. Those for complex leaves and layouts
have files of their own.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Generator, Tensor

from revstep.compiler.executor.compiled import CompiledLoop
from revstep.compiler.executor.noise import drawing_step
from revstep.compiler.executor.workspace import Constants
from revstep.core import devices, functorch, torch_private
from revstep.core.specs import Cotangents, Leaves, Spec, Specs
from revstep.runtime.ending import FailedCheck
from revstep.runtime.loop import Loop

# One step in PyTorch: from the state, x and the parameters to the next state and y.
Step: TypeAlias = Callable[[Leaves], Leaves]

_FAILED_IN_A_GRAPH = "one of the step's checks has failed; run it outside the graph to see which"


class Side(NamedTuple):
    """The loop as it is seen from one side of an adapter."""

    state: Specs
    y: Specs
    constants: Constants
    step: Step


class Adapter:
    """The base of the adapters, which changes nothing."""

    def inputs(self, inputs: Leaves) -> Leaves:
        """The state, xs and parameters on the kernels' side, from those on the user's."""
        return inputs

    def inner(self, outer: Side) -> Side:
        """The kernels' side of the loop, from the user's."""
        return outer

    def outputs(self, outputs: Leaves, loop: Loop) -> Leaves:
        """The last state and the ys on the user's side, once `loop` has given the kernels'."""
        return outputs

    def shown(self, leaves: Cotangents) -> Cotangents:
        """The user's side of a state or its cotangent, which may go on with the ys'.

        It has no effects, and may give views.
        """
        return leaves


@dataclass(frozen=True)
class GeneratorLeaves(Adapter):
    """For a partly fused step that draws: its generators' `states` follow its own `leaves`."""

    leaves: int
    states: Mapping[Generator, Tensor]

    def inputs(self, inputs: Leaves) -> Leaves:
        """With the first states."""
        return (*inputs[: self.leaves], *self.states.values(), *inputs[self.leaves :])

    def inner(self, outer: Side) -> Side:
        """The trace has these leaves already."""
        return outer._replace(state=(*outer.state, *map(Spec.of, self.states.values())))

    def outputs(self, outputs: Leaves, loop: Loop) -> Leaves:
        """The generators are left as the plain loop leaves them."""
        end = self.leaves + len(self.states)
        with functorch.outside_transforms():
            for generator, state in zip(self.states, outputs[self.leaves : end], strict=True):
                generator.set_state(functorch.example_value(state).clone())
        return outputs[: self.leaves] + outputs[end:]

    def shown(self, leaves: Cotangents) -> Cotangents:
        """Without these leaves."""
        return leaves[: self.leaves] + leaves[self.leaves + len(self.states) :]


@dataclass(frozen=True)
class NoiseAhead(Adapter):
    """For a step whose draws are split off: the state's `leaves` have none for its `generators`."""

    leaves: int
    generators: tuple[Generator, ...]

    def inner(self, outer: Side) -> Side:
        """In PyTorch, the step draws from the live generators."""
        step = functools.partial(drawing_step, outer.step, self.leaves, self.generators)
        return outer._replace(step=step)

    def outputs(self, outputs: Leaves, loop: Loop) -> Leaves:
        """The generators are left as the plain loop leaves them."""
        assert isinstance(loop, CompiledLoop)
        assert loop.noise is not None
        loop.noise.advance_generators(loop.steps_taken())
        return outputs


@dataclass(frozen=True)
class ChecksLeaf(Adapter):
    """The leaf that says whether the step's checks have all passed. It follows the own `leaves`."""

    leaves: int
    device: torch.device

    def inputs(self, inputs: Leaves) -> Leaves:
        """It starts as true."""
        passed = torch.ones((), dtype=torch.bool, device=self.device)
        return (*inputs[: self.leaves], passed, *inputs[self.leaves :])

    def inner(self, outer: Side) -> Side:
        """The trace has this leaf already."""
        spec = Spec(torch.Size(), torch.bool, self.device)
        return outer._replace(
            state=(*outer.state[: self.leaves], spec, *outer.state[self.leaves :])
        )

    def outputs(self, outputs: Leaves, loop: Loop) -> Leaves:
        """Raises FailedCheck unless it is still true. In a CUDA graph, the device asserts that."""
        if devices.is_capturing(self.device):
            torch_private.assert_async(outputs[self.leaves], _FAILED_IN_A_GRAPH)
        elif not outputs[self.leaves]:
            raise FailedCheck
        return outputs[: self.leaves] + outputs[self.leaves + 1 :]

    def shown(self, leaves: Cotangents) -> Cotangents:
        """Without this leaf."""
        return leaves[: self.leaves] + leaves[self.leaves + 1 :]
