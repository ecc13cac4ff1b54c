"""Puts the code of stages together into Triton kernels, of two kinds.

    a phase           each program takes one tile of one of its stages
    joined phases     each program takes all the tiles of its share, stage by stage, with barriers

Either kind may hold the time loop. The routines of kernels/triton/routine.py say what arguments
they take.
"""

from collections.abc import Sequence
from typing import NamedTuple

from revstep.compiler.codegen import tiling
from revstep.compiler.codegen.code import axis_index, indented, plus
from revstep.compiler.codegen.tiling import Interior, Preference, Tiling
from revstep.compiler.codegen.triton_recurrence import TritonRecurrence
from revstep.compiler.codegen.triton_stage import Setting, TritonStage, element_type
from revstep.compiler.ir.namer import Namer
from revstep.compiler.ir.schedule import Body, JoinedPhases, Schedule
from revstep.kernels.triton.modules import MOST_STEPS

# Past this many values, a kernel compiles faster with its accesses apart.
_MANY_VALUES = 200


class KernelText(NamedTuple):
    """A kernel's statements, and how it is launched. Its first `early` programs look ahead."""

    lines: list[str]
    programs: int
    warps: int
    early: int = 0


def phase_kernel(
    bodies: Sequence[Body],
    schedule: Schedule,
    namer: Namer,
    preference: Preference,
    early: Sequence[Body] = (),
) -> KernelText:
    """The kernel of one phase, and of any `early` bodies of the next step."""
    lines = []
    program = "tl.program_id(0)"
    if schedule.early_phases:
        lines += ["row = first + own", "next_row = first + following"]
        program = "tl.program_id(0) + start"
    stages = [*early, *bodies]
    counts: list[int] = []
    for number, body in enumerate(stages):
        tiles = tiling.choose(body, schedule.dtype.itemsize, preference)
        vectorised = tiles.cells > preference.warps * tiling.WARP_THREADS
        setting = Setting(
            suffix=f"_{number}" if len(stages) > 1 else "",
            tile="tile",
            row="next_row" if number < len(early) else "row",
            vectorised=vectorised,
            apart=_is_large(stages) and not vectorised,
            counters=schedule.counters,
        )
        if schedule.carried:
            statements = TritonRecurrence(body, tiles, schedule, namer, setting).statements()
        else:
            statements = _by_region(body, tiles, schedule, namer, setting)
        if len(stages) > 1:
            statements = [f"if (tile >= 0) & (tile < {tiles.tiles}):", *indented(statements)]
        lines += [f"tile = {plus(program, -sum(counts))}", *statements]
        counts.append(tiles.tiles)
    return KernelText(lines, sum(counts), preference.warps, early=sum(counts[: len(early)]))


def joined_kernel(joined: JoinedPhases, schedule: Schedule, namer: Namer) -> KernelText:
    """The kernel of joined phases."""
    phases = [schedule.phases[number] for number in joined.phases]
    apart = _is_large([body for phase in phases for body in phase])
    setting = Setting("", "", apart=apart, counters=schedule.counters)
    lines = []
    if schedule.has_time_loop and apart:
        # LLVM would hoist every stage's indices and masks out of the loop, and then spill them.
        # It cannot know that this is zero at every step.
        lines.append(f"zero = steps_left // {MOST_STEPS + 1}")
        setting = setting._replace(zero="zero")
    lines += _in_turn(phases, joined, schedule, namer, setting)
    if schedule.has_time_loop:
        lines = _time_loop(lines)
    return KernelText(lines, joined.programs, tiling.JOINED_WARPS)


def counters_kernel(schedule: Schedule, namer: Namer) -> KernelText:
    """The kernel that advances the counters, and notes their values at each step."""
    lines = []
    for counter, offset in schedule.counters.items():
        element = element_type(counter.dtype)
        workspace, leaf = (
            f"array(row, {schedule.arguments.index(array)}, {element})"
            for array in (schedule.workspace, counter)
        )
        values = plus(workspace, offset // counter.dtype.itemsize)
        lines.append(f"tl.store({values} + steps_left, tl.load({leaf}))")
    alone = JoinedPhases(range(1))
    lines += _in_turn(schedule.phases[:1], alone, schedule, namer, Setting("", ""))
    return KernelText(_time_loop(lines), programs=1, warps=1)


def parameters(schedule: Schedule) -> str:
    """The parameter list of each of a schedule's kernels."""
    if schedule.has_time_loop:
        return "first, steps, width"
    return "first, own, following, start" if schedule.early_phases else "row"


def _is_large(bodies: Sequence[Body]) -> bool:
    return sum(len(body.values) for body in bodies) > _MANY_VALUES


def _by_region(
    body: Body, tiles: Tiling, schedule: Schedule, namer: Namer, setting: Setting
) -> list[str]:
    """A stage's code, with a copy for its interior tiles if it has any."""
    anywhere = TritonStage(body, tiles, schedule, namer, setting).statements()
    interior = tiling.interior(body, tiles)
    if interior is None:
        return anywhere
    setting = setting._replace(suffix=f"{setting.suffix}_in", interior=interior)
    inside = TritonStage(body, tiles, schedule, namer, setting).statements()
    return [f"if {_is_interior(tiles, interior)}:", *indented(inside), "else:", *indented(anywhere)]


def _is_interior(tiles: Tiling, interior: Interior) -> str:
    tests = []
    for axis, positions in interior.tiles.items():
        position = axis_index("tile", tiles.counts, axis, "//")
        if positions.start > 0:
            tests.append(f"({position} >= {positions.start})")
        if positions.stop < tiles.counts[axis]:
            tests.append(f"({position} < {positions.stop})")
    return " & ".join(tests)


def _in_turn(
    phases: Sequence[Sequence[Body]],
    joined: JoinedPhases,
    schedule: Schedule,
    namer: Namer,
    setting: Setting,
) -> list[str]:
    """Every tile of a program's share of each stage, with a barrier after each phase."""
    lines = []
    number = 0
    for phase in phases:
        for body in phase:
            tiles = tiling.choose_joined(body, joined)
            tile = f"tile_{number}" if tiles.tiles > 1 else "0"
            own = setting._replace(suffix=f"_{number}", tile=tile)
            statements = TritonStage(body, tiles, schedule, namer, own).statements()
            if tiles.tiles > 1:
                statements = [f"for {tile} in range({tiles.tiles}):", *indented(statements)]
            lines += statements
            number += 1
        lines.append("tl.debug_barrier()")
    return lines


def _time_loop(step: list[str]) -> list[str]:
    body = [*step, "row += width", "steps_left -= 1"]
    return ["row = first", "steps_left = steps", "while steps_left > 0:", *indented(body)]
