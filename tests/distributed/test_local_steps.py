"""Each rank's graph gives its shard of the step, whatever is in the cells that it does not need.

All the ranks are evaluated in this process, with no kernels and no messages.
"""

import math

import pytest
import torch
from hypothesis import strategies as st

from revstep.compiler.frontend import tracing
from revstep.compiler.frontend.partition import partition
from revstep.compiler.ir import index_map
from revstep.compiler.ir.arrays import Kind
from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.evaluate import evaluate
from revstep.compiler.ir.verify import verify
from revstep.compiler.passes.reshapes import cancel_reshapes
from revstep.distributed import extents, indices
from revstep.distributed.localize import localize
from revstep.distributed.mesh import Rank
from revstep.distributed.placement import CannotSplit, place
from tests.compiler.moves import MOVES
from tests.compiler.strategies import for_examples, programs, quick_and_long

CPU = torch.device("cpu")


class Simulation:
    """A step on every rank of a mesh. `axes` has an axis of the grid for each of its dimensions."""

    def __init__(self, step, state, xs, args, sizes, axes, rim=0):
        self.traced = tracing.trace(step, state, *args, xs=xs, scan=True)
        self.graph = cancel_reshapes(partition(self.traced.trace, strong_zero=False).whole)
        self.inputs = {(Kind.STATE, i): leaf.squeeze() for i, leaf in enumerate(state)}
        self.inputs |= {(Kind.PARAM, i): p.squeeze() for i, p in enumerate(self.traced.params)}
        if xs is not None:
            self.inputs[Kind.X, 0] = xs[0].squeeze()
        splits = {}
        for name, tensor in self.inputs.items():
            if name[0] is Kind.STATE:
                splits[name] = tuple(
                    axes.index(a) if a in axes else None for a in range(tensor.ndim)
                )
        self.placed = place(self.graph, splits, sizes)
        rims = (0 if self.placed.phases else rim,) * len(sizes)
        ranks = Rank(sizes, (0,) * len(sizes)).peers()
        self.blocks = [block for rank in ranks for block in rank.blocks(rims)]

    def local(self, block, period):
        return localize(self.placed, block, self.traced.objects, period, CPU)

    def evaluate(self, graph, inputs, objects):
        found = evaluate(graph, Environment(inputs, self.traced.scalars, objects))
        return {array.name: values.detach() for array, values in found.items()}

    def check(self, period):
        """Take `period` steps with no exchange, each with the first x."""
        period = 1 if self.placed.phases else period
        steps = {block: self.local(block, period) for block in self.blocks}
        arrays = {block: self.poisoned(step) for block, step in steps.items()}
        for number in range(len(self.placed.phases)):
            terms = [
                self.evaluate(s.phases[number], arrays[r], s.objects) for r, s in steps.items()
            ]
            for name in terms[0]:
                for own in arrays.values():
                    own[Kind.STATE, name[1]] = sum(term[name] for term in terms)
        whole = dict(self.inputs)
        for _ in range(period):
            expected = self.evaluate(self.graph, whole, self.traced.objects)
            whole |= as_state(expected)
            found = {r: self.evaluate(s.graph, arrays[r], s.objects) for r, s in steps.items()}
            for name, values in expected.items():
                self.compare(name, values, steps, found)
            for block, results in found.items():
                verify(steps[block].graph)
                arrays[block] |= as_state(results)

    def poisoned(self, step):
        arrays = {}
        for name, values in self.inputs.items():
            if name not in step.held:
                continue
            shape = tuple(values.shape)
            is_needed = torch.tensor(name in step.needed)
            for along, length in zip(step.needed.get(name, ()), shape, strict=False):
                line = torch.tensor([bool(along >> i & 1) for i in range(length)])
                is_needed = is_needed[..., None] & line
            if values.is_floating_point():
                values = values.detach().where(is_needed, math.nan)
            arrays[name] = index_map.read(indices.select(shape, step.held[name]), values)
        return arrays

    def compare(self, name, expected, steps, found):
        shape, split = tuple(expected.shape), self.placed.arrays[name]
        summed = torch.zeros_like(expected)
        for block, step in steps.items():
            held = step.held[(Kind.STATE, name[1]) if name[0] is Kind.NEXT else name]
            owned = tuple(slice(run.start, run.stop) for run in block.owned(shape, split))
            shard = index_map.read(indices.embed(shape, held), found[block][name])[owned]
            if name[0] is Kind.NEXT:
                torch.testing.assert_close(shard, expected[owned])
            summed[owned] += shard
        if name[0] is Kind.Y:
            torch.testing.assert_close(summed, expected)


def as_state(results):
    return {(Kind.STATE, n): values for (kind, n), values in results.items() if kind is Kind.NEXT}


@quick_and_long(40, 4000, parts=4)
def test_random_steps(seed, examples):
    checked = []

    def check(case):
        program, sizes, first_axis, period, rim = case
        rank = len(index_map.squeezed(program.grid))
        axes = [(first_axis + d) % rank for d in range(min(rank, len(sizes)))]
        step, state, xs, args, _ = program.build(steps=2)
        try:
            simulation = Simulation(step, state, xs, args, sizes, axes, rim)
        except CannotSplit:
            return
        simulation.check(period)
        checked.append(case)

    meshes = st.sampled_from([(2,), (3,), (4,), (2, 2), (3, 2)])
    first_axes, periods, rims = st.integers(0, 2), st.integers(1, 3), st.sampled_from([0, 0, 1, 4])
    cases = st.tuples(programs((2, 5, 13, 37), 6), meshes, first_axes, periods, rims)
    for_examples(cases, seed, examples, check)
    assert len(checked) > examples // 3


# These list most of a field's cells, or take a line of them as a whole.
REFUSED = {"edges": (0, 1, 2), "mesh": (2,), "resampled": (1, 2)}


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("name", MOVES)
def test_ways_to_move_cells(name, axis):
    u, p = torch.randn(3, 5, 37, dtype=torch.float64), torch.randn(5, 37, dtype=torch.float64)
    MOVES[name](u, p)  # which may fill a cache
    problem = (lambda s, _: ((MOVES[name](s[0], p),), None), (u,), None, (), (3,), [axis])
    if axis in REFUSED.get(name, ()):
        with pytest.raises(CannotSplit):
            Simulation(*problem)
    else:
        Simulation(*problem).check(period=2)


def walled(state, _):
    (u,) = state
    new = u.clone()
    new[1:-1] += 0.1 * (u[2:] - u[:-2])
    new[0] = u[1].sin()
    return (new,), u[[3, 70], [1, 2]]


def periodic(state, _):
    return (state[0].roll(2, 0) * state[0].roll(-1, 0),), state[0].sum()


@pytest.mark.parametrize(
    ("step", "period", "expected"),
    [
        (walled, 1, [[range(26)], [range(24, 51)], [range(49, 76)], [range(74, 100)]]),
        (periodic, 1, [[range(98, 100), range(26)], [range(23, 51)]]),
        (periodic, 3, [[range(94, 100), range(28)], [range(19, 53)]]),
    ],
)
def test_a_rank_holds_its_shard_and_its_halo_alone(step, period, expected):
    simulation = Simulation(step, (torch.ones(100, 12),), None, (), (4,), [0])
    assert not simulation.placed.phases  # its y is summed after the loop
    for rank, rows in zip(simulation.blocks, expected, strict=False):
        local = simulation.local(rank, period)
        assert local.held[Kind.STATE, 0] == (tuple(rows), (range(12),))
        assert max(node.shape[0] for node in local.graph.nodes() if node.shape) < 40


def test_thick_shards_take_several_steps_to_an_exchange():
    def period(rows):
        state = (torch.ones(rows, 12),)
        simulation = Simulation(periodic, state, None, (), (2,), [0])
        return extents.choose_period(simulation.placed, (2,), ())

    assert period(20) == 1
    assert period(400) == 9
