"""Runs a step that cannot be traced under `torch.func` or forward mode."""

from typing import NoReturn

import torch

from revstep.core import functorch
from revstep.core.progress import bar
from revstep.core.specs import Leaves
from revstep.eager.observer import CallObserver, under
from revstep.eager.python_state import Snapshot, tensors_in_reach
from revstep.eager.system import PlainSystem, flattened, is_traced
from revstep.runtime import context, rng, transforms
from revstep.runtime.call import Call
from revstep.tape.options import Tape


def run(
    call: Call, state: Leaves, xs: Leaves, args: Leaves, tape: Tape, progress: bool
) -> tuple[Leaves, Leaves]:
    devices = {leaf.device for leaf in state + xs + args}
    found = tensors_in_reach(call.step, *call.args)
    wanted = any(map(functorch.needs_grad, (*state, *xs, *found)))
    if not call.steps or not (
        wanted or (functorch.in_grad_transform() and torch.is_grad_enabled())
    ):
        return _plain(call, state, xs, progress)

    randomness, x = rng.Generators(devices), tuple(leaf[0] for leaf in xs)
    before, observer = randomness.get_states(), CallObserver(state + x + args, grad_mode=True)
    snapshot = Snapshot.of((call.step, *call.args))
    with under(observer), snapshot.watching():
        digest = observer.digest(call(0, state, x, call.args, keep=True))
    randomness.set_states(before := randomness.adopt(observer.generators, before))
    if any(seen.changed() is not None for seen in observer.captured_versions):
        refuse_effects("a tensor that is not its own")
    changed = snapshot.change(caches=False)
    if snapshot.change() is not None and not snapshot.consumes:  # it may have filled a cache
        snapshot, again = (
            Snapshot.of((call.step, *call.args)),
            CallObserver(state + x + args, grad_mode=True),
        )
        with randomness.preserved(), under(again), snapshot.watching():
            repeated = again.digest(call(0, state, x, call.args, keep=True))
        if changed is None or (repeated == digest and _same_tensors(observer, again)):
            changed = snapshot.change()
    if changed is not None:
        refuse_effects(f"`{changed}`")
    # Anything else that is opaque is left to the replay, which is compared with the forward pass.
    if snapshot.consumes:
        refuse_effects(snapshot.opaque)
    # A tensor that is both passed and captured is two inputs.
    passed = set(map(id, args)).difference(map(id, tensors_in_reach(call.step)))
    found += [
        tensor for seen in observer.captured_versions if (tensor := seen.tensor()) is not None
    ]
    captured = tuple({id(t): t for t in found if is_traced(t) and id(t) not in passed}.values())
    drawn: list[Leaves] = []
    system = PlainSystem(
        leaves=len(state),
        inputs=len(xs),
        steps=call.steps,
        every=call.every,
        tape=tape,
        progress=progress,
        step=flattened(call, len(state), captured),
        autocast=context.current_autocast({"cpu", *(device.type for device in devices)}),
        draws=(randomness, before),
        drawn=drawn,
    )
    outputs = transforms.run(system, state + xs + args + captured)
    randomness.set_states(drawn[0])
    if functorch.vmap_randomness_differs() and not all(map(torch.equal, before, drawn[0])):
        raise NotImplementedError(
            "under vmap, a step that draws random numbers can be differentiated only with "
            "randomness='same'; for noise that differs across the batch, pass it as scan's xs"
        )
    return outputs[: len(state)], outputs[len(state) :]


def _same_tensors(first: CallObserver, second: CallObserver) -> bool:
    """Whether two calls used the same outside tensors, which their digests do not tell apart."""
    ids = [
        [id(seen.tensor()) for seen in observer.captured_versions] for observer in (first, second)
    ]
    return ids[0] == ids[1] and id(None) not in ids[0]


def refuse_effects(changed: str | None = None) -> NoReturn:
    culprit = f", and this one changes {changed}" if changed else ""
    raise NotImplementedError(
        "a step that changes its inputs or Python state cannot be run under a transform or in "
        f"forward mode{culprit}; carry what changes in the state, or compute it before "
        "the loop and pass it as an argument or as xs"
    )


def _plain(call: Call, state: Leaves, xs: Leaves, progress: bool) -> tuple[Leaves, Leaves]:
    """With no gradient wanted, the transforms can see every step, and nothing is kept."""
    kept = []
    with bar(progress, "forward", call.steps) as tick:
        for t in range(call.steps):
            state, y = call(t, state, tuple(leaf[t] for leaf in xs), call.args)
            if y:
                kept.append(y)
            tick(1)
    return state, tuple(map(torch.stack, zip(*kept, strict=True))) or call.empty_outputs()
