"""The run-time data on which `evaluate` runs a graph or a schedule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from revstep.compiler.ir import tables
from revstep.compiler.ir.arrays import Array, Kind, Name
from revstep.compiler.ir.tables import Table
from revstep.core.tensors import as_real


@dataclass(frozen=True)
class Environment:
    """A step's inputs, on the CPU.

    Attributes:
        tensors: By name, each array that is read. They are converted to the arrays' own types.
        scalars: The run-time numbers.
        objects: The `Points` and CSR patterns that tables come from.
        written: The arrays that the evaluation has made itself, which hide those in `tensors`.
    """

    tensors: Mapping[Name, Tensor]
    scalars: Sequence[float] = ()
    objects: Sequence[object] = ()
    written: dict[Array, Tensor] = field(default_factory=dict)

    def array(self, array: Array) -> Tensor:
        """An array's present values."""
        if array in self.written:
            return self.written[array]
        if array.kind is Kind.TABLE:
            assert array.table is not None
            return self.table(array.table, array.number)
        if array.kind is Kind.IOTA:
            return torch.arange(array.number, dtype=array.dtype, device="cpu")
        if array.kind is Kind.SORTED_PARAM:
            assert array.table is not None
            assert array.variant is not None
            weights = self.array(array._replace(kind=Kind.PARAM, table=None, variant=None))
            return tables.in_order(weights, self.table(array.table, array.variant))
        return as_real(self.tensors[array.name]).reshape(array.shape).to(array.dtype)

    def table(self, table: Table, number: int) -> Tensor:
        """A table of one of the objects, as indices."""
        return tables.find(self.objects, table, number).long()
