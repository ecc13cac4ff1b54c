"""Batching: from a step's graph to that of a batch of steps, along a new first axis."""

import functools
from collections.abc import Container

from revstep.compiler.ir import custom_gradient, index_map, leaves, movement
from revstep.compiler.ir.arrays import Access, Array, Name
from revstep.compiler.ir.graph import Graph, Output
from revstep.compiler.ir.inner_loops import LoopResult, is_loop, run_of
from revstep.compiler.ir.node import Movement, Node, apply
from revstep.compiler.passes import loop_rules


def vmap(step: Graph, mapped: Container[Name], size: int) -> Graph:
    """A step whose results, and whose inputs in `mapped`, have a first axis of length `size`.

    What depends on no mapped input is still computed once, for the whole batch.
    """
    if size == 1:
        return step  # graphs have no axes of length one

    def batched_array(array: Array) -> Array:
        return array._replace(shape=(size, *array.shape))

    batch_loop = functools.cache(functools.partial(loop_rules.batch, size=size, vmap=vmap))

    def batch(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "array" and node.attribute(Array).name in mapped:
            return leaves.array(batched_array(node.attribute(Array)))
        if args == node.args:
            return node
        if custom_gradient.is_custom(node):
            return custom_gradient.batch(node, args, size)
        if is_loop(node):
            return batch_loop(*run_of(node), args)[node.attribute(LoopResult).array]
        if isinstance(node.operation, Movement):
            assert node.operation.batch is not None, f"{node} has no batching rule"
            return node.operation.batch(node, args, size)
        operands = (movement.with_batch_axis(arg, node.field_shape, size) for arg in args)
        return apply(node.op, *operands, attrs=node.attrs)

    graph = step.rewrite(batch)
    outputs = []
    for (array, mapping), value in graph.outputs:
        target = Access(batched_array(array), index_map.batched(mapping, size))
        stretched = movement.with_batch_axis(value, mapping.shape, size)
        graph.origins.replace(value, stretched)
        outputs.append(Output(target, stretched))
    return Graph(tuple(outputs), graph.origins)
