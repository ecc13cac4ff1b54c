"""Refuses a step that can tell how its state lies in memory, unless that is always contiguous."""

from revstep.compiler.frontend.recording import Recorder, Recording
from revstep.core import functorch, torch_private
from revstep.core.errors import Unsupported
from revstep.core.specs import Leaves


def check(recorder: Recorder, recording: Recording) -> None:
    """A trace is of contiguous inputs. It holds for others unless the step can tell them apart."""
    alias = recording.tracer.builder.aliases.layout_dependence
    query = recording.tracer.layout_query
    if alias is None and query is None:
        return
    contiguous_later = recording.stays_contiguous or recorder.call.steps == 1
    if contiguous_later and _starts_contiguous(recorder.state, recorder.xs):
        return
    cause = "the state or xs is not contiguous at every step"
    if alias is not None:
        raise Unsupported(
            f"it writes in place after {alias.describe()}, which copies or not by the layout, and "
            f"{cause}",
            "write into a clone()",
        )
    if query is not None:
        raise Unsupported(
            f"the result of {query.describe()}, depends on the layout, and {cause}",
            "call contiguous() first",
        )


def _starts_contiguous(state: Leaves, xs: Leaves) -> bool:
    inputs = (*state, *(leaf[0] for leaf in xs))
    if torch_private.in_transform():
        inputs = tuple(map(functorch.example_value, inputs))
    return all(leaf.is_contiguous() for leaf in inputs)
