"""Graphs and schedules as text.

An index map is shown as what it reads along each axis of its result:

    :           all of the axis             4 0..3      these indices; a range includes both ends
    0*3         index 0, three times        masked*2    two masked cells
    new*5       a broadcast                 axis1=…     another axis than the next in order
    1..7:2      every other index           0..3@1:2    read by every other cell, from cell 1 on

Then come the source's axes that are read at one index, as in `; axis0=2`. An array that is read
under another shape has that first, as in `u.view(3, 5)`.
"""

from collections.abc import Container, Iterable, Iterator

import torch

from revstep.compiler.ir.arrays import Access, Array, Kind
from revstep.compiler.ir.blocks import BlockStore
from revstep.compiler.ir.cumulative import LoweredCumsum
from revstep.compiler.ir.graph import Graph
from revstep.compiler.ir.index_map import AxisMap, IndexMap, Segment
from revstep.compiler.ir.indexed import Cleared, IndexedStore
from revstep.compiler.ir.inner_loops import InnerLoop, LoopResult
from revstep.compiler.ir.labels import Labels
from revstep.compiler.ir.leaves import Scalar
from revstep.compiler.ir.loads import ComputedGather, ComputedScatter, SlotStore
from revstep.compiler.ir.namer import Namer
from revstep.compiler.ir.node import Constant, Node, topological
from revstep.compiler.ir.origins import Origins
from revstep.compiler.ir.schedule import Destination, LoweredLoop, Place, Schedule, StagedGraph

_INDENT = "    "


def dump(ir: Graph | StagedGraph | Schedule, labels: Labels | None = None) -> str:
    """The input or the result of any pass, with the user's names and lines if given `labels`."""
    namer = Namer(labels)
    if isinstance(ir, Graph):
        lines = _graph(ir, namer)
    elif isinstance(ir, StagedGraph):
        lines = _staged_graph(ir, namer)
    else:
        lines = _schedule(ir, namer)
    return "\n".join(lines)


def _graph(graph: Graph, namer: Namer) -> Iterator[str]:
    printer = _Printer(namer, graph.origins)
    yield from printer.definitions(graph.nodes())
    for output in graph.outputs:
        yield printer.store(*output)


def _staged_graph(staged: StagedGraph, namer: Namer) -> Iterator[str]:
    printer = _Printer(namer, staged.origins)
    for number, group in enumerate(staged.groups):
        for stage in group:
            reads = f", reads {', '.join(map(printer.name, stage.reads))}" if stage.reads else ""
            yield f"group {number}: stage over {list(stage.shape)}{reads}"
            lines = list(printer.definitions(stage.nodes(), stage.reads))
            for value in stage.stores:
                buffer = (
                    f" in {namer.array(staged.buffers.arrays[value])}" if staged.buffers else ""
                )
                lines.append(f"store {printer.name(value)}{buffer}")
            lines += [printer.store(*output) for output in stage.outputs]
            yield from (_INDENT + line for line in lines)


def _schedule(schedule: Schedule, namer: Namer) -> Iterator[str]:
    for array, offset in schedule.buffers.offsets.items():
        zeroed = ", zeroed" if array in schedule.buffers.zeroed else ""
        yield f"buffer {namer.array(array)}{list(array.shape)} at {offset}{zeroed}"
    for phases, reach, spans_steps in schedule.sweeps:
        across = ", across steps" if spans_steps else ""
        yield f"sweep of phases {phases[0]} to {phases[-1]}, reach {list(reach)}{across}"
    for array in schedule.streamed:
        yield f"streams {namer.array(array)} to the tape"
    for read, store in schedule.carried.items():
        yield f"carries {_access(store, namer)} to {_access(read, namer)} in a register"
    if schedule.early_phases:
        yield f"the first {schedule.early_phases} phases run beside the step before"
    for array in schedule.counters:
        yield f"phase 0 advances {namer.array(array)} ahead of the others"
    for phases, entries, share in schedule.joined:
        programs = f"a program for each {share} of {entries}" if share < entries else "one program"
        yield f"joins phases {phases[0]} to {phases[-1]}, in {programs}"
    for phase in schedule.phases:
        for body in phase:
            if body.loop is not None:
                yield from _lowered_loop(body.loop, namer)
                continue
            yield f"stage over {list(body.shape)}"
            printer = _Printer(namer, body.origins)
            lines = list(printer.definitions(body.values))
            lines += [printer.store(*store) for store in body.stores]
            lines += map(printer.cumsum, body.cumsums)
            yield from (_INDENT + line for line in lines)
        yield "barrier"


def _lowered_loop(loop: LoweredLoop, namer: Namer) -> Iterator[str]:
    yield f"loop of {loop.steps} steps"
    lines = [f"{array} is {_place(place, namer)}" for array, place in loop.places.items()]
    flag, count, copies = loop.end or (None, None, ())
    if flag is not None:
        lines.append(f"stops at a zero in {_place(flag, namer)}")
    if count is not None:
        lines.append(f"takes the last {_place(count, namer)} steps")
    lines += _schedule(loop.schedule, Namer())
    lines += (f"at its end, {namer.array(own)} = {_place(place, namer)}" for place, own in copies)
    yield from (_INDENT + line for line in lines)


def _place(place: Place, namer: Namer) -> str:
    text = namer.array(place.array)
    if place.step:
        sign = "+" if place.step > 0 else "-"
        text += f"[{place.start} {sign} {'k % 2' if place.alternates else 'k'}]"
    if place.first is not None:
        text += f", but first {namer.array(place.first)}"
    if place.last is not None:
        text += f", but last {namer.array(place.last)}"
    return text


class _Printer:
    """Prints nodes. Numbers and arrays are written where they are used, and the rest numbered."""

    def __init__(self, namer: Namer, origins: Origins) -> None:
        self._namer = namer
        self._origins = origins
        self._names: dict[Node, str] = {}
        self._loops: dict[InnerLoop, str] = {}

    def name(self, node: Node) -> str:
        if isinstance(node.attrs, Constant):
            return node.attrs.text
        if isinstance(node.attrs, Scalar):
            return self._namer.scalar(node.attrs)
        if isinstance(node.attrs, Array):
            return self._namer.array(node.attrs)
        if node not in self._names:
            prefix = self._namer.value_prefix(node, self._origins)
            self._names[node] = f"{prefix}{len(self._names)}"
        return self._names[node]

    def definitions(self, nodes: Iterable[Node], known: Container[Node] = ()) -> Iterator[str]:
        last_comment = None
        for node in nodes:
            if node in known or isinstance(node.attrs, Constant | Scalar | Array):
                continue
            comment = self._namer.comment(node, self._origins)
            if comment not in (None, last_comment):
                last_comment = comment
                yield f"# {comment}"
            if isinstance(node.attrs, ComputedGather | ComputedScatter):
                operand = self.definitions(topological([node.attrs.operand]))
                yield from (f"at each point: {line}" for line in operand)
            if isinstance(node.attrs, LoopResult) and node.attrs.loop not in self._loops:
                yield from self._loop(node.attrs.loop)
            parts = list(map(self.name, node.args))
            if node.attrs is not None:
                parts.append(self._attribute(node.attrs))
            yield f"{self.name(node)}: {node.type} = {node.op}({', '.join(parts)})"

    def store(self, target: Destination, value: Node) -> str:
        if isinstance(target, BlockStore):
            kind, size, _ = target.reduction
            place = self._namer.array(target.field)
            return f"{place} = {kind} of each {size} of {self.name(value)}"
        if isinstance(target, IndexedStore):
            place = f"{self._namer.array(target.field)}[{self.name(target.indices)}]"
            return f"{place} += {self.name(value)}"
        if isinstance(target, SlotStore):
            place = f"{self._namer.array(target.field)}[{self._namer.array(target.places)}]"
            return f"{place} = {self.name(value)}"
        assign = "+=" if target.array.kind is Kind.PARAM_GRAD else "="
        summed = f", summed to {list(target.array.shape)}" if target.is_reducing() else ""
        return f"{_access(target, self._namer)} {assign} {self.name(value)}{summed}"

    def cumsum(self, cumsum: LoweredCumsum) -> str:
        sums, terms, along = map(self._attribute, cumsum)
        return f"{sums} = cumsum({terms}, {along})"

    def _loop(self, loop: InnerLoop) -> Iterator[str]:
        """Its body has arrays of its own, which the user's names are not for."""
        name = self._loops[loop] = f"loop{len(self._loops)}"
        direction = ", in reverse" if loop.reverse else ""
        if loop.stops or loop.is_limited:
            direction += f", or as {loop.inputs[0 if loop.stops else -1]} says"
        yield f"{name}({', '.join(map(str, loop.inputs))}): {loop.steps} steps{direction}"
        yield from (_INDENT + line for line in _graph(loop.body, Namer()))

    def _attribute(self, value: object) -> str:
        match value:
            case LoopResult(loop, array):
                return f"{array} of {self._loops[loop]}"
            case Node():
                return self.name(value)
            case Array():
                return self._namer.array(value)
            case Access():
                return _access(value, self._namer)
            case IndexMap():
                return _index_map(value)
            case Cleared():
                return str(list(value.shape))
            case torch.dtype():
                return str(value).removeprefix("torch.")
            case tuple() if hasattr(value, "_fields"):
                pairs = zip(value._fields, value, strict=True)
                return ", ".join(f"{k}={self._attribute(v)}" for k, v in pairs if v is not None)
            case tuple():
                return str(list(value))
        return str(value)


def _access(access: Access, namer: Namer) -> str:
    name = namer.array(access.array)
    if access.array.shape != access.map.source and not access.is_reducing():
        name += f".view({', '.join(map(str, access.map.source))})"
    return name if access.map.is_identity() else name + _index_map(access.map)


def _index_map(mapping: IndexMap) -> str:
    followed = [axis.source_axis for axis in mapping.axes if axis.source_axis is not None]
    axes = []
    for axis, length in zip(mapping.axes, mapping.shape, strict=True):
        text = _axis(axis, length)
        if axis.source_axis is not None:
            if axis.segments == (Segment(0, mapping.source[axis.source_axis], 0, 1),):
                text = ":" if axis.covered() == length else text
            if followed != sorted(followed):
                text = f"axis{axis.source_axis}={text}"
        axes.append(text)
    fixed = [f"axis{axis}={mapping.fixed[axis]}" for axis in mapping.fixed_axes()]
    return f"[{'; '.join(filter(None, [', '.join(axes), ', '.join(fixed)]))}]"


def _axis(axis: AxisMap, length: int) -> str:
    if any(segment.period > 1 for segment in axis.segments):
        return " ".join(f"{_segment(axis, s)}@{s.start}:{s.period}" for s in axis.segments)
    words = []
    position = 0
    for segment in axis.segments:
        if segment.start > position:
            words.append(_repeated("masked", segment.start - position))
        words.append(_segment(axis, segment))
        position = segment.stop
    if position < length:
        words.append(_repeated("masked", length - position))
    return " ".join(words)


def _segment(axis: AxisMap, segment: Segment) -> str:
    if axis.source_axis is None:
        return _repeated("new", segment.length)
    if segment.first == segment.last:
        return _repeated(str(segment.first), segment.length)
    step = f":{segment.step}" if abs(segment.step) > 1 else ""
    return f"{segment.first}..{segment.last}{step}"


def _repeated(word: str, count: int) -> str:
    return word if count == 1 else f"{word}*{count}"
