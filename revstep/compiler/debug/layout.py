"""Holds a step that has been laid out for a target to the step as it was traced."""

from dataclasses import replace

import torch

from revstep.compiler.debug.compare import first_difference
from revstep.compiler.debug.passes import Fault
from revstep.compiler.ir.arrays import Kind
from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.evaluate import evaluate
from revstep.compiler.ir.graph import Graph
from revstep.compiler.passes.layout import LaidOut


def laid_out_inputs(step: Graph, laid: LaidOut, inputs: Environment) -> Environment:
    """A step's inputs, as its graph reads them once it has been laid out."""
    transposition = laid.transposition
    if transposition is None:
        return inputs
    tensors = dict(inputs.tensors)
    for array in step.inputs():
        if array.name in transposition.arrays:
            tensors[array.name] = transposition.layout.applied(inputs.array(array)).contiguous()
    return replace(inputs, tensors=tensors, objects=transposition.objects(inputs.objects))


def check_layout(step: Graph, laid: LaidOut, inputs: Environment) -> Fault | None:
    """Evaluate both graphs on the same inputs."""
    if laid.graph is step:
        return None
    with torch.no_grad():
        written = evaluate(laid.graph, laid_out_inputs(step, laid, inputs))
        actual = {array.name: value for array, value in written.items()}
        expected = {array.name: value for array, value in evaluate(step, inputs).items()}
    for name, value in expected.items():
        if name[0] is Kind.NEXT and laid.transposition is not None:
            expected[name] = laid.transposition.layout.applied(value)
    found = first_difference(actual, expected)
    if found is None:
        return None
    (kind, number), how = found
    return Fault("the pass `lay_out`", f"{kind}{number} {how}")
