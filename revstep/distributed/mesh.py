"""The ranks of a device mesh, which cells each one owns, and the collectives among them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh

from revstep.compiler.ir.index_map import Shape

_T = TypeVar("_T")

# For each axis of a field, the dimension of the mesh that splits it, or None.
Split: TypeAlias = tuple[int | None, ...]

_MIDDLE = 1


class Rank(NamedTuple):
    """One place in a mesh, whose dimensions have these `sizes`."""

    sizes: tuple[int, ...]
    coordinate: tuple[int, ...]

    def peers(self) -> list["Rank"]:
        """Every rank of the mesh, this one too, in row-major order."""
        return [Rank(self.sizes, at) for at in itertools.product(*map(range, self.sizes))]

    def owned(self, shape: Shape, split: Split) -> tuple[range, ...]:
        """Its shard of a field. As in `torch.chunk`, the last shards may be short or empty."""
        ranges = []
        for length, dimension in zip(shape, split, strict=True):
            if dimension is None:
                ranges.append(range(length))
                continue
            size = math.ceil(length / self.sizes[dimension])
            start = self.coordinate[dimension] * size
            ranges.append(range(length)[start : start + size])
        return tuple(ranges)

    def replicating(self, split: Split) -> list[int]:
        """The dimensions of the mesh along which a field is repeated."""
        return [d for d, size in enumerate(self.sizes) if size > 1 and d not in split]

    def blocks(self, rims: tuple[int, ...]) -> list["Block"]:
        """Its shard, cut along each dimension of the mesh whose rim has a width."""
        places = (range(3) if width else [_MIDDLE] for width in rims)
        return [Block(self, rims, place) for place in itertools.product(*places)]

    def uncut(self) -> "Block":
        """Its shard as one block."""
        return self.blocks((0,) * len(self.sizes))[0]


class Block(NamedTuple):
    """A box of a rank's shard, which has arrays and kernels of its own.

    A shard is cut so that its middle can be computed while its rims wait for their ghost cells.

    Attributes:
        rank: Whose it is.
        rims: For each dimension of the mesh, the width of the rims. With 0 there are none.
        place: For each, 0 for the first rim, 1 for the middle, or 2 for the last rim.
    """

    rank: Rank
    rims: tuple[int, ...]
    place: tuple[int, ...]

    def owned(self, shape: Shape, split: Split) -> tuple[range, ...]:
        """Its cells of a field. It may have none."""
        ranges = []
        for run, dimension in zip(self.rank.owned(shape, split), split, strict=True):
            if dimension is not None:
                width, place = self.rims[dimension], self.place[dimension]
                cuts = (0, width, max(width, len(run) - width), len(run))
                run = run[cuts[place] : cuts[place + 1]]
            ranges.append(run)
        return tuple(ranges)

    def is_first_in_rank(self, split: Split) -> bool:
        """Whether it stands for those of its rank's blocks that have the same cells of a field."""
        return all(place == _MIDDLE or d in split for d, place in enumerate(self.place))

    def is_first_replica(self, split: Split) -> bool:
        """Whether it stands for all the blocks of the mesh that do."""
        rank = self.rank
        is_first_rank = not any(rank.coordinate[d] for d in rank.replicating(split))
        return is_first_rank and self.is_first_in_rank(split)

    def serves(self, other: "Block", split: Split) -> bool:
        """Whether it is the replica from which `other` takes its cells of a field."""
        for d, width in enumerate(self.rims):
            is_level = self.rank.coordinate[d] == other.rank.coordinate[d]
            if d not in split and not (is_level and (not width or self.place[d] == other.place[d])):
                return False
        return True


class Communicator:
    """The collectives of one process in a mesh. Each is bounded by its process group's timeout.

    Attributes:
        mesh: As the caller made it.
        rank: This process's place in it.
    """

    def __init__(self, mesh: DeviceMesh) -> None:
        coordinate = mesh.get_coordinate()
        if coordinate is None:
            raise ValueError(
                f"rank {distributed.get_rank()} is not in the state's mesh; call the loop only on "
                "the ranks that are"
            )
        self.mesh = mesh
        self.rank = Rank(tuple(mesh.shape), tuple(coordinate))
        self._processes: list[int] = mesh.mesh.flatten().tolist()
        self._groups = [mesh.get_group(dimension) for dimension in range(mesh.ndim)]

    def process(self, rank: Rank) -> int:
        """A rank's number in the default process group."""
        number = 0
        for size, position in zip(*rank, strict=True):
            number = number * size + position
        return self._processes[number]

    def gather(self, value: _T) -> dict[Rank, _T]:
        """Each rank's `value`, which is pickled."""
        values = {self.rank: value}
        for group, size in zip(self._groups, self.rank.sizes, strict=True):
            parts: list[Any] = [None] * size
            distributed.all_gather_object(parts, values, group)
            values = {rank: item for part in parts for rank, item in part.items()}
        return dict(sorted(values.items()))

    def sum(self, tensors: Sequence[Tensor], dimensions: Iterable[int] | None = None) -> None:
        """Sum contiguous tensors in place, along some dimensions of the mesh, or along all."""
        chosen = range(len(self._groups)) if dimensions is None else dimensions
        groups = [self._groups[d] for d in chosen if self.rank.sizes[d] > 1]
        if not groups:
            return
        by_dtype = defaultdict(list)
        for tensor in tensors:
            by_dtype[tensor.dtype].append(tensor)
        for dtype, members in by_dtype.items():
            # One message for each dtype, on the device that the groups serve.
            summed = torch.int32 if dtype == torch.bool else dtype
            flat = torch.cat([t.flatten().to(self.mesh.device_type, summed) for t in members])
            for group in groups:
                distributed.all_reduce(flat, group=group)
            for tensor, part in zip(members, flat.split([t.numel() for t in members]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    def start_swap(
        self, sends: dict[Rank, Tensor], receives: dict[Rank, Tensor]
    ) -> Callable[[], None]:
        """Start to send some messages and to fill others. The result waits for them all."""
        operations = [
            distributed.P2POp(operation, message, self.process(rank))
            for operation, messages in ((distributed.irecv, receives), (distributed.isend, sends))
            for rank, message in messages.items()
        ]
        requests = distributed.batch_isend_irecv(operations) if operations else []

        def wait() -> None:
            for request in requests:
                request.wait()
            operations.clear()  # which has kept the messages alive

        return wait
