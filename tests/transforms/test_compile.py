"""torch.compile, torch.library, and modules that are copied, saved or spread over processes."""

import contextlib
import copy
import enum
import gc
import pickle
import threading

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import revstep
from revstep.runtime import operators
from tests.loop.support import leaf
from tests.support import ROOT, run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

OFFSETS, INDICES = torch.tensor([0, 2, 2, 5]), torch.tensor([0, 4, ~1, 1, 3])


def step(u, x, k):
    u = u + k * (u.roll(1, 0) - u).tanh() + x
    return u, u.sum(0)


@revstep.custom_op("revstep_tests::simulate")
def simulate(u, xs, k, every, scale):
    return revstep.scan(step, u * scale, xs, k, every=every)


@revstep.custom_op("revstep_tests::unfused")
def unfused(u, k):
    return revstep.loop(lambda u: (u.cumsum(0) * k).sin(), u, steps=3, backend="torch")


class Model(torch.nn.Module):
    def __init__(self, steps=4):
        super().__init__()
        self.k, self.w = torch.nn.Parameter(0.1 * leaf().abs()), torch.nn.Parameter(leaf(5))
        self.gather, self.steps = revstep.CSR(OFFSETS, INDICES, 5, signed=True), steps
        self.tape = revstep.Tape(memory="1MiB", slots=50)

    def forward(self, u):
        u = revstep.advection_diffusion(u.sin(), self.w, self.k, 0.1, self.steps, tape=self.tape)
        u, ys = simulate(u, self.w.expand(4, 5), self.k, 2, 0.5)
        y = self.gather(unfused(u, self.k), self.w) * self.gather(ys).sum(0)
        return y + revstep.csr_gather(u, OFFSETS, INDICES, self.w.cos(), signed=True)


def gradients(model, u):
    y = model(u)
    return y, torch.autograd.grad(y, (u, *model.parameters()), y.detach().cos())


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def _scalar_inductor():
    """Inductor's own kernels are not the point. Scalar ones spare g++ two fifths of its time."""
    from torch._inductor import config

    with config.patch({"cpp.simdlen": 1, "cpp.vec_isa_ok": True}):
        yield


@pytest.mark.usefixtures("_scalar_inductor")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_whole_graph_gives_eagers_gradients(backend):
    model = Model()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for u in (leaf(3, 5), leaf(3, 5), leaf(7, 5)):
        torch.testing.assert_close(gradients(compiled, u), gradients(model, u))
    with torch.no_grad():
        torch.testing.assert_close(compiled(u), model(u))


def test_the_graph_does_not_grow_with_the_steps():
    sizes = []

    def backend(graph, inputs):
        sizes.append(len(graph.graph.nodes))
        return graph

    def with_a_break(u, steps):
        return revstep.scan(step, u.sin(), u.expand(steps, 3, 5), 0.1)[0].cos()

    for steps in (2, 200):
        torch.compiler.reset()
        torch.compile(Model(steps), fullgraph=True, backend=backend)(u := leaf(3, 5))
        torch.testing.assert_close(
            *(
                torch.autograd.grad(f(u, steps).sum(), u)
                for f in (with_a_break, torch.compile(with_a_break, backend=backend))
            )
        )
    assert sizes[: len(sizes) // 2] == sizes[len(sizes) // 2 :]


def test_the_tape_is_used_once_and_goes_with_the_graph(monkeypatch):
    compiled, u = torch.compile(Model(), fullgraph=True, backend="aot_eager"), leaf(3, 5)
    y = compiled(u).sum()
    starts, start = [], operators.vjp
    monkeypatch.setattr(operators, "vjp", lambda *a: starts.append(0) or start(*a))
    assert len(operators._pullbacks) == 3
    y.backward()
    assert (starts, operators._pullbacks) == ([], {})
    y = compiled(u)
    del y
    gc.collect()
    assert not operators._pullbacks


def test_threads_leave_the_compiler_on():
    graphs = []
    compiled = torch.compile(lambda u: u.sin(), backend=lambda graph, _: graphs.append(0) or graph)
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def run(entered, awaited):
        def step(u):
            entered.set()
            awaited.wait(10)
            return u

        revstep.loop(step, leaf(3), steps=1, backend="torch")

    threads = [
        threading.Thread(target=run, args=pair)
        for pair in ((first_in, second_in), (second_in, first_out))
    ]
    threads[0].start()
    first_in.wait(10)
    threads[1].start()
    threads[0].join()
    first_out.set()
    threads[1].join()
    compiled(leaf(3))
    assert graphs


def test_opcheck():
    ops, arrays = torch.ops.revstep, (OFFSETS, INDICES, 5, True)
    tensors = [leaf(2, 3, 5), leaf(3, 5), 0.1 * leaf(), torch.tensor(0.1)]
    settings = ([True, True, True, False], [3], [0.1], "auto False None|2|None|")
    torch.library.opcheck(ops.advection_diffusion.default, (tensors, *settings))
    torch.library.opcheck(ops.csr_gather.default, (leaf(5, 2).T, leaf(5), *arrays, False, "auto"))
    torch.library.opcheck(ops.csr_gather.default, (leaf(3), None, *arrays, True, "auto"))
    torch.library.opcheck(ops.csr_products.default, (leaf(3), leaf(5), *arrays, False, "auto"))


def test_an_operator_drops_no_gradient_silently():
    u, k = leaf(5), leaf()
    captures = revstep.custom_op("revstep_tests::captures")(lambda u: unfused(u, k))
    draws = revstep.custom_op("revstep_tests::draws")(lambda u: u * torch.rand(5))
    for function, reason in ((captures, "not among its arguments"), (draws, "random numbers")):
        with pytest.raises(RuntimeError, match=reason):
            torch.compile(lambda u, f=function: f(u), fullgraph=True, backend="aot_eager")(u)
    with pytest.raises(ValueError, match="name must look like"):
        revstep.custom_op("simulate")


def compiled(function, **options):
    return torch.compile(
        lambda *args: function(*args), **{"fullgraph": True, "backend": "aot_eager", **options}
    )


class Order(enum.IntEnum):
    FIRST = 1


def test_arguments_arrive_as_they_were_passed():
    received = []

    @revstep.custom_op("revstep_tests::arguments")
    def function(fields, *settings):
        received.append(settings)
        return revstep.loop(torch.mul, fields["u"], fields["k"][0], steps=2)

    u, k = leaf(5), leaf(5)
    settings = (
        True,
        False,
        None,
        1,
        0.5,
        "it's t, \\ (",
        torch.float32,
        (),
        [1, (2.0, None)],
        {3: ""},
    )
    y = compiled(function)({"u": u, "k": [k]}, *settings)
    assert repr(received[-1]) == repr(settings)
    torch.testing.assert_close(torch.autograd.grad(y, (u, k), u), (u * k * k, 2 * u * u * k))

    compiled(function, fullgraph=False)({"u": u, "k": [k]}, Order.FIRST)
    assert received[-1][0] is Order.FIRST
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="pass it plain values"):
        compiled(function)({"u": u, "k": [k]}, Order.FIRST)


def test_an_operator_keeps_the_callers_autocast():
    @revstep.custom_op("revstep_tests::autocast")
    def function(u):
        return revstep.loop(lambda u: (u @ u).float(), u, steps=2, backend="torch")

    def model(u):
        with torch.autocast("cpu", torch.bfloat16):
            return function(u)

    u = torch.randn(4, 4)
    assert torch.equal(compiled(model)(u), model(u))
    assert not torch.equal(function(u), model(u))


@pytest.mark.parametrize("copied", [False, True], ids=["ticket kept", "ticket copied"])
@pytest.mark.parametrize("change", ["in place", "rebound"])
def test_a_later_backward_pass_never_sees_a_changed_capture(change, copied):
    k, u = torch.tensor(0.5).double(), leaf(5)
    function = revstep.custom_op("revstep_tests::later")(
        lambda u: revstep.loop(lambda u: u * k, u, steps=2)
    )
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)
    with hooks if copied else contextlib.nullcontext():
        y = compiled(function)(u)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(y, u, u, retain_graph=True)[0], u / 4)
    k = k.fill_(3) if change == "in place" else k + 1
    if change == "rebound" and not copied:
        torch.testing.assert_close(torch.autograd.grad(y, u, u)[0], u / 4)
        return
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y, u, u)


def test_an_operator_has_no_second_derivative_and_changes_no_argument():
    u, k = leaf(5), leaf()
    y = compiled(unfused, backend="eager")(u, k)
    (first,) = torch.autograd.grad(y.sum(), u, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"outside torch\.compile"):
        torch.autograd.grad(first.sum(), k)
    changes = revstep.custom_op("revstep_tests::changes")(lambda u: u.mul_(2) + 1)
    with pytest.raises(RuntimeError, match="changes an argument in place"):
        compiled(changes)(torch.ones(5))


def test_a_tracer_is_told_that_it_gets_every_step():
    u = leaf(5)

    def traced(**options):
        return make_fx(lambda u: revstep.loop(torch.sin, u, steps=3, **options))(u)

    with pytest.warns(RuntimeWarning, match="plain PyTorch.*tracer.*custom_op"):
        assert traced().code.count("aten.sin") == 3
    with pytest.raises(RuntimeError, match=r"backend='c' cannot run.*tracer"):
        traced(backend="c")
    with pytest.raises(RuntimeError, match=r"strong_zero.*tracer"):
        traced(strong_zero=True)
    assert "aten.sin" not in make_fx(lambda u: unfused(u, u))(u).code


def test_modules_survive_copying_and_saving():
    model, u, loaded = Model(), leaf(3, 5), Model()
    expected = gradients(model, u)
    loaded.load_state_dict(model.state_dict())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded):
        torch.testing.assert_close(gradients(twin, u), expected)


def test_two_processes_give_the_gradient_of_one(tmp_path):
    script = tmp_path / "shots.py"
    script.write_text(
        """
import sys, torch, waves
torch.distributed.init_process_group("gloo")
shots, truth = torch.arange(waves.SHOTS), waves.rock()
observed = waves.Survey(truth)(shots).detach()
alone, shared = (waves.Survey(torch.full_like(truth, 2000)) for _ in range(2))
waves.misfit(alone, shots, observed).backward()
own = shots[torch.distributed.get_rank() :: 2]
waves.misfit(model := waves.DistributedDataParallel(shared), own, observed[:, own]).backward()
assert (shared.speed.grad - alone.speed.grad).norm() < 1e-5 * alone.speed.grad.norm()
waves.main(["--iterations", "2", "--device", "cpu", "--picture", sys.argv[1]])
"""
    )
    flags = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    arguments = [*flags, "--local-addr=127.0.0.1", str(script), str(tmp_path / "waves.png")]
    done = run_python(
        f"from torch.distributed.run import main; main({arguments})",
        PYTHONPATH=f"{ROOT}:{ROOT / 'examples'}",
        GLOO_SOCKET_IFNAME="lo",
    )
    assert done.stdout.count("error") == 1
    assert (tmp_path / "waves.png").exists()
