"""Dependences between the rows of grids, by which a CPU orders the stages of a sweep.

A row is a line of cells along a grid's last axis. Rows are numbered as they lie in memory.
"""

import math
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from revstep.compiler.ir import index_map
from revstep.compiler.ir.arrays import CARRIED, Array, Kind
from revstep.compiler.ir.index_map import IndexMap

# What tells the memory of one array from another's, whatever shape and dtype it is used under.
Storage: TypeAlias = tuple[Kind, int, object, object]

MASKED = -1


def storage_of(array: Array) -> Storage:
    """The memory that an array stands for, within one step."""
    return array.kind, array.number, array.table, array.variant


def written_as(storage: Storage) -> Storage:
    """The storage as which the step before wrote this one, or itself if it is not carried."""
    kind, number, table, variant = storage
    return CARRIED.get(kind, kind), number, table, variant


def source_row_count(mapping: IndexMap | None) -> int | None:
    """How many rows a map's source has. None unless each row of its result keeps to one of them."""
    if mapping is None:
        return None
    if mapping.axes and mapping.axes[-1].source_axis not in (None, len(mapping.source) - 1):
        return None
    return math.prod(mapping.source[:-1])


def source_rows(mapping: IndexMap) -> NDArray[np.int64]:
    """For each row of such a map's result, the source's row that it reads, or MASKED."""
    strides = [*index_map.strides(mapping.source[:-1]), 0]
    corner = sum(index * stride for index, stride in zip(mapping.fixed, strides, strict=False))
    rows = np.array([corner])
    for axis, length in zip(mapping.axes[:-1], mapping.shape, strict=False):
        stride = 0 if axis.source_axis is None else strides[axis.source_axis]
        offsets = np.full(length, MASKED)
        for segment in axis.segments:
            indices = segment.first + segment.step * np.arange(segment.length)
            offsets[segment.start : segment.stop : segment.period] = indices * stride
        is_masked = (rows == MASKED)[:, None] | (offsets == MASKED)
        rows = np.where(is_masked, MASKED, rows[:, None] + offsets).ravel()
    return rows


def row_shifts(mapping: IndexMap) -> list[int]:
    """Along each axis but the last, how far ahead of a cell its longest segment reads."""
    shifts = []
    for axis in mapping.axes[:-1]:
        longest = max(axis.segments, key=lambda segment: segment.length)
        shifts.append(0 if axis.source_axis is None else longest.first - longest.start)
    return shifts
