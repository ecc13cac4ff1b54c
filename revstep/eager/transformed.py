"""Runs a step that could not be traced, under `torch.func` or in forward mode.

The transforms' Functions need all of a loop's inputs before it runs, and may run it more than once.
So one observed call of the step finds the tensors that it captures, and checks that it has no side
effects.
"""

from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from revstep.core import functorch
from revstep.core.specs import Leaves
from revstep.eager import flat_step, plain
from revstep.eager.loop import EagerLoop, RngReplay
from revstep.eager.observer import CallObserver, under
from revstep.eager.python_state.snapshot import Snapshot, tensors_in_reach
from revstep.eager.substitution import carries_derivative
from revstep.runtime import context, rng, state_writes, transforms
from revstep.runtime.call import Call, CallInputs
from revstep.runtime.loop import UNWATCHED, Watcher
from revstep.tape.options import Tape


def run(
    call: Call, inputs: CallInputs, *, tape: Tape, show_progress: bool, watcher: Watcher = UNWATCHED
) -> Leaves:
    """The outputs of a user's call whose tensors may be wrapped, or carry tangents."""
    reachable = tensors_in_reach(*call.snapshot_roots())
    needs_loop = watcher is not UNWATCHED or _may_need_tape((*inputs.state, *inputs.xs, *reachable))
    if not call.steps or not needs_loop:
        return plain.unrolled(call, inputs, show_progress=show_progress)

    devices = inputs.devices()
    generators = rng.Generators(devices)
    rng_states = generators.get_states()
    trial = _try_first_step(call, inputs)
    rng_states = generators.adopt(trial.observer.generators, rng_states)
    generators.set_states(rng_states)
    _check_side_effects(call, inputs, trial, generators)

    captured = _captured(call, inputs, reachable, trial.observer)
    rng_replay = RngReplay(generators, rng_states)
    loop = EagerLoop(
        state_count=len(inputs.state),
        xs_count=len(inputs.xs),
        **call.loop_settings(),
        tape=tape,
        progress=show_progress,
        step=flat_step.lift(call, len(inputs.state), captured),
        autocast=context.current_autocast({"cpu", *(device.type for device in devices)}),
        rng_replay=rng_replay,
    )
    outputs = watcher.run(
        loop, call.guarded(inputs.flat() + captured, loop.state_count), transforms.run
    )
    generators.set_states(rng_replay.after)
    if functorch.vmap_randomness_differs() and rng.drew(rng_replay.before, rng_replay.after):
        raise NotImplementedError(
            "under vmap, a step that draws random numbers can be differentiated only with "
            "randomness='same'; for noise that differs across the batch, pass it as scan's xs"
        )
    return outputs


def refuse_side_effect(changed: str | None) -> NoReturn:
    """Raise for a step that changes something, which `changed` names if it is known."""
    culprit = f", and this one changes {changed}" if changed else ""
    raise NotImplementedError(
        "a step that changes its arguments or Python state cannot be run under a transform or in "
        f"forward mode{culprit}; carry what changes in the state, or compute it before "
        "the loop and pass it as an argument or as xs"
    )


def _may_need_tape(tensors: Leaves) -> bool:
    """If not, the transforms can see every step of the plain loop, and keep nothing of it."""
    if any(map(functorch.needs_grad, tensors)):
        return True
    return functorch.in_grad_transform() and torch.is_grad_enabled()


class _Trial(NamedTuple):
    """A call of the first step, whose results were discarded."""

    observer: CallObserver
    snapshot: Snapshot  # of the Python state before it
    digest: int  # of its results


def _try_first_step(call: Call, inputs: CallInputs) -> _Trial:
    x = tuple(leaf[0] for leaf in inputs.xs)
    copies = state_writes.WritableState(call.state.names, inputs.state)
    observer = CallObserver(copies.leaves + x + inputs.args, grad_mode=True)
    snapshot = Snapshot.of(call.snapshot_roots())
    with under(observer), snapshot.watching():
        state, y = call(0, copies.leaves, x, call.args, keep=True)
        digest = observer.digest((state, y))
    # The next step would write into this one's results, and into any captured tensor among them.
    used = [t for seen in observer.captured_versions if (t := seen.tensor()) is not None]
    outside = (*used, *inputs.args)
    names = call.state.names + ["a tensor outside the state"] * len(outside)
    state_writes.refuse_shared(names, state + outside, copies.check())
    return _Trial(observer, snapshot, digest)


def _check_side_effects(
    call: Call, inputs: CallInputs, first: _Trial, generators: rng.Generators
) -> None:
    """Refuse a step that changes an outside tensor or Python state, except to fill a cache."""
    if any(seen.changed() is not None for seen in first.observer.captured_versions):
        refuse_side_effect("a tensor that is not its own")
    snapshot = first.snapshot
    changed = snapshot.change(caches=False)
    if snapshot.change() is not None and not snapshot.consumes:
        # If it has filled a cache, a second call does as the first did and changes nothing.
        with generators.preserved():
            second = _try_first_step(call, inputs)
        snapshot = second.snapshot
        if changed is None or _are_alike(first, second):
            changed = snapshot.change()
    if changed is not None:
        refuse_side_effect(f"`{changed}`")
    # Anything else that is opaque is left to the replay, which is compared with the forward pass.
    if snapshot.consumes:
        refuse_side_effect(snapshot.opaque)


def _are_alike(first: _Trial, second: _Trial) -> bool:
    """Whether two trials made the same calls, on the same outside tensors.

    Digests do not tell such tensors apart.
    """
    first_ids = [id(seen.tensor()) for seen in first.observer.captured_versions]
    second_ids = [id(seen.tensor()) for seen in second.observer.captured_versions]
    return first.digest == second.digest and first_ids == second_ids and id(None) not in first_ids


def _captured(
    call: Call, inputs: CallInputs, reachable: list[Tensor], observer: CallObserver
) -> Leaves:
    """The outside tensors with a derivative that the step can reach, or was seen to use."""
    # A tensor that is both passed and captured is two inputs.
    only_passed = set(map(id, inputs.args)).difference(map(id, tensors_in_reach(call.step)))
    used = [seen.tensor() for seen in observer.captured_versions]
    captured = {}
    for tensor in (*reachable, *used):
        if tensor is not None and carries_derivative(tensor) and id(tensor) not in only_passed:
            captured[id(tensor)] = tensor
    return tuple(captured.values())
