"""Every kind of tape, under the hand-written and the eager stepper."""

import os
import resource
import signal
import subprocess
import sys
import threading

import pytest
import torch

import revstep
from revstep import Tape
from revstep.check import workload
from revstep.core.specs import Spec
from revstep.tape import plan, schedule, spill
from tests.conftest import Target
from tests.harness.allocations import Allocations
from tests.loop.support import DEVICES, leaf, loop
from tests.support import ROOT, advection_arrays, assert_matches, leaves

C = Target("c", "cpu")


def advect(target, tape, steps=23, shape=(2, 7, 11), backward_passes=1):
    inputs = leaves(advection_arrays(shape), target.device)
    if target.backend == "eager":
        last = loop(workload.plain_step, *inputs, steps=steps, tape=tape)
    else:
        last = revstep.advection_diffusion(*inputs, steps, tape=tape, backend=target.backend)
    for more in reversed(range(backward_passes)):
        gradients = torch.autograd.grad(last, inputs, last, retain_graph=bool(more))
    return last, *gradients


def assert_same_as_full(target, folder, options, steps=23):
    options = {**options, "offload": folder} if options.get("offload") == "disk" else options
    ours = advect(target, Tape(**options), steps, backward_passes=1 if steps < 9 else 2)
    assert all(map(torch.equal, ours, advect(target, None, steps)))


EXACT = pytest.mark.parametrize(
    "options",
    [
        {"slots": 1},
        {"slots": 3},
        {"slots": 22},
        {"memory": "6KiB"},
        {"offload": "cpu"},
        {"offload": "cpu", "slots": 2},
        {"offload": "disk"},
        {"offload": "disk", "slots": 2},
        {"offload": "disk", "memory": 12_000},
    ],
    ids=str,
)


@EXACT
def test_exact_tapes_give_the_same_bits(target, options, tmp_path):
    assert_same_as_full(target, tmp_path, options, 4 if target.interpreted else 23)


@EXACT
@DEVICES
def test_exact_tapes_under_the_general_stepper(device, options, tmp_path):
    assert_same_as_full(Target("eager", device), tmp_path, options)


@pytest.mark.parametrize("slots", [None, 170, 300])
def test_buffers_of_several_states(tmp_path, slots, monkeypatch):
    monkeypatch.setattr(plan, "_BUFFER_SHARE", 4)
    assert_same_as_full(C, tmp_path, {"offload": "disk", "slots": slots}, 1009)


def test_host_offload_as_a_gpu_uses_it(monkeypatch):
    monkeypatch.setattr(plan, "_HOST", torch.device("cpu", 0))
    assert (
        "offloaded" in revstep.explain(torch.sin, leaf(3), steps=9, tape=Tape(offload="cpu")).tape
    )
    assert_same_as_full(C, None, {"offload": "cpu", "slots": 5})


@pytest.mark.parametrize(("steps", "slots"), [(10, 3), (50, 4), (7, 6), (9, 1)])
def test_the_step_runs_as_often_as_the_optimum_says(steps, slots):
    calls, u = [], leaf(3)
    loop(
        lambda u: calls.append(0) or u.sin(), u, steps=steps, tape=Tape(slots=slots)
    ).sum().backward()
    assert len(calls) == 2 * steps + schedule.recomputed(steps, slots)


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_a_budget_holds_with_its_buffers(tmp_path, offload, dtype):
    options = {"offload": tmp_path if offload else None, "dtype": dtype}
    with Allocations() as working:
        advect(C, Tape(slots=1), 9, (31, 67))
    with Allocations() as seen:
        advect(C, Tape(memory="1MiB", **options), 1000, (31, 67))
    assert seen.peak <= 2**20 + working.peak


@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16}, {"offload": "."}], ids=str)
def test_too_small_a_budget_names_the_least_that_works(options):
    with pytest.raises(ValueError, match=r"^memory='1KiB' is too small.*memory=\d+") as caught:
        advect(C, Tape(memory="1KiB", **options))
    least = int(str(caught.value).rpartition("memory=")[2].split()[0])
    assert advect(C, Tape(memory=least, **options))[1].isfinite().all()
    with pytest.raises(ValueError, match="too small"):
        advect(C, Tape(memory=least - 1, **options))


def test_the_default_checkpoints_when_memory_is_short(monkeypatch):
    expected = advect(C, None, 300, (101, 103))
    revstep.release_memory()
    monkeypatch.setattr(plan, "available_bytes", lambda: 4 * 2**20)
    with Allocations() as seen:
        assert all(map(torch.equal, advect(C, None, 300, (101, 103)), expected))
    assert 2**20 < max(seen.sizes) <= 2 * 2**20


@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float32, 1e-7), (torch.float16, 1e-3), (torch.bfloat16, 1e-2)]
)
@pytest.mark.parametrize("options", [{}, {"slots": 5}, {"offload": "."}], ids=str)
@pytest.mark.parametrize("backend", ["c", "eager"])
def test_a_narrow_tape_rounds_gradients_only(backend, options, dtype, error):
    exact, ours = (advect(Target(backend, "cpu"), t) for t in (None, Tape(dtype=dtype, **options)))
    assert torch.equal(ours[0], exact[0])
    assert not torch.equal(ours[2], exact[2])
    for actual, expected in zip(ours[1:], exact[1:], strict=True):
        assert_matches(actual, expected, 3 * error)


@DEVICES
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_fields_of_any_magnitude_survive_a_narrow_tape(dtype, device):
    scales = torch.tensor(
        [0, 1e-300, 1e-40, 1, 1e40, 1e300, torch.finfo(torch.float64).max], dtype=torch.float64
    )
    u = (scales[:, None] * torch.linspace(0.5, 1, 67, dtype=torch.float64)).to(device)
    u[3, :2] = torch.tensor([torch.inf, torch.nan])
    state = (u, u * (1 + 0.5j), torch.arange(2**40, 2**40 + 7, device=device))
    a, b = torch.ones_like(u, requires_grad=True), torch.ones_like(u, requires_grad=True)

    def step(s):
        return s[0] * a * (s[2] % 2 + 1)[:, None].reciprocal(), s[1] * b, s[2]

    def gradients(tape):
        last = loop(step, state, steps=1, tape=tape)
        return torch.autograd.grad(last[0].sum() + last[1].imag.sum(), (a, b))

    torch.testing.assert_close(
        gradients(Tape(dtype=dtype)), gradients(None), rtol=0.01, atol=0, equal_nan=True
    )


def spill_files(folder, process="self"):
    links = (
        os.path.join(f"/proc/{process}/fd", name) for name in os.listdir(f"/proc/{process}/fd")
    )
    return [link for link in links if os.path.realpath(link).startswith(f"{folder}/")]


def on_disk(folder):
    u = leaf(31, 37)
    return revstep.advection_diffusion(u, 1, 0.1, 0.1, 50, tape=Tape(offload=folder)).sum()


linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@linux
def test_a_spill_file_is_nameless_private_and_goes_with_the_graph(tmp_path):
    total = on_disk(tmp_path)
    (file,) = spill_files(tmp_path)
    assert (os.listdir(tmp_path), os.stat(file).st_mode & 0o077) == ([], 0)
    total.backward()
    assert not spill_files(tmp_path)
    on_disk(tmp_path)
    assert not spill_files(tmp_path)


@linux
def test_a_killed_process_leaves_no_file(tmp_path):
    code = (
        "from tests.tape.test_tapes import *; t = on_disk(sys.argv[1]); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], cwd=ROOT, **pipes) as child:
        child.stdout.readline()
        assert spill_files(tmp_path, child.pid)
        child.send_signal(signal.SIGKILL)
    assert not os.listdir(tmp_path)


@linux
def test_a_short_file_is_an_error(tmp_path):
    total = on_disk(tmp_path)
    os.truncate(*spill_files(tmp_path), 1000)
    with pytest.raises(OSError, match=r"could not read its tape.*shorter"):
        total.backward()


@pytest.mark.parametrize("failing", [1, 25, 50])
def test_a_full_disk_is_an_error_in_the_forward_pass(tmp_path, monkeypatch, failing):
    write, writes = os.pwritev, []

    def filling(*args):
        writes.append(threading.current_thread())
        if len(writes) == failing:
            raise OSError(28, "No space left on device")
        return write(*args)

    monkeypatch.setattr(spill.os, "pwritev", filling)
    with pytest.raises(OSError, match=r"could not write its tape.*No space.*offload elsewhere"):
        on_disk(tmp_path)
    assert threading.current_thread() not in writes


def test_a_file_that_cannot_be_made_is_an_error(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    on_disk(tmp_path)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="could not create its tape"):
            on_disk(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_partial_transfers_are_completed_and_reads_come_ahead(tmp_path, monkeypatch):
    expected, reads = advect(C, None), []
    write, read = os.pwritev, os.preadv
    monkeypatch.setattr(os, "pwritev", lambda file, parts, at: write(file, [parts[0][:999]], at))
    monkeypatch.setattr(
        os, "preadv", lambda file, parts, at: reads.append(at) or read(file, [parts[0][:999]], at)
    )
    assert all(map(torch.equal, advect(C, Tape(offload=tmp_path)), expected))
    assert len(reads) == len(set(reads)) == 2 * 23


@pytest.mark.parametrize(
    ("text", "count"),
    [("2GiB", 2**31), ("1.5 mb", 1_500_000), (" 512KiB", 2**19), ("100", 100), (1e9, 10**9)],
)
def test_sizes(text, count):
    assert plan.options.budget(Tape(memory=text)) == count


@pytest.mark.parametrize(
    "options",
    [
        *({"memory": value} for value in ("2G", "lots", -1, True, float("nan"))),
        *({"slots": value} for value in (0, 2.5)),
        *({"offload": value} for value in ("no/such/folder", True)),
        *({"dtype": value} for value in (torch.int8, "float16")),
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))} must be"):
        Tape(**options)


@pytest.mark.omit(
    when=lambda fused, slots: fused.interpreted and slots == 9, because="it is too slow for CI"
)
@pytest.mark.parametrize("slots", [9, pytest.param(14, marks=pytest.mark.long)])
def test_even_stretches_give_the_same_bits(fused, slots):
    steps = 17 if fused.interpreted else 29
    specs = (Spec((5, 19), torch.float64, torch.device("cpu")),)
    assert plan.make(Tape(slots=slots), specs, 29).with_stretches(4).stretch
    u, xs = leaf(5, 19, device=fused.device), leaf(steps, device=fused.device)

    def gradients(tape):
        def step(u, x):
            return u.roll(1, 0) * x / (1 + u * u), u[2]

        last, ys = revstep.scan(step, u, xs, every=3, tape=tape, backend=fused.backend)
        found = [torch.autograd.grad((last, ys), (u, xs), (last, ys), True) for _ in range(2)]
        return last, ys, *found[0], *found[1]

    assert all(map(torch.equal, gradients(Tape(slots=slots)), gradients(None)))
    assert_same_as_full(fused, None, {"slots": slots}, steps)


def test_the_default_recomputes_a_light_step_sooner_than_fill_fresh_memory():
    def report(step, steps=4000, **options):
        return revstep.explain(step, leaf(256, 256), steps=steps, **options)

    def light(u):
        return u * u.roll(1, 0)

    assert report(light).tape_bytes < 4000 * 256**2 * 8 / 6
    assert report(light).recomputation < 2
    assert report(light, steps=1000).recomputation == 1
    assert report(light, tape=Tape(memory="4GiB")).recomputation == 1
    assert report(lambda u: u.sin().exp(), steps=1100).recomputation == 1
