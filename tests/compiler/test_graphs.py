"""The cache of CUDA graphs, over a stand-in graph that records launches and repeats them."""

import contextlib
from unittest import mock

import pytest
import torch

import revstep
from revstep.core import cache
from tests.compiler.support import assert_fused_matches
from tests.conftest import Target
from tests.harness.launch_plans import planned_as
from tests.loop.support import leaf, scan
from tests.support import ROOT, STUB_DRIVER, run_python

pytest.importorskip("triton")

from revstep.kernels.triton import cuda_graphs, launch, routine
from tests.harness.compiled import TARGETS, compile_launches
from tests.harness.interpreted import watch

CPU = torch.device("cpu")


class Graph:
    capturing, replays, fault = None, 0, None

    def capture_begin(self, capture_error_mode):
        if self.fault == "no capture":
            raise RuntimeError("operation not permitted")
        self.launches = []
        Graph.capturing = None if self.fault == "launches escape" else self

    def capture_end(self):
        Graph.capturing = None

    def replay(self):
        Graph.replays += 1
        for binary, arguments in self.launches:
            binary.launch(*arguments)


@pytest.fixture
def graphs(fused, monkeypatch):
    direct = launch.Binary.launch

    def recorded(binary, *arguments):
        if Graph.capturing is None:
            direct(binary, *arguments)
        else:
            Graph.capturing.launches.append((binary, arguments))

    monkeypatch.setattr(launch.Binary, "launch", recorded)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(cuda_graphs, "_side_stream", contextlib.nullcontext)
    monkeypatch.setattr(cuda_graphs, "usable", cuda_graphs.replays_faithfully)
    monkeypatch.setattr(cuda_graphs, "_blocks", cache.Table(cuda_graphs._MOST_BLOCKS))
    monkeypatch.setattr(routine, "_BLOCK_LAUNCHES", 8)
    monkeypatch.setattr(Graph, "replays", 0)
    cuda_graphs.replays_faithfully.cache_clear()
    with planned_as("small"):  # a single program would take all the steps in one launch
        yield fused


def test_a_capture_is_in_order_with_the_current_stream(monkeypatch):
    streams = mock.Mock()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: streams.current)
    monkeypatch.setattr(torch.cuda, "Stream", lambda priority: streams.side)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: streams.graph)
    cuda_graphs._capture(lambda arguments: None, torch.zeros(1))
    assert [name for name, _, _ in streams.mock_calls] == [
        "side.wait_stream",
        "graph.capture_begin",
        "graph.capture_end",
        "current.wait_stream",
    ]


def check(target, every=1, slots=None):
    u, xs, k = leaf(3, 5), leaf(37, 5), leaf()

    def step(u, x, k):
        """The reshape makes two stages, so that reverse steps overlap across blocks."""
        moved = (u * x).tanh().flatten().roll(1).view(3, 5)
        return (u + 0.2 * k * moved).sin(), u[1]

    run = lambda solve: solve(step, u, xs, k, every=every)  # noqa: E731
    assert_fused_matches(run, (u, xs, k), target, scan, tape=revstep.Tape(slots=slots))


@pytest.mark.emulator
@pytest.mark.parametrize("target", [Target("triton", "cpu")], indirect=True, ids=["emulator"])
class TestOverTheEmulator:
    @pytest.mark.parametrize(("every", "slots"), [(1, None), (3, None), (2, 3)])
    @pytest.mark.parametrize("most_blocks", [2, 256])
    def test_replays_follow_new_tensors(self, graphs, every, slots, most_blocks, monkeypatch):
        monkeypatch.setattr(cuda_graphs, "_blocks", cache.Table(most_blocks))
        assert cuda_graphs.replays_faithfully(CPU)
        trial = Graph.replays
        for _ in range(4):
            check(graphs, every, slots)
        assert Graph.replays > trial or most_blocks == 2
        assert len(cuda_graphs._blocks.values()) <= most_blocks

    def test_release_memory_drops_the_graphs_and_unloads_no_kernel(self, graphs):
        for _ in range(3):
            check(graphs)
        loaded = dict(launch._loaded)
        assert cuda_graphs._blocks.values()
        revstep.release_memory()
        assert not cuda_graphs._blocks.values()
        check(graphs)
        assert launch._loaded == loaded

    def test_blocks_of_recurrences_differ_by_where_time_jumps(self, graphs):
        step = lambda u, x, k: ((u + x).sin(), u * k)  # noqa: E731
        for _ in range(3):
            u, xs, k = leaf(5).detach(), leaf(37, 5).detach(), leaf(5)
            run = lambda solve: solve(step, u, xs, k, every=5)[1]  # noqa: B023, E731
            assert_fused_matches(run, (k,), graphs, scan, tape=revstep.Tape(slots=2))

    @pytest.mark.parametrize(
        ("fault", "warning"), [("no capture", "not permitted"), ("launches escape", "wrong result")]
    )
    def test_faulty_graphs_fall_back_to_launches(self, graphs, fault, warning, monkeypatch):
        monkeypatch.setattr(Graph, "fault", fault)
        with pytest.warns(RuntimeWarning, match=warning):
            check(graphs)


def append_digits():
    number = torch.tensor([7])
    cuda_graphs._append_digits(number, torch.tensor([4, 2]))
    return number.item()


@pytest.mark.interpreter
def test_the_trials_kernel_shows_the_order_of_its_launches():
    with watch():
        assert append_digits() == 742


@pytest.mark.compiles
def test_the_trials_kernel_compiles_for_every_target():
    assert [binary.launches for binary in compile_launches(append_digits)] == [2] * len(TARGETS)


@pytest.mark.compiles
def test_a_sample_of_the_tests_passes_compiled_and_through_tritons_launcher():
    """`make test-long` runs them all."""
    if not STUB_DRIVER.exists():
        pytest.skip("needs the stub driver named by $REVSTEP_STUB_DRIVER")
    chosen = [
        "compiler/test_graphs.py",
        "compiler/test_launches.py::test_sources_and_receivers_ride_in_the_stencils_kernel",
        "compiler/test_launches.py::test_a_recurrence_runs_inside_its_kernel",
        "compiler/test_launches.py::test_the_tiles_of_large_grids[emulator-(31, 64)-torch.float32]",
        "compiler/test_structures.py::test_each_move[emulator-mesh]",
        "compiler/test_native_loop.py::test_segments_longer_than_a_listed_one_are_split",
        "csr/test_gather.py::test_the_adjoint_of_a_row_of_run_time_length",
    ]
    arguments = ["-q", "-m", "emulator", "--emulate-gpu", *(f"{ROOT}/tests/{c}" for c in chosen)]
    done = run_python(f"import pytest; raise SystemExit(pytest.main({arguments!r}))", timeout=600)
    assert " passed" in done.stdout
    assert " skipped" not in done.stdout
