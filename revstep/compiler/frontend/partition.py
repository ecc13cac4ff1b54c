"""Partitions a trace into fused parts, which become kernels, and eager parts, which PyTorch runs.

A value is known by the number of the instruction that makes it. Each instruction gets a phase, and
the phases run in order: the even ones are fused and the odd ones eager. A call that cannot be fused
runs as early as its operands allow. Fused work runs as late as its readers allow, so that few
values cross from one part to the next.

An even phase is one fused part. An odd one has an eager part for each call, so that the reverse
pass can repeat just those calls whose results it reads.
"""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch

from revstep.compiler.frontend import inner_calls, limits, primitives
from revstep.compiler.frontend.builder import GraphBuilder
from revstep.compiler.frontend.function_graphs import with_several_results
from revstep.compiler.frontend.instructions import Instruction, Trace, ancestors
from revstep.compiler.frontend.rules.registry import rules
from revstep.compiler.ir.arrays import COMPUTE_DTYPES, Kind
from revstep.compiler.ir.graph import Graph
from revstep.core.errors import Unsupported

# Fewer calls than this are not worth building a kernel for, unless they make this many cells or the
# step would otherwise have no kernel. A single call never is.
_FEWEST_FUSED_CALLS = 3
_MANY_CELLS = 2**15

# In all of a step's matrix products. About 1,000 took 12 s to build, forward and in reverse.
_MOST_PRODUCT_NODES = 2000

# These cost nothing, as does a call whose result is empty. So every part that needs one repeats it,
# and none passes it on.
_FREE_CALLS = (primitives.view, primitives.full)


class FusedPart(NamedTuple):
    """Instructions that became one graph.

    Its arrays of kind X are `inputs` and those of kind Y are `outputs`, numbered by
    instruction. It reads parameters and run-time scalars directly.
    """

    step: Graph
    inputs: list[int]
    outputs: list[int]


class EagerPart(NamedTuple):
    """The instructions `numbers`, which run in PyTorch, from `inputs` to `outputs`.

    They are one call, with the views that it reads and the picking of its results.
    """

    numbers: list[int]
    inputs: list[int]
    outputs: list[int]


class Partition(NamedTuple):
    """A trace as one graph, or else as a sequence of parts.

    Attributes:
        whole: The graph from the state and x to the next state and y, if everything fuses.
        parts: In the order that they run. It is empty if there is a `whole`.
        unfused: The instructions that cannot be fused, with the reasons.
    """

    whole: Graph | None
    parts: list[FusedPart | EagerPart]
    unfused: dict[int, Unsupported]


class _Group(NamedTuple):
    """The instructions that one part is made for, without the free ones that it repeats."""

    fused: bool
    members: list[int]


def partition(trace: Trace, *, strong_zero: bool, may_stop: bool = False) -> Partition:
    """Build the graphs of a trace. Raises Unsupported if there would be too many.

    A `while_loop` is in one only if kernels `may_stop` a loop on a flag.
    """
    live = ancestors(trace, trace.results, through=range(len(trace.instructions)))
    live = sorted({*live, *_results_of_solves(trace, live)})
    builder = GraphBuilder(trace, live, {}, strong_zero=strong_zero)
    unfused = builder.unfused | _products_left_to_pytorch(trace, live, builder)
    unfused |= _empty_work_left_to_pytorch(trace, live)
    if not may_stop:
        unfused = _while_loops(trace, live) | unfused
    if not unfused and _kernels_can_write_results(trace):
        names = [(Kind.NEXT, i) for i in range(trace.leaves)]
        names += [(Kind.Y, i) for i in range(len(trace.results) - trace.leaves)]
        return Partition(builder.graph(dict(zip(names, trace.results, strict=True))), [], {})
    unfused = with_several_results(trace, live) | unfused
    parts = _parts(trace, live, unfused, strong_zero=strong_zero)
    return Partition(None, parts, dict(sorted(unfused.items())))


def _solves(trace: Trace, live: Iterable[int]) -> set[int]:
    """The calls that have their own derivative. Each operand and result of one must be a value."""
    return {number for number in live if inner_calls.is_solve(trace.instructions[number])}


def _results_of_solves(trace: Trace, live: Iterable[int]) -> list[int]:
    code, calls = trace.instructions, _solves(trace, live)
    items = (n for n, instruction in enumerate(code) if instruction.func is primitives.item)
    return [number for number in items if code[number].args[0] in calls]


def _while_loops(trace: Trace, live: list[int]) -> dict[int, Unsupported]:
    """Each `while_loop`, and the picking of its results."""
    found: dict[int, Unsupported] = {}
    for number in live:
        instruction = trace.instructions[number]
        is_result = instruction.func is primitives.item and instruction.args[0] in found
        if is_result or inner_calls.is_while_loop(instruction):
            found[number] = Unsupported(inner_calls.RUNS_APART)
    return found


def _products_left_to_pytorch(
    trace: Trace, live: list[int], builder: GraphBuilder
) -> dict[int, Unsupported]:
    """Matrix products fuse all together or not at all.

    Writing out one layer of a network for PyTorch to compute the next costs more than it saves.
    """
    found = {number: rules().get(trace.instructions[number].func) for number in live}
    products = {n for n, rule in found.items() if rule and rule.only_whole} - set(builder.unfused)
    if builder.unfused:
        reason = "it is fused only in a step that fuses whole"
    elif builder.count_nodes(products) > _MOST_PRODUCT_NODES:
        reason = f"the step's products take more than {_MOST_PRODUCT_NODES:,} operations to write"
    else:
        return {}
    return dict.fromkeys(products, Unsupported(reason))


def _empty_work_left_to_pytorch(trace: Trace, live: list[int]) -> dict[int, Unsupported]:
    """Graphs leave out empty tensors. An input that only those read would get no gradient."""
    code = trace.instructions
    specs = {n: spec for n in live if (spec := code[n].spec) is not None}
    empty = {n for n, spec in specs.items() if 0 in spec.shape}
    if not empty:
        return {}
    read = set(ancestors(trace, trace.results, through=set(live) - empty)) - empty
    inputs = {
        n for n, spec in specs.items() if code[n].input and spec.dtype.to_real().is_floating_point
    }
    if inputs <= read:
        return {}
    calls = (n for n in live if code[n].input is None)
    touching = (n for n in calls if not empty.isdisjoint([n, *code[n].operands()]))
    return dict.fromkeys(touching, Unsupported("an input is used only through empty tensors"))


def _kernels_can_write_results(trace: Trace) -> bool:
    """Whether the next state and y all have the kernels' device and dtypes, and none is empty."""
    specs = (trace.instructions[number].spec for number in trace.results)
    return all(
        spec is not None
        and spec.dtype.to_real() in (*COMPUTE_DTYPES, torch.bool)
        and spec.device == trace.device
        and spec.nbytes > 0
        for spec in specs
    )


def _parts(
    trace: Trace, live: list[int], unfused: Collection[int], *, strong_zero: bool
) -> list[FusedPart | EagerPart]:
    """The parts that compute the instructions `live`, of which `unfused` cannot be fused."""
    code = trace.instructions
    passed = {operand for number in _solves(trace, live) for operand in code[number].operands()}
    free = {n for n in live if _is_free(code[n]) and n not in unfused and n not in passed}
    work = [n for n in live if n not in free and code[n].input is None]
    sources = {n: _sources(trace, code[n].operands(), free) for n in work}
    groups = _groups(trace, _with_items_kept(trace, _phases(sources, unfused)))
    limits.check_parts(sum(group.fused for group in groups))

    last_reader: dict[int, int] = {}  # by value, the index of a group
    for index, group in enumerate(groups):
        for number in group.members:
            last_reader.update(dict.fromkeys(sources[number], index))
    last_reader.update(dict.fromkeys(_sources(trace, trace.results, free), len(groups)))
    last_reader.update(dict.fromkeys(_results_of_solves(trace, live), len(groups)))

    parts: list[FusedPart | EagerPart] = []
    for index, group in enumerate(groups):
        outputs = sorted(n for n in group.members if last_reader.get(n, index) > index)
        part = _eager_part(trace, free.union(group.members), outputs)
        parts.append(_fuse(trace, part, strong_zero=strong_zero) if group.fused else part)
    for number in sorted(free.intersection(trace.results)):
        parts.append(_eager_part(trace, free, [number]))
    return parts


def _is_free(instruction: Instruction) -> bool:
    if instruction.input is not None or instruction.spec is None:
        return False
    return instruction.func in _FREE_CALLS or 0 in instruction.spec.shape


def _phases(sources: dict[int, set[int]], unfused: Collection[int]) -> dict[int, int]:
    """The phase of each instruction. `sources` has what each one reads, in the trace's order."""
    phases: dict[int, int] = {}
    for number, read in sources.items():
        earliest = max((phases.get(source, 0) for source in read), default=0)
        suits = _is_fused(earliest) == (number not in unfused)
        phases[number] = earliest if suits else earliest + 1

    last = max(phases.values(), default=0)
    if not _is_fused(last):
        last += 1
    first_reader: dict[int, int] = {}  # by value, a phase
    for number in reversed(sources):
        if number not in unfused:
            latest = first_reader.get(number, last)
            phases[number] = latest if _is_fused(latest) else latest - 1
        for source in sources[number]:
            first_reader[source] = min(first_reader.get(source, last), phases[number])
    return phases


def _with_items_kept(trace: Trace, phases: dict[int, int]) -> dict[int, int]:
    """The results of a call that has several are picked in its own phase."""
    code = trace.instructions
    calls = {n: next(code[n].operands()) for n in phases if code[n].func is primitives.item}
    return {number: phases[calls.get(number, number)] for number in phases}


def _is_fused(phase: int) -> bool:
    return phase % 2 == 0


def _groups(trace: Trace, phases: dict[int, int]) -> list[_Group]:
    """One group for each phase that is worth a kernel, and one for each call of any other."""
    by_phase: dict[int, list[int]] = {}
    for number, phase in phases.items():
        by_phase.setdefault(phase, []).append(number)
    runs = {phase: run for phase, run in by_phase.items() if _is_fused(phase) and len(run) > 1}
    kernels = {phase for phase, run in runs.items() if _is_worth_a_kernel(trace, run)} or set(runs)
    groups: list[_Group] = []
    calls: dict[int, _Group] = {}
    for phase, members in sorted(by_phase.items()):
        if phase in kernels:
            groups.append(_Group(True, members))
            continue
        for number in members:
            instruction = trace.instructions[number]
            if instruction.func is primitives.item:
                calls[next(instruction.operands())].members.append(number)
            else:
                calls[number] = _Group(False, [number])
                groups.append(calls[number])
    return groups


def _is_worth_a_kernel(trace: Trace, numbers: list[int]) -> bool:
    if any(inner_calls.is_loop(trace.instructions[number]) for number in numbers):
        return True
    specs = (trace.instructions[number].spec for number in numbers)
    cells = sum(math.prod(spec.shape) for spec in specs if spec is not None)
    return len(numbers) >= _FEWEST_FUSED_CALLS or cells >= _MANY_CELLS


def _eager_part(trace: Trace, available: set[int], outputs: list[int]) -> EagerPart:
    """Those of the `available` instructions that `outputs` need."""
    needed = ancestors(trace, outputs, through=available)
    numbers = [n for n in needed if n in available]
    inputs = [n for n in needed if n not in available]
    return EagerPart(numbers, inputs, outputs)


def _fuse(trace: Trace, part: EagerPart, *, strong_zero: bool) -> FusedPart:
    """The same part as a graph."""
    inputs = [n for n in part.inputs if not _is_same_at_every_step(trace.instructions[n])]
    numbers = sorted(part.inputs + part.numbers)
    builder = GraphBuilder(
        trace, numbers, {n: (Kind.X, n) for n in inputs}, strong_zero=strong_zero
    )
    return FusedPart(builder.graph({(Kind.Y, n): n for n in part.outputs}), inputs, part.outputs)


def _is_same_at_every_step(instruction: Instruction) -> bool:
    return instruction.input is not None and instruction.input.kind not in ("state", "x", "noise")


def _sources(trace: Trace, operands: Iterable[int], free: set[int]) -> set[int]:
    """`operands`, with each free instruction replaced by what it reads."""
    return set(ancestors(trace, operands, through=free)) - free
