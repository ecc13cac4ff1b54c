"""Makes one call of several equal FFTs, such as those of a spectral step's derivatives.

PyTorch plans every FFT afresh, which on a small grid takes several times as long as transforming.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace

import torch

from revstep.compiler.executor.partial.program import Part, Program, TorchPart
from revstep.compiler.executor.workspace import Constants
from revstep.compiler.frontend.instructions import Trace
from revstep.core.specs import Leaves

# By each transform: how many of the last axes it takes when none is named.
_FFTS = {
    getattr(torch.fft, f"{prefix}fft{suffix}"): axes
    for prefix in ("", "i", "r", "ir")
    for suffix, axes in (("", 1), ("2", 2))
}

# Past this size the copy into a stack costs more than the plans.
_MOST_BYTES = 2**18


def batch_ffts(program: Program, trace: Trace) -> Program:
    """Merge the equal FFTs whose results the same part reads, and no other."""
    readers: dict[int, set[Part | None]] = defaultdict(set)
    for part in program.parts:
        for number in part.inputs:
            readers[number].add(part)
    for number in program.results:
        readers[number].add(None)

    groups: dict[Hashable, list[TorchPart]] = defaultdict(list)
    for part in program.parts:
        if not isinstance(part, TorchPart) or (key := _key(part, trace, readers)) is None:
            continue
        if all(part.inputs != other.inputs for other in groups[key]):  # none reads a value twice
            groups[key].append(part)
    # All of a group's inputs exist where its last member runs, and its one reader comes later.
    merged: dict[Part, Part] = {g[-1]: _batched(g) for g in groups.values() if len(g) > 1}
    dropped = {part for group in groups.values() for part in group[:-1]}
    parts = tuple(merged.get(part, part) for part in program.parts if part not in dropped)
    return replace(program, parts=parts)


def _key(part: TorchPart, trace: Trace, readers: Mapping[int, set[Part | None]]) -> Hashable:
    """Equal for parts that can be one call. None for a part that is not just an FFT."""
    call = trace.instructions[part.outputs[0]]
    if call.func not in _FFTS or tuple(call.operands()) != part.inputs:
        return None
    source = trace.instructions[part.inputs[0]].spec
    reader, *others = readers[part.outputs[0]]
    if source is None or source.nbytes > _MOST_BYTES or reader is None or others:
        return None
    args, kwargs = call.arguments(lambda number: None)
    dim = args[2] if len(args) > 2 else kwargs.get("dim", -_FFTS[call.func])
    axes = [dim] if isinstance(dim, int) else dim
    if not call.args or axes is None or max(axes) >= 0:
        return None  # a new first axis would change its meaning
    return call.func, call.args[1:], call.kwargs, source, reader


def _batched(parts: list[TorchPart]) -> TorchPart:
    def function(constants: Constants, inputs: Leaves) -> Leaves:
        (results,) = parts[0].function(constants, (torch.stack(inputs),))
        return results.contiguous().unbind()

    return replace(
        parts[0],
        function=function,
        inputs=tuple(part.inputs[0] for part in parts),
        outputs=tuple(part.outputs[0] for part in parts),
        is_linear=True,
    )
