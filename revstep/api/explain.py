"""What a loop would do, without running it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from revstep import compiler
from revstep.core import checks
from revstep.core.backends import Backend
from revstep.core.specs import Specs
from revstep.eager import plain
from revstep.runtime.call import Call, CallInputs, describe
from revstep.runtime.rng import Generators
from revstep.tape import options, schedule
from revstep.tape import plan as planning
from revstep.tape.options import Tape
from revstep.tape.sizes import format_bytes

_NO_XS: Any = object()


@dataclass(frozen=True, repr=False)
class Explanation:
    """Print it. `recomputation` is how many times, on average, the tape has each step advanced."""

    backend: str
    unfused: str | None
    kernels: str
    tape: str
    tape_bytes: int
    recomputation: float
    source: str

    def __repr__(self) -> str:
        lines = {
            "back end": self.backend,
            "not fused": self.unfused or "nothing",
            "kernels": self.kernels,
            "tape": self.tape,
            "tape bytes": f"{self.tape_bytes} ({format_bytes(self.tape_bytes)})",
            "recomputation": f"{self.recomputation:.2f} forward passes",
            "source": "above" if self.source else "none generated",
        }
        summary = "\n".join(f"{label:<15}{text}" for label, text in lines.items())
        return f"{self.source}\n{summary}".lstrip()  # the long part first, to scroll away


def explain(
    step: Callable[..., Any],
    state: Any,
    *args: Any,
    steps: int | None = None,
    xs: Any = _NO_XS,
    every: int = 1,
    tape: Tape | None = None,
    backend: Backend = "auto",
    progress: bool = False,
    strong_zero: bool = False,
) -> Explanation:
    """Describe how `loop` would run and differentiate this step; with `xs=`, how `scan` would.

    It calls the step up to four times, on a copy of the state, and puts the random generators
    back.
    """
    call = Call(step, scanning=xs is not _NO_XS, every=checks.integer("every", every, least=1))
    leaves, inputs, params = call.bind(state, xs if call.scanning else None, args, steps)
    copies = tuple(leaf.clone() for leaf in leaves)
    strong_zero = checks.flag("strong_zero", strong_zero)
    with Generators(leaf.device for leaf in leaves).preserved():
        compiled = compiler.try_compile(
            call, CallInputs(copies, inputs, params), backend, strong_zero=strong_zero, warn=False
        )
    fused, unfused = compiled.fused, compiled.reason
    if fused is None:
        calls, specs = plain.survey(call, CallInputs(leaves, inputs, params))
        kernels = f"{calls} PyTorch calls per step; in reverse, those again and their derivatives"
        return Explanation("torch", unfused, kernels, *_tape(call, tape, specs, None), "")

    kernels, source, read = fused.describe()
    tape_lines = _tape(call, tape, call.state.specs, read)
    return Explanation(fused.backend, fused.unfused, kernels, *tape_lines, source)


def _tape(
    call: Call, tape: Tape | None, specs: Specs, read: list[bool] | None
) -> tuple[str, int, float]:
    tape = options.checked(tape)
    if not call.steps or not torch.is_grad_enabled():
        return "none", 0, 1.0
    plan = planning.make(tape, specs, call.steps, read)
    named = zip(call.state.names, plan.specs, strict=False)
    holds = [f"{name}: {describe(spec)}" for name, spec in named if spec.nbytes]
    if len(specs) > len(call.state.specs):
        holds.append("random generators")
    held = (
        f"{plan.capacity} of {call.steps} states, each of {', '.join(holds)}" if holds else "none"
    )
    unread = any(not spec.nbytes for spec in plan.specs) and read is not None
    if unread and holds:
        held += " (the gradients read no other leaf)"
    if plan.lossy:
        held += f", rounded to {tape.dtype}"
    if plan.offloaded:
        held += f", offloaded to {tape.offload}"
    return held, plan.nbytes, 1 + schedule.recomputed(call.steps, plan.capacity - 1) / call.steps
