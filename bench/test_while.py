"""Shallow water with a CFL step, run to a final time: `while_loop` beside its alternatives."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import revstep
import shallow_water
from bench import measure
from tests.loop.support import plain_while

COURANT, DRAG, SLOTS = 0.4, 0.002, 30

# The cells along a side, and the final time.
CASES = {"64²": (64, 350.0), "128²": (128, 350.0), "256²": (256, 150.0)}
OURS = ("while_loop", "loop, given the count")


def step(state, floor, end):
    height, u, v, t = state
    depth = height - floor
    speed = depth.sqrt().amax() + torch.maximum(u.abs().amax(), v.abs().amax())
    dt = COURANT / speed
    across = u * torch.where(u > 0, depth[:-1], depth[1:])
    along = v * torch.where(v > 0, depth[:, :-1], depth[:, 1:])
    outflow = F.pad(across, (0, 0, 1, 1)).diff(dim=0) + F.pad(along, (1, 1)).diff(dim=1)
    height = height - dt * outflow
    u = u - dt * (DRAG * u + height.diff(dim=0))
    v = v - dt * (DRAG * v + height.diff(dim=1))
    return height, u, v, t + dt


def before_end(state, floor, end):
    return state[3] < end


def problem(case, device="cpu"):
    cells, end = CASES[case]
    water, floor = shallow_water.basin(cells, device)
    return (*water, floor.new_zeros(())), floor, end


@functools.cache
def count_steps(case):
    state, floor, end = problem(case)
    steps = 0
    while before_end(state, floor, end):
        state, steps = step(state, floor, end), steps + 1
    return steps


def prepare(system, case, tape=None, device="cpu"):
    """A call that gives the last height, and the gradient of its squares by the floor."""
    state, floor, end = problem(case, device)
    solvers = {
        "while_loop": functools.partial(revstep.while_loop, before_end, tape=tape),
        "loop, given the count": functools.partial(
            revstep.loop, steps=count_steps(case), tape=tape
        ),
        "plain loop": functools.partial(plain_while, before_end),
    }

    def run():
        height = solvers[system](step, state, floor.requires_grad_(), end)[0]
        return height.detach(), torch.autograd.grad(height.square().sum(), floor)[0]

    return run


def prepare_equinox(case):
    """Its checkpoints are as many states as the other tapes have room for."""
    jax, internal = pytest.importorskip("jax"), pytest.importorskip("equinox.internal")
    jnp = jax.numpy
    state, floor, end = problem(case)
    state, floor = tuple(jnp.asarray(leaf.numpy()) for leaf in state), jnp.asarray(floor.numpy())

    def step(state, floor):
        height, u, v, t = state
        depth = height - floor
        speed = jnp.sqrt(depth).max() + jnp.maximum(jnp.abs(u).max(), jnp.abs(v).max())
        dt = COURANT / speed
        across = u * jnp.where(u > 0, depth[:-1], depth[1:])
        along = v * jnp.where(v > 0, depth[:, :-1], depth[:, 1:])
        outflow = jnp.diff(jnp.pad(across, ((1, 1), (0, 0))), axis=0)
        outflow += jnp.diff(jnp.pad(along, ((0, 0), (1, 1))), axis=1)
        height = height - dt * outflow
        u = u - dt * (DRAG * u + jnp.diff(height, axis=0))
        v = v - dt * (DRAG * v + jnp.diff(height, axis=1))
        return height, u, v, t + dt

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def gradient(floor, state):
        height, *_ = internal.while_loop(
            lambda state: state[3] < end,
            lambda state: step(state, floor),
            state,
            kind="checkpointed",
            checkpoints=SLOTS + 1,
        )
        return jnp.square(height).sum(), height

    return lambda: tuple(torch.tensor(np.asarray(x)) for x in reversed(gradient(floor, state)))


@functools.cache
def expected(case):
    return prepare("plain loop", case)()


def check(run, case):
    for actual, plain in zip(run(), expected(case), strict=True):
        assert (actual.cpu() - plain).norm() < 1e-2 * plain.norm()


def side_by_side(record, title, case, runs, slow):
    """The `slow` ones get fewer rounds."""
    for run in (runs | slow).values():
        check(run, case)
    for system, seconds in (measure.in_turns(runs, 15) | measure.in_turns(slow, 3)).items():
        record(f"shallow water to a final time, {case}, {title}", system, seconds)


@pytest.mark.parametrize("case", CASES)
def test_default_tape(record, case):
    runs = {system: prepare(system, case) for system in OURS}
    plain = {"plain loop": prepare("plain loop", case)}
    side_by_side(record, f"{count_steps(case)} steps", case, runs, plain)


@pytest.mark.parametrize("case", CASES)
def test_same_memory(record, case):
    runs = {system: prepare(system, case, revstep.Tape(slots=SLOTS)) for system in OURS}
    side_by_side(record, f"in {SLOTS + 1} states", case, runs, {"Equinox": prepare_equinox(case)})
