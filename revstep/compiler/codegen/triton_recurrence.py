"""Spells a stage whose cells are independent as a Triton loop over many steps.

Each cell reads only its own part of the step before, which it keeps in a register, as it does its
gradients' sums. What is the same at every step is computed once, before the loop.
"""

import re

from revstep.compiler.codegen.code import indented
from revstep.compiler.codegen.tiling import Tiling
from revstep.compiler.codegen.triton_cells import Cells
from revstep.compiler.codegen.triton_stage import Setting, TritonStage
from revstep.compiler.ir.arrays import Access, Array, Kind
from revstep.compiler.ir.loads import SlotStore
from revstep.compiler.ir.namer import Namer
from revstep.compiler.ir.schedule import Body, Schedule

# The kinds of array that are the same at every step.
_INVARIANT_KINDS = (Kind.SCALARS, Kind.PARAM, Kind.PARAM_GRAD, Kind.TABLE, Kind.WORKSPACE)


class TritonRecurrence(TritonStage):
    """`steps` steps of one tile, whose rows of addresses start at `first` and are `width` apart."""

    def __init__(
        self, body: Body, tiling: Tiling, schedule: Schedule, namer: Namer, setting: Setting
    ) -> None:
        super().__init__(body, tiling, schedule, namer, setting)
        self._current_row = f"row{setting.suffix}"
        self._steps_left = f"steps_left{setting.suffix}"
        # The names whose values change from step to step.
        self._varying = {self._current_row, self._steps_left}
        self._registers: dict[Access | SlotStore, str] = {}  # by the store that they follow
        self._before_loop: list[str] = []
        self._carries: list[str] = []
        self._after_loop: list[str] = []

    def statements(self) -> list[str]:
        """The loop over the steps, with what comes before and after it."""
        row, steps_left = self._current_row, self._steps_left
        step = [*super().statements(), *self._carries, f"{row} += width", f"{steps_left} -= 1"]
        return [
            f"{row} = first",
            f"{steps_left} = steps",
            *self._before_loop,
            f"while {steps_left} > 0:",
            *indented(step),
            *self._after_loop,
        ]

    def _assign(self, name: str, expression: str) -> None:
        if self._varying.isdisjoint(re.findall(r"\w+", expression)):
            self._before_loop.append(f"{name} = {expression}")
        else:
            self._varying.add(name)
            super()._assign(name, expression)

    def _row(self, array: Array) -> str:
        return "first" if array.kind in _INVARIANT_KINDS else self._current_row

    def _read(self, access: Access, cells: Cells) -> str:
        if access not in self._schedule.carried:
            return super()._read(access, cells)
        initial = self._load_text(self._pointers(access, cells, "first"), cells.inside)
        register = self._variable(initial, f"{self._namer.array(access.array)}_carried")
        self._varying.add(register)
        self._registers[self._schedule.carried[access]] = register
        return register

    def _store(self, target: Access | SlotStore, value: str, cells: Cells) -> str:
        if target in self._registers:
            self._carries.append(f"{self._registers[target]} = {value}")
        return super()._store(target, value, cells)

    def _accumulate(self, pointers: str, term: str, mask: str | None) -> str:
        total = self._variable(self._load_text(pointers, mask), "sum")
        self._after_loop.append(self._store_text(pointers, total, mask))
        return f"{total} += {term}"
