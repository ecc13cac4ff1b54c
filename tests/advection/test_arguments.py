"""Bad input gets an error that names the argument, before any kernel is built or run."""

import numpy as np
import pytest
import torch

import revstep
from revstep.kernels.c import build

GOOD = {"c": torch.ones(3, 5), "u": torch.ones(3, 5), "kappa": 0.1, "dt": 0.1, "steps": 2}


@pytest.mark.parametrize(
    ("name", "value", "error", "cure"),
    [
        ("c", np.ones((3, 5)), TypeError, "as_tensor"),
        ("c", torch.ones(5), ValueError, r"c\[None\]"),
        ("c", torch.ones(3, 0), ValueError, "at least 1"),
        ("c", torch.ones(3, 5).half(), TypeError, r"c\.float\(\)"),
        ("c", torch.ones(3, 5).long(), TypeError, r"c\.float\(\)"),
        ("c", torch.ones(3, 5).to_sparse(), TypeError, "to_dense"),
        ("c", torch.ones(3, 5, device="meta"), ValueError, "CPU or GPU"),
        ("u", torch.ones(5, 3), ValueError, "broadcast"),
        ("u", torch.ones(3, 5).double(), TypeError, r"u\.to\(c\.dtype\)"),
        ("u", None, TypeError, "as_tensor"),
        ("kappa", torch.ones(2), ValueError, "None, None"),
        ("kappa", torch.tensor(1j), TypeError, r"kappa\.to"),
        ("dt", "0.1", TypeError, "as_tensor"),
        ("dt", torch.ones((), device="meta"), ValueError, "CPU or GPU"),
        ("steps", -1, ValueError, "from 0"),
        ("steps", 2**31, ValueError, "from 0"),
        ("steps", 2.0, TypeError, "round"),
        ("steps", True, TypeError, "integer"),
        ("coupling", torch.tensor(0.1), TypeError, "no gradient"),
        ("backend", "cuda", ValueError, "triton"),
    ],
)
def test_the_error_names_the_argument_and_the_cure(monkeypatch, name, value, error, cure):
    monkeypatch.delattr(build, "load")
    with pytest.raises(error, match=rf"^{name} .*{cure}"):
        revstep.advection_diffusion(**{**GOOD, name: value})


def test_numbers_and_scalar_tensors_of_other_types_adapt():
    kappa = torch.tensor(0.25, dtype=torch.float64, requires_grad=True)
    c = torch.rand(3, 5)
    result = revstep.advection_diffusion(c, torch.tensor(1), kappa, np.float32(0.125), np.int8(2))
    assert torch.equal(result, revstep.advection_diffusion(c, 1.0, 0.25, 0.125, 2))
    assert torch.autograd.grad(result[0, 0], kappa)[0].dtype == torch.float64


@pytest.mark.gpu
def test_devices_must_agree_with_each_other_and_the_back_end():
    c = GOOD["c"].cuda()
    with pytest.raises(ValueError, match=r"^u is on cpu"):
        revstep.advection_diffusion(**{**GOOD, "c": c})
    with pytest.raises(RuntimeError, match="takes CPU tensors"):
        revstep.advection_diffusion(c, 1, 1, 1, 1, backend="c")
