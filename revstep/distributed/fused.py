"""Takes a step that fuses whole, in a native loop for each of a rank's blocks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from revstep.compiler.executor.compiled import CompiledLoop
from revstep.compiler.executor.fallback import Fallback
from revstep.compiler.executor.workspace import Constants
from revstep.compiler.ir.arrays import Kind, Name, Names
from revstep.compiler.ir.graph import Graph
from revstep.compiler.passes.activity import active_arrays
from revstep.core import functorch
from revstep.core.specs import Leaves, Spec
from revstep.distributed import agreement
from revstep.distributed.boundary import Boundary, Collect, Distribute, Layout, Needs, Result
from revstep.distributed.executor import Executor, Run
from revstep.distributed.mesh import Communicator, Split
from revstep.distributed.splitting import BlockStep, Splitter
from revstep.distributed.stepper import ShardedLoop
from revstep.runtime.compile_error import CompileError
from revstep.runtime.kept import ALL
from revstep.runtime.loop import Loop
from revstep.tape.options import Tape


class FusedExecutor(Executor):
    """The executor of a step's one graph, whose `inputs` are in the order of a loop's."""

    def __init__(self, splitter: Splitter, graph: Graph, inputs: Mapping[Name, Layout]) -> None:
        splits = {name: layout.split for name, layout in inputs.items()}
        self._traced = splitter.traced
        self._call = splitter.traced.call
        self._graph = graph
        self._inputs = inputs
        self._read = frozenset(array.name for array in graph.inputs())
        self._step = splitter.split(splitter.placed(graph, splits))
        self._leaves = len(self._call.state.specs)
        self._array_count = self._leaves * len(self._step.blocks)  # of those leaves

    def needs(self) -> list[Needs]:
        """It has one graph."""
        return [self._step.needs()]

    def connect(self, communicator: Communicator, needs: Sequence[Needs]) -> None:
        """Plans the exchanges."""
        self._communicator = communicator
        self._boundary = Boundary(communicator, self._inputs, self._step.local_steps(), needs[0])

    def is_read(self, name: Name) -> bool:
        """The state always is."""
        return name[0] is Kind.STATE or name in self._read

    def y_splits(self) -> Mapping[int, Split]:
        """As the placement has them."""
        arrays = self._step.placed.arrays.items()
        return {number: split for (kind, number), split in arrays if kind is Kind.Y}

    def run(self, shards: Leaves, run: Run) -> Leaves:
        """All ranks first agree on a tape."""
        pairs = zip(self._inputs, shards, strict=True)
        needs_grad = frozenset(name for name, shard in pairs if functorch.needs_grad(shard))
        active = active_arrays(self._graph, needs_grad)
        loop, arrays = self._prepared(shards, run, active)
        return self._collected(loop.run(arrays), run.kept.before(run.steps), active)

    def run_while(self, shards: Leaves, limit: int) -> tuple[int, Leaves] | None:
        """It takes a loop of one step again and again."""
        loop, arrays = self._prepared(shards, Run(1, ALL, Tape(), False, 1), frozenset())
        stepper = loop.forward(arrays, (False,) * len(arrays))
        state = arrays[: loop.state_count]
        for count in range(1, limit + 1):
            state = stepper.advance(state, 0, 1, None)
            outputs = stepper.finish(state).outputs
            holds = torch.stack(outputs[loop.state_count :]).any()
            self._communicator.sum([holds])
            if not holds:
                return count, self._collected(outputs, 1, frozenset())[: self._leaves]
            stepper.complete(state, 0)
        return None

    def _prepared(self, shards: Leaves, run: Run, active: Names) -> tuple[ShardedLoop, Leaves]:
        """A loop and its inputs, whose totals are yet to be written."""
        loop = self._loop(run, active)
        arrays: Leaves = Distribute.apply(self._boundary, *shards)
        totals = [spec.stack(1)[0].zero_() for spec in loop.blocks[0].state_specs[self._leaves :]]
        arrays = (*arrays[: self._array_count], *totals, *arrays[self._array_count :])
        return self._with_agreed_tape(loop, arrays, run.neighbours), arrays

    def _loop(self, run: Run, active: Names) -> ShardedLoop:
        settings: dict[str, Any] = {
            "steps": run.steps,
            "kept": run.kept,
            "tape": run.tape,
            "progress": run.progress,
        }
        steps = list(self._step.blocks.values())
        blocks = [self._block_loop(step, settings) for step in steps]
        flags = [(Kind.STATE, i) in active for i in range(self._leaves) for _ in blocks]
        totals = blocks[0].state_specs[self._leaves :]
        flags += [bool(active) and spec.is_differentiable for spec in totals]
        return ShardedLoop(
            **settings,
            state_count=len(flags),
            xs_count=blocks[0].xs_count * len(blocks),
            blocks=blocks,
            phases=steps[0].phases,
            active_leaves=tuple(flags),
            period=self._step.period,
            halo=self._boundary.state_halo(),
            communicator=self._communicator,
        )

    def _block_loop(self, step: BlockStep, settings: Mapping[str, Any]) -> CompiledLoop:
        device, results = self._traced.trace.device, step.local.graph.results()
        state_specs, y_specs = (
            tuple(Spec(a.shape, a.dtype, device) for a in results if a.kind is kind)
            for kind in (Kind.NEXT, Kind.Y)
        )
        return CompiledLoop(
            **settings,
            state_count=len(state_specs),
            xs_count=len(self._call.xs.specs),
            constants=Constants(self._traced.scalars, step.local.objects),
            y_specs=y_specs,
            fallback=Fallback(_no_fallback, step.code.backend),
            code=step.code,
            state_specs=state_specs,
        )

    def _with_agreed_tape(self, loop: ShardedLoop, arrays: Leaves, neighbours: int) -> ShardedLoop:
        """Also checks the forward kernels, so that all ranks hear of a failure."""
        needs_grad = tuple(map(functorch.needs_grad, arrays))

        def offer() -> agreement.TapeOffer:
            try:
                for block in loop.blocks:
                    block.code.forward(with_y=loop.kept.is_all).check()
                for code in loop.phases:
                    code.forward(with_y=True).check()
                if not any(needs_grad):
                    return agreement.TapeOffer(every_step=True, states=loop.steps)
                read, intermediates = loop.tapes_less(needs_grad)
            except CompileError as error:
                raise error.cause from None
            specs = tuple(map(Spec.of, arrays[: loop.state_count]))
            return agreement.offer_tape(
                loop.tape, specs, loop.steps, read, intermediates, neighbours
            )

        tape, holds_every_step = agreement.agreed_tape(
            self._communicator, loop.tape, loop.steps, offer
        )
        return replace(loop, tape=tape, holds_every_step=holds_every_step)

    def _collected(self, outputs: Leaves, kept_count: int, active: Names) -> Leaves:
        call, results = self._call, []
        for number, label in enumerate(call.state.names):
            name = (Kind.STATE, number)
            results.append(Result(name, self._inputs[name], label, name in active))
        for y in (array for array in self._graph.results() if array.kind is Kind.Y):
            assert call.y is not None
            layout = Layout(y.shape, self._step.placed.arrays[y.name], (kept_count,))
            results.append(Result(y.name, layout, call.y.names[y.number], y.name in active))
        ys = outputs[len(outputs) - (len(results) - self._leaves) * len(self._step.blocks) :]
        shards: Leaves = Collect.apply(self._boundary, results, *outputs[: self._array_count], *ys)
        return shards


def _no_fallback() -> Loop:
    raise AssertionError("a named back end has no fallback")
