"""The shortest way through a call of a promised step: straight to the loop of the call before.

For a few steps of a small grid, checking the arguments and building a `Loop` take longer than the
kernels. All of that follows from the forms of the tensors and from the context. So a plain call (on
tensors or tuples of them, with the default tape, under no mode or transform) is remembered by
those. Anything else, and any doubt, takes the usual way.
"""

import threading
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revstep.compiler.executor.compiled_call import CompiledCall
from revstep.compiler.frontend.promised import Reuse
from revstep.core import cache, devices, torch_private, tracing
from revstep.core.backends import Backend
from revstep.core.specs import Leaves
from revstep.runtime import function, replay, shape_inference, short
from revstep.runtime.call import Call, Promise
from revstep.runtime.ending import Ending
from revstep.runtime.kept import Kept
from revstep.runtime.loop import Loop
from revstep.tape import options

# The most calls that are remembered for one step.
_MOST_ROUTES = 32

_PLAIN_CLASSES = (Tensor, torch.nn.Parameter)


class _Gpu(NamedTuple):
    """The GPU of a call, and whether kernels there add in no fixed order."""

    device: torch.device
    has_atomics: bool

    def is_plain(self) -> bool:
        """Whether no setting is on that the usual way would have to deal with."""
        if self.has_atomics and torch.are_deterministic_algorithms_enabled():
            return False
        return not (
            torch.is_autocast_enabled(self.device.type) or devices.is_capturing(self.device)
        )


class _Route(NamedTuple):
    """An earlier call, without its tensors.

    Attributes:
        reuse: Gives the parameters of its trace.
        forms: Those that the parameters had.
        loop: That it ran.
        shortcut: That of the loop, if it has one.
        call: Gives the outputs their structure.
        gpu: If any of its tensors was on one.
    """

    reuse: Reuse
    forms: list[Hashable]
    loop: Loop
    shortcut: short.Shortcut | None
    call: Call
    gpu: _Gpu | None


# By the owner of a promise, and then by `Request.key`.
_routes = cache.weak_table()
_lock = threading.Lock()


class Request(NamedTuple):
    """A plain call, before its arguments have been checked.

    Attributes:
        owner: Of its promise.
        key: Is the same for calls that pass the same checks, and differ only in their parameters.
        state: Its leaves.
        xs: Its leaves.
        backend: The one that the user asked for.
    """

    owner: object
    key: Hashable
    state: Leaves
    xs: Leaves
    backend: Backend

    @classmethod
    def of(
        cls,
        promise: Promise,
        state: object,
        xs: object,
        backend: Backend,
        counts: tuple[int | None, Kept | None],
    ) -> "Request | None":
        """None unless the call is plain. `counts` are the user's `steps`, and the kept ones."""
        leaves, stacks = _leaves(state), _leaves(xs)
        if leaves is None or stacks is None or type(backend) is not str:
            return None
        if type(counts[0]) not in (int, type(None)) or not _is_context_plain():
            return None
        key = (
            id(promise.instance),
            promise.variant,
            backend,
            counts,
            type(state),
            type(xs),
            len(leaves),
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch_private.is_forward_ad_enabled(),
            torch.get_default_dtype(),
            torch.get_num_threads(),
            *map(replay.form, leaves + stacks),
        )
        return cls(promise.owner, key, leaves, stacks, backend)

    def run(self, step: object, instance: object, args: Sequence[object]) -> tuple[Any] | None:
        """What the user gets, in a tuple, if an earlier call shows the way."""
        routes = _routes.get(self.owner)
        route = None if routes is None else routes.get(self.key)
        if route is None or (route.gpu is not None and not route.gpu.is_plain()):
            return None
        params = route.reuse.parameters(step, instance, args)
        if params is None or list(map(replay.form, params)) != route.forms:
            return None
        inputs = (*self.state, *self.xs, *params)
        if route.shortcut is None:
            loop = replace(route.loop, ending=Ending()) if route.loop.ending else route.loop
            return (route.call.result(function.run(loop, inputs)),)
        return (route.call.result(route.shortcut.run(route.loop, inputs)),)

    def remember(self, fused: CompiledCall, reuse: Reuse) -> None:
        """Note this call, if its loop takes the user's tensors as they are."""
        traced, known = fused.traced, reuse.known
        if fused.code.whole is None or fused.adapters or known.has_bodies:
            return
        gpu = None
        if on_gpu := [leaf for leaf in fused.inputs if devices.is_asynchronous(leaf.device)]:
            gpu = _Gpu(on_gpu[0].device, fused.code.whole.computes_indices)
            if not gpu.is_plain():
                return
        if len(self.state) > 1 and any(known.written):  # they must be seen not to share memory
            return
        loop = fused.loop(self.backend, tape=options.checked(None), progress=False)
        forms = list(map(replay.form, traced.params))
        shortcut = short.find(loop, fused.inputs)
        route = _Route(reuse, forms, loop, shortcut, traced.call.emptied(), gpu)
        with _lock:
            routes = _routes.setdefault(self.owner, {})
            routes[self.key] = route
            if len(routes) > _MOST_ROUTES:
                del routes[next(iter(routes))]


def forget(owner: object) -> None:
    """Drop all the routes of a step."""
    with _lock:
        _routes.pop(owner, None)


def _leaves(value: Any) -> Leaves | None:
    if value is None:
        return ()
    leaves: Leaves = value if type(value) is tuple else (value,)
    for leaf in leaves:
        if type(leaf) not in _PLAIN_CLASSES or not (leaf.is_cpu or leaf.is_cuda) or leaf.is_nested:
            return None
        if leaf.layout is not torch.strided or torch_private.is_wrapped(leaf):
            return None
    return leaves


def _is_context_plain() -> bool:
    if torch_private.in_transform() or torch_private.in_dual_level() or not short.is_possible():
        return False
    if torch.is_autocast_enabled("cpu") or shape_inference.is_running():
        return False
    return not tracing.is_recording()
