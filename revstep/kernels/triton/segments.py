"""Sums over segments of a table, such as the rows of a CSR pattern, in generated Triton.

Each lane of a tile has one segment. A program loops until its last lane is done, so long segments
are shared out. How a segment is summed depends on its length alone:

    up to 32 entries    by its own lane                                   1 entry a trip
    up to 1,024         by a team of 32 workers, beside 7 other teams     32 entries a trip
    more                by all 256 workers                                256 entries a trip

Teams are for tiles whose segments are all somewhat long. Taken one at a time, those would cost a
round for each lane.

Worker k of W adds entries k, k + W, ... in order, and the W sums are then added in fixed pairs. So
a sum's bits depend neither on the tile nor on Triton's layouts, and recomputation repeats them.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from revstep.kernels.triton.reductions import sum_groups
from revstep.kernels.triton.tiles import get

# The longest segments of the first two kinds. Each takes 32 trips.
_SHORT = tl.constexpr(32)
_MEDIUM = tl.constexpr(1024)

# Workers cost registers even where no segment is long. On sm_90 a mesh's kernel takes about 48
# with these 256, and 64 to 80 with twice as many.
MEMBERS = tl.constexpr(32)
TEAMS = tl.constexpr(8)


@triton.jit
def segment_sum(
    x: tensor, entry: tensor, end: tensor, indices: tensor, weights: tensor, order: tensor
) -> tensor:
    """For each lane, the sum of x[indices[j]]·weights[order[j]] for j from `entry` to `end`.

    `x` and `weights` are a pointer for each lane. `weights` and `order` may be None.
    """
    length = end - entry
    longest = tl.max(length)
    short = tl.where(length <= _SHORT, length, 0)
    trips = longest
    if longest > _SHORT:
        trips = tl.max(short)
    total = _strided_sum(x, entry, short, trips, 1, indices, weights, order)
    if longest > _SHORT:
        total = _shared_sums(total, x, entry, length - short, indices, weights, order)
    return total


@triton.jit
def _strided_sum(
    x: tensor,
    entry: tensor,
    length: tensor,
    longest: tensor,
    stride: tensor,
    indices: tensor,
    weights: tensor,
    order: tensor,
) -> tensor:
    """For each lane, the sum of every `stride`-th of `length` terms, which is at most `longest`."""
    total = tl.zeros(entry.shape, x.dtype.element_ty)
    done = tl.zeros_like(longest)
    while done < longest:
        live = done < length
        at = entry + done
        term = get(x, get(indices, at, live), live)
        if weights is not None:
            term *= get(weights, at if order is None else get(order, at, live), live)
        total += term
        done += stride
    return total


@triton.jit
def _shared_sums(
    total: tensor,
    x: tensor,
    entry: tensor,
    length: tensor,
    indices: tensor,
    weights: tensor,
    order: tensor,
) -> tensor:
    """`total`, with the sum of its segment in each lane whose `length` is not zero.

    Values pass between lanes and workers only by `tl.gather`. Through a broadcast, the layout of a
    reduction's result would spread to the whole kernel, and put the tile in every thread.
    """
    LANES: constexpr = entry.numel
    tl.static_assert(LANES >= TEAMS, "a tile needs a lane for each team")
    lane = tl.arange(0, LANES)
    worker = tl.arange(0, TEAMS * MEMBERS)
    sums = tl.reshape(total, lane.shape)
    pending = tl.reshape(length, lane.shape)
    longest = tl.max(pending)
    while longest > 0:
        # The lane that each team serves in this round, or −1. All serve the longest segment if it
        # is long. Otherwise team t takes the last that is left among lanes t, t + TEAMS, ...
        is_long = longest > _MEDIUM
        longest_lane = tl.max(tl.where(pending == longest, lane, -1))
        candidates = tl.reshape(tl.where(pending > 0, lane, -1), (LANES // TEAMS, TEAMS))
        served = tl.where(is_long, longest_lane, tl.max(candidates, 0))

        source = tl.gather(served, worker // MEMBERS, 0)
        width = tl.where(is_long, TEAMS * MEMBERS, MEMBERS)
        rank = worker & (width - 1)
        first = _from_lanes(entry, source) + rank
        count = tl.where(source >= 0, _from_lanes(pending, source), 0) - rank
        its_x = _from_lanes(x.to(tl.int64), source).to(x.dtype)
        its_weights = None
        if weights is not None:
            its_weights = _from_lanes(weights.to(tl.int64), source).to(weights.dtype)
        terms = _strided_sum(its_x, first, count, tl.max(count), width, indices, its_weights, order)

        by_team = sum_groups(terms, MEMBERS)
        whole = tl.sum(sum_groups(by_team, TEAMS // 2))  # of the last pair
        by_team = tl.where(is_long, whole, by_team)
        is_done = tl.gather(served, lane % TEAMS, 0) == lane
        sums = tl.where(is_done, tl.gather(by_team, lane % TEAMS, 0), sums)
        pending = tl.where(is_done, 0, pending)
        longest = tl.max(pending)
    return tl.reshape(sums, total.shape)


@triton.jit
def _from_lanes(values: tensor, lanes: tensor) -> tensor:
    """A tile's values at the numbered lanes. Lane −1 gives that of lane 0."""
    return tl.gather(tl.reshape(values, (values.numel,)), tl.maximum(lanes, 0), 0)
