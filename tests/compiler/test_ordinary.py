"""The benchmark's ordinary steps fuse as far on Triton as in C, and are right on both."""

import functools

import pytest

import revstep
from bench.ordinary_steps import CASES
from tests.loop.support import plain_scan

# Small enough for Triton's interpreter, and large enough to fuse as the full sizes do.
SIZES = {
    "counter_and_monitor": (13,),
    "cfl_shallow_water": (13,),
    "yee_in_place": (11, 7),
    "lattice_boltzmann": (13,),
    "spiking": (32,),
    "mlp_closure": (3, 17),
    "cnn_closure": (3, 7),
    "spectral_flow": (10,),
    "noisy_reaction": (13,),
    "two_grid": (14,),
    "stable_fluid": (11, 5),
    "pressure_to_a_tolerance": (7,),
    "soil_columns": (19, 13),
    "cloth": (7,),
    "material_points": (23, 11),
}


@pytest.mark.long
@pytest.mark.atomics
@pytest.mark.filterwarnings("ignore:revstep. running in plain")
@pytest.mark.omit(when=lambda fused: fused.device != "cpu", because="the steps make CPU tensors")
@pytest.mark.parametrize("name", CASES)
def test_ordinary_steps(name, fused):
    case = CASES[name]
    backend = "auto" if case.extent == "none" else fused.backend
    with case.problem(*SIZES[name]) as problem:
        problem = problem._replace(steps=12 if name == "spiking" else 3)  # for some to fire
        assert problem.extent(functools.partial(revstep.explain, backend=backend)) == case.extent
        actual = problem.gradients(functools.partial(revstep.scan, backend=backend))
        case.check(actual, problem.gradients(plain_scan))
