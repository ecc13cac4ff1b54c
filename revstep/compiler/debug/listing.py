"""Prints what each part of the compiler makes of a step."""

from collections.abc import Callable
from typing import Any

from revstep.compiler.debug.passes import check_target
from revstep.compiler.frontend import tracing
from revstep.compiler.frontend.labels import of_part
from revstep.compiler.frontend.partition import FusedPart, partition
from revstep.compiler.ir.arrays import Kind
from revstep.compiler.ir.dump import dump
from revstep.compiler.ir.graph import Graph
from revstep.compiler.ir.labels import Labels
from revstep.compiler.pipeline import IR, CompiledStep, lay_out
from revstep.core.backends import Backend


def dump_passes(
    step: Callable[..., Any],
    state: object,
    *args: object,
    xs: object = None,
    backend: Backend = "c",
) -> str:
    """The trace, then the forward and the reverse step after each pass, and their code.

    A pass that changes nothing is only named. The reverse step is for the gradients of the state,
    of `xs`, and of the parameters that require one. Nothing is built.
    """
    check_target(backend)
    traced = tracing.trace(step, state, *args, xs=xs)
    labels = traced.labels()
    found = partition(traced.trace, strong_zero=False)
    constants = {number for number, param in enumerate(traced.params) if not param.requires_grad}
    listing = _Listing(traced, backend, constants)
    listing.add("trace", traced.dump())
    if found.whole is not None:
        listing.add("graph", dump(found.whole, labels))
        listing.add_step("lay_out", lay_out(found.whole, backend).graph, labels)
    for part in found.parts:
        if isinstance(part, FusedPart):
            listing.add_step("graph", part.step, of_part(labels, traced.trace))
        else:
            listing.add("in PyTorch", ", ".join(f"%{number}" for number in part.numbers))
    return "\n\n".join(listing.sections)


class _Listing:
    """The sections of the text, each under a heading."""

    def __init__(self, traced: tracing.TraceResult, backend: Backend, constants: set[int]) -> None:
        self.sections: list[str] = []
        self._dtype = traced.trace.dtype
        self._backend = backend
        self._constants = {(Kind.PARAM, number) for number in constants}
        self._last_text = ""

    def add(self, heading: str, text: str) -> None:
        changed = text != self._last_text
        self.sections.append(f"== {heading}\n{text}" if changed else f"== {heading}: no change")
        self._last_text = text

    def add_step(self, heading: str, graph: Graph, labels: Labels) -> None:
        def observe(name: str, ir: IR) -> None:
            self.add(name, dump(ir, labels))

        observe(heading, graph)
        code = CompiledStep(graph, self._dtype, self._backend, strong_zero=False, observer=observe)
        self.add("forward code", code.forward(with_y=True).source(labels).rstrip())
        inputs = frozenset(array.name for array in graph.inputs() if array.dtype.is_floating_point)
        needs_grad = code.active(inputs - self._constants)
        reverse = code.reverse(needs_grad, needs_grad.intersection(code.results))
        if reverse is not None:
            self.add("reverse code", reverse.kernel.source(labels).rstrip())
