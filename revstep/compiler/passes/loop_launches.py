"""Prepares a schedule's inner loops for a GPU, where each has launches of its own."""

import itertools
from dataclasses import replace

import torch

from revstep.compiler.codegen.triton import padded_bytes
from revstep.compiler.ir.schedule import JoinedPhases, Schedule


def plan_loop_launches(schedule: Schedule) -> Schedule:
    """Gives each loop room for its rows of addresses, and keeps it out of any joined phases."""
    if not schedule.loops():
        return schedule
    buffers = schedule.buffers
    phases = list(schedule.phases)
    looping = set()
    for number, (body, *_) in enumerate(phases):
        if body.loop is not None:
            shape = (body.loop.steps, len(body.loop.places))
            buffers, addresses = buffers.with_scratch(shape, torch.int64, padded_bytes)
            phases[number] = (replace(body, loop=replace(body.loop, addresses=addresses)),)
            looping.add(number)
    joined = []
    for stretch in schedule.joined:
        for is_loop, group in itertools.groupby(stretch.phases, looping.__contains__):
            first, *others = group
            if others and not is_loop:
                joined.append(JoinedPhases(range(first, others[-1] + 1)))
    return replace(schedule, phases=tuple(phases), buffers=buffers, joined=tuple(joined))
