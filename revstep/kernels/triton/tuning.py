"""The search for a step's tiles on the device, which REVSTEP_TUNE=1 turns on.

Each candidate is timed on the first step that the routine is given. It reads that step's own
arrays, but all that it writes is memory of the search's. So no result, accumulator or flag changes.
"""

import time
from collections.abc import Callable, Sequence

import torch

from revstep.core import cache, devices
from revstep.kernels.routine import Job
from revstep.kernels.step_table import CODE, Binding, Rows
from revstep.kernels.triton import launch
from revstep.kernels.triton.modules import Module
from revstep.kernels.triton.routine import Launcher, TritonRoutine, from_source

# A round takes the step this many times. The last rounds are replays of a CUDA graph, in which the
# host takes no part.
_STEPS = 16
_ROUNDS = 6


class TunedRoutine(TritonRoutine):
    """Candidates for one step, which take the same arrays. The first is the default.

    `written` has the position of each array that they write, and its size in bytes.
    """

    def __init__(
        self, candidates: Sequence[TritonRoutine], written: Sequence[tuple[int, int]]
    ) -> None:
        super().__init__(candidates[0].kernels)
        self._candidates = candidates
        self._written = written
        self._fastest: dict[torch.device, TritonRoutine] = {}

    def resolve(self, job: Job, rows: Rows, device: torch.device) -> TritonRoutine:
        """The fastest candidate on this device. A search waits, so no capture may hold one."""
        if device not in self._fastest:
            if devices.is_capturing(device) or not len(rows):
                return self._candidates[0]
            self._fastest.setdefault(device, self._search(job, rows, device))
        return self._fastest[device]

    def _search(self, job: Job, rows: Rows, device: torch.device) -> TritonRoutine:
        bindings = list(job.bindings)
        for position, size in self._written:
            bindings[position] = Binding(torch.zeros(size + 1, dtype=torch.uint8, device=device))
        repeated = rows[:1].repeat(_STEPS, 0)
        kernels = [kernel for candidate in self._candidates for kernel in candidate.kernels]
        if not launch.is_interpreted(kernels[0].function):
            with launch.on_device(device):
                TritonRoutine(kernels).binaries(device)  # which compiles them side by side

        def best_time(candidate: TritonRoutine) -> float:
            launcher = Launcher({int(rows[0, CODE]): Job(candidate, bindings, job.work)}, device)
            return min(seconds(lambda: launcher(repeated), device) for _ in range(_ROUNDS))

        return min(self._candidates, key=best_time)


@cache.memoized(1024)
def from_sources(modules: tuple[Module, ...], written: tuple[tuple[int, int], ...]) -> TunedRoutine:
    """Load the candidates for one step. Equal arguments give the same routine."""
    return TunedRoutine([from_source(module) for module in modules], written)


def seconds(enqueue: Callable[[], None], device: torch.device) -> float:
    """How long some launches take on a device."""
    if device.type != "cuda":
        started = time.perf_counter()
        enqueue()
        return time.perf_counter() - started
    stream = torch.cuda.current_stream(device)
    start = stream.record_event(torch.cuda.Event(enable_timing=True))
    enqueue()
    end = stream.record_event(torch.cuda.Event(enable_timing=True))
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000
