"""What a Hessian-vector product, a tangent and a batch cost, beside a gradient."""

import pytest
import torch
from torch.func import grad, jvp, vmap

import revstep
import shallow_water
from revstep.check import workload
from tests.loop.support import plain_loop


def advection(loop, steps):
    c, speed, kappa = (t.detach() for t in workload.inputs(256, torch.float64, "cpu"))

    def loss(u):
        if loop is None:
            return revstep.advection_diffusion(c, u, kappa, workload.DT, steps).square().sum()
        return loop(workload.plain_step, c, u, kappa, workload.DT, steps=steps).square().sum()

    return loss, speed * (c - 0.2)


def water(loop, steps):
    state, floor = shallow_water.basin(256, "cpu")
    return (
        lambda floor: loop(shallow_water.step, state, floor, steps=steps)[0].square().sum(),
        floor,
    )


def by_autograd(loss, x, twice):
    (gradient,) = torch.autograd.grad(loss(x := x.detach().requires_grad_()), x, create_graph=twice)
    return torch.autograd.grad(gradient, x, x.detach().cos())[0] if twice else gradient


WAYS = {
    "gradient": lambda loss, x: by_autograd(loss, x, False),
    "Hv, create_graph": lambda loss, x: by_autograd(loss, x, True),
    "Hv, jvp of grad": lambda loss, x: jvp(grad(loss), (x,), (x.cos(),))[1],
    "Hv, grad of jvp": lambda loss, x: grad(lambda y: jvp(loss, (y,), (x.cos(),))[1])(x),
    "jvp": lambda loss, x: jvp(loss, (x,), (x.cos(),))[1],
    "vmap of grad, 2": lambda loss, x: vmap(grad(loss))(torch.stack([x, 0.9 * x])),
}
PROBLEMS = {
    "advection_diffusion": (advection, None),
    "its step through loop": (advection, revstep.loop),
    "shallow water": (water, revstep.loop),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", PROBLEMS)
def test_transform(compare, name, way):
    problem, loop = PROBLEMS[name]
    actual, expected = (WAYS[way](*problem(solve, 10)) for solve in (loop, plain_loop))
    assert (actual - expected).norm() < 1e-3 * expected.norm()
    case = problem(loop, 300)
    compare(f"{name}, 256^2 x 300", way, lambda: WAYS[way](*case), 9)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["its step through loop", "shallow water"])
def test_plain_loop(compare, name, way):
    """A tenth of the steps, as the graphs of a second derivative would not fit in memory."""
    case = PROBLEMS[name][0](plain_loop, 30)
    label = f"{way}, plain loop (10 x 30 steps)"
    compare(f"{name}, 256^2 x 300", label, lambda: WAYS[way](*case), 3, per=0.1)
