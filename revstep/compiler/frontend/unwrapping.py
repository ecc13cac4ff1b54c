"""Traces a step under `torch.func`, whose wrapped tensors have no memory to reason about.

Calls on constants run under the transforms, as they would in a plain loop. Recorded calls run
beneath them, on plain samples, and the wrapped originals become the trace's parameters.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from revstep.compiler.frontend import draws, inner_tracing, primitives
from revstep.compiler.frontend.calls import TorchCall
from revstep.compiler.frontend.instruction_list import CachedTrace
from revstep.compiler.frontend.instructions import Trace
from revstep.compiler.frontend.tracer import Tracer
from revstep.core import functorch, torch_private
from revstep.core.errors import Unsupported
from revstep.core.nested import map_call, tensors_in
from revstep.core.specs import Leaves
from revstep.core.tensors import is_differentiable
from revstep.eager.python_state.snapshot import Snapshot

# With `new_` or `_like` too. The step may write into what they make, so that must be plain.
_FACTORIES = ("zeros", "ones", "empty")


class UnwrappingTracer(Tracer):
    """A tracer whose `state` and `x` are samples of wrapped tensors.

    What the step computes from those means nothing, so a refusal ends it at once.
    """

    def __init__(
        self,
        state: Leaves,
        x: Leaves,
        snapshot: Snapshot,
        *,
        strong_zero: bool,
        cached: CachedTrace | None = None,
        all_sites: bool = False,
    ) -> None:
        super().__init__(
            state, x, snapshot, strong_zero=strong_zero, cached=cached, all_sites=all_sites
        )
        self._results_are_real = False
        self._samples: dict[int, Tensor] = {}  # by the id of the wrapped tensor
        self._originals: dict[int, Tensor] = {}  # by the id of the sample

    def parameters(self) -> list[Tensor]:
        """The wrapped tensors, and not their samples."""
        return list(map(self._original, self.builder.params))

    def finish(self, results: Leaves) -> Trace:
        """As for any tracer. The results may be wrapped."""
        self.raise_failure()
        if any(functorch.is_batched(self._original(index)) for index in self.builder.indices):
            raise Unsupported(
                "it indexes by a mask that vmap maps over", "select with torch.where instead"
            )
        return super().finish(tuple(map(self._sample, results)))

    def _quick_placeholder(self, func: Callable[..., Any], args: tuple[Any, ...]) -> None:
        """Not before `_handle` has gone beneath the transforms."""

    def _handle(self, call: TorchCall) -> Any:
        if self._stopped:
            self._stop()
        try:
            if self._runs_on_samples(call):
                return self._handle_beneath(call)
            if self._strong_zero and any(map(functorch.needs_grad, call.tensors)):
                raise Unsupported(
                    "under a transform it cannot guard work on parameters alone",
                    "do that work before the loop",
                )
        except Unsupported as refusal:
            self._refuse(refusal)
        return self._run_unrecorded(call)

    def _runs_on_samples(self, call: TorchCall) -> bool:
        tensors = tensors_in((*call.args, *call.kwargs.values()))
        if _is_factory(call) or call.func is primitives.apply_function or draws.is_draw(call):
            return True
        if call.func in inner_tracing.MARKS or any(tensor in self._aliases for tensor in tensors):
            return True
        return bool(tensors) and not any(map(torch_private.is_wrapped, tensors))

    def _handle_beneath(self, call: TorchCall) -> Any:
        call.set_arguments(*map_call(self._sample, call.args, call.kwargs))
        with functorch.outside_transforms():
            result = None
            if self._short_cuts and not call.kwargs:
                result = super()._quick_placeholder(call.func, call.args)
            if result is None:
                result = super()._handle(call)
        return result if _is_factory(call) else self._without_samples(call, result)

    def _without_samples(self, call: TorchCall, result: object) -> object:
        """A call such as `p.to(u)` can hand back `p`, or a view of it that no transform saw."""
        constants = [tensor for tensor in tensors_in(result) if tensor not in self._aliases]
        if not constants or not any(id(t) in self._originals for t in tensors_in(call.args)):
            return result
        if call.name == "broadcast_tensors":  # its constants are operands, as they were
            return tuple(map(self._original, tensors_in(result)))
        if id(constants[0]) not in self._originals:
            raise Unsupported(
                f"under a transform, `{call.name}` gives a view of a parameter",
                "make that view before the loop",
            )
        return self._originals[id(constants[0])]

    def _sample(self, value: Any) -> Any:
        """The plain tensor that stands for a wrapped one. Any other value stands for itself."""
        if not isinstance(value, Tensor) or not torch_private.is_wrapped(value):
            return value
        if id(value) not in self._samples:
            integers = not is_differentiable(value) and value.dtype.itemsize > 1
            if integers and functorch.is_batched(value):
                raise Unsupported("it uses integers that vmap maps over")
            sample = functorch.example_value(value)
            self._samples[id(value)] = sample
            self._originals[id(sample)] = value
            self.equate(sample, value)
        return self._samples[id(value)]

    def _original(self, tensor: Tensor) -> Tensor:
        return self._originals.get(id(tensor), tensor)


def _is_factory(call: TorchCall) -> bool:
    return call.name.removeprefix("new_").removesuffix("_like") in _FACTORIES
