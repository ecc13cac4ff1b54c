"""In C, boundary conditions share the stage of the field that they are applied to."""

import pytest
import torch

from bench import sweep_steps
from revstep.compiler.frontend import tracing
from revstep.compiler.frontend.partition import partition
from revstep.compiler.ir.arrays import Kind
from revstep.compiler.pipeline import CompiledStep
from tests.compiler.graphs import F64
from tests.compiler.support import assert_fused_matches
from tests.loop.support import leaf


def schedules(step, state):
    graph = partition(tracing.trace(step, state).trace, strong_zero=False).whole
    code = CompiledStep(graph, F64, "c", strong_zero=False)
    active = code.active(frozenset({(Kind.STATE, 0)}))
    return code.forward(True).schedule, code.reverse(active, active).kernel.schedule


def mirrored(u, layers):
    u = 0.9 * u
    for ghost in range(layers):
        inner = 2 * layers - 1 - ghost
        u[ghost] = u[inner]
        u[:, ghost] = u[:, inner]
        u[-1 - ghost] = u[-1 - inner]
        u[:, -1 - ghost] = u[:, -1 - inner]
    return u


def test_a_jacobi_sweep_with_its_walls_is_one_phase():
    def phases(sweeps):
        def step(state):
            return sweep_steps.cavity(state, sweep_steps.torch_assign, sweeps=sweeps)

        found = schedules(step, tuple(leaf(67, 71) for _ in range(3)))
        return torch.tensor([len(schedule.phases) for schedule in found])

    assert (phases(7) - phases(3)).tolist() == [4, 4]


def test_the_code_does_not_double_with_each_border():
    for schedule in schedules(lambda u: mirrored(u, 5), leaf(67, 71)):
        assert max(len(body.values) for body in schedule.bodies()) < 200


@pytest.mark.omit(when=lambda fused: fused.backend != "c", because="only C weighs borders")
def test_borders_that_read_each_other_give_pytorchs_results(fused):
    u = leaf(37, 41)
    assert_fused_matches(lambda solve: solve(mirrored, u, 1, steps=2), (u,), fused)
