"""The arrays in memory that a step reads and writes."""

import enum
import math
from typing import NamedTuple, TypeAlias

import torch

from revstep.compiler.ir import index_map
from revstep.compiler.ir.index_map import IndexMap, Shape
from revstep.compiler.ir.tables import Table


class Kind(enum.StrEnum):
    """An array's part in a step: `next, y = step(state, x, params)`, or in that step's adjoint."""

    STATE = enum.auto()
    X = enum.auto()
    PARAM = enum.auto()
    NOISE = enum.auto()  # random numbers that were drawn ahead; like x, but with no derivative
    NEXT = enum.auto()
    Y = enum.auto()
    SAVED = enum.auto()  # a value that the step writes to the tape, and its adjoint reads there

    NEXT_GRAD = enum.auto()  # the adjoint reads these two cotangents,
    Y_GRAD = enum.auto()
    STATE_GRAD = enum.auto()  # writes these two,
    X_GRAD = enum.auto()
    PARAM_GRAD = enum.auto()  # and adds to this accumulator

    SCALARS = enum.auto()  # all of the step's run-time numbers, in one dtype
    TABLE = enum.auto()  # an index table
    IOTA = enum.auto()  # 0, 1, 2, …; its number is its length
    BAD_INDEX = enum.auto()  # a flag, which a kernel sets at an index that is out of range
    SORTED_PARAM = enum.auto()  # a CSR pattern's weights, in the order that its table gives
    SCRATCH = enum.auto()  # a value that one stage stores for another
    WORKSPACE = enum.auto()  # the block in which all scratch lies
    TAPE = enum.auto()  # where a forward step copies a leaf of its state
    UNFUSED = enum.auto()  # the result of a call that runs in PyTorch


# The dtypes that kernels compute in, besides booleans.
COMPUTE_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64)

# The kind of each input's and each output's cotangent.
GRAD_KINDS = {
    Kind.STATE: Kind.STATE_GRAD,
    Kind.X: Kind.X_GRAD,
    Kind.PARAM: Kind.PARAM_GRAD,
    Kind.NEXT: Kind.NEXT_GRAD,
    Kind.Y: Kind.Y_GRAD,
}

# The kinds that carry values through time: what a step reads, and what the one before wrote it as.
CARRIED = {Kind.STATE: Kind.NEXT, Kind.NEXT_GRAD: Kind.STATE_GRAD}

# An array's kind and number, by which a stepper binds a tensor to it.
Name: TypeAlias = tuple[Kind, int]
Names: TypeAlias = frozenset[Name]


class Array(NamedTuple):
    """A contiguous field in memory.

    Attributes:
        number: Of the leaf or parameter; for a table, of the trace's object that it comes from.
        shape: With no axis of length one, except in an accumulator. A table's is unknown, and ().
        table: Which table it is, if it is one, or which one a SORTED_PARAM is sorted by.
        variant: Tells apart the arrays of one kind that come from one parameter: the number of a
            PARAM_GRAD's accumulator, or of a SORTED_PARAM's pattern.
    """

    kind: Kind
    number: int
    shape: Shape
    dtype: torch.dtype
    table: Table | None = None
    variant: int | None = None

    @classmethod
    def of_table(cls, table: Table, number: int) -> "Array":
        """The array that holds a table of the trace's object with this number."""
        return cls(Kind.TABLE, number, (), torch.int32, table)

    @classmethod
    def of_scalars(cls, dtype: torch.dtype) -> "Array":
        """The array of the step's run-time numbers, in this dtype."""
        return cls(Kind.SCALARS, COMPUTE_DTYPES.index(dtype), (), dtype)

    @property
    def nbytes(self) -> int:
        """Its size."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def name(self) -> Name:
        """Its kind and number."""
        return self.kind, self.number

    def __str__(self) -> str:
        """An identifier that no other array of the step has."""
        stem = f"{self.table or self.kind}{self.number}"
        if self.kind is Kind.SORTED_PARAM:
            stem = f"param{self.number}_in_{self.table}"
        return stem if self.variant is None else f"{stem}_{self.variant}"


class Access(NamedTuple):
    """The cells of an array that an index map reaches, to be read or written.

    The map of a read may take the array under another shape, which has as many cells.
    """

    array: Array
    map: IndexMap

    @classmethod
    def whole(cls, array: Array) -> "Access":
        """All of an array, cell for cell."""
        return cls(array, index_map.identity(array.shape))

    def is_reducing(self) -> bool:
        """Whether it adds to an accumulator that keeps partial sums in the place of each cell's.

        Such a one is shorter than the grid along some axes. Only its sum along those is defined.
        """
        return self.array.kind is Kind.PARAM_GRAD and self.array.shape != self.map.source

    def rows_per_sum(self) -> int:
        """How many consecutive rows of the grid add to each row of such an accumulator."""
        return math.prod(self.map.source[:-1]) // math.prod(self.array.shape[:-1])
