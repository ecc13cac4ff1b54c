"""`python -m revstep`."""

import pytest

from revstep.__main__ import main
from revstep.check import workload


def report(capsys, *flags):
    main(flags)
    return {line[:12].strip(): line[12:] for line in capsys.readouterr().out.splitlines()}


def test_the_default_job_gives_the_known_values_on_the_tuned_path(capsys):
    lines = report(capsys, "--device", "cpu")
    figures = [float(lines[label]) for label in ("J", "dJ/dU", "dJ/dkappa", "sum dJ/dc0")]
    assert figures == pytest.approx(workload.EXPECTED[64, 229, 0.5], rel=1e-11)
    assert (lines["back end"], lines["tape"]) == ("c", "7.2 MiB")


def test_flags(capsys, target):
    flags = ("--size=5", "--steps=2", "--dtype=float32", f"--device={target.device}")
    lines = report(capsys, *flags, f"--backend={target.backend}")
    assert lines["problem"].startswith(f"5 x 5, 2 steps, float32, {target.device}")
    assert (lines["back end"], lines["tape"]) == (target.backend, "200 B")


@pytest.mark.parametrize("flag", ["--size=0", "--steps=-1", "--steps=x", "--device=nowhere"])
def test_a_bad_flag_is_named(capsys, flag):
    with pytest.raises(SystemExit):
        main([flag])
    assert f"argument {flag.partition('=')[0]}" in capsys.readouterr().err
