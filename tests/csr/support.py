"""Random matrices of small integers, on which every back end must be exact."""

import numpy as np
import torch

import revstep
from revstep.reference import csr as reference


def random_rows(lengths, size, rng, signed=False):
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)
    return offsets, rng.integers(-size if signed else 0, size, offsets[-1])


def integers(rng, *shape, **options):
    return torch.tensor(rng.integers(-4, 5, shape), **{"dtype": torch.float64, **options})


def check_gather(x, offsets, indices, target, *, weighted=True, signed=False, prepared=True):
    """Hold the result and both gradients to the NumPy reference, exactly. Returns the result."""
    rng, like = np.random.default_rng(7), {"dtype": x.dtype, "device": x.device}
    x = x.detach().requires_grad_()
    weights = integers(rng, len(indices), **like, requires_grad=True) if weighted else None
    if prepared:
        gather = revstep.CSR(offsets, indices, x.shape[-1], signed).to(x.device)
        y = gather(x, weights, backend=target.backend)
    else:
        y = revstep.csr_gather(x, offsets, indices, weights, signed, backend=target.backend)
    cotangent = torch.empty_like(y).copy_(integers(rng, *y.shape))
    y.backward(cotangent)
    w = weights.detach().cpu().numpy() if weighted else np.ones(len(indices))
    arrays = (x.detach().cpu().numpy(), offsets, indices, w)
    x_bar, weights_bar = reference.adjoint(cotangent.cpu().numpy(), *arrays)
    assert y.dtype == x.dtype
    assert np.array_equal(y.detach().cpu(), reference.forward(*arrays))
    assert np.array_equal(x.grad.cpu(), x_bar)
    assert not weighted or np.array_equal(weights.grad.cpu(), weights_bar)
    return y
