"""The calls that have no rule, and are fused through PyTorch's decompositions instead.

A call belongs here only if its decomposition has the call's own gradient, also at ties, zeros and
large values. `python -m tests.compiler.opinfo <name>` checks that.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from revstep.compiler.frontend import primitives
from revstep.compiler.frontend.instructions import Instruction

_FUNCTIONS_AND_METHODS = """
    addr column_stack cross deg2rad diag dist dstack fliplr flipud float_power gradient hardshrink
    hstack isclose isinf isneginf isposinf ldexp logaddexp logaddexp2 nan_to_num nansum rad2deg
    rot90 trace trapezoid trapz vstack
"""
_FUNCTIONAL = """
    binary_cross_entropy_with_logits cosine_embedding_loss cosine_similarity glu hardshrink
    hinge_embedding_loss margin_ranking_loss multilabel_soft_margin_loss pairwise_distance
    pixel_shuffle pixel_unshuffle poisson_nll_loss prelu rms_norm softmin softshrink tanhshrink
    threshold triplet_margin_loss
"""

_NAMES = {
    torch: _FUNCTIONS_AND_METHODS,
    Tensor: _FUNCTIONS_AND_METHODS,
    F: _FUNCTIONAL,
    torch.special: "ndtr",
    torch.linalg: "vecdot",
    torch.fft: "fftshift ifftshift",
}

CALLS = frozenset(
    getattr(owner, name)
    for owner, names in _NAMES.items()
    for name in names.split()
    if hasattr(owner, name)
)


def is_listed(instruction: Instruction) -> bool:
    """Whether it is one of `CALLS`, or one result of such a call."""
    if instruction.spec is None:
        return False
    return instruction.func in CALLS or instruction.func is primitives.one_result
