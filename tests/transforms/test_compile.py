"""torch.compile, torch.library, and modules that are copied, saved or spread over processes."""

import copy
import gc
import pickle
import threading

import pytest
import torch

import revstep
from revstep import _operators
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
    starts, start = [], _operators.functions.start
    monkeypatch.setattr(_operators.functions, "start", lambda *a: starts.append(0) or start(*a))
    assert len(_operators._runs) == 3
    y.backward()
    assert (starts, _operators._runs) == ([], {})
    y = compiled(u)
    del y
    gc.collect()
    assert not _operators._runs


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
