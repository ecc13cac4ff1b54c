"""The loop of a partly fused step, and its stepper."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from revstep.compiler.executor import prebuild
from revstep.compiler.executor.fallback import Fallback
from revstep.compiler.executor.partial import joint_graph, transforms
from revstep.compiler.executor.partial.plan import Plan, ReverseStep, find_activity, worth_taping
from revstep.compiler.executor.partial.program import Part, Program, TorchPart
from revstep.compiler.executor.partial.replay_check import ResultSums, opaque_parts
from revstep.compiler.executor.partial.runners import (
    FusedRunner,
    Values,
    accumulate,
    make_runner,
)
from revstep.compiler.executor.traced import TracedLoop
from revstep.core import cache, functorch
from revstep.core.errors import InvalidTraceError
from revstep.core.specs import Cotangents, Leaves
from revstep.core.tensors import dense
from revstep.runtime import context, rng
from revstep.runtime.compile_error import CompileError, generating_code
from revstep.runtime.gradients import GradientSums, y_cotangents_at
from revstep.runtime.loop import Loop, Mask
from revstep.runtime.stepper import Outcome, Stepper
from revstep.tape.plan import Intermediates

# A run has up to this many steps. Its part of xs may have to be copied, and is kept this small.
_RUN_STEPS = 64
_RUN_X_BYTES = 2**22

_plans: cache.Table[Plan] = cache.Table(64)


@dataclass(frozen=True, kw_only=True, eq=False)
class PartialLoop(TracedLoop):
    """A loop whose step is a sequence of fused parts and PyTorch calls.

    Attributes:
        program: The step.
        autocast: The settings that PyTorch's calls run under.
        plan: That of the forward pass, if this loop came from `as_run_by`.
    """

    program: Program
    autocast: context.Autocast
    plan: Plan | None = None

    vmap_may_fail = True

    def run(self, inputs: Leaves) -> Leaves:
        """Raises InvalidTraceError if a call draws at a later step only, as no replay would."""
        if not self.program.may_draw:
            return super().run(inputs)
        generators = rng.Generators([self.program.device])
        before = generators.get_states()
        try:
            outputs = super().run(inputs)
        finally:
            if drew := generators.drew_since(before):
                generators.set_states(before)
        if drew:
            names = " or ".join(f"`{name}`" for name in dict.fromkeys(self.program.may_draw))
            raise InvalidTraceError(
                f"{names} draws random numbers at some steps only, which a trace cannot follow; "
                "draw them at every step, outside that call, or pass backend='torch'"
            )
        return outputs

    def forward(self, inputs: Leaves, needs_grad: Mask) -> "PartialStepper":
        """Its stepper owns the stacks of ys."""
        plan = self.make_plan(inputs, needs_grad)
        return PartialStepper(self, plan, inputs[self.state_count :], ys=self.empty_ys())

    def as_run_by(self, stepper: Stepper) -> "PartialLoop":
        """The same loop, with the plan that decided what the tape holds."""
        assert isinstance(stepper, PartialStepper)
        return replace(self, plan=stepper.plan)

    def reverse(
        self, params: Leaves, needs_grad: Mask, residuals: Leaves, y_cotangents: Cotangents
    ) -> "PartialStepper":
        """Its stepper builds each reverse kernel when it first needs it."""
        assert self.plan is not None
        return PartialStepper(
            self, self.plan, params, residuals=residuals, y_cotangents=y_cotangents
        )

    def jvp(self, has_tangent: Mask) -> Loop:
        """The loop of the tangent program."""
        derive = functools.partial(transforms.jvp, self.program, self.by_kind(has_tangent))
        return self._derived(derive, "deriving the tangent step", self.fallback.jvp(has_tangent))

    def vmap(self, is_batched: Mask, size: int) -> Loop:
        """The loop of the batched program."""
        derive = functools.partial(transforms.vmap, self.program, self.by_kind(is_batched), size)
        fallback = self.fallback.vmap(is_batched, size)
        if not size:  # graphs have no empty fields
            return fallback.build()
        return self._derived(derive, "deriving the batched step", fallback)

    def make_plan(self, inputs: Leaves, needs_grad: Mask) -> Plan:
        """How to differentiate the step. A new plan takes the first step, to capture its calls."""
        program = self.program
        activity = find_activity(program, self.by_kind(needs_grad))
        autocasts = any(setting.enabled for setting in self.autocast.values())
        scalars = tuple(repr(self.constants.scalars[number]) for number in program.scalars)
        key = (program, needs_grad, autocasts, scalars)
        if (plan := _plans.get(key)) is not None:
            return plan
        prebuild.start_parts((p.code, activity.names[p]) for p in program.compiled_parts())
        plan = Plan.of(program, activity, {})
        parts = [p for p in plan.derivatives if isinstance(p, TorchPart) and p.can_be_captured]
        if parts and not autocasts:
            with functorch.outside_transforms_and_modes(), context.for_steps(self.autocast):
                plan = Plan.of(program, activity, self._capture(plan, parts, inputs))
        return _plans.put(key, plan)

    def intermediates(self, plan: Plan) -> Intermediates | None:
        """The results of costly calls that a tape should hold, if it has room."""
        taped = worth_taping(plan, self.steps, self.kept.is_all)
        specs = tuple(plan.specs[number] for number in taped)
        return Intermediates(specs, plan.taped_leaves(taped)) if taped else None

    def _capture(
        self, plan: Plan, parts: list[TorchPart], inputs: Leaves
    ) -> dict[Part, joint_graph.JointGraph]:
        """The joint graphs of those of `parts` that can have one.

        The first step may run an inner loop, which must be able to trace its own step.
        """
        with torch.no_grad():
            stepper = PartialStepper(self, plan, inputs[self.state_count :])
            values = stepper.first_values(inputs[: self.state_count])
        joints: dict[Part, joint_graph.JointGraph] = {}
        for part in parts:
            with functorch.isolated():
                joint = joint_graph.capture(
                    functools.partial(part.function, self.constants),
                    tuple(values[number] for number in part.inputs),
                    [number in plan.activity.values for number in part.inputs],
                    is_linear=part.is_linear,
                )
            if joint is not None:
                joints[part] = joint
        return joints

    def _derived(self, derive: Callable[[], Program], activity: str, fallback: Fallback) -> Loop:
        try:
            with generating_code(activity):
                program = derive()
        except CompileError as error:
            return fallback.after(error)
        return replace(
            self,
            program=program,
            plan=None,
            state_count=len(program.state),
            xs_count=len(program.x),
            y_specs=tuple(program.specs[n] for n in program.results[len(program.state) :]),
            fallback=fallback,
        )


class PartialStepper(Stepper):
    """Takes one pass of a `PartialLoop`: a forward one fills `ys`, and a reverse one has none.

    Attributes:
        plan: The one that it follows.
    """

    def __init__(
        self,
        loop: PartialLoop,
        plan: Plan,
        params: Leaves,
        *,
        ys: Leaves = (),
        residuals: Leaves = (),
        y_cotangents: Cotangents = (),
    ) -> None:
        self.plan = plan
        x_bytes = sum(x.nbytes for x in params[: loop.xs_count]) // loop.steps
        self.run_length = max(1, min(_RUN_STEPS, _RUN_X_BYTES // max(1, x_bytes)))
        self._loop = loop
        self._ys = ys
        self._y_cotangents = y_cotangents
        program = self._program = plan.program
        params = tuple(param.detach() for param in params)
        self._xs = params[: loop.xs_count]
        self._sums = GradientSums(self._xs, len(params))

        own = params[loop.xs_count :]
        read = {n for part in program.parts for n in part.inputs}.union(program.results)
        self._params = {n: dense(own[i]) for i, n in program.params.items() if n in read}
        # The place among `params` of each value that is one.
        self._places = {number: i for i, number in enumerate(program.x)}
        self._places |= {number: loop.xs_count + i for i, number in program.params.items()}

        # Joint graphs, gradients and sums are outside autocast, and only the user's calls enter it.
        self._no_autocast = {
            kind: setting._replace(enabled=False) for kind, setting in loop.autocast.items()
        }
        autocast = {} if loop.autocast == self._no_autocast else loop.autocast
        self._runners = {
            part: make_runner(plan, part, own, loop.constants, autocast) for part in program.parts
        }
        self._state_parts = [part for part in program.parts if part in program.state_parts]
        self._reverse_steps: dict[object, ReverseStep] = {}

        # With an opaque part: the forward pass's sums, then the first state if the tape rounds it.
        self._residuals = residuals
        self._first_state: Leaves = ()
        self._result_sums = ResultSums(program, loop.steps) if opaque_parts(program) else None
        if len(residuals) > 1:  # only that step can be repeated exactly
            with context.for_steps(self._no_autocast), torch.no_grad():
                self.first_values(residuals[1:])
            self._check_replay()
            self._result_sums = None

    def first_values(self, state: Leaves) -> Values:
        """All the values of the loop's first step."""
        values = self._params | dict(zip(self._program.state, map(dense, state), strict=True))
        values |= {number: entries[0] for number, entries in self._x_entries(0, 1).items()}
        self._forward(0, self._program.parts, values)
        return values

    def taped_leaves(self) -> list[bool]:
        """Those that a derivative reads, or a part that is run again."""
        return self.plan.taped_leaves()

    def intermediates(self) -> Intermediates | None:
        """As the loop has them."""
        return self._loop.intermediates(self.plan)

    def inner_tape_bytes(self) -> int:
        """As its plan has it."""
        with generating_code("differentiating the step"):
            return self.plan.inner_tape_bytes()

    def advance(self, state: Leaves, start: int, steps: int, record: Leaves | None) -> Leaves:
        """Run each part of each step in turn. One that serves only y runs where y is kept."""
        program = self._program
        kept = self._loop.kept
        slots = self._slots(record) if record else {}
        state = tuple(dense(leaf.detach()) for leaf in state)
        if start == 0 and self._result_sums is not None and self._loop.tape.dtype is not None:
            self._first_state = tuple(leaf.clone() for leaf in state)
        xs = self._x_entries(start, steps)
        next_state, y = program.results[: len(state)], program.results[len(state) :]
        ys = [iter(stack[kept.entries(start, start + steps)]) for stack in self._ys]
        with context.for_steps(self._no_autocast), torch.no_grad():
            for t in range(start, start + steps):
                values = self._params.copy()
                values.update(zip(program.state, state, strict=True))
                for number, entries in xs.items():
                    values[number] = entries[t - start]
                keeps_y = self._ys and t in kept
                self._forward(t, program.parts if keeps_y else self._state_parts, values)
                for number, entries in slots.items():
                    entries[t - start].copy_(values[number])
                if keeps_y:
                    for stack, number in zip(ys, y, strict=True):
                        next(stack).copy_(values[number])
                state = tuple([values[number] for number in next_state])
        return state

    def finish(self, state: Leaves) -> Outcome:
        """The last state is copied, since a step may pass a leaf through."""
        outputs = (*(leaf.clone() for leaf in state), *self._ys)
        pairs = zip(outputs, self._program.results, strict=True)
        active = self.plan.activity.values
        constant = tuple(leaf for leaf, number in pairs if number not in active)
        if self._result_sums is None:
            return Outcome(outputs, constant)
        return Outcome(outputs, constant, residuals=(self._result_sums.table(), *self._first_state))

    def reverse(self, cotangent: Cotangents, start: int, record: Leaves) -> Cotangents:
        """For each step, repeat the parts whose results are needed, and then differentiate."""
        slots = self._slots(record)
        taped = tuple(slots)
        slots |= self._x_entries(start, len(record[0]))
        with context.for_steps(self._no_autocast), torch.no_grad():
            for offset in reversed(range(len(record[0]))):
                values = self._params.copy()
                for number, entries in slots.items():
                    values[number] = entries[offset]
                cotangent = self._reverse_step(start + offset, values, cotangent, taped)
        # A gradient may be a view of the tape, whose slots are about to be written again.
        return tuple(None if leaf is None else leaf.clone() for leaf in cotangent)

    def gradients(self) -> Cotangents:
        """The sums of PyTorch's parts, plus those that the kernels have kept."""
        self._check_replay()
        for runner in self._runners.values():
            if isinstance(runner, FusedRunner):
                for i, gradient in runner.workspace.gradients().items():
                    self._sums.add(len(self._xs) + i, gradient)
        return self._sums.totals()

    def _forward(self, t: int, parts: Sequence[Part], values: Values) -> None:
        try:
            for part in parts:
                self._runners[part].forward(values)
        except Exception as error:
            error.add_note(f"at step {t} of the loop")
            raise
        if self._result_sums is not None:
            self._result_sums.note(t, parts, values)

    def _check_replay(self) -> None:
        if self._result_sums is not None:
            self._result_sums.compare(self._residuals[0])

    def _slots(self, record: Leaves) -> dict[int, tuple[Tensor, ...]]:
        """By each value that a record holds, its entries."""
        numbers = self._program.state
        if len(record) > len(numbers):
            numbers += worth_taping(self.plan, self._loop.steps, self._loop.kept.is_all)
        specs = self.plan.specs
        pairs = zip(numbers, record, strict=True)
        return {n: stack.unbind() for n, stack in pairs if stack.shape[1:] == specs[n].shape}

    def _x_entries(self, start: int, steps: int) -> dict[int, tuple[Tensor, ...]]:
        """By each value that is a leaf of x, its entries for a run."""
        pairs = zip(self._program.x, self._xs, strict=True)
        return {number: dense(leaf[start : start + steps]).unbind() for number, leaf in pairs}

    def _reverse_step(
        self, t: int, values: Values, cotangent: Cotangents, taped: tuple[int, ...]
    ) -> Cotangents:
        if self._y_cotangents:
            cotangent += y_cotangents_at(t, self._y_cotangents, self._loop.kept)
        cotangents: Values = {}
        for number, seed in zip(self._program.results, cotangent, strict=True):
            if seed is not None and number in self.plan.activity.values:
                accumulate(cotangents, number, dense(seed))

        key = (tuple(cotangents), taped)
        if key not in self._reverse_steps:
            self._reverse_steps[key] = self.plan.reverse_step(*key)
        repeated, differentiated, _ = self._reverse_steps[key]
        try:
            for part in repeated:
                self._runners[part].repeat(values)
            if self._result_sums is not None:
                self._result_sums.note(t, repeated, values)
            for part in differentiated:
                self._runners[part].reverse(values, cotangents)
        except Exception as error:
            error.add_note(f"at step {t} of the loop, in its backward pass")
            raise

        for number, term in cotangents.items():
            if number in self._places:
                self._sums.add_from_step(self._places[number], t, term)
        return tuple(map(cotangents.get, self._program.state))
