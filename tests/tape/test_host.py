"""Host memory: how much there is, and what is kept between calls."""

import pytest

import revstep
from revstep.tape import host
from revstep.tape.limits import available_bytes

MIB = 2**20


@pytest.fixture(autouse=True)
def _nothing_kept():
    revstep.release_memory()


def test_a_block_is_reused_only_once_no_view_of_it_is_left():
    first = host.take(2 * MIB)
    address, view = first.data_ptr(), first[5:].detach()
    del first
    second = host.take(2 * MIB)
    assert second.data_ptr() != address
    del view
    assert host.take(2 * MIB).data_ptr() == address


def test_what_is_kept_is_bounded_and_can_be_released(monkeypatch):
    monkeypatch.setattr(host, "KEEP_BYTES", 4 * MIB)
    host.take(5 * MIB)
    assert not host._kept
    blocks = [host.take(2 * MIB) for _ in range(3)]
    blocks.clear()
    assert len(host._kept) == 1
    revstep.release_memory()
    assert not host._kept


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
                "sys/fs/cgroup/a/memory.stat": "anon 1\ninactive_file 500\n",
            },
            2500,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu:/x\n2:memory:/not/mounted/here\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "2000\n",
                "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 0\n",
            },
            7000,
        ),
    ],
    ids=["machine", "cgroup v2", "cgroup v1"],
)
def test_the_tightest_limit_counts(tmp_path, files, expected):
    for name, text in {"proc/meminfo": "MemTotal: 9 kB\nMemAvailable: 1000 kB\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path) == expected
