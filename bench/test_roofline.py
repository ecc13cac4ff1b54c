"""How near each generated kernel comes to the machine's limits, which limits.c measures.

Each limit gives a least time for a pass, which is shown as a share of the time that it took:

    arithmetic  its operations and, in their own unit, its divisions and roots
    cache       each array of each stage, moved once at the rate of a core's own second-level cache
    memory      its tape, written or read once

Beside those are the barriers of one step, as they are planned for teams of several sizes.
"""

import ctypes
import functools
import math
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch

import heat_mesh
import shallow_water
from bench import test_compiler, test_elastic, test_simulations, test_sweeps
from revstep.check import workload
from revstep.compiler.codegen import c_tasks
from revstep.compiler.executor.workspace import Workspace
from revstep.compiler.ir.arrays import Kind
from revstep.compiler.ir.loads import SegmentSumLoad
from revstep.compiler.ir.node import Pointwise
from revstep.core import host_memory
from revstep.kernels import step_table
from revstep.kernels.c import build

ROUNDS = 7
TEAMS = (2, 16, 128)

# The cells that limits.c takes at a time, in the widest vectors.
BLOCK = 2 * 7 * 8


def water():
    state, floor = shallow_water.basin(256, "cpu")
    problem = (shallow_water.step, state, (floor,), shallow_water.STEPS)
    return test_simulations.gradient("revstep", *problem)


def mesh():
    problem = test_simulations.on_a_mesh(heat_mesh.NODES, "revstep", "cpu")
    return test_simulations.gradient("revstep", *problem)


def advection():
    inputs = workload.inputs(256, torch.float64, "cpu")
    return lambda: workload.value_and_gradient(test_compiler.fused, *inputs, 500)


WORKLOADS = {
    "compressible, 64^2": functools.partial(test_compiler.model, "revstep"),
    **{
        name: functools.partial(test_sweeps.gradient, name, "revstep")
        for name in test_sweeps.PROBLEMS
    },
    **{
        name: functools.partial(test_compiler.stencil, name, "revstep")
        for name in test_compiler.STENCILS
    },
    "shallow water, 256^2": water,
    "mesh": mesh,
    "advection, 256^2": advection,
    "elastic, 3-D": functools.partial(test_elastic.prepare, "revstep", "3-D"),
}


def bytes_per_second(name, size, rounds):
    """The rate of one of the loops of limits.c, over `size` bytes for each thread."""
    loop = build.load(Path(__file__).with_name("limits.c"), {"REAL_BYTES": 8}).functions[name]
    team, count = torch.get_num_threads(), size // 8 // BLOCK * BLOCK
    cells = host_memory.allocate(team * count * 8).view(torch.float64).fill_(1)
    arguments = (ctypes.c_void_p(cells.data_ptr()), ctypes.c_int64(count), ctypes.c_int64(rounds))
    best = math.inf
    for _ in range(5 * ROUNDS):
        start = time.perf_counter()
        loop(team, *arguments)
        best = min(best, time.perf_counter() - start)
    return cells.nbytes * rounds / best


@functools.cache
def limits():
    """In bytes per second: of results for the first two, and for the rest of memory."""
    share = 2**29 // torch.get_num_threads()
    return {
        "arithmetic": bytes_per_second("arithmetic", 2**18, 2**12),
        "division": bytes_per_second("division", 2**18, 2**9),
        "cache": 2 * bytes_per_second("updating", 2**18, 2**11),
        "tape, written": bytes_per_second("streaming", share, 1),
        "tape, read": bytes_per_second("reading", share, 1),
    }


def demands(schedule, workspace):
    """What one step asks of each limit."""
    total = Counter()
    for body in schedule.bodies():
        size, invariants = math.prod(body.shape) * schedule.dtype.itemsize, body.invariants()
        for value in body.values:
            if isinstance(value.attrs, SegmentSumLoad):
                entries = int(workspace._fixed[value.attrs.starts].stack.max())
                total["arithmetic"] += size * entries / math.prod(body.shape[-1:])
            elif isinstance(value.operation, Pointwise) and value not in invariants:
                if value.op in ("div", "reciprocal", "sqrt"):
                    total["division"] += size
                elif value.args[0].op != "in_bounds":  # the interior has no masks
                    total["arithmetic"] += size * value.operation.cost
        arrays = (array for array in body.arrays() if array.kind is not Kind.TAPE)
        total["cache"] += sum(min(array.nbytes, size) for array in arrays)
    if any(array.kind is Kind.NEXT_GRAD for array in schedule.arguments):
        taped = (array for array in schedule.arguments if array.kind in (Kind.STATE, Kind.SAVED))
        total["tape, read"] += sum(array.nbytes for array in taped)
    return total


@dataclass
class Pass:
    """The native calls of one direction."""

    seconds: float = 0
    demands: Counter = field(default_factory=Counter)
    schedules: Counter = field(default_factory=Counter)  # with the steps that each took


def passes(run):
    """Those of one call, by direction. A reverse pass includes any steps that it takes again."""
    forward, reverse = Pass(), Pass()
    execute = Workspace.execute

    def timed(workspace, kernels, arrays, rows, reverses, *others, **options):
        this = reverse if reverses.any() or reverse.seconds else forward
        start = time.perf_counter()
        execute(workspace, kernels, arrays, rows, reverses, *others, **options)
        this.seconds += time.perf_counter() - start
        for code, kernel in kernels.items():
            steps = np.count_nonzero(rows[:, step_table.CODE] == code)
            this.schedules[kernel.schedule] += steps
            for limit, size in demands(kernel.schedule, workspace).items():
                this.demands[limit] += steps * size

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Workspace, "execute", timed)
        run()
    forward.demands["tape, written"] = reverse.demands["tape, read"]
    return {"forward": forward, "reverse": reverse}


def test_limits(record):
    for limit, rate in limits().items():
        record("limits, for 1 GB", limit, 1e9 / rate, bytes=1e9)


@pytest.mark.parametrize("name", WORKLOADS)
def test_roofline(record, name):
    run = WORKLOADS[name]()
    rounds = [passes(run) for _ in range(ROUNDS)]
    for direction in ("forward", "reverse"):
        timed = (found[direction] for found in rounds if found[direction].seconds)
        best = min(timed, key=lambda found: found.seconds)
        share = {k: 100 * best.demands[k] / rate / best.seconds for k, rate in limits().items()}
        figures = {
            "% arithmetic": max(share["arithmetic"], share["division"]),
            "% cache": share["cache"],
            "% memory": share["tape, written"] + share["tape, read"],
        }
        ((schedule, _),) = best.schedules.most_common(1)
        figures["stages"] = len(schedule.bodies())
        for team in TEAMS:
            plan = c_tasks.plan(schedule, team)
            figures[f"barriers at {team}"] = plan.phases / plan.depth
        record(f"roofline, {name}", direction, best.seconds, **figures)
