"""The 4D-Var example, cut short."""

import pytest

import assimilation


def test_the_error_falls_as_the_count_of_steps_changes(tmp_path, capsys):
    """Warnings are errors, so the step and its condition also fuse."""
    pytest.importorskip("matplotlib")
    assimilation.main(["--iterations", "12", "--picture", str(tmp_path / "result.png")])
    error, counts = (line.split() for line in capsys.readouterr().out.splitlines())
    assert float(error[1]) < 0.7
    assert int(counts[0]) < int(counts[-4])
    assert (tmp_path / "result.png").read_bytes().startswith(b"\x89PNG")
