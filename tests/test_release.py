"""What released programs and files rely on."""

import inspect
import re

import pytest
import torch

import revstep
from tests.support import ROOT

OPTIONS = "tape=None, backend='auto', progress=False"
STEP_OPTIONS = f"{OPTIONS}, strong_zero=False"
LOOP_OPTIONS = f"{STEP_OPTIONS}, monitor=None"
SOLVE_OPTIONS = "rtol=None, atol=None, max_steps=None, backend='auto'"
SIGNATURES = {
    "CSR": "(offsets, indices, size, signed=False)",
    "CSR.forward": "(self, x, weights=None, *, backend='auto')",
    "CSR.from_matrix": "(matrix)",
    "Monitor": "(every=1, forward=None, backward=None, finite=False)",
    "Tape": "(memory=None, slots=None, offload=None, dtype=None)",
    "advection_diffusion": f"(c, u, kappa, dt, steps, coupling=0.1, *, {OPTIONS})",
    "compile": "(step)",
    "csr_gather": "(x, offsets, indices, weights=None, signed=False, *, backend='auto')",
    "custom_op": "(name)",
    "explain": f"(step, state, *args, steps=None, xs=..., every=1, at=None, {STEP_OPTIONS})",
    "fixed_point": f"(f, x0, *args, {SOLVE_OPTIONS})",
    "loop": f"(step, state, *args, steps, {LOOP_OPTIONS})",
    "release_memory": "()",
    "repeat": f"(step, *args, steps=None, xs=None, every=1, {LOOP_OPTIONS})",
    "scan": (
        f"(step, state, xs, *args, steps=None, every=1, at=None, reverse=False, {LOOP_OPTIONS})"
    ),
    "solve": f"(operator, b, *args, x0=None, method='cg', preconditioner=None, {SOLVE_OPTIONS})",
    "while_loop": f"(cond, step, state, *args, max_steps=None, {LOOP_OPTIONS})",
}


def test_every_public_name_is_pinned():
    assert sorted(revstep.__all__) == [name for name in SIGNATURES if "." not in name]


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_is_as_released(name):
    owner, _, member = name.partition(".")
    function = getattr(revstep, owner)
    signature = inspect.signature(getattr(function, member) if member else function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    assert re.sub(r"<object .*?>", "...", text) == SIGNATURES[name]


@pytest.mark.parametrize("number", [1, 2])
def test_pickles_of_each_format_load_whole(number):
    saved = torch.load(ROOT / f"tests/data/format-{number}.pt", weights_only=False)
    x = torch.tensor([1.0, 2, 4, 8], dtype=torch.float64)
    assert saved["signed"](x).tolist() == [-3, 0, 18]
    assert saved["matrix"](x).tolist() == [-14.5, 0, 22]
    assert saved["tape"] == revstep.Tape(memory="2MiB", slots=5, dtype=torch.float16)
