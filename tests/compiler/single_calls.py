"""Holds one call to PyTorch as a step of its own, by evaluating its schedules."""

import functools
import math

import torch
from torch.utils import _pytree as pytree

from revstep.compiler.debug.compare import difference, random_like, vjp
from revstep.compiler.frontend import tracing
from revstep.compiler.frontend.partition import partition
from revstep.compiler.ir.arrays import Kind
from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.evaluate import evaluate
from revstep.compiler.pipeline import CompiledStep
from revstep.core import errors
from revstep.core.tensors import as_real, is_differentiable

# Other values for a call's tensors.
VALUES = {
    "ties": lambda t: (t * 1.7).round().remainder(5) / 2 - 1,
    "kinks": lambda t: (t * 7.3).round().remainder(13) - 6,
    "zeros": torch.zeros_like,
    "large values": lambda t: t * 400,
    "infinities": lambda t: t.where((t * 97).round() % 5 != 0, -math.inf),
    "NaNs": lambda t: t.where((t * 97).round() % 7 != 0, math.nan),
}


def tensors_of(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def with_values(name, tensor):
    """A tensor with the named `VALUES`. Each part of a complex one gets its own."""
    if tensor.is_complex():
        return torch.view_as_complex(VALUES[name](as_real(tensor)).contiguous())
    return VALUES[name](tensor)


def assert_call_fuses(function, *tensors, values=()):
    """It fuses whole and is right, on these tensors and on the named `VALUES` made from them."""
    faults = []
    cases = {name: tuple(with_values(name, t) for t in tensors) for name in values}
    cases["as given"] = tensors
    for name, case in cases.items():
        assert check_call(function, (case, {}), torch.float64, name, faults), (name, faults)
    assert not faults


def check_call(function, arguments, dtype, label="", faults=None):
    """Whether a call fuses, or None if it is no test of that.

    Given a list of `faults`, it also compares values and gradients, and adds what differs.
    """
    leaves, structure = pytree.tree_flatten(arguments)
    tensors = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
    if any(tensor.layout != torch.strided for tensor in tensors.values()):
        return None
    # Indices and masks are constants in double precision, and part of the state in other dtypes.
    is_double = dtype.to_real() == torch.float64
    varying = [i for i, t in tensors.items() if not is_double or is_differentiable(t)]
    kernel_dtype = torch.float64 if dtype == torch.int64 else dtype.to_real()

    def step(state, _):
        given = dict(zip(varying, state[1:], strict=True))
        args, kwargs = structure.unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)])
        return state, tensors_of(function(*args, **kwargs))

    state = [torch.zeros(2, dtype=kernel_dtype), *(tensors[i].contiguous() for i in varying)]
    try:
        expected = _in_pytorch(step, state)
    except Exception:  # a variation that PyTorch refuses
        return None
    ys = [value for (kind, _), value in expected.items() if kind is Kind.Y]
    if not varying or not ys or any(y.layout != torch.strided for y in ys):
        return None
    try:
        traced = _traced_if_whole(step, state)
        if traced is None:
            return False if all(t.numel() for t in (*state, *ys)) else None
        if faults is None:
            return True
        actual = _in_kernels(traced, state, expected)
    except Exception as error:
        if faults is not None:
            faults.append(f"{label}: {type(error).__name__}: {error}")
        return False
    # Which parts a complex infinity turns into NaN depends on the formula.
    has_complex = any(tensor.is_complex() for tensor in (*state, *ys))
    for (kind, number), wanted in expected.items():
        found = actual.get((kind, number), torch.zeros_like(as_real(wanted)))
        if has_complex:
            found, wanted = _where_finite(found, wanted)
            if kind is Kind.STATE_GRAD and not all(leaf.isfinite().all() for leaf in state):
                found = found.where(found.isfinite() & wanted.isfinite(), wanted)
        if kind is Kind.STATE_GRAD:
            # The order of a sum decides between infinity and NaN. At an input that is NaN,
            # PyTorch's own kernels differ, and at one that is infinite, `prod` divides by it.
            leaf = as_real(state[number])
            counts = leaf.isfinite() | (leaf.isinf() & ~wanted.isnan())
            found = found.reshape(wanted.shape)
            found, wanted = (g.where(g.isfinite() & counts, math.nan) for g in (found, wanted))
        if not wanted.is_floating_point():
            wanted = wanted.double()  # for its tolerance
        if wanted.numel() and (how := difference(found, wanted)):
            faults.append(f"{label}: {kind} {number} {how}")
    return True


def _where_finite(found, wanted):
    """Both as real tensors, which are NaN in the cells of which any part is not finite."""
    found = found.reshape(as_real(wanted).shape)
    if not wanted.is_complex():
        return (t.where(t.isfinite(), math.nan) for t in (found, wanted))
    return (t.where(t.isfinite().all(-1, True), math.nan) for t in (found, as_real(wanted)))


def _in_pytorch(step, state):
    """The step's y, and the state's gradient if PyTorch has one, by the kernels' names for them."""
    state = [leaf.detach().clone().requires_grad_(is_differentiable(leaf)) for leaf in state]
    _, ys = step(state, None)
    results = {(Kind.Y, i): y for i, y in enumerate(ys)}
    sources = {(Kind.STATE_GRAD, i): leaf for i, leaf in enumerate(state) if leaf.requires_grad}
    try:
        return results | vjp(ys, sources, list(map(random_like, ys)))
    except RuntimeError:  # it has no derivative
        return results


def _traced_if_whole(step, state):
    try:
        traced = tracing.trace(step, [leaf.clone() for leaf in state], scan=True)
        return traced if _graph(traced.trace) is not None else None
    except errors.Unsupported:
        return None


@functools.lru_cache(1)
def _graph(trace):
    return partition(trace, strong_zero=False).whole


@functools.lru_cache(1)
def _schedules(graph, dtype):
    """Of the forward step, and of the reverse step if there is one."""
    code = CompiledStep(graph, dtype, "c", strong_zero=False)
    floats = (array for array in graph.inputs() if array.dtype.is_floating_point)
    needs_grad = code.active(frozenset(a.name for a in floats if a.kind is Kind.STATE))
    reverse = code.reverse(needs_grad, needs_grad.intersection(code.results))
    return [code.forward(with_y=True).schedule, *([reverse.kernel.schedule] if reverse else [])]


def _in_kernels(traced, state, expected):
    """The same as `_in_pytorch`, from the step's schedules."""
    schedules = _schedules(_graph(traced.trace), traced.trace.dtype)
    tensors = {(Kind.PARAM, i): param for i, param in enumerate(traced.params)}
    for i, leaf in enumerate(state):
        tensors |= {(Kind.STATE, i): leaf, (Kind.NEXT_GRAD, i): torch.zeros_like(leaf)}
    tensors |= {(Kind.Y_GRAD, i): random_like(y) for (k, i), y in expected.items() if k is Kind.Y}
    inputs = Environment(tensors, traced.scalars, traced.objects)
    with torch.no_grad():
        return {a.name: value for s in schedules for a, value in evaluate(s, inputs).items()}
