"""Five small simulators, each written with the habits of a public one, and with none of its code.

| Model | In the manner of | Habits |
|---|---|---|
| `Maxwell` | flaport/fdtd | parts that refer to their grid; a Python clock; a list of readings |
| `Channel` | lettucecfd/lettuce | `einsum` with ellipses; NumPy's integers; a Python counter |
| `Molecules` | torchmd/torchmd | a check for NaN; `zero_` and `index_add_`; selection by masks |
| `SpikingNet` | jeshraghian/snntorch | buffers that are shaped at the first call |
| `WaveCell` | fancompute/wavetorch | a hand-written backward; branches on buffers |

Each is made from a size. It has `learned`, the tensors to differentiate by, `step`, to be called
with each entry of `inputs(steps)` if that is not None, and `fields()`, its state.
"""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


def curl(field, forward):
    result = torch.zeros(field.shape)
    for axis in range(3):
        low, high = [slice(None)] * 3, [slice(None)] * 3
        low[axis], high[axis] = slice(None, -1), slice(1, None)
        at = low if forward else high
        a, b = (axis + 1) % 3, (axis + 2) % 3
        result[(*at, b)] += field[(*high, a)] - field[(*low, a)]
        result[(*at, a)] -= field[(*high, b)] - field[(*low, b)]
    return result


class Absorber:
    def __init__(self, grid, depth):
        self.grid = grid
        self.where = (slice(None, depth), slice(None), slice(None))
        self.memory = torch.zeros(depth, *grid.E.shape[1:])
        self.correction = torch.zeros_like(self.memory)
        self.decay = torch.linspace(0.5, 0.9, depth)[:, None, None, None].expand_as(self.memory)

    def before(self):
        self.memory *= self.decay
        h = self.grid.H[(*self.where, 1)]
        self.memory[1:, :, :, 0] += (h[1:] - h[:-1]) * (self.decay[1:, :, :, 0] - 1)
        self.correction[..., 2] = self.memory[..., 0] - self.memory[..., 1]

    def after(self):
        self.grid.E[self.where] += self.grid.courant * self.correction


class Periodic:
    def __init__(self, grid):
        self.grid = grid

    def before(self):
        pass

    def after(self):
        self.grid.E[:, 0, :, :] = self.grid.E[:, -1, :, :]


class Antenna:
    def __init__(self, grid):
        self.grid = grid
        self.cells = [(5, 2, 0), (6, 3, 0), (7, 4, 0)]
        self.profile = torch.tensor([0.2, 0.6, 0.2], requires_grad=True)

    def emit(self):
        values = self.profile * math.sin(2 * math.pi * self.grid.elapsed / 15 + 0.3)
        for (i, j, k), value in zip(self.cells, values, strict=True):
            self.grid.E[i, j, k, 2] += value


class Maxwell:
    def __init__(self, n):
        self.courant = 0.5
        self.E, self.H = torch.zeros(n, n + 2, 1, 3), torch.zeros(n, n + 2, 1, 3)
        self.slowness = (1 - 0.3 * torch.rand(self.E.shape)).requires_grad_()
        self.elapsed, self.readings = 0, []
        self.boundaries = [Absorber(self, 4), Periodic(self)]
        self.sources = [Antenna(self)]
        self.learned = [self.slowness, self.sources[0].profile]

    def step(self):
        for boundary in self.boundaries:
            boundary.before()
        self.E += self.courant * self.slowness * curl(self.H, forward=False)
        for boundary in self.boundaries:
            boundary.after()
        for source in self.sources:
            source.emit()
        self.H -= self.courant * curl(self.E, forward=True)
        self.elapsed += 1
        self.readings.append(self.E[[8, 9], [3, 4], [0, 0]])

    def inputs(self, steps):
        return None

    def fields(self):
        return [self.E, self.H, torch.stack(self.readings)]


class Channel:
    directions = np.array([(x, y) for x in (0, 1, -1) for y in (0, 1, -1)])
    opposite = [0, 2, 1, 6, 8, 7, 3, 5, 4]  # noqa: RUF012

    def __init__(self, n):
        self.e = torch.tensor(self.directions, dtype=torch.get_default_dtype())
        self.w = 4 / 9 / 4 ** self.e.abs().sum(1)
        self.cs = torch.tensor(3**-0.5)
        self.tau = torch.tensor(0.7, requires_grad=True)
        self.inflow = torch.tensor([0.05, 0.0], requires_grad=True)
        self.solid = torch.rand(n, n + 2) < 0.1
        self.inlet = torch.zeros(n, n + 2, dtype=torch.bool)
        self.inlet[0] = True
        self.leaving = np.flatnonzero(self.directions[:, 0] == 1)
        self.f = self.equilibrium(torch.ones(1, n, n + 2), 0.02 * torch.randn(2, n, n + 2))
        self.i = 0
        self.reporters = []
        self.learned = [self.tau, self.inflow]

    def density(self, f):
        return torch.sum(f, dim=0)[None, ...]

    def velocity(self, f):
        return torch.einsum("qd,q...->d...", [self.e, f]) / self.density(f)

    def equilibrium(self, rho, u):
        along = torch.tensordot(self.e, u, dims=1) / self.cs**2
        speed = torch.einsum("d...,d...->...", [u, u]) / self.cs**2
        return torch.einsum("q,q...->q...", [self.w, rho * (1 + along + (along**2 - speed) / 2)])

    def stream(self, f):
        for q in range(1, self.e.shape[0]):
            f[q] = torch.roll(f[q], shifts=tuple(self.directions[q]), dims=tuple(np.arange(2)))
        return f

    def outlet(self, f):
        u = self.velocity(f)
        wall = 1.5 * u[:, -1, :] - 0.5 * u[:, -2, :]
        along = torch.einsum("dc,cx->dx", self.e[self.leaving], wall) / self.cs**2
        even = 2 + along**2 - (torch.norm(wall, dim=0) / self.cs) ** 2
        weight = self.w[self.leaving].view(1, -1).t() * self.density(f)[0, -1, :]
        f[np.array(self.opposite)[self.leaving], -1, :] = weight * even - f[self.leaving, -1, :]
        return f

    def step(self):
        self.i += 1
        f = self.stream(self.f)
        relaxed = f - 1.0 / self.tau * (f - self.equilibrium(self.density(f), self.velocity(f)))
        f = torch.where(self.solid, f, relaxed)
        f = torch.where(self.solid, f[self.opposite], f)
        entering = self.equilibrium(torch.ones(1), self.inflow)
        entering = torch.einsum("q...,q...->q...", [entering, torch.ones_like(f)])
        self.f = self.outlet(torch.where(self.inlet, entering, f))
        for report in self.reporters:
            report(self.i, self.f)

    def inputs(self, steps):
        return None

    def fields(self):
        return [self.f]


class Molecules:
    def __init__(self, n):
        sites = torch.cartesian_prod(*[torch.arange(math.ceil(n ** (1 / 3)))] * 3)[:n]
        self.pos = (1.2 * sites + 0.05 * torch.rand(n, 3))[None]
        self.vel, self.forces = 0.1 * torch.randn(1, n, 3), torch.zeros(1, n, 3)
        self.box = 1.2 * (sites.max() + 1) * torch.eye(3)[None]
        self.masses = 1 + torch.rand(n, 1)
        self.kinds = torch.arange(n) % 2
        self.bonds = torch.arange(n - n % 2).view(-1, 2)
        self.pairs = torch.triu_indices(n, n, 1).T
        self.spring = torch.tensor([3.0, 1.1], requires_grad=True)
        self.depth = torch.tensor([[1.0, 0.8], [0.8, 0.6]], requires_grad=True)
        self.switch, self.cutoff, self.dt = 1.4, 1.9, 0.004
        self.learned = [self.spring, self.depth]

    def separations(self, pos, pairs, box):
        apart = pos[pairs[:, 0]] - pos[pairs[:, 1]]
        if not torch.all(box == 0):
            apart = apart - box.unsqueeze(0) * torch.round(apart / box.unsqueeze(0))
        r = torch.norm(apart, dim=1)
        return r, apart / r.unsqueeze(1)

    def lennard_jones(self, r):
        kinds = self.kinds[self.pairs]
        depth = self.depth[kinds[:, 0], kinds[:, 1]]
        sixth = (1 / r) ** 6
        energy = depth * (sixth * sixth - sixth)
        slope = depth * (6 * sixth - 12 * sixth * sixth) / r
        far = r > self.switch
        t = ((r[far] - self.switch) / (self.cutoff - self.switch)).clamp(max=1)
        fade = 1 - t * t * (3 - 2 * t)
        slope[far] = fade * slope[far] + energy[far] * 6 * t * (t - 1) / (self.cutoff - self.switch)
        energy[far] = energy[far] * fade
        return energy, slope

    def compute(self, pos, forces):
        if torch.any(torch.isnan(pos)):
            raise RuntimeError("an atom has been lost")
        total = torch.zeros(1, device=pos.device).type(pos.dtype)
        forces.zero_()
        for i in range(pos.shape[0]):
            box = self.box[i][torch.eye(3).bool()]
            r, unit = self.separations(pos[i], self.bonds, box)
            stretch = r - self.spring[1]
            terms = [(self.bonds, unit, self.spring[0] * stretch**2, 2 * self.spring[0] * stretch)]
            r, unit = self.separations(pos[i], self.pairs, box)
            terms.append((self.pairs, unit, *self.lennard_jones(r)))
            for pairs, unit, energy, slope in terms:
                total += energy.sum()
                forces[i].index_add_(0, pairs[:, 0], -unit * slope[:, None])
                forces[i].index_add_(0, pairs[:, 1], unit * slope[:, None])
        return total

    def step(self):
        self.vel += 0.5 * self.dt * self.forces / self.masses
        self.pos += self.dt * self.vel
        energy = self.compute(self.pos, self.forces)
        self.vel += 0.5 * self.dt * self.forces / self.masses
        return energy

    def inputs(self, steps):
        return None

    def fields(self):
        return [self.pos, self.vel]


class Arctangent(torch.autograd.Function):
    @staticmethod
    def forward(ctx, excess, width):
        ctx.save_for_backward(excess)
        ctx.width = width
        return (excess > 0).float()

    @staticmethod
    def backward(ctx, grad):
        (excess,) = ctx.saved_tensors
        return ctx.width / (1 + (torch.pi * ctx.width * excess).pow_(2)) * grad.clone(), None


class Tent(torch.autograd.Function):
    @staticmethod
    def forward(ctx, excess, width):
        ctx.save_for_backward(excess)
        ctx.width = width
        return (excess > 0).float()

    @staticmethod
    def backward(ctx, grad):
        (excess,) = ctx.saved_tensors
        grad = grad.clone() * ctx.width
        grad[excess >= 0] = -grad[excess >= 0]
        return grad, None


class Neurons(nn.Module):
    def __init__(self, surrogate):
        super().__init__()
        self.leak = nn.Parameter(torch.tensor(0.8))
        self.register_buffer("threshold", torch.tensor(1.0))
        self.register_buffer("voltage", torch.zeros(1))
        self.fire = lambda excess: surrogate.apply(excess, 0.5)

    def forward(self, current, voltage=None):
        if not voltage == None:  # noqa: E711, SIM201
            self.voltage = voltage
        if self.voltage.shape != current.shape:
            self.voltage = torch.zeros_like(current, device=self.voltage.device)
        self.reset = self.fire(self.voltage - self.threshold).clone().detach()
        self.voltage = self.leak.clamp(0, 1) * self.voltage + current - self.reset * self.threshold
        return self.fire(self.voltage - self.threshold).to(current.dtype)


class SpikingNet:
    def __init__(self, n):
        self.n = n
        self.step = nn.Sequential(
            nn.Linear(5, n), Neurons(Arctangent), nn.Linear(n, 3), Neurons(Tent)
        )
        self.learned = list(self.step.parameters())

    def inputs(self, steps):
        return 3 * torch.rand(steps, 7, 5)

    def fields(self):
        return [self.step[1].voltage, self.step[3].voltage]


def laplacian(u, h):
    stencil = torch.tensor([[0.0, 1.0, 0.0], [1.0, -4.0, 1.0], [0.0, 1.0, 0.0]])
    return F.conv2d(u.unsqueeze(1), h ** (-2) * stencil[None, None], padding=1).squeeze(1)


class Leapfrog(torch.autograd.Function):
    @staticmethod
    def forward(ctx, damping, speed, now, before, dt, h):
        ctx.save_for_backward(damping, speed, now, before, dt, h)
        pushed = 2 * now + torch.mul((dt * speed).pow(2), laplacian(now, h))
        return (pushed + (damping * dt - 1) * before) * (1 + damping * dt).pow(-1)

    @staticmethod
    def backward(ctx, grad):
        damping, speed, now, before, dt, h = ctx.saved_tensors
        grads = [None] * 6
        scale = (1 + damping * dt).pow(-1)
        grad = grad * scale
        if ctx.needs_input_grad[0]:
            pushed = 2 * (now - before) + (dt * speed).pow(2) * laplacian(now, h)
            grads[0] = -dt * scale * pushed * grad
        if ctx.needs_input_grad[1]:
            grads[1] = 2 * dt.pow(2) * speed * laplacian(now, h) * grad
        if ctx.needs_input_grad[2]:
            grads[2] = 2 * grad + laplacian((dt * speed).pow(2) * grad, h)
        if ctx.needs_input_grad[3]:
            grads[3] = (damping * dt - 1) * grad
        return tuple(grads)


class WaveCell(nn.Module):
    def __init__(self, n):
        super().__init__()
        constants = {"dt": 0.5, "h": 1.0, "kerr": 0.01, "saturation": 0.1, "x": 3, "y": 4}
        for name, value in constants.items():
            self.register_buffer(name, torch.tensor(value))
        self.register_buffer("probes", torch.tensor([[5, 6], [2, 7]]))
        self.register_buffer("damping", 0.1 * torch.rand(n, n + 2))
        self.design = nn.Parameter(torch.rand(n, n + 2))
        self.now, self.before = torch.zeros(3, n, n + 2), torch.zeros(3, n, n + 2)
        self.learned = [self.design]

    @property
    def density(self):
        blurred = F.conv2d(self.design[None, None], torch.ones(1, 1, 3, 3) / 9, padding=1)
        return torch.sigmoid(4 * blurred.squeeze() - 2)

    def step(self, x):
        device = "cuda" if next(self.parameters()).is_cuda else "cpu"
        rho = self.density.to(device)
        damping, speed = self.damping, 1 - 0.3 * rho
        if self.saturation > 0:
            damping = damping + rho * self.saturation / (1 + torch.abs(self.now).pow(2))
        if self.kerr != 0:
            speed = speed + rho * self.kerr * self.now.pow(2)
        new = Leapfrog.apply(damping, speed, self.now, self.before, self.dt, self.h)
        new[:, self.x, self.y] = new[:, self.x, self.y] + self.dt**2 * x.squeeze(-1)
        self.now, self.before = new, self.now
        return torch.stack([new[:, i, j].pow(2) for i, j in self.probes], dim=-1)

    def inputs(self, steps):
        return torch.randn(steps, 3, 1)

    def fields(self):
        return [self.now, self.before]
