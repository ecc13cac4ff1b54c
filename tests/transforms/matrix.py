"""Every public call, and every tracer and transform of PyTorch, in forms that compose.

A call is a function of two tensors of shape SHAPE that returns a third. A wrapper turns one such
function into another. Tracers see other inputs than the ones that their results are then run on.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from functorch.compile import aot_function, nop
from torch import func
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint

import revstep
from revstep.check import workload
from tests.loop.support import plain_loop, plain_scan

SHAPE = (2, 3)


def inputs(seed):
    generator = torch.Generator().manual_seed(seed)
    return tuple(0.6 * torch.randn(SHAPE, dtype=torch.float64, generator=generator) for _ in "up")


def fused(loop, u, p):
    return loop(lambda u: u + 0.3 * (p.cos() * u.roll(1, 1)).tanh(), u, steps=2)


def scanned(scan, u, p):
    def step(u, x, k):
        u = (u * k + x * u.roll(1, 1)).tanh()
        return u, u.sum(0)

    last, ys = scan(step, u, p, p.cos(), every=2)
    return last * ys


def partly_fused(scan, u, p):
    def step(u, x):
        u = (0.5 * u * u.roll(1, 1) + x).tanh()
        return (u @ p.T).sort().values @ p, u[0]

    last, ys = scan(step, u, p)
    return last + ys


def unfused(loop, u, p):
    return loop(lambda u: ((u @ p.T).sort().values @ p).sin(), u, steps=2)


def advected(advection_diffusion, u, p):
    return advection_diffusion(u, p, 0.1 * p[0, 0] ** 2, 0.1, 2)


OFFSETS, INDICES = [0, 2, 2, 6], [0, ~2, 1, 1, ~0, 2]
MESH = revstep.CSR(OFFSETS, INDICES, 3, signed=True)


def plain_gather(x, weights=None):
    signed = [-x[..., ~i] if i < 0 else x[..., i] for i in INDICES]
    terms = torch.stack(signed, -1) * (1 if weights is None else weights)
    return torch.stack([terms[..., :2].sum(-1), 0 * terms[..., 0], terms[..., 2:].sum(-1)], -1)


def gathered(gather, u, p):
    return gather(gather(u.sin(), p.flatten()).sin() * p)


def gather_once(x, weights=None):
    return revstep.csr_gather(x, OFFSETS, INDICES, weights, signed=True)


@revstep.custom_op("revstep_tests::matrix")
def operator(u, p):
    return fused(revstep.loop, u, p)


def _call(function, ours, plain):
    return (lambda u, p: function(ours, u, p)), (lambda u, p: function(plain, u, p))


def eager_loop(*args, **options):
    return revstep.loop(*args, **options, backend="torch")


# Ours, and the same in plain PyTorch.
CALLS = {
    "fused loop": _call(fused, revstep.loop, plain_loop),
    "fused scan": _call(scanned, revstep.scan, plain_scan),
    "partly fused scan": _call(partly_fused, revstep.scan, plain_scan),
    "unfused loop": _call(unfused, eager_loop, plain_loop),
    "advection_diffusion": _call(advected, revstep.advection_diffusion, workload.plain_loop),
    "csr_gather": _call(gathered, gather_once, plain_gather),
    "CSR": _call(gathered, MESH, plain_gather),
    "custom_op": (lambda u, p: operator(u, p), lambda u, p: fused(plain_loop, u, p)),
}


def grad(f):
    return lambda u, p: sum(func.grad(lambda *args: f(*args).sin().sum(), (0, 1))(u, p))


def vjp(f):
    return lambda u, p: torch.sub(*func.vjp(f, u, p)[1](u.cos()))


def jvp(f):
    return lambda u, p: torch.add(*func.jvp(f, (u, p), (p.cos(), u.sin())))


def duals(f):
    def g(u, p):
        with forward_ad.dual_level():
            y = f(forward_ad.make_dual(u, p.cos()), forward_ad.make_dual(p, u.sin()))
            return torch.add(*forward_ad.unpack_dual(y))

    return g


def linearize(f):
    return lambda u, p: func.linearize(f, u, p)[1](p.cos(), u.sin())


def vmap(f):
    def g(u, p):
        ys = func.vmap(f)(torch.stack([u, p]), torch.stack([p, 0.5 * u]))
        return ys[0] - 2 * ys[1]

    return g


def _of_a_row(derivative):
    """The derivative by a row that is added to both inputs, which keeps the matrices small."""

    def wrapper(f):
        def g(u, p):
            matrix = derivative(lambda row: f(u + row, p - row)[:, 0].sin())(u[0])
            return matrix if matrix.ndim == 2 else (matrix * p[0]).sum(-1)

        return g

    return wrapper


def backward(f, context=None):
    def g(u, p):
        leaves = [t.detach().requires_grad_() for t in (u, p)]
        loss = (f(*leaves) * u.cos()).sum()
        if context is None:
            loss.backward()
        else:
            with context():
                loss.backward()
        return leaves[0].grad - leaves[1].grad

    return g


def compiled_autograd(f):
    compiler = torch.compile(backend="aot_eager")
    return backward(f, lambda: torch._dynamo.compiled_autograd._enable(compiler))


def _of_the_backward_pass(tracer):
    def wrapper(f):
        def g(u, p):
            leaves = [t.detach().requires_grad_() for t in (u, p)]
            y = f(*leaves)

            def pull(cotangent, _):
                return torch.sub(*torch.autograd.grad(y, leaves, cotangent, retain_graph=True))

            return tracer(pull)(u.cos(), p)

        return g

    return wrapper


def checkpointed(f, **options):
    return lambda u, p: checkpoint.checkpoint(f, u, p, use_reentrant=False, **options)


def selectively_checkpointed(f):
    """It keeps the results of some operators, which also run before and after the call."""
    aten = torch.ops.aten
    kept = [aten.mm.default, aten.tanh.default, aten.cos.default, aten.empty.memory_format]
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, kept)

    def surrounded(u, p):
        return f(u, p) + 0 * (u.tanh().cos() @ p.T @ p)

    return checkpointed(surrounded, context_fn=contexts)


class Module(torch.nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f, self.mesh = f, MESH  # symbolic_trace needs modules to be submodules

    def forward(self, u, p):
        return self.f(u, p)


def _make_fx(**options):
    return lambda f: make_fx(lambda u, p: f(u, p), **options)(*inputs(1))


def _export(strict):
    return lambda f: torch.export.export(Module(f), inputs(1), strict=strict).module()


def compile(f, **options):
    return torch.compile(lambda u, p: f(u, p), **{"backend": "aot_eager", **options})


def jit_trace(f):
    return torch.jit.trace(lambda u, p: f(u, p), inputs(1), check_trace=False)


def fake(f):
    def g(u, p):
        with FakeTensorMode() as mode:
            y = f(mode.from_tensor(u), mode.from_tensor(p))
        return torch.full(y.shape, y.dtype.itemsize, dtype=u.dtype)

    return g


def same(f):
    return f


class Wrapper(NamedTuple):
    apply: Callable
    meaning: Callable  # the same function, with no tracer
    outermost: bool = False  # it cuts the graph, so nothing can be put around it


def _transform(wrapper):
    return Wrapper(wrapper, wrapper)


WRAPPERS = {
    "grad": _transform(grad),
    "vjp": _transform(vjp),
    "jvp": _transform(jvp),
    "duals": _transform(duals),
    "vmap": _transform(vmap),
    "jacrev": _transform(_of_a_row(func.jacrev)),
    "jacfwd": _transform(_of_a_row(func.jacfwd)),
    "hessian": _transform(_of_a_row(func.hessian)),
    "linearize": Wrapper(linearize, lambda f: lambda u, p: jvp(f)(u, p) - f(u, p)),
    "functionalize": Wrapper(func.functionalize, same),
    "make_fx": Wrapper(_make_fx(), same),
    "make_fx fake": Wrapper(_make_fx(tracing_mode="fake"), same),
    "make_fx symbolic": Wrapper(_make_fx(tracing_mode="symbolic"), same),
    "make_fx pre_dispatch": Wrapper(_make_fx(pre_dispatch=True), same),
    "compile": Wrapper(compile, same),
    "export": Wrapper(_export(strict=False), same),
    "strict export": Wrapper(_export(strict=True), same),
    "jit.trace": Wrapper(jit_trace, same),
    "symbolic_trace": Wrapper(lambda f: torch.fx.symbolic_trace(Module(f)), same),
    "aot_function": Wrapper(lambda f: aot_function(lambda u, p: f(u, p), nop), same),
    "checkpoint": Wrapper(checkpointed, same),
    "selective checkpoint": Wrapper(selectively_checkpointed, same),
    "fake": Wrapper(fake, lambda f: lambda u, p: torch.full_like(u, 8), True),
    "backward": Wrapper(backward, backward, True),
    "checkpointed backward": Wrapper(lambda f: backward(checkpointed(f)), backward, True),
    "compiled autograd": Wrapper(compiled_autograd, backward, True),
    "make_fx of backward": Wrapper(_of_the_backward_pass(_make_fx()), backward, True),
    "compile of backward": Wrapper(_of_the_backward_pass(compile), backward, True),
    "jit.trace of backward": Wrapper(_of_the_backward_pass(jit_trace), backward, True),
}
