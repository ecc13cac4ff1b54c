"""The gradients of the fifteen ordinary steps. Targets: 5 times torch.compile's speed, twice JAX's.

Each system is held to the plain loop's gradients before it is timed. Where a peer has several
forms, the target is against the fastest. Products of float32 are at full precision, without TF32.
"""

import functools

import pytest
import torch

import revstep
from bench.gpu.timing import DEVICE, finished
from bench.ordinary_steps import CASES
from bench.test_ordinary import plain_scan

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore:revstep. (running in plain|part of this step)"),
]

PYTORCH_SYSTEMS = ("plain loop", "torch.compile")
CPU_COUNTER = ", count on the CPU"

JAX_FORMS = {
    "jax scan": {},
    "jax scan, checkpoint": {"checkpoint": True},
    "jax scan, unroll=4": {"unroll": 4},
}
LIBRARY_SOLVE = "jax scan, tridiagonal_solve"

# This float32 gradient is a sum that cancels: the plain loop's own is 2e-3 from that in float64.
TOLERANCES = {"lattice_boltzmann": 1e-2}


@pytest.fixture
def problem(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with CASES[name].problem(device=DEVICE) as problem:
        yield problem
    torch.cuda.empty_cache()


def group(name, problem):
    return f"{name}, {problem.steps} steps, to fuse: {CASES[name].extent}"


def measure(compare, name, problem, system, checked, run, rounds, tolerance=None):
    tolerance = tolerance or TOLERANCES.get(name)
    error = CASES[name].check(checked(), problem.gradients(plain_scan), tolerance)
    run()  # which may compile again
    compare(group(name, problem), system, finished(run), rounds, **{"gradient error": error})


def measure_revstep(compare, name, problem):
    assert problem.extent(revstep.explain) == CASES[name].extent
    run = functools.partial(problem.gradients, revstep.scan)
    measure(compare, name, problem, "revstep", run, run, rounds=9)


def measure_compiled(compare, name, problem, system, graphs=False):
    torch.compiler.reset()  # some steps share their code, and so Dynamo's limit on recompiling
    mode = "reduce-overhead" if graphs else None
    compiled = problem._replace(step=torch.compile(problem.step, dynamic=False, mode=mode))

    def run():
        torch.compiler.cudagraph_mark_step_begin()
        return compiled.gradients(plain_scan)

    def with_pytorchs_noise():
        """Inductor is timed with its own generator, which is faster and draws other numbers."""
        step = torch.compile(problem.step, dynamic=False, options={"fallback_random": True})
        gradients = problem._replace(step=step).gradients(plain_scan)
        torch.compiler.reset()
        return gradients

    checked = with_pytorchs_noise if name == "noisy_reaction" else run
    measure(compare, name, problem, system, checked, run, rounds=5)


def with_cpu_counter(problem):
    """Indexing by a count on the GPU makes PyTorch wait at each step. This form spares it that."""
    return problem._replace(start=lambda: (problem.start()[0], torch.tensor(0, device="cpu")))


@pytest.mark.parametrize(
    ("name", "system"),
    [(name, system) for name in CASES for system in ("revstep", *PYTORCH_SYSTEMS)]
    + [("counter_and_monitor", system + CPU_COUNTER) for system in PYTORCH_SYSTEMS],
)
def test_beside_pytorch(compare, name, system, problem):
    if system.endswith(CPU_COUNTER):
        problem = with_cpu_counter(problem)
    if system == "revstep":
        measure_revstep(compare, name, problem)
    elif system.startswith("torch.compile"):
        measure_compiled(compare, name, problem, system)
    else:
        run = functools.partial(problem.gradients, plain_scan)
        run()
        compare(group(name, problem), system, finished(run), 3)


@pytest.mark.parametrize("name", CASES)
def test_beside_graphs(compare, name, problem):
    measure_compiled(compare, name, problem, "torch.compile, reduce-overhead", graphs=True)


@pytest.mark.parametrize(
    ("name", "system"),
    [(name, system) for name in CASES for system in JAX_FORMS] + [("soil_columns", LIBRARY_SOLVE)],
)
def test_beside_jax(compare, name, system, problem):
    jax = pytest.importorskip("jax")
    from bench import ordinary_jax

    if jax.default_backend() == "cpu" and DEVICE != "cpu":
        pytest.skip("this JAX cannot use the GPU")
    form = {"solve": ordinary_jax.library_solve} if system == LIBRARY_SOLVE else JAX_FORMS[system]
    with jax.default_matmul_precision("highest"):
        checked, run = ordinary_jax.prepare(name, problem, **form)
        measure(compare, name, problem, system, checked, run, 9, ordinary_jax.TOLERANCES.get(name))
