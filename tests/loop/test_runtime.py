"""The runtime's small units, each on its own."""

import pytest
import torch

from revstep.eager.substitution import Substitution
from revstep.runtime import context, rng, signature
from revstep.runtime.driver import Driver
from revstep.runtime.gradients import GradientSums, y_cotangents_at
from revstep.runtime.kept import Every
from revstep.runtime.param_guard import ParamGuard
from revstep.runtime.stepper import Stepper, advance_stepwise, reverse_stepwise
from revstep.runtime.vjp import masked, uncompress, vjp
from revstep.tape import schedule
from revstep.tape.memory import MemoryStore


class Counter(Stepper):
    """Its state is the number of the next step, and its cotangent lists the reversed steps."""

    run_length = 3

    def advance(self, state, start, steps, record):
        assert 1 <= steps <= self.run_length
        return advance_stepwise(self._step, state, start, steps, record)

    def reverse(self, cotangent, start, record):
        assert 1 <= len(record[0]) <= self.run_length
        return reverse_stepwise(self._reverse_step, cotangent, start, record)

    def _step(self, t, state):
        assert state[0] == t
        return (state[0] + 1,)

    def _reverse_step(self, t, state, cotangent):
        assert state[0] == t
        return (*cotangent, t)


@pytest.mark.parametrize("chunk", [1, 2, 50])
@pytest.mark.parametrize("slots", [1, 3, 16])
def test_the_driver_shows_each_step_its_own_state(slots, chunk):
    steps, first = 17, 5
    stacks, ticks = (torch.full((slots + 1,), -1),), []
    driver = Driver(Counter(), MemoryStore(stacks), ticks.append, chunk, first)
    driver.state = (torch.tensor(first),)
    driver.run(schedule.forward(steps, slots))
    assert (driver.state[0], sum(ticks)) == (first + steps, steps)
    driver.run(schedule.backward(steps, slots))
    assert driver.cotangent == tuple(reversed(range(first, first + steps)))
    assert sum(ticks) == 2 * steps + schedule.recomputed(steps, slots)


def test_a_small_parameter_is_restored_and_a_large_one_is_checked():
    small, large = torch.ones(3), torch.ones(2**15)
    guard = ParamGuard()
    snapshots = guard.snapshot((small, large))
    small.numpy()[0] = 5
    restored = guard.restore((small, large), snapshots, strict=False)
    assert restored[0].tolist() == [1, 1, 1]
    assert restored[1] is large
    with pytest.raises(RuntimeError, match="modified since the forward pass"):
        guard.restore((small, large), snapshots, strict=True)
    large.numpy()[7] = 5
    with pytest.raises(RuntimeError, match="modified since the forward pass"):
        guard.restore((small, large), snapshots, strict=False)


def test_sums_of_gradients():
    term = torch.tensor([0.0, 2.0])
    sums = GradientSums((torch.ones(3, 2),), 4)
    for t in (2, 0):
        sums.add_from_step(0, t, term)
        sums.add_from_step(1, t, term)
        sums.add_from_step(2, t, term.to_sparse())
    of_xs, dense, sparse, unused = sums.totals()
    assert of_xs.tolist() == [[0, 2], [0, 0], [0, 2]]
    assert (dense.tolist(), term.tolist(), unused) == ([0, 4], [0, 2], None)
    assert sparse.values().tolist() == [4]
    sums.add(2, term)
    assert sums.totals()[2].tolist() == [0, 6]


def test_only_kept_ys_have_cotangents():
    stacks = (torch.tensor([10, 20]), None)
    found = [y_cotangents_at(t, stacks, Every(2)) for t in range(5)]
    assert found == [(None, None), (10, None), (None, None), (20, None), (None, None)]


def test_a_pullback_is_repeatable_and_knows_its_inputs():
    a, b = torch.tensor(2.0), torch.tensor(3.0)
    (product,), pullback = vjp(lambda inputs: (inputs[0] * inputs[1],), (a, b), (True, False))
    assert not product.requires_grad
    for seed in (1.0, 2.0):
        assert pullback.reverse((torch.tensor(seed),)) == (3 * seed, None)
    assert pullback.reverse((None,)) == (None, None)
    assert pullback.serves((a.clone(), b), (True, False))
    assert not pullback.serves((b, b), (True, False))
    assert not pullback.serves((a, b), (True, True))


def test_masks():
    assert uncompress("ab", (True, False, True)) == ("a", None, "b")
    assert masked("abc", (True, False, True)) == ("a", None, "c")


def test_a_draw_is_seen_and_can_be_undone():
    generators = rng.Generators([])
    before = generators.get_states()
    with generators.preserved():
        assert not generators.drew_since(before)
        torch.rand(1)
        assert generators.drew_since(before)
    assert not generators.drew_since(before)


def test_steps_find_the_autocast_of_the_forward_pass():
    off = context.current_autocast(["cpu"])
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        on = context.current_autocast(["cpu"])
        with context.for_steps(off):
            assert (torch.is_autocast_enabled("cpu"), torch.is_grad_enabled()) == (False, True)
    with context.for_steps(on):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.bfloat16


def test_arguments_come_back_from_an_operators_signature():
    tensor = torch.ones(1)
    value = (tensor, [3, 0.5, None], {"method": "rk4", "dtype": torch.float64}, True)
    lists = [], [], []
    assert signature.unpack(signature.pack(value, *lists), *lists) == value
    assert lists == ([tensor], [3], [0.5])
    assert signature.pack((object(),), [], [], []) is None


def test_only_a_closed_step_is_refused_other_gradients():
    old, new, other = torch.zeros(1), torch.ones(1), torch.ones(1, requires_grad=True)
    with Substitution({id(old): new}):
        assert not Substitution.is_lifting()
        assert torch.cat(tensors=[old, other]).tolist() == [1, 1]
    with Substitution({id(old): new}, inputs=(new,)):
        assert Substitution.is_lifting()
        assert (old + torch.ones(1)).tolist() == [2]
        with pytest.raises(NotImplementedError, match="Pass that tensor"):
            old + other
