"""Launches that skip Triton's Python wrapper, where what it passes on is known."""

import pytest
import torch

pytest.importorskip("triton")

import triton.language as tl

from revstep.kernels.triton import launch

pytestmark = pytest.mark.omit(
    when=lambda fused: fused.backend != "triton", because="only Triton has a launcher"
)


@launch.jit_for_any_size
def fill(out_ptr, first, STEP: tl.constexpr):
    tl.store(out_ptr + tl.program_id(0), first + STEP * tl.program_id(0))


def test_a_prepared_launch_takes_new_tensors(fused):
    example, other = torch.zeros(2, 3, dtype=torch.int32, device=fused.device)
    prepared = launch.PreparedLaunch(fill, 3, (example, 5, 2), operands=1, warps=1)
    prepared(other)
    assert (example.tolist(), other.tolist()) == ([0, 0, 0], [5, 7, 9])


@pytest.mark.parametrize("scratch", [False, True])
@pytest.mark.omit(when=lambda: launch.is_interpreted(fill), because="there is no binary")
def test_only_a_kernel_without_scratch_skips_the_wrapper(fused, scratch, monkeypatch):
    out = torch.zeros(3, dtype=torch.int32, device=fused.device)
    (binary,) = launch.compile_all([launch.Variant(fill, (out, 5, 2), 1)], out.device)
    wrapper = binary._compiled.run
    binary.launch(3, launch.current_stream(), out.data_ptr(), 4, 2)
    assert out.tolist() == [4, 6, 8]
    monkeypatch.setattr(wrapper, "global_scratch_size", 128 * scratch)
    kept = launch._entry_point(binary._compiled).run is wrapper
    assert kept == (scratch or torch.version.hip is not None)
