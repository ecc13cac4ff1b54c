"""Matrix products and their kin: which fuse, in how many kernels, and with what results."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import revstep
from revstep.compiler.debug import find_fault
from revstep.compiler.frontend import partition, tracing
from tests.compiler.single_calls import assert_call_fuses
from tests.compiler.support import assert_fused_matches
from tests.loop.support import leaf, loop, plain_loop


def einsum(equation):
    return lambda *operands: torch.einsum(equation, *operands)


# Each has its operands' shapes. The long axes make some of them products in planes.
FORMS = {
    "dot": (torch.dot, (13,), (13,)),
    "matrix and vector": (torch.mv, (11, 13), (13,)),
    "vector and batch": (torch.matmul, (3,), (2, 3, 17)),
    "on the left": (torch.mm, (2, 3), (3, 17)),
    "on the right": (lambda a, b: a @ b.mT, (17, 3), (2, 3)),
    "broadcast batches": (torch.matmul, (5, 1, 2, 3), (7, 3, 2)),
    "one term": (torch.bmm, (2, 3, 1), (2, 1, 5)),
    "linear": (F.linear, (5, 7, 2), (3, 2), (3,)),
    "linear to one value": (F.linear, (17, 2), (2,)),
    "addmm": (lambda c, a, b: c.addmm(a, b, beta=0.5, alpha=2), (5,), (2, 3), (3, 5)),
    "outer": (torch.outer, (3,), (5,)),
    "tensordot": (lambda a, b: torch.tensordot(a, b, 1), (3, 2), (2, 5, 7)),
    "listed axes": (lambda a, b: torch.tensordot(a, b, ([0, -1], [2, 0])), (2, 2, 3), (3, 29, 2)),
    "ellipsis": (einsum("qd,q...->d..."), (3, 2), (3, 5, 7)),
    "implicit output": (einsum("...ba,Ab"), (5, 2, 3), (7, 2)),
    "summed ellipsis": (einsum("...i,...i->i"), (2, 1, 3), (5, 3)),
    "broadcast sum": (einsum("ij,jk->ik"), (2, 1), (11, 47)),
    "diagonal": (einsum("iji,j->ji"), (3, 5, 3), (5,)),
    "trace": (einsum("ii"), (5, 5)),
    "diagonal in planes": (einsum("ii,ix->x"), (10, 10), (10, 41)),
    "three factors": (einsum("i,ij,j"), (3,), (3, 5), (5,)),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_product(name):
    function, *shapes = FORMS[name]
    assert_call_fuses(function, *(leaf(*shape) for shape in shapes))


def per_cell(*layers, device="cpu"):
    """A step that applies a network to the channels of each cell, and the network's parameters."""
    net = nn.Sequential(*layers).to(device, torch.float64)
    return lambda u: u + 0.1 * net(u.roll(1, 1).T).T, list(net.parameters())


def test_a_network_at_each_cell_is_one_kernel(fused):
    step, params = per_cell(nn.Linear(2, 3), nn.GELU(), nn.Linear(3, 2), device=fused.device)
    u = leaf(2, 19, device=fused.device)
    assert revstep.explain(step, u, steps=2, backend=fused.backend).kernels.startswith("1 forward")
    assert_fused_matches(lambda solve: solve(step, u, steps=2), (u, *params), fused)


def test_a_wide_hidden_layer_is_never_stored():
    step, _ = per_cell(nn.Linear(2, 11), nn.Tanh(), nn.Linear(11, 2))
    u = leaf(2, 47)
    assert find_fault(step, u, run_kernels=False) is None
    graph = partition.partition(tracing.trace(step, u).trace, strong_zero=False).whole
    outputs = [node for node in graph.nodes() if node.op == "tanh"]
    assert [node.shape for node in outputs] == [(47,)] * 11


@pytest.mark.long
def test_a_network_under_vmap_and_jvp():
    step, _ = per_cell(nn.Linear(2, 3), nn.Softplus(), nn.Linear(3, 2))
    u = leaf(3, 2, 19).detach()

    def tangents(solve, **options):
        run = torch.vmap(lambda u: solve(step, u, steps=3, **options))
        return torch.func.jvp(run, (u,), (u.cos(),))

    torch.testing.assert_close(tangents(loop, backend="c"), tangents(plain_loop))


def refusals(step, *arguments):
    trace = tracing.trace(step, *arguments).trace
    unfused = partition.partition(trace, strong_zero=False).unfused
    return [(trace.instructions[number].name, str(why)) for number, why in unfused.items()]


def test_a_large_product_stays_in_pytorch_and_so_do_the_steps_others():
    u, small, large = leaf(211, 3), leaf(3, 3), leaf(211, 211)
    assert not refusals(lambda u: u @ small, u)
    (_, first), (_, second) = refusals(lambda u: large @ (u @ small), u)
    assert "only in a step that fuses whole" in first
    assert "multiplications" in second


def test_products_that_are_too_long_to_write_stay_in_pytorch(monkeypatch):
    monkeypatch.setattr(partition, "_MOST_PRODUCT_NODES", 60)
    u, matrix = leaf(211, 3), leaf(3, 3)
    assert not refusals(lambda u: u @ matrix, u)
    found = refusals(lambda u: u @ matrix @ matrix @ matrix, u)
    assert [name for name, _ in found] == ["matmul"] * 3
