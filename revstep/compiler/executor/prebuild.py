"""Starts the builds that a loop is about to need, so that they run side by side.

If the forward kernels' build leaves a core spare, Python generates the reverse ones meanwhile, for
a loss that uses every result, and has those built too. Other losses mostly come to the same stages.
A failure here is ignored: it comes again, and is reported, if the kernel is asked for.
"""

import contextlib
from collections.abc import Iterable

from revstep.compiler.ir.arrays import Kind, Names
from revstep.compiler.passes.saved import Cut
from revstep.compiler.pipeline import CompiledStep
from revstep.core import cache
from revstep.core.backends import Backend
from revstep.kernels.c import background, generated


def start_time_loop(backend: Backend) -> None:
    """Start the library that runs every step's kernels, if the back end has one."""
    if backend == "c":
        generated.start_runtime()


@cache.memoized(128)
def start_step(
    code: CompiledStep, active: Names, cut: Cut | None, dropped: Names, keeps_all: bool
) -> None:
    """Start the kernels of a whole step that records `cut`, and keeps all its ys or only some.

    The forward ones do not store the results `dropped`.
    """
    with_y = (True,) if keeps_all else (False, True)
    with contextlib.suppress(Exception):
        started = [code.forward(flag, cut, dropped).start() for flag in with_y]
        # If the step has a cut that is not recorded now, the reverse pass may or may not make it.
        if any(started) and background.has_spare_core() and active and cut == code.cut(active):
            for flag in with_y:
                _start_reverse(code, active, cut, with_y=flag, in_place=keeps_all)


def start_parts(parts: Iterable[tuple[CompiledStep, Names]]) -> None:
    """Start the kernels of a step's fused parts, each of which is given with its active arrays."""
    with contextlib.suppress(Exception):
        started = [(code, active) for code, active in parts if code.forward(True).start()]
        if background.has_spare_core():
            for code, active in reversed(started):
                _start_reverse(code, active, None, with_y=True, in_place=False)


def _start_reverse(
    code: CompiledStep, active: Names, cut: Cut | None, *, with_y: bool, in_place: bool
) -> None:
    seeded = active.intersection(name for name in code.results if with_y or name[0] is not Kind.Y)
    generate = code.reverse_in_place if in_place else code.reverse
    if seeded and (reverse := generate(active, seeded, cut)) is not None:
        reverse.kernel.start()
