"""Assembles stages as bytecode, which kernels/include/interpreter.h runs until they are built.

A stage takes the same arguments either way. The interpreter is one more generated function, with a
case for each pointwise operation that the stages use.
"""

import struct
from array import array
from typing import TypeAlias

import torch

from revstep.compiler.codegen.c_indices import last_axis
from revstep.compiler.codegen.c_stage import Pointer
from revstep.compiler.codegen.code import indented
from revstep.compiler.ir import index_map
from revstep.compiler.ir.arrays import Access, Array, Kind
from revstep.compiler.ir.index_map import AxisMap, IndexMap, Shape
from revstep.compiler.ir.leaves import Scalar
from revstep.compiler.ir.node import Constant, Node, Pointwise, make
from revstep.compiler.ir.schedule import Body, Store
from revstep.kernels.c.units import Source

# As in interpreter.h.
_END, _NUMBER, _SCALAR, _IN_BOUNDS, _LOAD, _STORE, _ADD, _ADD_TO_SUMS, _FIRST_POINTWISE = range(9)
_MOST_REGISTERS = 64
_MASKED_ROW = -1
_OPERANDS = 4

_LEAVES = ("constant", "scalar", "in_bounds", "load")

_Instruction: TypeAlias = tuple[int, ...]


class Assembler:
    """The bytecode of some stages, whose values are all masks or of the working dtype `real`.

    Attributes:
        words: The stages' code, and the index maps that they share.
    """

    def __init__(self, real: torch.dtype) -> None:
        self.words = array("q")
        self._real = real
        self._maps: dict[tuple[Shape, Shape, tuple[AxisMap, ...]], int] = {}  # where each starts
        self._operations: dict[tuple[str, torch.dtype], int] = {}  # by name and the result's dtype
        self._cases: list[str] = []
        self._declarations: set[str] = set()

    def add(self, body: Body, pointers: list[Pointer]) -> int | None:
        """Where the code of a stage with these arguments starts. None if it must be built."""
        if not self._can_run(body):
            return None
        copies = (make("load", attrs=Access.whole(leaf)) for leaf in body.streamed)
        tapes = (Access.whole(leaf._replace(kind=Kind.TAPE)) for leaf in body.streamed)
        stores = [*body.stores, *map(Store, tapes, copies)]
        values = list(dict.fromkeys([*body.values, *(value for _, value in stores)]))
        registers = _allocate_registers(values)
        count = 1 + max(registers.values())
        if count > _MOST_REGISTERS:
            return None

        stored: dict[Node, list[Access]] = {}
        for target, value in stores:
            assert isinstance(target, Access)
            stored.setdefault(value, []).append(target)
        arguments = _Arguments(pointers)
        instructions = []
        for value in values:
            instructions.append(self._value(value, registers, arguments))
            for target in stored.get(value, ()):
                instructions.append(self._store(target, registers[value], arguments))
        return self._append(body.shape, count, instructions)

    def interpreter(self, name: str) -> Source:
        """The function that runs all the code so far."""
        statements = ["INTERPRET(", *indented(sorted(self._cases)), ")"]
        heading = f"void {name}(Part part, void *const *arguments) {{"
        declarations = ('#include "interpreter.h"', *sorted(self._declarations - {""}))
        return Source(declarations, "\n".join([heading, *indented(statements), "}"]))

    def _can_run(self, body: Body) -> bool:
        if body.cumsums or not all(isinstance(target, Access) for target, _ in body.stores):
            return False
        for value in body.values:
            if isinstance(value.operation, Pointwise):
                is_known = len(value.args) <= _OPERANDS and value.dtype in (self._real, torch.bool)
            else:
                dtype = torch.bool if value.op == "in_bounds" else self._real
                is_known = value.op in _LEAVES and value.dtype == dtype
            if not is_known:
                return False
        return True

    def _value(
        self, value: Node, registers: dict[Node, int], arguments: "_Arguments"
    ) -> _Instruction:
        result, attrs = registers[value], value.attrs
        if isinstance(value.operation, Pointwise):
            return self._operation(value), result, *map(registers.__getitem__, value.args)
        if isinstance(attrs, Access):
            return _LOAD, result, *arguments.of(attrs), self._map(attrs.map)
        if isinstance(attrs, Constant):
            return _NUMBER, result, *struct.unpack("q", struct.pack("d", attrs.value))
        if isinstance(attrs, Scalar):
            return _SCALAR, result, arguments.of_scalar(attrs)
        return _IN_BOUNDS, result, 0, 0, self._map(value.attribute(IndexMap))

    def _store(self, target: Access, register: int, arguments: "_Arguments") -> _Instruction:
        argument, cell = arguments.of(target)
        if target.is_reducing():
            return _ADD_TO_SUMS, register, argument, target.array.shape[-1], target.rows_per_sum()
        operation = _ADD if target.array.kind is Kind.PARAM_GRAD else _STORE
        return operation, register, argument, cell, self._map(target.map)

    def _operation(self, value: Node) -> int:
        key = value.op, value.dtype
        if key not in self._operations:
            row = value.operation
            assert isinstance(row, Pointwise)
            kinds = ("MASK" if arg.dtype == torch.bool else "VEC" for arg in value.args)
            operands = (f"{kind}({n})" for n, kind in enumerate(kinds))
            put = "store_mask" if value.dtype == torch.bool else "store"
            expression = row.c.format(*operands, t="", result="")
            self._operations[key] = _FIRST_POINTWISE + len(self._cases)
            self._cases.append(f"POINTWISE({len(self._cases)}, {put}, {expression})")
            self._declarations.add(row.c_declaration)
        return self._operations[key]

    def _map(self, mapping: IndexMap) -> int:
        """Where a `Map` starts. Its fixed indices are left to the instruction."""
        key = mapping.source, mapping.shape, mapping.axes
        if key not in self._maps:
            self._maps[key] = len(self.words)
            self.words.extend(_encoded(mapping))
        return self._maps[key]

    def _append(self, shape: Shape, registers: int, instructions: list[_Instruction]) -> int:
        start = len(self.words)
        *_, depth, width = 1, 1, *shape
        words = [registers, width, depth]
        for operation, result, *operands in [*instructions, (_END, 0)]:
            if operation in (_IN_BOUNDS, _LOAD, _STORE, _ADD):
                operands[2] -= start  # the interpreter knows only where this code is
            words += operation, result, *operands, *[0] * (_OPERANDS - len(operands))
        self.words.extend(words)
        return start


class _Arguments:
    """Finds cells among a stage's arguments."""

    def __init__(self, pointers: list[Pointer]) -> None:
        self._pointers = pointers
        self._positions = {pointer.array: number for number, pointer in enumerate(pointers)}

    def of(self, access: Access) -> tuple[int, int]:
        """An argument's position, and how far past that the access's fixed indices lead."""
        position = self._positions[access.array]
        return position, access.map.corner() - self._pointers[position].cell

    def of_scalar(self, scalar: Scalar) -> int:
        return self._pointers.index(Pointer(Array.of_scalars(scalar.dtype), scalar.number))


def _allocate_registers(values: list[Node]) -> dict[Node, int]:
    """Each value is stored as soon as it is computed. A result may take an operand's register."""
    last_readers = {arg: value for value in values for arg in value.args}
    registers: dict[Node, int] = {}
    free: list[int] = []
    count = 0
    for value in values:
        free += {registers[arg] for arg in value.args if last_readers[arg] is value}
        if not free:
            free.append(count)
            count += 1
        registers[value] = free.pop() if value in last_readers else free[-1]
    return registers


def _encoded(mapping: IndexMap) -> list[int]:
    """The words of a `Map`. A single row is given an axis of length one."""
    strides = index_map.strides(mapping.source)

    def stride(axis: AxisMap) -> int:
        return 0 if axis.source_axis is None else strides[axis.source_axis]

    along = last_axis(mapping)
    outer = list(zip(mapping.axes[:-1], mapping.shape, strict=False))
    words = [mapping.is_masked(), mapping.is_identity(), max(1, len(outer)), len(along.segments)]
    for segment in along.segments:
        words += segment.start, segment.stop, segment.period
        words += segment.origin * stride(along), segment.step * stride(along)
    for axis, length in reversed(outer):
        offsets = [_MASKED_ROW] * length
        for segment in axis.segments:
            for index in segment.indices:
                offsets[index] = segment.at(index) * stride(axis)
        words += length, *offsets
    return words if outer else [*words, 1, 0]
