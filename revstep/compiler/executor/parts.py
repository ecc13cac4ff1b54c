"""Hands each graph of a partitioned trace to the pipeline, once for each trace."""

from typing import NamedTuple

from revstep.compiler.frontend.instructions import Trace
from revstep.compiler.frontend.partition import EagerPart, FusedPart, partition
from revstep.compiler.passes import limits
from revstep.compiler.passes.layout import Transposition
from revstep.compiler.pipeline import CompiledStep, lay_out
from revstep.core import cache
from revstep.core.backends import Backend
from revstep.core.errors import Unsupported


class CompiledPart(NamedTuple):
    """A `FusedPart` with its kernels. Its arrays "x" and "y" are numbered by instruction."""

    code: CompiledStep
    inputs: list[int]
    outputs: list[int]


class CompiledTrace(NamedTuple):
    """A `Partition` with kernels in the place of its graphs. `whole` may have a `transposition`."""

    whole: CompiledStep | None
    parts: list[CompiledPart | EagerPart]
    unfused: dict[int, Unsupported]
    transposition: Transposition | None = None


def compile_trace(
    trace: Trace, backend: Backend, strong_zero: bool, may_transpose: bool = True
) -> CompiledTrace:
    """Partition and schedule a trace. Raises Unsupported for one that is past a limit."""
    outcome = _compiled_or_refused(trace, backend, strong_zero, may_transpose)
    if isinstance(outcome, Unsupported):
        raise outcome.copy()
    return outcome


@cache.memoized(64)
def _compiled_or_refused(
    trace: Trace, backend: Backend, strong_zero: bool, may_transpose: bool
) -> CompiledTrace | Unsupported:
    """A refusal is remembered too, as it is slow to repeat."""
    try:
        return _compile(trace, backend, strong_zero, may_transpose)
    except Unsupported as error:
        return error.copy()


def _compile(
    trace: Trace, backend: Backend, strong_zero: bool, may_transpose: bool
) -> CompiledTrace:
    found = partition(trace, strong_zero=strong_zero)
    if found.whole is not None:
        step, transposition = (
            lay_out(found.whole, backend) if may_transpose else (found.whole, None)
        )
        whole = CompiledStep(step, trace.dtype, backend, strong_zero)
        limits.check_limits(whole.stages(with_y=True).stages())
        return CompiledTrace(whole, [], found.unfused, transposition)
    parts: list[CompiledPart | EagerPart] = []
    for part in found.parts:
        if isinstance(part, FusedPart):
            code = CompiledStep(part.step, trace.dtype, backend, strong_zero)
            parts.append(CompiledPart(code, part.inputs, part.outputs))
        else:
            parts.append(part)
    compiled = [part.code for part in parts if isinstance(part, CompiledPart)]
    limits.check_limits([s for code in compiled for s in code.stages(with_y=True).stages()])
    return CompiledTrace(None, parts, found.unfused)
