"""Chooses where the parameters' gradients are summed over the steps.

A step reads a parameter through one or more index maps, such as a broadcast. The transpose of each
map is linear and the same at every step, so it can wait: the reverse steps add the cotangents of
the mapped cells to an accumulator, and the transpose is applied once, to their sum.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from revstep.compiler.ir import index_map
from revstep.compiler.ir.arrays import Access, Array, Kind
from revstep.compiler.ir.graph import Graph
from revstep.compiler.ir.index_map import IndexMap, Shape
from revstep.compiler.ir.node import Node
from revstep.kernels.transfer import upload


class Accumulator(NamedTuple):
    """The sum of the cotangents of one read of a parameter.

    Attributes:
        array: Holds the sum.
        map: From the parameter to the grid over which the sum is kept.
        padding: From the read's own cells to that grid.
        entry: The index of the one entry of the parameter that all those cells read, if they do.
    """

    array: Array
    map: IndexMap
    padding: IndexMap | None
    entry: tuple[int, ...] | None

    @property
    def target(self) -> Access:
        """Where a reverse step adds its term."""
        return Access(self.array, index_map.identity(self.map.shape))

    def gradient(self, total: Tensor) -> Tensor:
        """This read's share of the parameter's gradient, from the array's last values."""
        return total.sum() if self.entry == () else index_map.transpose(self.map, total)


def parameter_gradient(totals: Sequence[tuple[Accumulator, Tensor]]) -> Tensor:
    """A parameter's gradient, from the last values of one or more of its accumulators.

    A small matrix has one for each of its entries. Those of one shape are summed in one call.
    """
    terms = []
    by_shape: dict[Shape, list[tuple[tuple[int, ...], Tensor]]] = defaultdict(list)
    for accumulator, total in totals:
        if accumulator.entry:
            by_shape[accumulator.array.shape].append((accumulator.entry, total))
        else:
            terms.append(accumulator.gradient(total))
    for group in by_shape.values():
        entries, parts = zip(*group, strict=True)
        sums = torch.stack(parts).view(len(parts), -1).sum(1)
        indices = upload(torch.tensor(entries, device="cpu"), sums.device).unbind(1)
        zeros = sums.new_zeros(totals[0][0].map.source)
        terms.append(zeros.index_put_(indices, sums, accumulate=True))
    return functools.reduce(torch.add, terms)


def plan_accumulators(
    step: Graph, shape_for: Callable[[IndexMap], Shape], dtype: torch.dtype | None
) -> dict[Node, Accumulator]:
    """An accumulator for each node that reads a parameter, which has the parameter's dtype.

    If that is the working `dtype`, the target chooses its shape, and may keep partial sums.
    """
    grids = [array.shape for array in step.results()]
    accumulators: dict[Node, Accumulator] = {}
    for node in step.nodes():
        source = node.args[0] if node.op == "reindex" else node
        if source.op != "array" or source.attribute(Array).kind is not Kind.PARAM:
            continue
        param = source.attribute(Array)
        read = node.attribute(IndexMap) if node.op == "reindex" else index_map.identity(param.shape)
        mapping, padding = _padded(read, grids)
        shape = shape_for(mapping) if param.dtype == dtype else mapping.shape
        array = param._replace(kind=Kind.PARAM_GRAD, shape=shape, variant=len(accumulators))
        entry = mapping.fixed if mapping.reads_one_cell() else None
        accumulators[node] = Accumulator(array, mapping, padding, entry)
    return accumulators


def _padded(read: IndexMap, grids: Sequence[Shape]) -> tuple[IndexMap, IndexMap | None]:
    """An accumulator's `map` and `padding`.

    A read in the interior of a result's grid is padded to that grid, to share the result's loop.
    """
    around = [grid for grid in grids if _is_interior(read.shape, grid)]
    if read.shape in grids or not around:
        return read, index_map.identity(read.shape)
    grid = around[0]
    ranges = {axis: ((read.shape[axis] - n) // 2, n) for axis, n in enumerate(grid)}
    padding = index_map.window(read.shape, ranges)
    assert padding is not None
    if read.source == () and not read.is_masked():
        mapping = index_map.broadcast((), grid)  # stays uniform, which targets sum cheaply
    else:
        mapping = index_map.compose(padding, read)
    assert mapping is not None
    return mapping, padding


def _is_interior(shape: Shape, grid: Shape) -> bool:
    """Whether `grid` is `shape` with equal margins that take at most a quarter of each axis."""
    if len(shape) != len(grid):
        return False
    margins = [(whole - part, whole) for part, whole in zip(shape, grid, strict=True)]
    return all(0 <= 4 * margin <= whole and margin % 2 == 0 for margin, whole in margins)
