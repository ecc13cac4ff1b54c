"""Each operation, at ordinary values and at ties, kinks, infinities and NaNs."""

import itertools
import math

import pytest
import torch

from tests.compiler.support import assert_fused_matches
from tests.loop.support import scan

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in")

VALUES = [-2, -1, -0.3, 0, 0.4, 1, 1.7, math.inf, math.nan]
UNARY = (
    "neg abs sign square reciprocal sqrt rsqrt relu exp exp2 expm1 log log2 log10 log1p erf "
    "sigmoid sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
)
BINARY = "add sub mul div pow maximum minimum max atan2 hypot"
FORMS = {
    **{name: lambda a, b, name=name: getattr(torch, name)(a) for name in UNARY.split()},
    **{name: getattr(torch, name) for name in BINARY.split()},
    **{f"** {p}": lambda a, b, p=p: a**p for p in (0, 1, 2, 3, 4, 5, -1, -2, 1.5)},
    "** literal": lambda a, b: a**0.5 + b**-0.5,
    "reflected": lambda a, b: (3 - a) * 2**b + 2 / (1 + a),
    "lerp": lambda a, b: torch.lerp(a.tanh(), b.tanh(), 0.3),
    "keywords": lambda a, b: torch.add(a, other=b, alpha=3).sub(b, alpha=0.5).addcmul(a, b),
    "clamp": lambda a, b: a.clamp(-1, 1) + 2 * b.clamp(min=0) + 4 * a.clamp_max(0.4),
    "clamp by fields": lambda a, b: a.clamp(b, b * 0 + 1),
    "clamp_min by a field": lambda a, b: a.clamp_min(b),
    "relu function": lambda a, b: torch.nn.functional.relu(a),
    "where": lambda a, b: torch.where(a > b, a.sqrt(), 0.5) + a.where(a == b, b),
    "logic": lambda a, b: a * ((a >= b) & ~(a < 0) | (b <= 0) ^ (a != 1)).to(a.dtype),
    "masks": lambda a, b: a.masked_fill(b.isnan().roll(1, 0), 2) * (b.isfinite() + (a > 0)),
    "detach": lambda a, b: a * b.detach() + b,
    "constants": lambda a, b: torch.zeros_like(a) + torch.full_like(b, 3) * a + a.new_ones(1),
    "in place": lambda a, b: (a + 1).mul_(b).add_(a).clone(),
}


@pytest.mark.parametrize("form", FORMS)
def test_operation(fused, form):
    for dtype in (
        (torch.float64, torch.float32) if form in ("exp", "div", "logic") else [torch.float64]
    ):
        pairs = torch.tensor(list(itertools.product(VALUES, repeat=2)), dtype=dtype)
        a, b = (column.to(fused.device).requires_grad_() for column in pairs.T)

        def step(state, _):
            return state, FORMS[form](*state)

        run = lambda solve, state=(a, b): solve(step, state, None, steps=1)  # noqa: E731
        assert_fused_matches(run, (a, b), fused, scan, pick=lambda result: result[1])
