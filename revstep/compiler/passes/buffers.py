"""Gives each stored value its memory."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from revstep.compiler.ir import tables
from revstep.compiler.ir.arrays import Array, Kind
from revstep.compiler.ir.index_map import Shape
from revstep.compiler.ir.movement import Scatter
from revstep.compiler.ir.node import Node, Type
from revstep.compiler.ir.schedule import Buffers, Stage, StagedGraph


def allocate_buffers(staged: StagedGraph, padded_bytes: Callable[[int], int]) -> StagedGraph:
    """A value that is also an output lies there. The rest lie in scratch.

    An array of scratch is used again, for a value of its type, once the group of its last reader
    is over. `padded_bytes` gives the room that the target leaves for an array of a given size.
    """
    last_reads: dict[Node, int] = {}
    for number, group in enumerate(staged.groups):
        last_reads |= {value: number for stage in group for value in stage.reads}
    for value in list(last_reads):
        if value.op == "add_at":  # it takes over the array of its zeros
            last_reads[value.args[0]] = last_reads[value]

    scratch = _Scratch(padded_bytes)
    arrays: dict[Node, Array] = {}
    zeroed = []
    released: dict[int, list[Array]] = defaultdict(list)  # by the group after which they are free
    for number, group in enumerate(staged.groups):
        for stage in group:
            outputs = _whole_outputs(stage)
            for value in stage.stores:
                if value.op == "segment_sum":  # it writes only the cells that have a point
                    arrays[value] = scratch.new(value, _slots_shape(value))
                    zeroed.append(arrays[value])
                elif value.op == "add_at":
                    arrays[value] = arrays[value.args[0]]
                elif value in outputs:
                    arrays[value] = outputs[value]
                else:
                    arrays[value] = scratch.reuse_or_new(value)
                    released[last_reads.get(value, number)].append(arrays[value])
        for array in released[number]:
            scratch.release(array)
    return replace(staged, buffers=Buffers(arrays, scratch.offsets, scratch.size, tuple(zeroed)))


class _Scratch:
    """One block of memory, and its free arrays."""

    def __init__(self, padded_bytes: Callable[[int], int]) -> None:
        self.offsets: dict[Array, int] = {}
        self.size = 0
        self._padded_bytes = padded_bytes
        self._free: dict[Type, list[Array]] = defaultdict(list)

    def new(self, value: Node, shape: Shape) -> Array:
        array = Array(Kind.SCRATCH, len(self.offsets), shape, value.dtype)
        self.offsets[array] = self.size
        self.size += self._padded_bytes(array.nbytes)
        return array

    def reuse_or_new(self, value: Node) -> Array:
        free = self._free[value.type]
        return free.pop() if free else self.new(value, value.field_shape)

    def release(self, array: Array) -> None:
        self._free[Type(array.dtype, array.shape)].append(array)


def _whole_outputs(stage: Stage) -> dict[Node, Array]:
    """The values that a stage writes to arrays which then hold just them."""
    return {
        value: target.array
        for target, value in stage.outputs
        if target.map.is_identity() and target.array.kind is not Kind.PARAM_GRAD
    }


def _slots_shape(sums: Node) -> Shape:
    """The shape in which a scatter keeps the rows that hold a point."""
    attrs = sums.attribute(Scatter)
    points = math.prod(sums.field_shape[attrs.batch_axes :])
    slots = tables.slot_count(points, attrs.shape[attrs.batch_axes :])
    return (*attrs.shape[: attrs.batch_axes], slots, attrs.shape[-1])
