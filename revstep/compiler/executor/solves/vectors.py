"""The arithmetic of vectors in PyTorch.

A vector is a tuple of tensors. Their first axes may be a batch, each member of which is a system of
its own. A scalar has one number for each member: in a tensor, or on the host in an array.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from revstep.core import cache, functorch
from revstep.core.specs import Leaves, Spec, Specs
from revstep.kernels.transfer import upload

# A number or a flag for each member of a batch, on the host.
PerMember: TypeAlias = NDArray[Any]

# No user is likely to draw b with it, which would make b and the probe parallel.
_SEED = 0x5EED_CAFE


class Sharding(Protocol):
    """How vectors are spread over processes, each of which has its own part of every leaf."""

    @property
    def size(self) -> int:
        """How many unknowns they have in all."""

    @property
    def parts(self) -> tuple[int, ...]:
        """For each leaf, a number for this process's part. Those with the same part share it."""

    def sum(self, terms: Sequence[Tensor]) -> Tensor:
        """The total, given this process's term for each leaf. All of them get the same."""


class Space(NamedTuple):
    """The form of a system's vectors.

    Attributes:
        specs: Of one member's leaves, which share a real dtype and a device.
        batch: The lengths of the axes that come before those.
        sharding: If the leaves are only this process's parts.
    """

    specs: Specs
    batch: tuple[int, ...] = ()
    sharding: Sharding | None = None

    @property
    def dtype(self) -> torch.dtype:
        """That of every leaf."""
        return self.specs[0].dtype

    @property
    def device(self) -> torch.device:
        """That of every leaf."""
        return self.specs[0].device

    @property
    def size(self) -> int:
        """How many unknowns one member has."""
        if self.sharding is not None:
            return self.sharding.size
        return sum(math.prod(spec.shape) for spec in self.specs)

    @property
    def eps(self) -> float:
        """The relative spacing of its numbers."""
        return torch.finfo(self.dtype).eps

    def scalar(self, values: PerMember) -> Tensor:
        """Numbers from the host, as a tensor beside the vectors."""
        return upload(torch.tensor(values, dtype=self.dtype, device="cpu"), self.device)

    def dot(self, u: Leaves, v: Leaves) -> Tensor:
        """Each member's inner product."""
        product = torch.linalg.vecdot if self.batch else torch.dot
        return self._sum(list(map(product, self._rows(u), self._rows(v))))

    def norm(self, v: Leaves) -> PerMember:
        """Each member's 2-norm, even where the squares would overflow or underflow."""
        norms = self._unscaled_norm(v)
        if self.is_moderate(norms):
            return norms
        largest = [F.pad(row.abs(), (0, 1)).amax(-1) for row in self._rows(v)]  # rows may be empty
        scale = power_of_two(on_host(self._sum(largest)), self.dtype)
        return scale * self._unscaled_norm(self.scaled(v, 1 / scale))

    def is_moderate(self, norms: PerMember) -> bool:
        """Whether vectors of these norms are far from overflowing and from underflowing."""
        least = torch.finfo(self.dtype).tiny ** (1 / 6)
        return all(least < norm < 1 / least for norm in norms.flat)

    def scaled(self, v: Leaves, factor: PerMember) -> Leaves:
        """Each member times its factor."""
        if not self.batch:
            return tuple(leaf * float(factor) for leaf in v)
        scalar = self.scalar(factor)
        return tuple(leaf * spread(scalar, leaf) for leaf in v)

    def chosen(self, flags: PerMember, u: Leaves, v: Leaves) -> Leaves:
        """The members of `u` where `flags` is true, and elsewhere those of `v`."""
        if flags.all():
            return u
        return select(self.scalar(flags) > 0, u, v) if flags.any() else v

    def probe(self) -> Leaves:
        """A fixed vector of normal random numbers, which is the same for every member."""
        leaves = random_vector(self.specs, self.sharding.parts if self.sharding else ())
        return tuple(leaf.expand(self.batch + leaf.shape) for leaf in leaves)

    def _sum(self, terms: Sequence[Tensor]) -> Tensor:
        if self.sharding is not None:
            return self.sharding.sum(terms)
        return functools.reduce(torch.add, terms)

    def _unscaled_norm(self, v: Leaves) -> PerMember:
        return np.asarray(np.sqrt(on_host(self.dot(v, v))))

    def _rows(self, v: Leaves) -> list[Tensor]:
        return [leaf.reshape(*self.batch, -1) for leaf in v]


@cache.memoized(8)
def random_vector(specs: Specs, parts: tuple[int, ...] = ()) -> Leaves:
    """Normal random numbers that are the same at every call. They disturb no user's generator.

    With the `parts` of a `Sharding`, a leaf's numbers depend on its own part, and on no other.
    """
    generator = torch.Generator("cpu").manual_seed(_SEED)

    def draw(number: int, spec: Spec) -> Tensor:
        if parts:
            generator.manual_seed(_SEED + parts[number] * len(specs) + number)
        values = torch.randn(spec.shape, generator=generator, dtype=spec.dtype, device="cpu")
        return upload(values, spec.device)

    with functorch.isolated(), torch.inference_mode(False):
        return tuple(draw(number, spec) for number, spec in enumerate(specs))


def leafwise(function: Callable[..., Tensor], *vectors: Leaves) -> Leaves:
    """A function of one leaf of each vector, applied to all their leaves."""
    return tuple(function(*leaves) for leaves in zip(*vectors, strict=True))


def select(condition: Tensor, u: Leaves, v: Leaves) -> Leaves:
    """The members of `u` where a scalar is true, and elsewhere those of `v`."""
    return leafwise(lambda a, b: torch.where(spread(condition, a), a, b), u, v)


def spread(scalar: Tensor, leaf: Tensor) -> Tensor:
    """A scalar, with the axes that broadcast it over a leaf."""
    return scalar.view(scalar.shape + (1,) * (leaf.ndim - scalar.ndim)) if scalar.ndim else scalar


def on_host(scalar: Tensor) -> PerMember:
    """A tensor's numbers, in float64. On a GPU this waits."""
    return np.array(scalar.tolist(), np.float64)


def power_of_two(sizes: PerMember, dtype: torch.dtype) -> PerMember:
    """Factors near `sizes`, by which a dtype's numbers can be multiplied and divided exactly."""
    _, lowest = math.frexp(torch.finfo(dtype).tiny)
    factors: PerMember = np.ldexp(1.0, np.clip(np.frexp(sizes)[1], lowest, -lowest))
    return factors
