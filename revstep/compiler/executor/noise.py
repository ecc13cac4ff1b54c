"""The random numbers of a step that fuses whole, which PyTorch draws ahead in blocks of steps.

The generators' states are kept for the start of each block, so any block can be drawn again.
That does not hold in a caller's CUDA graph, where a state counts from the start of each replay, and
the reverse pass may be in another graph.
"""

import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Generator, Tensor

from revstep.compiler.executor.workspace import Constants
from revstep.compiler.frontend import primitives
from revstep.compiler.frontend.instructions import Instruction, Trace
from revstep.compiler.frontend.noise import Split
from revstep.core import devices, functorch
from revstep.core.specs import Leaves, total_bytes
from revstep.eager.loop import RngReplay
from revstep.kernels.step_table import TIME, Rows
from revstep.runtime import rng
from revstep.tape.options import Tape

# A block is this large, unless that is more than so many steps or less than one.
_BLOCK_BYTES = 2**21
_MOST_BLOCK_STEPS = 1024

# The default tape has this much of the latest noise kept for the reverse pass.
_MOST_KEPT_BYTES = 128 * 2**20

# Recomputation moves back and forth, so even a tape with a budget has this many blocks kept.
_FEWEST_KEPT_BLOCKS = 2


class Noise:
    """The noise of one call of a loop. All its passes, and its derived loops, share it.

    Attributes:
        kept_bytes: How much of it the tape has kept for a reverse pass, past the fewest blocks.
    """

    def __init__(
        self,
        trace: Trace,
        split: Split,
        constants: Constants,
        first_states: Mapping[Generator, Tensor],
        *,
        steps: int,
        tape: Tape,
    ) -> None:
        self._draws = [_maker(trace, trace.instructions[n], constants) for n in split.draws]
        inputs = (i for i in split.rest.instructions if i.input and i.input.kind == "noise")
        self._specs = [instruction.spec for instruction in inputs if instruction.spec]
        self._generators = list(first_states)
        self._starts = [list(first_states.values())]  # by block, as far as they are known
        self._steps = steps
        step_bytes = max(1, total_bytes(self._specs))
        self._block_steps = max(1, min(_MOST_BLOCK_STEPS, _BLOCK_BYTES // step_bytes))
        self._most_kept = 0
        if tape == Tape():
            self._most_kept = _MOST_KEPT_BYTES // (self._block_steps * step_bytes)
        self.kept_bytes = min(steps, self._most_kept * self._block_steps) * step_bytes
        self._blocks: OrderedDict[int, Leaves] = OrderedDict()
        self._lock = threading.Lock()
        self._device = trace.device
        self._was_captured = devices.is_capturing(trace.device)

    def stretches(self, rows: Rows, *, keep: bool) -> Iterator[tuple[slice, int, Leaves]]:
        """Cut a step table where it changes block. With `keep`, a reverse pass is to come.

        Yields each stretch of rows, its block's first step, and a stack for each draw.
        """
        blocks = rows[:, TIME] // self._block_steps
        cuts = [0, *(np.flatnonzero(np.diff(blocks)) + 1).tolist(), len(rows)]
        for start, stop in itertools.pairwise(cuts):
            number = int(blocks[start])
            yield slice(start, stop), number * self._block_steps, self._block(number, keep=keep)

    def advance_generators(self, steps: int) -> None:
        """Leave the generators as the plain loop does after so many steps.

        An open loop may have taken fewer than its last block was drawn for.
        """
        number, rest = divmod(steps, self._block_steps)
        if rest and steps == self._steps:
            number, rest = number + 1, 0
        if len(self._starts) <= number:
            self._block(number - 1, keep=False)
        with functorch.isolated(), torch.no_grad():
            self._set_states(self._starts[number])
            for _ in range(rest):
                for draw in self._draws:
                    draw()

    def release(self) -> None:
        """Free the blocks that are kept."""
        with self._lock:
            self._blocks.clear()

    def replay(self, device: torch.device) -> RngReplay:
        """For a loop in PyTorch that is to draw the same numbers."""
        generators = rng.Generators([device])
        generators.adopt(dict(zip(self._generators, self._starts[0], strict=True)), ())
        with generators.preserved(), functorch.outside_transforms():
            self._set_states(self._starts[0])
            return RngReplay(generators, generators.get_states())

    def _block(self, number: int, *, keep: bool) -> Leaves:
        with self._lock:
            if number in self._blocks:
                self._blocks.move_to_end(number)
                return self._blocks[number]
            while len(self._blocks) >= max(_FEWEST_KEPT_BLOCKS, self._most_kept if keep else 0):
                self._blocks.popitem(last=False)
            with functorch.isolated(), torch.no_grad():
                while len(self._starts) <= number:
                    self._draw(len(self._starts) - 1)
                self._blocks[number] = self._draw(number)
            return self._blocks[number]

    def _draw(self, number: int) -> Leaves:
        """Draw a block whose start is known, and leave the generators as they were."""
        is_repeat = number + 1 < len(self._starts)
        if is_repeat and (self._was_captured or devices.is_capturing(self._device)):
            refuse_to_draw_again()
        steps = min(self._block_steps, self._steps - number * self._block_steps)
        own = [generator.get_state() for generator in self._generators]
        self._set_states(self._starts[number])
        try:
            drawn = [[draw() for draw in self._draws] for _ in range(steps)]
            if not is_repeat:
                self._starts.append([generator.get_state() for generator in self._generators])
        finally:
            self._set_states(own)
        stacks = tuple(map(torch.stack, zip(*drawn, strict=True)))
        assert [stack.shape[1:] for stack in stacks] == [spec.shape for spec in self._specs]
        return stacks

    def _set_states(self, states: Sequence[Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)


def refuse_to_draw_again() -> NoReturn:
    """Raise for a captured loop whose reverse pass would have to."""
    devices.refuse_capture(
        "its backward pass would draw the step's random numbers again, and could get others",
        "draw them before the loop, and pass them as scan's xs",
    )


def drawing_step(
    step: Callable[[Leaves], Leaves], leaves: int, generators: Sequence[Generator], inputs: Leaves
) -> Leaves:
    """Take a step whose state has the generators' after its own `leaves`, with their live ones."""
    end = leaves + len(generators)
    with functorch.outside_transforms():
        states = [generator.get_state() for generator in generators]
    outputs = step((*inputs[:leaves], *states, *inputs[leaves:]))
    with functorch.outside_transforms():
        for generator, state in zip(generators, outputs[leaves:end], strict=True):
            generator.set_state(state)
    return outputs[:leaves] + outputs[end:]


def _maker(trace: Trace, draw: Instruction, constants: Constants) -> Callable[[], Tensor]:
    """A function that makes the call behind an instruction of `primitives.draw`."""

    def operand(number: int) -> Any:
        source = trace.instructions[number]
        if source.input is None:
            return source.run(operand) if source.func is primitives.full else None
        given = {"scalar": constants.scalars, "object": constants.objects}.get(source.input.kind)
        return None if given is None else given[source.input.number]

    with functorch.isolated():
        (func, _, _, *args), kwargs = draw.arguments(operand)
    if func.__name__.endswith("_") or kwargs.get("inplace"):
        return lambda: func(args[0].clone(), *args[1:], **kwargs)
    return lambda: func(*args, **kwargs)
