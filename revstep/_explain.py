"""What a loop would do, without running it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from revstep import _arguments, _loop, general
from revstep._backends import Backend
from revstep._call import Call, describe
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
            "source": f"\n{self.source}" if self.source else "none generated",
        }
        return "\n".join(f"{label:<15}{text}" for label, text in lines.items())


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

    It takes one step, on a copy of the state, and puts the random generators back.
    """
    call = Call(step, xs is not _NO_XS, _arguments.integer("every", every, least=1))
    leaves, inputs, params = call.bind(state, xs if call.scanning else None, args, steps)
    if backend != "auto" or strong_zero:
        _loop.select(backend, leaves, strong_zero)
    calls, specs = general.survey(call, leaves, inputs, params)
    holds = [f"{name}: {describe(s)}" for name, s in zip(call.state.names, specs, strict=False)]
    holds += ["random generators"] * (len(specs) > len(leaves))
    tape = options.checked(tape)
    held, nbytes, again = "none", 0, 0
    if call.steps and torch.is_grad_enabled():
        plan = planning.make(tape, specs, call.steps)
        held = f"{plan.places} of {call.steps} states, each of {', '.join(holds)}"
        held += f", rounded to {tape.dtype}" * plan.lossy
        held += f", offloaded to {tape.offload}" * plan.offloaded
        nbytes, again = plan.nbytes, schedule.recomputed(call.steps, plan.places - 1)
    return Explanation(
        backend="torch",
        unfused=f"the whole step: {_loop.NOT_FUSED}",
        kernels=f"{calls} PyTorch calls per step; in reverse, those again and their derivatives",
        tape=held,
        tape_bytes=nbytes,
        recomputation=1 + again / max(1, call.steps),
        source="",
    )
