"""The codec of kernels.c. It converts a whole record, or rides in the step table that fills one."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from revstep.core.errors import BackendUnavailableError
from revstep.core.specs import Specs
from revstep.kernels import routine, step_table
from revstep.kernels.accumulators import NO_FLUSHES
from revstep.kernels.c import build
from revstep.kernels.c.routine import CRoutine, Memory
from revstep.kernels.routine import Job
from revstep.kernels.step_table import CODE, OUTPUT, SOURCE, TARGET, TIME, Binding, Rows
from revstep.tape.compressed import Codec, Stored, compressed_dtypes

_SOURCE = Path(__file__).with_name("kernels.c")

# As kernels.c numbers them.
_FORMATS = (torch.float32, torch.bfloat16, torch.float16)

# What a value is worth to the thread planner, in additions.
_VALUE_WORK = 4

# In a step table, the conversions' codes start above any that a stepper uses.
_FIRST_CODE = 8


class Table(NamedTuple):
    """A step table with conversions among its steps.

    Attributes:
        jobs: Those of the conversions.
        reverses: Which rows are reverse steps.
    """

    jobs: dict[int, Job]
    rows: Rows
    reverses: NDArray[np.bool_]


class CCodec(Codec):
    """For the leaves of a CPU."""

    rides_in_tables = True

    def encode(self, leaves: Sequence[Stored]) -> None:
        """In one native call."""
        _convert(leaves, "encode_steps")

    def decode(self, leaves: Sequence[Stored]) -> None:
        """In one native call."""
        _convert(leaves, "decode_steps")


def load(specs: Specs, dtype: torch.dtype) -> Codec:
    """The codec that rounds such leaves to `dtype`: this one if it builds, or else its twin."""
    if any(spec.device.type != "cpu" for spec in specs):
        return Codec()
    try:
        for real in compressed_dtypes(specs, dtype):
            _conversion("encode_steps", real, dtype)
    except BackendUnavailableError:
        return Codec()
    return CCodec()


def through_ring(ring: Sequence[Stored], rows: Rows, *, is_reverse: bool) -> Table:
    """A table of steps over a record, changed to run over the few exact entries of its ring.

    The steps go in blocks. Each is encoded after its forward steps, or decoded before its reverse
    ones, while it is in cache. A forward block leaves one entry for the state that it ends with.
    """
    size = ring[0].exact.shape[0]
    slots = rows[:, SOURCE]
    blocks = np.abs(slots // (size - 1) - slots[0] // (size - 1))
    steps = rows.copy()
    steps[:, SOURCE] = slots % size
    steps[:, TARGET] = np.where(rows[:, TARGET] < 0, rows[:, TARGET], rows[:, TARGET] % size)

    # A conversion has the time of the step next to it, so that time never turns back.
    if is_reverse:
        neighbours = np.searchsorted(blocks, blocks, "left")
    else:
        neighbours = np.searchsorted(blocks, blocks, "right") - 1
    jobs = _jobs(ring, "decode_steps" if is_reverse else "encode_steps")
    conversions = np.tile(steps, (len(jobs), 1, 1))
    conversions[..., CODE] = np.array(list(jobs))[:, None]
    conversions[..., TIME] = rows[neighbours, TIME]
    conversions[..., OUTPUT] = slots

    parts = [*conversions, steps] if is_reverse else [steps, *conversions]
    table = np.concatenate(parts)[np.argsort(np.tile(blocks, len(parts)), kind="stable")]
    return Table(jobs, table, is_reverse & (table[:, CODE] < _FIRST_CODE))


class _Conversion(CRoutine):
    """One direction of kernels.c. Its arrays are the three of each `Stored` leaf in turn."""

    def plan(self, team: int, bindings: Sequence[Binding], memory: Memory) -> Sequence[int]:
        """The `Plan` of kernels.c."""
        words = [len(bindings) // 3]
        for values, scales in zip(bindings[1::3], bindings[2::3], strict=True):
            words += (0, 0) if scales.stack is None else values.tensors()[0].shape[1:]
        return words


def _convert(leaves: Sequence[Stored], symbol: str) -> None:
    exact = leaves[0].exact
    for code, job in _jobs(leaves, symbol).items():
        rows = step_table.forward(0, exact.shape[0], recorded=True)
        rows[:, CODE] = code
        rows[:, OUTPUT] = rows[:, SOURCE]
        routine.execute({code: job}, rows, NO_FLUSHES, exact.device)


def _jobs(leaves: Sequence[Stored], symbol: str) -> dict[int, Job]:
    """By code, one for each dtype that is rounded. The first also copies the other leaves."""
    groups: dict[torch.dtype, list[Stored]] = {}
    for leaf in leaves:
        if leaf.scales is not None:
            groups.setdefault(leaf.scales.dtype, []).append(leaf)
    next(iter(groups.values())).extend(leaf for leaf in leaves if leaf.scales is None)
    return {
        code: _job(_conversion(symbol, real, group[0].values.dtype), group)
        for code, (real, group) in enumerate(groups.items(), _FIRST_CODE)
    }


def _job(conversion: CRoutine, leaves: Collection[Stored]) -> Job:
    bindings = []
    for exact, values, scales in leaves:
        bindings += [Binding(exact, SOURCE), Binding(values, OUTPUT), Binding(scales, OUTPUT)]
    cells = sum(leaf.values.shape[1:].numel() for leaf in leaves)
    return Job(conversion, bindings, _VALUE_WORK * cells, name="rounding_kernel")


def _conversion(symbol: str, real: torch.dtype, rounded: torch.dtype) -> CRoutine:
    defines = {"REAL_BYTES": real.itemsize, "FORMAT": _FORMATS.index(rounded)}
    return _Conversion(build.load(_SOURCE, defines, "-ftree-vectorize"), symbol, barriers=1)
