"""Solves that do not converge, and arguments that are refused."""

import re

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import revstep
from revstep.core.errors import BackendUnavailableError
from tests.api.solves.support import (
    dense,
    diffusion,
    inputs,
    not_interpreted,
    solve_transport,
    transport,
)
from tests.harness import waits


@not_interpreted
@pytest.mark.parametrize("method", ["cg", "bicgstab"])
def test_reaching_max_steps_raises_with_the_step_and_the_residual(target, method):
    b, k, wind = inputs(target.device)
    with pytest.raises(RuntimeError, match=r"^solve did not .* step 3 .*max_steps=3") as caught:
        solve_transport(b, k, wind, method=method, max_steps=3, backend=target.backend)
    error = caught.value
    residual = (b - transport(error.solution, k, wind)).norm().item()
    assert (error.steps, error.residual) == (3, pytest.approx(residual))
    assert f"residual is {residual:.3e}" in str(error)


@not_interpreted
def test_an_adjoint_that_does_not_converge_raises(target):
    b, k, wind = inputs(target.device)
    options = {"method": "cg", "max_steps": 3, "backend": target.backend}
    x = solve_transport(b, k, wind, x0=dense(transport, b, k, wind), **options)
    with pytest.raises(RuntimeError, match=r"^the adjoint of solve .* step 3 .* residual is"):
        x.backward(torch.randn_like(x))


def test_a_fixed_point_that_is_not_reached_raises():
    one = torch.ones(3, dtype=torch.float64, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"^fixed_point .* step 4 .* residual is 1\.083e-01"):
        revstep.fixed_point(lambda x: x / 2, one, max_steps=4)
    with pytest.raises(RuntimeError, match="not finite"):
        revstep.fixed_point(lambda x: 3 * x, one, backend="torch")
    x = revstep.fixed_point(lambda x: 2 * x - one, one, max_steps=20, backend="torch")
    with pytest.raises(RuntimeError, match=r"^the adjoint of fixed_point .* step 20"):
        x.sum().backward()


OPERATORS = {
    "affine": (lambda x, k: transport(x, k, 0) + 1, "not linear"),
    "cubic": (lambda x, k: transport(x, k, 0) + x**3, "not linear"),
    "with a kink": (lambda x, k: transport(x.relu(), k, 0), "not linear"),
    "unsymmetric": (lambda x, k: 0.1 * x + k * x.roll(1, 0), "not symmetric.*bicgstab"),
    "singular": (diffusion, "singular, and b is not in its range"),
    "zero": (lambda x, k: 0 * x, "broke down"),
    "not a number": (lambda x, k: x / (k - k), "NaN"),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_the_cause_is_named(name):
    """A wrong result would also be a fault. A right one, by luck, would not."""
    operator, cause = OPERATORS[name]
    b, k, _ = inputs()
    with pytest.raises(RuntimeError, match=cause):
        revstep.solve(operator, b, k, max_steps=150, backend="torch")


def test_an_affine_operator_with_nothing_to_solve_is_still_checked():
    with pytest.raises(RuntimeError, match="not linear"):
        revstep.solve(lambda x: x + 1, torch.zeros(3), max_steps=5, backend="torch")


def test_a_preconditioner_cannot_hide_a_residual():
    b, k, wind = inputs()
    mask = torch.arange(7) > 0
    with pytest.raises(RuntimeError, match="did not converge"):
        solve_transport(b, k, wind, method="cg", preconditioner=lambda r: r * mask, backend="torch")


def test_an_operator_that_autograd_cannot_see_gives_no_gradient_of_zero():
    b = torch.randn(3, requires_grad=True)
    x = revstep.solve(lambda x: 2 * x.detach(), b, backend="torch")
    with pytest.raises(RuntimeError, match="adjoint of solve did not converge"):
        x.sum().backward()


@not_interpreted
def test_a_nan_in_b_raises_at_once(target):
    b, k, wind = inputs(target.device)
    with pytest.raises(RuntimeError, match=r"step 0 .* holds a NaN"):
        solve_transport(b * torch.nan, k, wind, backend=target.backend)


def test_a_parameter_that_changes_before_backward_is_an_error():
    b, k, wind = inputs()
    constant = k.detach().clone()
    x = solve_transport(b, constant, wind)
    constant += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        x.sum().backward()


def test_a_write_that_autograd_cannot_see_leaves_the_gradient_right_or_raises():
    b, k, wind = sources = inputs()
    x = solve_transport(b, k, wind)
    expected = torch.autograd.grad(x.sum(), sources, retain_graph=True)
    k.data += 1
    assert all(map(torch.equal, torch.autograd.grad(x.sum(), sources, retain_graph=True), expected))
    with pytest.raises(RuntimeError, match="through NumPy"):
        torch.autograd.grad(x.sum(), sources, create_graph=True)

    large = torch.full((20_000,), 2.0)
    x = revstep.solve(torch.mul, torch.ones(20_000, requires_grad=True), large, backend="torch")
    large.numpy()[7] = 3
    with pytest.raises(RuntimeError, match="through NumPy"):
        x.sum().backward()


B = torch.ones(3)
BAD = [
    ({"operator": torch.eye(3)}, TypeError, "lambda x: matrix @ x"),
    ({"operator": lambda x: x[1:]}, ValueError, "result of operator has float32[2]"),
    ({"operator": lambda x: x.double()}, ValueError, "result of operator has float64[3]"),
    ({"operator": lambda x: None}, ValueError, "has a NoneType where b is"),
    ({"b": (B, B), "operator": lambda x: x[0]}, ValueError, "has another structure"),
    ({"b": [1.0, 2.0]}, TypeError, "b[0] must be a torch.Tensor"),
    ({"b": ()}, ValueError, "b holds no tensors"),
    ({"b": B.long()}, TypeError, "b must be float32, float64 or complex"),
    ({"b": B.half()}, TypeError, "b must be float32, float64 or complex"),
    ({"b": B[:0]}, ValueError, "b is empty"),
    ({"b": (B, B.double())}, ValueError, "one precision"),
    ({"x0": B[1:]}, ValueError, "x0 has float32[2]"),
    ({"method": "gmres"}, ValueError, "method must be one of"),
    ({"preconditioner": B}, TypeError, "preconditioner must be callable"),
    ({"preconditioner": lambda r: r.sum()}, ValueError, "result of preconditioner"),
    ({"rtol": -1}, ValueError, "rtol must be finite and at least 0"),
    ({"atol": torch.nan}, ValueError, "atol must be finite"),
    ({"atol": "small"}, TypeError, "atol must be a Python number"),
    ({"max_steps": 0}, ValueError, "max_steps must be from 1"),
    ({"max_steps": 2.5}, TypeError, "max_steps must be an integer"),
    ({"backend": "jax"}, ValueError, "backend must be one of"),
    ({"operator": lambda x: x * x[0].item(), "backend": "c"}, BackendUnavailableError, "item"),
]


@pytest.mark.parametrize(("changes", "kind", "text"), BAD, ids=[text for *_, text in BAD])
def test_bad_arguments(changes, kind, text):
    with pytest.raises(kind, match=re.escape(text)):
        revstep.solve(**{"operator": lambda x: x, "b": B, **changes})


def test_a_tracer_and_a_cuda_graph_are_refused():
    with pytest.raises(NotImplementedError, match="custom_op"):
        make_fx(lambda b: revstep.solve(lambda x: 2 * x, b))(B)
    with waits.as_on_a_gpu(capturing=True), pytest.raises(RuntimeError, match="CUDA graph"):
        revstep.solve(lambda x: 2 * x, B, backend="torch")
