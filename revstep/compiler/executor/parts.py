"""Hands each graph of a partitioned trace to the pipeline, once for each trace."""

from typing import NamedTuple

from revstep.compiler.executor import prebuild
from revstep.compiler.executor.partial.batching import batch_ffts
from revstep.compiler.executor.partial.program import Program, from_trace
from revstep.compiler.frontend import inner_calls, noise, primitives
from revstep.compiler.frontend.instructions import Trace
from revstep.compiler.frontend.partition import partition
from revstep.compiler.passes import limits
from revstep.compiler.passes.layout import Transposition
from revstep.compiler.pipeline import CompiledStep, lay_out
from revstep.core import cache, collector, progress
from revstep.core.backends import Backend
from revstep.core.errors import Unsupported


class CompiledTrace(NamedTuple):
    """A `Partition` with kernels in the place of its graphs.

    `whole` may have a `transposition`, and may be the rest of a step whose noise is `split` off.
    A `program` `fuses_but_for_solves` if those are all that is unfused, and their functions fuse.
    """

    whole: CompiledStep | None
    program: Program | None
    unfused: dict[int, Unsupported]
    transposition: Transposition | None = None
    split: noise.Split | None = None
    fuses_but_for_solves: bool = False


# A known step comes with the same trace again, which would be slow to hash. It is held for its id.
_by_identity: cache.Table[tuple[Trace, CompiledTrace | Unsupported]] = cache.Table(16)


def compile_trace(
    trace: Trace, backend: Backend, strong_zero: bool, may_transpose: bool = True
) -> CompiledTrace:
    """Partition and schedule a trace. Raises Unsupported for one that is past a limit."""
    key = (id(trace), backend, strong_zero, may_transpose)
    found = _by_identity.get(key)
    if found is None:
        outcome = _compiled_or_refused(trace, backend, strong_zero, may_transpose)
        found = _by_identity.put(key, (trace, outcome))
    _, outcome = found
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


@collector.paused()
@progress.compiling("generating a step's kernels")
def _compile(
    trace: Trace, backend: Backend, strong_zero: bool, may_transpose: bool
) -> CompiledTrace:
    prebuild.start_time_loop(backend)
    split = noise.split(trace)
    options = {"strong_zero": strong_zero, "may_stop": backend == "c"}
    found = partition(split.rest if split else trace, **options)
    if found.whole is not None:
        step, transposition = (
            lay_out(found.whole, backend) if may_transpose else (found.whole, None)
        )
        whole = CompiledStep(step, trace.dtype, backend, strong_zero)
        _check_limits([whole])
        return CompiledTrace(whole, None, found.unfused, transposition, split)
    if split is not None:
        found = partition(trace, **options)
    program = from_trace(
        trace, found, lambda graph: CompiledStep(graph, trace.dtype, backend, strong_zero)
    )
    _check_limits([part.code for part in program.compiled_parts()])
    only_solves = bool(found.unfused) and all(_is_fused_solve(trace, n) for n in found.unfused)
    program = batch_ffts(program, trace)
    return CompiledTrace(None, program, found.unfused, fuses_but_for_solves=only_solves)


def _is_fused_solve(trace: Trace, number: int) -> bool:
    """Whether an instruction is a solve whose functions fuse whole, or picks one of its results."""
    instruction = trace.instructions[number]
    if instruction.func is primitives.item:
        instruction = trace.instructions[next(instruction.operands())]
    if not inner_calls.is_solve(instruction):
        return False
    bodies = (replay.trace for replay, _ in inner_calls.bodies_of(instruction))
    return all(partition(body, strong_zero=False).whole is not None for body in bodies)


def _check_limits(steps: list[CompiledStep]) -> None:
    limits.check_limits(
        [stage for step in steps for stage in step.stages(with_y=True).stages()],
        lambda: (body for step in steps for body in step.forward(with_y=True).schedule.bodies()),
    )
