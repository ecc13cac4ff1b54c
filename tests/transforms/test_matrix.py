"""Every public call under every pair of tracers and transforms: right, or a clear error."""

import contextlib
import functools
import re
import sys
import traceback

import pytest
import torch
from torch._functorch import eager_transforms
from torch.autograd import forward_ad

from tests.transforms.matrix import CALLS, WRAPPERS, inputs

# PyTorch's tracers warn freely. Our own warnings of unrolled and unfused loops have other tests.
pytestmark = pytest.mark.filterwarnings("ignore")

# Our refusals, each with the tracers that may cause it.
REFUSALS = {
    "is a Proxy of torch.fx.symbolic_trace": "symbolic_trace",
    "revstep runs this outside the graph": "strict export",
    "jit.trace cannot read the shape": "jit.trace",
    "has no forward mode inside a compiled graph": "duals",
    "backward pass of a loop cannot be traced alone": "of backward",
    "backward pass of the operator .* cannot be transformed": "make_fx|export|compile|aot_function",
}


def wrapped_value(f, names, field):
    if "torch._dynamo" in sys.modules and any("compile" in name for name in names):
        torch.compiler.reset()
    for name in reversed(names):
        f = getattr(WRAPPERS[name], field)(f)
    return f(*inputs(2)).detach()


def evaluate(f, names, field):
    try:
        return wrapped_value(f, names, field)
    except Exception as error:
        # What fails may leave a checkpoint, forward mode or a transform open for the next test.
        traceback.clear_frames(error.__traceback__)
        with contextlib.suppress(RuntimeError):
            torch._C._exit_dual_level(level=0)
        forward_ad._current_level, eager_transforms.JVP_NESTING = -1, 0
        while torch._C._functorch.peek_interpreter_stack() is not None:
            torch._C._functorch.pop_dynamic_layer_stack()
        raise


@functools.cache
def pytorch_can(call, names):
    """Whether these wrappers are right about the same function in plain PyTorch."""
    plain = CALLS[call][1]
    with contextlib.suppress(Exception):
        return torch.allclose(*(evaluate(plain, names, field) for field in ("apply", "meaning")))
    return False


def check(call, *names):
    """`names` are the wrappers, from the outermost."""
    ours, plain = CALLS[call]
    try:
        actual = evaluate(ours, names, "apply")
    except Exception as error:
        for message, causes in REFUSALS.items():
            if re.search(message, str(error)) and re.search(causes, " ".join(names)):
                return
        if pytorch_can(call, names):
            raise
        pytest.skip("PyTorch cannot do this with plain operations")
    try:
        expected = evaluate(plain, names, "meaning")
    except RuntimeError:
        pytest.skip("PyTorch cannot do this with plain operations")
    if not torch.allclose(actual, expected) and not pytorch_can(call, names):
        with contextlib.suppress(Exception):
            if torch.allclose(actual, evaluate(plain, names, "apply")):
                pytest.skip("PyTorch gives this same wrong value with plain operations")
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize(
    "case",
    [
        ("fused loop", "linearize"),
        ("fused loop", "make_fx", "grad"),
        ("fused loop", "compile", "jvp"),
        ("fused loop", "strict export"),
        ("fused loop", "symbolic_trace"),
        ("fused loop", "make_fx of backward", "vmap"),
        ("fused scan", "backward", "export"),
        ("fused scan", "backward", "selective checkpoint"),
        ("partly fused scan", "backward", "selective checkpoint"),
        ("partly fused scan", "make_fx symbolic"),
        ("unfused loop", "backward", "jit.trace"),
        ("unfused loop", "functionalize", "vmap"),
        ("advection_diffusion", "compile", "duals"),
        ("advection_diffusion", "jvp", "make_fx fake"),
        ("advection_diffusion", "linearize"),
        ("csr_gather", "linearize"),
        ("csr_gather", "functionalize", "grad"),
        ("csr_gather", "backward", "symbolic_trace"),
        ("CSR", "compile", "jvp"),
        ("CSR", "hessian", "make_fx"),
        ("CSR", "make_fx of backward"),
        ("CSR", "fake"),
        ("custom_op", "compile", "grad"),
        ("custom_op", "duals", "export"),
        ("custom_op", "backward", "aot_function"),
    ],
    ids=" / ".join,
)
def test_a_sample(case):
    try:
        check(*case)
    except pytest.skip.Exception as skipped:
        pytest.fail(f"{skipped}, but these cases are known to work")


@pytest.mark.long
@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("call", CALLS)
def test_each_alone(call, name):
    check(call, name)


@pytest.mark.long
@pytest.mark.parametrize("inner", [name for name in WRAPPERS if not WRAPPERS[name].outermost])
@pytest.mark.parametrize("outer", WRAPPERS)
@pytest.mark.parametrize("call", CALLS)
def test_each_pair(call, outer, inner):
    check(call, outer, inner)
