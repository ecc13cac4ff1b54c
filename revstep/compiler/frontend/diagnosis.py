"""Completes the refusal of a whole step with all else that its last traced call showed.

A user who mends one obstacle should not then be told of the next.
"""

from revstep.compiler.frontend import inner_calls, inner_tracing, obstacles, primitives, rewrites
from revstep.compiler.frontend.builder import GraphBuilder
from revstep.compiler.frontend.instructions import Instruction, Trace
from revstep.compiler.frontend.recording import Recorder
from revstep.compiler.frontend.rules import decomposed
from revstep.compiler.frontend.rules.registry import has_rule
from revstep.compiler.frontend.tracer import Tracer
from revstep.core import cache
from revstep.core.errors import Unsupported
from revstep.eager.python_state import writers
from revstep.eager.python_state.snapshot import Snapshot

CARRY_HINT = "carry what changes in the state, or compute it before the loop and pass it as xs"

# Building the graph of a longer trace would hold up the eager executor for seconds.
_MOST_INSTRUCTIONS = 5000

# Whether these fuse shows only in a finished trace.
_UNDECIDED = (
    *(primitives.apply_function, primitives.call_script, primitives.draw, primitives.item),
    *(inner_calls.call_inner, *inner_tracing.MARKS),
)


def completed(refusal: Unsupported, recorder: Recorder) -> Unsupported:
    """`refusal`, then the Python state that has changed, then the calls that would not fuse."""
    if recorder.last_call is None or recorder.step_raised:
        return refusal
    tracer, snapshot = recorder.last_call
    found = [refusal]
    for name in snapshot.changes(caches=False):
        if f"`{name}`" not in refusal.reason:
            found.append(
                Unsupported(f"it changes `{name}`{written_at(name, snapshot)}", CARRY_HINT)
            )
    if snapshot.opaque and snapshot.opaque not in refusal.reason:
        found.append(recorder.uses_opaque(snapshot))
    for call in _unfused_calls(tracer, strong_zero=recorder.strong_zero):
        site, _, _ = call.reason.partition(" cannot be fused")
        if site not in refusal.reason:
            found.append(call)
    return obstacles.joined(found)


def written_at(name: str, snapshot: Snapshot) -> str:
    """As in ", at model.py:12": the line that changes what a snapshot calls `name`, or nothing."""
    line = writers.find_line(name, snapshot.reached.values())
    return f", at {line}" if line else ""


def _unfused_calls(tracer: Tracer, *, strong_zero: bool) -> list[Unsupported]:
    code = tracer.builder.code
    if tracer.internal_error is not None or len(code.instructions) > _MOST_INSTRUCTIONS:
        return []
    trace = tracer.unfinished()
    return rewrites.for_calls(trace, code.sites, _unfused(trace, strong_zero))


@cache.memoized(16)
def _unfused(trace: Trace, strong_zero: bool) -> dict[int, Unsupported]:
    code = trace.instructions
    numbers = (n for n, call in enumerate(code) if call.func is not inner_calls.call_inner)
    builder = GraphBuilder(trace, numbers, {}, strong_zero=strong_zero)
    return {n: refusal for n, refusal in builder.unfused.items() if _is_decided(code[n])}


def _is_decided(instruction: Instruction) -> bool:
    """Of a call with several results that has a rule, the step may use just those that fuse."""
    func = instruction.func
    if func in _UNDECIDED:
        return False
    return instruction.spec is not None or not (has_rule(func) or func in decomposed.CALLS)
