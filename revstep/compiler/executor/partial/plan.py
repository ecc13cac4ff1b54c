"""Plans the reverse pass of a partly fused step.

Each part's derivative reads some of the step's values. The reverse step finds each of those on the
tape, or else runs again the part that makes it, and whatever that part reads in turn. So a part
whose results no derivative reads, such as a last FFT, is not repeated, and a leaf of the state that
nothing reads is not taped.
"""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from revstep.compiler.executor.partial.joint_graph import JointGraph
from revstep.compiler.executor.partial.program import (
    CompiledPart,
    OwnDerivative,
    Part,
    Program,
    TorchPart,
)
from revstep.compiler.ir.arrays import Kind, Names
from revstep.core import cache
from revstep.core.specs import Spec, total_bytes
from revstep.runtime.compile_error import generating_code
from revstep.runtime.loop import Inputs, Mask

# Costly results go on the tape up to this many bytes in all, or the size of the states if that is
# more. Past that, memory matters more than a second forward pass.
_MOST_KEPT_BYTES = 128 * 2**20


class Activity(NamedTuple):
    """What may depend, at some step, on an input that needs a gradient.

    Attributes:
        values: Those of the program.
        names: For each fused part, its own arrays.
    """

    values: frozenset[int]
    names: Mapping[Part, Names]


@cache.memoized(64)
def find_activity(program: Program, needs_grad: Inputs[bool]) -> Activity:
    """Follow the inputs in `needs_grad` through the parts, until no further leaf is reached."""
    params = {(Kind.PARAM, number) for number, flag in enumerate(needs_grad.params) if flag}
    active = {value for number, value in program.params.items() if needs_grad.params[number]}
    active.update(itertools.compress(program.state + program.x, needs_grad.state + needs_grad.xs))
    names: dict[Part, Names] = {}
    while True:
        for part in program.parts:
            inputs = active.intersection(part.inputs)
            if isinstance(part, CompiledPart):
                with generating_code("differentiating the step"):
                    names[part] = part.code.active(
                        frozenset(params | {(Kind.X, n) for n in inputs})
                    )
                flags = [(Kind.Y, array) in names[part] for array in part.arrays]
                active.update(itertools.compress(part.outputs, flags))
            elif inputs and part.is_differentiable:
                active.update(n for n in part.outputs if program.specs[n].is_differentiable)
        carried = zip(program.state, program.results, strict=False)
        reached = {leaf for leaf, result in carried if result in active}
        if reached <= active:
            return Activity(frozenset(active), names)
        active |= reached


class Derivative(NamedTuple):
    """How a part is differentiated: by kernels, by its `joint` graph, by its own rule, or autograd.

    Attributes:
        reads: The values that it needs.
        residuals: The values that the joint graph makes besides the part's outputs.
        needs_grad: For a part's own rule, which of its operands and parameters need a gradient.
    """

    reads: tuple[int, ...]
    joint: JointGraph | None = None
    residuals: tuple[int, ...] = ()
    needs_grad: Mask | None = None

    @property
    def is_by_autograd(self) -> bool:
        """For a part that PyTorch runs, whether it must be run again to be differentiated."""
        return self.joint is None and self.needs_grad is None


class ReverseStep(NamedTuple):
    """The work of one reverse step.

    Attributes:
        repeated: The parts to run again, in order.
        differentiated: Those to differentiate, from last to first.
        read: The values that those need and that none of them makes.
    """

    repeated: list[Part]
    differentiated: list[Part]
    read: set[int]


@dataclass(frozen=True, eq=False)
class Plan:
    """How a program is differentiated.

    Attributes:
        program: The step.
        activity: Which of its values have a derivative.
        derivatives: Of each part that has an active output.
        specs: Of the program's values, and of the residuals.
    """

    program: Program
    activity: Activity
    derivatives: Mapping[Part, Derivative]
    specs: Mapping[int, Spec]

    @classmethod
    def of(cls, program: Program, activity: Activity, joints: Mapping[Part, JointGraph]) -> "Plan":
        """The plan that uses these joint graphs."""
        specs = dict(program.specs)
        derivatives: dict[Part, Derivative] = {}
        for part in program.parts:
            if activity.values.isdisjoint(part.outputs):
                continue
            if isinstance(part, CompiledPart):
                with generating_code("differentiating the step"):
                    read = part.code.read_in_reverse(activity.names[part])
                derivatives[part] = Derivative(tuple(n for n in part.inputs if (Kind.X, n) in read))
            elif part.own_derivative is not None:
                derivatives[part] = _by_own_rule(part.own_derivative, activity)
            elif (joint := joints.get(part)) is None:
                derivatives[part] = Derivative(part.inputs)
            else:
                residuals = dict(enumerate(joint.residuals, max(specs) + 1))
                specs |= residuals
                values = (*part.inputs, *part.outputs, *residuals)
                reads = tuple(values[place] for place in joint.reads)
                derivatives[part] = Derivative(reads, joint, tuple(residuals))
        return cls(program, activity, derivatives, specs)

    def made_by(self, part: Part) -> tuple[int, ...]:
        """A part's outputs, then its residuals."""
        derivative = self.derivatives.get(part)
        return part.outputs + derivative.residuals if derivative else part.outputs

    def reverse_step(self, seeded: Collection[int], taped: Collection[int]) -> ReverseStep:
        """The work for cotangents of the values `seeded`, if the tape has those `taped`."""
        reached = set(seeded)
        needed: set[int] = set()
        repeated: list[Part] = []
        differentiated = []
        for part in reversed(self.program.parts):
            derivative = self.derivatives.get(part)
            by_autograd = False
            if derivative and self.activity.values & reached.intersection(part.outputs):
                differentiated.append(part)
                reached.update(part.inputs)
                needed.update(derivative.reads)
                by_autograd = isinstance(part, TorchPart) and derivative.is_by_autograd
            if by_autograd or needed.intersection(self.made_by(part)).difference(taped):
                repeated.insert(0, part)
                needed.difference_update(self.made_by(part))
                needed.update(part.inputs)
        return ReverseStep(repeated, differentiated, needed)

    def inner_tape_bytes(self) -> int:
        """The room in which the fused parts' reverse steps keep the states of inner loops."""
        parts = (part for part in self.derivatives if isinstance(part, CompiledPart))
        return sum(part.code.inner_tape_bytes(self.activity.names[part]) for part in parts)

    def taped_leaves(self, taped: Collection[int] = ()) -> list[bool]:
        """For each leaf of the state, whether the reverse pass reads it, given what is `taped`."""
        read = self.reverse_step(self.program.results, taped).read
        return [leaf in read for leaf in self.program.state]


def _by_own_rule(own: OwnDerivative, activity: Activity) -> Derivative:
    assert own.call.pull_back is not None
    needs_grad = tuple(number in activity.values for number in own.operands + own.params)
    reads = own.params
    if own.call.pull_back.reads_results(own.traces, own.call.options, needs_grad):
        reads += own.results
    return Derivative(reads, needs_grad=needs_grad)


@cache.memoized(64)
def worth_taping(plan: Plan, steps: int, keeps_all: bool) -> tuple[int, ...]:
    """The costly results to tape, for a loop that keeps the y of all steps or only of some."""
    program = plan.program
    costly = [part for part in program.parts if isinstance(part, TorchPart) and part.is_costly]
    if not keeps_all:
        costly = [part for part in costly if part in program.state_parts]
    room = max(_MOST_KEPT_BYTES // steps, total_bytes(plan.specs[n] for n in program.state))

    def kept(parts: list[TorchPart]) -> list[int]:
        """Those of some parts' values that are read, if none of them is run again."""
        values = {number for part in parts for number in plan.made_by(part)}
        return sorted(values & plan.reverse_step(program.results, values).read)

    def size(values: Collection[int]) -> int:
        return total_bytes(plan.specs[number] for number in values)

    costly.sort(key=lambda part: size(plan.made_by(part)))
    while size(values := kept(costly)) > room:
        costly.pop()
    return tuple(values)
