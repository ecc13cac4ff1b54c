"""Counting the cores that a container allows, and stopping a compiler with its subprocesses."""

import os
import subprocess
import sys

import pytest

from revstep.core import processes


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}, 1),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
        ("4:memory:/", {}, 64),
    ],
)
def test_a_quota_limits_the_cores(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **texts}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert processes.usable_cores(tmp_path) == cores


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_descendants_are_killed_too():
    command = ["sh", "-c", "(sleep 200 & echo started; wait); true"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        processes.kill_tree(process.pid)
        process.communicate(timeout=100)  # the pipe is open for as long as any of them lives
