"""Devices that run behind the host, and the CUDA graphs that a caller may be capturing on them.

Reading a value from such a device, or copying pageable memory to it, makes the host wait for all
the work that is queued. During a capture it is an error, as no kernel runs until a replay.

Write `devices.name` at the point of use, so that the tests can have a CPU pass for such a device.
"""

from typing import NoReturn

import torch

# By id, what the callers' graphs read and nothing else is sure to keep.
_read_by_graphs: dict[int, object] = {}


def is_asynchronous(device: torch.device) -> bool:
    """Whether the host would have to wait to read a tensor on `device`."""
    return device.type == "cuda"


def is_capturing(device: torch.device) -> bool:
    """Whether work on `device` goes into a CUDA graph."""
    return is_asynchronous(device) and torch.cuda.is_current_stream_capturing()


def keep_for_graphs(owner: object) -> None:
    """Keep the tensors of `owner` for good. Nothing tells when a caller's graph is destroyed."""
    _read_by_graphs[id(owner)] = owner


def refuse_capture(reason: str, hint: str) -> NoReturn:
    """Raise for a loop that a graph could not repeat. `reason` and `hint` are clauses."""
    raise RuntimeError(f"this loop cannot be captured in a CUDA graph, because {reason}; {hint}")
