"""Holds the passes `jvp` and `vmap` to the meaning of the graph that they transform."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from revstep.compiler.debug.compare import first_difference, random_like
from revstep.compiler.debug.passes import Fault
from revstep.compiler.ir.arrays import Kind, Name
from revstep.compiler.ir.custom_gradient import has_custom
from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.evaluate import evaluate
from revstep.compiler.ir.graph import Graph
from revstep.compiler.passes.jvp import jvp, tangent_offsets
from revstep.compiler.passes.vmap import vmap

_Tensors = Mapping[Name, Tensor]


def check_transforms(step: Graph, inputs: Environment) -> Fault | None:
    """Evaluate a step's tangent and a batch of two, against what PyTorch makes of the step."""
    arrays = (array for array in step.inputs() if array.kind is not Kind.IOTA)
    tensors = {array.name: inputs.array(array).detach().contiguous() for array in arrays}
    for name, check in (("jvp", _tangents), ("vmap", _batches)):
        found = first_difference(*check(step, replace(inputs, tensors=tensors)))
        if found is not None:
            (kind, number), how = found
            return Fault(f"the pass `{name}`", f"{kind}{number} {how}")
    return None


def _results(graph: Graph, inputs: Environment, tensors: _Tensors) -> dict[Name, Tensor]:
    """What a graph writes, with `tensors` beside its other inputs or in their place."""
    written = evaluate(graph, replace(inputs, tensors={**inputs.tensors, **tensors}))
    return {array.name: value for array, value in written.items()}


def _tangents(step: Graph, inputs: Environment) -> tuple[_Tensors, _Tensors]:
    """The tangent of each result, from the pass and from PyTorch."""
    primals = {name: t for name, t in inputs.tensors.items() if t.is_floating_point()}
    if not primals or not all(primal.isfinite().all() for primal in primals.values()):
        return {}, {}  # at a NaN, the tangents of PyTorch's own spellings of a call differ
    if has_custom(step):
        return {}, {}  # PyTorch takes its tangents
    tangents = {name: random_like(primal) for name, primal in primals.items()}
    first_free = 1 + max(number for _, number in inputs.tensors)
    names = {(kind, number): (kind, first_free + number) for kind, number in primals}
    given = {names[name]: tangent for name, tangent in tangents.items()}
    written = _results(jvp(step, names), inputs, given)
    offsets = tangent_offsets(step)
    actual = {(kind, number - offsets[kind]): value for (kind, number), value in written.items()}

    def float_results(tensors: _Tensors) -> _Tensors:
        return {k: v for k, v in _results(step, inputs, tensors).items() if v.is_floating_point()}

    return actual, torch.func.jvp(float_results, (primals,), (tangents,))[1]


def _batches(step: Graph, inputs: Environment) -> tuple[_Tensors, _Tensors]:
    """Each result for the inputs and for nearby ones, from the pass and from two evaluations."""
    nearby = {k: 0.9 * t if t.is_floating_point() else t for k, t in inputs.tensors.items()}
    batch = {name: torch.stack([t, nearby[name]]) for name, t in inputs.tensors.items()}
    first, second = _results(step, inputs, {}), _results(step, inputs, nearby)
    expected = {name: torch.stack([first[name], second[name]]) for name in first}
    return _results(vmap(step, batch, 2), inputs, batch), expected
