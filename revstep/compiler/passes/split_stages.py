"""Divides a large stage into the heavy parts that it only adds up, and stages that add them.

An adjoint often has such a stage, since many fluxes add to the cotangent of one velocity. Apart,
the parts use fewer fields at a time, and those that are alike are compiled once.
"""

import functools
import operator
from dataclasses import replace

import torch

from revstep.compiler.ir.node import Node, Pointwise
from revstep.compiler.ir.schedule import Stage, StagedGraph
from revstep.compiler.passes.fuse import Root, clusters_of, roots_of, stage_of

# A value is heavy if more work than this is behind it, in additions. Others are computed again.
_HEAVY = 40

# Dividing a stage may add this share to its work.
_MOST_GROWTH = 0.15

_SUMS = ("add", "strict_add", "sub", "fma", "fnma")


def split_stages(staged: StagedGraph) -> StagedGraph:
    """The same stages, with those divided that fall into heavy parts at little cost."""
    groups: list[tuple[Stage, ...]] = []
    stored = {value for stage in staged.stages() for value in stage.stores}
    for group in staged.groups:
        divided = []
        for stage in group:
            parts, after = _divided(stage, stored)
            stored.update(value for part in parts for value in part.stores)
            divided.append((parts, after))
        groups.append(tuple(part for parts, _ in divided for part in parts))
        groups.append(tuple(stage for _, after in divided for stage in after))
    return replace(staged, groups=tuple(filter(None, groups)))


def _divided(stage: Stage, stored: set[Node]) -> tuple[list[Stage], list[Stage]]:
    """Its heavy parts, and the stages that follow them.

    A value has one buffer and one writer, so the parts cannot pass what another stage has `stored`.
    That arises where a reverse step computes a forward value for a second time.
    """
    nodes, reads, roots = stage.nodes(), set(stage.reads), roots_of(stage)
    if len(nodes) < 4 * _HEAVY or stage.is_loop():
        return [stage], []
    heavy, last = _heavy_and_last(nodes, reads)
    passed = [arg for node in last for arg in node.args if arg in heavy and arg not in last]
    is_storable = all(value.dtype != torch.bool for value in passed)
    if not is_storable or not all(isinstance(node.operation, Pointwise) for node in last):
        return [stage], []
    if not stored.isdisjoint(set(passed).difference(stage.stores)):
        return [stage], []

    early = [root for root in roots if root.value in heavy and root.value not in last]
    late = [root for root in roots if root not in early]
    early = list(dict.fromkeys([*early, *map(Root, passed)]))
    clusters = clusters_of(early, reads, heavy)
    parts = [stage_of(stage.shape, cluster, reads) for cluster in clusters]
    in_memory = reads.union(passed)
    sums = clusters_of(late, in_memory, set(last))
    after = [stage_of(stage.shape, cluster, in_memory) for cluster in sums]
    work = sum(map(_work, parts + after))
    if len(parts) < 2 or work > (1 + _MOST_GROWTH) * _work(stage):
        return [stage], []
    return parts, after


def _heavy_and_last(nodes: list[Node], reads: set[Node]) -> tuple[set[Node], dict[Node, None]]:
    """The heavy values, and the sums of unrelated ones with all that is computed from those."""
    cones: dict[Node, int] = {}  # a bit for each addition's worth of work behind it
    last: dict[Node, None] = {}
    bits = 0
    for node in nodes:
        args = () if node in reads else node.args
        own = ((1 << _cost(node, reads)) - 1) << bits
        bits += _cost(node, reads)
        cones[node] = functools.reduce(operator.or_, (cones[arg] for arg in args), own)
        if any(arg in last for arg in args):
            last[node] = None
        elif args and node.op in _SUMS:
            one, other = cones[args[0]] | cones[args[-2]], cones[args[-1]]
            if min((one & ~other).bit_count(), (other & ~one).bit_count()) > _HEAVY:
                last[node] = None
    return {node for node, cone in cones.items() if cone.bit_count() > _HEAVY}, last


def _work(stage: Stage) -> int:
    reads = set(stage.reads)
    return sum(_cost(node, reads) for node in stage.nodes()) + len(roots_of(stage))


def _cost(node: Node, reads: set[Node]) -> int:
    if node.shape is None or node.op == "reindex":
        return 0
    return 1 if node in reads else node.operation.cost
