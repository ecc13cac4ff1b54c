"""Loops inside a real program: modes, repeated passes, threads, memory, Ctrl-C and reports."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import revstep
from tests.harness.allocations import Allocations
from tests.loop.support import TAPES, assert_drop_in, leaf, loop, plain_loop, scan
from tests.loop.test_drop_in import diffuse
from tests.support import run_python


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    u, a = leaf(5), leaf()
    with mode():
        last, ys = scan(lambda u, _: (diffuse(u, a), u), u, None, steps=6, every=3)
    assert (last.requires_grad, ys.requires_grad) == (False, False)
    assert torch.equal(ys, torch.stack([plain_loop(diffuse, u, a, steps=n) for n in (2, 5)]))


@TAPES
def test_partial_and_repeated_backward_passes(tape):
    u, a, b = leaf(5), leaf(), leaf()
    step = lambda u, a: diffuse(u, a) * b + torch.rand(5)  # noqa: E731
    with torch.random.fork_rng(devices=[]):
        expected = torch.autograd.grad(plain_loop(step, u, a, steps=9).sum(), (u, a, b))
    total = loop(step, u, a, steps=9, tape=tape).sum()
    for tensor, gradient in zip((u, a, b), expected, strict=True):
        torch.testing.assert_close(
            torch.autograd.grad(total, tensor, retain_graph=True)[0], gradient
        )
    assert (u.grad, a.grad, b.grad) == (None, None, None)
    total.backward(inputs=[b])
    torch.testing.assert_close((a.grad, b.grad), (None, expected[2]))
    with pytest.raises(RuntimeError, match="a second time"):
        total.backward()


@TAPES
@pytest.mark.parametrize("around", ["checkpoint", "hooks", "anomaly", "compile", "twice"])
def test_inside_other_machinery(around, tape):
    u, a = leaf(3, 5), leaf(5)

    def run(solve):
        def inner(u):
            return solve(lambda u: diffuse(u, a), u.cos(), steps=7).sin()

        if around == "checkpoint":
            return checkpoint(inner, u, use_reentrant=False)
        if around == "compile":
            torch.compiler.reset()
            return torch.compile(inner, backend="eager")(u)
        if around == "twice":
            return inner(inner(u))
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)
        with hooks if around == "hooks" else torch.autograd.set_detect_anomaly(True):
            return inner(u)

    assert_drop_in(run, (u, a), tape=tape)


def test_gradcheck_and_reentrant_checkpoint():
    u, a = leaf(5), leaf()
    assert torch.autograd.gradcheck(
        lambda u, a: scan(lambda u, _: (diffuse(u, a), u), u, None, steps=3), (u, a)
    )
    checkpoint(lambda u: loop(diffuse, u, a, steps=3), u, use_reentrant=True).sum().backward()
    expected = torch.autograd.grad(plain_loop(diffuse, u, a, steps=3).sum(), (u, a))
    torch.testing.assert_close((u.grad, a.grad), expected)


@TAPES
def test_from_several_threads(tape):
    base = leaf(5)
    a = base.sin()
    shared = loop(lambda u: diffuse(u, a), torch.ones(5).double(), steps=30, tape=tape).sum()

    def work(value):
        u = torch.full((5,), value / 9).double()
        totals = [solve(lambda u: diffuse(u, a), u, steps=30).sum() for solve in (loop, plain_loop)]
        ours, theirs, again = (
            torch.autograd.grad(t, base, retain_graph=True)[0] for t in (*totals, shared)
        )
        torch.testing.assert_close(ours, theirs)
        return again

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(work, range(8))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("tape", [None, revstep.Tape(dtype=torch.float16)], ids=str)
def test_each_pass_on_a_new_thread_whose_nodes_reuse_numbers(tape):
    def on_new_thread(work):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(work).result()

    def forward():
        k = plain_loop(lambda k: k * 1.01, p, steps=20)
        return loop(lambda u: u + 0.01 * (k - u), torch.ones(8).double(), steps=50, tape=tape)

    p = leaf(8)
    on_new_thread(on_new_thread(forward).sum().backward)
    assert p.grad.tolist() == pytest.approx([1.01**20 * (1 - 0.99**50)] * 8)


def test_sparse_parameters():
    net, matrix = torch.nn.Linear(2, 2), torch.eye(4).to_sparse().requires_grad_()
    step = lambda u: net(torch.sparse.mm(matrix, u)).tanh()  # noqa: E731
    totals = [solve(step, torch.ones(4, 2), steps=5).sum() for solve in (loop, plain_loop)]
    ours, theirs = (torch.autograd.grad(total, (matrix, net.weight)) for total in totals)
    torch.testing.assert_close([g.to_dense() for g in ours], [g.to_dense() for g in theirs])


def peak(steps, tape=None):
    u, a = leaf(101, 7), leaf(7)
    with Allocations(u, a) as seen:
        loop(lambda u: diffuse(u, a), u, steps=steps, tape=tape).sum().backward()
    return seen.peak / u.nbytes


def test_only_the_tape_grows():
    assert peak(50) - peak(20) == pytest.approx(30)
    assert peak(20) < 20 + 12
    assert peak(50, revstep.Tape(slots=4)) == peak(20, revstep.Tape(slots=4)) < 5 + 12


def test_memory_goes_with_the_graph_and_needs_no_collector():
    u, a = leaf(101, 7), leaf(7)
    gc.disable()
    try:
        with Allocations(u, a) as seen:
            last, ys = scan(lambda u, _: (diffuse(u, a), u[0]), u, None, steps=20)
            torch.autograd.grad(last.sum(), a)
            assert seen.live < 2 * u.nbytes
            last, ys = scan(lambda u, _: (diffuse(u, a), u[0]), u, None, steps=20)
            output = weakref.ref(ys)
            del last, ys
            assert (seen.live, output()) == (0, None)
    finally:
        gc.enable()


def test_ctrl_c_stops_either_pass_and_leaves_all_usable(tmp_path):
    """Each of these would run for hours."""
    run_python(
        f"""
        import os, signal, threading, torch, revstep
        c = torch.rand(211, 223, dtype=torch.float64, requires_grad=True)
        def advect(steps, **tape):
            return revstep.advection_diffusion(c, 1, 0.1, 0.1, steps, tape=revstep.Tape(**tape))
        def gradient():
            return torch.autograd.grad(advect(9).square().sum(), c)[0]
        expected, pending = gradient(), advect(20_000, slots=1).sum()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for run in (
            lambda: advect(10**9, slots=9),
            lambda: advect(10**9, slots=9, offload={str(tmp_path)!r}),
            lambda: revstep.loop(torch.sin, c, steps=10**9, backend="torch"),
            pending.backward,
        ):
            timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
            timer.start()
            try:
                run()
            except KeyboardInterrupt:
                timer.join()
                assert torch.is_grad_enabled() and threading.active_count() <= 2
                assert torch.equal(gradient(), expected)
            else:
                raise AssertionError
        """
    )


def test_an_interrupted_backward_pass_can_be_repeated():
    u, armed = leaf(5), []

    def step(u):
        if armed and not armed.pop():
            raise KeyboardInterrupt
        return u.sin() * torch.rand(5)

    total = loop(step, u, steps=20, tape=revstep.Tape(slots=3)).sum()
    (expected,) = torch.autograd.grad(total, u, retain_graph=True)
    armed += [False] + [True] * 40
    with pytest.raises(KeyboardInterrupt):
        torch.autograd.grad(total, u, retain_graph=True)
    assert torch.equal(torch.autograd.grad(total, u)[0], expected)


def test_progress_bars(capsys):
    pytest.importorskip("tqdm")
    u, tape = leaf(3, 5), revstep.Tape(slots=3)
    loop(torch.sin, u, steps=10, tape=tape, progress=True).sum().backward()
    revstep.advection_diffusion(u, 1, 0.1, 0.1, 12, progress=True).sum().backward()
    shown = capsys.readouterr().err
    for count in ("10/10", "16/16", "12/12"):
        assert count in shown
    assert shown.count("forward: 100%") == shown.count("backward: 100%") == 2


def test_explain():
    state, before = {"u": leaf(4, 5)}, torch.get_rng_state()
    report = revstep.explain(
        lambda s: {"u": s["u"].cumprod(0)}, state, steps=10, tape=revstep.Tape(slots=3)
    )
    assert (report.backend, report.tape_bytes, report.recomputation) == ("torch", 4 * 160, 1.6)
    assert "4 of 10 states, each of state['u']: float64[4, 5]" in str(report)
    noisy = revstep.explain(
        lambda u, x: (u * torch.rand(5), x), state["u"], xs=torch.ones(7), backend="torch"
    )
    assert "7 of 7 states" in noisy.tape
    assert "random generators" in noisy.tape
    assert torch.equal(torch.get_rng_state(), before)
