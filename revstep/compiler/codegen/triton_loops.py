"""Spells what a step's inner loops need in Triton, besides the kernels of their own schedules.

Those kernels find their arrays in rows of addresses, as a step's do. The host knows only the outer
step's row. So a small kernel first works out from that the row of each inner step, into scratch.
An inner schedule that has a time loop is then one launch. Any other is launched step by step.
"""

from revstep.compiler.codegen.code import plus, times
from revstep.compiler.codegen.triton_kernels import KernelText
from revstep.compiler.ir.arrays import Array, Kind
from revstep.compiler.ir.schedule import LoweredLoop, Place, Schedule

ADDRESS_BYTES = 8

# A program writes the rows of so many steps, with one warp.
_STEPS = 32


def addresses_kernel(loop: LoweredLoop, schedule: Schedule) -> KernelText:
    """The kernel that writes a loop's rows, from the `row` of the `schedule` that it is in."""
    assert loop.addresses is not None
    workspace = schedule.arguments.index(schedule.workspace)
    start = schedule.buffers.offsets[loop.addresses] // ADDRESS_BYTES
    rows = plus(f"array(row, {workspace}, tl.int64)", start)
    lines = [
        f"k = tl.program_id(0).to(tl.int64) * {_STEPS} + tl.arange(0, {_STEPS})",
        f"rows = {rows} + {times('k', len(loop.places))}",
    ]
    for column, (array, place) in enumerate(loop.places.items()):
        address = _address(place, array.nbytes, loop.steps, schedule)
        lines.append(f"tl.store({plus('rows', column)}, {address}, k < {loop.steps})")
    return KernelText(lines, programs=-(-loop.steps // _STEPS), warps=1)


def _address(place: Place, size: int, steps: int, schedule: Schedule) -> str:
    """The address at step k of an array of `size` bytes."""
    turn = "k % 2" if place.alternates else "k"
    address = f"{plus(_start(place.array, schedule), place.start * size)}"
    address += f" + {turn} * {place.step * size}"
    if place.first is not None:
        address = f"tl.where(k == 0, {_start(place.first, schedule)}, {address})"
    if place.last is not None:
        address = f"tl.where(k == {steps - 1}, {_start(place.last, schedule)}, {address})"
    return address


def _start(array: Array, schedule: Schedule) -> str:
    """The address of one of the outer step's arrays, as an integer."""
    if array.kind is Kind.SCRATCH:
        return plus(_start(schedule.workspace, schedule), schedule.buffers.offsets[array])
    return f"tl.load({plus('row', schedule.arguments.index(array))})"
