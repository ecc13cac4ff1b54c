"""What is wrong on any rank raises on all of them, and none is left waiting."""

import os
import time
import types

import pytest
import torch
from torch import distributed
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

import revstep
from revstep.distributed.halos import Halo
from tests.distributed.ranks import Ranks


def sharded(mesh, *shape, axis=0):
    return distribute_tensor(torch.rand(shape), mesh, [Shard(axis)]).requires_grad_()


def smooth(u, k=0.1):
    return u + k * (u.roll(1, 0) - u)


def spectral(u):
    return torch.fft.ifft(torch.fft.fft(u, dim=0) * 0.5, dim=0).real


def accumulated(u):
    return 0.1 * u.cumsum(0)


def mirrored(u):
    return u + u.T


class Clip(torch.autograd.Function):
    forward = staticmethod(lambda ctx, u: u * 1)
    backward = staticmethod(lambda ctx, g: g.clamp(-1, 1))


def clipped(u):
    return Clip.apply(u)


def branching(u):
    return u if u.sum() > 0 else -u


def read(u):
    return u * u.sum().item()


def masked(u):
    return u * u[u > 0.5].mean()


def looping(mesh, step):
    revstep.loop(step, sharded(mesh, 11, 11), steps=3)


def assert_all_raise(outcomes, *words):
    for has_returned, message in outcomes:
        assert not has_returned
        assert all(word in message.splitlines()[-1] for word in words), message


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (spectral, "cannot be fused"),
        (accumulated, "all of a sharded axis"),
        (mirrored, "sharded along different axes"),
        (clipped, "custom backward"),
        (branching, "cannot be fused"),
        (read, "cannot be fused"),
        (masked, "cannot be fused"),
    ],
)
def test_a_step_that_cannot_be_split_names_its_line(ranks, step, words):
    line = f"{__file__}:{step.__code__.co_firstlineno + 1}"
    assert_all_raise(ranks.outcomes("3", looping, step), "cannot be split", line, words)


def mistaken(mesh, mistake):
    rank = distributed.get_rank()
    u = sharded(mesh, 11, 7)
    loop = lambda step=smooth, state=u, args=(), steps=3, **options: revstep.loop(  # noqa: E731
        step, state, *args, steps=steps, **options
    )
    match mistake:
        case "count":
            loop(steps=3 + rank)
        case "no steps":
            loop(steps=rank)
        case "step":
            loop(torch.sin if rank else torch.cos)
        case "number":
            loop(args=(0.1 + rank,))
        case "points":
            loop(lambda u: u + u[[rank, 5], [1, 1]].sum())
        case "tensor":
            loop(args=(torch.arange(7.0).roll(rank),))
        case "gradient":
            loop(state=u if rank else u.detach())
        case "one raises":
            loop(lambda u: u / (1 // rank))
        case "one budget":
            loop(tape=revstep.Tape(memory=1 if rank else 2**20))
        case "loss":
            _, total = loop(lambda s: (s[0], s[1] + s[0].sum()), (u, torch.zeros(())))
            (total * (1 + rank)).backward()
        case "plain leaf":
            loop(lambda s: (s[0], s[0] + s[1]), (u, torch.zeros(11, 7)))
        case "partial":
            loop(state=DTensor.from_local(torch.ones(3), mesh, [Partial()]))
        case "xs":
            revstep.scan(lambda u, x: (u + x, None), u, sharded(mesh, 4, 7))
        case "random":
            loop(lambda u: u + torch.randn_like(u))
        case "side effect":
            calls = []
            loop(lambda u: calls.append(u) or u)
        case "torch":
            loop(backend="torch")
        case "monitor":
            loop(monitor=revstep.Monitor(finite=True))
        case "second derivative":
            torch.autograd.grad(loop().sum(), u, create_graph=True)
        case "vmap":
            torch.vmap(lambda k: loop(args=(k,)).to_local())(torch.ones(2))
        case "reverse":
            revstep.scan(lambda u, k: (smooth(u, k), None), u, torch.rand(3), reverse=bool(rank))
        case "order":
            revstep.scan(lambda u, _: (smooth(u), u), u, None, steps=2, at=[1 + rank, 2 - rank])
        case "CSR":
            gather = revstep.CSR(range(8), torch.arange(7).roll(rank), 7)
            loop(lambda u: gather(u, torch.ones(7)))
        case "repeat":
            revstep.repeat(smooth, u, steps=2)
        case "repeat on an attribute":
            model = types.SimpleNamespace(u=u)
            revstep.repeat(lambda: setattr(model, "u", model.u.sin()), steps=2)
        case "grad":
            torch.func.grad(lambda u: loop(state=u).sum())(u)
        case "batched gradients":
            _, total = loop(lambda s: (s[0], s[1] + s[0].sum()), (u, torch.zeros(())))
            torch.autograd.grad(total, u, torch.ones(2), is_grads_batched=True)
        case "inner while_loop":
            loop(lambda u: revstep.while_loop(lambda u: u.sum() > 99, smooth, u, max_steps=3))
        case "max_steps":
            revstep.while_loop(lambda u: u.sum() > 0, smooth, u, max_steps=2)


MISTAKES = {
    "count": "disagree about the count of steps (3 and 4)",
    "no steps": "disagree about the count of steps",
    "step": "disagree about the step",
    "number": "disagree about the step's numbers",
    "points": "disagree about the points",
    "tensor": "args[0]",
    "gradient": "disagree about which tensors need a gradient",
    "one raises": "ZeroDivisionError",
    "one budget": "is too small",
    "loss": "the gradient of state[1] is not sharded, but differs",
    "plain leaf": "shard that leaf",
    "partial": "state has the placement",
    "xs": "xs is sharded along its steps",
    "random": "it draws random numbers",
    "side effect": "`calls` changes",
    "torch": "backend='torch'",
    "monitor": "takes no monitor",
    "second derivative": "only first derivatives",
    "vmap": "no torch.func",
    "reverse": "disagree about reverse (False and True)",
    "order": "disagree about the order of the kept ys",
    "CSR": "disagree about the rows of a CSR",
    "repeat": "repeat cannot run a step that uses a DTensor",
    "repeat on an attribute": "uses a DTensor",
    "grad": "no torch.func",
    "batched gradients": "is_grads_batched",
    "inner while_loop": "cannot be split",
    "max_steps": "max_steps",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_raises_on_every_rank(ranks, mistake):
    assert_all_raise(ranks.outcomes("2", mistaken, mistake), MISTAKES[mistake])


def failing(mesh, how):
    """Rank 1 fails at its third exchange."""
    fill, calls = Halo.start_fill, []

    def faulty(*args):
        calls.append(None)
        if len(calls) == 3 and distributed.get_rank() == 1:
            if how == "dies":
                os._exit(1)
            raise KeyboardInterrupt
        return fill(*args)

    Halo.start_fill = faulty
    revstep.loop(smooth, sharded(mesh, 11, 7), steps=9)


@pytest.mark.parametrize("how", ["dies", pytest.param("is interrupted", marks=pytest.mark.long)])
def test_no_rank_waits_for_a_failed_one_past_the_timeout(how):
    ranks = Ranks(2, timeout=20)
    try:
        ranks.run("2", looping, torch.sin)
        start = time.monotonic()
        (has_returned, message), _ = ranks.outcomes("2", failing, how)
    finally:
        ranks.close()
    assert not has_returned
    assert "RuntimeError" in message or "Dist" in message
    assert time.monotonic() - start < 60
