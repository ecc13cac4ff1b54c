"""The inversion examples, cut short."""

import importlib

import pytest

EXAMPLES = [
    "waves",
    "waves_3d",
    "shallow_water",
    "closure",
    "heat_mesh",
    "particles",
    "incompressible",
]


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_error_falls_and_a_picture_is_saved(example, tmp_path, capsys):
    """Warnings are errors, so each step also fuses as far as it should."""
    pytest.importorskip("matplotlib")
    importlib.import_module(example).main(
        ["--iterations", "20", "--picture", str(tmp_path / "result.png")]
    )
    assert float(capsys.readouterr().out.split()[1]) < 0.9
    assert (tmp_path / "result.png").read_bytes().startswith(b"\x89PNG")
