"""Splits a trace into stretches that alternate between kernels and PyTorch.

Each value is known by its instruction's number. Fused work is done as late as it can be, so that
few values cross from one stretch to the next.
"""

import functools
from collections.abc import Collection, Iterable
from typing import NamedTuple

from revstep.compiler.frontend import instructions, limits
from revstep.compiler.frontend.building import Builder
from revstep.compiler.frontend.instructions import Trace
from revstep.compiler.pipeline import CompiledStep
from revstep.core.backends import Backend
from revstep.core.errors import Unsupported

# Fewer calls than this are quicker in PyTorch than in a kernel of their own.
_FEWEST_CALLS = 4


class Kernel(NamedTuple):
    """Its arrays of kind "x" and "y" are numbered by instruction."""

    code: CompiledStep
    inputs: list[int]
    outputs: list[int]


class Calls(NamedTuple):
    numbers: list[int]
    inputs: list[int]
    outputs: list[int]


class Split(NamedTuple):
    whole: CompiledStep | None  # if it is all one kernel, from the state to the state
    stretches: list[Kernel | Calls]
    foreign: list[int]  # the instructions that cannot be fused


def split(trace: Trace, backend: Backend, strong_zero: bool) -> Split:
    """Raises Unsupported for a trace that is past a limit."""
    outcome = _split_or_refusal(trace, backend, strong_zero)
    if isinstance(outcome, str):
        raise Unsupported(outcome)
    return outcome


@functools.lru_cache(64)
def _split_or_refusal(trace: Trace, backend: Backend, strong_zero: bool) -> Split | str:
    """A refusal is remembered too, as it is slow to repeat."""
    try:
        found = _split(trace, backend, strong_zero)
        codes = [stretch.code for stretch in found.stretches if isinstance(stretch, Kernel)]
        if found.whole is not None:
            codes.append(found.whole)
        limits.check_loops([loop for code in codes for loop in code.loops(True)])
    except RecursionError:
        return limits.TOO_DEEP
    except Unsupported as error:
        return str(error)
    return found


def _split(trace: Trace, backend: Backend, strong_zero: bool) -> Split:
    code = trace.instructions
    live = _behind(trace, trace.results, range(len(code)))
    builder = Builder(trace, live, {}, strong_zero)
    foreign = set(builder.foreign)
    specs = [spec for n in trace.results if (spec := code[n].spec)]
    if not foreign and all(s[1:] == (trace.dtype, trace.device) and s.nbytes for s in specs):
        names = [("state", i) for i in range(trace.leaves)]
        names += [("y", i) for i in range(len(specs) - trace.leaves)]
        step = builder.step(dict(zip(names, trace.results, strict=True)))
        return Split(CompiledStep(step, trace.dtype, backend, strong_zero), [], [])

    # These cost nothing, and are repeated by every stretch that needs them.
    cheap = (instructions.view, instructions.full)
    free = {n for n in live if code[n].func in cheap and n not in foreign}
    work = [n for n in live if n not in free and not code[n].is_input]
    sources = {n: _sources(trace, code[n].operands(), free) for n in work}
    groups = _groups(work, sources, foreign)
    limits.check_stretches(sum(fused for fused, _ in groups))
    last_read = {s: i for i, (_, members) in enumerate(groups) for n in members for s in sources[n]}
    last_read |= dict.fromkeys(_sources(trace, trace.results, free), len(groups))
    stretches: list[Kernel | Calls] = []
    for i, (fused, members) in enumerate(groups):
        outputs = sorted(n for n in members if last_read.get(n, i) > i)
        stretches.append(_stretch(trace, members, outputs, free, fused, backend, strong_zero))
    if views := sorted(free.intersection(trace.results)):
        stretches.append(_stretch(trace, views, views, free, False, backend, strong_zero))
    return Split(None, stretches, sorted(foreign))


def _groups(
    work: list[int], sources: dict[int, set[int]], foreign: set[int]
) -> list[tuple[bool, list[int]]]:
    """In order, whether each is fused and its instructions. Foreign calls are at odd places."""
    place: dict[int, int] = {}
    for n in work:
        earliest = max((place.get(source, 0) for source in sources[n]), default=0)
        place[n] = earliest + (earliest % 2 != (n in foreign))
    end = max(place.values(), default=0) + 1 & ~1
    latest: dict[int, int] = {}
    for n in reversed(work):
        if n not in foreign:
            place[n] = latest.get(n, end) & ~1
        for source in sources[n]:
            latest[source] = min(latest.get(source, end), place[n])
    by_place: list[list[int]] = [[] for _ in range(end + 1)]
    for n in work:
        by_place[place[n]].append(n)
    groups: list[tuple[bool, list[int]]] = []
    for at, members in enumerate(by_place):
        fused = at % 2 == 0 and len(members) >= _FEWEST_CALLS
        if groups and not fused and not groups[-1][0]:
            groups[-1][1].extend(members)
        elif members:
            groups.append((fused, members))
    return groups


def _stretch(
    trace: Trace,
    members: list[int],
    outputs: list[int],
    free: set[int],
    fused: bool,
    backend: Backend,
    strong_zero: bool,
) -> Kernel | Calls:
    code, own = trace.instructions, free.union(members)
    needed = _behind(trace, outputs, own)
    inputs = [n for n in needed if n not in own]
    if not fused:
        return Calls([n for n in needed if n in own], inputs, outputs)
    inputs = [n for n in inputs if code[n].func not in ("param", "scalar", "object")]
    builder = Builder(trace, needed, {n: ("x", n) for n in inputs}, strong_zero)
    step = builder.step({("y", n): n for n in outputs})
    return Kernel(CompiledStep(step, trace.dtype, backend, strong_zero), inputs, outputs)


def _behind(trace: Trace, roots: Collection[int], through: Collection[int]) -> list[int]:
    found, pending = set(), list(roots)
    while pending:
        if (n := pending.pop()) not in found:
            found.add(n)
            pending += trace.instructions[n].operands() if n in through else ()
    return sorted(found)


def _sources(trace: Trace, operands: Iterable[int], free: set[int]) -> set[int]:
    return set(_behind(trace, list(operands), free)) - free
