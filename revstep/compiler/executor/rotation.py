"""Where each leaf of a state lies from step to step, on a back end whose host finds the addresses.

A leaf that kernels store goes to the tape, or round a ring of buffers. One that passes through is
stored by none: at each step it is wherever its source was a step earlier. So a wave's `(u_next, u)`
takes a ring of three, and a coefficient or a swapped pair stays in the caller's own tensors.

    step    reads u, before    writes
    0       the caller's       A
    1       A, the caller's u  B
    2       B, A               C
    3       C, B               A

So a value that the state holds for d more steps needs d + 2 buffers: one is being written.

A run reads its first state where it finds it, and so starts without a copy. Cotangents go round
in the same way, backward in time.
"""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from revstep.compiler.executor.workspace import Workspace
from revstep.compiler.ir.arrays import Kind, Name
from revstep.compiler.pipeline import Reverse
from revstep.core.specs import Cotangents, Leaves, Specs
from revstep.kernels.step_table import Binding, Track


class _Lineage(NamedTuple):
    """Whose value a leaf has after 0, 1, 2, … steps: its own, its source's, that one's source's.

    `chain` ends in a leaf that is stored, unless the leaves of `cycle` follow it for ever.
    """

    chain: list[int]
    cycle: list[int]


class Rotation:
    """The buffers of one pass. `passed` has the source of each leaf that kernels do not store."""

    def __init__(self, specs: Specs, passed: Mapping[int, int], workspace: Workspace) -> None:
        self.passed = passed
        self._specs = specs
        self._workspace = workspace
        self._lineages = [_lineage(leaf, passed) for leaf in range(len(specs))]
        # By stored leaf: for how many more steps the state holds each of its values,
        self._delays = {leaf: 0 for leaf in range(len(specs)) if leaf not in passed}
        for chain, cycle in self._lineages:
            if not cycle:
                self._delays[chain[-1]] = max(self._delays[chain[-1]], len(chain) - 1)
        # and its buffers, in the order in which they are next written.
        self._rings: dict[int, list[Tensor]] = {leaf: [] for leaf in self._delays}
        self._last: Leaves = ()

    def start_run(self, state: Leaves, steps: int, stacks: Mapping[int, Tensor]) -> list[Track]:
        """Each leaf's track through a run, whose record has `stacks` for some stored leaves.

        The state is the caller's own, or the one that `finish_run` last returned.
        """
        if state is not self._last:
            pairs = zip(state, self._specs, strict=True)
            state = tuple(self._workspace.native(leaf, spec.dtype) for leaf, spec in pairs)
        for leaf, stack in stacks.items():
            if state[leaf].data_ptr() != stack.data_ptr():  # or it lies there already
                stack[0] = state[leaf]
        written = {leaf: self._places(leaf, steps, stacks.get(leaf)) for leaf in self._rings}
        tracks = []
        for chain, cycle in self._lineages:
            head = tuple(state[leaf] for leaf in chain)
            if cycle:
                tracks.append(Track(head, None, tuple(state[leaf] for leaf in cycle)))
            else:
                tracks.append(Track(head, *written[chain[-1]]))
        return tracks

    def finish_run(self, tracks: list[Track], steps: int, stacks: Mapping[int, Tensor]) -> Leaves:
        """Fill the entries of the record that kernels did not write, and return the last state."""
        for leaf, stack in stacks.items():
            for entry in range(1 + tracks[leaf].slots, steps):
                stack[entry] = tracks[leaf].at(entry)
        pairs = zip(tracks, self._specs, strict=True)
        self._last = tuple(_shaped(track.at(steps), spec.shape) for track, spec in pairs)
        return self._last

    def unshared(self, state: Leaves) -> Leaves:
        """The last state, with a copy of each leaf that is an input's, the tape's or another's."""
        free = {buffer.data_ptr() for ring in self._rings.values() for buffer in ring}
        result = []
        for leaf in state:
            if leaf.data_ptr() in free:
                free.remove(leaf.data_ptr())
                result.append(leaf)
            else:
                result.append(self._workspace.copy(leaf))
        return tuple(result)

    def _places(self, leaf: int, steps: int, stack: Tensor | None) -> tuple[Tensor | None, Leaves]:
        """Where a run writes a stored leaf: some entries of its stack, and then its ring."""
        slots = 0
        if stack is not None and len(stack) > steps:
            slots = steps
        elif stack is not None:  # the record may be overwritten, so the last state stays out of it
            slots = max(0, steps - 1 - self._delays[leaf])
        ring = self._rings[leaf]
        writes = steps - slots
        shape, dtype, _ = self._specs[leaf]
        for _ in range(min(writes, self._delays[leaf] + 2 - len(ring))):
            ring.insert(0, self._workspace.empty(shape, dtype))
        if ring:
            turn = writes % len(ring)
            self._rings[leaf] = ring[turn:] + ring[:turn]
        return stack[1 : 1 + slots] if stack is not None and slots else None, tuple(ring)


class CotangentRotation:
    """The state's cotangents through a pass whose reverse steps are all the same `Reverse`."""

    def __init__(
        self, specs: Specs, reverse: Reverse, cotangent: Cotangents, workspace: Workspace
    ) -> None:
        """`cotangent` is that after the first step to be reversed."""
        self.reverse = reverse
        self._leaf_count = len(specs)
        self._leaves = sorted(i for kind, i in reverse.gives if kind is Kind.STATE)
        position = self._leaves.index
        passed = {position(i): position(source) for i, source in reverse.passed.items()}
        self._rotation = Rotation(tuple(specs[i] for i in self._leaves), passed, workspace)
        first = []
        for i in self._leaves:
            given = cotangent[i]
            if given is None:
                first.append(workspace.empty(specs[i].shape, specs[i].dtype).zero_())
            else:
                first.append(-given if i in reverse.negated else given)
        self._values = tuple(first)

    def bind(self, latest: int, steps: int) -> dict[Name, Binding]:
        """The arrays of the next run, which reverses so many steps from `latest` down."""
        tracks = self._rotation.start_run(self._values, steps, {})
        self._values = self._rotation.finish_run(tracks, steps, {})
        arrays = {}
        for i, track in zip(self._leaves, tracks, strict=True):
            arrays[Kind.NEXT_GRAD, i] = Binding.along(track, latest, direction=-1)
            arrays[Kind.STATE_GRAD, i] = Binding.along(track, latest + 1, direction=-1)
        return arrays

    def so_far(self) -> Cotangents:
        """The cotangents after the last run, as they lie: some negated, and some shared."""
        return self._by_leaf(self._values)

    def finish(self) -> Cotangents:
        """Their true values, each in memory of its own."""
        values = self._rotation.unshared(self._values)
        for i, value in zip(self._leaves, values, strict=True):
            if i in self.reverse.negated:
                value.neg_()
        return self._by_leaf(values)

    def _by_leaf(self, values: Leaves) -> Cotangents:
        found = dict(zip(self._leaves, values, strict=True))
        return tuple(map(found.get, range(self._leaf_count)))


def _lineage(leaf: int, passed: Mapping[int, int]) -> _Lineage:
    chain = [leaf]
    while chain[-1] in passed:
        source = passed[chain[-1]]
        if source in chain:
            first = chain.index(source)
            return _Lineage(chain[:first], chain[first:])
        chain.append(source)
    return _Lineage(chain, [])


def _shaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A leaf and its source may differ in their axes of length one."""
    return tensor if tensor.shape == shape else tensor.view(shape)
