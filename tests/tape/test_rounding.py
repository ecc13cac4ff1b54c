"""The C codec, held to its PyTorch twin, alone and among the steps of a table."""

import pytest
import torch

import revstep
from revstep import Tape
from revstep.core.errors import BackendUnavailableError
from revstep.core.specs import Spec
from revstep.kernels.rounding import c_codec
from revstep.tape import compressed, memory, plan
from tests.loop.support import leaf
from tests.support import advection_arrays, leaves
from tests.test_build import use_compiler
from tests.test_instruction_sets import needs, x86

DTYPES = [torch.float16, torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.long)]


def awkward(dtype):
    """Three states of rows of every size, with ties, subnormals, infinities and NaNs."""
    info = torch.finfo(dtype)
    sizes = [0, info.tiny / 64, info.tiny, 1e-20, 1, 1, 1, 1, 1e20, info.max / 2, info.max]
    rows = (2 * torch.rand(3, 11, 67, dtype=dtype) - 1) * torch.tensor(sizes, dtype=dtype)[:, None]
    rows[:, 4] = 1 + torch.arange(67) * 2.0**-11
    rows[:, 5] *= 2.0 ** -torch.arange(67)
    rows[:, 6, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    rows[0, 7, 66] = torch.tensor(-1).expand(2).clone().view(dtype)[0]  # a NaN of all ones
    rows[:, 10, 0] = info.max
    return rows


def assert_same_as_twin(dtype):
    record = (
        awkward(torch.float64),
        awkward(torch.float32),
        torch.randn(3, 70, dtype=torch.complex128),
        torch.randn(3, 5, dtype=torch.float64),
        torch.randn(3, 131, 301, dtype=torch.float64),
        torch.randint(9, (3, 7)),
        torch.empty(3, 0),
    )
    specs = tuple(Spec.of(stack[0]) for stack in record)
    ours = c_codec.load(specs, dtype)
    assert ours.rides_in_tables

    def stored_and_read(codec):
        stacks = memory.allocate(compressed.encoded(specs, dtype), 3)
        store = compressed.CompressedStore(memory.MemoryStore(stacks), specs, dtype, 3, codec)
        store.commit(0, tuple(stack.clone() for stack in record))
        return stacks, store.read(0, 3, 0)

    expected = stored_and_read(compressed.Codec())
    torch.testing.assert_close(stored_and_read(ours), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_kernel_gives_its_twins_numbers(dtype):
    assert_same_as_twin(dtype)


def advect(tape):
    inputs = leaves(advection_arrays((2, 37, 67)))
    last = revstep.advection_diffusion(*inputs, 301, tape=tape, backend="c")
    return torch.autograd.grad(last, inputs, last)


def scan_with_noise(tape):
    def step(state, k):
        u, v, count = state
        u = u + k * (u.roll(1, 0) - u * u.abs()) * v + 0.01 * torch.randn_like(u) * u
        return (u, 0.9 * v + 0.1 / (1 + v * v * count), count + 1), u[3]

    torch.manual_seed(0)
    u, v, k = leaf(37, 67), leaf(37, 67, dtype=torch.float32), torch.full((301,), 0.01).double()
    inputs = (u, v, k.requires_grad_())
    state = (u, v, torch.ones(37, 67, dtype=torch.int64))
    _, ys = revstep.scan(step, state, k, every=7, tape=tape, backend="c")
    return torch.autograd.grad(ys, inputs, ys)


def assert_ring_is_exact(run, tape, monkeypatch):
    """Returns the sizes of the rings that `run` used."""
    rings, through_ring = [], c_codec.through_ring

    def counted(ring, *args, **kwargs):
        rings.append(len(ring[0].exact))
        return through_ring(ring, *args, **kwargs)

    def unavailable(*args):
        raise BackendUnavailableError("no compiler")

    monkeypatch.setattr(c_codec, "through_ring", counted)
    actual = run(tape)
    monkeypatch.setattr(c_codec, "_conversion", unavailable)
    assert all(map(torch.equal, actual, run(tape)))
    return set(rings)


@pytest.mark.parametrize("options", [{}, {"slots": 40}], ids=str)
@pytest.mark.parametrize("run", [advect, pytest.param(scan_with_noise, marks=pytest.mark.long)])
def test_a_ring_gives_the_bits_that_pytorchs_rounding_does(run, options, monkeypatch):
    monkeypatch.setattr(plan, "_RING_SHARE", 1)
    assert assert_ring_is_exact(run, Tape(dtype=torch.float16, **options), monkeypatch)


def test_a_short_tape_has_the_least_ring(monkeypatch):
    u = leaf(37, 67, dtype=torch.float32)

    def step(u):
        return u + 0.1 * (u.roll(1, 0) - u * u.abs())

    def run(tape):
        last = revstep.loop(step, u, steps=23, tape=tape, backend="c")
        return torch.autograd.grad(last, u, last)

    assert assert_ring_is_exact(run, Tape(dtype=torch.bfloat16), monkeypatch) == {2}


def test_a_tape_that_is_held_to_the_free_memory_has_the_least_ring(monkeypatch):
    monkeypatch.setattr(plan, "free_bytes", lambda device: 2**40)
    state = Spec((4099, 4111), torch.float32, torch.device("cpu"))
    assert plan.make(Tape(dtype=torch.bfloat16), (state,), 23).chunk == 2


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:revstep.*OpenMP")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "command",
    [
        pytest.param('gcc "$@" -march=x86-64', marks=[x86, needs("gcc")], id="SSE2"),
        pytest.param('clang "$@"', marks=needs("clang"), id="clang"),
    ],
)
def test_other_targets_give_them_too(command, dtype, tmp_path, monkeypatch):
    use_compiler(monkeypatch, tmp_path, f"exec {command}")
    assert_same_as_twin(dtype)
