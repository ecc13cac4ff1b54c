"""Problems, comparisons and probes that several test files use."""

import functools
import os
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

import revstep
from revstep.core import torch_private
from revstep.reference import advection as reference
from tests.harness import processes

ROOT = Path(__file__).parent.parent

# A stand-in for the CUDA driver that runs PTX on a CPU. It is not part of this repository.
STUB_DRIVER = Path(os.environ.get("REVSTEP_STUB_DRIVER", ROOT.parent / "shared/tools/stub_gpu.py"))

TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5}


def assert_matches(actual, expected, tolerance=None):
    """Equal shapes, and errors small beside the largest expected value."""
    tolerance = TOLERANCE[actual.dtype] if tolerance is None else tolerance
    expected = torch.as_tensor(expected).detach().cpu()
    scale = float(expected.abs().max()) if expected.numel() else 0
    torch.testing.assert_close(
        actual.detach().cpu().to(expected.dtype), expected, rtol=0, atol=tolerance * scale
    )


def advection_arrays(c, u=None, kappa=(), dt=(), seed=0):
    """Random, stable c, u, kappa and dt of these shapes, exact in float32. u has both signs."""
    rng = np.random.default_rng(seed)
    bounds = ((-1, 1), (-1, 1), (0.1, 0.5), (0.05, 0.15))
    shapes = (c, c if u is None else u, kappa, dt)
    return [
        np.asarray(rng.uniform(*bound, shape), np.float32).astype(np.float64)
        for bound, shape in zip(bounds, shapes, strict=True)
    ]


def leaves(arrays, device="cpu", dtype=torch.float64):
    return [torch.tensor(a, dtype=dtype, device=device, requires_grad=True) for a in arrays]


@functools.lru_cache(64)
def _advection_reference(pickled_arrays, steps, coupling):
    """The last state, a cotangent, the gradients and their scales. Every back end shares them."""
    arrays = pickle.loads(pickled_arrays)
    last = reference.forward(*arrays, steps, coupling)[-1].copy()
    cotangent = np.random.default_rng(1).normal(size=last.shape)
    gradients = reference.adjoint(cotangent, *arrays, steps, coupling)
    # A uniform parameter's gradient is a sum that cancels, so rounding counts against its terms.
    spread = [np.broadcast_to(array, last.shape) for array in arrays]
    terms = reference.adjoint(cotangent, *spread, steps, coupling)
    scales = [
        max(np.abs(gradient).max(), np.abs(term).max(), 1e-2)
        for gradient, term in zip(gradients, terms, strict=True)
    ]
    return last, cotangent, gradients, scales


def check_advection(arrays, steps, target, dtype=torch.float64, needs_grad=(True,) * 4, **options):
    """Hold the result and the gradients asked for to the NumPy reference. Returns them all."""
    inputs = leaves(arrays, target.device, dtype)
    for tensor, flag in zip(inputs, needs_grad, strict=True):
        tensor.requires_grad_(flag)
    coupling = options.get("coupling", 0.1)
    result = revstep.advection_diffusion(*inputs, steps, backend=target.backend, **options)
    assert result.dtype == dtype
    last, cotangent, expected, scales = _advection_reference(pickle.dumps(arrays), steps, coupling)
    assert_matches(result, last)
    result.backward(torch.tensor(cotangent).to(result))
    for tensor, flag, gradient, scale in zip(inputs, needs_grad, expected, scales, strict=True):
        if flag:
            allowed = TOLERANCE[dtype] * scale
            np.testing.assert_allclose(tensor.grad.cpu(), gradient, rtol=0, atol=allowed)
        else:
            assert tensor.grad is None
    return [result.detach(), *(tensor.grad for tensor in inputs if tensor.grad is not None)]


def slow_are_long(values, slow):
    """A test's parameters, of which the `slow` ones are left to `make test-long`."""
    return [pytest.param(v, marks=pytest.mark.long) if v in slow else v for v in values]


def run_python(code, *, timeout=120, fresh=False, **variables):
    """Run `code` in another process and return its output. A variable set to None is removed.

    The process is forked with PyTorch imported, unless it is to be `fresh` or is given variables,
    which Python or a library may read only as it starts.
    """
    code = textwrap.dedent(code)
    if fresh or variables:
        merged = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
        environment = {name: str(value) for name, value in merged.items() if value is not None}
        command = [sys.executable, "-c", code]
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=timeout
        )
    else:
        done = processes.run_forked(code, timeout)
    assert done.returncode == 0, done.stderr or done.stdout
    return done


def mfem_file(name):
    """One of MFEM's meshes or arrays, which are not part of this repository."""
    path = Path(os.environ.get("REVSTEP_MFEM_DATA", ROOT.parent / "shared/data/mfem"), name)
    if not path.exists():
        pytest.skip(f"needs {name} in $REVSTEP_MFEM_DATA")
    return path


def applying(function):
    """A Function's `apply`. It is bound now, as people write it, if a tracer can then see it."""
    return function.apply if torch_private.APPLY_CALLS_BASE else lambda *args: function.apply(*args)
