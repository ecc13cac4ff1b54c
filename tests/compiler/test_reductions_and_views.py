"""Reductions other than sums, and views that skip, merge, split or repeat cells, form by form."""

import math

import pytest
import torch
import torch.nn.functional as F

import revstep
from revstep.compiler.debug import find_fault
from revstep.compiler.frontend import tracing
from revstep.compiler.frontend.partition import partition
from tests.compiler.support import assert_fused_matches
from tests.loop.support import leaf, loop, plain_scan, scan

pytestmark = pytest.mark.filterwarnings("ignore:.*(encountered in|All-NaN)")

# Each form takes a field of shape (3, 11, n).
MAXIMA = {
    "max": lambda u: u.max(),
    "min": lambda u: torch.min(u[:2, 0, :3]),
    "amax": lambda u: u.amax(-1),
    "amax of a short axis": lambda u: torch.amax(u, dim=0, keepdim=True),
    "amin": lambda u: u.amin((0, 1)),
    "whole amax": lambda u: u[1:].amax(),
    "max(dim)": lambda u: u.max(-1).values,
    "min(dim)": lambda u: torch.min(u, dim=1, keepdim=True)[0],
    "max(dim) of a short axis": lambda u: u.max(0)[0],
    "infinity norm": lambda u: torch.linalg.norm(u, math.inf, -1),
    "any": lambda u: u[..., 0] * (u > 1).any(-1),
    "all": lambda u: u[0] * u.all(0) + torch.all(u < 9) * u[1],
    "max pool": lambda u: F.max_pool2d(u, 2),
    "padded max pool": lambda u: F.max_pool1d(u, 3, 2, 1, ceil_mode=True),
}


def red_black(u):
    new = u.clone()
    new[:, ::2, 1::2] += u[:, ::2, 1::2].square()
    new[:, 1::2, :-1:3] = u[0, 0, 0]
    new[1:, 2::4] = 0.5
    return new


def written_in_other_shapes(u):
    new = u * 2
    new.view(-1)[5::7] *= 3
    new.diagonal(1, 1, 2).add_(u[:, :, 0].sum(1, keepdim=True))
    new.flatten()[4:24].view(4, 5)[1:, :2] = u[:, 0, :2]
    return new


def with_empty_slices(u):
    new = u.clone()
    new[:, 11:] += u[:, :0].sin() * u[:, 5:5]
    new[:, 3:3] = 1
    none = torch.zeros(0, dtype=torch.int64, device=u.device)
    return torch.cat([new[:, :0], new.index_add(1, none, u[:, :0])], 1) + u[:0].sum(0)


OTHERS = {
    "1-norm": lambda u: u.norm(1, 1) + F.normalize(u, p=1, dim=2)[:, 0],
    "prod": lambda u: u.prod(-1) + u[0, :2].prod(),
    "prod of a short axis": lambda u: u.prod(0, keepdim=True),
    "cumsum": lambda u: u.cumsum(1) * torch.cumsum(u, dim=0) + u.cumsum(-1),
    "cumsum of one cell": lambda u: u[:, :1].cumsum(1) + u[0, 0, 0].cumsum(0),
    "cumsum of a mask": lambda u: (u > 0).cumsum(axis=1) + torch.ones_like(u).cumsum_(2),
    "steps": lambda u: u[::2, 1::3, ::2] * u.roll(1, 2).flip(2)[1:, :4, ::2],
    "steps of steps": lambda u: F.pad((u * u)[..., 1::2], (2, 1))[:, ::5, ::3],
    "red-black": red_black,
    "merged": lambda u: u.flatten(1).roll(2, 1).view_as(u) * u,
    "split": lambda u: u[:, 1:].exp().unflatten(1, (2, 5)).mean(2),
    "copying reshape": lambda u: u.mT.reshape(-1, 3) + u[:, 1:].flatten()[:3],
    "reshape of a transposed result": lambda u: u.permute(2, 0, 1).sin().flatten(1),
    "reshaped mask": lambda u: torch.where((u > 0).flatten().roll(1), u.flatten(), 2),
    "packed": lambda u: u.flatten()[7:27].view(4, 5) * u.flatten()[-20:].view(5, 4).T,
    "diagonal": lambda u: u.diagonal(0, 0, 1).sum(1) + u.diagonal(-1, 1, 2).sum(),
    "written in other shapes": written_in_other_shapes,
    "repeat": lambda u: u[0].repeat(2, 1, 3) + torch.tile(u[1], (3,)),
    "many repeats": lambda u: u[0, :2].repeat(1, 11) + u[1, :2].repeat_interleave(11, 1),
    "repeat_interleave": lambda u: u.repeat_interleave(2, -1).repeat_interleave(3, dim=1),
    "flat repeat_interleave": lambda u: torch.repeat_interleave(u[0], repeats=3).roll(1),
    "nearest": lambda u: F.interpolate(u[None], scale_factor=(2.0, 3.0)),
    "nearest to a size": lambda u: F.interpolate(u, 7 * u.shape[-1], mode="nearest-exact"),
    "average pool": lambda u: F.avg_pool2d(u, (3, 2)),
    "padded average pool": lambda u: F.avg_pool2d(u, 3, 2, 1, count_include_pad=False),
    "3-D pool": lambda u: F.avg_pool3d(u[None], 2, 1, 1, divisor_override=3),
    "integers": lambda u: (2 * u).long()[..., ::2].repeat_interleave(3, -1).flatten(1).roll(1, 1),
    "empty slices": with_empty_slices,
}
FORMS = MAXIMA | OTHERS


def with_ties(n, *specials, device="cpu"):
    """Few distinct values, with zeros among them, and each of `specials` in a few cells."""
    u = (torch.randn(3, 11, n, dtype=torch.float64) * 2).round().clamp(-3, 3) / 2
    for special in specials:
        u.view(-1)[torch.randperm(u.numel())[:n]] = special
    return u.to(device).requires_grad_()


def step_of(names):
    """The forms share a step, since building it takes most of the time. Each has its own leaf."""
    return lambda state, _: (state, {name: FORMS[name](state[name]) for name in names})


def assert_forms_match(state, fused):
    run = lambda solve: solve(step_of(state), state, None, steps=1)  # noqa: E731
    assert_fused_matches(run, list(state.values()), fused, scan, pick=lambda result: result[1])


@pytest.mark.parametrize("backend", ["c", pytest.param("triton", marks=pytest.mark.long)])
@pytest.mark.parametrize("name", FORMS)
def test_a_form_fuses_and_survives_every_pass(name, backend):
    state = {name: with_ties(13, *([math.nan, -math.inf] if name in MAXIMA else []))}
    step = step_of(state)
    assert partition(tracing.trace(step, state, xs=torch.ones(1)).trace, strong_zero=False).whole
    assert find_fault(step, state, xs=torch.ones(1), backend=backend, run_kernels=False) is None


@pytest.mark.long
@pytest.mark.parametrize("n", [13, 67])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("first", range(0, len(FORMS), 8))
@pytest.mark.omit(
    when=lambda fused, n: fused.interpreted and n > 13, because="too many programs to interpret"
)
def test_kernels_compute_each_form(fused, first, dtype, n):
    names = list(FORMS)[first : first + 8]
    fields = (with_ties(n, device=fused.device).detach().to(dtype) for _ in names)
    assert_forms_match({k: u.requires_grad_() for k, u in zip(names, fields, strict=True)}, fused)


@pytest.mark.parametrize(
    "names", [["max"], pytest.param(list(MAXIMA), marks=pytest.mark.long)], ids=["max", "all"]
)
def test_kernels_treat_ties_and_nans_as_pytorch_does(fused, names):
    for specials in [(), (math.nan,), (math.inf, -math.inf)]:
        state = {name: with_ties(37, *specials, device=fused.device) for name in names}
        assert_forms_match(state, fused)


@pytest.mark.long
@pytest.mark.parametrize("first", range(0, len(FORMS), 8))
def test_forms_under_vmap_and_jvp(first):
    names = list(FORMS)[first : first + 8]
    batch = {name: torch.stack([with_ties(13), with_ties(13)]).detach() for name in names}
    tangents = {name: torch.randn_like(u) for name, u in batch.items()}

    def transformed(solve, **options):
        def ys(state):
            return solve(step_of(names), state, None, steps=1, **options)[1]

        return torch.vmap(lambda u, t: torch.func.jvp(ys, (u,), (t,)))(batch, tangents)

    torch.testing.assert_close(transformed(revstep.scan, backend="c"), transformed(plain_scan))


def run_maxima_and_steps():
    step = lambda u: red_black(u) / u.flatten().max() - u.amax(1, True)  # noqa: E731
    loop(step, leaf(3, 11, 23), steps=1, backend="triton").sum().backward()


@pytest.mark.long
@pytest.mark.compiles
def test_maxima_and_steps_compile_for_every_target():
    from tests.harness.compiled import TARGETS, compile_launches

    assert {binary.target for binary in compile_launches(run_maxima_and_steps)} == set(TARGETS)


@pytest.mark.long
@pytest.mark.parametrize("special", [0.0, math.nan])
def test_a_long_maximum_whose_values_are_all_negative(fused, special):
    u = leaf(3, 1031, device=fused.device)
    offset = torch.zeros_like(u)
    offset[1, -2] = special
    step = lambda u: u * (offset - u.exp()).amax(1, True) + (offset - u.exp())[1].max()  # noqa: E731
    assert_fused_matches(lambda solve: solve(step, u, steps=1), (u,), fused)


@pytest.mark.long
def test_strong_zero_guards_a_maximum_that_is_nan():
    u = torch.tensor([[1.0, math.nan, 2], [1, 3, 3]], requires_grad=True)
    step = lambda u: u.amax(1, True).expand(2, 3)  # noqa: E731
    loop(step, u, steps=1, backend="c", strong_zero=True)[1, 0].backward()
    assert u.grad.tolist() == [[0, 0, 0], [0, 0.5, 0.5]]


def four_calls(u):
    return u.sin().cos().sin().cos()


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        (lambda u: u.unfold(-1, 3, 2), "overlap"),
        (lambda u: u.max(-1).indices * u[..., 0], "several results"),
        (lambda u: torch.linalg.norm(u[0], 1), "a matrix's norm"),
        (lambda u: F.interpolate(u, scale_factor=2.01), "whole factor"),
        (lambda u: F.avg_pool1d(u, 2, ceil_mode=True), "ceil_mode"),
        (lambda u: u[:0].sin().sort().values.prod(0), "empty"),
    ],
)
def test_other_forms_stay_in_pytorch(form, reason):
    step = lambda u: u + form(four_calls(u)).sum()  # noqa: E731
    u = leaf(3, 11, 13)
    found = partition(tracing.trace(step, u).trace, strong_zero=False)
    assert found.whole is None
    assert reason in " ".join(map(str, found.unfused.values()))
    assert find_fault(step, u, run_kernels=False) is None


def test_an_input_that_only_empty_tensors_read_gets_a_gradient_of_zeros():
    def step(u, k):
        new = (u * u).sin() + u.roll(1, 0)
        new[:, 1:] += k * (u[:, 1:] - u[:, :-1])
        return new

    u, k = leaf(5, 1), leaf()
    last = revstep.loop(step, u, k, steps=2, backend="c")
    assert torch.autograd.grad(last.sum(), k) == (0,)
