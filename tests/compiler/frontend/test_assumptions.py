"""What a trace takes for granted: layouts, linear backwards, plain calls and unchanged memory."""

import functools
import warnings

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import revstep
from revstep.core.checksum import checksum
from tests.loop.support import DEVICES, assert_drop_in, leaf, loop, plain_loop, plain_scan, scan

COPIES = {
    "contiguous": lambda v: v.contiguous(),
    "reshape": lambda v: v.reshape(-1),
    "flatten": torch.flatten,
    "ravel": torch.ravel,
    "to": lambda v: v.to(memory_format=torch.contiguous_format),
}


def falls_back(reason):
    return pytest.warns(RuntimeWarning, match=f"running in plain PyTorch.*{reason}")


def write_through(u, copy):
    v = u + 1
    copy(v).mul_(2)
    return v


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("source", ["state", "later state", "xs"])
def test_a_write_that_the_layout_decides_the_reach_of(source, copy):
    u, xs = leaf(3, 3), leaf(4, 3, 3)
    step = functools.partial(write_through, copy=COPIES[copy])
    run = {
        "state": lambda solve: solve(lambda u, _: (step(u), None), u.T, xs),
        "later state": lambda solve: solve(lambda u, _: (step(u).T, None), u, xs),
        "xs": lambda solve: solve(lambda u, x: (u + step(x), None), u, xs.mT),
    }[source]
    with falls_back("copies or not by the layout.*clone"):
        assert_drop_in(run, (u, xs), scan, backend="auto")


def test_layouts_under_a_transform():
    u, step = leaf(3, 3).detach(), functools.partial(write_through, copy=torch.Tensor.contiguous)

    def slope(solve):
        return torch.func.jvp(lambda u: solve(step, u.T, steps=2), (u,), (u.cos(),))

    with falls_back("layout"):
        torch.testing.assert_close(slope(revstep.loop), slope(plain_loop))


def test_layouts_that_decide_nothing_fuse():
    u = leaf(3, 3)
    aliasing = functools.partial(write_through, copy=torch.Tensor.contiguous)
    assert_drop_in(lambda solve: solve(aliasing, u, steps=3), (u,), backend="c")
    step = lambda u: (u.contiguous() + 1) * 2  # noqa: E731
    for view in (torch.t, lambda u: u[0].expand(3, 3), lambda u: u.repeat(2, 2)[::2, ::2]):
        for _ in range(2):
            assert_drop_in(lambda solve, v=view: solve(step, v(u), steps=3), (u,), backend="c")


def test_steps_that_are_kept_see_the_callers_layout():
    def run(solve):
        u, seen = torch.ones(3, 4).T, []

        def step(u):
            seen.append(u.stride())
            return u.mul_(2) + u.is_contiguous()

        return solve(step, u, steps=4), seen

    with falls_back(""):
        torch.testing.assert_close(run(revstep.loop), run(plain_loop))


def test_the_second_trace_has_the_firsts_gradients():
    u, p = leaf(3, 3), leaf(3).detach().requires_grad_()
    cached = functools.cache(lambda: 0.5)

    def step(u, half):
        v = u + 1
        row, columns = v[0], v.T
        row += p
        columns -= half()
        return v

    for half in (lambda: 0.5, cached):
        assert_drop_in(lambda solve, h=half: solve(step, u, h, steps=3), (u, p), backend="c")


class Clip(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x * 1)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, g: g.clamp(-0.1, 0.1))


def under_another_mode(k):
    with torch.device("cpu"):  # which hides the Function from the tracer
        return Clip.apply(k)


def hooked(k):
    w = k * 1
    w.register_hook(lambda g: g.clamp(-0.1, 0.1))
    return w


def node_hooked(k):
    w = k * 1
    w.grad_fn.register_prehook(lambda gs: (gs[0].clamp(-0.1, 0.1),))
    return w


def module_hooked():
    module = torch.nn.Identity()
    module.register_full_backward_hook(lambda _, gs, __: (gs[0].clamp(-0.1, 0.1),))
    return module


CLIPS = {
    "hook": hooked,
    "hook on a node": node_hooked,
    "hook on a module": module_hooked(),
    "Function": under_another_mode,
    "Function, then more": lambda k: under_another_mode(k * 1).exp()[:],
}


@pytest.mark.parametrize("clip", CLIPS)
def test_a_backward_that_is_not_linear_runs_at_every_step(clip):
    u, k, clip = leaf(3, 3), leaf(3, 3), CLIPS[clip]
    step = lambda u, k: u + clip(k)  # noqa: E731
    with falls_back("parameters alone.*before the loop"):
        assert_drop_in(lambda solve: solve(step, u, k, steps=5), (u, k), backend="auto")


def test_a_backward_that_is_not_linear_under_grad():
    u, k = leaf(3, 3).detach(), leaf(3, 3).detach()

    def gradient(solve):
        return torch.func.grad(lambda k: solve(lambda u, k: u + hooked(k), u, k, steps=5).sum())(k)

    with falls_back("parameters alone"):
        torch.testing.assert_close(gradient(revstep.loop), gradient(plain_loop))


def test_what_clips_the_total_or_has_no_gradient_fuses():
    u, k = leaf(3, 3), leaf(3, 3)
    for clip in CLIPS.values():
        run = lambda solve, c=clip: solve(torch.add, u, c(k), steps=5)  # noqa: E731
        assert_drop_in(run, (u, k), backend="c")
    constant = k.detach()
    step = lambda u: u + Clip.apply(constant)  # noqa: E731
    assert_drop_in(lambda solve: solve(step, u, steps=5), (u,), backend="c")


def doubling(func, args, kwargs):
    result = func(*args, **(kwargs or {}))
    return result.mul(2) if "add" in func.__name__ else result


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result.mul(2) if "add" in func.__name__ else result


class Subtracting(torch.Tensor):
    def __add__(self, other):
        return self - other


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("state", "captured", "reason"),
    [
        (torch.Tensor, Doubling, "Doubling, which has its own __torch_function__"),
        (Doubling, torch.Tensor, "holds a Doubling"),
        (torch.Tensor, Subtracting, "into a Subtracting"),
    ],
)
def test_a_subclass_that_overrides_calls(state, captured, reason):
    u, k = leaf(3, 3).detach().as_subclass(state), leaf(3, 3).detach().as_subclass(captured)
    step = lambda u: u + k  # noqa: E731
    with falls_back(reason):
        assert revstep.loop(step, u, steps=3).tolist() == plain_loop(step, u, steps=3).tolist()


@pytest.mark.parametrize("cls", [Tagged, torch.nn.Parameter])
def test_a_subclass_that_overrides_nothing_fuses(cls):
    u, k = leaf(3, 3).detach(), leaf(3, 3).detach().as_subclass(cls)
    ours = loop(torch.add, u, k, steps=3, backend="c")
    assert ours.tolist() == plain_loop(torch.add, u, k, steps=3).tolist()


def passing_on(func, args, kwargs):
    return func(*args, **(kwargs or {}))


def clamping(func, args, kwargs):
    """It makes no difference to the first steps."""
    result = func(*args, **(kwargs or {}))
    return result.clamp_(max=4) if "add" in func.__name__ else result


@pytest.mark.parametrize("kind", [TorchFunctionMode, TorchDispatchMode])
def test_an_outer_mode(kind):
    def mode(handler):
        method = "__torch_function__" if kind is TorchFunctionMode else "__torch_dispatch__"
        handle = lambda self, func, types, args=(), kwargs=None: handler(func, args, kwargs)  # noqa: E731
        return type("Outer", (kind,), {method: handle, "__module__": __name__})()

    u, k = torch.zeros(3, 3, dtype=torch.float64), torch.ones(3, 3, dtype=torch.float64)
    loop(torch.add, u, k, steps=9, backend="c")
    with mode(passing_on), torch.device("cpu"):
        assert torch.equal(loop(torch.add, u, k, steps=9, backend="c"), 9 * k)
    for handler in (doubling, clamping):
        revstep.core.errors.warn_once.cache_clear()
        with mode(handler), falls_back("mode Outer alters"):
            ours, plain = (solve(torch.add, u, k, steps=9) for solve in (revstep.loop, plain_loop))
        assert torch.equal(ours, plain)


def test_memory_that_the_step_refills_between_two_uses():
    def step(u):
        array = np.zeros(3)
        f = torch.as_tensor(array)
        v = u + f
        array[:] = 1
        return v * f

    u = torch.ones(3, dtype=torch.float64)
    with falls_back("in place"):
        assert torch.equal(revstep.loop(step, u, steps=3), plain_loop(step, u, steps=3))


def fused_step(u, f):
    return (u + f).sin()


def partly_fused_step(u, f):
    return ((u + f).sin().cos().sin().cumprod(-1) * 0.01).sin()


def solved(way, step, u, f, plain):
    """`f` has an entry for each step, and the other ways use the first."""
    options = {} if plain else {"backend": "c"}
    solve = functools.partial(plain_loop if plain else revstep.loop, steps=len(f), **options)
    first = f[0]
    if way == "xs":
        return (plain_scan if plain else scan)(lambda u, x: (step(u, x), None), u, f, **options)[0]
    return solve(step, u, first) if way == "args" else solve(lambda u: step(u, first), u)


WRITES = {
    "NumPy": lambda f: f.numpy().fill(1),
    ".data": lambda f: f.data.neg_(),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("step", [fused_step, partly_fused_step])
@pytest.mark.parametrize("way", ["captured", "args", "xs"])
def test_small_tensors_refilled_before_backward_give_the_right_gradient(way, step, write):
    u, f, g = leaf(3, 3), leaf(4, 3, 3).detach(), leaf(3, 3).detach()
    ours, plain = (solved(way, step, u, f, plain) for plain in (False, True))
    WRITES[write](f)
    torch.testing.assert_close(*(torch.autograd.grad(last, u, g, True) for last in (ours, plain)))
    with pytest.raises(RuntimeError, match="modified since the forward pass"):
        torch.autograd.grad(ours, u, g, create_graph=True)


@pytest.mark.parametrize("write", WRITES)
def test_large_tensors_refilled_before_backward_are_an_error(write):
    u, f = leaf(3, 3), leaf(1500, 3, 3).detach()
    last = solved("xs", fused_step, u, f, plain=False)
    WRITES[write](f[7:8])
    with pytest.raises(RuntimeError, match=r"through NumPy or \.data.*clone"):
        last.sum().backward()


@DEVICES
def test_advection_with_a_velocity_refilled_before_backward(device):
    c, g = leaf(6, 5, device=device), leaf(6, 5, device=device).detach()
    velocity = leaf(6, 5, device=device).detach()
    with warnings.catch_warnings(action="error"):
        last = revstep.advection_diffusion(c, velocity, 0.1, 0.05, 3)
    before = torch.autograd.grad(last, c, g, retain_graph=True)
    velocity.data.neg_()
    torch.testing.assert_close(torch.autograd.grad(last, c, g), before, rtol=0, atol=0)


@pytest.mark.gpu
def test_guarding_memory_does_not_wait_for_the_device():
    c, velocity = leaf(200, 200, device="cuda"), leaf(200, 200, device="cuda").detach()
    kappa = torch.tensor(0.1, dtype=c.dtype, device="cuda")
    run = lambda: torch.autograd.grad(  # noqa: E731
        revstep.advection_diffusion(c, velocity, kappa, kappa / 9, 3).sum(), c
    )
    expected = run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, expected)


def test_saved_tensor_hooks_are_no_change():
    u, f = leaf(3, 3), leaf(1500, 3, 3).detach()
    narrow = lambda t: t.float() if t.is_floating_point() else t.clone()  # noqa: E731
    widen = lambda t: t.double() if t.is_floating_point() else t  # noqa: E731
    with torch.autograd.graph.saved_tensors_hooks(narrow, widen):
        last = solved("xs", fused_step, u, f * 0.001, plain=False)
    plain = solved("xs", fused_step, u, f * 0.001, plain=True)
    gradients = (torch.autograd.grad(t.sum(), u) for t in (last, plain))
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-6)


@DEVICES
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.complex64])
def test_a_checksum_sees_moves_and_signs_in_any_layout(dtype, device):
    field = torch.randn(128, 256, dtype=dtype, device=device)
    for view in (field, field.T, field[::2, 1:], field[:, :1].expand(128, 9), field[0, 0]):
        for change in (torch.neg, lambda t: t.roll(1, 0), lambda t: t + 1):
            before = checksum(view)
            assert torch.equal(checksum(view), before)
            field.copy_(change(field))
            assert not torch.equal(checksum(view), before)


def test_a_step_that_hooks_a_captured_tensor_is_refused():
    """The plain loop adds one hook for each step, and running steps again would add more."""
    k = torch.ones(3, requires_grad=True)

    def step(u):
        k.register_hook(lambda g: 2 * g)
        return u * k

    with pytest.raises(RuntimeError, match="the hooks of a captured tensor"):
        revstep.loop(step, torch.ones(3), steps=4, backend="torch")
