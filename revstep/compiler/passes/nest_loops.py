"""Bounds the memory of a long inner loop's adjoint, by making it a loop of shorter loops.

The adjoint of a loop of n steps reads the history of its state, which takes n slots. That of a loop
of √n loops of √n steps takes 2√n, and one more forward pass. With d levels it is d·n^(1/d) slots
(Griewank's multilevel checkpointing). The states are the same, bit for bit.
"""

import math

from revstep.compiler.ir import index_map, leaves
from revstep.compiler.ir.arrays import Array, Kind
from revstep.compiler.ir.inner_loops import Carried, Collected, LoopParts, inner_loop
from revstep.compiler.ir.movement import disjoint_sum_of, reindex, reshape
from revstep.compiler.ir.node import Node

# Unless the user has set a limit, a history may take this many bytes.
_MOST_BYTES = 64 * 2**20

# Each level adds a forward pass, and may double the code.
_MOST_LEVELS = 3

# No shorter loop would save a slot by being nested.
_FEWEST_STEPS = 8


def checkpointed_loop(parts: LoopParts, steps: int, memory: int | None) -> list[Node]:
    """`inner_loop`, in the fewest levels whose histories fit in `memory`, or else in the most."""
    state_bytes = sum(leaf.array.nbytes for leaf in parts.state)
    slots = (_MOST_BYTES if memory is None else memory) // max(1, state_bytes)
    fitting = (d for d in range(1, _MOST_LEVELS) if d * math.ceil(steps ** (1 / d)) <= slots)
    return _nested(parts, steps, next(fitting, _MOST_LEVELS))


def _nested(parts: LoopParts, steps: int, levels: int) -> list[Node]:
    if levels == 1 or steps < _FEWEST_STEPS:
        return inner_loop(parts, steps)
    blocks, length = _division(steps, max(2, round(steps ** (1 / levels))))
    head = _in_blocks(_stretch(parts, steps, 0, blocks * length), blocks, length, levels - 1)
    rest = steps - blocks * length
    if not rest:
        return head
    count = len(parts.state)
    state = [leaf._replace(first=last) for leaf, last in zip(parts.state, head, strict=False)]
    tail = inner_loop(_stretch(parts._replace(state=state), steps, steps - rest, rest), rest)
    stacks = zip(head[count:], tail[count:], strict=True)
    return tail[:count] + [_joined(first, second) for first, second in stacks]


def _division(steps: int, blocks: int) -> tuple[int, int]:
    """About so many blocks, and their length. They leave no steps over, or two or more."""
    near = sorted(range(max(2, blocks // 2), 2 * blocks + 1), key=lambda n: abs(n - blocks))
    usable = [n for n in near if steps // n > 1 and steps % n != 1]
    chosen = min(usable, key=lambda n: steps % n != 0)
    return chosen, steps // chosen


def _stretch(parts: LoopParts, steps: int, first: int, count: int) -> LoopParts:
    """The same loop over some of its steps."""
    xs = {
        array: reindex(stack, index_map.window((steps, *array.shape), {0: (first, count)}))
        for array, stack in parts.xs.items()
    }
    return parts._replace(xs=xs)


def _in_blocks(parts: LoopParts, blocks: int, length: int, levels: int) -> list[Node]:
    """A loop of `blocks` loops. The outer body reads the inner one's arrays, but for those of x."""
    taken = [*(leaf.array for leaf in parts.state), *parts.xs, *parts.params]
    first = 1 + max((array.number for array in taken), default=0)
    of_block = {
        array: Array(Kind.X, first + i, (length, *array.shape), array.dtype)
        for i, array in enumerate(parts.xs)
    }
    block = LoopParts(
        state=[leaf._replace(first=leaves.array(leaf.array)) for leaf in parts.state],
        xs={array: leaves.array(stack) for array, stack in of_block.items()},
        params={array: leaves.array(array) for array in parts.params},
        ys=parts.ys,
        stops=parts.stops,
    )
    results = _nested(block, length, levels)
    count = len(parts.state)
    whole = LoopParts(
        state=[Carried(*leaf[:2], last) for leaf, last in zip(parts.state, results, strict=False)],
        xs={a: reshape(parts.xs[array], (blocks, *a.shape)) for array, a in of_block.items()},
        params=parts.params,
        ys=[Collected(stack, stack.field_shape) for stack in results[count:]],
        stops=parts.stops,
    )
    found = inner_loop(whole, blocks)
    stacks = zip(found[count:], parts.ys, strict=True)
    return found[:count] + [reshape(stack, (blocks * length, *y.shape)) for stack, y in stacks]


def _joined(first: Node, second: Node) -> Node:
    """One stack after another."""
    before = first.field_shape[0]
    steps = before + second.field_shape[0]

    def placed(stack: Node, start: int) -> Node:
        return reindex(stack, index_map.window(stack.field_shape, {0: (-start, steps)}))

    return disjoint_sum_of([placed(first, 0), placed(second, before)])
