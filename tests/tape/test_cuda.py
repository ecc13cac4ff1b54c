"""Tapes of a GPU's states: against models of PyTorch's allocator and streams, then on a device."""

import dataclasses
import gc

import pytest
import torch

import revstep
from revstep import Tape
from revstep.core.specs import Spec
from revstep.tape import cuda_memory, plan, staging

MIB, GIB = 2**20, 2**30
CUDA = torch.device("cuda", 0)


@dataclasses.dataclass
class Allocator:
    """An 80 GiB device, in GiB. `gaps` and a graph's idle `pool` can be neither used nor freed."""

    others: int = 0
    active: int = 0
    cached: int = 0
    gaps: int = 0
    pool: int = 0
    fraction: float = 1.0
    capturing: bool = False
    driver_calls: int = 0

    @property
    def reserved(self):
        return self.active + self.cached + self.gaps + self.pool

    def mem_get_info(self, device):
        assert not self.capturing
        self.driver_calls += 1
        return (80 - self.others - self.reserved) * GIB, 80 * GIB

    def counts(self, device):
        sizes = {"reserved": self.reserved, "active": self.active, "inactive_split": self.gaps}
        return {f"{name}_bytes": {"all": {"current": n * GIB}} for name, n in sizes.items()}

    def can_allocate(self, device, sizes):
        most = min(80 - self.others, 80 * self.fraction)
        if sum(sizes) <= (most - self.reserved + self.cached) * GIB:
            return True
        self.cached = 0
        return False


@pytest.fixture
def allocator(monkeypatch):
    model = Allocator()
    monkeypatch.setattr(torch.cuda, "mem_get_info", model.mem_get_info)
    monkeypatch.setattr(torch.cuda.memory, "memory_stats_as_nested_dict", model.counts)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: model.fraction)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: model.capturing)
    monkeypatch.setattr(cuda_memory, "can_allocate", model.can_allocate)
    monkeypatch.setattr(cuda_memory, "_last_answer", {})
    return model


def default_capacity(steps):
    """How many states of 1 GiB the default tape keeps."""
    return plan.make(Tape(), (Spec((GIB,), torch.uint8, CUDA),), steps).capacity


@pytest.mark.parametrize(
    ("state", "capacity"),
    [
        ({}, 40),
        ({"others": 20, "active": 10, "cached": 30}, 25),
        ({"active": 2, "gaps": 70}, 4),
        ({"active": 2, "cached": 4, "pool": 70}, 4),
        ({"active": 4, "cached": 6, "fraction": 0.25}, 8),
        ({"active": 80}, 2),
    ],
    ids=str,
)
def test_the_default_tape_takes_half_of_what_it_can_get(allocator, state, capacity):
    vars(allocator).update(state)
    assert default_capacity(1000) == capacity


def test_a_repeated_call_and_a_captured_one_do_not_ask_the_driver(allocator):
    allocator.others = 20
    assert default_capacity(30) == 30
    allocator.cached = 30
    assert default_capacity(30) == 30
    allocator.capturing = True  # the cache is now out of reach
    assert default_capacity(30) == 15
    assert allocator.driver_calls == 1


def test_an_allocator_that_keeps_no_counts(allocator, monkeypatch):
    def unsupported(device):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")

    monkeypatch.setattr(torch.cuda.memory, "memory_stats_as_nested_dict", unsupported)
    allocator.active = 60
    assert default_capacity(1000) == 10


def test_an_offloaded_tape_is_ordinary_host_memory_and_refuses_capture(allocator):
    offloaded = plan.make(Tape(offload="cpu"), (Spec((3, 5), torch.float32, CUDA),), 7)
    (stack,), _ = offloaded.allocate()
    assert (stack.shape, stack.device.type, stack.is_pinned()) == ((7, 3, 5), "cpu", False)
    allocator.capturing = True
    with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
        offloaded.allocate()


@pytest.mark.parametrize("late", [False, True], ids=["at once", "when waited for"])
@pytest.mark.parametrize("count", [0, 1, 64, 65, 128, 1009])
def test_staged_copies_whenever_the_device_makes_them(monkeypatch, count, late):
    def start_copy(target, source, device):
        if late:
            return lambda: target.copy_(source)
        target.copy_(source)
        return lambda: None

    pinned = []
    monkeypatch.setattr(staging, "_start_copy", start_copy)
    monkeypatch.setattr(staging, "_pinned", lambda n: pinned.append(n) or torch.empty(n).byte())
    original = torch.randn(count, 1, dtype=torch.float64)
    host, back, buffer = (
        torch.zeros_like(original),
        torch.zeros_like(original),
        staging.Staging(2000),
    )
    buffer.download(host, original)
    buffer.upload(back, host)
    assert torch.equal(host, original)
    assert torch.equal(back, original)
    staging.Staging(100 * GIB)
    assert pinned == [1024, 32 * MIB]


def gradient(c, steps, tape=None):
    last = revstep.advection_diffusion(c, 0.5, 0.1, 0.1, steps, tape=tape)
    return torch.autograd.grad(last, c, last)[0]


@pytest.fixture
def field():
    """2 MiB on a GPU whose cache is empty, and whose allocator is put back afterwards."""
    gc.collect()
    torch.cuda.empty_cache()
    yield torch.rand(512, 512, dtype=torch.float64, device="cuda", requires_grad=True)
    torch.cuda.set_per_process_memory_fraction(1.0)
    torch.cuda.empty_cache()


def allow(nbytes):
    """Let the allocator reserve this much more."""
    capacity = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + nbytes) / capacity)


@pytest.mark.gpu
def test_offloading_pins_only_its_buffer_and_gives_that_back(field):
    def pinned_bytes():
        return torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)

    revstep.release_memory()
    before = pinned_bytes()
    large = torch.rand(2311, 2309, dtype=torch.float64, device="cuda", requires_grad=True)
    for c, steps in ((field, 150), (field, 290), (large, 5)):
        assert torch.equal(gradient(c, steps, Tape(offload="cpu")), gradient(c, steps))
        assert pinned_bytes() - before <= 2 * staging.MOST_BYTES
    revstep.release_memory()
    assert pinned_bytes() <= before


@pytest.mark.gpu
@pytest.mark.parametrize("waste", ["none", "gaps", "a graph's pool"])
def test_the_default_tape_checkpoints_on_a_crowded_device(field, waste):
    expected = gradient(field, 400)
    torch.cuda.empty_cache()
    kept = []
    if waste == "gaps":
        torch.empty(GIB, dtype=torch.uint8, device="cuda")
        kept = [torch.empty(32 * MIB, dtype=torch.uint8, device="cuda") for _ in range(32)][::8]
    elif waste == "a graph's pool":
        kept.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(kept[0]):
            torch.zeros(GIB, dtype=torch.uint8, device="cuda")
    allow(200 * MIB)
    assert torch.equal(gradient(field, 400), expected)


@pytest.mark.gpu
def test_planning_a_tape_does_not_break_a_capture(field):
    specs, graph = (Spec.of(field),), torch.cuda.CUDAGraph()
    plan.make(Tape(), specs, 50)
    with torch.no_grad(), torch.cuda.graph(graph):
        (stack,), _ = plan.make(Tape(), specs, 50).allocate()
        stack.copy_(field)
    graph.replay()
    assert torch.equal(stack, field.expand(50, -1, -1))
