"""What only a GPU shows: graphs, streams, waiting for the host, and its own arithmetic."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import revstep
from revstep.kernels import transfer
from tests.compiler.support import assert_fused_matches
from tests.conftest import Target
from tests.loop import test_capture
from tests.loop.support import leaf, plain_scan, scan

pytestmark = pytest.mark.gpu

GPU = Target("triton", "cuda")
on_gpu = functools.partial(leaf, device="cuda")
fused_scan = functools.partial(revstep.scan, backend="triton")


def step(u, x, k, dt, cell):
    u = u + dt * k * (u.roll(1, 0) + u.roll(-1, 1) - 2 * u).tanh()
    return u.index_put((cell, cell), x, accumulate=True), u[cell, 2]


def problem(steps):
    return on_gpu(13, 37), on_gpu(steps, 1), on_gpu(), torch.tensor([3], device="cuda")


def value_and_gradients(solve, u, xs, k, cell, dt=0.1, **options):
    last, ys = solve(step, u, xs, k, dt, cell, **options)
    return last.detach(), *torch.autograd.grad(last.sin().sum() + ys.sin().sum(), (u, xs, k))


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: calls.append(1) or replay(g))
    return calls


@pytest.mark.parametrize(("every", "slots"), [(1, None), (7, None), (3, 4)])
def test_replayed_blocks_follow_new_tensors_and_numbers(every, slots, replays):
    for dt in (0.1, 0.05, 0.02, 0.07):
        inputs, tape = problem(307), revstep.Tape(slots=slots)
        actual = value_and_gradients(fused_scan, *inputs, dt, every=every, tape=tape)
        expected = value_and_gradients(plain_scan, *inputs, dt, every=every)
        torch.testing.assert_close(actual, expected)
    assert replays


def test_threads_may_share_a_stream_or_have_their_own(replays):
    cases = [problem(307) for _ in range(4)]
    expected = [value_and_gradients(fused_scan, *case) for case in cases]
    torch.cuda.synchronize()

    def work(number):
        stream = torch.cuda.Stream() if number % 2 else torch.cuda.current_stream()
        with torch.cuda.stream(stream):
            inputs = [t.detach().requires_grad_(t.requires_grad) for t in cases[number]]
            results = [value_and_gradients(fused_scan, *inputs) for _ in range(6)]
            stream.synchronize()
        return results

    with ThreadPoolExecutor(4) as pool:
        for results, wanted in zip(pool.map(work, range(4)), expected, strict=True):
            torch.testing.assert_close(results, [wanted] * 6, rtol=0, atol=0)
    assert replays


@pytest.mark.parametrize("slots", [None, 3])
def test_a_loop_is_captured_in_a_users_graph(slots):
    run = functools.partial(value_and_gradients, fused_scan, tape=revstep.Tape(slots=slots))
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(side):
        inputs = problem(41)
        run(*inputs)
    with torch.cuda.graph(graph, stream=side):
        results = run(*inputs)
    for dt in (0.3, 0.2):
        run(*problem(41), dt)  # it must not reuse the pinned memory that the graph reads
        for tensor in inputs[:3]:
            tensor.detach().normal_()
        graph.replay()
        torch.testing.assert_close(results, value_and_gradients(plain_scan, *inputs))


def captured(run, *inputs):
    """A graph of `run` after warm calls, and the tensors that its replays write."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            run(*inputs)
    with torch.cuda.graph(graph, stream=side):
        results = run(*inputs)
    return graph, results


def with_gradients(solve, u, k, *rest):
    u, k = (tensor.detach().requires_grad_() for tensor in (u, k))  # on the current stream
    last = solve(u, k, *rest)
    return last.detach(), *torch.autograd.grad(last.sin().sum(), (u, k))


@pytest.mark.filterwarnings("ignore:revstep. part of this step")
@pytest.mark.parametrize("run", [test_capture.by_loop, test_capture.by_call])
@pytest.mark.parametrize("name", ["diffuse", "sort", "sort_by_a_function", "check", "inject"])
def test_a_promised_step_is_captured_in_a_users_graph(name, run):
    plain = getattr(test_capture, name)
    ours = functools.partial(run, revstep.compile(plain), plain=False)
    inputs = [on_gpu(37), on_gpu()]
    if name == "inject":
        inputs.append(torch.tensor([1, 4], device="cuda"))
    graph, results = captured(functools.partial(with_gradients, ours), *inputs)
    for _ in range(3):
        for tensor in inputs:
            tensor.detach().add_(1)
        graph.replay()
        expected = with_gradients(functools.partial(run, plain, plain=True), *inputs)
        torch.testing.assert_close(results, expected)


def test_each_replay_draws_new_numbers_for_both_passes():
    fast = revstep.compile(lambda u, k: u * (k + torch.randn_like(u)))
    u, k = torch.ones(37, dtype=torch.float64, device="cuda"), on_gpu()
    solve = functools.partial(revstep.loop, fast, steps=3)
    graph, (last, u_grad, _) = captured(functools.partial(with_gradients, solve), u, k)
    graph.replay()
    earlier = last.clone()
    graph.replay()
    assert not torch.equal(last, earlier)
    torch.testing.assert_close(u_grad, last.cos() * last)  # as `last` is linear in u, which is 1


def test_a_step_in_pytorch_says_that_it_cannot_be_captured():
    solve = functools.partial(revstep.loop, test_capture.diffuse, steps=3, backend="torch")
    with pytest.raises(RuntimeError, match="its step runs in PyTorch"):
        captured(functools.partial(with_gradients, solve), on_gpu(37), on_gpu())


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.filterwarnings("ignore:Synchronization debug")
def test_a_warm_call_never_waits_for_the_device():
    *inputs, cell = problem(9)
    inputs.append(cell.cpu())  # one on the device is compared with the last call's
    c = on_gpu(13, 37)
    gather = revstep.CSR([0, 2, 3], [0, 2, 1], 37).cuda()

    def work():
        for tape in (None, revstep.Tape(slots=2)):
            value_and_gradients(fused_scan, *inputs, every=2, tape=tape)
            gather(revstep.advection_diffusion(c, 0.3, 0.1, 0.1, 9, tape=tape)).sum().backward()
        revstep.loop(torch.mul, c, torch.tensor(0.5), steps=3, backend="triton").sum().backward()

    work()
    with never_waiting():
        work()


@pytest.mark.filterwarnings("ignore:Synchronization debug", "ignore:revstep. part of this step")
@pytest.mark.parametrize("run", [test_capture.by_loop, test_capture.by_call])
@pytest.mark.parametrize("plain", [test_capture.diffuse, test_capture.sort, test_capture.draw])
def test_a_warm_promised_call_never_waits_for_the_device(plain, run):
    solve = functools.partial(run, revstep.compile(plain), plain=False)
    inputs = on_gpu(37), on_gpu()
    for _ in range(4):
        with_gradients(solve, *inputs)
    with never_waiting():
        with_gradients(solve, *inputs)


def test_a_promised_call_follows_its_tensors_between_devices():
    fast = revstep.compile(test_capture.diffuse)
    for device in ("cuda", "cpu", "cuda"):
        for _ in range(3):
            inputs = leaf(37, device=device), leaf(device=device)
            expected = with_gradients(test_capture.diffuse, *inputs)
            torch.testing.assert_close(with_gradients(fast, *inputs), expected)


def test_an_upload_has_the_values_of_its_moment():
    busy, value = torch.ones(4096, 4096, device="cuda"), torch.ones(3).pin_memory()
    for _ in range(8):
        busy @ busy
    sent = transfer.upload(value, busy.device)
    value.zero_()
    assert sent.tolist() == [1, 1, 1]


def test_float32_roots_are_exact_and_keep_denormals():
    tiny = torch.tensor([1e-40, 3e-39], device="cuda")
    u = torch.cat([tiny, torch.rand(4099, device="cuda")])
    assert torch.equal(revstep.loop(torch.sqrt, u, steps=1, backend="triton"), u.sqrt())
    for function in (torch.log, torch.sin, torch.tanh, torch.expm1):
        actual = revstep.loop(function, tiny, steps=1, backend="triton")
        torch.testing.assert_close(actual, function(tiny), rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(512, 384), (389, 1021), (67, 40, 64), (131_101,)], ids=str)
def test_large_grids(shape, dtype):
    u, field, k = (on_gpu(*s, dtype=dtype) for s in (shape, shape, ()))

    def large(u, _):
        around = sum(u.roll(1, axis) - 0.5 * u.roll(-2, axis) for axis in range(u.ndim))
        new = 0.5 * u + 0.1 * k * field * around
        new[..., 1:-1] += 0.1 * u[..., 2:] * k
        return new, u.mean()

    assert_fused_matches(lambda solve: solve(large, u, None, steps=5), (u, field, k), GPU, scan)


@pytest.mark.parametrize("axis", [0, 1], ids=["tiles", "shares"])
def test_a_field_of_more_than_2_to_the_31_cells(axis):
    """Rows that never meet are shared out among programs, which have offsets of their own."""
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB on the card")

    def shift(u):
        return u.roll(1, axis) + 0.5 * u

    u = torch.rand(2**23 + 11, 257, device="cuda")
    last = revstep.loop(shift, u, steps=2, backend="triton")
    for rows in (slice(0, 9), slice(2**22, 2**22 + 9), slice(-9, None)):
        torch.testing.assert_close(last[rows][2:], shift(shift(u[rows]))[2:])
    del u, last
    torch.cuda.empty_cache()


def test_operators_under_reduce_overhead():
    gather = revstep.CSR([0, 2, 3], [0, 2, 1], 37).cuda()

    def loss(c):
        return gather(revstep.advection_diffusion(c.sin(), 0.3, 0.1, 0.1, 9)).square().sum()

    compiled = torch.compile(loss, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        c = on_gpu(13, 37)
        torch.testing.assert_close(*(torch.autograd.grad(f(c), c) for f in (compiled, loss)))


@pytest.mark.parametrize("name", test_capture.AROUND)
def test_a_promised_step_under_reduce_overhead(name):
    test_capture.assert_compiled_matches(name, "cuda", mode="reduce-overhead")
