"""What a loop would do, without running it."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from revstep.api import promises, selection
from revstep.compiler.executor import description
from revstep.compiler.executor.compiling import try_compile
from revstep.core import checks
from revstep.core.backends import Backend
from revstep.core.specs import Spec, Specs
from revstep.eager import plain
from revstep.runtime.call import Call, describe
from revstep.runtime.rng import Generators
from revstep.tape import options
from revstep.tape import plan as planning
from revstep.tape.options import Tape
from revstep.tape.sizes import format_bytes

_NO_XS: Any = object()


@dataclass(frozen=True, repr=False)
class Explanation:
    """How a loop would run. It prints as a summary, without its generated source.

    Attributes:
        backend: "triton", "c" or "torch".
        unfused: What stays in PyTorch, or why everything does. None if the whole step is fused.
        kernels: What one step runs, forward and in reverse.
        tape: What the tape holds.
        tape_bytes: Its size.
        recomputation: How many times, on average, the tape has each step advanced.
        source: The generated code.
    """

    backend: str
    unfused: str | None
    kernels: str
    tape: str
    tape_bytes: int
    recomputation: float
    source: str

    def __repr__(self) -> str:
        """A line for each attribute, and one more for each further obstacle."""
        lines = {
            "back end": self.backend,
            "not fused": self.unfused or "nothing",
            "kernels": self.kernels,
            "tape": self.tape,
            "tape bytes": f"{self.tape_bytes} ({format_bytes(self.tape_bytes)})",
            "recomputation": f"{self.recomputation:.2f} forward passes",
            "source": f"{len(self.source.splitlines())} lines, in .source"
            if self.source
            else "none generated",
        }
        rows = (f"{label:<15}{text}" for label, text in lines.items())
        return "\n".join(row.replace("\n", "\n" + 15 * " ") for row in rows)


def explain(
    step: Callable[..., Any],
    state: Any,
    *args: Any,
    steps: int | None = None,
    xs: Any = _NO_XS,
    every: int = 1,
    at: Iterable[int] | None = None,
    tape: Tape | None = None,
    backend: Backend = "auto",
    progress: bool = False,
    strong_zero: bool = False,
) -> Explanation:
    """Describe how `loop` would run and differentiate this step; with `xs=`, how `scan` would.

    It calls the step up to four times, on a copy of the state, and puts the random generators
    back.
    """
    scanning = xs is not _NO_XS
    step, promise = promises.unwrap(step)
    ys = selection.checked(checks.integer("every", every, least=1), at)
    call = Call(step, scanning=scanning, kept=ys.kept, promise=promise)
    inputs = call.bind(state, xs if scanning else None, args, steps)
    ys.check_count(call.steps)
    strong_zero = checks.flag("strong_zero", strong_zero)
    on_copies = inputs._replace(state=tuple(leaf.clone() for leaf in inputs.state))
    with Generators(leaf.device for leaf in inputs.state).preserved():
        compilation = try_compile(
            call, on_copies, backend, strong_zero=strong_zero, explaining=True
        )

    fused = compilation.fused
    if fused is None:
        calls, specs = plain.survey(call, inputs)
        kernels = f"{calls} PyTorch calls per step; in reverse, those again and their derivatives"
        planned = _plan_tape(call, options.checked(tape), specs)
        return Explanation("torch", compilation.reason, kernels, *planned, source="")
    tape = options.checked(tape)
    found = description.describe(fused, tape)
    specs = fused.traced.state_specs()
    if fused.code.program is not None:
        specs += tuple(map(Spec.of, fused.traced.rng_states.values()))
    tape = planning.left_for_states(tape, specs, call.steps, lambda: found.inner_tape_bytes)
    planned = _plan_tape(call, tape, specs, found.taped_leaves, found.intermediates, found.work)
    if torch.is_grad_enabled():
        planned = planned.plus(found.noise_bytes, "random numbers")
        planned = planned.plus(found.constant_bytes, "leaves that never change")
        planned = planned.plus(found.inner_tape_bytes, "inner loops' states")
    return Explanation(fused.backend, fused.unfused, found.summary, *planned, source=found.source)


class _PlannedTape(NamedTuple):
    contents: str
    nbytes: int
    recomputation: float

    def plus(self, nbytes: int, what: str) -> "_PlannedTape":
        """With something that is kept beside the states."""
        if not nbytes:
            return self
        contents = f"{format_bytes(nbytes)} of {what}"
        if self.nbytes:
            contents = f"{self.contents}; {contents}"
        return self._replace(contents=contents, nbytes=self.nbytes + nbytes)


def _plan_tape(
    call: Call,
    tape: Tape,
    specs: Specs,
    taped: list[bool] | None = None,
    intermediates: planning.Intermediates | None = None,
    work: int | None = None,
) -> _PlannedTape:
    """`specs` are the state's, then those of any random generators that ride with it."""
    if not call.steps or not torch.is_grad_enabled():
        return _PlannedTape("none", 0, 1.0)
    plan = planning.make(tape, specs, call.steps, taped, intermediates, work)
    named = zip(call.state.names, plan.specs, strict=False)
    held = [f"{name}: {describe(spec)}" for name, spec in named if spec.nbytes]
    hidden = plan.specs[len(call.state.specs) : plan.leaves]
    if any(spec.nbytes and spec.shape for spec in hidden):  # the leaf for checks has no axes
        held.append("random generators")
    is_cut = intermediates is not None and intermediates.is_cut
    if plan.intermediates and not is_cut:
        held.append(f"{plan.intermediates} of the results of PyTorch's calls")

    contents = "none"
    if plan.intermediates and is_cut:
        held.append(_describe_values(plan.specs[plan.leaves :]))
        contents = f"what the gradients read of each of {call.steps} steps: {', '.join(held)}"
    elif held:
        contents = f"{plan.capacity} of {call.steps} states, each of {', '.join(held)}"
        if taped is not None and not all(
            spec.nbytes for spec in plan.specs[: len(call.state.specs)]
        ):
            contents += " (the gradients read no other leaf)"
    if plan.lossy:
        contents += f", rounded to {tape.dtype}"
    if plan.window:
        window = _describe_values(tuple(spec for spec in plan.window if spec.nbytes))
        contents += f"; what the gradients read of {plan.block} steps at a time: {window}"
    if plan.offloaded:
        contents += f", offloaded to {tape.offload}"
    return _PlannedTape(contents, plan.nbytes, 1 + plan.recomputed / call.steps)


def _describe_values(specs: Specs) -> str:
    """As in "9 × float32[44, 44, 44], 1 × uint8[44, 44]"."""
    counts = Counter(map(describe, specs))
    return ", ".join(f"{count} × {text}" for text, count in counts.items())
