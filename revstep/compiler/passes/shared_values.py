"""Stores the costly values that stages of several depths need, so that each is computed once."""

from collections import defaultdict
from collections.abc import Container, Mapping

import torch

from revstep.compiler.ir.graph import Output
from revstep.compiler.ir.node import Node, Pointwise
from revstep.compiler.passes.fusion_costs import Analysis


def with_shared_values(
    nodes: list[Node],
    available: Container[Node],
    analysis: Analysis,
    store_depths: Mapping[Node, int],
    output_depths: Mapping[Output, int],
) -> dict[Node, int]:
    """`store_depths`, with those values, or with fewer that are made of them.

    A later stage may need many of them only for their sum, as it does a network's hidden units.
    """
    each = _Sharing(nodes, available, analysis.costly, store_depths, output_depths)
    combined = _combinations(nodes, analysis, each)
    if not combined:
        return each.store_depths
    fewer = _Sharing(nodes, available, analysis.costly, {**store_depths, **combined}, output_depths)
    return min(each.store_depths, fewer.store_depths, key=len)


class _Sharing:
    """One walk from the outputs down, which stores what several depths need. Masks never are.

    Attributes:
        store_depths: Those that it was given, and its own.
        shared: The values that it added.
        computed_at: By node, the depths that compute it.
    """

    def __init__(
        self,
        nodes: list[Node],
        available: Container[Node],
        costly: set[Node],
        store_depths: Mapping[Node, int],
        output_depths: Mapping[Output, int],
    ) -> None:
        self.store_depths = dict(store_depths)
        self.shared: set[Node] = set()
        self.computed_at: dict[Node, set[int]] = {}
        needed_at: dict[Node, set[int]] = defaultdict(set)
        for output, depth in output_depths.items():
            needed_at[output.value].add(depth)
        for node in reversed(nodes):
            if node in available:
                continue
            depths = needed_at[node]
            may_store = node in costly and node.dtype != torch.bool and node not in store_depths
            if len(depths) > 1 and may_store:
                self.store_depths[node] = min(depths)
                self.shared.add(node)
            if node in self.store_depths:
                depths = {self.store_depths[node]}
            self.computed_at[node] = depths
            for arg in node.args:
                needed_at[arg] |= depths


def _combinations(nodes: list[Node], analysis: Analysis, sharing: _Sharing) -> dict[Node, int]:
    """The values that could be stored in the place of several shared ones, and at which depths."""
    if len(sharing.shared) < 2:
        return {}
    users: dict[Node, set[Node]] = defaultdict(set)
    for node in sharing.computed_at:
        for arg in node.args:
            users[arg].add(node)

    # By node: the depth at which it could be stored, and how many shared values that would spare.
    spared = {node: (sharing.store_depths[node], 1) for node in sharing.shared}
    found: dict[Node, int] = {}
    behind: dict[Node, list[Node]] = defaultdict(list)  # those of `found` that it would spare too
    for node in nodes:
        if node in sharing.store_depths or not isinstance(node.operation, Pointwise):
            continue
        operands = [arg for arg in dict.fromkeys(node.args) if arg in spared]
        if not operands or node not in sharing.computed_at:
            continue
        depth = max(spared[arg][0] for arg in operands)
        if not analysis.depths[node] <= depth < min(sharing.computed_at[node]):
            continue
        count = 0
        for arg in operands:
            later = [user for user in users[arg] if max(sharing.computed_at[user]) > depth]
            if spared[arg][0] == depth and later == [node]:
                count += spared[arg][1]
                behind[node] += behind.pop(arg, [])
        if count:
            spared[node] = depth, count
        adds_one = all(spared[arg][1] < count for arg in operands)
        if adds_one and node in analysis.costly and node.dtype != torch.bool:
            for replaced in behind[node]:
                del found[replaced]
            found[node], behind[node] = depth, [node]
    return found
