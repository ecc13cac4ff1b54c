"""Each operation, at ordinary values and at ties, kinks, infinities and NaNs."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import revstep
from tests.compiler.support import assert_fused_matches
from tests.loop.support import scan

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in")

VALUES = [-2, -1, -0.3, -0.0, 0, 0.4, 1, 1.7, math.inf, math.nan]
UNARY = (
    "neg abs sign square reciprocal sqrt rsqrt relu exp exp2 expm1 log log2 log10 log1p erf "
    "sigmoid sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh "
    "erfc floor ceil round trunc frac"
)
BINARY = "add sub mul div pow maximum minimum max atan2 hypot fmod remainder"
FORMS = {
    **{name: lambda a, b, name=name: getattr(torch, name)(a) for name in UNARY.split()},
    **{name: getattr(torch, name) for name in BINARY.split()},
    **{f"** {p}": lambda a, b, p=p: a**p for p in (0, 1, 2, 3, 4, 5, -1, -2, 1.5)},
    "** literal": lambda a, b: a**0.5 + b**-0.5,
    "reflected": lambda a, b: (3 - a) * 2**b + 2 / (1 + a),
    "floor division": lambda a, b: a.div(b, rounding_mode="floor"),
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
FORMS_PER_STEP = 6

# They choose between 0 and −0, which PyTorch's own kernels do not do alike.
UNSIGNED_ZEROS = ("max", "min", "clamp", "relu")


def all_pairs(dtype, device):
    pairs = torch.tensor(list(itertools.product(VALUES, repeat=2)), dtype=dtype)
    return tuple(column.to(device).requires_grad_() for column in pairs.T)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("first", range(0, len(FORMS), FORMS_PER_STEP))
def test_operations(fused, first, dtype):
    """Forms share a step, since building it takes most of the time. Each has leaves of its own."""
    names = list(FORMS)[first : first + FORMS_PER_STEP]
    state = {name: all_pairs(dtype, fused.device) for name in names}

    def step(state, _):
        return state, {name: FORMS[name](*pair) for name, pair in state.items()}

    run = lambda solve: solve(step, state, None, steps=1)  # noqa: E731
    inputs = [leaf for pair in state.values() for leaf in pair]
    (_, ys), _ = assert_fused_matches(run, inputs, fused, scan, pick=lambda result: result[1])
    for name, expected in step(state, None)[1].items():
        if not name.startswith(UNSIGNED_ZEROS):
            assert_same_zeros(ys[name][0], expected, name)


def assert_same_zeros(actual, expected, name):
    zeros = expected == 0
    assert torch.equal(actual[zeros].signbit(), expected[zeros].signbit()), name


def test_moving_cells_keeps_the_sign_of_zero(fused):
    u = torch.tensor([[-0.0, 0.0, -0.0, 2.0, -0.0]] * 3, device=fused.device)
    cell = torch.tensor([1], device=fused.device)
    moves = {
        "cat": lambda u: torch.cat([u[:, 1:], u[:, :1]], 1),
        "stack": lambda u: torch.stack([u[0], -u[1]]),
        "pad": lambda u: F.pad(-u, (1, 2)),
        "pad of a product": lambda u: F.pad(-2 * u, (1, 2)),
        "pad with -0": lambda u: F.pad(u, (1, 2), value=-0.0),
        "sum with zeros": lambda u: torch.zeros_like(u) + u,
        "sum from 0": lambda u: sum([u, u]),
        "product with -0": lambda u: u * -0.0,
        "sources": lambda u: u.index_add(1, cell, u[:, 3:4]),
        "diff": lambda u: u.diff(prepend=u[:, :1]),
    }
    step = lambda u, _: (u, {name: move(u) for name, move in moves.items()})  # noqa: E731
    assert revstep.explain(step, u, xs=None, steps=1, backend=fused.backend).unfused is None
    _, ys = scan(step, u, None, steps=1, backend=fused.backend)
    for name, move in moves.items():
        assert torch.equal(ys[name][0], move(u)), name
        assert_same_zeros(ys[name][0], move(u), name)
