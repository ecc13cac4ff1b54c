"""Ways to move a field's cells about, as people write them. Each keeps the shape (B, 5, n)."""

import functools

import torch
import torch.nn.functional as F

import revstep


def index(u, *values):
    return torch.tensor(values, device=u.device)


def padded(mode, *widths, **options):
    def move(u, p):
        wide, (left, right, top, _) = F.pad(u, widths, mode, **options), widths
        n = u.shape[-1]
        return (
            wide[:, :5, :n] * p + wide[:, top : top + 5, left + right :] - wide[:, -5:, 1 : n + 1]
        )

    return move


def interior(u, p):
    new = u.clone()
    new[:, 1:-1, 1:-1] += (
        p[1:-1, 1:-1] * (u[:, 2:, 1:-1] * u[:, :-2, 1:-1] - u[:, 1:-1, :-2]).tanh()
    )
    new[:, 0] = new[:, 1]
    new[..., -1] = 0.25
    new[0, 2, 3] -= p[0, 0]
    return new


def into_new(u, p):
    new = torch.zeros(u.shape, dtype=u.dtype, device=u.device)
    new[:, 1:] += u[:, :-1] * p[1:]
    new[:, 2][:, 1:3] = u[:, 0, :2]
    ones = torch.ones_like(p)
    ones[1:3] *= u[0, 3:]
    return new * ones


def stale_view(u, p):
    new = u * p
    row = new[:, 1]
    before = row * 2
    new += u.sin()
    row += before
    return new + row[:, None]


def staggered(u, p):
    flux = u.diff(dim=-1) * p[:, 1:]
    return F.pad(flux, (1, 1)).diff() + torch.diff(u, 2, 1, u[:, :1], u[:, -1:])


def stacked(u, p):
    a, b, *rest = u.unbind(1)
    s = torch.stack([a * b, b.roll(1, -1), *rest], 1) * p
    return s + s.sum(1, keepdim=True) * s[:, 1:2] + torch.stack([u, u * p], -1)[..., 1]


def masked(u, p):
    new = u.masked_fill(p > 0.3, 2.0)
    new[u < -0.5] = 0.5
    new[:, p < -0.2] = -1.0
    return new * (p > -1)


def sources(u, p):
    b, i, j = index(u, 0, 0, -1, 0), index(u, 1, 4, 1, 1), index(u, 2, -1, 0, 2)
    new = u.index_put((b, i, j), p[0, :4] * u[b, j % 5, i], accumulate=True)
    return new.index_add(2, index(u, 3, 3, 0), u[..., :3] * p[:, :3])


def hard_sources(u, p):
    new = u.clone()
    new[:, index(u, 1, 3), index(u, 0, 2)] += p[1, :2]
    new[0, [0, 2], [1, 1]] = u[0, 4, :2]
    force = torch.zeros_like(u[0]).index_put_(
        (index(u, 2), index(u, 3)), u[0, 0, 0], accumulate=True
    )
    return new.roll(1, 2) * (1 + force)


def edges(u, p):
    n = u.shape[-1]
    start, end = torch.arange(2 * n, device=u.device) % n, torch.arange(2 * n, device=u.device) // 3
    flow = (u[..., start] - u.index_select(-1, end)).tanh() * p[:, start]
    return u.index_add(-1, end, flow).scatter_add(-1, start.expand(flow.shape), flow)


@functools.cache
def patterns(n, device):
    lengths = torch.arange(n) % 4 + 19 * (torch.arange(n) == 20)
    columns = (torch.arange(int(lengths.sum())) * 5 % n).to(device)
    offsets = F.pad(lengths.cumsum(0), (1, 0))
    return revstep.CSR(offsets, columns, n), revstep.CSR(offsets, ~columns, n, True), columns


def mesh(u, p):
    plain, signed, columns = patterns(u.shape[-1], u.device)
    fixed, varying = p.flatten()[: len(columns)], u[0, 0][columns]
    return plain(u * u, fixed) * signed(u).tanh() + plain(u, varying) + plain(u)


def convolved(u, p):
    w = p.flatten()
    line = F.conv1d(u, w[:15].view(5, 1, 3), w[:5], padding=2, dilation=2, groups=5)
    two = F.conv2d(u[:, None], w[:12].view(2, 1, 3, 2), padding="same").tanh()
    box = F.conv3d(F.pad(u, (1, 0, 0, 1))[None], w[3:7].view(1, 1, 1, 2, 2))[0]
    return line + F.conv2d(two, w[:2].view(1, 2, 1, 1), w[:1])[:, 0] + box


def vectors(u, p):
    d = u[:, :3] * (u[:, :1] > 0)  # some have no length
    lengths = d.norm(dim=1, keepdim=True) + torch.linalg.norm(u, dim=-1)[..., None]
    turned = torch.linalg.cross(F.normalize(u[:, :3]), p[None, 2:], dim=1)
    moments = torch.einsum("qd, bdx -> bqx", p[:, :3], turned)
    return lengths + moments / torch.linalg.vector_norm(u) * torch.norm(u, 2, 0)


def resampled(u, p):
    new = u.flatten(1).roll(2, 1).view_as(u) - u.amax(-1, True)
    new[:, ::2, 1::2] += (u * p)[:, ::2, :-1:2]
    return new + u[..., ::2].repeat_interleave(2, -1)[..., : u.shape[-1]]


MOVES = {
    "constant pad": padded("constant", 1, 2, 2, 0),
    "pad with a value": padded("constant", 1, 1, 1, 1, value=0.7),
    "circular pad": padded("circular", 2, 1, 1, 3),
    "replicate pad": padded("replicate", 3, 1, 0, 2),
    "reflect pad": padded("reflect", 2, 3, 1, 2),
    "cat": lambda u, p: torch.cat([u[..., -2:] * p[:, :2], u[..., 1:-1]], -1).flip(1, 2),
    "transposed": lambda u, p: (u.mT * p.T).roll(1, 1).transpose(1, 2) + u[..., :1] * u[:, -1:],
    "sums": lambda u, p: (u - u.mean()) * (u * p).sum(-1, True).tanh() + u.mean((0, 1)),
    **{
        move.__name__: move
        for move in (interior, into_new, stale_view, staggered, stacked, masked, convolved)
    },
    **{move.__name__: move for move in (sources, hard_sources, edges, mesh, vectors, resampled)},
}

# Each leaves PyTorch something to do.
FOREIGN = {
    "fft": lambda u, p: torch.fft.irfft(torch.fft.rfft(u * p) * 0.5j, u.shape[-1]),
    "matmul": lambda u, p: (u @ p.T).tanh().sort().values @ p,
    "sort": lambda u, p: u.sort(1).values * p + u.amax(-1, True),
    "overlapping": lambda u, p: u * F.pad(u.unfold(1, 3, 1)[..., ::2].sum(-1), (0, 0, 1, 1)),
    "in place": lambda u, p: (u * p).cumprod_(1) * u,
    "moving index": lambda u, p: u + u[:, u[0, :, 0].argmax()][:, None] * (u > 0).cumsum(2),
}
