"""A solve over sharded vectors.

The usual solver runs on the rank's shards, in PyTorch. Its inner products are summed over the mesh,
so all ranks take the same decisions. Its operator and preconditioner are sharded graphs.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from revstep.compiler.executor.solves import function
from revstep.compiler.executor.solves.failures import ConvergenceError
from revstep.compiler.executor.solves.maps import Map
from revstep.compiler.executor.solves.methods import FIXED_POINT
from revstep.compiler.executor.solves.solver import Options, System
from revstep.compiler.executor.solves.vectors import Space
from revstep.compiler.executor.workspace import Constants
from revstep.compiler.ir.arrays import Name
from revstep.core.specs import Leaves, Spec
from revstep.distributed.boundary import Layout
from revstep.distributed.graphs import ShardedGraph
from revstep.distributed.mesh import Communicator


@dataclass(frozen=True)
class Body:
    """An operator or a preconditioner.

    Attributes:
        graph: Its ys are the leaves of its result.
        vector: The names under which it reads those of x.
        captured: For each of its other inputs, the name of that value in the step.
    """

    graph: ShardedGraph
    vector: Sequence[Name]
    captured: Mapping[Name, Name]

    def as_map(self) -> Map:
        """Its parameters are the `captured` values."""
        names = [*self.vector, *self.captured]

        def apply(x: Leaves, params: Leaves) -> Leaves:
            return self.graph(dict(zip(names, (*x, *params), strict=True)))

        return Map(apply, None, Constants((), ()), len(self.vector), len(self.captured), "torch")


@dataclass(frozen=True)
class _MeshSharding:
    """The `Sharding` of vectors whose leaves have these layouts."""

    communicator: Communicator
    layouts: tuple[Layout, ...]

    @property
    def size(self) -> int:
        return sum(math.prod(layout.shape) for layout in self.layouts)

    @property
    def parts(self) -> tuple[int, ...]:
        """The place of the rank in the mesh, along the dimensions that split each leaf."""
        sizes, coordinate = self.communicator.rank
        terms = [position * math.prod(sizes[:d]) for d, position in enumerate(coordinate)]
        return tuple(sum(terms[d] for d in own.split if d is not None) for own in self.layouts)

    def sum(self, terms: Sequence[Tensor]) -> Tensor:
        own, total = self.communicator.rank.uncut(), torch.zeros_like(terms[0])
        for layout, term in zip(self.layouts, terms, strict=True):
            if own.is_first_replica(layout.split):
                total += term
        self.communicator.sum([total])
        return total


def solve(
    communicator: Communicator,
    options: Options,
    bodies: Sequence[Body],
    operands: Leaves,
    values: Mapping[Name, Tensor],
) -> Leaves:
    """The shards of the solution. `operands` are those of b and any x0, or a fixed point's x0."""
    layouts = tuple(bodies[0].graph.ys)
    b, x0 = operands[: len(layouts)], operands[len(layouts) :]
    if options.method is FIXED_POINT:
        b, x0 = tuple(map(torch.zeros_like, b)), b
    space = Space(tuple(map(Spec.of, b)), sharding=_MeshSharding(communicator, layouts))
    operator, *others = (body.as_map() for body in bodies)
    preconditioner = others[0] if others else None
    system = System(operator, preconditioner, space, options._replace(backend="torch"))
    params = tuple(values[name] for body in bodies for name in body.captured.values())
    try:
        return function.solve(system, b, x0, params)
    except ConvergenceError as error:
        error.solution = None
        raise
