"""A tape in a file, across a fork and where the system has no positional reads and writes."""

import os
import signal

import pytest
import torch

import revstep
from revstep.core.specs import Spec
from revstep.tape.spill import SpillFile
from tests.loop.support import leaf, plain_loop
from tests.tape.test_tapes import C, assert_same_as_full, spill_files

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def fork_paused(holds):
    """Fork a child that waits. The call returned lets it run, and says whether it `holds`."""
    wait, start = os.pipe()
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            os.read(wait, 1)
            os._exit(0 if holds() else 1)
        finally:
            os._exit(2)

    def resume():
        os.write(start, b"!")
        os.close(start)
        os.close(wait)
        return os.waitpid(child, 0)[1] == 0

    return resume


# With a GPU, autograd has threads, and then it refuses to run in a forked child.
@forks
@pytest.mark.skipif(torch.cuda.is_available(), reason="autograd cannot fork beside a GPU")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("first", ["parent", "child"])
@pytest.mark.parametrize("slots", [3, None])
@pytest.mark.parametrize("backend", ["c", "torch"])
def test_parent_and_child_each_keep_their_checkpoints(tmp_path, backend, slots, first):
    u, tape = leaf(5), revstep.Tape(slots=slots, offload=tmp_path)
    (expected,) = torch.autograd.grad(plain_loop(torch.sin, u, steps=17).sum(), u)
    loss = revstep.loop(torch.sin, u, steps=17, tape=tape, backend=backend).sum()

    def holds():
        return torch.allclose(torch.autograd.grad(loss, u, retain_graph=True)[0], expected)

    for _ in range(2):  # the second fork finds the slots reused
        child_holds = fork_paused(holds)
        order = (holds, child_holds) if first == "parent" else (child_holds, holds)
        assert [check() for check in order] == [True, True]


@forks
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_record_can_span_files_and_spent_files_are_closed(tmp_path):
    file = SpillFile(tmp_path, (Spec((2,), torch.int64, torch.device("cpu")),), 6)
    expected = torch.zeros(6, 2, dtype=torch.int64)
    for value, (start, stop) in enumerate([(0, 6), (1, 3), (2, 5), (0, 6), (4, 5)]):
        expected[start:stop] = 10 * value + torch.arange(start, stop)[:, None]
        file.begin_pass()
        file.write(start, (expected[start:stop],))
        file.read(1, (found := torch.empty(5, 2, dtype=torch.int64),))
        assert torch.equal(found, expected[1:])
        assert fork_paused(lambda: True)()
    assert len(spill_files(tmp_path)) == 2
    file.close()
    assert not spill_files(tmp_path)


def test_without_positional_calls(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "pwritev")
    monkeypatch.delattr(os, "preadv")
    assert_same_as_full(C, tmp_path, {"offload": "disk", "slots": 3})
