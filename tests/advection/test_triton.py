"""What the Triton launch code does and what it compiles to. Values are in test_gradients.py."""

import mmap
from unittest import mock

import numpy as np
import pytest
import torch

import revstep
from revstep.kernels.advection.fused_stepper import FusedStepper
from revstep.kernels.advection.problem import ParamFlags, Problem
from tests.support import advection_arrays, leaves

pytest.importorskip("triton")

from revstep.kernels.advection import triton_routines
from revstep.kernels.step_table import SOURCE, TARGET
from revstep.kernels.triton.routine import Launcher
from tests.harness.compiled import TARGETS, compile_launches
from tests.harness.interpreted import watch


def gradient(shape, dtype=torch.float64, fields=False, with_grad=4, steps=5):
    coefficient = shape if fields else ()
    inputs = leaves(advection_arrays(shape, shape, coefficient, coefficient), dtype=dtype)
    for tensor in inputs[with_grad:]:
        tensor.requires_grad_(False)
    result = revstep.advection_diffusion(*inputs, steps, backend="triton")
    result.backward(torch.ones_like(result))


@pytest.mark.compiles
@pytest.mark.parametrize(
    "case",
    [
        ((256, 256), torch.float64, False, 3),
        ((256, 256), torch.float32, False, 4),
        ((3, 37, 67), torch.float64, True, 4),
        ((3, 37, 67), torch.float32, True, 4),
        ((1, 1), torch.float64, False, 1),
    ],
    ids=str,
)
def test_one_clean_launch_per_step_on_every_target(case):
    binaries = compile_launches(gradient, *case)
    assert sorted((b.target, b.kernel, b.launches) for b in binaries) == sorted(
        (target, kernel, 5) for target in TARGETS for kernel in ("forward_step", "reverse_step")
    )


@pytest.mark.interpreter
@pytest.mark.parametrize(("with_grad", "reverse_reals"), [(1, 4), (2, 6)])
def test_memory_traffic_per_cell(with_grad, reverse_reals):
    with watch() as launches:
        gradient((8, 64), with_grad=with_grad, steps=1)
    assert [launch.traffic() // (8 * 64 * 8) for launch in launches] == [3, reverse_reals]


@pytest.mark.interpreter
def test_a_tape_slice_past_two_to_the_31_cells(monkeypatch):
    """Runs only the two launches that touch step 65,536, on a tape of untouched pages."""
    shape, last = torch.Size((128, 256)), 65536
    monkeypatch.setattr(triton_routines, "_TILE_BYTES", 4 * shape.numel())
    size = (last + 1) * shape.numel() * 4
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))
    except OSError:
        pytest.skip("the system will not lend 8 GiB of address space")
    tape = torch.from_numpy(np.frombuffer(pages, np.float32)).view(-1, *shape)
    c, *params = (t.detach() for t in leaves(advection_arrays(shape), dtype=torch.float32))
    problem = Problem(shape, torch.float32, ParamFlags(u=True))
    routines = triton_routines.load.__wrapped__(problem)  # these tiles stay out of the cache

    def only(column):
        def execute(self, rows):
            if (chosen := rows[:, column] == last).any():
                launch(self, rows[chosen])

        return mock.patch.object(Launcher, "__call__", execute)

    far, near = (FusedStepper(problem, routines, params, 0.1) for _ in range(2))
    with watch():
        (after,) = near.advance((c,), 0, 1, None)
        near.reverse((c,), 0, (after[None],))
        tape[last - 1] = c
        launch = Launcher.__call__
        with only(TARGET):
            far.advance((c,), 0, last + 1, (tape,))
        with only(SOURCE):
            far.reverse((c,), 0, (tape,))
    assert torch.equal(tape[last], after)
    assert torch.equal(far.gradients()[0], near.gradients()[0])
