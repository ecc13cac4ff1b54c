"""`python -m revstep --check`: that it passes here, and that it can fail."""

import ctypes
import functools
import getpass
import os
import threading

import pytest
import torch

from revstep.__main__ import main
from revstep.check import cases, compare, worker
from revstep.check import report as check
from revstep.check.compare import CheckError, Comparison
from revstep.check.target import Target
from tests.harness import processes

CPU = Target.of("cpu", "auto")


def results(report):
    lines = report.split("\n\n")[1].splitlines()
    return {line[:32].strip(): line[32:].split()[0] for line in lines if line[0] != " "}


@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "c"), pytest.param("cuda", "triton", marks=pytest.mark.gpu)]
)
def test_every_case_passes(capsys, device, backend):
    main(["--check", f"--device={device}"])
    report = capsys.readouterr().out
    assert results(report) == dict.fromkeys(cases.CASES, "ok")
    assert f"torch       {torch.__version__}\n" in report
    assert f"back end    {backend}\n" in report


def segfault(target):
    ctypes.string_at(0)


def unreadable(target):
    raise OSError(f"cannot read {os.path.expanduser('~/a.so')} or /tmp/of-{getpass.getuser()}/b")


def wrong(target):
    actual, expected = torch.tensor([[1.0, 2.5], [1.0, 2.0]])
    return compare.assert_close(Comparison({"u": actual}, {"u": expected}))


def test_failures_are_survived_and_reported_without_names(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("LOGNAME", "grace")
    monkeypatch.setattr(worker.multiprocessing, "get_context", lambda _: processes.CONTEXT)
    jobs = {"crash": segfault, "wrong": wrong, "right": cases.eager_stepper, "error": unreadable}
    monkeypatch.setattr(check, "run", functools.partial(check.run, cases=jobs))
    with pytest.raises(SystemExit, match="1"):
        main(["--check", "--device=cpu", "--backend=torch"])
    report = capsys.readouterr().out
    assert list(results(report).values()) == ["CRASHED", "FAILED", "ok", "ERROR"]
    assert "Segmentation fault" in report
    assert "in segfault" in report
    assert "u[1] is 2.5, not 2 " in report
    assert "cannot read ~/a.so or /tmp/of-USER/b" in report
    assert "1 passed, 3 failed" in report


def hang(target):
    threading.Event().wait()


def test_a_case_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(worker, "_TIMEOUT_SECONDS", 0)
    with worker.Worker(CPU) as child:
        assert child.run(hang) == ("CRASHED", "no answer in 0 s")


@pytest.mark.parametrize(
    ("got", "want"),
    [(torch.nan, 1.0), (1.0, torch.nan), (torch.inf, 1.0), (1.0, torch.inf), (0.0, 1e-40)],
)
def test_special_values_cannot_hide_an_error(got, want):
    got, want = ({"u": torch.tensor([1.0, value])} for value in (got, want))
    assert compare.assert_close(Comparison(want, want), cellwise=True) == "error 0e+00"
    with pytest.raises(CheckError, match=r"u\[1\]"):
        compare.assert_close(Comparison(got, want), cellwise=True)


def test_a_step_that_fuses_only_in_part_does_not_pass_for_fused():
    def step(u):
        return torch.fft.irfft(torch.fft.rfft((u + u.roll(1) * u).sin().cos()))

    with pytest.raises(CheckError, match="did not fuse"):
        CPU.require_fused(step, torch.ones(8), steps=2)
