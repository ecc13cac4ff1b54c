"""An estimate of one step's arithmetic, which sizes runs of steps and teams of threads."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from revstep.compiler.ir.graph import Name, Node
from revstep.compiler.ir.operations import OPERATIONS
from revstep.compiler.passes.lowering import Body
from revstep.kernels.step_table import Binding

# An indexed load is not vectorised, and often misses the cache. In additions:
_INDEXED_LOAD = 16


class Work(NamedTuple):
    """In additions on one cell. A gather's share depends on its table, which is run-time data."""

    fixed: int
    gathers: list[tuple[Name, int]]  # each table of indices, and how many times all of it is read

    @classmethod
    def of(cls, bodies: Sequence[Body]) -> "Work":
        fixed = sum(math.prod(body.shape) * sum(map(_cost, body.values)) for body in bodies)
        gathers = [
            (value.detail.arrays["indices"][:2], math.prod(body.shape[: value.detail.lead]))
            for body in bodies
            for value in body.values
            if value.op == "sum"
        ]
        return cls(fixed, gathers)

    def total(self, names: Sequence[Name], bindings: Sequence[Binding]) -> int:
        """Given the bindings of some arrays, which include the gathers' tables."""
        total = self.fixed
        for name, reads in self.gathers:
            (table,) = bindings[names.index(name)].tensors()
            total += _INDEXED_LOAD * reads * table.numel()
        return total


def _cost(value: Node) -> int:
    if value.op == "fold":
        terms: int = value.detail[2]
        return terms
    if value.op == "take":
        return _INDEXED_LOAD
    return max(1, OPERATIONS[value.op].cost) if value.op in OPERATIONS else 1
