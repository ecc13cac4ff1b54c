"""Checks the rules of the IR that span several nodes. A node checks its own when it is made."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable

import torch

from revstep.compiler.ir import node as nodes
from revstep.compiler.ir.arrays import Access, Array, Kind
from revstep.compiler.ir.graph import Graph, Output
from revstep.compiler.ir.index_map import IndexMap
from revstep.compiler.ir.indexed import grid_of
from revstep.compiler.ir.inner_loops import is_loop, run_of
from revstep.compiler.ir.loads import Indirect
from revstep.compiler.ir.node import Movement, Node, Pointwise, behind_views, require
from revstep.compiler.ir.schedule import Buffers, Schedule, Stage, StagedGraph


def verify(ir: Graph | StagedGraph | Schedule) -> None:
    """Raise InvalidGraphError if the input or the result of a pass is not well formed."""
    if isinstance(ir, Graph):
        _verify_graph(ir)
    elif isinstance(ir, StagedGraph):
        _verify_stages(ir)
    else:
        _verify_schedule(ir)


def _verify_graph(graph: Graph) -> None:
    for node in graph.nodes():
        inferred = nodes.infer(node.op, node.args, node.attrs)
        require(node.type == inferred, f"{node} must be {inferred}")
        require(not isinstance(node.attrs, Access | Indirect), f"{node} belongs in a schedule")
    for loop in {run_of(node)[0] for node in graph.nodes() if is_loop(node)}:
        _verify_graph(loop.body)
        read = {array for array in loop.body.inputs() if array.kind is not Kind.IOTA}
        require(read.issubset(loop.inputs), "a loop's body reads only its operands")
    for output in graph.outputs:
        _verify_store(*output)
    results = graph.results()
    names = Counter(str(array) for array in graph.inputs() + results)
    for name, count in names.items():
        require(count == 1, f"{name} must have one type, and be either read or written")
    for array in results:
        maps = [target.map for target, _ in graph.outputs if target.array == array]
        cells = sum(math.prod(mapping.shape) for mapping in maps)
        distinct = len(set(maps)) == len(maps)
        once = distinct and cells == math.prod(maps[0].source)
        require(once, f"each cell of {array} must be written once")


def _verify_store(target: Access, value: Node) -> None:
    array, mapping = target
    require(value.dtype == array.dtype, f"{value} cannot be stored in {array}, of {array.dtype}")
    require(value.shape in (mapping.shape, None), f"{value} does not fit its place in {array}")
    require(_is_injective(mapping), f"a store to {array} must give each cell a place of its own")
    if not target.is_reducing():
        require(array.shape == mapping.source, f"the map's source must be {array}")


def _is_injective(mapping: IndexMap) -> bool:
    for axis in mapping.axes:
        spans = sorted(sorted((segment.first, segment.last)) for segment in axis.segments)
        overlaps = any(low[1] >= high[0] for low, high in itertools.pairwise(spans))
        repeats = any(segment.step == 0 for segment in axis.segments)
        if overlaps or repeats:
            return False
    return not mapping.is_masked()


def _verify_stages(staged: StagedGraph) -> None:
    outputs: list[Output] = [output for stage in staged.stages() for output in stage.outputs]
    _verify_graph(Graph(tuple(outputs)))
    stored: set[Node] = set()
    for group in staged.groups:
        for stage in group:
            for value in stage.reads:
                require(value in stored, f"{value} must be stored by an earlier group")
            _verify_stage(stage)
        for value in (value for stage in group for value in stage.stores):
            require(value not in stored, f"{value} must be stored only once")
            stored.add(value)
    if staged.buffers is not None:
        _verify_buffers(staged.groups, staged.buffers)


def _verify_stage(stage: Stage) -> None:
    shapes = set(map(grid_of, stage.stores))
    if any(map(is_loop, stage.stores)):
        values = {*stage.stores, *(output.value for output in stage.outputs)}
        is_one_run = all(map(is_loop, values)) and len(set(map(run_of, values))) == 1
        require(is_one_run, "a loop has a stage to itself")
    else:
        shapes |= {output.target.map.shape for output in stage.outputs}
    require(shapes == {stage.shape}, f"a stage over {stage.shape} stores fields of {shapes}")
    reads = set(stage.reads)
    indirect: set[Node] = set()  # computed here, by or from an indirect operation
    for node in stage.nodes():
        if node in reads:
            continue
        operation = node.operation
        from_indirect = not indirect.isdisjoint(node.args)
        if isinstance(operation, Movement):
            require(not from_indirect, f"the operand of {node} must be stored, as it is indirect")
            for own in node.args[: len(operation.operands_in_memory(node))]:
                arg = behind_views(own, reads) if operation.ignores_shape else own
                require(arg in reads or arg.op == "array", f"{node} must read from memory")
            from_indirect = operation.indirect
        if from_indirect:
            indirect.add(node)


def _verify_buffers(groups: Iterable[tuple[Stage, ...]], buffers: Buffers) -> None:
    contents: dict[Array, Node] = {}
    for group in groups:
        stores = [value for stage in group for value in stage.stores]
        reads = [value for stage in group for value in stage.reads]
        for zeros in (value.args[0] for value in stores if value.op == "add_at"):
            require(contents[buffers.arrays[zeros]] is zeros, f"{zeros} is overwritten too soon")
            reads.remove(zeros)
        # The stages of a group may run at once, so its stores count as coming before its reads.
        contents |= {buffers.arrays[value]: value for value in stores}
        for value in stores + reads:
            buffer = buffers.arrays[value]
            require(contents[buffer] is value, f"{buffer} is overwritten while {value} is live")
    extents = sorted((start, start + a.nbytes) for a, start in buffers.offsets.items())
    for (_, end), (start, _) in itertools.pairwise([*extents, (buffers.size, 0)]):
        require(end <= start, "the arrays of scratch must lie apart, and within their block")


def _verify_schedule(schedule: Schedule) -> None:
    written = set(schedule.buffers.zeroed)
    for phase in schedule.phases:
        require(len(phase) == 1 or not any(b.loop for b in phase), "a loop has a phase to itself")
    for loop in schedule.loops():
        _verify_schedule(loop.schedule)
        require(list(loop.places) == loop.schedule.arguments, "each argument must have a place")
    for body in schedule.bodies():
        defined: set[Node] = set()
        for value in body.values:
            lowered = isinstance(value.operation, Pointwise) or value.op == "load_at"
            lowered |= not value.args
            require(lowered and value.op != "array", f"{value} must have been lowered")
            require(defined.issuperset(value.args), f"{value} comes before an operand")
            require(value.shape in (body.shape, None), f"{value} is not of its body's grid")
            if isinstance(value.operation, Pointwise) and not value.operation.any_dtype:
                legal = value.dtype in (schedule.dtype, torch.bool)
                require(legal, f"{value} has an illegal dtype")
            defined.add(value)
        for target, value in body.stores:
            require(value in defined, f"{value} is stored, but not computed")
            if isinstance(target, Access):
                _verify_store(target, value)
        writes = {use.array for use in body.writes()}
        for array, _ in body.reads():
            require(array not in writes, f"a body both reads and writes {array}")
            require(array.kind is not Kind.SCRATCH or array in written, f"{array} is unwritten")
        written |= writes
