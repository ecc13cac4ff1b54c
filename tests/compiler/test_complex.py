"""Complex fields: each form against PyTorch, and whole loops in kernels."""

import math

import pytest
import torch
import torch.nn.functional as F

import revstep
from revstep.compiler.debug import find_fault
from revstep.compiler.executor import fallback
from revstep.compiler.frontend import tracing
from revstep.compiler.frontend.partition import FusedPart, partition
from revstep.compiler.pipeline import CompiledStep
from revstep.core.errors import Unsupported
from tests.compiler.single_calls import assert_call_fuses
from tests.loop.support import leaf, loop, plain_loop, plain_scan, scan

pytestmark = pytest.mark.filterwarnings("ignore:Casting complex values")

C128 = torch.complex128
DT = 0.3
POINTS = [0, 2, 2], [1, 4, 4]


def written(z, w, u):
    new = z.clone()
    new[0] = 0
    new[1, ::2] = 1j * DT
    new[2, 1:] *= w[0, :-1]
    new[:, 0] = u[:, 1]
    new[u > 0.5] = 2 - 1j
    new[[0, 1], [3, 2]] = 1.5
    return new.index_add(0, torch.tensor([2, 0, 2]), w)


def written_after_a_read_of_its_parts(z, w, u):
    new = z * w
    size = 2 * new.real + new.conj().imag[0]
    new[0] *= 2
    return new * size + new.imag


# Each takes two complex fields and a real one, of shape (3, 7).
FORMS = {
    "sums": lambda z, w, u: (z + w - u, 2 - z + 1j, u - 2j, -z, torch.sub(z, w, alpha=2 - 1j)),
    "products": lambda z, w, u: (z * w * u, 1j * u, (1j * DT) * z * DT, z * (u > 0), z.square()),
    "quotients": lambda z, w, u: (z / w, u / z, z / u, 1j / z, z / 3, z / (2 + 1j), z.reciprocal()),
    "powers": lambda z, w, u: (z**0, z**1, z**3, z**4.0, z**7, z**-2),
    "parts": lambda z, w, u: (z.real, torch.imag(w), z.conj().imag[1:], (z + u).imag),
    "conjugates": lambda z, w, u: (z.conj() * w, z.conj().T[1:], z.conj_physical().conj()),
    "polar form": lambda z, w, u: (z.abs(), w.angle(), torch.polar(u, z.real), z.sgn()),
    "functions": lambda z, w, u: (z.exp(), (1j * u).exp(), w.sin(), w.cos()),
    "branch cuts": lambda z, w, u: (z.sqrt(), z.conj().log(), w.conj() ** 0.5, (-2 * w).angle()),
    "choices": lambda z, w, u: (
        torch.where(u > 0, z, 1j),
        z.where(z != w, w),
        z.masked_fill(z == 0, 2),
        z.isnan() | (w == u) | ~z.isfinite(),
    ),
    "casts": lambda z, w, u: (
        u.to(C128),
        z.double(),
        u.cfloat() + z.cfloat(),
        torch.complex(u, z.imag),
        z.detach() * z.conj().resolve_conj(),
    ),
    "real views": lambda z, w, u: (
        torch.view_as_real(z * w).sum(1),
        torch.view_as_complex(torch.stack([u, z.real], -1)),
    ),
    "reductions": lambda z, w, u: (z.sum(), w.mean(1), z.cumsum(1), z.norm(), w.norm(1, 0)),
    "new tensors": lambda z, w, u: (
        torch.zeros_like(z) + w,
        torch.ones_like(z),
        z.new_full((2,), 1j),
        torch.full_like(z, 2.0),
    ),
    "shifts": lambda z, w, u: (
        z.roll(1, 1).flip(0).diff(),
        F.pad(z, (1, 2), value=2.0),
        F.pad(w[None], (1, 1), mode="circular"),
        torch.fft.fftshift(z),
    ),
    "stacks": lambda z, w, u: (torch.stack([z, w], 1), torch.cat([z, u, u > 0])),
    "views": lambda z, w, u: (z.T.flatten()[::2], z[0].expand_as(w), z[:, :0].sum(1) + w[:, 0]),
    "points": lambda z, w, u: (z[POINTS], z.flatten()[(u[0] > 0).long()]),
    "writes": written,
    "a write after a read of the parts": written_after_a_read_of_its_parts,
    "matrix products": lambda z, w, u: (
        z @ w.T,
        torch.vdot(z[0], w[1]),
        torch.einsum("ij,kj,k->i", z, w, z[:, 0]),
        torch.outer(u[0], z[1]),
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_form_fuses_and_is_right(name):
    z, w = torch.randn(2, 3, 7, dtype=C128)
    u = torch.randn(3, 7, dtype=torch.float64)
    assert_call_fuses(FORMS[name], z, w, u, values=["ties", "zeros"])


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.atomics if name == "points" else ()) for name in FORMS],
)
def test_kernels_compute_each_form(fused, name):
    z, w = (leaf(3, 7, dtype=C128, device=fused.device) for _ in range(2))
    state = z, w, leaf(3, 7, device=fused.device)
    step = lambda state, _: (state, FORMS[name](*state))  # noqa: E731
    assert find_fault(step, state, xs=torch.ones(1), backend=fused.backend) is None


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_no_intermediate_overflows(scale):
    z, w = scale * torch.randn(2, 5, dtype=C128)
    assert_call_fuses(lambda z, w: (z.abs() / scale, z / w, z.log(), z.sqrt() / scale**0.5), z, w)


def ginzburg_landau(state, source, potential, rate, dt=0.05):
    z, heat = state
    around = z.roll(1, 0) + z.roll(-1, 0) + z.roll(1, 1) + z.roll(-1, 1) - 4 * z
    z = z + 1j * dt * (around - potential * z) - dt * rate * z.abs() ** 2 * z + source
    return (z, heat + (z * z.conj()).real), z[1].sum()


def problem(dtype=C128, device="cpu"):
    shapes = [(5, 19), (3,), (19,), ()]
    z, xs, potential, rate = (leaf(*shape, dtype=dtype, device=device) for shape in shapes)
    return z, leaf(5, 19, dtype=dtype.to_real(), device=device), xs, potential, rate


def solved(solve, z, heat, xs, potential, rate, **options):
    return solve(ginzburg_landau, (z.conj(), heat), xs, potential.conj(), rate, **options)


def assert_same_with_gradients(actual, expected, inputs):
    actual, expected = ([*state, ys] for state, ys in (actual, expected))
    torch.testing.assert_close(actual, expected)
    cotangents = [torch.randn_like(result).conj() for result in expected]
    gradients = (torch.autograd.grad(results, inputs, cotangents) for results in (actual, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("dtype", [C128, pytest.param(torch.complex64, marks=pytest.mark.long)])
def test_a_loop_fuses_whole(fused, dtype):
    inputs = z, heat, xs, potential, rate = problem(dtype, fused.device)
    plan = revstep.explain(
        ginzburg_landau, (z, heat), potential, rate, xs=xs, backend=fused.backend
    )
    assert plan.unfused is None
    for options in [{}, {"tape": revstep.Tape(slots=2)}]:
        actual = solved(scan, *inputs, backend=fused.backend, **options)
        assert_same_with_gradients(actual, solved(plain_scan, *inputs), inputs)


@pytest.mark.long
def test_transforms_of_a_loop():
    batch = tuple(torch.stack([t, t.flip(-1) / 2]).detach() for t in problem())
    tangents = tuple(map(torch.randn_like, batch))

    def transformed(solve, **options):
        def loss(*inputs):
            (z, heat), ys = solved(solve, *inputs, **options)
            return (z.imag * heat).sum() + ys.abs().sum()

        gradient = torch.func.grad(loss, argnums=tuple(range(len(batch))))
        return torch.vmap(lambda u, t: torch.func.jvp(gradient, u, t))(batch, tangents)

    torch.testing.assert_close(transformed(revstep.scan, backend="c"), transformed(plain_scan))


def test_pytorch_takes_over_if_the_reverse_kernels_cannot_be_built(monkeypatch):
    def refuse(*args):
        raise Unsupported("it is too large")

    inputs = problem()
    actual = solved(revstep.scan, *inputs)
    monkeypatch.setattr(CompiledStep, "reverse", refuse)
    fallback.reverse_kernel.cache_clear()
    with pytest.warns(RuntimeWarning, match="too large"):
        assert_same_with_gradients(actual, solved(plain_scan, *inputs), inputs)


@pytest.mark.long
def test_strong_zero_guards_a_root_that_is_not_chosen():
    z = torch.tensor([0, 4j, -1], requires_grad=True)
    step = lambda z: torch.where(z != 0, z.sqrt(), z)  # noqa: E731
    loop(step, z, steps=1, backend="c", strong_zero=True).real.sum().backward()
    torch.testing.assert_close(z.grad, torch.tensor([1, (1 + 1j) / math.sqrt(32), 0.5j]))


def test_a_complex_number_that_is_not_a_literal_is_read_at_run_time():
    z = leaf(5, dtype=C128)
    first, second = (tracing.trace(lambda z, dt: z * (1j * dt), z, dt) for dt in (0.1, 0.2))
    assert first.trace == second.trace
    assert second.scalars == [0, 0.2]
    assert first.trace.dtype == torch.float64
    assert "complex(%1, %2)" in first.dump()


def spectral(w, k):
    u = torch.fft.irfft2(1j * k * w - w / 2)
    return w + DT * (k * w - torch.fft.rfft2((u * u).sin().cos().sin())).conj()


def test_work_between_ffts_fuses(fused):
    w, k = (leaf(6, 11, dtype=C128, device=fused.device) for _ in range(2))
    actual = loop(spectral, w, k, steps=2, backend=fused.backend)
    expected = plain_loop(spectral, w, k, steps=2)
    assert_same_with_gradients(((), actual), ((), expected), (w, k))


@pytest.mark.long
def test_transforms_of_work_between_ffts():
    batch, tangents = (tuple(torch.randn(2, 3, 6, 11, dtype=C128)) for _ in range(2))

    def transformed(solve, **options):
        loss = lambda w, k: solve(spectral, w, k, steps=2, **options).abs().sum()  # noqa: E731
        gradient = torch.func.grad(loss, argnums=(0, 1))
        return torch.vmap(lambda u, t: torch.func.jvp(gradient, u, t))(batch, tangents)

    torch.testing.assert_close(transformed(revstep.loop, backend="c"), transformed(plain_loop))


@pytest.mark.parametrize(
    "step", [spectral, lambda w, k: torch.stack([w[1] * k[0], *(w[0].roll(1) + w[1:])])]
)
def test_no_stage_loops_over_the_two_parts(step):
    traced = tracing.trace(step, leaf(3, 37, dtype=C128), leaf(3, 37, dtype=C128))
    found = partition(traced.trace, strong_zero=False)
    parts = [part.step for part in found.parts if isinstance(part, FusedPart)]
    assert all(
        name.startswith("fft")
        for name in (traced.trace.instructions[n].name for n in found.unfused)
    )
    for graph in parts or [found.whole]:
        code = CompiledStep(graph, torch.float64, "c", strong_zero=False)
        active = code.active(frozenset(array.name for array in graph.inputs()))
        reverse = code.reverse(active, active.intersection(code.results))
        for kernel in (code.forward(with_y=True), reverse.kernel):
            assert all(body.shape[-1] > 2 for body in kernel.schedule.bodies())


def writes_into_a_part(z):
    new = z * 2
    new.real[0] = 1
    return new


def reads_a_part_after_a_write(z):
    new = z * 2
    part = new.conj().imag[1:]
    new *= 1j
    return new * part.sum()


@pytest.mark.parametrize("step", [writes_into_a_part, reads_a_part_after_a_write])
def test_a_write_that_another_dtype_sees_is_refused(step):
    with pytest.raises(Unsupported, match="clone"):
        tracing.trace(step, leaf(5, dtype=C128))


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        (lambda z: z**1.5, "complex power"),
        (lambda z: z.tanh(), "on complex values"),
        (lambda z: z * z.bool(), "into torch.bool"),
        (lambda z: z.index_add(0, (z.real > 0).long(), z, alpha=DT), "alpha"),
    ],
)
def test_other_forms_stay_in_pytorch(form, reason):
    found = partition(tracing.trace(form, leaf(5, dtype=C128)).trace, strong_zero=False)
    assert reason in " ".join(map(str, found.unfused.values()))


def run_complex_and_cumsum():
    (z, heat), ys = solved(scan, *problem(torch.complex64), backend="triton")
    step = lambda z: (z.sqrt() / z.log()).cumsum(1) + z.angle()  # noqa: E731
    (loop(step, z, steps=1, backend="triton").real.sum() + heat.sum() + ys.imag.sum()).backward()


@pytest.mark.long
@pytest.mark.compiles
def test_complex_steps_compile_for_every_target():
    from tests.harness.compiled import TARGETS, compile_launches

    assert {binary.target for binary in compile_launches(run_complex_and_cumsum)} == set(TARGETS)
