"""The listed points of a gather or a scatter that fall within one rank's cells."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from revstep.compiler.ir.index_map import Shape
from revstep.compiler.ir.tables import Points
from revstep.distributed import indices
from revstep.distributed.indices import Extent, Region


class Located(NamedTuple):
    """Some of a list's points: their numbers in it, and their indices along each axis."""

    numbers: NDArray[np.intp]
    coordinates: tuple[NDArray[np.intp], ...]

    @classmethod
    def within(cls, points: Points, shape: Shape, extent: Extent) -> "Located":
        """The points that lie in `extent` of a field of this shape."""
        coordinates = np.unravel_index(points.index.flatten().cpu().numpy(), shape)
        places = _places(coordinates, shape, extent)
        numbers = np.flatnonzero(np.all(np.stack(places) >= 0, axis=0))
        return cls(numbers, tuple(along[numbers] for along in coordinates))

    def region(self) -> Region:
        """The smallest that holds them."""
        return tuple(sum(1 << i for i in np.unique(along).tolist()) for along in self.coordinates)

    def cells(self, shape: Shape, extent: Extent, device: torch.device) -> Points:
        """The same points, in the array of a rank that holds `extent` of the field."""
        local = indices.shape_of(extent)
        cells = np.ravel_multi_index(_places(self.coordinates, shape, extent), local)
        return Points(torch.from_numpy(cells).to(device), local)

    def entries(self, shape: Shape, device: torch.device) -> Points:
        """Their places among the values of the whole list, which have this shape."""
        return Points(torch.from_numpy(self.numbers).to(device), shape)


def _places(
    coordinates: tuple[NDArray[np.intp], ...], shape: Shape, extent: Extent
) -> tuple[NDArray[np.intp], ...]:
    """Along each axis, where the points lie in a rank's array, or −1."""
    found = []
    for along, length, runs in zip(coordinates, shape, extent, strict=True):
        held = np.array([index for run in runs for index in run], np.intp)
        place = np.full(length, -1, np.intp)
        place[held] = np.arange(len(held))
        found.append(place[along])
    return tuple(found)
