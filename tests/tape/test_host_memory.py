"""Host memory: how much there is, and what is kept between calls."""

import sys

import pytest

import revstep
from revstep.core import host_memory
from revstep.core.memory_limits import available_bytes
from tests.support import run_python

MIB = 2**20


@pytest.fixture(autouse=True)
def _nothing_kept():
    revstep.release_memory()


def test_a_block_is_reused_only_once_no_view_of_it_is_left():
    first = host_memory.allocate(2 * MIB)
    address, view = first.data_ptr(), first[5:].detach()
    del first
    second = host_memory.allocate(2 * MIB)
    assert second.data_ptr() != address
    del view
    assert host_memory.allocate(2 * MIB).data_ptr() == address


def test_what_is_kept_is_bounded_and_can_be_released(monkeypatch):
    monkeypatch.setattr(host_memory, "KEEP_BYTES", 4 * MIB)
    host_memory.allocate(5 * MIB)
    assert not host_memory._kept
    blocks = [host_memory.allocate(2 * MIB) for _ in range(3)]
    blocks.clear()
    assert len(host_memory._kept) == 1
    revstep.release_memory()
    assert not host_memory._kept


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 1024000),
        (
            {
                "proc/self/cgroup": "0::/a/b\n",
                "sys/fs/cgroup/a/b/memory.max": "max\n",
                "sys/fs/cgroup/a/memory.max": "5000\n",
                "sys/fs/cgroup/a/memory.current": "3000\n",
                "sys/fs/cgroup/a/memory.stat": "anon 1\ninactive_file 500\nactive_file 70\n",
            },
            2570,
        ),
        (
            {
                "proc/self/cgroup": "0::/\n",
                "sys/fs/cgroup/memory.max": "max\n",
                "sys/fs/cgroup/memory.high": "4000\n",
                "sys/fs/cgroup/memory.current": "3000\n",
            },
            1000,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu:/x\n2:memory:/not/mounted/here\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "2000\n",
                "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 1\ntotal_active_file 20\n",
            },
            7021,
        ),
    ],
    ids=["machine", "cgroup v2", "memory.high", "cgroup v1"],
)
def test_the_tightest_limit_counts(tmp_path, files, expected):
    for name, text in {"proc/meminfo": "MemTotal: 9 kB\nMemAvailable: 1000 kB\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_under_ulimit_the_tape_checkpoints_and_no_thread_fails_to_start():
    done = run_python(
        """
        import resource, torch, revstep
        from revstep.check.workload import plain_step

        c = torch.rand(127, 131, dtype=torch.float64, requires_grad=True)
        solvers = (
            lambda: revstep.advection_diffusion(c, 0.5, 0.1, 0.1, 1500),
            lambda: revstep.loop(plain_step, c, 0.5, 0.1, 0.1, steps=1500),
        )
        torch.set_num_threads(1)
        expected = [torch.autograd.grad(solve().square().sum(), c)[0] for solve in solvers]
        torch.set_num_threads(2)
        for kind, usage in ((resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:")):
            revstep.release_memory()
            status, before = open("/proc/self/status").read().split(), resource.getrlimit(kind)
            used = int(status[status.index(usage) + 1]) * 1024
            resource.setrlimit(kind, (used + 100 * 2**20, before[1]))  # the tape needs 190 MiB
            for solve, gradient in zip(solvers, expected):
                assert torch.equal(torch.autograd.grad(solve().square().sum(), c)[0], gradient)
            resource.setrlimit(kind, before)
        """,
        OMP_STACKSIZE="256M",
    )
    assert "fewer threads than torch.get_num_threads(), because ulimit" in done.stderr
