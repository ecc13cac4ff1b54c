"""`verify` refuses each kind of broken graph, staging and schedule."""

from dataclasses import replace

import pytest
import torch

from revstep.compiler.ir import index_map, leaves, movement
from revstep.compiler.ir.arrays import Access, Array, Kind
from revstep.compiler.ir.graph import Graph, Output
from revstep.compiler.ir.node import InvalidGraphError, apply, make
from revstep.compiler.ir.verify import verify
from revstep.compiler.passes.buffers import allocate_buffers
from revstep.compiler.passes.expand import expand_reductions
from revstep.compiler.passes.lower import lower
from tests.compiler.graphs import F64, fused, roll, state, step

U = state(5)
NEXT = Array(Kind.NEXT, 0, (5,), F64)
HEAD = index_map.window((5,), {0: (0, 3)})


def written(*outputs):
    return Graph(tuple(Output(Access(NEXT, mapping), value) for mapping, value in outputs))


WHOLE = index_map.identity((5,))
REPEAT = index_map.along_axes((5,), {0: (5, [index_map.Segment(0, 5, 2, 0)])})
BROKEN_GRAPHS = {
    "does not fit": written((WHOLE, state(3))),
    "cannot be stored": written((WHOLE, state(5, dtype=torch.float32))),
    "written once": written((HEAD, state(3))),
    "each cell of next0": written((WHOLE, U), (WHOLE, -U)),
    "a place of its own": written((REPEAT, U)),
    "either read or written": written((WHOLE, leaves.array(NEXT))),
    "state0 must have one type": step(U, ys=[state(3)]),
    "belongs in a schedule": step(make("load", attrs=Access.whole(U.attrs))),
}


@pytest.mark.parametrize("message", BROKEN_GRAPHS)
def test_a_broken_graph_is_refused(message):
    with pytest.raises(InvalidGraphError, match=message):
        verify(BROKEN_GRAPHS[message])


@pytest.fixture
def staged():
    """Three stages in a row. The last reads what both the others store."""
    first = apply("sin", U)
    second = apply("cos", roll(first, 1))
    staged = allocate_buffers(fused(step(roll(second, 1) + roll(first, 2))), lambda size: size)
    assert len(staged.groups) == 3
    verify(staged)
    verify(lower(staged, F64))
    return staged


def test_a_stage_cannot_read_its_own_group(staged):
    groups = (staged.groups[0] + staged.groups[1], staged.groups[2])
    with pytest.raises(InvalidGraphError, match="stored by an earlier group"):
        verify(replace(staged, groups=groups))


def test_a_value_has_one_writer(staged):
    first, *rest = staged.groups
    for groups in ((first + first, *rest), (first, first, *rest)):
        with pytest.raises(InvalidGraphError, match="stored only once"):
            verify(replace(staged, groups=groups))


def test_live_values_cannot_share_a_buffer(staged):
    first, second = staged.buffers.arrays
    shared = dict.fromkeys((first, second), staged.buffers.arrays[first])
    with pytest.raises(InvalidGraphError, match=r"overwritten while .* is live"):
        verify(replace(staged, buffers=replace(staged.buffers, arrays=shared)))


def test_buffers_cannot_overlap(staged):
    offsets = dict(zip(staged.buffers.offsets, (0, 4), strict=True))
    with pytest.raises(InvalidGraphError, match="lie apart"):
        verify(replace(staged, buffers=replace(staged.buffers, offsets=offsets)))


def test_a_sum_cannot_compute_its_operand():
    total = movement.reduce_sum(state(11) * 2, (11,), [0])
    staged = fused(expand_reductions(step(ys=[total])))
    merged = replace(staged.stages()[-1], reads=())
    with pytest.raises(InvalidGraphError, match="must read from memory"):
        verify(replace(staged, groups=((merged,),)))


def test_a_schedule_cannot_read_scratch_before_it_is_written(staged):
    schedule = lower(staged, F64)
    with pytest.raises(InvalidGraphError, match="unwritten"):
        verify(replace(schedule, phases=schedule.phases[::-1]))


def test_a_schedule_has_one_dtype(staged):
    with pytest.raises(InvalidGraphError, match="illegal dtype"):
        verify(lower(staged, torch.float32))
