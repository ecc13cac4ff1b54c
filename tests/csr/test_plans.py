"""Warm calls, which reuse what an earlier call of the same form worked out."""

import gc
import os
import sys
import weakref

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import revstep
from revstep.core.errors import BackendUnavailableError
from revstep.kernels.csr import c_gather, plans
from tests.csr.support import integers, random_rows

SIZE = 7


def matrix(lengths=(2, 0, 3, 1, 1, 4, 2), device="cpu"):
    """A square CSR, whose transpose takes the same forms, and its twin in plain PyTorch."""
    offsets, indices = random_rows(lengths, SIZE, np.random.default_rng(0))
    rows = torch.tensor(np.repeat(np.arange(SIZE), lengths), device=device)
    columns = torch.tensor(indices, device=device)

    def plain(x, weights=None):
        terms = x[..., columns] if weights is None else weights * x[..., columns]
        return x.new_zeros(x.shape).index_add(-1, rows, terms)

    return revstep.CSR(offsets, indices, SIZE).to(device), plain, len(indices)


# The first four have one shape, and the last two differ only in whether they must be copied.
FORMS = [
    ((3, SIZE), lambda x: x),
    ((3, SIZE), lambda x: x.float()),
    ((SIZE, 3), lambda x: x.T),
    ((3, SIZE), lambda x: torch.complex(x, x).conj().imag),
    ((2, SIZE), lambda x: x),
    ((2, 2, 1, SIZE), lambda x: x),
    ((2, 2, 1, SIZE), lambda x: x.transpose(0, 1)),
]


@pytest.mark.parametrize("weighted", [False, True])
def test_forms_in_turns_each_get_their_own_plan(target, weighted):
    rng = np.random.default_rng(0)
    longest = 4 if target.interpreted else 301
    gather, plain, entries = matrix((2, 0, 3, 1, 1, longest, 2), target.device)
    for shape, view in FORMS * 2:
        x = view(integers(rng, *shape, device=target.device)).requires_grad_()
        inputs = [x, integers(rng, entries).to(x).requires_grad_()] if weighted else [x]
        cotangent = view(integers(rng, *shape, device=target.device))
        results = []
        for y in (gather(*inputs, backend=target.backend), plain(*inputs)):
            results.append([y, *torch.autograd.grad(y, inputs, cotangent)])
        assert all(map(torch.equal, *results))


def test_warm_calls_of_several_levels_with_and_without_weights(target):
    rng = np.random.default_rng(0)
    gather, plain, entries = matrix((2, 0, 131, 1, 1, 4, 2), target.device)
    for weighted in (False, True, False, True):
        x = integers(rng, 2, SIZE, device=target.device)
        weights = integers(rng, entries, device=target.device) if weighted else None
        assert torch.equal(gather(x, weights, backend=target.backend), plain(x, weights))


def python_calls(run):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        run()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.omit(
    when=lambda fused: fused.interpreted and os.environ.get("TRITON_INTERPRET") == "1",
    because="the interpreter is Python too",
)
def test_a_warm_call_does_little_on_the_host(fused, requires_grad):
    gather, _, _ = matrix(device=fused.device)
    x = torch.ones(3, SIZE, device=fused.device, requires_grad=requires_grad)
    gather(x, backend=fused.backend)
    assert len(python_calls(lambda: gather(x, backend=fused.backend))) < 50


def test_a_warm_call_still_checks_its_arguments():
    gather, _, entries = matrix()
    x, weights = torch.ones(SIZE), torch.ones(entries)
    gather(x, weights)
    with pytest.raises(ValueError, match=r"^weights must have shape"):
        gather(x, weights[1:])
    with pytest.raises(TypeError, match=r"^weights is torch.float64"):
        gather(x, weights.double())
    with pytest.raises(ValueError, match=r"^backend must be one of"):
        gather(x, weights, backend=["c"])


def test_a_wrapper_that_outlived_its_transform():
    gather, plain, _ = matrix()
    x, escaped = torch.rand(SIZE), []
    torch.func.grad(lambda x: escaped.append(x) or x.sum())(x)
    with torch.no_grad():
        torch.testing.assert_close(gather(escaped[0]), plain(x))


@pytest.mark.parametrize(
    ("primal", "tangent"), [(torch.float64, torch.float32), (torch.float32, torch.float64)], ids=str
)
def test_tangents_of_another_dtype(target, primal, tangent):
    rng = np.random.default_rng(0)
    gather, plain, entries = matrix(device=target.device)
    x, dx = integers(rng, 2, SIZE, device=target.device)
    weights, dw = integers(rng, 2, entries, device=target.device)
    with forward_ad.dual_level():
        pairs = ((x, dx), (weights, dw))
        duals = [forward_ad.make_dual(p.to(primal, copy=True), t.to(tangent)) for p, t in pairs]
        dy = forward_ad.unpack_dual(gather(*duals, backend=target.backend)).tangent
    assert torch.equal(dy.double(), plain(dx, weights) + plain(x, dw))


def test_plans_are_few_and_keep_neither_operands_nor_the_pattern(target, monkeypatch):
    monkeypatch.setattr(plans, "_MOST_PLANS", 2)
    gather, _, entries = matrix(device=target.device)
    for batch in (1, 2, 3):
        x = torch.ones(batch, SIZE, device=target.device)
        weights = torch.ones(entries, device=target.device)
        y = gather(x, weights, backend=target.backend)
        assert 1 <= len(plans._plans[gather._pattern]) <= 2
    operands = [weakref.ref(tensor.untyped_storage()) for tensor in (x, weights, y)]
    del x, weights, y
    gc.collect()
    assert [reference() for reference in operands] == [None] * 3
    pattern = weakref.ref(gather._pattern)
    del gather
    gc.collect()
    assert pattern() is None


def test_a_fallback_to_pytorch_is_not_kept(monkeypatch):
    def fail(*args, **kwargs):
        raise BackendUnavailableError("the disk is full")

    gather, plain, _ = matrix()
    x = torch.rand(SIZE)
    with monkeypatch.context() as patch:
        patch.setattr(c_gather, "library", fail)
        with pytest.warns(RuntimeWarning, match="the disk is full"):
            torch.testing.assert_close(gather(x), plain(x))
    codes = python_calls(lambda: gather(x))
    assert c_gather.Gather.__call__.__code__ in codes


@pytest.mark.gpu
def test_a_warm_call_and_its_backward_pass_replay_from_the_callers_graph():
    rng = np.random.default_rng(0)
    gather, plain, entries = matrix((2, 0, 131, 1, 1, 4, 2), "cuda")
    x = integers(rng, 3, SIZE, device="cuda", requires_grad=True)
    weights = integers(rng, entries, device="cuda", requires_grad=True)

    def results(product):
        y = product(x, weights)
        return y.detach(), *torch.autograd.grad(y, (x, weights), y.detach())

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        results(gather)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        captured = results(gather)
    x.detach().copy_(integers(rng, 3, SIZE))
    graph.replay()
    assert all(map(torch.equal, captured, results(plain)))
