"""Every public call under every pair of tracers and transforms: right, or a clear error."""

import faulthandler
import gc
import json
import os
import re
import traceback

import pytest
import torch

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
    # PyTorch's own, when only a checkpoint's recomputation is traced, or Dynamo meets a Function.
    "during backward but not found in storage": "of backward selective checkpoint",
    "CheckpointError": "make_fx of backward checkpoint",
    "already unpacked once": "compile of backward .*checkpoint",
    # Likewise, when it copies a compiled backward graph that has constants, under a tracer.
    "argument of type: <class 'torch.storage": "make_fx of backward compile",
}


def evaluate(f, names, field="apply"):
    """The value of `f` inside the wrappers `names`, outermost first, or the text of its error."""
    try:
        for name in reversed(names):
            f = getattr(WRAPPERS[name], field)(f)
        result = f(*inputs(2))
        return result.tolist() if type(result) is torch.Tensor else f"a {type(result).__name__}"
    except Exception:
        return traceback.format_exc()


def evaluate_in_a_child(f, names):
    """A tracer that fails can leave PyTorch in a broken state, and some pairs crash it."""
    source, sink = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            gc.disable()
            faulthandler.disable()
            torch.set_num_threads(1)
            with open(sink, "w") as file:
                json.dump(evaluate(f, names), file)
        finally:
            os._exit(0)
    os.close(sink)
    with open(source) as file:
        text = file.read()
    status = os.waitpid(pid, 0)[1]
    return json.loads(text) if text else f"the process ended with status {status}"


def agree(a, b):
    if isinstance(a, str) or isinstance(b, str):
        return False
    a, b = (torch.tensor(values, dtype=torch.float64) for values in (a, b))
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-8, atol=1e-9)


def is_refusal(result, names):
    return isinstance(result, str) and any(
        re.search(message, result) and re.search(causes, " ".join(names))
        for message, causes in REFUSALS.items()
    )


CONSTANT = torch.arange(3, dtype=torch.int8)


def with_a_constant(u, p):
    return (u * p * CONSTANT).sin()


def with_a_new_scalar(u, p):
    return u * p * torch.full((), 0.1, dtype=u.dtype)


# Plain functions with a kind of constant that a call has, and that its plain twin lacks.
CONTROLS = {
    "CSR": with_a_constant,
    "csr_gather": with_a_constant,
    "advection_diffusion": with_a_new_scalar,
}


def check(call, *names):
    ours, plain = CALLS[call]
    actual, expected = evaluate_in_a_child(ours, names), evaluate(plain, names, "meaning")
    if agree(actual, expected) or is_refusal(actual, names):
        return
    theirs = evaluate_in_a_child(plain, names)
    if agree(actual, theirs):
        pytest.skip("PyTorch gives this same value with plain operations")
    if isinstance(actual, str) and not agree(theirs, expected):
        pytest.skip("PyTorch cannot do this with plain operations")
    if (control := CONTROLS.get(call)) is not None and not agree(
        evaluate_in_a_child(control, names), evaluate(control, names, "meaning")
    ):
        pytest.skip("PyTorch cannot do this with the kind of constant that the call has")
    pytest.fail(f"expected {expected}, got {actual}", pytrace=False)


def warm_up():
    """Imports and builds, once for all children, what most of them need."""
    for ours, _ in CALLS.values():
        for name in ("backward", "compile", "export", "linearize", "hessian", "compiled autograd"):
            evaluate(ours, [name])
    torch.compiler.reset()


@pytest.fixture(scope="module")
def warm():
    warm_up()


@pytest.mark.parametrize(
    "case",
    [
        ("fused loop", "linearize"),
        ("fused loop", "make_fx", "grad"),
        ("fused loop", "compile", "jvp"),
        ("fused loop", "strict export"),
        ("fused loop", "symbolic_trace"),
        ("fused loop", "make_fx of backward"),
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
    (ours, plain), names = CALLS[case[0]], case[1:]
    torch.compiler.reset()
    actual = evaluate(ours, names)
    assert agree(actual, evaluate(plain, names, "meaning")) or is_refusal(actual, names), actual


@pytest.mark.long
@pytest.mark.usefixtures("warm")
@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("call", CALLS)
def test_each_alone(call, name):
    check(call, name)


@pytest.mark.long
@pytest.mark.usefixtures("warm")
@pytest.mark.parametrize("inner", [name for name in WRAPPERS if not WRAPPERS[name].outermost])
@pytest.mark.parametrize("outer", WRAPPERS)
@pytest.mark.parametrize("call", CALLS)
def test_each_pair(call, outer, inner):
    check(call, outer, inner)
