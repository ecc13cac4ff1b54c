"""The op behaves as PyTorch's own do, and refuses what it cannot differentiate."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import revstep
from revstep.check import workload
from tests.support import advection_arrays, assert_matches, leaves, run_python


def loss(*inputs, solve=revstep.advection_diffusion):
    return solve(*inputs, 3).sin().sum()


def assert_eager_gradients(value, inputs):
    eager = torch.autograd.grad(loss(*inputs, solve=workload.plain_loop), inputs)
    for actual, expected in zip(torch.autograd.grad(value, inputs), eager, strict=True):
        assert_matches(actual, expected)


@pytest.fixture
def inputs():
    return leaves(advection_arrays((5, 7)))


@pytest.mark.parametrize("which", range(4), ids=["c", "u", "kappa", "dt"])
def test_an_input_changed_before_backward_never_gives_a_wrong_gradient(target, which):
    inputs = leaves(advection_arrays((3, 5)), target.device)
    passed = [tensor.clone() for tensor in inputs]
    value = loss(
        *passed, solve=functools.partial(revstep.advection_diffusion, backend=target.backend)
    )
    passed[which].detach().fill_(10)
    if which == 0:  # the tape has its own copy
        assert_eager_gradients(value, inputs)
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            value.backward()


def test_inputs_and_cotangents_are_left_alone_and_backward_repeats(target):
    inputs = leaves(advection_arrays((3, 5)), target.device)
    cotangent = torch.randn(3, 5).to(inputs[0])
    before = [tensor.detach().clone() for tensor in (*inputs, cotangent)]
    result = revstep.advection_diffusion(*inputs, 2, backend=target.backend)
    first = torch.autograd.grad(result, inputs, cotangent, retain_graph=True)
    result.detach().zero_()
    assert all(map(torch.equal, first, torch.autograd.grad(result, inputs, cotangent)))
    assert all(map(torch.equal, before, (*inputs, cotangent)))


def test_one_tensor_in_two_roles(inputs):
    c, _, kappa, _ = inputs
    ours = torch.autograd.grad(loss(c, c, kappa, kappa), (c, kappa))
    eager = torch.autograd.grad(loss(c, c, kappa, kappa, solve=workload.plain_loop), (c, kappa))
    torch.testing.assert_close(ours, eager)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(inputs, mode):
    with mode():
        value = loss(*inputs)
    assert not value.requires_grad
    assert value == loss(*inputs)


def test_inside_checkpoint_and_saved_tensor_hooks(inputs):
    assert_eager_gradients(checkpoint(loss, *inputs, use_reentrant=False), inputs)

    def scramble(tensor):
        return tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor

    with torch.autograd.graph.saved_tensors_hooks(scramble, scramble):
        value = loss(*inputs)
    assert_eager_gradients(value, inputs)


def test_inside_torch_compile(inputs):
    assert_eager_gradients(torch.compile(loss, backend="aot_eager")(*inputs), inputs)


def test_under_another_default_device_and_autocast(inputs):
    with torch.device("meta"), torch.autocast("cpu"):
        gradients = torch.autograd.grad(loss(*inputs), inputs)
    assert all(map(torch.equal, gradients, torch.autograd.grad(loss(*inputs), inputs)))


def test_from_several_threads():
    def work(seed):
        inputs = leaves(advection_arrays((211, 223), seed=seed))
        assert_eager_gradients(loss(*inputs), inputs)

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(work, range(12)))) == 12


def test_in_a_child_forked_after_threads_ran():
    run_python(
        """
        import os, signal, torch, revstep
        torch.set_num_threads(2)
        c = torch.rand(97, 89, dtype=torch.float64, requires_grad=True)
        def gradient():
            return torch.autograd.grad(revstep.advection_diffusion(c, c, 0.1, 0.1, 9).sum(), c)[0]
        expected = gradient()
        if not os.fork():
            signal.alarm(60)
            os._exit(not torch.equal(gradient(), expected))
        assert os.wait()[1] == 0
        """
    )
