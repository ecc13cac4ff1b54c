"""Closure conversion: makes a `Map` of the user's function, with all that it uses as parameters."""

import contextlib
import functools

import torch
from torch import Tensor

from revstep.compiler.executor.compiling import try_compile
from revstep.compiler.executor.fallback import run_trace
from revstep.compiler.executor.parts import compile_trace
from revstep.compiler.executor.solves.maps import Map
from revstep.compiler.executor.workspace import Constants
from revstep.compiler.frontend import bodies, primitives
from revstep.compiler.frontend.inner_calls import Closure, call_inner
from revstep.compiler.frontend.instructions import Trace
from revstep.compiler.frontend.recording import Recorder
from revstep.compiler.frontend.tracing import TraceResult, trace_step
from revstep.compiler.pipeline import CompiledStep
from revstep.core import backends, errors, functorch, torch_private, tracing
from revstep.core.backends import Backend
from revstep.core.errors import BackendUnavailableError, Unsupported
from revstep.core.specs import Leaves
from revstep.eager.observer import CallObserver, under
from revstep.eager.python_state.snapshot import tensors_in_reach
from revstep.eager.substitution import Substitution, carries_derivative
from revstep.runtime.bindings import Bindings
from revstep.runtime.call import Call, CallInputs, Promise
from revstep.runtime.kept import ALL


class UserFunction(functools.partial[Leaves]):
    """A closure's function that calls one of the user's.

    It is a partial so that whatever looks through a step's variables sees that one.

    Attributes:
        promise: If the user's comes from `revstep.compile`.
    """

    promise: Promise | None = None


def convert(closure: Closure, example: Leaves, backend: Backend) -> tuple[Map, Leaves]:
    """A closure as a map, and its parameters. One that has no trace yet is called on `example`."""
    if closure.is_traced:
        trace, params, scalars, objects = closure.traced()
        inputs = bodies.Inputs(list(params), list(scalars), list(objects))
        if _has_bodies(trace):
            trace = bodies.with_bodies(trace, inputs)
        return _of_trace(trace, inputs, backend)

    assert isinstance(closure.function, UserFunction)
    call = Call(closure.function, scanning=False, kept=ALL, promise=closure.function.promise)
    given = call.bind(tuple(leaf.detach().contiguous() for leaf in example), None, closure.args, 2)
    if Substitution.is_lifting():
        # The step around it is being transformed, and a tracer would miss that step's substitutes.
        return _untraced(call, given, backend)
    with tracing.outside_saved_tensor_hooks(), tracing.outside_selective_checkpoints():
        traced = _trace(call, given, backend)
    if traced is None:
        return _untraced(call, given, backend)
    if traced.has_checks or traced.rng_states:
        what = "checks its values, draws random numbers or calls while_loop"
        backends.fall_back(backend, f"a solve's function {what}")
        return _untraced(call, given, backend)
    inputs = bodies.Inputs(traced.params, traced.scalars, traced.objects)
    return _of_trace(traced.trace, inputs, backend)


def code_of(trace: Trace, backend: Backend) -> CompiledStep | None:
    """A trace as one compiled step, if it fuses whole for this back end."""
    try:
        target = backends.resolve(backend, trace.device)
        if target == "torch":
            return None
        compiled = compile_trace(trace, target, False, False)
    except (Unsupported, BackendUnavailableError):
        return None
    return compiled.whole


def _trace(call: Call, inputs: CallInputs, backend: Backend) -> TraceResult | None:
    """As for a loop's step, but a named back end also takes a function of which nothing fuses.

    The rest of an iteration still has kernels.
    """
    try:
        fused = try_compile(call, inputs, backend, may_transpose=False).fused
    except BackendUnavailableError:
        backends.select(backend, call.device, lambda name: None)
        with contextlib.suppress(Unsupported):
            return trace_step(Recorder(call, inputs, strong_zero=False, all_sites=False))
        raise
    if fused is not None and fused.unfused and backend == "auto":
        errors.warn_once(
            "a solve's function runs in plain PyTorch, between kernels for the rest of each "
            f"iteration (naming the back end asks for that without this warning): {fused.unfused}"
        )
    return None if fused is None else fused.traced


def _has_bodies(trace: Trace) -> bool:
    callers = (primitives.apply_function, primitives.call_script, call_inner)
    return any(call.func in callers for call in trace.instructions)


def _of_trace(trace: Trace, inputs: bodies.Inputs, backend: Backend) -> tuple[Map, Leaves]:
    """The map of a trace whose state is x."""
    params, constants = tuple(inputs.param), Constants(inputs.scalar, inputs.object)

    def function(x: Leaves, params: Leaves) -> Leaves:
        return run_trace(trace, constants, 0, (*x, *params))

    code = code_of(trace, backend)
    return Map(function, code, constants, trace.leaves, len(params), backend), params


def _untraced(call: Call, inputs: CallInputs, backend: Backend) -> tuple[Map, Leaves]:
    """A map that calls the function itself, with substitutes for the tensors that it captures."""
    bindings = Bindings(call.roots())
    captured = _captured(call, inputs)
    bindings.settle(set(map(id, captured)))
    count = len(inputs.args)

    def function(x: Leaves, params: Leaves) -> Leaves:
        pairs = zip(captured, params[count:], strict=True)
        substitutes = {id(old): new for old, new in pairs if new is not old}
        x = tuple(leaf.clone() for leaf in x)  # it may write into them
        args = call.arguments(params[:count])
        if not substitutes:
            with bindings.restored():
                return call(1, x, (), args)[0]
        substitution = Substitution(substitutes, x + params)
        with bindings.restored(), substitution:
            y, _ = call(1, x, (), args)
        return tuple(map(substitution.substitute, y))

    params = inputs.args + captured
    return Map(function, None, Constants((), ()), len(inputs.state), len(params), backend), params


def _captured(call: Call, inputs: CallInputs) -> Leaves:
    """The outside tensors that one call uses, and those that another could give a derivative.

    A result with a history of its own is left out of those, since a backward pass would go on
    through that history whether the function used it or not.
    """
    x = tuple(leaf.clone() for leaf in inputs.state)
    observer = CallObserver(x + inputs.args)
    with torch.no_grad(), under(observer):
        y, _ = call(0, x, (), call.args)
        observer.digest(y)  # which may be a captured tensor itself
    used = [seen.tensor() for seen in observer.captured_versions]
    only_passed = set(map(id, inputs.args)).difference(map(id, tensors_in_reach(call.step)))
    reachable = filter(_may_matter, tensors_in_reach(*call.snapshot_roots()))
    found = (tensor for tensor in (*used, *reachable) if tensor is not None)
    return tuple({id(t): t for t in found if id(t) not in only_passed}.values())


def _may_matter(tensor: Tensor) -> bool:
    if torch_private.is_wrapped(tensor) or functorch.has_tangent(tensor):
        return True
    return carries_derivative(tensor) and tensor.is_leaf
