"""The checks that all ranks are about to do the same, and the tape that they choose together.

Whatever one rank finds wrong before the loop, every rank raises. So none is left waiting.
"""

import math
import socket
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from revstep.core.specs import Specs
from revstep.distributed.mesh import Communicator, Rank, Split
from revstep.tape import options
from revstep.tape import plan as planning
from revstep.tape.options import Tape
from revstep.tape.plan import Intermediates

_T = TypeVar("_T")
_S = TypeVar("_S")

# Replicas that were computed on different machines may differ by rounding.
_TOLERANCE = 1e-4

_SAMPLE = 4096


class _Failure(NamedTuple):
    text: str


def together(
    communicator: Communicator, work: Callable[[], tuple[_T, _S]]
) -> tuple[_T, dict[Rank, _S]]:
    """Call `work`, which gives a result and something to share, and gather the latter.

    If it raises on any rank, it does on all.
    """
    try:
        result, shared = work()
    except Exception as error:
        communicator.gather(_Failure(f"{type(error).__name__}: {error}"))
        raise
    gathered = communicator.gather(shared)
    for rank, item in gathered.items():
        if isinstance(item, _Failure):
            raise RuntimeError(f"rank {communicator.process(rank)} has raised {item.text}")
    return result, gathered


def check_same(communicator: Communicator, facts: Mapping[Rank, Mapping[str, object]]) -> None:
    """Raise if the ranks differ in any fact about their calls. A digest is given as bytes."""
    (first, expected), *others = facts.items()
    for rank, own in others:
        for name, value in expected.items():
            if own[name] != value:
                detail = "" if isinstance(value, bytes) else f" ({value} and {own[name]})"
                raise RuntimeError(
                    f"ranks {communicator.process(first)} and {communicator.process(rank)} "
                    f"disagree about {name}{detail}; every rank must make the same call"
                )


def check_replicas(
    communicator: Communicator, tensors: Mapping[str, tuple[Tensor, Split]], cure: str
) -> None:
    """Raise if a tensor, by its name, differs between ranks that should have the same shard."""
    if not tensors:
        return
    summaries = communicator.gather([_summary(tensor) for tensor, _ in tensors.values()])
    for number, (name, (_, split)) in enumerate(tensors.items()):
        replicating = communicator.rank.replicating(split)
        for rank, own in summaries.items():
            at = tuple(0 if d in replicating else i for d, i in enumerate(rank.coordinate))
            first = rank._replace(coordinate=at)
            if not _are_close(own[number], summaries[first][number]):
                raise RuntimeError(
                    f"{name} is not sharded, but differs between ranks "
                    f"{communicator.process(first)} and {communicator.process(rank)}; {cure}"
                )


def _summary(tensor: Tensor) -> tuple[float, float]:
    """The norm of its values, and a sum over a sample that depends on their signs and order."""
    values = tensor.detach().flatten()
    if not values.dtype.is_floating_point:
        values = values.float()
    sample = values[:: 1 + len(values) // _SAMPLE].double()
    weights = torch.arange(len(sample), dtype=sample.dtype, device=sample.device).cos()
    return float(torch.linalg.vector_norm(values)), float(sample @ weights)


def _are_close(one: tuple[float, float], other: tuple[float, float]) -> bool:
    if not math.isfinite(one[0]) or not math.isfinite(other[0]):
        return not math.isfinite(one[0]) and not math.isfinite(other[0])
    return all(abs(a - b) <= _TOLERANCE * one[0] for a, b in zip(one, other, strict=True))


def host() -> str:
    """What tells ranks that share a machine's memory from those that do not."""
    return socket.gethostname()


class TapeOffer(NamedTuple):
    """What a rank's tape can hold: every step, in its smallest form, or so many whole states."""

    every_step: bool
    states: int


def offer_tape(
    tape: Tape,
    specs: Specs,
    steps: int,
    read: list[bool] | None,
    intermediates: Intermediates | None,
    neighbours: int,
) -> TapeOffer:
    """A rank's offer. By default, the `neighbours` on its machine share half of what is free."""

    def plans(tape: Tape) -> tuple[planning.Plan, planning.Plan]:
        smallest = planning.make(tape, specs, steps, read, intermediates)
        return smallest, planning.make(tape, specs, steps)

    smallest, of_states = plans(tape)
    is_default = options.budget(tape) is None and tape.slots is None
    is_on_host = tape.offload is not None or specs[0].device.type == "cpu"
    if is_default and is_on_host and of_states.nbytes > planning.SURELY_FITS:
        free = planning.free_for(tape, specs)
        if free is not None and of_states.nbytes > free // (2 * neighbours):
            smallest, of_states = plans(replace(tape, memory=free // (2 * neighbours)))
    return TapeOffer(smallest.capacity == steps and not smallest.window, of_states.capacity)


def agreed_tape(
    communicator: Communicator, tape: Tape, steps: int, offer: Callable[[], TapeOffer]
) -> tuple[Tape, bool]:
    """The tape with which all ranks follow one schedule, and whether it holds every step."""
    _, offers = together(communicator, lambda: (None, offer()))
    if all(offer.every_step for offer in offers.values()):
        return replace(tape, slots=steps), True
    states = min(offer.states for offer in offers.values())
    return replace(tape, slots=max(1, states - 1)), False
