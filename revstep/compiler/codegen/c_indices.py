"""Where an index map leads from a row of a C stage, whose indices are `i0`, `i1`, and so on."""

from revstep.compiler.codegen.code import plus, times
from revstep.compiler.ir import index_map
from revstep.compiler.ir.arrays import Access
from revstep.compiler.ir.index_map import AxisMap, IndexMap, Segment


def last_axis(mapping: IndexMap) -> AxisMap:
    """A grid of a single cell is one row."""
    return mapping.axes[-1] if mapping.axes else AxisMap(None, (Segment(0, 1),))


def along_row(access: Access, segment: Segment) -> tuple[int, int]:
    """An offset and a stride: in this segment, cell y is at offset + y / period * stride."""
    source_axis = last_axis(access.map).source_axis
    if source_axis is None:
        return 0, 0
    stride = index_map.strides(access.map.source)[source_axis]
    return segment.origin * stride, segment.step * stride


def contains(segment: Segment, axis: int) -> str:
    """The test of whether a row's index along an axis is in a segment."""
    test = f"i{axis} >= {segment.start} && i{axis} < {segment.stop}"
    if segment.period == 1:
        return test
    return f"{test} && i{axis} % {segment.period} == {segment.start % segment.period}"


def source_index(axis: AxisMap, number: int, length: int) -> str:
    """The index that one of a row's own indices reads, or 0 where it is masked."""
    text = "0" if axis.covered() < length else None
    for segment in axis.segments:
        count = f"i{number}" if segment.period == 1 else f"i{number} / {segment.period}"
        if segment.step > 0:
            index = plus(times(count, segment.step), segment.origin)
        elif segment.step < 0:
            index = f"{segment.origin} - {times(count, -segment.step)}"
        else:
            index = str(segment.first)
        text = index if text is None else f"{contains(segment, number)} ? {index} : {text}"
    assert text is not None
    return text
