"""The step of docs/architecture.md and of the snapshots. Their text has its line numbers."""

import torch


def step(u, kappa):
    flux = kappa * torch.tanh(u.roll(-1) - u)
    return u + flux - flux.roll(1)


def inputs():
    u = torch.linspace(0, 1, 64, dtype=torch.float64).requires_grad_()
    return u, u.new_tensor(0.1).requires_grad_()
