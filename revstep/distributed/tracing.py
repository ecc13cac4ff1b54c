"""Traces a step on the global shapes, with fake tensors in the place of sharded ones.

So boundaries and points keep their global coordinates, and no rank holds a whole field. Work on a
sharded parameter is recorded and not hoisted, since it too may need ghost cells.
"""

import functools
import sys
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from revstep.compiler.frontend import guards, sites, tracing
from revstep.compiler.frontend.instruction_list import Allocation
from revstep.compiler.frontend.instructions import Input, Instruction
from revstep.compiler.frontend.recording import Recorder
from revstep.compiler.frontend.tracer import Tracer
from revstep.compiler.frontend.tracing import TraceResult
from revstep.core import stand_ins, trees
from revstep.core.nested import map_call
from revstep.core.specs import Leaves, Spec
from revstep.runtime.call import Call, CallInputs

# What a fake tensor raises if a call's result, or its shape, depends on values.
_ERRORS_FOR_VALUES = ("DataDependentOutputException", "DynamicOutputShapeException")


def with_stand_ins(value: object) -> tuple[object, Leaves]:
    """A state or xs with a stand-in for each dense tensor, and those tensors."""
    paths, structure = trees.flatten(value)
    items = [item for _, item in paths]
    tensors = tuple(item for item in items if _is_field(item))
    return structure.unflatten([stand_ins.like(i) if _is_field(i) else i for i in items]), tensors


def _is_field(item: object) -> bool:
    """Anything else is left for `Call.bind` to judge."""
    if type(item) in (Tensor, torch.nn.Parameter):
        assert isinstance(item, Tensor)
        return item.layout == torch.strided and not item.is_nested
    return isinstance(item, DTensor)


class _ShardTracer(Tracer):
    """Makes each DTensor that the step uses a parameter, which varies as the state does."""

    has_values = False

    @functools.cached_property
    def _stand_ins(self) -> dict[int, Tensor]:
        """By the id of a DTensor, which the builder keeps alive."""
        return {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Container[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        args, kwargs = map_call(self._substituted, args, kwargs)
        try:
            return super().__torch_function__(func, types, args, kwargs)
        except RuntimeError as error:
            if type(error).__name__ not in _ERRORS_FOR_VALUES:
                raise
            self.raise_failure()
            site = sites.find(func, sys._getframe())
            why = "it needs the values of a sharded field while the step is traced"
            hint = "keep values in tensors, and branch or mask with torch.where"
            raise site.unsupported(why=why, hint=hint) from None

    def finish(self, results: Leaves) -> Any:
        return super().finish(tuple(map(self._substituted, results)))

    def _substituted(self, value: Any) -> Any:
        if not isinstance(value, DTensor):
            return value
        if id(value) not in self._stand_ins:
            builder = self.builder
            fake = self._stand_ins[id(value)] = stand_ins.like(value)
            builder.params.append(value)
            source = Input("param", len(builder.params) - 1)
            number = builder.code.append(Instruction(source, spec=Spec.of(fake)))
            builder.aliases.bind(fake, number, writable=False)
        return self._stand_ins[id(value)]


class _ShardRecorder(Recorder):
    tracer_class = _ShardTracer


def trace(call: Call, inputs: CallInputs, *, strong_zero: bool) -> TraceResult:
    """The trace of a call that is bound to stand-ins. Raises Unsupported if there is none."""
    recorder = _ShardRecorder(call, inputs, strong_zero=strong_zero, all_sites=True)
    traced = tracing.trace_step(recorder)
    recorder.restore_rng_states()
    return traced


def remember(traced: TraceResult) -> None:
    """Let later loops only verify a step that has been split, which is much quicker."""
    if traced.cache_entry is not None:
        guards.remember(traced.cache_entry, all_calls_fuse=True, allocation_of=_stand_in_allocation)


def _stand_in_allocation(instruction: Instruction, strides: tuple[int, ...]) -> Allocation:
    """Every call gets the same stand-in for an instruction's result, as making one is slow."""
    allocation = Allocation.of(instruction, strides)
    allocate = functools.cache(functools.partial(stand_ins.empty, allocation.spec, strides))
    return allocation._replace(allocate=allocate)
