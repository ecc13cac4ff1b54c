"""Hypothesis strategies: moves of a tensor's cells with their index maps, and whole steps."""

from typing import NamedTuple

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import revstep
from revstep.compiler.ir import index_map
from revstep.compiler.ir.index_map import AxisMap, Segment


def seeded(examples):
    """Settings for the same examples in every run."""
    return hypothesis.settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )


def quick_and_long(quick, long, parts):
    """Parameters (seed, examples): one quick case, and `long` examples in parts for test-long."""
    slow = [pytest.param(1 + i, long // parts, marks=pytest.mark.long) for i in range(parts)]
    return pytest.mark.parametrize(("seed", "examples"), [(0, quick), *slow])


def for_examples(strategy, seed, examples, check):
    """Call `check` on so many examples, which the seed decides."""
    settings = hypothesis.settings(seeded(examples), derandomize=False)
    hypothesis.seed(seed)(settings(hypothesis.given(strategy)(check)))()


def shapes(least_rank=0):
    return st.lists(st.sampled_from([1, 2, 3, 5, 7]), min_size=least_rank, max_size=3).map(tuple)


class Move(NamedTuple):
    """The same movement twice: as an index map, and in PyTorch."""

    map: index_map.IndexMap | None
    apply: object
    shape: tuple


@st.composite
def moves(draw, shape):
    """A Move of a tensor of this shape, which has at least one axis."""
    axis = draw(st.integers(0, len(shape) - 1))
    n = shape[axis]
    kinds = ["roll", "window", "flip", "edge", "permute", "broadcast", "step", "repeat", "spread"]
    kind = draw(st.sampled_from(kinds))
    if kind == "permute":
        order = draw(st.permutations(range(len(shape))))
        new = tuple(shape[a] for a in order)
        axes = [AxisMap(a, (Segment(0, shape[a], 0, 1),)) for a in order]
        return Move(index_map.normalized(shape, new, axes), lambda t: t.permute(order), new)
    if kind == "broadcast":
        new = (*draw(st.sampled_from([(), (2,)])), *(3 if m == 1 else m for m in shape))
        return Move(index_map.broadcast(shape, new), lambda t: t.expand(new), new)
    if kind == "window":
        first, length = draw(st.integers(-3, n)), draw(st.integers(1, n + 3))
        new = index_map.resized(shape, [axis], length)

        def apply(t):
            return F.pad(t.movedim(axis, -1), (9, n + 3))[..., 9 + first :][..., :length].movedim(
                -1, axis
            )

        return Move(index_map.window(shape, {axis: (first, length)}), apply, new)
    if kind == "spread":  # the transpose of a slice with a step
        start, period = draw(st.integers(0, 3)), draw(st.integers(2, 4))
        new = index_map.resized(shape, [axis], start + n * period)
        places = torch.arange(start, new[axis], period)
        changes = {axis: (new[axis], [Segment(start, new[axis], 0, 1, period)])}
        mapping = index_map.along_axes(shape, changes)
        return Move(mapping, lambda t: t.new_zeros(new).index_add(axis, places, t), new)
    if kind == "step":
        first, step = draw(st.integers(0, n - 1)), draw(st.integers(2, 5))
        indices = list(range(first, n, step))
        segments = [Segment(0, len(indices), first, step)]
    elif kind == "repeat":
        copies = draw(st.integers(2, 3))
        segments = [Segment(copy, n * copies, 0, 1, copies) for copy in range(copies)]
        indices = [i // copies for i in range(n * copies)]
    elif kind == "roll":
        split = draw(st.integers(0, n - 1))
        segments = [Segment(0, split, n - split, 1), Segment(split, n, 0, 1)]
        indices = [(i - split) % n for i in range(n)]
    elif kind == "flip":
        segments, indices = [Segment(0, n, n - 1, -1)], list(range(n))[::-1]
    else:  # the first cell repeated, and a mirror image behind
        copies = draw(st.integers(1, 3))
        mirror = Segment(copies + n, copies + 2 * n, n - 1, -1)
        segments = [Segment(0, copies), Segment(copies, copies + n, 0, 1), mirror]
        indices = [0] * copies + list(range(n)) + list(range(n))[::-1]
    mapping = index_map.along_axes(shape, {axis: (len(indices), segments)})
    new = index_map.resized(shape, [axis], len(indices))
    return Move(mapping, lambda t: t.index_select(axis, torch.tensor(indices)), new)


@st.composite
def chains(draw):
    """A shape, and some Moves in a row."""
    source = shape = draw(shapes(least_rank=1))
    chain = []
    for _ in range(draw(st.integers(1, 4))):
        chain.append(draw(moves(shape)))
        shape = chain[-1].shape
    return source, chain


# Whole steps are written as source, so that a failure prints a program that can be pasted. In a
# template, a, b and c are earlier values, which all have the grid's shape, and p is a parameter
# that broadcasts to it. `axis` has length n, and i is an index along it.
_POINTWISE = [
    "{a} * {b}",
    "{a} - 0.5 * {b}",
    "{a} * p + dt * {b}",
    "{a} / (1 + {b} * {b})",
    "torch.where({a} > 0.1, {b}, {c})",
    "torch.maximum({a}, 0.9 * {b} + 0.01) + {c}.abs()",
    "{a}.tanh() + {b}",
    "({a} * {b}).sin() * ({c} * {c} + 1).sqrt()",
    "({a} + {b}).clamp(-0.7, 0.6)",
    "{a} * {c}.detach()",
    "{a} * (({b} > 0) & ~({c} < 0.2)).roll(1, {axis})",
    "torch.lerp({a}, {b}, {c}.sigmoid())",
]
_MOVEMENTS = [
    "{a}.roll({shift}, {axis}) * {b}",
    "{a}.roll({shift}, {axis}) - {a}.roll(-1, {axis})",
    "{a}.flip({axis}) + {b}",
    "pad({a}, {axis}, 2, 1, 'constant').narrow({axis}, {i} % 4, {n}) * {b}",
    "pad({a}, {axis}, 1, 2, 'replicate').narrow({axis}, {i} % 4, {n}) + {b}",
    "pad({a} * {b}, {axis}, 1, 1, 'circular').diff(2, {axis})",
    "torch.cat([{a}.narrow({axis}, {i}, 1), {b}], {axis}).narrow({axis}, 0, {n})",
    "{a} * {b}.narrow({axis}, {i}, 1)",
    "{a} + {b}.mean({axis}, keepdim=True).tanh()",
    "{a} * ({b} * p).mean()",
    "(torch.stack([{a}, {b}], {axis}) * 2).tanh().select({axis}, {i} % 2) + {c}",
    "assigned({a}, {axis}, {i}, {b} * {c})",
    "{a}.transpose(0, {axis}).roll(1, -1).transpose(0, {axis}) + {b}",
    "{a} - {b}.amax({axis}, keepdim=True) * {c}.min()",
    "{a} + {b}.max({axis}, keepdim=True).values * ({c} > 0).any({axis}, keepdim=True)",
    "{a} * {b}.tanh().prod({axis}, keepdim=True) + {c}",
    "{a}.flatten().roll({shift}).reshape({b}.shape) * {b}",
    "{a}.repeat_interleave(3, {axis}).narrow({axis}, {i}, {n}) + {b}",
    "every({a}.repeat_interleave(2, {axis}).roll({shift}, {axis}), {axis}, 1, 2) * {b}",
    "added({a}, {axis}, {i}, 2 + {i} % 2, {b} * {c})",
]
# They need an axis of more than one cell.
_INDEXED = [
    "{a}.index_select({axis}, scrambled({n})) * {b}",
    "{a}.index_add({axis}, scrambled({n})[:2], {b}.narrow({axis}, 0, 2))",
    "csr({n})({a}.movedim({axis}, -1)).movedim(-1, {axis}) * 0.5",
    "csr({n})({a}.movedim({axis}, -1), weights[: 2 * {n}]).movedim(-1, {axis})",
]


def _pad(u, axis, before, after, mode):
    moved = u.movedim(axis, -1)
    if moved.ndim < 3:
        return F.pad(moved[None], (before, after), mode)[0].movedim(-1, axis)
    return F.pad(moved, (before, after), mode).movedim(-1, axis)


def _assigned(u, axis, first, values):
    new = u.clone()
    length = u.shape[axis] - first
    new.narrow(axis, first, length).copy_(values.narrow(axis, 0, length))
    return new


def _every(u, axis, first, step):
    return u[(slice(None),) * axis + (slice(first, None, step),)]


def _added(u, axis, first, step, values):
    new = u.clone()
    _every(new, axis, first, step).add_(_every(values, axis, first, step))
    return new


class Program(NamedTuple):
    """A step for `scan`, as source, and the shapes of what it is given."""

    source: str
    grid: tuple
    leaves: int
    x_shape: tuple
    p_shape: tuple
    frozen: tuple  # which of the state's leaves, xs, p and the weights need no gradient

    def __repr__(self):
        return f"{self._replace(source='')._asdict()}\n{self.source}"

    def build(self, steps, device="cpu", dtype=torch.float64):
        """The step, its state, xs and arguments, and the tensors that need a gradient."""
        generator = torch.Generator().manual_seed(0)
        sizes = [*[self.grid] * self.leaves, (steps, *self.x_shape), self.p_shape, (74,)]
        tensors = [torch.randn(size, generator=generator).to(device, dtype) for size in sizes]
        wanted = [t.requires_grad_() for i, t in enumerate(tensors) if i not in self.frozen]
        *state, xs, p, weights = tensors
        gathers = {}
        for n in set(self.grid) - {1}:
            offsets = [0, 0, *range(4, 2 * n + 1, 2)]
            gathers[n] = revstep.CSR(offsets, [j * 5 % n for j in range(2 * n)], n).to(device)
        scope = {
            "torch": torch,
            "pad": _pad,
            "assigned": _assigned,
            "every": _every,
            "added": _added,
            "scrambled": lambda n: torch.arange(n, device=device) ** 2 % n,
            "csr": gathers.__getitem__,
            "weights": weights,
        }
        exec(self.source, scope)
        return scope["step"], tuple(state), xs, (p, 0.3), wanted


@st.composite
def programs(draw, lengths=(1, 2, 3, 5, 8, 13, 37), most_lines=12):
    """A Program that fuses whole."""
    grid = tuple(draw(st.lists(st.sampled_from(lengths), min_size=1, max_size=3)))
    leaves = draw(st.integers(1, 3))

    def broadcastable():
        return tuple(draw(st.sampled_from([1, n])) for n in grid)[draw(st.integers(0, len(grid))) :]

    lines = [f"v{i} = state[{i}]{' + x' if i == 0 else ''}" for i in range(leaves)]
    for number in range(leaves, leaves + draw(st.integers(2, most_lines))):
        axis = draw(st.integers(0, len(grid) - 1))
        n = grid[axis]
        template = draw(st.sampled_from(_POINTWISE + _MOVEMENTS + (_INDEXED if n > 1 else [])))
        earlier = st.integers(max(0, number - 4), number - 1).map("v{}".format)
        fields = {"a": f"v{number - 1}", "b": draw(earlier), "c": draw(earlier)}
        fields |= {"i": draw(st.integers(0, n - 1)), "shift": draw(st.sampled_from([1, -2, 7]))}
        lines.append(f"v{number} = {template.format(axis=axis, n=n, **fields)}")
    last = len(lines) - 1
    after = "".join(f"0.5 * state[{i}] + v{last - i}.tanh(), " for i in range(leaves))
    lines.append(f"return ({after}), v{draw(st.integers(0, last))}")
    source = "\n    ".join(["def step(state, x, p, dt):", *lines])
    frozen = draw(st.sets(st.integers(1, leaves + 2)))
    return Program(source, grid, leaves, broadcastable(), broadcastable(), tuple(sorted(frozen)))
