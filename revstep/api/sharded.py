"""Hands a loop over a DTensor to `revstep.distributed`, which is imported only then."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from revstep.api.selection import Selection
from revstep.api.settings import Settings
from revstep.compiler.frontend.tracer import open_tracers
from revstep.core import functorch, trees
from revstep.core.backends import Backend
from revstep.runtime.call import Call
from revstep.runtime.ending import refuse_to_go_on
from revstep.runtime.kept import ALL, NONE, Listed
from revstep.runtime.while_call import as_condition
from revstep.tape import options

if TYPE_CHECKING:
    from revstep.distributed.run import ShardedCall


def is_sharded(state: object) -> bool:
    """Whether any leaf of a state is a DTensor, even inside the wrappers of `torch.func`."""
    module = sys.modules.get("torch.distributed.tensor")
    if module is None or not torch.distributed.is_initialized():
        return False
    leaves = (leaf for _, leaf in trees.flatten(state)[0] if isinstance(leaf, Tensor))
    tensors = (tensor for leaf in leaves for tensor in functorch.wrapper_chain(leaf))
    return any(isinstance(tensor, module.DTensor) for tensor in tensors)


def run(
    step: Callable[..., Any],
    state: object,
    xs: object,
    args: tuple[object, ...],
    settings: Settings,
    steps: int | None,
    ys: Selection | None,
    *,
    is_reversed: bool = False,
) -> Any:
    """`scan`, or `loop` if there are no `ys`."""
    call = Call(step, scanning=ys is not None, kept=ALL if ys is None else ys.kept)
    call.is_reversed = is_reversed
    order = None if ys is None else ys.order
    prepared = _prepare(call, state, xs, args, settings, steps, order)
    if ys is not None:
        ys.check_count(call.steps)
        if is_reversed and not isinstance(ys.kept, Listed):
            order = list(reversed(range(ys.kept.before(call.steps))))
    if not call.steps:
        return state if ys is None else (state, None)
    tape = options.checked(settings.tape)
    return prepared.run(call.steps, call.kept, tape, order=order, progress=settings.progress)


def run_while(
    cond: Callable[..., Any],
    step: Callable[..., Any],
    state: object,
    args: tuple[object, ...],
    settings: Settings,
    limit: int,
) -> Any:
    """`while_loop`. If a gradient is needed it counts the steps first, and then takes them again.

    That lets the ranks agree on their tapes before any of them holds one.
    """

    def tested(state: object, _: None, *args: object) -> tuple[object, Tensor]:
        return state, as_condition(cond(state, *args))

    def stepped(state: object, _: None, *args: object) -> tuple[object, Tensor]:
        return tested(step(state, *args), None, *args)

    with torch.no_grad():
        _, starts = run(
            tested, state, None, args, settings._replace(progress=False), 1, Selection(ALL)
        )
    if not starts:
        return state
    if not limit:
        refuse_to_go_on(limit)
    prepared = _prepare(Call(stepped, scanning=True, kept=ALL), state, None, args, settings, limit)
    count, last = prepared.count_steps()
    if prepared.needs_grad():
        tape = options.checked(settings.tape)
        last, _ = prepared.run(count, NONE, tape, order=None, progress=settings.progress)
    return last


def run_solve(solve: Callable[..., Any], vectors: tuple[object, ...], backend: Backend) -> Any:
    """`solve(*vectors)`, as the one step of a loop whose state they are.

    Inside a step, the tracer gives stand-ins for the vectors that are captured.
    """
    if open_tracers():
        paths, structure = trees.flatten(vectors)
        leaves = (torch.clone(leaf) if isinstance(leaf, Tensor) else leaf for _, leaf in paths)
        vectors = structure.unflatten(list(leaves))
        if not is_sharded(vectors):
            return solve(*vectors)

    def step(state: tuple[object, ...]) -> tuple[object, ...]:
        return solve(*state), *state[1:]

    settings = Settings(tape=None, backend=backend, progress=False, strong_zero=False)
    return run(step, vectors, None, (), settings, 1, None)[0]


def _prepare(
    call: Call,
    state: object,
    xs: object,
    args: tuple[object, ...],
    settings: Settings,
    steps: int | None,
    order: list[int] | None = None,
) -> "ShardedCall":
    """Bind a call, and have all ranks trace and split its step."""
    from revstep.distributed.run import ShardedCall

    settings.check()
    if settings.monitor is not None:
        raise NotImplementedError(
            "a loop over a DTensor takes no monitor; return what you want to see as a scan's y"
        )
    backend, strong_zero = settings.backend, settings.strong_zero
    return ShardedCall(
        call, state, xs, args, steps, backend=backend, strong_zero=strong_zero, order=order
    )
