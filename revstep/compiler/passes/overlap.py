"""Has a reverse step's first phases ride in the launches of the reverse step before it.

Those phases only repeat the forward step, from the tape. So they need not wait for any cotangent,
and a step of n phases, k of which are like that, takes n − k launches. Even and odd steps then
have a workspace each. That is cheap on a small grid, which is also where launches count.
"""

from collections.abc import Sequence
from dataclasses import replace

from revstep.compiler.codegen import tiling
from revstep.compiler.ir.arrays import GRAD_KINDS, Kind
from revstep.compiler.ir.schedule import Body, Schedule


def overlap_steps(schedule: Schedule) -> Schedule:
    """Sets `early_phases`, in the place of any joined ones, if that saves more launches."""
    if not schedule.is_reverse or schedule.has_time_loop or schedule.buffers.zeroed:
        return schedule
    if any(tiling.is_large(body.shape) for body in schedule.bodies()):
        return schedule
    early = 0
    while early < len(schedule.phases) // 2 and _only_recomputes(schedule.phases[early]):
        early += 1
    if early <= sum(len(joined.phases) - 1 for joined in schedule.joined):
        return schedule
    buffers = replace(schedule.buffers, size=2 * schedule.buffers.size)
    return replace(schedule, early_phases=early, joined=(), buffers=buffers)


def _only_recomputes(phase: Sequence[Body]) -> bool:
    if any(use.array.kind is not Kind.SCRATCH for body in phase for use in body.writes()):
        return False
    return all(use.array.kind not in GRAD_KINDS.values() for body in phase for use in body.reads())
