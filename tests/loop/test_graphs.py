"""The eager stepper reads autograd graphs: those of other threads, and very deep ones."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.loop.support import DEVICES, assert_drop_in, leaf, loop, plain_loop
from tests.loop.test_drop_in import Scale, diffuse
from tests.support import run_python


def on_new_thread(work, *args):
    """Each thread numbers its autograd nodes from zero."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work, *args).result()


def plainly(solve, u, b):
    return solve(lambda u: diffuse(u, b), u, steps=3)


def from_a_middle_step(solve, u, b):
    def step(state):
        u, t = state
        return diffuse(u, b if t == 2 else 0.5), t + 1

    return solve(step, (u, torch.tensor(0)), steps=4)[0]


def through_a_function(solve, u, b):
    return solve(lambda u: Scale.apply(u, b).sin() * torch.rand(5), u, steps=3)


@pytest.mark.parametrize("use", [plainly, through_a_function])
def test_a_capture_from_another_thread_whatever_its_number(use):
    u, a = leaf(5), leaf(5)

    def capture(number):
        for _ in range(number):
            a.neg()
        return a.cos().add(1).mul(0.5)

    for number in range(16):
        b = on_new_thread(capture, number)

        def run(solve, b=b):
            return on_new_thread(use, solve, u, b)

        assert_drop_in(run, (u, b))


@DEVICES
@pytest.mark.parametrize(
    ("around", "use"), [("checkpoint", plainly), ("loop", plainly), ("loop", from_a_middle_step)]
)
def test_a_loop_that_is_run_again_by_the_backward_thread(around, use, device):
    u, a, cotangent = (leaf(5, device=device) for _ in range(3))

    def forward(solve, number):
        for _ in range(number):
            a.neg()
        inner = functools.partial(use, solve, b=a.cos() * 2)
        if around == "loop":
            return solve(inner, u, steps=2)
        return checkpoint(inner, u, use_reentrant=False)

    expected = torch.autograd.grad(forward(plain_loop, 0), (u, a), cotangent)
    for number in range(0, 32, 4):
        last = on_new_thread(forward, loop, number)
        actual = on_new_thread(torch.autograd.grad, last, (u, a), cotangent)
        torch.testing.assert_close(actual, expected)


def test_a_step_that_keeps_work_on_its_parameters_is_called_once_a_step():
    u, a, kept = leaf(5), leaf(5), []

    def step(u):
        kept.append(a.cos())
        return diffuse(u, kept[-1])

    loop(step, u, steps=4)
    assert len(kept) == 4
    assert_drop_in(lambda solve: solve(step, u, steps=4), (u, a))


def test_graphs_deeper_than_the_stack():
    """On a stack of 256 KiB, freeing 6,000 nodes recursively is a segmentation fault."""
    done = run_python(
        """
        import threading, torch, revstep

        def chain(u):
            for _ in range(6000):
                u = u + 1
            return u

        def main():
            u = torch.zeros((), requires_grad=True)
            revstep.loop(chain, u, steps=2, backend="torch").backward()
            deep, k = chain(u), torch.ones((), requires_grad=True)
            revstep.loop(lambda v: v * k + deep, k, steps=2, backend="torch").backward()
            del deep
            print(u.grad.item())

        threading.stack_size(256 * 1024)
        threading.Thread(target=main).start()
        """
    )
    assert done.stdout == "3.0\n"
