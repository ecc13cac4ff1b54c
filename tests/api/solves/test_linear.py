"""`solve` and its gradients, against dense solves."""

import dataclasses

import numpy as np
import pytest
import torch

import revstep
from tests.api.solves.support import (
    SHAPE,
    assert_same_with_gradients,
    dense,
    diffusion,
    inputs,
    least_norm,
    logged,
    matrix,
    not_interpreted,
    only_native,
    solve_transport,
    transport,
)
from tests.harness import waits
from tests.harness.allocations import Allocations
from tests.support import assert_matches

F64 = torch.float64


@not_interpreted
@pytest.mark.parametrize("jacobi", [False, True])
@pytest.mark.parametrize(("method", "wind"), [("cg", 0.0), ("cg", 0.02), ("bicgstab", 3.0)])
def test_values_and_gradients(target, method, wind, jacobi):
    """Conjugate gradients converges in a light wind, and its adjoint must still be transposed."""
    b, k, wind = sources = inputs(target.device, wind=wind)
    preconditioner = (lambda r: r / (1 + 4 * k)) if jacobi else None
    with only_native(target):
        x = solve_transport(
            *sources, method=method, preconditioner=preconditioner, backend=target.backend
        )
        assert_same_with_gradients(x, dense(transport, b, k, wind), sources)


@pytest.mark.parametrize("method", ["cg", pytest.param("bicgstab", marks=pytest.mark.long)])
def test_a_tiny_system_on_every_target(target, method):
    def operator(x, scale):
        return scale * x + 0.5 * x.flip(0)

    b = torch.tensor([1.0, -2.0], dtype=F64, device=target.device, requires_grad=True)
    scale = torch.tensor([2.0, 3.0], dtype=F64, device=target.device, requires_grad=True)
    with only_native(target):
        x = revstep.solve(operator, b, scale, method=method, backend=target.backend)
        assert_same_with_gradients(x, dense(operator, b, scale), (b, scale))


@not_interpreted
@pytest.mark.parametrize("shape", [(67, 71), pytest.param((4099,), marks=pytest.mark.long)])
def test_a_field_whose_inner_products_are_folded(target, shape):
    def operator(x):
        return 2.5 * x - x.roll(1, 0) - x.roll(-1, 0)

    b = torch.randn(shape, dtype=F64, device=target.device)
    with logged() as records, only_native(target):
        x = revstep.solve(operator, b, backend=target.backend)
    assert (operator(x) - b).norm() <= 1e-10 * b.norm()
    assert records[0].steps == 34  # the error halves at each step


@not_interpreted
def test_float32_with_the_default_tolerance(target):
    """The true residual cannot get near the tolerance here, as x is far larger than b."""
    ring = torch.arange(251, device=target.device) * (2 * np.pi / 251)
    shift = torch.tensor(1e-4, device=target.device, requires_grad=True)

    def operator(x, shift):
        return shift * x + (2 * x - x.roll(1) - x.roll(-1))

    b = (ring.sin() + 0.1 * torch.randn_like(ring)).requires_grad_()
    x = revstep.solve(operator, b, shift, backend=target.backend)
    assert x.dtype == torch.float32
    assert_same_with_gradients(x, dense(operator, b.double(), shift.double()), (b, shift), 2e-3)


@not_interpreted
@pytest.mark.parametrize("size", [0.0, 1e-200, 1e200])
def test_the_size_of_b_and_of_the_cotangent_does_not_matter(target, size):
    b, k, wind = inputs(target.device, wind=1.0)
    scaled = (size * b).detach().requires_grad_()
    x = solve_transport(scaled, k, wind, x0=torch.ones_like(b), backend=target.backend)
    expected = dense(transport, b, k, wind)
    assert_matches(x, size * expected, 1e-8)
    (gradient,) = torch.autograd.grad(x, scaled, size * k)
    assert_matches(gradient, size * torch.autograd.grad(expected, b, k)[0], 1e-8)


def test_atol_does_not_cut_the_adjoint_short():
    b, k, wind = sources = inputs()
    x = solve_transport(1e12 * b, k, wind, method="cg", rtol=0, atol=10.0)
    assert_same_with_gradients(1e-12 * x, dense(transport, b, k, wind), sources)


@not_interpreted
def test_a_first_guess_saves_steps_and_gets_no_gradient(target):
    b, k, wind = sources = inputs(target.device)
    expected = dense(transport, b, k, wind)
    guess = expected.detach().clone().requires_grad_()
    with logged() as records:
        x = solve_transport(*sources, method="cg", x0=guess, backend=target.backend)
    assert records[0].steps == 0
    assert x.data_ptr() != guess.data_ptr()
    assert_same_with_gradients(x, expected, sources)
    x.sum().backward()
    assert guess.grad is None


@not_interpreted
def test_a_module_its_parameters_and_a_csr(target):
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.edges = revstep.CSR([0, 2, 3, 3, 6, 7], [1, 4, 0, 0, 2, 4, 3], 5)
            self.weights = torch.nn.Parameter(torch.rand(7, dtype=F64))
            self.log_leak = torch.nn.Parameter(torch.tensor(1.0, dtype=F64))

        def forward(self, x):
            x[0] *= 2  # it may write into its argument
            return self.log_leak.exp() * x - self.edges(x, self.weights)

    network = Network().to(target.device)
    b = torch.randn(5, dtype=F64, device=target.device, requires_grad=True)
    with only_native(target):
        x = revstep.solve(network, b, method="bicgstab", backend=target.backend)
        expected = dense(lambda x: network(x.clone()), b)
        assert_same_with_gradients(x, expected, (b, *network.parameters()))


@dataclasses.dataclass
class Pair:
    field: torch.Tensor
    level: torch.Tensor


@not_interpreted
def test_nested_unknowns_and_a_preconditioner_that_takes_the_arguments(target):
    def operator(x, given):
        (pair,) = x["pair"]
        field = transport(pair.field, given["k"], given["wind"]) + 0.1 * pair.level
        return {"pair": [Pair(field, 3 * pair.level - pair.field.mean())]}

    def preconditioner(r, given):
        (pair,) = r["pair"]
        return {"pair": [Pair(pair.field / (1 + 4 * given["k"]), pair.level / 3)]}

    def packed(x):
        return torch.cat([x["pair"][0].field.flatten(), x["pair"][0].level[None]])

    def unpacked(v):
        return {"pair": [Pair(v[:-1].view(SHAPE), v[-1])]}

    _, k, _ = inputs(target.device)
    b = torch.randn(k.numel() + 1, dtype=F64, device=target.device, requires_grad=True)
    given = {"k": k, "wind": 0.7}
    options = {"method": "bicgstab", "preconditioner": preconditioner, "backend": target.backend}
    with only_native(target):
        x = revstep.solve(operator, unpacked(b), given, **options)
        expected = dense(lambda v: packed(operator(unpacked(v), given)), b)
        assert_same_with_gradients(packed(x), expected, (b, k))


@not_interpreted
@pytest.mark.parametrize("method", [pytest.param("cg", marks=pytest.mark.long), "bicgstab"])
def test_complex(target, method):
    def operator(x, phase):
        back = phase.conj() if method == "cg" else 0.5j * phase
        return 3 * x + phase * x.roll(1) + (back * x).roll(-1)

    b = torch.randn(11, dtype=torch.complex128, device=target.device, requires_grad=True)
    phase = torch.randn_like(b).sgn().requires_grad_()
    with only_native(target):
        x = revstep.solve(operator, b, phase, method=method, backend=target.backend)
        assert_same_with_gradients(x, dense(operator, b, phase), (b, phase))


@not_interpreted
def test_a_loop_and_numbers_in_the_preconditioner(target):
    """Its run-time numbers follow the operator's, also inside its loop."""
    b, k, _ = inputs(target.device)
    wind, damping = float(np.float64(0.3)), float(np.float64(0.1))

    def smoother(r):
        def sweep(z):
            return z + damping * (r - transport(z, k, wind))

        return revstep.loop(sweep, torch.zeros_like(r), steps=5, backend=target.backend)

    with logged() as records, only_native(target):
        x = solve_transport(b, k, wind, preconditioner=smoother, backend=target.backend)
        assert_same_with_gradients(x, dense(transport, b, k, wind), (b, k))
    assert max(record.steps for record in records) <= 10


@not_interpreted
@pytest.mark.parametrize("method", ["cg", pytest.param("bicgstab", marks=pytest.mark.long)])
def test_a_preconditioner_that_does_not_fuse(target, method):
    b, k, wind = sources = inputs(target.device)
    spike = torch.zeros_like(b).index_fill_(0, torch.tensor(0).to(b.device), 1)
    spike[0, 1:] = 0
    symbol = torch.fft.fft2(transport(spike, 1.0, 0.0)).real

    def spectral(r):
        return torch.fft.ifft2(torch.fft.fft2(r) / symbol).real

    x = solve_transport(*sources, method=method, preconditioner=spectral, backend=target.backend)
    assert_same_with_gradients(x, dense(transport, b, k, wind), sources)


def test_a_preconditioner_in_numpy_has_no_transpose_and_needs_none():
    b, k, wind = sources = inputs(wind=0.3)
    diagonal = 1 + 4 * k.detach().numpy()
    with pytest.warns(RuntimeWarning, match="plain PyTorch"):
        x = solve_transport(
            *sources, preconditioner=lambda r: torch.from_numpy(r.numpy() / diagonal)
        )
    assert_same_with_gradients(x, dense(transport, b, k, wind), sources)


def test_a_detached_preconditioner():
    b, k, wind = sources = inputs(wind=0.3)
    x = solve_transport(*sources, preconditioner=lambda r: r.detach() / 5)
    assert_same_with_gradients(x, dense(transport, b, k, wind), sources)


def test_an_operator_with_side_effects_runs_as_it_is_written():
    b, k, wind = sources = inputs()
    calls, doubled = [], 2 * k

    def operator(x):
        calls.append(None)
        return transport(x, doubled, wind)

    with pytest.warns(RuntimeWarning, match="plain PyTorch"), logged() as records:
        x = revstep.solve(operator, b)
    assert len(calls) > records[0].steps > 5
    expected = dense(operator, b)
    doubled = None  # the adjoint must see the value that the solve saw
    assert_same_with_gradients(x, expected, sources)


def test_a_compiled_operator_reads_its_captures_at_every_call():
    b, k, wind = inputs()
    model = torch.nn.Module()
    operator = revstep.compile(lambda x, wind: transport(x, model.k, wind))
    for factor in (1, 2, 3):
        model.k = factor * k
        x = revstep.solve(operator, b, wind)
        assert_same_with_gradients(x, dense(transport, b, factor * k, wind), (b, k))


@not_interpreted
@pytest.mark.parametrize("name", ["skew", "shift"])
def test_bicgstab_gets_past_breakdowns(target, name):
    """With r as the shadow residual, r·Ar is zero for both. So is t·s for a skew operator."""
    operators = {"skew": torch.tensor([[0, 1], [-1, 0.0]]), "shift": torch.eye(3).roll(1, 0)}
    a = operators[name].to(target.device, F64).requires_grad_()
    b = torch.eye(len(a)).to(a)[0].requires_grad_()
    x = revstep.solve(lambda x: a @ x, b, method="bicgstab", backend=target.backend)
    assert_same_with_gradients(x, torch.linalg.solve(a, b), (a, b))


def centred(x, k):
    """Its null space also has the three chequerboards of an even grid."""
    down, across = (k * (x.roll(-1, axis) - x.roll(1, axis)) for axis in (0, 1))
    return down.roll(1, 0) - down.roll(-1, 0) + across.roll(1, 1) - across.roll(-1, 1)


@not_interpreted
@pytest.mark.parametrize("method", ["cg", "bicgstab"])
@pytest.mark.parametrize("operator", [diffusion, pytest.param(centred, marks=pytest.mark.long)])
def test_a_singular_system_with_any_cotangent(target, method, operator):
    source, k = (torch.rand(6, 8, dtype=F64, device=target.device) + 0.5 for _ in range(2))
    b = operator(source, 1.0).requires_grad_()
    x = revstep.solve(operator, b, k.requires_grad_(), method=method, backend=target.backend)
    expected = least_norm(operator, b, k)
    assert_same_with_gradients(x, expected, (b, k))
    of_the_sum = torch.autograd.grad(x.sum(), (b, k))
    assert max(gradient.abs().max() for gradient in of_the_sum) < 1e-10


@pytest.mark.parametrize("method", ["cg", "bicgstab"])
def test_a_singular_system_with_a_preconditioner(method):
    """The solution's mean then depends on the preconditioner, and so does the gradient."""
    b, k, _ = inputs()
    weights = 0.5 + torch.rand_like(b)

    def solved(preconditioner):
        options = {"method": method, "preconditioner": preconditioner, "backend": "torch"}
        return revstep.solve(diffusion, b - b.mean(), k, **options)

    expected = least_norm(diffusion, b - b.mean(), k)
    shifted = expected - (weights * expected).sum() / weights.sum()
    assert_same_with_gradients(solved(lambda r: r / weights), shifted, (b, k))
    x = solved(lambda r: r / k)
    assert_same_with_gradients(x - x.mean(), expected, (b, k))
    with pytest.raises(RuntimeError, match=r"adjoint of solve .* subtracting its mean"):
        (x * weights).sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_projecting_twice_and_a_loss_whose_cotangent_is_rounding_error(dtype):
    def project(u):
        p = revstep.solve(diffusion, sum(u[a].roll(1, a) - u[a] for a in (0, 1)), 1.0, **options)
        return u - torch.stack([p.roll(-1, a) - p for a in (0, 1)])

    options = {"backend": "torch"}
    u = torch.randn(2, 23, 29, dtype=dtype, requires_grad=True)
    once = project(u)
    twice = project(once)
    (gradient,) = torch.autograd.grad(twice.square().sum() / 2, u)
    tolerance = 1e-4 if dtype == torch.float32 else 1e-9
    assert_matches(twice, once, tolerance)
    assert_matches(gradient, once, tolerance)


def test_a_nonlinear_operator_that_converges_has_the_gradient_of_its_root():
    def operator(x, k):
        return k * x.abs()

    b, k = (torch.rand(7, dtype=F64).add_(1).requires_grad_() for _ in range(2))
    x = revstep.solve(operator, b, torch.ones_like(k) * k[0])
    assert_same_with_gradients(x, b / k[0], (b, k))


def test_memory_does_not_grow_with_the_steps():
    def peak(rtol):
        sources = inputs()
        with Allocations() as seen, logged() as records:
            solve_transport(*sources, rtol=rtol, backend="torch").sum().backward()
        return seen.peak, records[0].steps

    peak(0.1)
    (short, few), (long, many) = peak(1e-3), peak(1e-12)
    assert many >= 2 * few
    assert long <= 1.1 * short


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.gpu)])
def test_a_gpu_waits_between_blocks_of_steps_only(backend):
    def operator(x):
        return 2.01 * x - x.roll(1) - x.roll(-1)

    b = torch.randn(1009, dtype=F64, device="cuda" if backend == "triton" else "cpu")
    expected = revstep.solve(operator, b, backend=backend)
    with waits.as_on_a_gpu(), waits.counted() as seen, logged() as records:
        x = revstep.solve(operator, b, backend=backend)
    assert torch.equal(x, expected)
    assert records[0].steps > 200
    assert len(seen) < 16


def test_the_dense_reference_is_unsymmetric():
    b, k, wind = inputs(wind=0.02)
    a = matrix(transport, b, k, wind)
    assert (a - a.T).abs().max() > 0.01


def test_strided_vectors_with_an_operator_that_does_not_fuse():
    """b is transposed, and the cotangent of a sum has strides of zero."""

    def operator(x):
        return torch.fft.ifft2(2 * torch.fft.fft2(x)).real + 0.3 * x.roll(1, 0)

    b = torch.randn(7, 5, dtype=torch.float64, requires_grad=True)
    x = revstep.solve(operator, b.t(), method="bicgstab", backend="c")
    torch.testing.assert_close(operator(x), b.t())
    torch.testing.assert_close(*torch.autograd.grad(x.sum(), b), torch.full_like(b, 1 / 2.3))
