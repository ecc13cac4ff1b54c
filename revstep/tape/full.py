"""The full tape: one state per step, on the state's device."""

import torch
from torch import Tensor

from revstep._stepper import Leaves
from revstep.tape import host
from revstep.tape.limits import available_bytes


def allocate(state: Leaves, steps: int) -> Leaves:
    """Return an unwritten record for `steps` steps, or raise if it cannot fit."""
    try:
        return tuple(_allocate_leaf(leaf, steps) for leaf in state)
    except (MemoryError, torch.OutOfMemoryError) as error:
        state_bytes = sum(leaf.nbytes for leaf in state)
        device = state[0].device
        free = available_bytes() if device.type == "cpu" else _free_bytes(device)
        raise torch.OutOfMemoryError(
            f"the tape needs {format_bytes(steps * state_bytes)} ({steps} steps of "
            f"{format_bytes(state_bytes)}), which does not fit on {device}"
            f"{'' if free is None else f' with {format_bytes(free)} free'}. Lower steps, the grid "
            "or the batch, use float32, or call under torch.no_grad() if no gradient is wanted."
        ) from error


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def _allocate_leaf(leaf: Tensor, steps: int) -> Tensor:
    shape = (steps, *leaf.shape)
    if steps * leaf.nbytes >= 2**63:
        raise MemoryError
    if leaf.is_cpu and steps * leaf.nbytes:
        return host.take(steps * leaf.nbytes).view(leaf.dtype).view(shape)
    return leaf.new_empty(shape)


def _free_bytes(device: torch.device) -> int | None:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None
