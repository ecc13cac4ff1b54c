"""A warm call does nothing that a caller's CUDA graph forbids, or says why it cannot be captured.

The CPU passes for a GPU here. tests/compiler/test_gpu.py has the real graphs.
"""

import functools

import pytest
import torch

import revstep
from revstep.api import loop as loop_api
from revstep.compiler.executor import compiling
from revstep.compiler.frontend import promised
from revstep.compiler.ir.tables import Points
from revstep.core import backends, devices
from revstep.runtime import vjp
from tests.harness import waits
from tests.loop.support import leaf, plain_loop, plain_scan, value_and_gradients
from tests.loop.test_waits import Sorted

pytestmark = pytest.mark.filterwarnings("ignore:revstep. part of this step")

ON_THE_CPU = pytest.mark.omit(when=lambda fused: fused.device != "cpu", because="see test_gpu.py")

CANNOT = "this loop cannot be captured in a CUDA graph, because "


@pytest.fixture(autouse=True)
def on_a_gpu():
    with waits.as_on_a_gpu():
        yield


@pytest.fixture
def kernels(fused, monkeypatch):
    """The target's back end is the one that "auto", and so a direct call, chooses for a CPU."""
    monkeypatch.setitem(backends._FASTEST, "cpu", fused.backend)


def diffuse(u, k):
    return u + k.exp() * 0.1 * (u.roll(1) - u).tanh()


def sort(u, k):
    return diffuse(u.sort().values, k)


def sort_by_a_function(u, k):
    return diffuse(Sorted.apply(u), k)


def check(u, k):
    assert u.isfinite().all()
    return diffuse(u, k)


def draw(u, k):
    return diffuse(u + torch.randn_like(u), k)


def inject(u, k, cells):
    return diffuse(u, k).index_add(0, cells, k.expand(2)) * u[cells + 1].sum().cos()


def by_loop(step, *inputs, plain):
    return (plain_loop if plain else revstep.loop)(step, *inputs, steps=3)


def by_call(step, *inputs, plain):
    return step(*inputs)


def assert_captured(run, step, inputs, *, fast=None, calls=2):
    """After warm calls, a captured one gives the plain step's values, gradients and generator."""
    fast = fast or revstep.compile(step)
    sources = [tensor for tensor in inputs if tensor.requires_grad]

    def results(step, plain):
        return value_and_gradients(lambda _: run(step, *inputs, plain=plain), None, sources, tuple)

    for _ in range(calls):
        results(fast, plain=False)
    with waits.as_in_a_capture():
        actual = results(fast, plain=False)
    torch.testing.assert_close(actual, results(step, plain=True))


@pytest.mark.parametrize("run", [by_loop, by_call])
@pytest.mark.parametrize("step", [diffuse, sort])
@ON_THE_CPU
def test_a_warm_call_never_waits(step, run, kernels):
    inputs, fast = (leaf(7), leaf()), revstep.compile(step)
    report = revstep.explain(step, *inputs, steps=3)
    assert report.backend != "torch"
    assert ("PyTorch" in report.kernels) == (step is sort)
    assert_captured(run, step, inputs, fast=fast, calls=1)
    with waits.counted() as seen:
        for _ in range(2):
            run(fast, *inputs, plain=False).sum().backward()
    assert not seen


@pytest.mark.parametrize("slots", [None, 2])
@ON_THE_CPU
def test_a_scan_is_captured(slots, kernels):
    def step(u, x, k):
        return diffuse(u, k) + x, u.sum()

    def run(step, *inputs, plain):
        tape = revstep.Tape(slots=slots)
        scan = plain_scan if plain else functools.partial(revstep.scan, tape=tape)
        return torch.cat(scan(step, *inputs, every=2))

    assert_captured(run, step, (leaf(7), leaf(5), leaf()))


@pytest.mark.parametrize("step", [sort_by_a_function, check, draw])
def test_what_would_be_read_stays_on_the_device(step):
    assert_captured(by_loop, step, (leaf(7), leaf()))


def test_a_mask_that_is_not_compared_is_read_afresh():
    def step(u, k, wall):
        u = diffuse(u, k)
        u[wall] = 0
        return u

    fast, u, k = revstep.compile(step), leaf(7), leaf()
    assert_captured(by_loop, step, (u, k, torch.arange(7) % 3 == 0), fast=fast)
    wall = torch.arange(7) % 2 == 0
    with waits.counted() as seen:
        actual = by_loop(fast, u, k, wall, plain=False)
    assert not seen
    torch.testing.assert_close(actual, by_loop(step, u, k, wall, plain=True))


def test_a_failed_check_is_an_assertion_on_the_device():
    fast, u = revstep.compile(check), leaf(7)
    fast(u, leaf())
    with waits.as_in_a_capture(), pytest.raises(RuntimeError, match="checks has failed"):
        fast(u / 0, leaf())


@pytest.mark.parametrize("promise", [True, False])
def test_a_capture_follows_new_indices(promise, monkeypatch):
    u, k, cells = leaf(7), leaf(), torch.tensor([1, 4])
    fast = revstep.compile(inject) if promise else inject
    assert_captured(by_loop, inject, (u, k, cells), fast=fast)
    with monkeypatch.context() as patch:
        patch.setattr("revstep.compiler.frontend.recording.Tracer", None)  # it is not traced
        with waits.as_in_a_capture():
            actual = torch.autograd.grad(by_loop(fast, u, k, cells + 1, plain=False).sum(), (u, k))
    expected = torch.autograd.grad(by_loop(inject, u, k, cells + 1, plain=True).sum(), (u, k))
    torch.testing.assert_close(actual, expected)


def test_a_capture_finds_points_under_a_transform():
    u, k, cells, fast = leaf(7), leaf(), torch.tensor([1, 4]), revstep.compile(inject)

    def gradient(step, cells, plain):
        return torch.func.grad(lambda k: by_loop(step, u, k, cells, plain=plain).sum())(k)

    gradient(fast, cells, plain=False)
    with waits.as_in_a_capture():
        actual = gradient(fast, cells - 1, plain=False)
    torch.testing.assert_close(actual, gradient(inject, cells - 1, plain=True))


def test_nothing_that_a_capture_computes_is_kept(monkeypatch):
    """It is unwritten until the graph is replayed."""

    def listed(u, k):
        u = diffuse(u, k)
        return u * u[[1, 4]].sum()

    monkeypatch.setattr(devices, "_read_by_graphs", {})
    fast, inputs = revstep.compile(listed), (leaf(7), leaf())
    fast(*inputs)
    with waits.as_in_a_capture():
        fast(*inputs).sum().backward()
        first_traced_now = revstep.compile(diffuse)
        first_traced_now(*inputs)
    (points,) = devices._read_by_graphs.values()
    assert vars(points).keys() == vars(Points(points.index, (7,))).keys()
    assert first_traced_now not in promised._entries


def read_a_constant(u, k):
    return diffuse(u, k) if k < 100 else u


def draw_and_sort(u, k):
    return sort(draw(u, k), k)


@pytest.mark.parametrize(
    ("step", "options", "reason"),
    [
        (diffuse, {"backend": "torch"}, "its step runs in PyTorch"),
        (read_a_constant, {}, "its step's `__bool__` on constants"),
        (draw_and_sort, {}, "its backward pass would draw"),
        (draw, {"tape": revstep.Tape(slots=2)}, "its backward pass would draw"),
    ],
)
def test_what_cannot_be_captured_says_why(step, options, reason, monkeypatch):
    monkeypatch.setattr("revstep.compiler.executor.noise._MOST_BLOCK_STEPS", 2)
    run = functools.partial(
        revstep.loop, revstep.compile(step), leaf(7), leaf(), steps=9, **options
    )
    run().sum().backward()
    with pytest.raises(RuntimeError, match=CANNOT + reason), waits.as_in_a_capture():
        run().sum().backward()


def test_a_gradient_for_the_cpu_cannot_be_captured(monkeypatch):
    monkeypatch.setattr(devices, "is_asynchronous", lambda device: False)
    monkeypatch.setattr(devices, "is_capturing", lambda device: True)
    with pytest.raises(RuntimeError, match=CANNOT + "a tensor on the CPU needs a gradient"):
        revstep.loop(diffuse, leaf(7), leaf(), steps=3)


@pytest.mark.parametrize(("step", "backend"), [(diffuse, "torch"), (draw_and_sort, "c")])
def test_with_no_gradient_those_are_captured(step, backend):
    run = functools.partial(revstep.loop, step, leaf(7), leaf(), steps=3, backend=backend)
    with torch.no_grad():
        torch.manual_seed(1)
        expected = run()
        torch.manual_seed(1)
        with waits.as_in_a_capture():
            actual = run()
    torch.testing.assert_close(actual, expected)


def test_a_captured_pullback_compares_no_values():
    u = leaf(7)
    _, pullback = vjp.vjp(lambda leaves: (leaves[0].sin(),), (u,), (True,))
    assert pullback.serves((u.clone(),), (True,))
    with waits.as_in_a_capture():
        assert pullback.serves((u,), (True,))
        assert not pullback.serves((u.clone(),), (True,))


@ON_THE_CPU
def test_a_promised_call_goes_straight_to_its_loop(kernels, monkeypatch):
    compiles = []

    def try_compile(*args, **kwargs):
        compiles.append(1)
        return compiling.try_compile(*args, **kwargs)

    monkeypatch.setattr(loop_api, "try_compile", try_compile)
    fast = revstep.compile(diffuse)
    for _ in range(3):
        inputs = leaf(7), leaf()
        actual, expected = (
            value_and_gradients(lambda f, inputs=inputs: f(*inputs), f, inputs, tuple)
            for f in (fast, diffuse)
        )
        torch.testing.assert_close(actual, expected)
    assert len(compiles) == 2


@pytest.mark.interpreter
def test_the_straight_way_stands_aside_for_what_a_gpu_must_check(monkeypatch):
    fast = revstep.compile(lambda u: u[(u.sin() + 1).long()] * 0.5)
    run = functools.partial(revstep.loop, fast, steps=1, backend="triton")
    inputs = (leaf(7),)
    for _ in range(2):
        run(*inputs)
    monkeypatch.setattr(loop_api, "run_call", lambda *args: "the usual way")
    assert isinstance(run(*inputs), torch.Tensor)
    with waits.as_on_a_gpu(capturing=True):
        assert run(*inputs) == "the usual way"
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert run(*inputs) == "the usual way"


@revstep.custom_op("revstep_tests::captured")
def operator(u, k):
    return revstep.loop(FAST, u, k, steps=3)


FAST = revstep.compile(diffuse)

# Under torch.compile, with the plain steps that each stands for.
AROUND = {
    "loop": (lambda u, k: revstep.loop(FAST, u, k, steps=3), 3),
    "direct call": (FAST, 1),
    "custom_op": (operator, 3),
}


def assert_compiled_matches(name, device, **options):
    inner, steps = AROUND[name]
    plain = functools.partial(plain_loop, diffuse, steps=steps)

    def loss(solve, u, k, weights):
        return (solve(u.sin(), k.cos()) * weights).sum()

    torch.compiler.reset()
    compiled = torch.compile(functools.partial(loss, inner), **options)
    for _ in range(4):
        u, k, weights = leaf(7, device=device), leaf(device=device), leaf(7, device=device).detach()
        expected = torch.autograd.grad(loss(plain, u, k, weights), (u, k))
        torch.testing.assert_close(torch.autograd.grad(compiled(u, k, weights), (u, k)), expected)


@pytest.mark.long
@pytest.mark.parametrize("name", AROUND)
@ON_THE_CPU
def test_under_torch_compile(name, kernels):
    assert_compiled_matches(name, "cpu", backend="aot_eager")
