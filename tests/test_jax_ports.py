"""The benchmark's JAX ports give the plain loop's gradients."""

import importlib.util

import pytest

from bench.ordinary_steps import CASES
from tests.compiler.test_ordinary import SIZES
from tests.support import run_python


@pytest.mark.long
@pytest.mark.skipif(importlib.util.find_spec("jax") is None, reason="needs JAX")
def test_each_ordinary_step():
    """In a process of its own, since JAX's threads make it unsafe for later tests to fork."""
    code = f"""
        from bench import ordinary_jax
        from bench.ordinary_steps import CASES
        from tests.loop.support import plain_scan

        for name, sizes in {SIZES}.items():
            with CASES[name].problem(*sizes) as problem:
                problem = problem._replace(steps=12 if name == "spiking" else 3)
                checked, _ = ordinary_jax.prepare(name, problem)
                tolerance = ordinary_jax.TOLERANCES.get(name)
                CASES[name].check(checked(), problem.gradients(plain_scan), tolerance)
                print(name)
    """
    assert run_python(code, timeout=600, JAX_PLATFORMS="cpu").stdout.split() == list(CASES)
