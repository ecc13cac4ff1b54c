"""Stencils whose neighbours along a row are shuffled out of one load."""

import pytest
import torch
import torch.nn.functional as F

import revstep
from tests.compiler.support import assert_fused_matches
from tests.conftest import Target
from tests.loop.support import leaf
from tests.test_build import use_compiler


def mixed(u, k):
    """Reaches of up to and beyond a vector, at periodic, padded and assigned ends."""
    width = u.shape[-1]
    wide = F.pad(u * k, (9, 9))
    padded = sum(wide[..., 9 + by : 9 + by + width] / (10 + by) for by in (-4, -1, 0, 4))
    above = u.roll(1, 0)
    new = 0.3 * above.roll(1, -1) - 0.2 * above.roll(-2, -1) + padded
    new[1:-2, 3:-14] += 0.1 * u[3:, 17:] * u[3:, 1:-16]
    new[:2, 1:] -= k * u[-2:, :-1] * u[-2:, 1:]
    return new


def line(u, k):
    """Threads share the one row, so each opens a window in its middle."""
    return u + k * (u.roll(1) - 2 * u + 0.5 * u.roll(-3))


@pytest.mark.parametrize(
    ("step", "shape", "dtype"),
    [
        (mixed, (13, 101), torch.float64),
        (mixed, (7, 3, 160), torch.float32),
        (line, (40_009,), torch.float64),
    ],
    ids=["float64", "float32", "line"],
)
def test_windows_give_the_bits_of_plain_loads(monkeypatch, tmp_path, step, shape, dtype):
    """They are turned on and off by a flag here, so that any CPU tests both."""
    torch.set_num_threads(3)
    u, k = leaf(*shape, dtype=dtype), leaf(dtype=dtype)
    assert revstep.explain(step, u, k, steps=3).source.count("OPEN_WINDOW") >= 2
    results = []
    for used in (0, 1):
        (tmp_path / str(used)).mkdir()
        use_compiler(monkeypatch, tmp_path / str(used), f'exec cc "$@" -DUSES_WINDOWS={used}')
        revstep.release_memory()
        torch.manual_seed(1)
        run = lambda solve: solve(step, u, k, steps=3)  # noqa: E731
        results.append(assert_fused_matches(run, (u, k), Target("c", "cpu")))
    revstep.release_memory()
    torch.testing.assert_close(*results, rtol=0, atol=0)
