"""Holds a fused step to eager autograd."""

import torch
from torch.utils import _pytree as pytree

import revstep
from tests.loop.support import loop, plain_loop, plain_scan, value_and_gradients


def assert_fused_matches(
    run, inputs, target, solver=loop, pick=lambda result: result, whole=True, **options
):
    """`run(solve)` gives the plain loop's values and gradients, from the target's own kernels.

    They do all of each step if `whole` is true, and only part of it if it is false.
    """

    def ours(step, state, *args, **given):
        given |= {"backend": target.backend, **options}
        if solver is loop:
            report = revstep.explain(step, state, *args, **given)
        else:
            report = revstep.explain(step, state, *args[1:], xs=args[0], **given)
        assert report.backend == target.backend
        assert ("PyTorch" not in report.kernels) == whole, (report.kernels, report.unfused)
        return solver(step, state, *args, **given)

    plain = plain_loop if solver is loop else plain_scan
    actual, expected = (
        value_and_gradients(run, solve, inputs, pick)[:2] for solve in (ours, plain)
    )
    tolerance = 1e-11 if inputs[0].dtype == torch.float64 else 2e-4
    for a, b in zip(*map(pytree.tree_leaves, (actual, expected)), strict=True):
        if a is not None or b is not None:
            a, b = (torch.zeros_like(a if b is None else b) if t is None else t for t in (a, b))
            scale = max(1, float((b.detach() * 1.0).abs().nan_to_num(0, 0).max()))
            torch.testing.assert_close(a, b, rtol=0, atol=tolerance * scale, equal_nan=True)
    return actual
