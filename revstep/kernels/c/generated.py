"""Routines of generated C: a library of stages, which stages.c calls as a plan says."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from revstep.kernels.c import build
from revstep.kernels.c.routine import CRoutine, Memory
from revstep.kernels.c.tasks import CALL, Call, Plan
from revstep.kernels.step_table import Binding

_RUNTIME = Path(__file__).with_name("stages.c")


class Program(NamedTuple):
    """One step's generated code.

    Attributes:
        header: The includes and declarations that every function may need.
        functions: The definitions of `stage0`, `stage1` and so on. None refers to another.
        calls: Those of one step.
        barriers: How many a step has if its stages are not interleaved.
        plan: Given the size of a team, how it is to take the calls.
    """

    dtype: torch.dtype
    header: str
    functions: tuple[str, ...]
    calls: tuple[Call, ...]
    barriers: int
    plan: Callable[[int], Plan]

    def text(self) -> str:
        """The file that defines its functions."""
        return "\n\n".join([self.header, *self.functions]) + "\n"


class GeneratedRoutine(CRoutine):
    """The `take_steps` of stages.c, with the addresses of a program's functions."""

    def __init__(self, runtime: build.Library, program: Program, addresses: Sequence[int]) -> None:
        super().__init__(runtime, "take_steps", program.barriers)
        self._program = program
        self._memory = Memory()
        self._plans: dict[int, tuple[Sequence[int], object]] = {}  # by team, with their arrays
        words = []
        for function, arguments in program.calls:
            packed = self._memory.pack([word for argument in arguments for word in argument])
            words += [addresses[function], packed, len(arguments)]
        self._calls = self._memory.pack(words)

    def plan(self, team: int, bindings: Sequence[Binding], memory: Memory) -> Sequence[int]:
        """The `Plan` of stages.c."""
        if team not in self._plans:
            plan = self._program.plan(team)
            starts, tasks = plan.starts(), np.ascontiguousarray(plan.tasks[:, CALL:])
            arrays = starts.ctypes.data, tasks.ctypes.data
            words = (plan.depth, plan.phases, plan.shares, *arrays, self._calls)
            self._plans.setdefault(team, (words, (starts, tasks)))  # another thread's may be in use
        return self._plans[team][0]


def load(program: Program) -> GeneratedRoutine:
    """Build a program or find it cached. Raises BackendUnavailableError if it cannot be built."""
    runtime = build.load(_RUNTIME, {"REAL_BYTES": 8})
    library = build.load(program.text(), {"REAL_BYTES": program.dtype.itemsize}, "-fno-math-errno")
    symbols = (getattr(library.functions, f"stage{n}") for n in range(len(program.functions)))
    addresses = [ctypes.c_int64.from_buffer(symbol).value for symbol in symbols]
    return GeneratedRoutine(runtime, program, addresses)
