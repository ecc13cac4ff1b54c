"""Routines, the loaded code of one step, and the call that runs a step table with them.

This is all that a stepper sees of a back end. `c.routine` and `triton.routine` make routines,
from generated source or from hand-written kernels.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from revstep.core import profiling
from revstep.core.tensors import aligned
from revstep.kernels import step_table
from revstep.kernels.accumulators import NO_FLUSHES, Flushes
from revstep.kernels.step_table import Binding, Rows
from revstep.runtime import replay

Launcher: TypeAlias = Callable[[Sequence[Tensor]], None]

# Takes the rows of a step table from a start to before a stop.
RunPart: TypeAlias = Callable[[int, int], None]


class Pauses(NamedTuple):
    """The rows of a step table before which to call `resume`, which is given each one's number.

    The count of rows stands for the end of the table.
    """

    rows: Sequence[int]
    resume: Callable[[int], None]

    def around(self, run: RunPart, count: int, flushes: Flushes) -> None:
        """Take a table of `count` rows in parts, which also end where its sums are flushed."""
        own, flushed = set(self.rows), set(flushes.rows)
        first = 0
        for row in sorted(own | flushed):
            if first < row:
                run(first, row)
            if row in own:
                self.resume(row)
            if row in flushed:
                for split_sum in flushes.sums:
                    split_sum.flush()
            first = row
        if first < count:
            run(first, count)


class Routine(ABC):
    """Native code that takes one forward or reverse step, on arrays that it is given in order."""

    @staticmethod
    @abstractmethod
    def run_table(
        jobs: Mapping[int, "Job"], rows: Rows, flushes: Flushes, device: torch.device
    ) -> None:
        """Carry out `execute` for jobs whose routines are all of this back end."""

    def in_parts(self, jobs: Mapping[int, "Job"], rows: Rows, device: torch.device) -> RunPart:
        """`run_table` with no flushes, as a function of the rows to take at each call.

        A back end overrides this to prepare the table once.
        """

        def run(start: int, stop: int) -> None:
            part = rows[start:stop]
            own = {code: jobs[code] for code in np.unique(part[:, step_table.CODE]).tolist()}
            self.run_table(own, part, NO_FLUSHES, device)

        return run

    @staticmethod
    def native_call(jobs: Mapping[int, "Job"], rows: Rows) -> replay.NativeCall | None:
        """`run_table` with no flushes, for a replay to make on other memory, if it can."""
        return None

    def launcher(self, job: "Job", places: Sequence[int], device: torch.device) -> Launcher:
        """A function that takes one step of a job, with new tensors at `places` of its bindings.

        They must be dense, and on `device`. A complex one stands for its `view_as_real`.
        """
        rows = step_table.forward(0, 1, recorded=False)

        def launch(tensors: Sequence[Tensor]) -> None:
            bindings = list(job.bindings)
            for place, tensor in zip(places, tensors, strict=True):
                real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
                bindings[place] = Binding(aligned(real)[None])
            execute({step_table.FORWARD: job._replace(bindings=bindings)}, rows, NO_FLUSHES, device)

        return launch


class Job(NamedTuple):
    """A routine with its arrays: what one code of a step table stands for.

    A `condition` is a stack of booleans that the routine writes. In C the table then ends after the
    first step that leaves none true. A GPU takes every step.
    """

    routine: Routine
    bindings: Sequence[Binding]
    work: int  # in one step, counted in additions on one cell; it decides how many threads pay
    condition: Binding | None = None
    name: str = "kernel"  # in a profile


def name_of(jobs: Mapping[int, Job]) -> str:
    """What a profile calls a table of these jobs."""
    return "+".join(sorted({job.name for job in jobs.values()}))


def execute(
    jobs: Mapping[int, Job],
    rows: Rows,
    flushes: Flushes,
    device: torch.device,
    pauses: Pauses | None = None,
) -> None:
    """Take the steps in `rows`, each by the job under its code, with `flushes` between them.

    On a GPU the steps are only enqueued, on the current stream.
    """
    for job in jobs.values():
        step_table.check_device(job.bindings, device)
    first_job = next(iter(jobs.values()))
    with profiling.span(name_of(jobs)):
        if pauses is None:
            first_job.routine.run_table(jobs, rows, flushes, device)
        else:
            pauses.around(first_job.routine.in_parts(jobs, rows, device), len(rows), flushes)
    if (capture := replay.open_capture()) is not None:
        capture.add_native(None if flushes.rows else first_job.routine.native_call(jobs, rows))
