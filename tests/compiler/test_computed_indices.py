"""Gathers and scatters at indices that depend on the state or on xs."""

import functools

import pytest
import torch
import torch.nn.functional as F

import revstep
from tests.compiler.support import assert_fused_matches
from tests.harness.compiled import TARGETS, compile_launches
from tests.loop.support import leaf, plain_loop, scan

pytestmark = pytest.mark.atomics


def assigned(u, key, value):
    u = u * 1
    u[key] = value
    return u


def spread(index, *shape):
    """Indices below 3, which repeat, in any shape of up to 11 along its last axis."""
    return (index[: shape[-1]] % 3).expand(shape)


# Of a field `u` of 3 × 5 × 7, one index `n`, and 11 indices `i` from −3 to 2.
FORMS = {
    "counter": lambda u, n, i: u[n],
    "counter inside": lambda u, n, i: u[1:, n, ::2],
    "counter beside an integer": lambda u, n, i: u[-1, ..., n],
    "one cell": lambda u, n, i: u[n, n, n + 1],
    "rows": lambda u, n, i: u[i],
    "int32": lambda u, n, i: u[..., i.int()],
    "adjacent": lambda u, n, i: u[:, i[:, None], i[:5]],
    "apart": lambda u, n, i: u[i, :, i],
    "apart by an integer": lambda u, n, i: u[None][:, i[:2], 2, i[2:4]],
    "apart by a counter": lambda u, n, i: u[None, i[:1], n, i[:1]],
    "apart by None": lambda u, n, i: u[:, i[:3], None, i[3:6]],
    "beside a constant": lambda u, n, i: u[torch.arange(3, device=u.device), i[:3]],
    "index_select": lambda u, n, i: u.index_select(-2, i + 3 - (i > 1).long()),
    "index_select of one": lambda u, n, i: torch.index_select(u, 1, n.abs()),
    "gather": lambda u, n, i: u.gather(1, spread(i, 2, 11, 6)),
    "take": lambda u, n, i: u.take(i * 31),
    "embedding": lambda u, n, i: F.embedding(spread(i, 2, 11), u[0]),
    "integers": lambda u, n, i: i[i] + i.index_add(0, i[:3] + 3, i[3:6]),
    "booleans": lambda u, n, i: (u > 0)[i],
    "twice": lambda u, n, i: u.sin()[i[i]][:, i].cos(),
    "index_add": lambda u, n, i: u.index_add(2, spread(i, 7), u * u, alpha=0.5),
    "index_add to zeros": lambda u, n, i: torch.zeros_like(u[0]).index_add_(0, i[:3] % 5, u[:, 1]),
    "scatter_add": lambda u, n, i: u.scatter_add(0, spread(i, 2, 4, 6), u[1:, 1:, 1:]),
    "index_put": lambda u, n, i: u.index_put((i, i.flip(0)), u[0, 0], accumulate=True),
    "assignment": lambda u, n, i: assigned(u, (slice(None), n), u[0, 0].sin()),
    "assignment of a number": lambda u, n, i: assigned(u, (n, 2), 0.5),
}
FORMS_PER_STEP = 9


def inputs(device):
    index = torch.tensor([2, -3, 0, 1, -1, 2, -2, 0, 0, 1, -3], device=device)
    return leaf(3, 5, 7, device=device), torch.tensor(-2, device=device), index


@pytest.mark.parametrize("first", range(0, len(FORMS), FORMS_PER_STEP))
def test_each_form(fused, first):
    names = list(FORMS)[first : first + FORMS_PER_STEP]
    state = inputs(fused.device)

    def step(state, _):
        return state, {name: FORMS[name](*state) for name in names}

    def run(solve):
        return solve(step, state, None, steps=1)

    assert_fused_matches(run, state[:1], fused, scan, pick=lambda result: result[1])


def particles(state, table):
    """They deposit on a grid, and feel it where they are."""
    x, n = state
    cell = (x.abs() * 3).long() % 7
    density = torch.zeros_like(table[0]).index_add(0, cell, x.tanh())
    return x + 0.1 * (density * table[n])[cell] + 0.1 * table[1, cell], (n + 1) % 3


@pytest.mark.parametrize("tape", [None, revstep.Tape(slots=2)], ids=["whole", "2 slots"])
def test_particles(fused, tape):
    x, table = leaf(37, device=fused.device), leaf(3, 7, device=fused.device)

    def run(solve):
        return solve(particles, (x, torch.tensor(0, device=fused.device)), table, steps=4)

    assert_fused_matches(run, [x, table], fused, tape=tape)


def test_transforms(fused):
    xs, tables = (leaf(*shape, device=fused.device).detach() for shape in [(2, 5), (2, 3, 7)])

    def results(solve):
        def last(x, table):
            start = torch.tensor(0, device=fused.device)
            return solve(particles, (x, start), table, steps=2)[0]

        gradient = torch.func.grad(lambda *args: last(*args).sin().sum(), (0, 1))
        return (
            torch.func.jvp(gradient, (xs[0], tables[0]), (xs[1], tables[1])),
            torch.func.vmap(gradient)(xs, tables),
            torch.func.vmap(last, (0, None))(xs, tables[0]),
        )

    ours = results(functools.partial(revstep.loop, backend=fused.backend))
    torch.testing.assert_close(ours, results(plain_loop))


def run_particles():
    for dtype in (torch.float32, torch.float64):
        state = leaf(211, dtype=dtype), torch.tensor(0)
        last, _ = revstep.loop(particles, state, leaf(3, 7, dtype=dtype), steps=1, backend="triton")
        last.sum().backward()


@pytest.mark.compiles
@pytest.mark.parametrize(
    "gpu", [pytest.param(t, marks=[pytest.mark.long] * (t != "sm_90")) for t in TARGETS]
)
def test_particles_compile(gpu):
    assert compile_launches(run_particles, targets=[gpu])


def test_sums_are_the_same_on_any_count_of_threads():
    x, table = leaf(100_003), leaf(3, 7)
    results = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        last, _ = revstep.loop(particles, (x, torch.tensor(0)), table * 1e-4, steps=3, backend="c")
        results.append((last, *torch.autograd.grad(last.sin().sum(), (x, table))))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("bad", [7, -8, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize("writes", [False, True], ids=["read", "write"])
@pytest.mark.omit(when=lambda fused: fused.device == "cuda", because="it would end the context")
def test_a_bad_index_raises(fused, writes, bad):
    """Along the last axis, 7 would be a cell of the next row."""

    def step(u, n):
        return (assigned(u, (1, n), 2.0) if writes else u + u[1, n]), None

    indices = torch.tensor([0, 1, 2, bad, 3])
    with pytest.raises(IndexError, match="the step computed it"):
        revstep.scan(step, leaf(3, 7), indices, backend=fused.backend)


def test_a_negative_index_is_bad_where_pytorch_says_so():
    step = lambda u, n: (u + u.index_select(0, n), None)  # noqa: E731
    with pytest.raises(IndexError, match="the step computed it"):
        revstep.scan(step, leaf(7), torch.tensor([0, 1, 2, -1]), backend="c")


def test_under_vmap_a_bad_index_does_not_reach_the_next_entry():
    def last(u):
        return revstep.scan(lambda u, n: (u + u[n], None), u, torch.tensor([0, 1, 7]), backend="c")[
            0
        ]

    with pytest.raises(IndexError, match="the step computed it"):
        torch.func.vmap(last)(torch.randn(2, 7))


def test_a_known_step_does_not_index_by_unwritten_memory(capsys):
    def step(u):
        print("called")
        return u + u[(u * 0).long()]

    u = leaf(5)
    revstep.loop(step, u, steps=3, backend="c")
    capsys.readouterr()
    torch.use_deterministic_algorithms(True)  # placeholders then hold NaN
    try:
        revstep.loop(step, u, steps=3, backend="c")
    finally:
        torch.use_deterministic_algorithms(False)
    assert capsys.readouterr().out == "called\n"


def test_assigning_at_indices_that_may_repeat_is_left_to_pytorch():
    step = lambda s: (assigned(s[0], s[2], 1.0), *s[1:])  # noqa: E731
    assert "undefined if two are equal" in revstep.explain(step, inputs("cpu"), steps=1).unfused


@pytest.mark.parametrize(("padding", "aligned"), [("zeros", False), ("border", True)])
@pytest.mark.parametrize("sizes", [(5, 9), (3, 2, 5)], ids=["2-D", "3-D"])
def test_grid_sample(fused, sizes, padding, aligned):
    """Some points lie outside, and some on a cell or a border."""
    field = leaf(2, 3, *sizes, device=fused.device)
    grid = leaf(2, *[3] * (len(sizes) - 1), 7, len(sizes), device=fused.device)
    with torch.no_grad():
        grid[0, ..., :3, :] = grid[0, ..., :3, :].round()

    def step(state, _):
        return state, F.grid_sample(*state, padding_mode=padding, align_corners=aligned)

    def run(solve):
        return solve(step, (field, grid), None, steps=1)

    assert_fused_matches(run, [field, grid], fused, scan, pick=lambda result: result[1])
