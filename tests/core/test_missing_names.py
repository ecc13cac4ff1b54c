"""Without any one private name of PyTorch's, a result is right or the error is clear.

PyTorch uses these names itself, so they are hidden from revstep's lookup and not deleted.
"""

import contextlib
import functools
import warnings
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint

import revstep
from revstep.check import workload
from revstep.core import errors, lookup, torch_private
from tests.core import private_names
from tests.support import run_python

PATHS = list(lookup.found)
DEFINITIONS = torch_private.__loader__.get_code(torch_private.__name__)

# Without one of these there are no loops at all. Any other name has a fallback or a lesser feature.
ESSENTIAL = {
    "torch.Tensor._version.__get__",
    "torch._C.DisableTorchFunction",
    "torch._C._autograd._get_sequence_nr",
    "torch._C._FunctionBase._sequence_nr",
    "torch._C._functions.DelayedError",
    "torch.utils._pytree.tree_flatten_with_path",
}


@contextlib.contextmanager
def hidden(path):
    """Define `torch_private` again, in place, as if PyTorch lacked `path`."""
    resolve, definitions = lookup.resolve, dict(vars(torch_private))
    try:
        with mock.patch.dict(lookup.found), warnings.catch_warnings(action="ignore"):
            with mock.patch.object(lookup, "resolve", lambda p: None if p == path else resolve(p)):
                exec(DEFINITIONS, vars(torch_private))
            yield
    finally:
        vars(torch_private).update(definitions)


def step(u, rate):
    return u + rate * (u.roll(1, 0) - u * u)


LAYER = torch.nn.Linear(3, 3, dtype=torch.float64).requires_grad_(False)
OFFSETS, COLUMNS = torch.tensor([0, 1, 3, 4, 4]), torch.tensor([2, 0, 1, 3])


def loop(u, ours, backend="auto"):
    rate = u.mean()
    if ours:
        return revstep.loop(step, u, rate, steps=2, backend=backend)
    return step(step(u, rate), rate)


def capturing_loop(u, ours):
    def capturing(v):
        return step(LAYER(v), rate)

    rate = u.mean()
    if ours:
        return revstep.loop(capturing, u, steps=2, backend="torch")
    return capturing(capturing(u))


def advection(u, ours):
    if ours:
        return revstep.advection_diffusion(u, u, 0.1, 0.1, 2)
    return workload.plain_loop(u, u, 0.1, 0.1, 2)


def gather(u, ours):
    x = u[:, 0]
    if ours:
        return revstep.csr_gather(x, OFFSETS, COLUMNS)
    return torch.stack([x[2], x[0] + x[1], x[3], 0 * x[0]])


@revstep.custom_op("revstep_tests::missing_names")
def operator(u):
    return loop(u, ours=True)


def loop_operator(u, ours):
    return operator(u) if ours else loop(u, ours)


def gradient(f, u):
    u = u.clone().requires_grad_()
    y = f(u)
    return torch.cat([y.flatten(), torch.autograd.grad(y.square().sum(), u)[0].flatten()])


def dual(f, u):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(u, u))).tangent


def checkpointed(f, u, **options):
    return gradient(lambda u: checkpoint.checkpoint(f, u, use_reentrant=False, **options), u)


def under(mode, f, u):
    with mode():
        return gradient(f, u)


def compiled(f, u):
    torch.compiler.reset()
    return gradient(torch.compile(f, backend="aot_eager"), u)


SELECTIVE = functools.partial(checkpoint.create_selective_checkpoint_contexts, [])

# Each takes a function and its argument. A tracer's graph gets another argument than it saw.
USES = {
    "gradient": gradient,
    "forward mode": dual,
    "vmap of grad": lambda f, u: torch.vmap(torch.func.grad(lambda u: f(u).sum()), 2)(
        torch.stack([u, 2 * u], 2)
    ),
    "jvp": lambda f, u: torch.func.jvp(f, (u,), (u,))[1],
    "functionalize": lambda f, u: torch.func.functionalize(f)(u),
    "checkpoint": checkpointed,
    "selective checkpoint": functools.partial(checkpointed, context_fn=SELECTIVE),
    "function mode": functools.partial(under, private_names.CallLog),
    "dispatch mode": functools.partial(under, private_names.Passing),
    "make_fx": lambda f, u: gradient(make_fx(lambda u: f(u))(u), 2 * u),
    "pre-dispatch": lambda f, u: gradient(make_fx(lambda u: f(u), pre_dispatch=True)(u), 2 * u),
    "jit.trace": lambda f, u: torch.jit.trace(lambda u: f(u), u, check_trace=False)(2 * u),
    "compile": compiled,
}
CALLS = (loop, capturing_loop, advection, gather, loop_operator)
U = torch.linspace(0.1, 0.5, 12, dtype=torch.float64).view(4, 3)


@functools.cache
def expected(use, call):
    with warnings.catch_warnings(action="ignore"):
        return USES[use](functools.partial(call, ours=False), U)


def works(use, call, path):
    """Whether `call` gives the right result under `use`. If not, its error must be ours."""
    want = expected(use, call)
    try:
        with hidden(path):
            got = USES[use](functools.partial(call, ours=True), U)
    except Exception as error:
        if not is_refusal(error, path):
            raise
        return False
    torch.testing.assert_close(got, want, msg=lambda text: f"{call.__name__}, {use}: {text}")
    return True


def is_refusal(error, path):
    """Dynamo and `pytest.raises` put errors of their own around ours."""
    while error is not None and not isinstance(error, lookup.MissingTorchNameError):
        error = error.__context__
    return error is not None and path in str(error) and "install a PyTorch" in str(error)


@pytest.mark.parametrize("path", PATHS)
def test_the_plain_calls(path):
    assert works("gradient", loop, path) or path in ESSENTIAL
    assert works("gradient", advection, path) or path in ESSENTIAL
    assert works("gradient", gather, path) or path in ESSENTIAL
    works("gradient", capturing_loop, path)


@pytest.mark.parametrize("path", PATHS)
def test_each_fallback_behaves_as_the_name_does(path):
    with hidden(path):
        for check in private_names.CHECKS:
            try:
                check()
            except Exception as error:
                if not is_refusal(error, path):
                    raise


@pytest.mark.parametrize(
    ("path", "use"),
    [
        ("torch._C._are_functorch_transforms_active", "vmap of grad"),
        ("torch._C._functorch.is_functorch_wrapped_tensor", "vmap of grad"),
        ("torch._C._functorch.is_batchedtensor", "vmap of grad"),
        ("torch._C._functorch.maybe_current_level", "jvp"),
        ("torch.autograd.forward_ad._current_level", "forward mode"),
        ("torch._C._len_torch_dispatch_stack", "make_fx"),
        ("torch._C._is_tracing", "jit.trace"),
        ("torch.utils.checkpoint._CachedTorchDispatchMode", "selective checkpoint"),
        ("torch._C._dynamo.eval_frame.get_eval_frame_callback", "compile"),
    ],
)
def test_a_fallback_keeps_its_feature(path, use):
    assert path in PATHS
    assert works(use, loop, path)


@pytest.mark.parametrize(
    ("path", "use"),
    [
        ("torch._C._functorch.TransformType.Functionalize", "functionalize"),
        ("torch._C._is_fwd_grad_enabled", "forward mode"),
        ("torch._C._get_dispatch_mode", "make_fx"),
        ("torch._C.DispatchKey.PreDispatch", "pre-dispatch"),
        ("torch._C._autograd._top_saved_tensors_default_hooks", "checkpoint"),
    ],
)
def test_what_cannot_be_told_is_refused(path, use):
    assert not works(use, loop, path)


@pytest.mark.long
@pytest.mark.parametrize("path", PATHS)
def test_every_call_under_every_use(path):
    for use in USES:
        for call in CALLS:
            works(use, call, path)


def test_a_slower_fallback_warns_once():
    with hidden("torch._assert_async"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        errors.warn_once.cache_clear()
        for _ in range(2):
            torch_private.assert_async(torch.tensor(True), "")
    (warning,) = caught
    assert "the host waits" in str(warning.message)
    assert "torch._assert_async" in str(warning.message)


def test_the_package_imports_without_any_of_them():
    done = run_python(
        """
        import importlib.util, sys, torch
        package = importlib.util.find_spec("revstep")
        sys.modules["revstep"] = importlib.util.module_from_spec(package)
        from revstep.core import lookup
        lookup.resolve = lambda path: None
        package.loader.exec_module(sys.modules["revstep"])
        import revstep.__main__
        assert not any(lookup.found.values()) and "torch._dynamo" not in sys.modules
        try:
            revstep.loop(torch.sin, torch.ones(2), steps=2)
        except lookup.MissingTorchNameError as error:
            print(error)
        """
    )
    assert done.stdout.startswith("revstep cannot support")
