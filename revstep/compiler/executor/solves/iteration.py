"""Takes a method's steps until all members of a batch have stopped.

A member that has stopped keeps its x, so steps past the last change nothing. A GPU therefore takes
them in blocks, and the host waits only between two of those.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from revstep.compiler.codegen import c_loops
from revstep.compiler.executor.fallback import forward_kernel
from revstep.compiler.executor.solves import graphs, methods, vectors
from revstep.compiler.executor.solves.embedding import Embedded
from revstep.compiler.executor.solves.maps import Operator
from revstep.compiler.executor.solves.methods import Method, Progress, State
from revstep.compiler.executor.solves.vectors import PerMember, Space, leafwise, spread
from revstep.compiler.executor.workspace import Constants, Workspace
from revstep.compiler.ir.arrays import Kind
from revstep.compiler.pipeline import CompiledStep, Kernel
from revstep.core import cache, devices
from revstep.core.backends import Backend
from revstep.core.specs import Leaves
from revstep.core.tensors import aligned, dense
from revstep.kernels import step_table
from revstep.kernels.step_table import AFTER, BEFORE, FORWARD, TIME, Binding
from revstep.runtime.compile_error import generating_code

# A GPU's blocks grow from the first length to the second. Half a block is wasted on average.
_FIRST_BLOCK = 16
_LONGEST_BLOCK = 64

# A native run on a CPU ends after this many additions or steps, so that Ctrl-C is noticed.
_RUN_WORK = 2**31
_RUN_STEPS = 2**10

# An inner product's barriers also move sums between cores, so a second thread pays this many times
# later than in other steps. At 128², two took half as long again as one.
_SHARING_COST = 3

# Steps are counted in the vectors' dtype, and float32 is exact up to here.
_MOST_STEPS = 2**24


class Equation(NamedTuple):
    """All that a method iterates on but the right-hand side.

    Attributes:
        backend: The one that takes the steps. It is not "auto".
    """

    method: Method
    operator: Operator
    preconditioner: Operator | None
    space: Space
    backend: Backend

    @property
    def operators(self) -> list[Operator]:
        """The operator, and then any preconditioner."""
        return list(filter(None, (self.operator, self.preconditioner)))


class Limits(NamedTuple):
    """When each member is to stop, in the terms of `Progress`."""

    active: PerMember
    steps: PerMember
    goal: PerMember
    growth: float = np.inf
    patience: float = np.inf


class TensorAlgebra:
    """The `Algebra` of plain tensors."""

    def __init__(self, equation: Equation) -> None:
        self.eps = equation.space.eps
        self.has_preconditioner = equation.preconditioner is not None
        self.apply = equation.operator
        self.precondition = equation.preconditioner or (lambda v: v)
        self.dot = equation.space.dot
        self.select = vectors.select
        self.where = torch.where
        self.abs = torch.abs
        self.sqrt = torch.sqrt

    def add(self, u: Leaves, factor: Tensor | float, v: Leaves) -> Leaves:
        """u + factor·v."""
        if isinstance(factor, Tensor):
            return leafwise(lambda a, b: torch.addcmul(a, spread(factor, b), b), u, v)
        return leafwise(lambda a, b: torch.add(a, b, alpha=factor), u, v)

    def scale(self, factor: Tensor, v: Leaves) -> Leaves:
        """factor·v."""
        return tuple(spread(factor, leaf) * leaf for leaf in v)


class _Workspace(Workspace):
    """The workspace of a whole step."""

    def work(self, kernel: Kernel) -> int:
        """Less than it is, since it decides how many threads pay."""
        return super().work(kernel) // _SHARING_COST


def iterate(
    equation: Equation, state: State, given: Leaves, limits: Limits
) -> tuple[Leaves, Progress]:
    """The last x, and each member's progress on the host. No argument is written to."""
    space = equation.space
    first = Progress(
        active=limits.active,
        steps=0,
        limit=np.minimum(limits.steps, _MOST_STEPS),
        measure=1,
        goal=limits.goal,
        best=1,
        best_step=0,
        growth=limits.growth,
        patience=limits.patience,
    )
    table = np.empty((len(first), *space.batch))
    for row, value in enumerate(first):
        table[row] = value
    leaves = (*itertools.chain(*state.vectors), torch.stack(state.scalars), space.scalar(table))

    if equation.backend == "torch":
        leaves = _run_steps(_in_pytorch(equation, given), leaves)
    else:
        signature, params, constants = _joined(equation, state, given)
        if all(embedded.code is not None for embedded in signature.maps):
            with generating_code("generating a solve's iteration"):
                code = graphs.whole_step(signature)
            leaves = _run_natively(_Workspace(code, params, constants, space.device), leaves)
        else:
            step = _in_parts(equation, signature, params, constants)
            leaves = _run_steps(step, _for_kernels(leaves))
    return leaves[: len(space.specs)], Progress(*vectors.on_host(leaves[-1]))


def _joined(
    equation: Equation, state: State, given: Leaves
) -> tuple[graphs.Signature, Leaves, Constants]:
    """A step's signature, and the inputs of its maps in one numbering."""
    params: list[Tensor] = []
    scalars: list[float] = []
    objects: list[object] = []
    maps = []
    for operator in equation.operators:
        code, constants = operator.map.code, operator.map.constants
        maps.append(Embedded(code, len(params), len(scalars), len(objects)))
        if code is not None:
            params += operator.params
            scalars += constants.scalars
            objects += constants.objects
    signature = graphs.Signature(
        method=equation.method,
        maps=tuple(maps),
        first_given=len(params),
        vector_count=len(state.vectors),
        scalar_count=len(state.scalars),
        space=equation.space,
        backend=equation.backend,
    )
    return signature, (*params, *given), Constants(scalars, objects)


def _blocks(device: torch.device) -> Iterator[int]:
    """How many steps to take before each look at whether any member is still active."""
    if not devices.is_asynchronous(device):
        yield from itertools.repeat(1)
    length = _FIRST_BLOCK
    yield length
    while True:
        yield length
        length = min(2 * length, _LONGEST_BLOCK)


def _run_natively(workspace: Workspace, state: Leaves) -> Leaves:
    """Run tables of a whole step, whose states take turns in pairs of buffers."""
    kernel = forward_kernel(workspace.code, with_y=True)
    device, batch = state[0].device, state[-1].shape[1:]
    stops_itself = workspace.code.backend == "c"
    in_place = _updated_in_place(kernel) if stops_itself else frozenset()
    pairs = []
    for i, first in enumerate(map(workspace.copy, state)):
        pairs.append((first, first if i in in_place else workspace.empty(first.shape, first.dtype)))
    arrays = {(Kind.STATE, i): Binding(None, BEFORE, pair) for i, pair in enumerate(pairs)}
    arrays |= {(Kind.NEXT, i): Binding(None, AFTER, pair) for i, pair in enumerate(pairs)}
    lengths = _blocks(device)
    if stops_itself:
        lengths = itertools.repeat(min(_RUN_STEPS, 1 + _RUN_WORK // workspace.work(kernel)))

    start = 0
    while True:
        length = next(lengths)
        flags = torch.empty((length, *batch), dtype=torch.bool, device=device)
        condition = arrays[Kind.Y, 0] = Binding(flags, TIME, first=start)
        rows = step_table.forward(start, length, recorded=False)
        workspace.execute({FORWARD: kernel}, arrays, rows, np.zeros(length, bool), {}, condition)
        goes_on = flags.cpu().numpy().view(np.uint8).reshape(length, -1).any(1)
        if not goes_on.all():
            workspace.check_indices()
            end = start + (int(goes_on.argmin()) + 1 if stops_itself else length)
            return tuple(pair[end % 2] for pair in pairs)
        start += length


@cache.memoized(64)
def _updated_in_place(kernel: Kernel) -> frozenset[int]:
    """The leaves of a C step's state that need only one buffer, which keeps more in the cache.

    One stage must write all of such a leaf. It may read the old value at its own cell, before it
    stores the new one, and any other stage only before a barrier that no sweep can take away.
    """
    schedule = kernel.schedule
    firsts = {phase: sweep.phases.start for sweep in schedule.sweeps for phase in sweep.phases}
    stages = [(firsts.get(n, n), body) for n, phase in enumerate(schedule.phases) for body in phase]
    found = set()
    for start, writer in stages:
        for array, written in writer.writes():
            if array.kind is not Kind.NEXT or written is None or not written.is_identity():
                continue
            old = (Kind.STATE, array.number)
            if c_loops.may_load_after_storing(writer, schedule.dtype, old, array.name):
                continue
            reads = ((n, b, m) for n, b in stages for a, m in b.reads() if a.name == old)
            if all(n < start or (body is writer and read == written) for n, body, read in reads):
                found.add(array.number)
    return frozenset(found)


def _run_steps(step: Callable[[Leaves], Leaves], state: Leaves) -> Leaves:
    """Call a step from Python."""
    for length in _blocks(state[0].device):
        for _ in range(length):
            state = step(state)
        if not Progress(*state[-1]).active.any():
            break
    return state


def _in_pytorch(equation: Equation, given: Leaves) -> Callable[[Leaves], Leaves]:
    """A step with no kernels."""
    algebra, count = TensorAlgebra(equation), len(equation.space.specs)

    def step(leaves: Leaves) -> Leaves:
        firsts = range(0, len(leaves) - 2, count)
        state = State(tuple(leaves[i : i + count] for i in firsts), leaves[-2].unbind())
        progress = Progress(*leaves[-1].unbind())
        state, progress = methods.advance(equation.method, algebra, state, given, progress)
        return (*itertools.chain(*state.vectors), torch.stack(state.scalars), torch.stack(progress))

    return step


def _in_parts(
    equation: Equation, signature: graphs.Signature, params: Leaves, constants: Constants
) -> Callable[[Leaves], Leaves]:
    """A step in which kernels and PyTorch take turns."""
    with generating_code("generating a solve's iteration"):
        parts, results = graphs.step_in_parts(signature)
    space, operators = equation.space, equation.operators
    shapes = [space.batch + tuple(spec.shape) for spec in space.specs]
    launchers = [_Launcher(code, params, constants, space) if code else None for code, _ in parts]

    def step(leaves: Leaves) -> Leaves:
        values = dict(enumerate(leaves))
        for launcher, (_, call) in zip(launchers, parts, strict=True):
            if launcher is not None:
                launcher.run(values)
            if call is not None:
                v = tuple(values[n].view(s) for n, s in zip(call.operands, shapes, strict=True))
                values.update(zip(call.results, _for_kernels(operators[call.map](v)), strict=True))
        return tuple(values[n].view(leaf.shape) for n, leaf in zip(results, leaves, strict=True))

    return step


def _for_kernels(leaves: Leaves) -> Leaves:
    """A launcher takes only the address of each tensor."""
    return tuple(aligned(dense(leaf)) for leaf in leaves)


class _Launcher:
    """Runs the kernels of one part of a step."""

    def __init__(
        self, code: CompiledStep, params: Leaves, constants: Constants, space: Space
    ) -> None:
        kernel = forward_kernel(code, with_y=True)
        self._workspace = Workspace(code, params, constants, space.device)
        self._reads = [array for array in kernel.arguments if array.kind is Kind.X]
        self._writes = [array for array in kernel.arguments if array.kind is Kind.Y]
        names = [array.name for array in self._reads + self._writes]
        self._launch = self._workspace.launcher(kernel, names)

    def run(self, values: dict[int, Tensor]) -> None:
        results = {a.number: self._workspace.empty(a.shape, a.dtype) for a in self._writes}
        self._launch([*(values[array.number] for array in self._reads), *results.values()])
        values |= results
