"""Routines of generated C: the functions of stages, which stages.c calls as a plan says.

A function is built under a name that is made of its text, and cached by itself. So one that a
reverse step shares with the forward step, or an edited step with its earlier form, is built once.
"""

import ctypes
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from revstep.kernels.c import build, disk_cache, units
from revstep.kernels.c.routine import CRoutine, Memory
from revstep.kernels.c.tasks import CALL, PHASE, Call, Loop, Plan
from revstep.kernels.c.units import Source
from revstep.kernels.step_table import Binding

_RUNTIME = Path(__file__).with_name("stages.c")
_RUNTIME_DEFINES = {"REAL_BYTES": 8}

# The fields of a Call in stages.c, of which the first is its function.
_CALL_WORDS = 4
_WORD_BYTES = 8

_OPTIONS = ("-fno-math-errno",)


class Program(NamedTuple):
    """One step's generated code.

    Attributes:
        functions: The definitions of `stage0`, `stage1` and so on. None refers to another.
        calls: Those of one step and of its inner loops.
        barriers: How many a step has if its stages are not interleaved.
        step: Those of the calls that are the step's own.
        bytecode: That of the stages which are interpreted.
    """

    dtype: torch.dtype
    functions: tuple[Source, ...]
    calls: tuple[Call, ...]
    barriers: int
    step: Loop
    bytecode: Sequence[int] = ()

    def text(self) -> str:
        """The file that defines its functions."""
        return units.joined(self.functions)


class GeneratedRoutine(CRoutine):
    """The `take_steps` of stages.c, with the addresses of a program's functions.

    Making one builds the program or finds it cached, or else raises BackendUnavailableError.
    """

    def __init__(self, program: Program) -> None:
        start(program)
        super().__init__(runtime(), "take_steps", program.barriers)
        self._program = program
        self._memory = Memory()
        self._plans: dict[int, Sequence[int]] = {}  # by team
        self._tables: list[object] = []  # the arrays that they point to
        bytecode = self._memory.pack(program.bytecode)
        words = []
        for _, arguments, first, _ in program.calls:
            packed = self._memory.pack([word for argument in arguments for word in argument])
            words += [0, packed, len(arguments), bytecode + first * _WORD_BYTES]
        self._calls = array("q", words)
        self.use_functions(program)

    def use_functions(self, program: Program) -> None:
        """Make the calls with the functions of this program. Another thread may be running them."""
        request, symbols = _request(program)
        build.start(request)
        addresses = [
            ctypes.c_int64.from_buffer(library.functions[symbol]).value
            for library, symbol in zip(build.load_all(request), symbols, strict=True)
        ]
        for number, call in enumerate(program.calls):
            if call.loop is None:
                self._calls[number * _CALL_WORDS] = addresses[call.function]

    def plan(self, team: int, bindings: Sequence[Binding], memory: Memory) -> Sequence[int]:
        """The `Plan` of stages.c."""
        if team not in self._plans:
            step = self._program.step
            words = self._plan_words(step, step.plan(team))
            self._plans.setdefault(team, words)  # another thread's may be in use
        return self._plans[team]

    def _plan_words(self, loop: Loop, plan: Plan) -> Sequence[int]:
        starts, tasks = plan.starts(), np.ascontiguousarray(plan.tasks[:, CALL:])
        self._tables += (starts, tasks)
        loops = [0] * plan.phases
        for number, call in enumerate(self._program.calls[loop.calls.start : loop.calls.stop]):
            if call.loop is not None:
                (phase,) = plan.tasks[plan.tasks[:, CALL] == number, PHASE]
                loops[phase] = self._inner_loop(call.loop, plan.shares)
        calls = self._calls.buffer_info()[0] + loop.calls.start * _CALL_WORDS * _WORD_BYTES
        arrays = starts.ctypes.data, tasks.ctypes.data, calls, self._memory.pack(loops)
        return plan.depth, plan.phases, plan.shares, *arrays

    def _inner_loop(self, loop: Loop, team: int) -> int:
        """The address of a `Loop` of stages.c."""
        pack, plan = self._memory.pack, loop.plan(team)
        places = pack([word for place in loop.places for word in place])
        copies = pack([word for copy in loop.copies for word in copy])
        words = [pack(self._plan_words(loop, plan)), loop.steps, plan.has_barriers, places]
        return pack([*words, loop.flag_place, loop.count_place, copies, len(loop.copies)])


def runtime() -> build.Library:
    """stages.c, built. Raises BackendUnavailableError if it cannot be."""
    return build.load(_RUNTIME, _RUNTIME_DEFINES)


def start_runtime() -> None:
    """Begin to build stages.c, unless it is cached."""
    build.start(build.Request.of(_RUNTIME, _RUNTIME_DEFINES))


def start(program: Program) -> bool:
    """Begin to build a program. Returns whether any of it is not cached."""
    return build.start(_request(program)[0])


def is_cached(program: Program) -> bool:
    """Whether none of a program would have to be built."""
    return build.is_cached(_request(program)[0])


def _request(program: Program) -> tuple[build.Request, list[str]]:
    """What to build for a program, and the name that each function has there."""
    sources, symbols = [], []
    for number, (declarations, code) in enumerate(program.functions):
        before, _, after = code.partition(f"stage{number}")
        symbols.append(f"stage_{disk_cache.key_of(before, after)}")
        sources.append(Source(declarations, f"{before}{symbols[-1]}{after}"))
    options = (f"-DREAL_BYTES={program.dtype.itemsize}", *_OPTIONS)
    return build.Request(tuple(sources), options, threaded=False), symbols
