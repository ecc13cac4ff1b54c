"""The rule of `grid_sample`: linear interpolation between the corners around each point."""

import functools
import itertools
import operator
from typing import NamedTuple

import torch

from revstep.compiler.frontend.rules.indexed import Cells, cell_strides, placed, stepping_term
from revstep.compiler.frontend.rules.rule import Field, Result, Rule
from revstep.compiler.ir import movement
from revstep.compiler.ir.node import Node, apply
from revstep.compiler.ir.pointwise import cast, where
from revstep.core.errors import Unsupported


class _Side(NamedTuple):
    """The cell on one side of each point, along one axis. Outside the field its `term` is 0."""

    term: Node
    weight: Node
    inside: Node


def _position(coordinate: Node, length: int, *, clipped: bool, align_corners: bool) -> Node:
    """A coordinate from −1 to 1, in cells. At or past a border, a clipped one has no gradient."""
    if align_corners:
        position = (coordinate + 1) * ((length - 1) / 2)
    else:
        position = (coordinate + 1) * (length / 2) - 0.5
    if not clipped:
        return position
    return where(position > 0, where(position < length - 1, position, length - 1), 0)


def _sides(position: Node, length: int, stride: int) -> list[_Side]:
    low = apply("floor", apply("detach", position))
    past_low = position - low
    sides = []
    for cell, weight in ((low, 1 - past_low), (low + 1, past_low)):
        inside = (cell >= 0) & (cell < length)
        sides.append(_Side(cast(where(inside, cell, 0), torch.int32) * stride, weight, inside))
    return sides


def _grid_sample(
    result: Result,
    input: Field,
    grid: Field,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Node:
    if mode != "bilinear" or padding_mode not in ("zeros", "border"):
        raise Unsupported("only bilinear sampling fuses, with zeros or border for padding")
    strides = cell_strides(input)
    batch, *points, rank = grid.shape
    sides_by_axis = []
    for axis in range(2, 2 + rank):  # the grid lists the last axis's coordinate first
        coordinate = grid.window({rank + 1: (rank + 1 - axis, 1)})
        length = input.shape[axis]
        position = _position(
            coordinate, length, clipped=padding_mode == "border", align_corners=bool(align_corners)
        )
        sides_by_axis.append(_sides(position, length, strides[axis]))

    def for_all_channels(value: Node) -> Node:
        return result.broadcast(Field(value, (batch, 1, *points)))

    plane = movement.sum_of(
        placed(stepping_term(range(input.shape[a]), strides[a], torch.int32), a, result.shape)
        for a in (0, 1)
    )
    terms = []
    for corner in itertools.product(*sides_by_axis):
        index = plane + for_all_channels(movement.sum_of(side.term for side in corner))
        weight = functools.reduce(operator.mul, (side.weight for side in corner))
        inside = functools.reduce(operator.and_, (side.inside for side in corner))
        value = where(for_all_channels(inside), Cells(index, result.shape).read(input), 0)
        terms.append(value * for_all_channels(weight))
    return movement.sum_of(terms)


RULES = [Rule(_grid_sample, functions=(torch.nn.functional.grid_sample,), may_alias=False)]
