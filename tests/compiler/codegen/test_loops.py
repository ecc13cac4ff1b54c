"""Long chains of arithmetic, divided into several loops over a row."""

import pytest
import torch

import revstep
from revstep.compiler.codegen import c_loops
from revstep.compiler.ir.node import apply
from revstep.compiler.pipeline import CompiledStep
from tests.compiler.graphs import F64, roll, state, step
from tests.compiler.support import assert_fused_matches
from tests.loop.support import leaf


def chain(value, length):
    for k in range(length):
        value = value / (apply("abs", value) + float(k + 2))
    return value


def loops_of(*values):
    (body,) = CompiledStep(step(*values), F64, "c", False).forward(True).schedule.bodies()
    return c_loops.divide_into_loops(body, F64)


def test_a_long_chain_is_divided_and_its_slots_are_used_again():
    u = state(37)
    loops = loops_of(chain(u, 20) + roll(u, 1))
    assert len(loops) > 4
    assert max(slot for loop in loops for slot in loop.passed.values()) <= 3
    assert [sum(value.op == "load" for value in loop.values) for loop in loops[1:]] == [
        *[0] * (len(loops) - 2),
        1,
    ]
    slots = {}
    for loop in loops:
        assert all(slots[slot] is value for value, slot in loop.received.items())
        assert not set(loop.received.values()) & set(loop.passed.values())
        slots |= {slot: value for value, slot in loop.passed.items()}


def test_short_chains_and_short_rows_stay_whole():
    assert len(loops_of(chain(state(37), 2))) == 1
    assert len(loops_of(chain(state(7), 20))) == 1


def limited(u, k):
    """Passes floats, a mask and integers between loops, and sums a parameter's gradient."""
    rises, count = u.roll(1, -1) > u, (8 * u.detach()).long()
    new = u
    for i in range(6):
        new = (new + k * u.roll(1, 0)) / (2 + i + new.abs()) * 3
    new = torch.where(rises, new, 0.5 * u) + 0.01 * (count + (new > 0)).to(u.dtype)
    new[1:-1, 1:] += 0.1 * u[2:, :-1]
    return new


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((37, 139), F64), pytest.param((3, 331), torch.float32, marks=pytest.mark.long)],
    ids=str,
)
def test_divided_stages_give_pytorchs_results(fused, shape, dtype):
    if fused.backend != "c":
        pytest.skip("only C has loops")
    u, k = leaf(*shape, dtype=dtype), leaf(dtype=dtype)
    assert revstep.explain(limited, u, k, steps=3).source.count("FOR_EACH_CHUNK") >= 2
    assert_fused_matches(lambda solve: solve(limited, u, k, steps=3), (u, k), fused)
