"""An interpreter for the input or the result of any pass, in plain PyTorch on a CPU.

It needs no C compiler, and autograd can differentiate what it does. So a pass is right if its input
and its result evaluate alike, and an adjoint is right if it evaluates to autograd's gradient.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from revstep.compiler.ir import index_map
from revstep.compiler.ir.arrays import Access, Array, Kind
from revstep.compiler.ir.blocks import BlockStore, evaluate_blocks
from revstep.compiler.ir.custom_autograd import evaluate_with_custom_gradients
from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.gathers import by_entry
from revstep.compiler.ir.graph import Graph
from revstep.compiler.ir.index_map import Shape
from revstep.compiler.ir.indexed import IndexedStore, evaluate_add_at
from revstep.compiler.ir.loads import SlotStore
from revstep.compiler.ir.node import Node, evaluate_nodes
from revstep.compiler.ir.schedule import LoweredLoop, Place, Schedule, StagedGraph


def evaluate(ir: Graph | StagedGraph | Schedule, inputs: Environment) -> dict[Array, Tensor]:
    """The arrays that one step writes. Accumulators start at zero, and other floats as NaN."""
    memory = replace(inputs, written={})
    if isinstance(ir, Graph):
        values = evaluate_with_custom_gradients([output.value for output in ir.outputs], memory)
        for target, value in ir.outputs:
            _write(memory, target, values[value])
    elif isinstance(ir, StagedGraph):
        _run_stages(ir, memory)
    else:
        _run_schedule(ir, memory)
    return {a: tensor for a, tensor in memory.written.items() if a.kind is not Kind.SCRATCH}


def _run_stages(staged: StagedGraph, memory: Environment) -> None:
    """Values that share a buffer overwrite each other here too."""
    buffers = staged.buffers.arrays if staged.buffers else {}
    stored: dict[Array | Node, Tensor] = {}
    for stage in staged.stages():
        known = {value: stored[buffers.get(value, value)] for value in stage.reads}
        values = evaluate_nodes(stage.nodes(), memory, known)
        stored |= {buffers.get(value, value): values[value] for value in stage.stores}
        for target, value in stage.outputs:
            _write(memory, target, values[value])


def _run_schedule(schedule: Schedule, memory: Environment) -> None:
    """Each body does all its loads, over its whole grid, and then all its stores."""
    for array in schedule.buffers.offsets:
        is_nan = array.dtype.is_floating_point and array not in schedule.buffers.zeroed
        fill = math.nan if is_nan else 0
        memory.written[array] = _full(array, fill)
    for body in schedule.bodies():
        if body.loop is not None:
            _run_loop(body.loop, memory)
        values = evaluate_nodes(body.values, memory)
        for sums, terms_array, along in body.cumsums:
            memory.written[sums] = along.evaluate(memory.array(terms_array))
        for target, value in body.stores:
            if isinstance(target, SlotStore):
                _write_slots(memory, target, values[value].expand(body.shape))
            elif isinstance(target, BlockStore):
                cells = values[value].expand(body.shape)
                memory.written[target.field] = evaluate_blocks(target.reduction, cells)
            elif isinstance(target, IndexedStore):
                terms, index = (values[node].expand(body.shape) for node in (value, target.indices))
                memory.written[target.field] = evaluate_add_at(
                    memory.written[target.field], terms, index
                )
            else:
                _write(memory, target, values[value])


def _run_loop(loop: LoweredLoop, memory: Environment) -> None:
    """Each step reads its arrays from their places, and then writes its results to theirs."""
    flag, count, copies = loop.end or (None, None, ())
    start = 0 if count is None else loop.steps - int(memory.array(count.array))

    def value(place: Place, k: int, shape: Shape) -> Tensor:
        own, entry = _entry(place, k, range(start, loop.steps))
        return memory.array(own).reshape(-1, *shape)[entry]

    k = start
    while k < loop.steps and (flag is None or value(flag, k, ())):
        inner = replace(memory, written={})
        for array, place in loop.places.items():
            if array.kind in (Kind.STATE, Kind.X, Kind.PARAM):
                inner.written[array] = value(place, k, array.shape)
        _run_schedule(loop.schedule, inner)
        for array, place in loop.places.items():
            if array.kind in (Kind.NEXT, Kind.Y):
                own, entry = _entry(place, k, range(start, loop.steps))
                stack = memory.written.get(own, _full(own, 0)).reshape(-1, *array.shape).clone()
                stack[entry] = inner.written[array]
                memory.written[own] = stack.view(own.shape)
        k += 1
    for place, result in copies:
        memory.written[result] = value(place, k, result.shape)


def _entry(place: Place, k: int, steps: range) -> tuple[Array, int]:
    if k == steps.start and place.first is not None:
        return place.first, 0
    if k == steps.stop - 1 and place.last is not None:
        return place.last, 0
    return place.array, place.start + (k % 2 if place.alternates else k) * place.step


def _write(memory: Environment, target: Access, value: Tensor) -> None:
    array = target.array
    value = value.expand(target.map.shape)
    if array.kind is Kind.PARAM_GRAD:
        before = memory.written.get(array, _full(array, 0))
        memory.written[array] = before + _partial_sums(value, array.shape)
        return
    before = memory.written.get(array, _full(array, math.nan if value.is_floating_point() else 0))
    cells = index_map.source_cells(target.map).flatten()
    memory.written[array] = before.flatten().index_copy(0, cells, value.flatten()).view(array.shape)


def _partial_sums(value: Tensor, shape: Shape) -> Tensor:
    """One of the ways to reduce `value` to an accumulator's shape: all into the first sum."""
    for axis, length in enumerate(shape):
        if value.shape[axis] != length:
            total = value.sum(axis, keepdim=True)
            value = torch.cat([total] + [torch.zeros_like(total)] * (length - 1), axis)
    return value


def _write_slots(memory: Environment, target: SlotStore, value: Tensor) -> None:
    places = memory.array(target.places)
    slots = by_entry(memory.written[target.field], target.batch_axes)
    sums = by_entry(value, target.batch_axes)[:, places >= 0]
    slots = slots.index_copy(1, places[places >= 0], sums)
    memory.written[target.field] = slots.view(target.field.shape)


def _full(array: Array, value: float) -> Tensor:
    return torch.full(array.shape, value, dtype=array.dtype, device="cpu")
