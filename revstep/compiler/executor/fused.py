"""One call of a loop whose step has been traced: its system, its inputs and its description."""

import functools
from typing import Any

import torch

from revstep.compiler.executor.compiled import CompiledLoop
from revstep.compiler.executor.fallback import Fallback, run_trace
from revstep.compiler.executor.partial import PartialLoop
from revstep.compiler.executor.parts import CompiledPart, compile_trace
from revstep.compiler.executor.workspace import Constants
from revstep.compiler.frontend.instructions import Trace
from revstep.compiler.frontend.sites import CallSite
from revstep.compiler.frontend.tracing import TraceResult
from revstep.compiler.pipeline import CompiledStep, Names
from revstep.core import functorch
from revstep.core.backends import Backend
from revstep.core.errors import Unsupported
from revstep.core.specs import Leaves
from revstep.eager.loop import EagerLoop
from revstep.runtime import context
from revstep.runtime.call import Call
from revstep.tape.options import Tape


class Fused:
    """Raises Unsupported if no part of the step is worth a kernel.

    Under a transform any trace will do, since it knows all that the step captures.
    """

    def __init__(
        self,
        call: Call,
        state: Leaves,
        xs: Leaves,
        traced: TraceResult,
        backend: Backend,
    ) -> None:
        trace = traced.trace
        self.labels = traced.labels  # the user's names and lines, for `describe`
        self.backend, self._call, self._trace = backend, call, trace
        self.inputs = (*state, *xs, *traced.params)
        self._constants = Constants(traced.scalars, traced.objects)
        self.whole, self._parts, foreign = compile_trace(trace, backend, traced.strong_zero)
        reasons = (_reason(trace, n, line) for n in foreign if (line := traced.sites[n]))
        self.unfused = "; ".join(dict.fromkeys(reasons)) or None
        kernels = [part.code for part in self._parts if isinstance(part, CompiledPart)]
        self.no_kernels: str | None = None  # why all of it runs in PyTorch, if it does
        if self.whole is not None:
            self.whole.forward(call.every == 1 and len(trace.results) > trace.leaves).load()
        elif traced.strong_zero or not kernels:
            reason = (
                f"{self.unfused}, cannot be fused"
                if self.unfused
                else "the state and y are not all of one dtype and device"
            )
            if traced.strong_zero or not functorch.in_transform_or_forward_ad():
                raise Unsupported(reason)
            self.no_kernels = reason
        for code in kernels:
            code.forward(True).load()

    def loop(self, tape: Tape, progress: bool, requested: Backend) -> CompiledLoop | PartialLoop:
        call, trace = self._call, self._trace
        settings: dict[str, Any] = {
            "state_count": trace.leaves,
            "xs_count": len(call.xs.specs),
            "steps": call.steps,
            "every": call.every,
            "tape": tape,
            "progress": progress,
        }
        autocast = context.current_autocast({"cpu", trace.device.type})
        step = functools.partial(run_trace, trace, self._constants, len(call.xs.specs))
        twin = functools.partial(EagerLoop, **settings, step=step, autocast=autocast)
        if self.whole is not None and self.whole.strong_zero:
            requested = self.backend
        settings["fallback"] = Fallback(twin, requested)
        settings["constants"] = self._constants
        settings["y_specs"] = call.y.specs if call.y else ()
        if self.whole is not None:
            return CompiledLoop(**settings, code=self.whole, state_specs=call.state.specs)
        return PartialLoop(**settings, trace=trace, parts=self._parts, autocast=autocast)

    def describe(self) -> tuple[str, str, list[bool] | None]:
        """The kernels of a step, their source, and which leaves of the state the tape holds."""
        loop = self.loop(Tape(), False, self.backend)
        needs_grad = tuple(map(functorch.needs_grad, self.inputs))
        if not any(needs_grad):
            needs_grad = tuple(
                i < loop.state_count and leaf.is_floating_point()
                for i, leaf in enumerate(self.inputs)
            )
        if isinstance(loop, CompiledLoop):
            counts, source = _described(loop.code, loop.active(needs_grad))
            return f"{counts} per step", source, loop.taped_leaves(loop.active(needs_grad))
        descriptions, sources = [], []
        for part in self._parts:
            if isinstance(part, CompiledPart):
                counts, source = _described(
                    part.code, loop.active_in(part, loop.active(needs_grad))
                )
                descriptions.append(f"fused ({counts})")
                sources.append(source)
            else:
                names = dict.fromkeys(self._trace.instructions[n].name for n in part.numbers)
                descriptions.append(f"PyTorch ({', '.join(names)})")
        return ", then ".join(descriptions), "\n".join(sources), None


def _reason(trace: Trace, number: int, site: CallSite) -> str:
    call = trace.instructions[number]
    specs = (call.spec, *(trace.instructions[n].spec for n in call.operands()))
    other = next((s.dtype for s in specs if s and s.dtype not in (trace.dtype, torch.bool)), None)
    return site.describe(f"with {str(other).removeprefix('torch.')}" if other else "")


def _described(code: CompiledStep, active: Names) -> tuple[str, str]:
    reverse = code.reverse(active, active.intersection(code.results))
    passes = {"forward": code.forward(True), **({"reverse": reverse.code} if reverse else {})}
    mark = "//" if code.backend == "c" else "#"
    return (
        ", ".join(f"{p.launches} {name}" for name, p in passes.items()),
        "\n".join(f"{mark} The {name} step\n{p.source}" for name, p in passes.items()),
    )
