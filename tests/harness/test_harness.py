"""The harness catches a planted fault of each kind, and passes the same kernel without it."""

import threading
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

import revstep  # noqa: E402
from revstep.kernels.triton.launch import Binary  # noqa: E402
from tests.harness import KernelFaultError  # noqa: E402
from tests.harness.compiled import TARGETS, compile_launches  # noqa: E402
from tests.harness.interpreted import watch  # noqa: E402


@triton.jit
def doubling(x_ptr, y_ptr, n, factor, FAULT: tl.constexpr):
    i = tl.program_id(0) * 8 + tl.arange(0, 8)
    inside = i < n
    x = tl.load(x_ptr + i, mask=inside, other=0)
    if FAULT == "load past the end":
        x = tl.load(x_ptr + i)
    if FAULT == "negative remainder":
        x = tl.load(x_ptr + (i - 1) % n, mask=inside, other=0)
    if FAULT == "no other":
        x = tl.load(x_ptr + i, mask=inside)
    if FAULT == "reads another program's output":
        x += tl.load(y_ptr + i - 8, mask=inside & (i >= 8), other=0)
    if FAULT == "reads another lane's output":
        x += tl.load(y_ptr + (i ^ 1), mask=i < 8, other=0)
    if FAULT == "two writers":
        i = i % 8
    if FAULT == "store past the end":
        inside = i <= n
    if FAULT == "skips a cell":
        inside = i < n - 1
    if FAULT == "float argument":
        x *= factor
    if FAULT == "float32 detour":
        x = x.to(tl.float32).to(tl.float64)
    if FAULT == "atomic":
        tl.atomic_add(y_ptr + i, x, mask=inside)
    else:
        tl.store(y_ptr + i, 2 * x, mask=inside)


def double(fault):
    # Views of larger buffers: a stray access lands on valid memory and would go unnoticed.
    x = torch.arange(32.0, dtype=torch.float64)[8:21]
    y = torch.empty(32, dtype=torch.float64)[8:21]
    doubling[(2,)](x, y, 13, 0.1 if fault == "float argument" else 1, fault, enable_fp_fusion=False)
    return x, y


@triton.jit
def hoarding(x_ptr, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i)
    for _ in range(n):
        x = x * x + tl.sum(x)
    tl.store(x_ptr + i, x)


def hoard(block):
    x = torch.ones(block, dtype=torch.float64)
    hoarding[(1,)](x, 3, block, num_warps=1)


def relaunch_with_a_specialised_counter():
    x = torch.ones(8, dtype=torch.float64)
    binary = Binary(hoarding, (x, 16, 8), warps=1)
    binary.load()
    binary.launch(1, 0, x, 17, 8)


def launch_nothing():
    pass


@pytest.mark.interpreter
def test_a_sound_kernel_runs():
    with watch() as launches:
        x, y = double(None)
    assert torch.equal(y, 2 * x)
    assert [launch.traffic() for launch in launches] == [2 * 13 * 8]


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("load past the end", "load out of bounds"),
        ("negative remainder", "load out of bounds"),
        ("store past the end", "store out of bounds"),
        ("no other", "no other="),
        ("reads another program's output", "race: .* reads what program"),
        ("reads another lane's output", "race: .* reads what its lanes write"),
        ("two writers", "race: .* written twice"),
        ("atomic", "atomic"),
    ],
)
def test_a_faulty_access_is_caught(fault, message):
    with pytest.raises(KernelFaultError, match=message), watch():
        double(fault)


@triton.jit
def exchanging(x_ptr, y_ptr, BARRIER: tl.constexpr, SHIFT: tl.constexpr):
    lane = tl.arange(0, 8)
    own = tl.program_id(0) * 8
    tl.store(x_ptr + own + lane, lane)
    if BARRIER:
        tl.debug_barrier()
    tl.store(y_ptr + own + lane, tl.load(x_ptr + (own + (lane ^ 1) + SHIFT) % 16))


@pytest.mark.interpreter
def test_a_barrier_orders_lanes_but_not_programs():
    x, y = torch.zeros(2, 16, dtype=torch.int32)
    with watch():
        exchanging[(2,)](x, y, True, 0)
    assert y[:4].tolist() == [1, 0, 3, 2]
    with pytest.raises(KernelFaultError, match="what its lanes write"), watch():
        exchanging[(2,)](x, y, False, 0)
    with pytest.raises(KernelFaultError, match=r"race: program .* touches what"), watch():
        exchanging[(2,)](x, y, True, 8)


@triton.jit
def counting(x_ptr, y_ptr, BARRIER: tl.constexpr):
    lane = tl.arange(0, 8)
    tl.atomic_add(x_ptr + lane // 2, 1)
    if BARRIER:
        tl.debug_barrier()
    tl.store(y_ptr + lane, tl.load(x_ptr + lane))


@pytest.mark.interpreter
def test_an_atomic_sum_is_read_only_after_a_barrier():
    x, y = torch.zeros(2, 8, dtype=torch.int32)
    with watch(atomics=True):
        counting[(1,)](x, y, True)
    assert y.tolist() == [2] * 4 + [0] * 4
    with pytest.raises(KernelFaultError, match="an atomic meets"), watch(atomics=True):
        counting[(1,)](x, y, False)


@pytest.mark.interpreter
def test_an_unwritten_cell_shows_as_poison():
    with watch():
        _, y = double("skips a cell")
    assert y.isnan().tolist() == [False] * 12 + [True]


@pytest.mark.interpreter
def test_a_grid_too_tall_for_a_gpu_is_caught():
    with pytest.raises(KernelFaultError, match="larger than a GPU allows"), watch():
        hoarding[(1, 65536)](torch.ones(8), 1, 8)


@pytest.mark.compiles
def test_sound_kernels_compile():
    for binaries in (compile_launches(double, None), compile_launches(hoard, 64)):
        assert [binary.target for binary in binaries] == list(TARGETS)
        assert all(0 < min(b.path_lengths()) < b.instructions for b in binaries if b.cubin)
        assert all(b.registers and b.instructions and b.loads for b in binaries)


@pytest.mark.compiles
@pytest.mark.parametrize("gpu", TARGETS)
def test_a_spill_is_caught(gpu):
    with pytest.raises(KernelFaultError, match=f"spills registers on {gpu}"):
        compile_launches(hoard, 16384 if gpu == "gfx942" else 4096, targets=[gpu])


@pytest.mark.compiles
@pytest.mark.parametrize("fault", ["float argument", "float32 detour"])
def test_float32_in_a_float64_kernel_is_caught(fault):
    with pytest.raises(KernelFaultError, match="float32 inside"):
        compile_launches(double, fault)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("scenario", "message"),
    [(relaunch_with_a_specialised_counter, "another value of n"), (launch_nothing, "no kernel")],
)
def test_faulty_launch_code_is_caught(scenario, message):
    with pytest.raises(KernelFaultError, match=message):
        compile_launches(scenario, targets=["sm_90"])


def compile_while_other_threads_cannot_parse():
    parse = triton.JITFunction.parse

    def fragile(kernel):
        if threading.current_thread() is not threading.main_thread():
            raise SystemError("AST constructor recursion depth mismatch")
        return parse(kernel)

    with mock.patch.object(triton.JITFunction, "parse", fragile):
        for step in (torch.neg, torch.square):
            revstep.loop(step, torch.ones(77), steps=1, backend="triton")


@pytest.mark.compiles
def test_a_failed_parse_never_makes_two_kernels_share_a_binary():
    binaries = compile_launches(compile_while_other_threads_cannot_parse, targets=["sm_90"])
    assert [binary.launches for binary in binaries] == [1, 1]
